"""Lower a model to its dispatches, and find where and at which sizes it launches each."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specmgr.core.calls import ASSUMED_SIZES, Argument, Call, Parameter, Request, Size, StateCopy
from specmgr.core.errors import CompileError, InputError, LoweringError
from specmgr.core.files import Source, write_atomically
from specmgr.core.records import Dispatch, Flags
from specmgr.core.signature import DynamicSize, size_problem
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import has_config
from specmgr.iree.ir import executables, host_code, state
from specmgr.iree.ir.copies import state_copies
from specmgr.iree.ir.data_flow import DataFlow, tag_data_uses
from specmgr.iree.ir.host_code import CallSite
from specmgr.iree.ir.mlir import serialized
from specmgr.iree.ir.origins import read_origins
from specmgr.iree.ir.symbolic_shapes import bound_sizes
from specmgr.iree.probes import probe_model
from specmgr.iree.release import EMBEDDED_SPEC
from specmgr.iree.target import Chip
from specmgr.model.importers import ImportedModel
from specmgr.model.inputs import missing_inputs, read_inputs
from specmgr.model.kernels import Sites, read_kernels
from specmgr.model.open import as_model, is_dump, parse_model
from specmgr.model.other_sizes import OtherSizes
from specmgr.model.real_run import RealRuns, Trace, WeightFiles
from specmgr.model.requests import (
    OpenCall,
    assume_sizes,
    bind_request,
    bind_sizes,
    label,
    open_call,
    read_calls,
    uncovered_input,
    with_examples,
)
from specmgr.model.workload import Workload


@dataclass(frozen=True)
class Selection:
    """Which entry points make up a run of the model, and with which inputs."""

    function: str | None = None
    inputs: tuple[str, ...] = ()
    needs_one_function: bool = False
    assume_sizes: bool = False
    sizes: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()
    weight_files: WeightFiles = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Lowering:
    """A model as IREE splits it into dispatches under one set of compiler flags. A run may hold several."""

    flags: Flags
    """What it adds to the run's compiler flags."""
    path: Path
    """The whole model, at the phase `executable-sources`."""
    dispatches: tuple[Dispatch, ...]
    requests: tuple[Request, ...]
    """One for each of the `sizes`, or only one."""
    other_requests: tuple[Request, ...]
    """The same calls at other dynamic sizes."""
    parameters: tuple[Parameter, ...]
    embeds_spec: bool
    warnings: tuple[str, ...]
    extra_submissions: int = 0
    """How many times a run hands work to the device, beyond once for each function."""
    assertions: int = 0
    """How many assertions a run checks. IREE moves no work across one, so each can end a submission."""
    sizes: tuple[Size, ...] = ()
    """The sizes of `--at`."""
    real_calls: Mapping[str, int] = field(default_factory=dict)
    """How often each dispatch is really launched, if calls have repeats. Those count as weights, and are not run."""
    named_calls: Request = ()
    """The calls of `--call`, each of which gets a time of its own."""
    state_copies: tuple[StateCopy, ...] = ()
    traces: Mapping[str, Trace] = field(default_factory=dict, repr=False)
    """What its real runs have shown, which other lowerings of the same selection can reuse."""
    has_state: bool = False
    """Whether its calls may change its globals, so that its builds have functions that reset those."""
    uncovered_input: str | None = None
    """The size of `--input`, if there are sizes of `--at` and it is not among them."""


def lower_model(
    compiler: Compiler,
    source: Source,
    chip: Chip,
    selection: Selection,
    path: Path,
    flags: Flags = (),
    traces: Mapping[str, Trace] | None = None,
) -> Lowering:
    """Lower a model, and write it to `path`. `flags` are those that this compiler adds to the run's."""
    module = parse_model(compiler, source)
    is_late_dump = is_dump(module) and has_config(module)
    try:
        if is_dump(module):
            module = as_model(compiler, module, source.name, chip)
        declared, stated = host_code.declared_tensors(module), bound_sizes(module)
        compiler.run(module, stop="abi")
        parameters, updated = host_code.parameters(module), state.updated_arguments(module)
        defined = state.lower_to_flow(compiler, module)
        origins = read_origins(module)
        at_flow = module.clone(ip=False).operation if tag_data_uses(module) else None
        has_state = state.lower_from_flow(compiler, module, defined)
    except CompileError as error:
        message = f"{error}\nIREE cannot compile this model, so there is nothing to tune."
        raise LoweringError(message) from error

    signatures = {
        name: [
            replace(argument, updated=(name, position) in updated and not argument.storage)
            for position, argument in enumerate(host_code.signature(module, name, declared))
        ]
        for name in host_code.entry_points(module)
    }
    stated |= {name: stored.sizes for name, stored in host_code.stated_signatures(module).items()}
    calls, real_runs = _open_calls(source, selection, signatures), None
    with contextlib.ExitStack() as owned:
        if at_flow is not None:
            flow = DataFlow(at_flow, [call.function for call in calls])
            real_runs = RealRuns(compiler, flow, parameters, selection.weight_files, traces or {})
            owned.callback(real_runs.close)
        workload = Workload(module, real_runs)
        runs = _Runs(module, workload, selection, signatures, stated, calls)
        found = _read_dispatches(compiler, chip, module, flags, runs.by_size)
        warnings, traces = (*runs.warnings, *workload.warnings()), real_runs.traces if real_runs else {}
    dispatches = tuple(
        replace(kernel, origin=origins.get(export, kernel.origin))
        for export, kernels in found.items()
        for kernel in kernels
    )
    if is_late_dump:  # A kernel's rule would be for a function that its model never has when specs run.
        reason = "it was dumped after specs run; give the model, or a dump of its sources"
        dispatches = tuple(replace(dispatch, graph=reason) for dispatch in dispatches)
    write_atomically(path, serialized(module))
    return Lowering(
        flags=flags,
        path=path,
        dispatches=dispatches,
        requests=tuple(runs.requests),
        other_requests=tuple(runs.other_requests),
        parameters=parameters,
        embeds_spec=EMBEDDED_SPEC in module.attributes,
        warnings=warnings,
        extra_submissions=runs.extra_submissions,
        assertions=runs.assertions,
        sizes=tuple(runs.sizes),
        real_calls=runs.real_calls if any(call.repeats > 1 for call in runs.requests[0]) else Counter(),
        named_calls=runs.requests[0] if selection.calls else (),
        state_copies=tuple(runs.state_copies),
        traces=traces,
        has_state=has_state,
        uncovered_input=uncovered_input(calls, runs.sizes) if selection.inputs and runs.sizes else None,
    )


def make_probes(compiler: Compiler, chip: Chip, matmul_types: Collection[str]) -> Mapping[str, Dispatch]:
    """Return the dispatches whose times give the device's peak rates, by the name of each rate."""
    text, work = probe_model(compiler, chip, matmul_types)
    probes = lower_model(compiler, Source("<probes>", text.encode()), chip, Selection(), Path(os.devnull))
    return {name: replace(d, work=work[name]) for name, d in zip(work, probes.dispatches, strict=True)}


def _read_dispatches(
    compiler: Compiler, chip: Chip, module: Any, flags: Flags, by_size: Sequence[Sites]
) -> dict[str, list[Dispatch]]:
    """Return the kernels of each export. Those that wait for a real run's indices are read last."""
    code, by_export = executables.cut_out_each(module), _by_export(by_size)
    any_site = {site.export: site for size in by_size for site in size.sites}
    found = {
        name: read_kernels(compiler, chip.backend, code[any_site[name].executable], flags, by_export[name])
        for name in sorted(by_export, key=lambda name: any_site[name].tag is not None)
    }
    return {name: found[name] for name in by_export}


def _open_calls(
    source: Source, selection: Selection, signatures: Mapping[str, Sequence[Argument]]
) -> list[OpenCall]:
    """Return the calls of a request."""
    if selection.calls:
        texts = read_calls(selection.calls)
        names = [host_code.select_functions(list(signatures), text.function, True)[0] for text in texts]
        calls = [open_call(text, name, signatures[name]) for text, name in zip(texts, names, strict=True)]
    else:
        needs_one = selection.needs_one_function or bool(selection.inputs or selection.sizes)
        names = host_code.select_functions(list(signatures), selection.function, needs_one)
        calls = [OpenCall(name, signatures[name], read_inputs(selection.inputs)) for name in names]
    if not isinstance(source, ImportedModel):
        return calls
    return [with_examples(call, source.examples.get(call.function, ())) for call in calls]


class _Runs:
    """Interprets a model's requests at the selected sizes and at some others, to find each launch."""

    def __init__(
        self,
        module: Any,
        workload: Workload,
        selection: Selection,
        signatures: Mapping[str, Sequence[Argument]],
        stated: Mapping[str, Sequence[DynamicSize]],
        calls: Sequence[OpenCall],
    ) -> None:
        self.requests: list[Request] = []
        self.other_requests: list[Request] = []
        self.sizes: list[Size] = []
        self.warnings: list[str] = []
        self.real_calls = Counter[str]()
        self.extra_submissions = self.assertions = 0
        self._workload, self._selection, self._calls = workload, selection, calls
        self._stated = stated
        self._tuned: list[Sites] = []
        self._others: list[Sites] = []
        self._follow()
        idle = host_code.initializer_sites(module)
        for name in (name for name in signatures if all(name != call.function for call in calls)):
            idle += workload.sites(self._assume_sizes([OpenCall(name, signatures[name])]))
        first, *rest = self._tuned
        first = replace(first, sites=[*first.sites, *(replace(site, calls=0) for site in idle)])
        self.by_size = [first, *rest, *self._others]

    def _allows(self, request: Request) -> bool:
        return not any(self._size_problem(call, strict=True) for call in request) and all(
            self._workload.alone(call).consistent for call in request
        )

    def _size_problem(self, call: Call, strict: bool) -> str | None:
        """IREE drops all ties, and a bound that it has used to fold an op away, so the stated ones count too."""
        return size_problem(self._stated.get(call.function, ()), call.inputs, strict)

    def _require_allowed(self, size: Size) -> None:
        selection = self._selection
        option = f"--at {size.at}" if selection.sizes else "--call" if selection.calls else "--input"
        for call in size.request:
            problem = self._size_problem(call, strict=False)
            if problem or not self._workload.alone(call).consistent:
                unmet = f"@{call.function} assumes a range, a divisor or a tie of its sizes that {option} does not meet"
                raise InputError(f"{unmet}: {problem}" if problem else unmet)

    def _label(self, request: Request) -> str:
        return label(request, self._calls, only_open=False)

    def _assume_sizes(self, calls: Sequence[OpenCall]) -> Request:
        def assumed(call: OpenCall) -> Call:
            choices = [
                assume_sizes(call, size, self._stated.get(call.function, ())) for size in ASSUMED_SIZES
            ]
            return next((one for one in choices if self._allows((one,))), choices[0])

        return tuple(map(assumed, calls))

    def _follow(self) -> None:
        calls, selection = self._calls, self._selection
        needs = (
            missing_inputs(one.function, one.arguments, one.given, bool(selection.calls)) for one in calls
        )
        missing = [] if selection.sizes else list(filter(None, needs))
        if selection.sizes:
            sizes = self.sizes = bind_sizes(calls, selection.sizes)
        elif missing and selection.assume_sizes:
            sizes = [Size("", 1.0, self._assume_sizes(calls))]
            self.warnings += (f"{problem}. For now they are assumed." for problem in missing)
        elif missing:
            raise InputError(missing[0])
        else:
            request = bind_request(calls)
            sizes = [Size(self._label(request), 1.0, request)]
        smaller: list[Sites] = []
        for size in sizes:
            if not missing:
                self._require_allowed(size)
            runs = list(map(self._workload.alone, size.request))
            followed = self._workload.tuned(size.request)
            pairs = zip(followed.request, runs, strict=True)
            self.requests.append(
                tuple(replace(call, repeats=call.repeats * run.repeats) for call, run in pairs)
            )
            self._tuned.append(Sites(size.at, followed.sites, size.weight))
            smaller += (Sites("", sites) for sites in followed.smaller)
        runs = list(followed.runs)
        self.extra_submissions = sum(max(run.submissions - 1, 0) for run in runs)
        made = zip(self.requests[-1], runs, strict=True)
        self.state_copies = [copy for call, run in made for copy in state_copies(call, run.copies)]
        self.assertions = sum(run.assertions for run in runs)
        self.real_calls.update(site.export for run in runs for site in run.sites)
        self._follow_others([size.request for size in sizes], with_extremes=not missing)
        self._others += smaller

    def _follow_others(self, tuned: Sequence[Request], with_extremes: bool) -> None:
        """Find the launches at sizes that are not tuned, at which winners are checked and timed."""
        sizes = OtherSizes([call.arguments for call in self._calls], self._allows, self._stated)
        for request in tuned:
            others = [other for other in sizes.near(request) if other not in self.requests]
            if new := next((other for other in others if other not in self.other_requests), None):
                self.other_requests.append(new)
            self._others += (
                Sites(self._label(other), self._workload.sites(other, may_run=True)) for other in others
            )
        for other in sizes.extremes(tuned) if with_extremes else ():
            self._others.append(Sites(self._label(other), self._workload.sites(other), extreme=True))


def _by_export(by_size: Sequence[Sites]) -> dict[str, list[Sites]]:
    """Group the sites by dispatch. Leave out the dispatches that no tuned size launches."""
    own: list[dict[str, list[CallSite]]] = [defaultdict(list) for _ in by_size]
    for found, size in zip(own, by_size, strict=True):
        for site in size.sites:
            found[site.export].append(site)
    names = [name for found, size in zip(own, by_size, strict=True) if size.weight for name in found]
    return {
        name: [replace(size, sites=found[name]) for found, size in zip(own, by_size, strict=True)]
        for name in names
    }
