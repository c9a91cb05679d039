"""The `db export` command: write a model's spec from the store's confirmed winners, with no device."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from specmgr.commands.release_check import require_working_release
from specmgr.core.errors import InputError, SpecmgrError
from specmgr.core.files import Source, StrPath
from specmgr.core.ops import Kind
from specmgr.core.records import IREE, Config, Dispatch, Flags
from specmgr.core.worker import compiling
from specmgr.generators import GENERATORS, replaces_code, version_of
from specmgr.generators.base import TunedRule
from specmgr.iree.compiler import Compiler
from specmgr.iree.flags import codegen_flags, named_values, options_among, spelled, with_flags
from specmgr.iree.quirks.miscompiles import has_known_miscompiles, is_miscompiled
from specmgr.iree.release import COMPILER_VERSION
from specmgr.iree.target import Chip, Target, start_compiler
from specmgr.measure.context import TuneContext, open_context, selection_of, with_imported_data
from specmgr.measure.model_bench import ModelBench, bisect
from specmgr.model.extract import Lowering
from specmgr.model.open import dispatch_sources, open_model
from specmgr.options import Options
from specmgr.specs.apply import configure
from specmgr.specs.build import read_flags
from specmgr.specs.matcher import DispatchSignature, Matcher
from specmgr.specs.read import read_spec
from specmgr.specs.spec import RuleNote
from specmgr.specs.unchecked import with_unchecked
from specmgr.store import Store, StoredRun, config_key, latest_trials, named_store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.tuning.output import Destination, check_outputs
from specmgr.tuning.plan import match_dispatches
from specmgr.tuning.repairs import KnownMiscompiles, Repair, require_none
from specmgr.tuning.rules import emit_rules, expected_configs, gain_comment, spec_header
from specmgr.tuning.task import first_and_count

_MOST_HINTS = 3


@dataclass(frozen=True)
class StoredConfig:
    """A config that went into a run's spec. A repair that won no race has no times."""

    config: Config
    run: int
    default_us: float | None = None
    tuned_us: float | None = None


@dataclass(frozen=True)
class DispatchHistory:
    """What a store knows of one dispatch."""

    configs: Sequence[StoredConfig]
    """The best first."""
    tried: bool
    default_is_wrong: bool


class ConfigFinder:
    """The runs of a store that timed this chip with this compiler, and the configs that they confirmed."""

    def __init__(self, store: Store, target: Target, chip: Chip, flags: Flags, device: str | None) -> None:
        """`device` is all or a part of a product's name. It may be left out if there is only one."""
        self._store, self._flags = store, flags
        timed = [run for run in store.runs() if run.setup.get("device")]
        on_chip = [run for run in timed if run.setup.get("arch") in (chip.arch, target.name)]
        self._runs = {run.id: run for run in on_chip if run.setup.get("compiler") == COMPILER_VERSION}
        if not self._runs:
            raise InputError(_nothing_for(store, chip, timed, on_chip))
        product_name = target.name if target.name not in (chip.arch, "cpu") else None
        self.product = _choose_product(list(self._runs.values()), device, product_name)
        self._target = target
        variants = store.variant_flags()
        setups = (
            {**run.setup, "flags": [*run.setup["flags"], *added]}
            for run in self._runs.values()
            for added in variants.get(run.id, [()])
            if _code_options(with_flags(tuple(run.setup["flags"]), added)) == _code_options(flags)
        )
        distinct = {json.dumps(setup, sort_keys=True): setup for setup in setups}.values()
        self._caches = [(one["device"], TrialCache(store, Conditions(one), Options())) for one in distinct]
        self._configs_by_run: dict[int, dict[str, Config]] = {}

    def find(self, dispatch: Dispatch) -> DispatchHistory:
        # A default that is wrong on one product is wrong on the chip's others, which run the same code.
        repaired = [cache.keys(dispatch, repaired=True)[0] for _, cache in self._caches]
        repairing = {found.run for key in repaired for found in self._store.trials(key, dispatch.id)}
        # A config that agreed with a wrong default is wrong too, so only the repaired key counts then.
        keys = [c.keys(dispatch, bool(repairing))[0] for device, c in self._caches if device == self.product]
        trials = {key: latest_trials(self._store.trials(key, dispatch.id)) for key in keys}
        failed = {
            config_key(found.trial.config)
            for own in trials.values()
            for found in own
            if found.trial.status == "wrong_result"
        }
        tried = {found.trial.config: found.trial.config for own in trials.values() for found in own}
        # Another release of Triton, or of specmgr, would write a kernel that has never run.
        current = {
            found.trial.config
            for own in trials.values()
            for found in own
            if found.generator_version == version_of(found.trial.config.generator)
        }
        # A later run that had to drop a winner outweighs an earlier one that kept it.
        latest = {winner.config_key: winner for winner in self._store.confirmed(keys)}
        winners = [
            StoredConfig(tried.get(config, config), won.run, won.default_us, won.tuned_us)
            for won in latest.values()
            if won.validated and won.config_key not in failed
            if (config := self._configs_of(won.run).get(won.config_key)) and config.generator in GENERATORS
        ]
        # Each run may have had a repair of its own in the default's place, so their speedups do not compare.
        winners.sort(key=lambda won: (won.tuned_us or 0) / (1 if repairing else won.default_us or 1))
        repairs = [found for run in sorted(repairing, reverse=True) for found in self._repairs(run, repaired)]
        usable = [
            one for one in (*winners, *repairs) if one.config in current or not replaces_code(one.config)
        ]
        return DispatchHistory(usable, any(trials.values()), bool(repairing))

    def hints(self, model: str) -> list[str]:
        """Say how the latest runs that wrote a spec differ from this export. Those of the same model go first."""
        runs = [run for run in self._runs.values() if run.setup["device"] == self.product]
        runs.sort(
            key=lambda run: (PurePath(run.model).stem == PurePath(model).stem, run.started), reverse=True
        )
        found: dict[str, StoredRun] = {}
        for run in (run for run in runs if run.result and run.result.get("spec")):
            added = ((run.result or {}).get("pipeline") or {}).get("flags", ())
            theirs = options_among(with_flags(tuple(run.setup["flags"]), tuple(added)))
            if dict(named_values(theirs)) != dict(named_values(options_among(self._flags))):
                found.setdefault(f"`-- {shlex.join(theirs)}`" if theirs else "no compiler flags", run)
            elif run.setup["target"] != self._target.name:
                found.setdefault(f"`--target {run.setup['target']}`", run)
        return [
            f"run {run.id} tuned {run.model} with {how}; an export with the same may cover more"
            for how, run in list(found.items())[:_MOST_HINTS]
        ]

    def _configs_of(self, run: int) -> dict[str, Config]:
        """Return the configs in a run's spec by their keys. Its result has them even if their trials are pruned."""
        if run not in self._configs_by_run:
            configs = (_config_in(result) for result in self._results(run) if result.get("config"))
            self._configs_by_run[run] = {config_key(config): config for config in configs}
        return self._configs_by_run[run]

    def _results(self, run: int) -> Sequence[Mapping[str, Any]]:
        result = self._runs[run].result if run in self._runs else None
        return result["dispatches"] if result and result.get("spec") else ()

    def _repairs(self, run: int, keys: Sequence[str]) -> Iterator[StoredConfig]:
        listed = self._runs[run].dispatches if run in self._runs else ()
        names = {entry["name"] for entry in listed if entry.get("repaired_key") in keys}
        for result in self._results(run):
            if result["name"] in names and result["outcome"] == "improved" and result["config"]:
                yield StoredConfig(_config_in(result), run)


def _code_options(flags: Flags) -> dict[str, str]:
    """Return the flags that change a dispatch's code, without those that only spell its target."""
    return dict(named_values(options_among(spelled(codegen_flags(flags)))))


def _config_in(result: Mapping[str, Any]) -> Config:
    return Config(result["config"], generator=result.get("generator") or IREE)


def _choose_product(runs: Sequence[StoredRun], device: str | None, target: str | None) -> str:
    """Return the product that `device` names, or else the only one, or else the one that the target names."""
    products = sorted({str(run.setup["device"]) for run in runs})
    wanted = (device or target or "").lower()
    named = [name for name in products if name.lower() == wanted]
    named = named or [name for name in products if wanted in name.lower()]
    if len(choices := named if named or device is not None else products) == 1:
        return choices[0]
    listed = ", ".join(f"'{name}'" for name in choices or products)
    if choices:
        raise InputError(
            f"the store has times of several products of this chip: {listed}; choose one with --device"
        )
    raise InputError(f"--device '{device}' is not among the store's products of this chip: {listed}")


def _nothing_for(store: Store, chip: Chip, timed: Sequence[StoredRun], on_chip: Sequence[StoredRun]) -> str:
    start = f"the results store {store.path} has no run that timed {chip.arch}"
    if versions := sorted({str(run.setup.get("compiler")) for run in on_chip}):
        return f"{start} with IREE {COMPILER_VERSION}, only with {', '.join(versions)}; export with that, or tune again"
    chips = sorted({str(run.setup.get("arch")) for run in timed})
    return f"{start}; it has {', '.join(chips)}" if chips else f"{start}; run `specmgr tune` on one first"


NOT_TIMED = (
    "each rule won on its own dispatch, but the model was not run or timed as a whole; "
    "check it on the device with `specmgr bench`"
)
_UNKNOWN = "the store has no trial of it"


@dataclass(frozen=True)
class ExportedDispatch:
    """Whether the spec has a rule for one dispatch."""

    name: str
    kind: Kind
    calls: int
    covered: bool
    reason: str | None = None
    """Why it is not covered."""
    baseline_us: float | None = None
    tuned_us: float | None = None
    run: int | None = None
    """The run that confirmed its config."""


@dataclass(frozen=True)
class ExportResult:
    """The spec that was written from a store, and what it covers."""

    spec: str | None
    """The file, or None if the store has no config for this model."""
    command: str | None
    """The `iree-compile` command that applies it."""
    target: str
    device: str
    """The product that the rules were timed on."""
    dispatches: tuple[ExportedDispatch, ...]
    warnings: tuple[str, ...]
    failed: bool
    """Whether the store knows none of the dispatches."""


@dataclass(frozen=True, eq=False)
class _Group:
    """The dispatches that share one rule, and where each has that rule's config from."""

    matcher: Matcher
    members: Sequence[Dispatch]
    sources: Mapping[str, StoredConfig]
    is_repair: bool

    @property
    def rule(self) -> TunedRule:
        found, comment = self.sources[self.members[0].id], first_and_count(self.members)
        if found.default_us and found.tuned_us:
            comment = gain_comment(self.members, found.default_us, found.tuned_us)
        return TunedRule(
            self.members[0],
            self.matcher,
            found.config,
            RuleNote(comment, self.is_repair),
            members=self.members,
        )


def db_export(
    model: StrPath,
    target: str,
    *,
    output: StrPath | None = None,
    db: StrPath | None = None,
    device: str | None = None,
    function: str | None = None,
    inputs: Sequence[str] = (),
    sizes: Sequence[str] = (),
    calls: Sequence[str] = (),
    compiler_flags: Sequence[str] = (),
    trust: bool = False,
    root: StrPath | None = None,
) -> ExportResult:
    """Write a spec with the stored winner of each dispatch that has one, after compiling the model with it.

    `device` picks one of several products of the chip. The other arguments are as for `tune`, and a dispatch is
    known only under the sizes and flags that it was tuned with. A flags file's own spec is not used.
    """
    require_working_release()
    source, flags = open_model(model, trust=trust), read_flags(compiler_flags)[0].naming()
    options = Options(
        target=target,
        output=output,
        db=db,
        function=function,
        inputs=inputs,
        calls=calls,
        sizes=sizes,
        compiler_flags=compiler_flags,
        root=root,
    )
    check_outputs(source, options)
    options = with_imported_data(replace(options, compiler_flags=flags), source)
    with (
        Store(named_store(db), read_only=True) as store,
        open_context(source, options, selection_of(options), compiles=False, runs=False) as context,
    ):
        finder = ConfigFinder(store, context.target, context.chip, context.flags, device)
        if (lowering := context.lower(context.own).lowering).embeds_spec:
            raise InputError(f"{source.name} has a spec embedded, which a new one would replace")
        export, destination = (
            _Export(context, lowering, finder),
            Destination(context, replace(options, compiler_flags=compiler_flags)),
        )
        spec = export.checked_spec()
        written = destination.save(context.own.with_spec(spec) if spec else None, None, lowering)
        warnings = [*export.warnings(), *written.warnings]
        if written.kept:
            warnings.append(
                f"the earlier {written.replaced[0]} was replaced without a race, and is kept in {written.kept}"
            )
        return ExportResult(
            spec=str(written.spec) if written.spec else None,
            command=written.command,
            target=context.target.name,
            device=finder.product,
            dispatches=export.results(),
            warnings=(*warnings, NOT_TIMED) if spec else tuple(warnings),
            failed=not export.knows_model,
        )


class _Export:
    """Chooses the rules, and keeps the reason for each dispatch that gets none."""

    def __init__(self, context: TuneContext, lowering: Lowering, finder: ConfigFinder) -> None:
        self._context, self._lowering, self._finder = context, lowering, finder
        matched, self._reasons = match_dispatches(lowering.dispatches, context.chip)
        self.histories: dict[str, DispatchHistory] = {
            member.id: finder.find(member) for members in matched.values() for member in members
        }
        self._dropped: list[str] = []
        self._groups = [group for pair in matched.items() for group in self._grouped(*pair)]

        self._repairs: list[Repair] = []
        self.knows_model = bool(self._groups) or any(history.tried for history in self.histories.values())

    def checked_spec(self) -> str | None:
        """Compile the model with the rules, do without those that break it, and leave no default that is wrong."""
        if not self.knows_model:
            return None
        if self._groups and (fault := self._fault(self._groups)):
            repairs = [group for group in self._groups if group.is_repair]
            if cause := self._fault(repairs):
                rules = "only the rules that repair wrong defaults" if repairs else "no rule"
                raise SpecmgrError(f"no spec was written, since even with {rules}, {cause}")
            suspects = [group for group in self._groups if not group.is_repair]
            for group, cause in bisect(repairs, suspects, fault, self._fault).items():
                self._groups.remove(group)
                self._reasons |= {member.id: f"its rule was dropped: {cause}" for member in group.members}
                self._dropped.append(f"the rule for {first_and_count(group.members)} was dropped: {cause}")
        if has_known_miscompiles(self._context.chip):
            self._add_known_repairs()
        if bare := [d for d in self._wrong_defaults() if d.id not in self._covered()]:
            raise SpecmgrError(
                f"no spec was written, since IREE's own config for {first_and_count(bare)} gives WRONG RESULTS or "
                "does not compile, and the store has no rule for it. Tune this model on a device"
            )
        spec = self._spec(self._groups)
        return spec and with_unchecked(spec, "it was exported from a store, with no device")

    def _add_known_repairs(self) -> None:
        """Repair what the store has no rule for. That may be a dispatch which a run at these sizes never launches."""
        context = self._context
        worker, _ = start_compiler(context.target, context.flags)
        with worker, compiling([context.source.name]):
            self._repairs = worker.call(
                _missing_repairs, context.source, context.chip, self._spec(self._groups)
            )
            worker.call(_require_right, context.source, context.chip, self._spec(self._groups))
        if self._repairs and (fault := self._fault(self._groups)):
            raise SpecmgrError(
                f"no spec was written, since with the rules that repair wrong defaults, {fault}"
            )

    def _wrong_defaults(self) -> list[Dispatch]:
        return [d for d in self._lowering.dispatches if d.id in self.histories and self._needs_repair(d)]

    def _needs_repair(self, dispatch: Dispatch) -> bool:
        known = is_miscompiled(dispatch, self._context.chip, dispatch.default)
        return known or self.histories[dispatch.id].default_is_wrong

    def _covered(self) -> set[str]:
        return set(self._configs(self._groups))

    def _configs(self, groups: Sequence[_Group]) -> dict[str, Config]:
        """Return the config that the groups and the known repairs give each dispatch, by its id."""
        sharing: list[_Group | Repair] = [*self._repairs, *groups]
        return {member.id: one.rule.config for one in sharing for member in one.members}

    def results(self) -> tuple[ExportedDispatch, ...]:
        sources = {key: found for group in self._groups for key, found in group.sources.items()}
        covered = self._covered()

        def result(dispatch: Dispatch) -> ExportedDispatch:
            own = ExportedDispatch(dispatch.name, dispatch.kind, dispatch.calls, dispatch.id in covered)
            if not own.covered:
                return replace(own, reason=self._reasons[dispatch.id])
            found = sources.get(dispatch.id)
            return (
                replace(own, baseline_us=found.default_us, tuned_us=found.tuned_us, run=found.run)
                if found
                else own
            )

        return tuple(map(result, self._lowering.dispatches))

    def warnings(self) -> list[str]:
        found = [*self._lowering.warnings, *self._dropped]
        wrong = {d.name: d for d in (*self._wrong_defaults(), *(one.rule.dispatch for one in self._repairs))}
        if wrong and self.knows_model:
            found.append(
                f"DO NOT COMPILE THIS MODEL WITHOUT THE SPEC. IREE's own config for "
                f"{first_and_count([*wrong.values()])} is wrong or does not compile"
            )
        if _UNKNOWN in self._reasons.values():
            found += self._finder.hints(self._context.source.name)
        return found

    def _grouped(self, matcher: Matcher, members: Sequence[Dispatch]) -> list[_Group]:
        """Give the members one rule if a config is confirmed on them all, or else a narrower rule to each that can."""
        if group := self._shared(matcher, members):
            return [group]
        alike = defaultdict(list)
        for member in members:
            alike[DispatchSignature.of(member)].append(member)
        narrow = (self._shared(replace(matcher, traits={}, dispatch=key), own) for key, own in alike.items())
        for member in members:
            history = self.histories[member.id]
            untimed = "no config that beat the default was confirmed" if history.tried else _UNKNOWN
            clash = "its rule would also match a dispatch on which that config was not confirmed"
            self._reasons[member.id] = clash if history.configs else untimed
        return list(filter(None, narrow))

    def _shared(self, matcher: Matcher, members: Sequence[Dispatch]) -> _Group | None:
        """As in `tune`, a member whose sizes depend on data is never timed, and takes the others' config."""
        histories = {member.id: self.histories[member.id] for member in members if member.launches}
        by_config = [{found.config: found for found in reversed(h.configs)} for h in histories.values()]
        for found in self.histories[members[0].id].configs if histories else ():
            is_code_for_untimed = replaces_code(found.config) and len(histories) < len(members)
            if all(found.config in own for own in by_config) and not is_code_for_untimed:
                sources = {key: own[found.config] for key, own in zip(histories, by_config, strict=True)}
                return _Group(matcher, members, sources, any(map(self._needs_repair, members)))
        return None

    def _spec(self, groups: Sequence[_Group]) -> str | None:
        context, rules = (
            self._context,
            [*(group.rule for group in groups), *(one.rule for one in self._repairs)],
        )
        header = spec_header(context, context.own, self._finder.product)
        return emit_rules(rules, self._lowering.dispatches, context.chip, header)

    def _fault(self, groups: Sequence[_Group]) -> str | None:
        """Compile the model, and check that each dispatch gets its own rule's config and no other."""
        context, configs = self._context, self._configs(groups)
        expected = expected_configs(self._lowering.dispatches, context.chip, configs)
        return ModelBench(context).compile(context.own.with_spec(self._spec(groups)), expected).fault


def _missing_repairs(compiler: Compiler, model: Source, chip: Chip, spec: str | None) -> list[Repair]:
    known = KnownMiscompiles(compiler, dispatch_sources(compiler, model), chip)
    return known.repairs([read_spec(compiler, source) for source in _sources(spec)])


def _require_right(compiler: Compiler, model: Source, chip: Chip, spec: str | None) -> None:
    known = KnownMiscompiles(compiler, module := dispatch_sources(compiler, model), chip)
    require_none(model, known.among(module, configure(compiler, module, _sources(spec))))


def _sources(spec: str | None) -> list[Source]:
    return [Source("<exported>", spec.encode())] if spec else []
