"""From a model to its dispatches. All of this runs in a compiler's worker."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specmgr.compiler import Compiler, bytecode, find_ops, symbol_name
from specmgr.dispatch import dumps, host, ops, rewrites
from specmgr.dispatch.executables import cut_out, interpret, launched_function, may_be_empty, read_launch
from specmgr.dispatch.host import Host, Site
from specmgr.dispatch.work import count_work
from specmgr.errors import CompileError, InputError
from specmgr.files import Source, write_atomically
from specmgr.inputs import (
    ASSUMED_SIZES,
    Argument,
    Call,
    Parameter,
    at_other_sizes,
    bind_inputs,
    missing_inputs,
)
from specmgr.model import parse_model
from specmgr.records import DEFAULT, MICROKERNEL, Config, Dispatch, Launch, Rewrite
from specmgr.specs import trace
from specmgr.target import Backend, Chip

# Passes change the ops before a spec sees them, and on the CPU after it too. A spec with no entry point
# stops the pipeline at that very place, and leaves the IR there to be read.
_STOPPING_SPEC = "module attributes {transform.with_named_sequence} {}"

_MOST_LAUNCHES = 8
_INDEXING_OPS = ("tensor.extract", "iree_linalg_ext.gather", "iree_linalg_ext.scatter")


@dataclass(frozen=True)
class Selection:
    """Which entry points make up a run of the model, and with which inputs."""

    function: str | None = None
    inputs: tuple[str, ...] = ()
    needs_one_function: bool = False
    assume_sizes: bool = False


@dataclass(frozen=True)
class Program:
    lowered: Path
    """The whole model, as bytecode at the phase `executable-sources`."""
    dispatches: tuple[Dispatch, ...]
    calls: tuple[Call, ...]
    other_calls: tuple[Call, ...]
    """The same calls at other dynamic sizes."""
    parameters: tuple[Parameter, ...]
    embeds_spec: bool
    warnings: tuple[str, ...]


def read_program(
    compiler: Compiler, source: Source, chip: Chip, selection: Selection, lowered: Path
) -> Program:
    module = parse_model(compiler, source)
    try:
        if dumps.is_dump(module):
            module = dumps.as_model(compiler, module, source.name, chip)
        compiler.run(module, stop="abi")
        parameters = host.parameters(module)
        compiler.run(module, "abi", "executable-sources")
    except CompileError as error:
        raise InputError(f"{error}\nIREE cannot compile this model, so there is nothing to tune.") from error

    chosen = host.select_functions(
        module, selection.function, selection.needs_one_function or bool(selection.inputs)
    )
    calls, other_calls, warnings = [], [], []
    tuned: list[Site] = []
    resized: list[Site] = []
    idle = host.initializer_sites(module)
    for function in host.entry_points(module):
        arguments = host.signature(module, function)
        if function not in chosen:
            idle += Host(module).call(_assume_sizes(module, function, arguments, ())).sites
            continue
        missing = missing_inputs(function, arguments, len(selection.inputs))
        if missing and selection.assume_sizes:
            call = _assume_sizes(module, function, arguments, selection.inputs)
            warnings.append(f"{missing}. For now they are assumed.")
        else:
            call = bind_inputs(function, arguments, selection.inputs)
        run = Host(module).call(call)
        if not run.consistent and not missing:
            raise InputError(
                f"@{function} assumes a range or a divisor of its sizes that --input does not meet"
            )
        calls.append(call)
        tuned += run.sites
        others = {other: Host(module).call(other) for other in at_other_sizes(call, arguments)}
        other_calls += [other for other, run in others.items() if run.consistent][:1]
        resized += [site for run in others.values() if run.consistent for site in run.sites]

    sites = _by_export([*tuned, *(dataclasses.replace(site, calls=0) for site in idle)])
    other_sites = _by_export(resized)
    executables = {symbol_name(op): op for op in find_ops(module, "hal.executable")}
    dispatches = tuple(
        _read_dispatch(
            compiler,
            chip.backend,
            cut_out(module, executables[found[0].executable]),
            found,
            other_sites[export],
        )
        for export, found in sites.items()
    )
    write_atomically(lowered, bytecode(module))
    return Program(
        lowered,
        dispatches,
        tuple(calls),
        tuple(other_calls),
        parameters,
        trace.EMBEDDED_SPEC in module.attributes,
        tuple(warnings),
    )


def configure(compiler: Compiler, code: bytes, spec: str | None, verify: bool = True) -> Any:
    """Take a module from `executable-sources` through IREE's configuration, with the spec if there is one."""
    module = compiler.parse(Source("<lowered>", code))
    built_in = any("enable-default-tuning-specs" in flag for flag in compiler.flags)
    if spec is not None and (built_in or trace.EMBEDDED_SPEC in module.attributes):
        trace.configure(
            compiler, module, [Source("<tuned>", spec.encode())]
        )  # This links ours ahead of theirs.
        return module
    if spec is not None:
        compiler.embed_spec(module, compiler.parse(spec))
    compiler.run(module, "executable-sources", "executable-configurations", verify)
    return module


def own_config(compiler: Compiler, dispatch: Dispatch) -> Config | None:
    """What this compiler's heuristics choose for the ops as a rule sees them, if a rule can say the same."""
    code = dispatch.module
    try:
        if dispatch.rewrite:
            module = _as_a_spec_sees(compiler, compiler.parse(Source("<lowered>", code)))
            rewrites.apply(compiler, module, dispatch.rewrite.passes)
            del module.attributes[trace.EMBEDDED_SPEC]
            code = bytecode(module)
        function = launched_function(configure(compiler, code, None), dispatch.name, dispatch.workload)
    except CompileError:
        return None
    found, config = ops.compute_ops(function), ops.applied_config(function)
    same_root = (
        len(found) == len(dispatch.ops)
        and "lowering_config" in found[dispatch.root or 0].attributes
        and not any(a.op == dispatch.root and a.name == "lowering_config" for a in config.annotations)
    )
    return config if same_root and config != DEFAULT else None


def _as_a_spec_sees(compiler: Compiler, module: Any) -> Any:
    with contextlib.suppress(CompileError):
        trace.run_with_only(compiler, module, _STOPPING_SPEC)
    return module


def _assume_sizes(module: Any, function: str, arguments: Sequence[Argument], given: Sequence[str]) -> Call:
    calls = [bind_inputs(function, arguments, given, size) for size in ASSUMED_SIZES]
    return next((call for call in calls if Host(module).call(call).consistent), calls[0])


def _by_export(sites: Sequence[Site]) -> dict[str, list[Site]]:
    found = defaultdict(list)
    for site in sites:
        found[site.export].append(site)
    return found


def _read_dispatch(
    compiler: Compiler, backend: Backend, code: bytes, sites: list[Site], other_sites: list[Site]
) -> Dispatch:
    name, calls = sites[0].export, sum(site.calls for site in sites)
    sites = [site for site in sites if site.calls] or sites
    bare = Dispatch(name, calls, code, "", (), None, DEFAULT, ())
    try:
        configured = configure(compiler, code, None)
    except CompileError as error:
        return dataclasses.replace(bare, obstacle=f"IREE cannot configure it: {error.first.message}")
    if launched_function(configured, name, sites[0].workload) is None:
        return dataclasses.replace(bare, obstacle="it was compiled outside of IREE")
    launches = _launches(configured, sites)
    site = next(iter(launches.values()), sites[0])

    workloads = {launch.workload for launch in launches}
    others = [launch for launch in _launches(configured, other_sites) if launch.workload not in workloads]
    dispatch = dataclasses.replace(
        bare,
        default=ops.applied_config(launched_function(configured, name, site.workload)),
        launches=(*launches, *others)[:_MOST_LAUNCHES] if launches else (),
    )
    return _with_ops(compiler, backend, dispatch, site)


def _with_ops(compiler: Compiler, backend: Backend, dispatch: Dispatch, site: Site) -> Dispatch:
    """Fill in what is read from the dispatch's function as a spec sees it."""
    module = compiler.parse(Source("<lowered>", dispatch.module))
    from_model = any(map(trace.has_config, trace.dispatch_functions(module)))
    function: Any = launched_function(_as_a_spec_sees(compiler, module), dispatch.name, site.workload)
    values = interpret(function, site.constants)
    found = ops.compute_ops(function)
    described = tuple(ops.describe(op, values) for op in found)
    configured = "translation_info" in function.attributes or any(
        "compilation_info" in op.attributes for op in found
    )
    microkernel = configured and not from_model and any(MICROKERNEL in op.attributes for op in found)
    dispatch = dataclasses.replace(
        dispatch,
        fingerprint=ops.fingerprint(function, values),
        ops=described,
        root=ops.root_index(described),
        indexed=bool(find_ops(function, *_INDEXING_OPS)),
        obstacle="the model gives its config" if configured and not microkernel else None,
        microkernel=microkernel,
        may_be_empty=may_be_empty(function),
        work=count_work(function, described, values),
    )
    if configured or not (passes := rewrites.passes_for(described, backend)):
        return dispatch
    rewrites.apply(compiler, module, passes)
    values = interpret(function, site.constants)
    rewritten = tuple(ops.describe(op, values) for op in ops.compute_ops(function))
    if rewritten == described:
        return dispatch
    return dataclasses.replace(
        dispatch,
        ops=rewritten,
        root=ops.root_index(rewritten),
        rewrite=Rewrite(passes, described),
        work=count_work(function, rewritten, values),
    )


def _launches(configured: Any, sites: list[Site]) -> dict[Launch, Site]:
    """One launch for each set of sizes, the largest first. Of equals, the one that needs least memory."""
    found = {
        launch: site
        for site in dict.fromkeys(sites)
        if (
            launch := read_launch(
                launched_function(configured, site.export, site.workload), site.workload, site.constants
            )
        )
    }
    by_sizes: dict[object, Launch] = {}
    for launch in sorted(found, key=lambda x: (-sum(t.size_bytes for t in x.tensors), sum(x.binding_bytes))):
        by_sizes.setdefault(launch.workload, launch)
    return {launch: found[launch] for launch in by_sizes.values()}
