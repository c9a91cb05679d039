"""Answer from a recording in place of a compiler and a device, so that a whole run needs no process."""

import contextlib
import gzip
import json
import operator
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from specmgr.core.errors import InputError
from specmgr.core.files import Source
from specmgr.core.records import (
    DEFAULT,
    Annotation,
    Artifact,
    Config,
    DeviceInfo,
    Dispatch,
    Flags,
    Resources,
    Trial,
    knobs_from_json,
)
from specmgr.core.stats import FEWEST_ROUNDS
from specmgr.generators.iree.heuristics import Heuristics
from specmgr.generators.rules import Candidate, ExistingRules
from specmgr.iree.configs import knobs_of_texts
from specmgr.iree.ir.split_ops import SplittableOp
from specmgr.iree.knobs import annotated
from specmgr.measure.protocols import Built, Expected
from specmgr.measure.records import (
    CompiledModel,
    DispatchOutputs,
    Failure,
    ModelJob,
    ModelRace,
    Race,
    RaceEntry,
)
from specmgr.model.dynamic_ops import DynamicOp
from specmgr.model.extract import Lowering
from specmgr.search.space import Space, key
from specmgr.specs.link import RuleName
from specmgr.specs.spec import Finding


@dataclass(frozen=True)
class Recorded:
    """What became of a config when it was measured."""

    times_us: Sequence[float] = ()
    """For each timed launch."""
    failure: Failure | None = None
    resources: Resources = field(default_factory=Resources)


Recording = Callable[[Dispatch, Config], Recorded]


def read_recorded_space(path: Path) -> tuple[dict[str, Any], dict[Config, Recorded]]:
    """Return the header and the results in a gzipped file of JSON: one line on the kernel, then one for each config.

    A line gives its config as attributes, or as the knobs of a point, whose JSON then stands in for its text.
    """
    with gzip.open(path, "rt") as file:
        header, *rows = map(json.loads, file)
    results = {DEFAULT: Recorded([header["default_us"]])}
    for row in rows:
        resources = Resources(row.get("registers"), row.get("spill_bytes"), row.get("shared_bytes"))
        failure = None if row["status"] == "ok" else Failure(row["status"], "so it was recorded")
        results[_recorded_config(row)] = Recorded([] if failure else [row["us"]], failure, resources)
    return header, results


def _recorded_config(row: Mapping[str, Any]) -> Config:
    if "point" in row:
        return Config(json.dumps(row["point"]), knobs=knobs_from_json(row["point"]))
    annotations = (Annotation(0, name, row[name]) for name in ["decomposition_config"] if name in row)
    return annotated(Config(row["compilation_info"]), *annotations)


def write_recorded_space(path: Path, header: Mapping[str, object], trials: Iterable[Trial]) -> None:
    """Write a dispatch's trials, the default's among them, as `read_recorded_space` takes them."""
    rows = []
    for trial in (trial for trial in trials if trial.status not in ("duplicate", "compiled")):
        time_us = trial.median_us and round(trial.median_us, 2)
        if trial.config == DEFAULT:
            header = {**header, "default_us": time_us}
        else:
            outcome = {"status": trial.status, "us": time_us, "compile_cpu_s": round(trial.compile_s, 2)}
            rows.append({"point": trial.config.knobs, **outcome, **asdict(trial.resources)})
    lines = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *rows))
    path.write_bytes(gzip.compress(lines.encode(), mtime=0))


def recorded_space(space: Space, configs: Collection[Config]) -> Space:
    """Return a space with the recorded configs in place of its tilings, and with no fine knobs."""
    by_knobs: dict[Hashable, Config] = {}
    configs = [config for config in configs if config != DEFAULT]
    texts = [config.text for config in configs if not config.knobs]
    read = knobs_of_texts(texts) if texts else {}
    for config in configs:
        given = config.knobs or read[config.text]
        knobs = {name: value for name, value in given.items() if name not in space.ignored}
        while key(knobs) in by_knobs:  # They differ in something that has no knob.
            knobs["variant"] = int(str(knobs.get("variant", 0))) + 1
        by_knobs[key(knobs)] = replace(config, knobs=knobs)
    tilings = [config.knobs for config in by_knobs.values()]
    return replace(space, tilings=tilings, config=lambda knobs: by_knobs[key(knobs)], fine=lambda tiling: {})


class ReplayBuilder:
    """A `Builder` whose code for a config is the recorded result."""

    host = "replay"

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def build(self, candidate: Candidate, final: bool) -> tuple[Built, float]:
        found = self._recording(candidate.dispatch, candidate.config)
        if found.failure and found.failure.status in ("compile_error", "compile_timeout"):
            return found.failure, 0.0
        return Artifact(pickle.dumps(found), candidate.config.text, (), found.resources), 0.0

    def pause(self, paused: bool = True) -> None:
        """Do nothing, since there is no process."""

    start = abort = close = pause


class ReplayRunner:
    """A `Runner` for what `ReplayBuilder` and `ReplayCompiler` build."""

    host = "replay"
    info = DeviceInfo("a recording", "", memory_bytes=sys.maxsize, compute_units=0)

    def __init__(self, name: str = "replay:0") -> None:
        self.name = name

    def start(self) -> DeviceInfo:
        return self.info

    def trial(
        self, dispatch: Dispatch, launch: int, default: Artifact, artifact: Artifact, best_us: float
    ) -> list[float] | Failure:
        found: Recorded = pickle.loads(artifact.code)
        return found.failure or [found.times_us[launch]]

    def race(
        self, dispatch: Dispatch, launch: int, artifacts: Sequence[Artifact], drift: bool, share: float = 1.0
    ) -> Race:
        ran = (self.trial(dispatch, launch, artifacts[0], artifact, 0) for artifact in artifacts)
        entries = (RaceEntry([r] * FEWEST_ROUNDS) if isinstance(r, list) else RaceEntry((), r) for r in ran)
        return Race(tuple(entries))

    def check_against(
        self, dispatch: Dispatch, reference: DispatchOutputs, artifact: Artifact
    ) -> Failure | None:
        found: Recorded = pickle.loads(artifact.code)
        return found.failure

    def race_models(self, job: ModelJob) -> ModelRace:
        models: list[Recorded] = list(map(pickle.loads, job.modules))
        faults = tuple(model.failure for model in models)
        timed = job.timed and not any(faults)
        return ModelRace(faults, [[model.times_us] * FEWEST_ROUNDS for model in models if timed])

    def close(self) -> None:
        """Do nothing, since there is no process."""

    prepare_models = close


@dataclass
class ReplayCompiler:
    """A `ModelCompiler` whose models take the sum of their dispatches' recorded times."""

    lowering: Lowering
    recording: Recording

    def start(self) -> None:
        """Do nothing, since there is no process."""

    def build(
        self,
        spec: str | None,
        expected: Expected = (),
        finish: bool = True,
        timeout_s: float | None = None,
        refused: Sequence[Dispatch] = (),
        stop: threading.Event | None = None,
    ) -> CompiledModel:
        configs, total_us, failure = {dispatch.id: config for dispatch, config in expected}, 0.0, None
        for dispatch in (dispatch for dispatch in self.lowering.dispatches if dispatch.calls):
            found = self.recording(dispatch, configs.get(dispatch.id, DEFAULT))
            total_us += dispatch.mean_calls * sum(map(operator.mul, dispatch.weights, found.times_us))
            failure = failure or found.failure
        return CompiledModel(pickle.dumps(Recorded([total_us], failure)), None)

    def abort(self, stop: threading.Event) -> None:
        """Do nothing, since a build takes no time."""

    def existing_rules(self, specs: Sequence[Source]) -> ExistingRules:
        raise InputError("a replay has no compiler to read specs with")

    def link(self, new: str | None, specs: Sequence[Source], without: Iterable[RuleName] = ()) -> str | None:
        raise InputError("a replay has no compiler to link specs with")

    def other_options(self, specs: Sequence[Source], flags: Flags) -> list[Finding]:
        raise InputError("a replay has no compiler to read specs with")

    def unmatched_rules(self, spec: Source, targets: Collection[str]) -> list[str]:
        return []

    def probes(self) -> Mapping[str, Dispatch]:
        return {}

    def splittable_ops(self, source: Source) -> list[SplittableOp]:
        return []

    def dynamic_ops(self, dispatches: Sequence[Dispatch]) -> list[DynamicOp]:
        return []

    def heuristic_configs(self, dispatches: Sequence[Dispatch]) -> AbstractContextManager[Heuristics]:
        return contextlib.nullcontext([])
