"""Read what tuning needs to know of one dispatch: its launches at each size, its ops, and its default config."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from specmgr.core.calls import SizeRange, SizeUse
from specmgr.core.errors import CompileError
from specmgr.core.numerics import distinct_positions
from specmgr.core.records import DEFAULT, Backend, Dispatch, Flags, Launch, Rewrite, Work
from specmgr.iree import spec_passes
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import applied_parts, has_config
from specmgr.iree.ir import executables
from specmgr.iree.ir.executables import count_work, launched_export, launched_function
from specmgr.iree.ir.graph import read_graph
from specmgr.iree.ir.host_code import CallSite
from specmgr.iree.ir.indexing import IndexReader
from specmgr.iree.ir.mlir import ANY_OP, find_ops, ir, symbol_name
from specmgr.iree.ir.ops import compute_ops, describe, fingerprint, root_index, uses_indices
from specmgr.iree.ir.specializations import (
    assumption_attributes,
    kernel_names,
    operand_ranges,
    with_k_multiple,
)
from specmgr.iree.ir.split_ops import part_count
from specmgr.iree.release import MICROKERNEL
from specmgr.iree.spec_passes import as_a_spec_sees
from specmgr.specs.apply import apply_spec
from specmgr.specs.matcher import Matcher
from specmgr.specs.spec import Stage
from specmgr.specs.write import include, print_spec, sequence

_MOST_LAUNCHES = 8
# One run may launch a dispatch at several sizes. With `--at`, this many of the largest are timed, and otherwise one.
_MOST_TIMED = 3
_MARK = "specmgr.range"


@dataclass(frozen=True)
class Sites:
    """The places that launch a dispatch when the model is called at one size."""

    at: str
    """The size, as `--at` spells it. It is empty for a static model."""
    sites: Sequence[CallSite]
    weight: float = 0.0
    """The share of the model's runs that have this size. It is 0 for a size that is not tuned."""
    extreme: bool = False
    """Whether it is one of the model's extreme sizes, at which only a config that has won its race is run."""


def read_kernels(
    compiler: Compiler, backend: Backend, code: bytes, flags: Flags, by_size: Sequence[Sites]
) -> list[Dispatch]:
    """Return one dispatch or, where IREE specializes it for ranges of its sizes, one for each of its kernels."""
    first = next(site for own in by_size for site in own.sites)
    bare = Dispatch(first.export, _calls(by_size), code, "", (), None, DEFAULT, (), flags=flags)
    try:
        configured = apply_spec(compiler, code, None)
    except CompileError as error:
        reason = f"IREE cannot configure it: {error.first.message}"
        return [replace(bare, skip_reason=reason, unconfigurable=True)]
    if launched_function(configured, bare.name, first.workload) is None:
        return [replace(bare, skip_reason="it was compiled outside of IREE")]
    if len(names := kernel_names(configured, bare.name)) == 1:
        return [_read_kernel(compiler, backend, configured, bare, by_size)]

    def selects(name: str, site: CallSite) -> bool:
        return symbol_name(launched_export(configured, site.export, site.workload)) == name

    kernels = []
    for name in names:
        own = [replace(one, sites=[site for site in one.sites if selects(name, site)]) for one in by_size]
        kernel = replace(bare, name=name, export=bare.name, calls=_calls(own))
        kernels.append(_read_kernel(compiler, backend, configured, kernel, own, has_range=name != names[-1]))
    return kernels


def _calls(by_size: Sequence[Sites]) -> int:
    return max(sum(site.calls for site in own.sites) for own in by_size if own.weight)


def _read_kernel(
    compiler: Compiler,
    backend: Backend,
    configured: Any,
    bare: Dispatch,
    by_size: Sequence[Sites],
    has_range: bool = False,
) -> Dispatch:
    """Choose which of a kernel's launches are timed and which are only checked, and read its config and ops."""
    site_of: dict[Launch, CallSite] = {}
    by_workload: dict[object, Launch] = {}
    uses, runs = [], defaultdict[Launch, float](float)
    for own in by_size:
        called = [site for site in own.sites if site.calls]
        found = _launches(configured, called if bare.calls or not own.weight else own.sites)
        launches = [by_workload.setdefault(launch.workload, launch) for launch in found]
        site_of = found | site_of  # The tuned sizes come first, and only their sites have real indices.
        if launches and (own.weight or (runs and launches[0].workload)):
            several = bool(own.weight) and sum(bool(size.weight) for size in by_size) > 1
            for launch, count in _counts(launches[: _MOST_TIMED if several else 1], called).items():
                uses.append((own, launch, count))
                runs[launch] += own.weight * count
    timed = sorted({launch for own, launch, _ in uses if own.weight}, key=_order)
    usual = {site.workload for own in by_size if not own.extreme for site in own.sites}
    others = [launch for launch in by_workload.values() if launch not in timed and launch.workload in usual]
    checked = [*timed, *others[: max(_MOST_LAUNCHES - len(timed), 2)]] if timed else []
    extremes = (launch for own, launch, _ in uses if own.extreme)
    kept = tuple(dict.fromkeys([*checked, *extremes])) if timed else ()
    named = [
        SizeUse(own.at, kept.index(launch), count, bool(own.weight))
        for own, launch, count in uses
        if own.at and launch in kept
    ]
    total = sum(runs[launch] for launch in timed)
    unlaunched = next((site.constants for own in by_size if own.weight for site in own.sites), ())
    constants = [site_of[launch].constants for launch in timed] or [unlaunched]
    kept = _with_indices(configured, [(launch, site_of[launch]) for launch in kept], len(timed))
    default, followers = applied_parts(launched_function(configured, bare.name, ()))
    dispatch = replace(
        bare,
        default=default,
        followers=followers,
        launches=kept,
        extremes=len(kept) - len(checked),
        weights=tuple(runs[launch] / total for launch in timed) if total else (1.0,),
        frequency=round(total / bare.calls, 9) if total else 1.0,
        uses=tuple(dict.fromkeys(named)),
    )
    return _with_ops(compiler, backend, dispatch, constants, has_range)


def _with_indices(
    configured: Any, launches: Sequence[tuple[Launch, CallSite]], timed: int
) -> tuple[Launch, ...]:
    """Say what is in the launches' index tensors. Those that are only checked do without a real run's values."""
    if not launches:
        return ()
    first = launches[0][1]
    reader = IndexReader(launched_function(configured, first.export, first.workload))
    return tuple(
        reader.with_indices(launch, site.indices if number < timed else dict)
        for number, (launch, site) in enumerate(launches)
    )


def _with_spread(digest: str, launches: Sequence[Launch]) -> str:
    """Add to a fingerprint how many positions the indices select, as a power of 4, since a time depends on that."""
    tensors = (tensor for launch in launches for tensor in launch.tensors)
    counts = [distinct_positions(tensor.indices, tensor) for tensor in tensors if tensor.indices]
    powers = [max(count.bit_length() - 1, 0) // 2 for count in counts]
    return hashlib.sha256(repr((digest, powers)).encode()).hexdigest() if any(powers) else digest


def _counts(launches: Sequence[Launch], sites: Sequence[CallSite]) -> dict[Launch, int]:
    """Count each launch's calls in one run. The last also stands for those that are not listed."""
    counts = dict.fromkeys(launches, 0)
    for site in sites:
        counts[next((one for one in launches if one.workload == site.workload), launches[-1])] += site.calls
    return counts


def _with_ops(
    compiler: Compiler, backend: Backend, dispatch: Dispatch, constants: Sequence[Any], has_range: bool
) -> Dispatch:
    """Fill in what is read from the function as a spec sees it. `constants` are those of each timed launch."""
    module = compiler.parse(dispatch.module)
    from_model = any(map(has_config, executables.dispatch_functions(module)))
    target = find_ops(module, "hal.executable.variant")[0].attributes["target"]
    function: Any = launched_function(as_a_spec_sees(compiler, module), dispatch.name, ())

    def described(bare: Dispatch) -> Dispatch:
        values = [executables.interpret(function, own) for own in constants]
        found = compute_ops(function)
        ops = [tuple(with_k_multiple(function, op, describe(op, own)) for op in found) for own in values]
        timed, parts = bare.launches[: len(bare.weights)], part_count(function)
        digest = bare.fingerprint or _with_spread(fingerprint(function, values[0]), timed)
        works = tuple(count_work(function, *pair, parts) for pair in zip(ops, values, strict=True))
        counted = replace(bare, work=_mean(works, bare.weights), works=works if len(works) > 1 else ())
        return replace(counted, fingerprint=digest, ops=ops[0], root=root_index(ops[0]), parts=parts)

    names = {name for op in compute_ops(function) for name in op.attributes}
    indexed, may_be_empty = uses_indices(function), executables.may_be_empty(function)
    dispatch = replace(described(dispatch), indexed=indexed, may_be_empty=may_be_empty)
    if backend != "cpu":
        dispatch = replace(dispatch, graph=read_graph(function, target))
    if has_range and dispatch.root is not None:
        dispatch = _with_ranges(compiler, module, function, dispatch, compute_ops(function)[dispatch.root])
    if "translation_info" in function.attributes or "compilation_info" in names:
        if MICROKERNEL in names and not from_model:
            return replace(dispatch, microkernel=True)
        return replace(dispatch, skip_reason="the model gives its config")
    if not (passes := spec_passes.passes_for(dispatch.ops, backend)):
        return dispatch
    spec_passes.apply(compiler, module, passes)
    rewritten = replace(described(dispatch), rewrite=Rewrite(passes, dispatch.ops))
    return dispatch if rewritten.ops == dispatch.ops else rewritten


def _with_ranges(compiler: Compiler, module: Any, function: Any, dispatch: Dispatch, root: Any) -> Dispatch:
    stated = operand_ranges(function, root)
    provable = _provable_ranges(compiler, module, root, stated)
    digest = hashlib.sha256(repr((dispatch.fingerprint, stated)).encode()).hexdigest()
    assumptions = assumption_attributes(function) if len(provable) < len({own[0] for own in stated}) else ()
    return replace(dispatch, fingerprint=digest, ranges=provable, assumptions=assumptions)


def _provable_ranges(
    compiler: Compiler, module: Any, op: Any, options: Sequence[tuple[object, int, int, SizeRange]]
) -> tuple[tuple[int, int, SizeRange], ...]:
    """Return, for each loop, one operand, dimension and range among the `options` that a matcher can test.

    Each is tried, since IREE proves a bound by following a tensor back to its sizes, and it cannot follow one that
    is loaded from a binding.
    """
    definitions = []
    entry = [f"%op = transform.structured.match attributes {{{_MARK}}} in %func : ({ANY_OP}) -> {ANY_OP}"]
    for number, (_, operand, dimension, sizes) in enumerate(options):
        checks = Matcher(ranges={(operand, dimension): sizes}).checks()
        mark = f'transform.annotate %op "{_MARK}{number}" : {ANY_OP}'
        definitions.append(sequence(f"test{number}", [*checks, mark], {"%op": ANY_OP}))
        # Suppressing a failure also carries on past it, so that has to happen one level up.
        definitions.append(sequence(f"try{number}", [include(f"test{number}", "%op")], {"%op": ANY_OP}))
        entry.append(include(f"try{number}", "%op", failures="suppress"))
    entry.append(f"transform.yield %func : {ANY_OP}")
    op.attributes[_MARK] = ir.UnitAttr.get(op.context)
    compiler.run_transform(module, print_spec("ranges", {}, definitions, entry, Stage.RANGES))
    by_loop = {own[0]: own[1:] for number, own in enumerate(options) if f"{_MARK}{number}" in op.attributes}
    for name in [name for name in op.attributes if name.startswith(_MARK)]:
        del op.attributes[name]
    return tuple(sorted(by_loop.values(), key=lambda found: found[:2]))


def _mean(works: Sequence[Work], weights: Sequence[float]) -> Work:
    if len(works) == 1:
        return works[0]
    pairs, flops = list(zip(weights, works, strict=True)), defaultdict[str, int](int)
    for weight, work in pairs:
        for element, count in work.matmul_flops.items():
            flops[element] += round(weight * count)
    moved = sum(weight * work.moved_bytes for weight, work in pairs)
    other = sum(weight * work.other_ops for weight, work in pairs)
    return Work(round(moved), dict(flops), round(other))


def _launches(configured: Any, sites: Sequence[CallSite]) -> dict[Launch, CallSite]:
    """Return one launch for each set of sizes, the largest first. Of equals, take the one that needs least memory."""
    found, by_sizes = {}, dict[object, Launch]()
    for site in dict.fromkeys(sites):
        function = launched_function(configured, site.export, site.workload)
        if launch := executables.read_launch(function, site.workload, site.constants):
            found[launch] = site
    for launch in sorted(found, key=_order):
        by_sizes.setdefault(launch.workload, launch)
    return {launch: found[launch] for launch in by_sizes.values()}


def _order(launch: Launch) -> tuple[object, ...]:
    return -sum(tensor.size_bytes for tensor in launch.tensors), sum(launch.binding_bytes), launch.workload
