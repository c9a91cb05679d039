"""Test that a rule matches the op that it describes and compiles, on the smallest model that holds that op."""

import math
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from specmgr.commands.upgrade.old_rules import attention_loops
from specmgr.core.calls import SizeRange
from specmgr.core.errors import CompileError, InputError, WorkerCrashedError, WorkerTimeoutError
from specmgr.core.files import Source
from specmgr.core.records import Flags
from specmgr.core.worker import Worker
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import DYNAMIC, affine_map, loop_terms, loops_of
from specmgr.iree.ir.ops import roles_of
from specmgr.iree.release import ATTENTION
from specmgr.iree.target import Chip, Target, start_compiler
from specmgr.model.open import dispatch_sources
from specmgr.specs.analysis import RuleAnalysis
from specmgr.specs.apply import configure
from specmgr.specs.matcher import maps_of

_TIMEOUT_S = 120.0
_TESTS_PER_WORKER = 8
_MAX_WORKERS = 8
# The least size for a loop that the matcher leaves open. Other loops get enough for a few instructions.
_OPEN_SIZES = {"batch": 2, "filter": 3, "k2": 256}
_USUAL_OPEN_SIZE = 64


@dataclass(frozen=True)
class Sample:
    """Two small models that hold one op."""

    op: str
    """The op's operand shapes, for people."""
    alone: str
    """A model of the op, from which IREE forms a dispatch as it likes."""
    pinned: str
    """The same, with the op already in a dispatch, where IREE leaves its shape as it is."""


@dataclass(frozen=True)
class RuleTest:
    """One rule, and a sample op to try it on."""

    spec: str
    """A spec that holds just the rule."""
    sample: Sample
    implied: str | None
    instructions: frozenset[str]
    understood: bool
    """Whether the sample meets every condition of the matcher, so that a miss is the rule's fault."""


@dataclass(frozen=True)
class RuleTestResult:
    """Whether a rule matched its sample and compiled."""

    outcome: Literal["proved", "unproved", "dead"]
    reason: str
    needs_model: bool = False
    """Whether it is unproved only for lack of a model, so that the report suggests --model."""


def run_rule_tests(
    tests: Iterable[tuple[RuleTest, Target]], flags: Flags, jobs: int | None
) -> dict[tuple[RuleTest, Target], RuleTestResult]:
    """Run each distinct test once, with a compiler for each target on each of `jobs` threads."""
    distinct = list(dict.fromkeys(tests))
    threads = jobs or min(os.cpu_count() or 1, _MAX_WORKERS, 1 + len(distinct) // _TESTS_PER_WORKER)
    compilers: dict[tuple[int, Target], tuple[Worker[Compiler], Chip]] = {}

    def run(job: tuple[RuleTest, Target]) -> RuleTestResult:
        test, target = job
        if (key := (threading.get_ident(), target)) not in compilers:
            compilers[key] = start_compiler(target, flags)
        return run_rule_test(*compilers[key], test, target)

    pool = ThreadPoolExecutor(threads)
    try:
        return dict(zip(distinct, pool.map(run, distinct), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker, _ in list(compilers.values()):
            worker.close()


def run_rule_test(worker: Worker[Compiler], chip: Chip, test: RuleTest, target: Target) -> RuleTestResult:
    """Compile the sample with the rule, first alone and then, if the rule does not match it, in a dispatch."""
    if missing := test.instructions - {mma.name for mma in chip.mmas}:
        return RuleTestResult("dead", f"{chip.arch} has no instruction {min(missing)}")
    sample, op = test.sample, test.sample.op
    for model, where in ((sample.alone, ""), (sample.pinned, ", in a dispatch that keeps its shape")):
        try:
            if worker.call(_compile, model, test.spec, timeout_s=_TIMEOUT_S):
                return RuleTestResult("proved", f"matches and compiles for {target.name} on its {op}{where}")
        except WorkerTimeoutError:
            return RuleTestResult("unproved", f"compiling its {op} took over {_TIMEOUT_S:g} s")
        except (CompileError, InputError, WorkerCrashedError) as error:
            try:
                worker.call(_compile, model, None, timeout_s=_TIMEOUT_S)
            except (CompileError, InputError, WorkerCrashedError, WorkerTimeoutError) as other:
                reason = f"its {op} does not compile even with no spec: {_cause(other)}"
                return RuleTestResult("unproved", reason)
            reason = f"its config does not compile for {target.name} on its {op}: {_cause(error)}"
            return RuleTestResult("dead", reason)
    if test.understood:
        return RuleTestResult("dead", f"it does not match its own {op}, as IREE now shows that to a spec")
    return RuleTestResult("unproved", f"it asks for more than a lone {op} has", needs_model=True)


def sample_of(analysis: RuleAnalysis) -> Sample | None:
    """Build models of the op that a rule matches, in the current MLIR context.

    Return None if the matcher does not say enough about the op.
    """
    traits = analysis.matcher.traits
    kind = analysis.matcher.kind or ""
    maps = maps_of(traits) or _usual_maps(kind, analysis)
    if kind == "attention" and "operand 0 type" in traits:
        maps = maps[:5]
        query = str(traits["operand 0 type"])
        wide = query if query in ("f16", "bf16") else "f32"
        usual = (query, query, query, wide)
        types = [*(str(traits.get(f"operand {i} type", element)) for i, element in enumerate(usual)), wide]
    else:
        types = [str(traits.get(f"operand {index} type", "")) for index in range(len(maps))]
    dynamic = any(DYNAMIC in value for value in traits.values() if isinstance(value, tuple))
    if dynamic or not maps or not all(types) or not (kind or analysis.example is not None):
        return None
    sizes = _loop_sizes(analysis, maps, roles_of(kind, maps) if kind else {})
    tensors = [_tensor(analysis, index, maps[index], sizes, element) for index, element in enumerate(types)]
    out = tensors[-1]
    inputs = [(f"%operand{index}", tensor) for index, tensor in enumerate(tensors[:-1])]
    names = ", ".join(name for name, _ in inputs)
    operands = f"ins({names} : {', '.join(tensors[:-1])}) outs(%start : {out})"
    spelt = f"indexing_maps = [{', '.join(f'affine_map<{mapping}>' for mapping in maps)}]"
    ops = [f"%start = tensor.empty() : {out}"]
    if kind == "attention":
        ops.append(f"{inputs.pop()[0]} = arith.constant 0.125 : {types[3]}")
        region = "{\n^bb0(%score: f32):\n  iree_linalg_ext.yield %score : f32\n}"
        op = f"{ATTENTION} <{spelt}> {operands} {region}"
    else:
        ops = [
            f"%empty = tensor.empty() : {out}",
            f"%zero = arith.constant {'0' if types[-1].startswith('i') else '0.0'} : {types[-1]}",
            f"%start = linalg.fill ins(%zero : {types[-1]}) outs(%empty : {out}) -> {out}",
        ]
        op = _linalg_op(analysis, maps, types, spelt, operands)
    body = "\n".join([*ops, f"%result = {op} -> {out}"])
    head = f"func.func @main({', '.join(f'{name}: {tensor}' for name, tensor in inputs)}) -> {out} {{"
    region = f"%pinned = flow.dispatch.region -> ({out}) {{\n{body}\nflow.return %result : {out}\n}}"
    return Sample(
        op=f"{kind or 'op'} of {', '.join(tensor.removeprefix('tensor<')[:-1] for _, tensor in inputs)}",
        alone=f"{head}\n{body}\nreturn %result : {out}\n}}",
        pinned=f"{head}\n{region}\nreturn %pinned : {out}\n}}",
    )


def _compile(compiler: Compiler, model: str, spec: str | None) -> bool:
    """Compile the model, unless the spec's rule does not match it."""
    module = dispatch_sources(compiler, Source("<sample>", model.encode()))
    try:
        choices = configure(compiler, module, [Source("<rule>", spec.encode())] if spec else [])
        if spec and not any(choice.chosen_by == "rule" for choice in choices):
            return False
        compiler.run(module, start="executable-configurations")
        return True
    finally:
        module.erase()


def _cause(error: Exception) -> str:
    if isinstance(error, WorkerCrashedError):
        return f"the compiler crashed ({str(error).partition(':')[0]})"
    message = error.first.message if isinstance(error, CompileError) else str(error)
    return message.strip().partition("\n")[0][:200]


def _usual_maps(kind: str, analysis: RuleAnalysis) -> list[Any]:
    """Lay the op out as frontends do, for a matcher that takes any layout."""
    if kind == "attention" and (shape := analysis.matcher.traits.get("operand 0 shape")):
        count = len(shape) + 2
        loops = attention_loops(analysis, count)
        operands = ["batch m k1", "batch k2 k1", "batch k2 n", "", "batch m n"]
    elif kind == "contraction":
        loops, count = {}, 0
        for name in ("batch", "m", "n", "k"):
            rank = len(analysis.matcher.traits.get(name, () if name == "batch" else (None,)))
            loops[name], count = tuple(range(count, count + rank)), count + rank
        operands = ["batch m k", "batch k n", "batch m n"]
    else:
        return []
    indices = [[loop for name in operand.split() for loop in loops[name]] for operand in operands]
    return [affine_map(count, found) for found in indices]


def _loop_sizes(analysis: RuleAnalysis, maps: list[Any], groups: dict[str, tuple[int, ...]]) -> list[int]:
    shapes = [analysis.matcher.traits.get(f"operand {index} shape", ()) for index in range(len(maps))]
    fixed = {}
    for mapping, shape in zip(maps, shapes, strict=True):
        pairs = zip(loops_of(mapping), shape, strict=False)
        fixed.update({loop: size for loop, size in pairs if isinstance(size, int)})
    for name, group in groups.items():
        for loop, size in zip(group, analysis.matcher.traits.get(name, ()), strict=False):
            if isinstance(size, int) and size > 0:
                fixed[loop] = size
    names = {loop: name for name, group in groups.items() for loop in group}
    loops = range(maps[0].n_dims)
    return [fixed.get(loop) or _open_size(analysis, maps, loop, names.get(loop)) for loop in loops]


def _open_size(analysis: RuleAnalysis, maps: list[Any], loop: int, group: str | None) -> int:
    """Choose a size that the matcher allows and that the config's tiles divide."""
    workgroup, reduction = analysis.sizes("workgroup"), analysis.sizes("reduction")
    tile = workgroup[loop] if loop < len(workgroup) else 0
    if len(reduction) == maps[0].n_dims and reduction[loop]:
        # TileAndFuse counts a reduction's tile in instructions, which are up to 32 deep.
        in_instructions = analysis.pipeline == "TileAndFuse"
        tile = reduction[loop] * (32 if in_instructions and group != "filter" else 1)
    sizes = SizeRange(low=2 if tile == 1 else _OPEN_SIZES.get(group or "", _USUAL_OPEN_SIZE))
    for (operand, dimension), allowed in analysis.matcher.ranges.items():
        if operand < len(maps) and (dimension, loop) in enumerate(loops_of(maps[operand])):
            sizes &= allowed
    whole = math.lcm(sizes.multiple, tile or 1)
    size = -(-sizes.low // whole) * whole
    return size if sizes.high is None or size <= sizes.high else sizes.high // sizes.multiple * sizes.multiple


def _tensor(analysis: RuleAnalysis, index: int, mapping: Any, sizes: list[int], element: str) -> str:
    if not len(mapping.results) and f"operand {index} shape" not in analysis.matcher.traits:
        return element
    given = analysis.matcher.traits.get(f"operand {index} shape") or [None] * len(mapping.results)
    shape = []
    for size, expression in zip(given, mapping.results, strict=False):
        shape.append(size or 1 + sum((sizes[loop] - 1) * stride for loop, stride in loop_terms(expression)))
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def _linalg_op(analysis: RuleAnalysis, maps: list[Any], types: list[str], spelt: str, operands: str) -> str:
    if analysis.matcher.traits.get("op") in ("linalg.matmul", "linalg.batch_matmul"):
        return f"{analysis.matcher.traits['op']} {spelt} {operands}"
    kept = loops_of(maps[-1])
    iterators = ", ".join('"parallel"' if loop in kept else '"reduction"' for loop in range(maps[0].n_dims))
    if analysis.example is not None and analysis.example.name == "linalg.generic":
        printed = analysis.example.get_asm(use_local_scope=True)
        body = printed[printed.index("^bb0") : printed.rindex("}")]
    else:
        body = _multiply_add(*types)
    return f"linalg.generic {{{spelt}, iterator_types = [{iterators}]}} {operands} {{\n{body}}}"


def _multiply_add(lhs: str, rhs: str, out: str) -> str:
    widen, letter = ("extsi", "i") if out.startswith("i") else ("extf", "f")
    lines, factors = [f"^bb0(%lhs: {lhs}, %rhs: {rhs}, %sum: {out}):"], []
    for name, element in (("%lhs", lhs), ("%rhs", rhs)):
        factors.append(name if element == out else f"{name}_wide")
        if element != out:
            lines.append(f"{name}_wide = arith.{widen} {name} : {element} to {out}")
    lines.append(f"%product = arith.mul{letter} {', '.join(factors)} : {out}")
    lines.append(f"%total = arith.add{letter} %sum, %product : {out}")
    return "\n".join([*lines, f"linalg.yield %total : {out}\n"])
