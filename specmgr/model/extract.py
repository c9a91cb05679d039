"""Lower a model to its dispatches, and find where and at which sizes it launches each."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specmgr.core.calls import ASSUMED_SIZES, Argument, Call, Parameter, Size
from specmgr.core.errors import CompileError, InputError, LoweringError
from specmgr.core.files import Source, write_atomically
from specmgr.core.records import Dispatch, Flags
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import has_config
from specmgr.iree.ir import executables, host_code
from specmgr.iree.ir.host_code import CallSite, HostInterpreter
from specmgr.iree.ir.mlir import serialized
from specmgr.iree.ir.origins import read_origins
from specmgr.iree.probes import probe_model
from specmgr.iree.release import EMBEDDED_SPEC
from specmgr.iree.target import Chip
from specmgr.model.inputs import (
    GivenInput,
    bind_inputs,
    bind_sizes,
    label,
    missing_inputs,
    read_inputs,
)
from specmgr.model.kernels import Sites, read_kernels
from specmgr.model.open import as_model, is_dump, parse_model
from specmgr.model.other_sizes import OtherSizes


@dataclass(frozen=True)
class Selection:
    """Which entry points make up a run of the model, and with which inputs."""

    function: str | None = None
    inputs: tuple[str, ...] = ()
    needs_one_function: bool = False
    assume_sizes: bool = False
    sizes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lowering:
    """A model as IREE splits it into dispatches under one set of compiler flags. A run may hold several."""

    flags: Flags
    """What it adds to the run's compiler flags."""
    path: Path
    """The whole model, at the phase `executable-sources`."""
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
    """How many assertions a run checks. IREE moves no work across one, so each can end a submission."""
    sizes: tuple[Size, ...] = ()
    """The sizes of `--at`. If there are any, a run of the model is one of the `calls`, and not all of them."""
    real_calls: Mapping[str, int] = field(default_factory=dict)
    """How often each dispatch is really launched, if calls have repeats. Those count as weights, and are not run."""


def lower_model(
    compiler: Compiler, source: Source, chip: Chip, selection: Selection, path: Path, flags: Flags = ()
) -> Lowering:
    """Lower a model, and write it to `path`. `flags` are those that this compiler adds to the run's."""
    module = parse_model(compiler, source)
    is_late_dump = is_dump(module) and has_config(module)
    try:
        if is_dump(module):
            module = as_model(compiler, module, source.name, chip)
        declared = host_code.declared_tensors(module)
        compiler.run(module, stop="abi")
        parameters = host_code.parameters(module)
        compiler.run(module, "abi", "flow")
        origins = read_origins(module)
        compiler.run(module, "flow", "executable-sources")
    except CompileError as error:
        message = f"{error}\nIREE cannot compile this model, so there is nothing to tune."
        raise LoweringError(message) from error

    runs = _Runs(module, selection, declared)
    code, by_export = executables.cut_out_each(module), _by_export(runs.by_size)
    executable = {site.export: site.executable for size in runs.by_size for site in size.sites}
    dispatches = tuple(
        replace(kernel, origin=origins.get(export, kernel.origin))
        for export, by_size in by_export.items()
        for kernel in read_kernels(compiler, chip.backend, code[executable[export]], flags, by_size)
    )
    if is_late_dump:  # A kernel's rule would be for a function that its model never has when specs run.
        reason = "it was dumped after specs run; give the model, or a dump of its sources"
        dispatches = tuple(replace(dispatch, graph=reason) for dispatch in dispatches)
    write_atomically(path, serialized(module))
    return Lowering(
        flags=flags,
        path=path,
        dispatches=dispatches,
        calls=tuple(runs.calls),
        other_calls=tuple(runs.other_calls),
        parameters=parameters,
        embeds_spec=EMBEDDED_SPEC in module.attributes,
        warnings=tuple(runs.warnings),
        extra_submissions=runs.extra_submissions,
        assertions=runs.assertions,
        sizes=tuple(runs.sizes),
        real_calls=runs.real_calls if any(call.repeats > 1 for call in runs.calls) else Counter(),
    )


def make_probes(compiler: Compiler, chip: Chip, matmul_types: Collection[str]) -> Mapping[str, Dispatch]:
    """Return the dispatches whose times give the device's peak rates, by the name of each rate."""
    text, work = probe_model(compiler, chip, matmul_types)
    probes = lower_model(compiler, Source("<probes>", text.encode()), chip, Selection(), Path(os.devnull))
    return {name: replace(d, work=work[name]) for name, d in zip(work, probes.dispatches, strict=True)}


class _Runs:
    """Interprets a model's entry points at the selected sizes and at some others, to find each launch."""

    def __init__(
        self, module: Any, selection: Selection, declared: Mapping[tuple[str, int], Argument]
    ) -> None:
        self.calls: list[Call] = []
        self.other_calls: list[Call] = []
        self.sizes: list[Size] = []
        self.warnings: list[str] = []
        self.real_calls = Counter[str]()
        self.extra_submissions = self.assertions = 0
        self._module, self._selection, self._given = module, selection, read_inputs(selection.inputs)
        self._tuned: list[Sites] = []
        self._others: list[Sites] = []
        needs_one = selection.needs_one_function or bool(selection.inputs or selection.sizes)
        chosen = host_code.select_functions(module, selection.function, needs_one)
        idle = host_code.initializer_sites(module)
        for function in host_code.entry_points(module):
            arguments = host_code.signature(module, function, declared)
            if function in chosen:
                self._follow(function, arguments)
            else:
                idle += self._run(_assume_sizes(module, function, arguments, ())).sites
        if not self.sizes:  # Then one run of the model calls each of the chosen functions.
            at = next((own.at for own in self._tuned if own.at), "")
            self._tuned = [Sites(at, [site for own in self._tuned for site in own.sites], 1.0)]
        first, *rest = self._tuned
        first = replace(first, sites=[*first.sites, *(replace(site, calls=0) for site in idle)])
        self.by_size = [first, *rest, *self._others]

    def _run(self, call: Call) -> HostInterpreter:
        return HostInterpreter(self._module).call(call)

    def _follow(self, function: str, arguments: Sequence[Argument]) -> None:
        given, selection = self._given, self._selection
        missing = None if selection.sizes else missing_inputs(function, arguments, len(given))
        if selection.sizes:
            sizes = self.sizes = bind_sizes(function, arguments, given, selection.sizes)
        elif missing and selection.assume_sizes:
            sizes = [Size("", 1.0, _assume_sizes(self._module, function, arguments, given))]
            self.warnings.append(f"{missing}. For now they are assumed.")
        else:
            call = bind_inputs(function, arguments, given)
            sizes = [Size(label(call, arguments), 1.0, call)]
        for size in sizes:
            run = self._run(size.call)
            if not run.consistent and not missing:
                option = f"--at {size.at}" if selection.sizes else "--input"
                assumption = f"@{function} assumes a range or a divisor of its sizes"
                raise InputError(f"{assumption} that {option} does not meet")
            self.calls.append(replace(size.call, repeats=run.repeats))
            self._tuned.append(Sites(size.at, run.sites, size.weight))
        self.extra_submissions += max(run.submissions - 1, 0)
        self.assertions += run.assertions
        self.real_calls.update(site.export for site in run.sites)
        self._follow_others([size.call for size in sizes], arguments, with_extremes=not missing)

    def _follow_others(
        self, tuned: Sequence[Call], arguments: Sequence[Argument], with_extremes: bool
    ) -> None:
        """Find the launches at sizes that are not tuned, at which winners are checked and timed."""
        run = functools.cache(self._run)
        sizes = OtherSizes(arguments, lambda call: run(call).consistent)
        for call in tuned:
            others = [other for other in sizes.near(call) if other not in self.calls]
            if new := next((other for other in others if other not in self.other_calls), None):
                self.other_calls.append(new)
            self._others += (Sites(label(other, arguments), run(other).sites) for other in others)
        for other in sizes.extremes(tuned) if with_extremes else ():
            self._others.append(Sites(label(other, arguments), run(other).sites, extreme=True))


def _assume_sizes(
    module: Any, function: str, arguments: Sequence[Argument], given: Sequence[GivenInput]
) -> Call:
    calls = [bind_inputs(function, arguments, given, size) for size in ASSUMED_SIZES]
    return next((call for call in calls if HostInterpreter(module).call(call).consistent), calls[0])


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
