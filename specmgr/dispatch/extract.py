"""Lower a model to its dispatches, and read what tuning needs to know of each."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specmgr.calls import ASSUMED_SIZES, Argument, Call, Parameter
from specmgr.compiler import dumps, executables, host_code, rewrites
from specmgr.compiler.config_reader import applied_config, has_config
from specmgr.compiler.embedded_specs import as_a_spec_sees
from specmgr.compiler.executables import launched_function
from specmgr.compiler.host_code import CallSite, HostInterpreter
from specmgr.compiler.mlir import bytecode
from specmgr.compiler.op_counts import count_work
from specmgr.compiler.ops import compute_ops, describe, fingerprint, root_index, uses_indices
from specmgr.compiler.probe_kernels import probe_model
from specmgr.compiler.release import EMBEDDED_SPEC, MICROKERNEL
from specmgr.compiler.session import Compiler
from specmgr.compiler.split_ops import part_count
from specmgr.compiler.target import Chip
from specmgr.errors import CompileError, InputError, LoweringError
from specmgr.files import Source, write_atomically
from specmgr.frontend.input_syntax import GivenInput, read_inputs
from specmgr.frontend.inputs import at_other_sizes, bind_inputs, missing_inputs
from specmgr.frontend.model import parse_model
from specmgr.records import DEFAULT, Backend, Config, Dispatch, Flags, Launch, Rewrite
from specmgr.specs.apply import apply_spec

UNCONFIGURABLE = "IREE cannot configure it"
_MOST_LAUNCHES = 8

_Sites = list[CallSite]


@dataclass(frozen=True)
class Selection:
    """Which entry points make up a run of the model, and with which inputs."""

    function: str | None = None
    inputs: tuple[str, ...] = ()
    needs_one_function: bool = False
    assume_sizes: bool = False


@dataclass(frozen=True)
class Lowering:
    """A model as IREE splits it into dispatches under one set of compiler flags. A run may hold several."""

    flags: Flags
    """What it adds to the run's compiler flags."""
    path: Path
    """The whole model, as bytecode at the phase `executable-sources`."""
    dispatches: tuple[Dispatch, ...]
    calls: tuple[Call, ...]
    other_calls: tuple[Call, ...]
    """The same calls at other dynamic sizes."""
    parameters: tuple[Parameter, ...]
    embeds_spec: bool
    warnings: tuple[str, ...]
    extra_submissions: int = 0
    """How many times a run hands work to the device, beyond once for each function."""
    assertions: int = 0
    """How many a run checks. IREE moves no work across one, so each can end a submission."""


def lower_model(
    compiler: Compiler, source: Source, chip: Chip, selection: Selection, path: Path, flags: Flags = ()
) -> Lowering:
    """Lower a model, and write it to `path`. `flags` are those that this compiler adds to the run's."""
    module = parse_model(compiler, source)
    try:
        if dumps.is_dump(module):
            module = dumps.as_model(compiler, module, source.name, chip)
        compiler.run(module, stop="abi")
        parameters = host_code.parameters(module)
        compiler.run(module, "abi", "executable-sources")
    except CompileError as error:
        raise LoweringError(
            f"{error}\nIREE cannot compile this model, so there is nothing to tune."
        ) from error

    given = read_inputs(selection.inputs)
    needs_one = selection.needs_one_function or bool(selection.inputs)
    chosen = host_code.select_functions(module, selection.function, needs_one)
    calls, other_calls, warnings = [], [], []
    tuned: list[CallSite] = []
    resized: list[CallSite] = []
    extra_submissions = assertions = 0
    idle = host_code.initializer_sites(module)
    for function in host_code.entry_points(module):
        arguments = host_code.signature(module, function)
        if function not in chosen:
            idle += HostInterpreter(module).call(_assume_sizes(module, function, arguments, ())).sites
            continue
        missing = missing_inputs(function, arguments, len(given))
        if missing and selection.assume_sizes:
            call = _assume_sizes(module, function, arguments, given)
            warnings.append(f"{missing}. For now they are assumed.")
        else:
            call = bind_inputs(function, arguments, given)
        run = HostInterpreter(module).call(call)
        if not run.consistent and not missing:
            problem = "assumes a range or a divisor of its sizes that --input does not meet"
            raise InputError(f"@{function} {problem}")
        calls.append(call)
        tuned += run.sites
        extra_submissions += max(run.submissions - 1, 0)
        assertions += run.assertions
        others = {other: HostInterpreter(module).call(other) for other in at_other_sizes(call, arguments)}
        other_calls += [other for other, run in others.items() if run.consistent][:1]
        resized += [site for run in others.values() if run.consistent for site in run.sites]

    sites = _by_export([*tuned, *(replace(site, calls=0) for site in idle)])
    other_sites, code = _by_export(resized), executables.cut_out_each(module)
    dispatches = tuple(
        _read_dispatch(compiler, chip.backend, code[found[0].executable], flags, found, other_sites[export])
        for export, found in sites.items()
    )
    write_atomically(path, bytecode(module))
    calling, embeds = (tuple(calls), tuple(other_calls), parameters), EMBEDDED_SPEC in module.attributes
    return Lowering(flags, path, dispatches, *calling, embeds, tuple(warnings), extra_submissions, assertions)


def make_probes(compiler: Compiler, chip: Chip, matmul_types: Collection[str]) -> Mapping[str, Dispatch]:
    """Return the dispatches whose times give the device's peak rates, by the name of each rate."""
    text, work = probe_model(compiler, chip, matmul_types)
    probes = lower_model(compiler, Source("<probes>", text.encode()), chip, Selection(), Path(os.devnull))
    return {name: replace(d, work=work[name]) for name, d in zip(work, probes.dispatches, strict=True)}


def heuristic_config(compiler: Compiler, dispatch: Dispatch) -> Config | None:
    """Return what this compiler's heuristics choose for the ops as a rule sees them, if a rule can say the same."""
    code = dispatch.module
    try:
        if dispatch.rewrite:
            module = as_a_spec_sees(compiler, compiler.parse(code))
            rewrites.apply(compiler, module, dispatch.rewrite.passes)
            del module.attributes[EMBEDDED_SPEC]
            code = bytecode(module)
        function = launched_function(apply_spec(compiler, code, None), dispatch.name, dispatch.workload)
    except CompileError:
        return None
    found, config = compute_ops(function), applied_config(function)
    same_root = (
        len(found) == len(dispatch.ops)
        and "lowering_config" in found[dispatch.root or 0].attributes
        and not any(a.op == dispatch.root and a.name == "lowering_config" for a in config.annotations)
    )
    return config if same_root and config != DEFAULT else None


def _assume_sizes(
    module: Any, function: str, arguments: Sequence[Argument], given: Sequence[GivenInput]
) -> Call:
    calls = [bind_inputs(function, arguments, given, size) for size in ASSUMED_SIZES]
    return next((call for call in calls if HostInterpreter(module).call(call).consistent), calls[0])


def _by_export(sites: Sequence[CallSite]) -> dict[str, list[CallSite]]:
    found = defaultdict(list)
    for site in sites:
        found[site.export].append(site)
    return found


def _read_dispatch(
    compiler: Compiler, backend: Backend, code: bytes, flags: Flags, sites: _Sites, other_sites: _Sites
) -> Dispatch:
    name, calls = sites[0].export, sum(site.calls for site in sites)
    sites = [site for site in sites if site.calls] or sites
    bare = Dispatch(name, calls, code, "", (), None, DEFAULT, (), flags=flags)
    try:
        configured = apply_spec(compiler, code, None)
    except CompileError as error:
        return replace(bare, skip_reason=f"{UNCONFIGURABLE}: {error.first.message}")
    if launched_function(configured, name, sites[0].workload) is None:
        return replace(bare, skip_reason="it was compiled outside of IREE")
    launches = _launches(configured, sites)
    site = next(iter(launches.values()), sites[0])

    workloads = {launch.workload for launch in launches}
    others = [launch for launch in _launches(configured, other_sites) if launch.workload not in workloads]
    default = applied_config(launched_function(configured, name, site.workload))
    kept = (*launches, *others)[:_MOST_LAUNCHES] if launches else ()
    dispatch = replace(bare, default=default, launches=kept)
    return _with_ops(compiler, backend, dispatch, site)


def _with_ops(compiler: Compiler, backend: Backend, dispatch: Dispatch, site: CallSite) -> Dispatch:
    """Fill in what is read from the dispatch's function as a spec sees it."""
    module = compiler.parse(dispatch.module)
    from_model = any(map(has_config, executables.dispatch_functions(module)))
    function: Any = launched_function(as_a_spec_sees(compiler, module), dispatch.name, site.workload)

    def described(bare: Dispatch) -> Dispatch:
        values = executables.interpret(function, site.constants)
        ops = tuple(describe(op, values) for op in compute_ops(function))
        digest = bare.fingerprint or fingerprint(function, values)
        work = count_work(function, ops, values, parts := part_count(function))
        return replace(bare, fingerprint=digest, ops=ops, root=root_index(ops), work=work, parts=parts)

    names = {name for op in compute_ops(function) for name in op.attributes}
    dispatch = replace(
        described(dispatch), indexed=uses_indices(function), may_be_empty=executables.may_be_empty(function)
    )
    if "translation_info" in function.attributes or "compilation_info" in names:
        if MICROKERNEL in names and not from_model:
            return replace(dispatch, microkernel=True)
        return replace(dispatch, skip_reason="the model gives its config")
    if not (passes := rewrites.passes_for(dispatch.ops, backend)):
        return dispatch
    rewrites.apply(compiler, module, passes)
    rewritten = replace(described(dispatch), rewrite=Rewrite(passes, dispatch.ops))
    return dispatch if rewritten.ops == dispatch.ops else rewritten


def _launches(configured: Any, sites: _Sites) -> dict[Launch, CallSite]:
    """Return one launch for each set of sizes, the largest first. Of equals, take the one that needs least memory."""
    found, by_sizes = {}, dict[object, Launch]()
    for site in dict.fromkeys(sites):
        function = launched_function(configured, site.export, site.workload)
        if launch := executables.read_launch(function, site.workload, site.constants):
            found[launch] = site
    for launch in sorted(found, key=lambda x: (-sum(t.size_bytes for t in x.tensors), sum(x.binding_bytes))):
        by_sizes.setdefault(launch.workload, launch)
    return {launch: found[launch] for launch in by_sizes.values()}
