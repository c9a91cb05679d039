"""Print the rule that puts a compiled kernel in the place of a dispatch's ops."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

from specmgr.core.graph import Graph, Store
from specmgr.core.index import Index
from specmgr.core.records import Config, Knobs
from specmgr.generators.base import Action
from specmgr.generators.triton.compile import Compiled
from specmgr.generators.triton.template import number
from specmgr.generators.triton.writer import Kernel
from specmgr.iree.ir.graph import COPY, PUSH_CONSTANT, SPLIT_LOOP, STORE, SUBSPAN
from specmgr.iree.ir.interpreter import ORDINAL
from specmgr.iree.ir.mlir import ANY_OP, attribute, find_ops, quoted
from specmgr.iree.knobs import gpu_config
from specmgr.iree.release import KERNEL_CALL, MATCH
from specmgr.iree.spec_passes import BUILT_IN_ENTRY
from specmgr.iree.target.attributes import target_checks
from specmgr.specs.write import PARAM, sequence

_CONFIG = "triton_config"
_FUNCTION = "util.func private @"
_ON_OP, _ANY_VALUE = f"({ANY_OP}) -> {ANY_OP}", "!transform.any_value"


def kernel_action(symbol: str, whole: Graph, config: Config, kernel: Kernel, compiled: Compiled) -> Action:
    """Return the action of the rule for one dispatch. It also sets a config, by which other rules know to yield."""
    name, target = f"use_kernel_{symbol}", whole.target
    knobs: Knobs = {
        "pipeline": "Default",
        "threads": number(config.knobs, "warps") * target.subgroup_size,
        "subgroup_size": target.subgroup_size,
        "waves_per_eu": number(config.knobs, "waves_per_eu"),
    }
    info = gpu_config(knobs, "#iree_gpu.lowering_config<{}>").text
    definitions = [
        f"{_as_comment(kernel.text)}\n{_call(f'kernel_{symbol}', whole, config, kernel, compiled)}",
        sequence(
            name, list(_replacing(f"kernel_{symbol}", whole, compiled)), {"%op": ANY_OP, "%info": PARAM}
        ),
    ]
    return Action(name, "\n\n".join(definitions), [(None, info)], _conditions(symbol, whole))


def config_text(function: Any) -> str | None:
    """Return the text of the config whose kernel a function calls, if it calls one."""
    values = (attribute(op, _CONFIG) for op in find_ops(function, KERNEL_CALL))
    return next((value.value for value in values if value is not None), None)


def kernel_source(spec: str) -> str | None:
    """Return the source of the kernel in a spec of one rule. It is the comment above the kernel's function."""
    before, found, _ = spec.partition(_FUNCTION)
    upwards = (line.lstrip() for line in reversed(before.rstrip().splitlines()))
    comment = list(itertools.takewhile(lambda line: line.startswith("//"), upwards)) if found else []
    return "".join(f"{line.removeprefix('//').removeprefix(' ')}\n" for line in reversed(comment)) or None


def _as_comment(source: str) -> str:
    return textwrap.indent(source.rstrip(), "// ").replace("\n\n", "\n//\n")


def _conditions(symbol: str, whole: Graph) -> dict[str, str]:
    """Test the target, and compare the whole function with the one that the kernel was written for.

    The function's bindings are part of that, since the kernel relies on their layout and alignment. No matcher of
    IREE's can compare less: one that starts from an op never matches a body that uses a constant from outside it.
    """
    on_target, is_exactly = f"is_for_{whole.target.arch}", f"is_exactly_{symbol}"
    # specmgr itself configures a model without the entry that names IREE's built-in spec.
    targets = dict.fromkeys([whole.target.attribute, BUILT_IN_ENTRY.sub("", whole.target.attribute)])
    tests = target_checks([f"target = {target}" for target in targets], ANY_OP, wanted=True)
    comparison = [
        f'%module = transform.get_parent_op %op <op_name = "builtin.module"> : {_ON_OP}',
        f"{MATCH}regions %module : {ANY_OP} {{",
        textwrap.indent(f"builtin.{whole.text.removeprefix('builtin.')}", "  "),
        "}",
    ]
    return {
        on_target: sequence(on_target, tests, {"%arg0": ANY_OP}),
        is_exactly: sequence(is_exactly, comparison, {"%op": ANY_OP}),
    }


def _call(name: str, whole: Graph, config: Config, kernel: Kernel, compiled: Compiled) -> str:
    """Print the function that is inlined. The kernel writes the buffers, so the old stores get undefined tensors."""
    buffers = [(f"%{buffer.name}", buffer.type) for buffer in whole.buffers]
    scalars = [
        *((f"%{own}", "index") for own in whole.sizes),
        *((f"%{own}", "i32") for own in whole.constants),
    ]
    body = [
        *_counting_programs(whole, kernel),
        "iree_codegen.workgroup_count_hint(%programs)",
        f'{KERNEL_CALL} {{{_CONFIG} = {quoted(config.text)}}} "{compiled.symbol}"',
        f"    outs({_operands(buffers)}) {f'({_operands(scalars)}) ' if scalars else ''}"
        f"strided_dims({[[] for _ in buffers]})",
    ]
    for place, store in enumerate(whole.stores):
        body += _no_elements(store, place) if store.copies_to else _undefined(whole, store, place)
    results = [(f"%unset{place}", store.type) for place, store in enumerate(whole.stores)]
    arguments = ", ".join(f"{own}: {kind}" for own, kind in [*buffers, *scalars])
    head = f"{_FUNCTION}{name}({arguments}) -> ({', '.join(kind for _, kind in results)}) {{"
    return "\n".join([head, *(f"  {line}" for line in [*body, f"util.return {_operands(results)}"]), "}"])


def _undefined(whole: Graph, store: Store, place: int) -> list[str]:
    sizes = {f"%size{place}_{d}": size for d, size in enumerate(store.dynamic_sizes)}
    lines = [f"{own} = {_affine(whole, size)}" for own, size in sizes.items()]
    return [*lines, f"%unset{place} = tensor.empty({', '.join(sizes)}) : {store.type}"]


def _no_elements(store: Store, place: int) -> list[str]:
    """Print a memref of no elements, cast to the type of a copy's destination.

    No transform op erases a copy. But IREE folds these casts into it, and then drops it for being empty.
    """
    rank, element = len(store.destination.shape), store.destination.element
    layout = f"strided<[{', '.join('?' * rank)}], offset: ?>, {store.copies_to}"
    empty, unsized = (f"memref<{size * rank}{element}, {layout}>" for size in ("0x", "?x"))
    return [
        f"%empty{place} = ub.poison : {empty}",
        f"%unsized{place} = memref.cast %empty{place} : {empty} to {unsized}",
        f"%unset{place} = memref.cast %unsized{place} : {unsized} to {store.type}",
    ]


def _counting_programs(whole: Graph, kernel: Kernel) -> list[str]:
    if not (shortcut := kernel.shortcut):
        return [f"%programs = {_affine(whole, kernel.programs)}"]
    return [
        f"%many = {_affine(whole, kernel.programs)}",
        f"%few = {_affine(whole, shortcut.programs)}",
        f"%deciding = {_affine(whole, shortcut.size)}",
        f"%limit = arith.constant {shortcut.limit} : index",
        "%is_small = arith.cmpi sle, %deciding, %limit : index",
        "%programs = arith.select %is_small, %few, %many : index",
    ]


def _replacing(call: str, whole: Graph, compiled: Compiled) -> Iterator[str]:
    def found(name: str, op: str) -> str:
        return f'%{name} = transform.structured.match ops{{["{op}"]}} in %function : {_ON_OP}'

    yield f'transform.annotate %op "compilation_info" = %info : {ANY_OP}, {PARAM}'
    yield f'%function = transform.get_parent_op %op <op_name = "func.func"> : {_ON_OP}'
    # The code goes on the function, since IREE drops a call's attributes where it has operands of four bits.
    data = f'dense<"0x{compiled.bitcode.hex().upper()}"> : vector<{len(compiled.bitcode)}xi8>'
    code = f'[#hal.executable.object<{{path = "{compiled.symbol}.bc", data = {data}}}>]'
    yield f"%code = transform.param.constant {code} -> {PARAM}"
    yield f'transform.annotate %function "hal.executable.objects" = %code : {ANY_OP}, {PARAM}'
    if not whole.target.is_amd:
        yield f'%variant = transform.get_parent_op %op <op_name = "hal.executable.variant"> : {_ON_OP}'
        yield f'%export = transform.structured.match ops{{["hal.executable.export"]}} in %variant : {_ON_OP}'
        yield f"%bytes = transform.param.constant {compiled.shared_bytes} : index -> {PARAM}"
        yield f'transform.annotate %export "workgroup_local_memory" = %bytes : {ANY_OP}, {PARAM}'
    kinds = {"buffers": SUBSPAN} | ({"sizes": ORDINAL} if whole.sizes else {})
    kinds |= {"constants": PUSH_CONSTANT} if whole.constants else {}
    yield from (found(name, op) for name, op in kinds.items())
    yield f"%sources = transform.merge_handles {', '.join(f'%{name}' for name in kinds)} : {ANY_OP}"
    yield f"%inputs = transform.get_result %sources[0] : ({ANY_OP}) -> {_ANY_VALUE}"
    storing, operand = (COPY, 1) if whole.stores[0].copies_to else (STORE, 0)
    yield found("stores", storing)
    yield f"%stored = transform.get_operand %stores[{operand}] : ({ANY_OP}) -> {_ANY_VALUE}"
    yield f"%computing = transform.structured.match interface{{TilingInterface}} in %function : {_ON_OP}"
    handles = ", ".join([ANY_OP] * whole.compute_ops)
    yield f"%each:{whole.compute_ops} = transform.split_handle %computing : ({ANY_OP}) -> ({handles})"
    yield f"%call = transform.util.lookup_nearest_symbol_from_self @{call} : {ANY_OP}"
    if whole.parts.counts:
        yield found("loop", SPLIT_LOOP)
    place = "%loop" if whole.parts.counts else "%each#0"
    yield f"transform.util.cast_and_call inline_call %call(%inputs) -> %stored before {place}"
    yield f"    : ({ANY_OP}, {_ANY_VALUE}, {_ANY_VALUE}, {ANY_OP}) -> ()"


def _affine(whole: Graph, index: Index) -> str:
    expression = str(index).replace("//", "floordiv").replace("%", "mod")
    operands = ", ".join(f"%{name}" for name in whole.sizes)
    return f"affine.apply affine_map<()[{', '.join(whole.sizes)}] -> ({expression})>()[{operands}]"


def _operands(values: list[tuple[str, str]]) -> str:
    return f"{', '.join(name for name, _ in values)} : {', '.join(kind for _, kind in values)}"
