"""Decide which stored trials a run may reuse: the keys that they are found by, and when they still hold."""

import dataclasses
import itertools
import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import psutil

from specmgr import __version__
from specmgr.bench import Timing
from specmgr.core.ops import Op, Operand
from specmgr.core.records import (
    DEFAULT,
    HEURISTIC,
    Config,
    DeviceInfo,
    Dispatch,
    Flags,
    Knobs,
    Resources,
    Trial,
    Work,
    knobs_from_json,
)
from specmgr.core.stats import USUAL_NOISE
from specmgr.generators import GENERATORS, version_of
from specmgr.iree.flags import codegen_flags, named_values
from specmgr.iree.ptx import assembler_version
from specmgr.iree.release import COMPILER_VERSION
from specmgr.iree.target import Chip, Target
from specmgr.options import Options, usual_run_limit_s
from specmgr.search.space import Space
from specmgr.store import Store, StoredTrial, StoredWinner, config_key, digest, latest_trials
from specmgr.store.neighbours import Neighbour, distance, family
from specmgr.store.run_log import RunLog

# A new search chooses where to start among so many leaders, of each of so many dispatches like its own.
_MOST_LEADERS, _MOST_NEIGHBOURS = 32, 3
# A failure that may be the machine's is believed once it has happened this often.
_FAILURES_TO_BELIEVE = 2
# The usual limit of a launch moves a little with the default's time, which does not make it a wider limit.
_WIDER = 1.05


@dataclass(frozen=True)
class Conditions:
    """Where and how a run makes its trials."""

    setup: Mapping[str, Any] = field(default_factory=dict)
    """What can change any result. A trial is reused only if this is equal, but for flags that act before codegen."""
    environment: Mapping[str, Any] = field(default_factory=dict)
    """What can also make a config fail. A failure is reused only if this is equal too."""
    chip: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, target: Target, chip: Chip, flags: Flags, device: DeviceInfo | None, timing: Timing
    ) -> "Conditions":
        setup = {
            "compiler": COMPILER_VERSION,
            "target": target.name,
            "arch": chip.arch,
            "flags": list(flags),
            "device": device and device.product,
            "timing": device and dataclasses.asdict(timing),
        }
        environment = {
            "specmgr": __version__,
            "assembler": assembler_version(target.backend),
            "driver": device and device.driver,
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
        }
        return cls(
            setup, environment, dataclasses.asdict(chip) | {"device": device and dataclasses.asdict(device)}
        )


class TrialCache:
    """Finds the trials of earlier runs that had the same conditions."""

    def __init__(self, store: Store, conditions: Conditions, options: Options) -> None:
        self._store, self._conditions, self._options = store, conditions, options
        self._flags = conditions.setup.get("flags", [])
        self._run: int | None = None
        self._described: dict[str, Dispatch | None] = {}
        self._written: set[str] = set()
        """The keys of the dispatches that this run has described."""

    def record_dispatches(
        self, log: RunLog, dispatches: Sequence[Dispatch], generators: Iterable[str] = ()
    ) -> None:
        """Record the dispatches that a run is now working on. The first call adds the run to the store.

        The versions of its `generators` tell a report which stored trials it could reuse.
        """
        if not log.run:
            conditions = self._conditions
            more = {"environment": dict(conditions.environment), "chip": dict(conditions.chip)}
            self._run = log.run = self._store.begin_run(log.model, conditions.setup, **more)
        listed, versions = [], {name: version_of(name) for name in generators}
        for dispatch in dispatches:
            log.keys[dispatch.id] = self.keys(dispatch)
            keys = self._both_keys(dispatch)
            old = {f"format_1_{name}": self._format_1_keys(dispatch, name != "key")[0] for name in keys}
            old = {name: key for name, key in old.items() if self._store.has_trials(key)}
            entry = {"name": dispatch.name, "kind": dispatch.kind, "calls": dispatch.calls}
            listed.append(entry | {"default": dispatch.default.text, "versions": versions} | keys | old)
        self._store.set_dispatches(log.run, listed)
        self.describe(log, dispatches)

    def describe(self, log: RunLog, dispatches: Iterable[Dispatch]) -> None:
        """Store the ops and sizes of dispatches, from which a later run tells how near they are to its own."""
        rows = []
        for dispatch in (dispatch for dispatch in dispatches if dispatch.ops):
            if (keys := self._both_keys(dispatch))["key"] not in self._written:
                self._written.update(keys.values())
                rows.append(
                    keys | {"kind": dispatch.kind, "run": log.run, "description": description(dispatch)}
                )
        if rows:
            self._store.insert("dispatches", rows)

    def _both_keys(self, dispatch: Dispatch) -> dict[str, str]:
        return {"key": self.keys(dispatch)[0], "repaired_key": self.keys(dispatch, repaired=True)[0]}

    def keys(self, dispatch: Dispatch, repaired: bool = False) -> tuple[str, str]:
        """Return the key of a dispatch's trials, and that of its family."""
        setup = {**self._conditions.setup, "flags": codegen_flags([*self._flags, *dispatch.flags])}
        # A trial that was compared with a wrong default says nothing of one that is compared with a repair.
        reference = "repaired" if repaired or dispatch.baseline.is_repair else "default"
        own = (dispatch.fingerprint, dispatch.default.text, timed_sizes(dispatch), reference)
        return digest(setup, *own), digest(setup, family(dispatch))

    def recall(self, dispatch: Dispatch, spaces: Mapping[str, Space]) -> list[Trial]:
        """Return the stored trials that this run's spaces and limits would repeat, with their times on one scale."""
        stored, ours = self._stored(dispatch), json.dumps(self._conditions.environment)
        failures = Counter(s.trial.config for s in stored if s.trial.transient and s.environment == ours)
        trials = [
            replace(found.trial, reused=found.run != self._run)
            for found in latest_trials(stored)
            if found.trial.status in ("ok", "compiled") or found.environment == ours
            if not found.trial.transient or failures[found.trial.config] >= _FAILURES_TO_BELIEVE
        ]
        default = next((trial for trial in trials if trial.config == DEFAULT), Trial("", DEFAULT, "ok"))
        holding = (trial for trial in trials if self._holds(dispatch, spaces, trial, default))
        return [self._under_limits(trial, default.resources) for trial in holding]

    def default_us(self, dispatch: Dispatch) -> float | None:
        trials = (found.trial for found in latest_trials(self._stored(dispatch)))
        return next((trial.median_us for trial in trials if trial.config == DEFAULT), None)

    def _neighbours(self, dispatch: Dispatch) -> list[Neighbour]:
        """Return the stored dispatches that differ from this one only in size or epilogue, the most useful first."""
        if self._options.fresh:
            return []
        (own, family_key), (old_own, old_family_key) = self.keys(dispatch), self._format_1_keys(dispatch)
        counts = self._store.searched_in(family_key) | self._store.searched_in(old_family_key)
        if unread := counts.keys() - self._described.keys():
            found = self._store.descriptions(unread)
            self._described |= {
                key: described_dispatch(key, found[key]) if key in found else None for key in unread
            }
        others = (
            Neighbour(
                key, count, other := self._described[key], distance(dispatch, other) if other else math.inf
            )
            for key, count in counts.items()
            if key not in (own, old_own)
        )
        return sorted(others, key=lambda neighbour: neighbour.rank)

    def leaders_near(
        self, dispatch: Dispatch, generators: Iterable[str]
    ) -> Iterator[tuple[str, list[Knobs], bool]]:
        """Yield a generator's leaders on each of the nearest stored dispatches, and whether that one is close."""
        neighbours = self._neighbours(dispatch)
        for generator in generators:
            found = (
                (generator, leaders, neighbour.is_close)
                for neighbour in neighbours
                if (leaders := self._store.leaders(neighbour.key, generator, _MOST_LEADERS))
            )
            yield from itertools.islice(found, _MOST_NEIGHBOURS)

    def shares_near(self, dispatch: Dispatch, generators: Collection[str]) -> dict[str, float]:
        """Return each generator's `best_share` on the nearest close dispatch that all of them were tried on."""
        for neighbour in (one for one in self._neighbours(dispatch) if one.is_close):
            shares = {
                name: own for name in generators if (own := self._store.best_share(neighbour.key, name))
            }
            if len(shares) == len(generators):
                return shares
        return {}

    def trials_like(
        self, dispatches: Sequence[Dispatch], most: int, fewest_trials: int
    ) -> Iterator[tuple[Dispatch, list[Trial]]]:
        """Yield stored dispatches that differ from these only in size, the most useful first, with their trials."""
        own = {self.keys(dispatch, repaired)[0] for dispatch in dispatches for repaired in (False, True)}
        nearest = (
            [one.dispatch for one in self._neighbours(d) if one.timed >= fewest_trials and one.key not in own]
            for d in dispatches
        )
        in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*nearest)))
        for key, other in itertools.islice({other.name: other for other in in_turns}.items(), most):
            yield other, [one.trial for one in latest_trials(self._store.trials(key, key))]

    def _stored(self, dispatch: Dispatch) -> list[StoredTrial]:
        keys = (self._format_1_keys(dispatch)[0], self.keys(dispatch)[0])
        stored = (found for key in keys for found in self._store.trials(key, dispatch.id))
        usable = [
            found
            for found in stored
            if found.trial.config.generator in GENERATORS
            if found.generator_version == version_of(found.trial.config.generator)
            if not self._options.fresh or found.run == self._run
        ]
        return usable and calibrated(usable, self._store.confirmed(keys))

    def _format_1_keys(self, dispatch: Dispatch, repaired: bool = False) -> tuple[str, str]:
        """Return the keys that format 1 used. It sorted the flags, so they are empty where the order matters."""
        names = {name for name, _ in named_values(self._flags)}
        if len(names) < len(self._flags) or dispatch.flags or len(dispatch.weights) > 1:
            return "", ""
        setup = {**self._conditions.setup, "flags": sorted(self._flags)}
        parts = ["repaired"] if repaired or dispatch.baseline.is_repair else []
        return digest(setup, dispatch.fingerprint, *parts), digest(setup, family(dispatch))

    def _holds(self, dispatch: Dispatch, spaces: Mapping[str, Space], trial: Trial, default: Trial) -> bool:
        """Whether a trial can be reused. One that ran into a limit is tried again under a wider one."""
        options, knobs = self._options, trial.config.knobs
        if trial.config == DEFAULT:
            wanted = "compiled" if options.compile_only else "ok"
            return trial.status == wanted and not dispatch.baseline.is_repair
        if (space := spaces.get(trial.config.generator)) is None or not space.allows(knobs):
            return False
        if HEURISTIC not in knobs and (space.tiling_of(knobs) is None or space.config(knobs) != trial.config):
            return False
        if trial.status == "spills":
            return trial.resources.spills_beyond(default.resources, options.max_spill_bytes)
        if trial.status == "compiled":
            return options.compile_only
        run_s = options.run_timeout_s or usual_run_limit_s((default.median_us or 0) / 1e6) / _WIDER
        limit_s = {"compile_timeout": options.compile_timeout_s, "run_timeout": run_s}
        return (limit_s.get(trial.status) or 0) <= (trial.limit_s or 0)

    def _under_limits(self, trial: Trial, default: Resources) -> Trial:
        spills = trial.resources.spills_beyond(default, self._options.max_spill_bytes)
        over = trial.status in ("ok", "compiled") and spills
        return replace(trial, status="spills", median_us=None) if over else trial


def description(dispatch: Dispatch) -> dict[str, object]:
    return {
        "ops": [asdict(op) for op in dispatch.ops],
        "root": dispatch.root,
        "work": asdict(dispatch.work),
        "default": dict(dispatch.default.knobs),
        "sizes": timed_sizes(dispatch),
        "parts": dispatch.parts,
    }


def described_dispatch(name: str, found: Mapping[str, Any]) -> Dispatch:
    """Return a dispatch that has a space and an estimate, but no code."""
    ops, default = tuple(map(_op, found["ops"])), Config("", knobs=knobs_from_json(found["default"]))
    more = {"work": Work(**found["work"]), "parts": found.get("parts", 1)}
    return Dispatch(name, 1, b"", "", ops, found["root"], default, (), **more)


def timed_sizes(dispatch: Dispatch) -> list[tuple[tuple[int, ...], float]]:
    return [
        (launch.workload, weight) for launch, weight in zip(dispatch.launches, dispatch.weights, strict=False)
    ]


def _op(found: Mapping[str, Any]) -> Op:
    fields = _with_tuples(found)
    fields["operands"] = tuple(Operand(**operand) for operand in fields["operands"])
    return Op(**fields | {"as_matmul": found["as_matmul"] and _op(found["as_matmul"])})


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def calibrated(stored: Sequence[StoredTrial], winners: Iterable[StoredWinner]) -> list[StoredTrial]:
    """Correct each run's time for a dispatch's default, where that run's final race shows it to be far off.

    A search times the default once, and later runs scale its trials by that time. If the machine was busy just then,
    all of them would seem far faster than they are, and no new config could become a finalist.
    """
    raced = {(won.run, won.config_key): won.default_us / won.tuned_us for won in winners if won.tuned_us}
    defaults_us = {}
    for found in stored if raced else ():
        trial, speedup = found.trial, raced.get((found.run, config_key(found.trial.config)))
        if speedup and trial.median_us and trial.default_us:
            implied_us = speedup * trial.median_us
            if not 1 / USUAL_NOISE < implied_us / trial.default_us < USUAL_NOISE:
                defaults_us[found.run] = implied_us
    return [
        replace(found, trial=replace(found.trial, default_us=defaults_us[found.run]))
        if found.run in defaults_us and found.trial.median_us and found.trial.config != DEFAULT
        else found
        for found in stored
    ]
