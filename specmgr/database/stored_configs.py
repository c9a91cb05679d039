"""Find, for the dispatches of a model, the configs that earlier runs confirmed under the same conditions."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from specmgr.compiler.flags import codegen_flags, named_values, options_among, spelled, with_flags
from specmgr.compiler.release import COMPILER_VERSION
from specmgr.compiler.target import Chip, Target
from specmgr.database.cache import Conditions, TrialCache
from specmgr.database.store import Store, StoredRun, digest, latest_trials
from specmgr.errors import InputError
from specmgr.options import Options
from specmgr.records import Annotation, Config, Dispatch, Flags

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
        on_chip = [run for run in timed if run.setup.get("arch") == chip.arch]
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
        self._configs_by_run: dict[int, dict[str, str]] = {}

    def find(self, dispatch: Dispatch) -> DispatchHistory:
        # A default that is wrong on one product is wrong on the chip's others, which run the same code.
        repaired = [cache.keys(dispatch, repaired=True)[0] for _, cache in self._caches]
        repairing = {found.run for key in repaired for found in self._store.trials(key, dispatch.id)}
        # A config that agreed with a wrong default is wrong too, so only the repaired key counts then.
        keys = [c.keys(dispatch, bool(repairing))[0] for device, c in self._caches if device == self.product]
        trials = {key: latest_trials(self._store.trials(key, dispatch.id)) for key in keys}
        failed = {
            digest(found.trial.config.text)
            for own in trials.values()
            for found in own
            if found.trial.status == "wrong_result"
        }
        # A later run that had to drop a winner outweighs an earlier one that kept it.
        latest = {winner.config_key: winner for winner in self._store.confirmed(keys)}
        winners = [
            StoredConfig(_read_config(text), won.run, won.default_us, won.tuned_us)
            for won in latest.values()
            if won.validated and won.config_key not in failed
            if (text := self._configs_of(won.run).get(won.config_key))
        ]
        # Each run may have had a repair of its own in the default's place, so their speedups do not compare.
        winners.sort(key=lambda won: (won.tuned_us or 0) / (1 if repairing else won.default_us or 1))
        repairs = [found for run in sorted(repairing, reverse=True) for found in self._repairs(run, repaired)]
        return DispatchHistory([*winners, *repairs], any(trials.values()), bool(repairing))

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

    def _configs_of(self, run: int) -> dict[str, str]:
        """Return the configs in a run's spec by their keys. Its result has them even if their trials are pruned."""
        if run not in self._configs_by_run:
            texts = (result["config"] for result in self._results(run) if result.get("config"))
            self._configs_by_run[run] = {digest(text): text for text in texts}
        return self._configs_by_run[run]

    def _results(self, run: int) -> Sequence[Mapping[str, Any]]:
        result = self._runs[run].result if run in self._runs else None
        return result["dispatches"] if result and result.get("spec") else ()

    def _repairs(self, run: int, keys: Sequence[str]) -> Iterator[StoredConfig]:
        listed = self._runs[run].dispatches if run in self._runs else ()
        names = {entry["name"] for entry in listed if entry.get("repaired_key") in keys}
        for result in self._results(run):
            if result["name"] in names and result["outcome"] == "improved" and result["config"]:
                yield StoredConfig(_read_config(result["config"]), run)


def _code_options(flags: Flags) -> dict[str, str]:
    """Return the flags that change a dispatch's code, without those that only spell its target."""
    return dict(named_values(options_among(spelled(codegen_flags(flags)))))


def _read_config(text: str) -> Config:
    """Undo `Config.text`."""
    root, *others = text.split("\nop ")
    parts = ((op, *rest.split(" = ", 1)) for op, rest in (other.split(": ", 1) for other in others))
    return Config(root, tuple(Annotation(int(op), name, value) for op, name, value in parts))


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
