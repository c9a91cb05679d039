"""Run whole compiled models in IREE's runtime: compare their outputs, and race them."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from specmgr.bench import Timing, interleave
from specmgr.errors import DeviceError, WorkerError
from specmgr.inputs import Call, Parameter
from specmgr.target import Backend
from specmgr.worker import Worker

_BASELINE_TIMEOUT_S = 1800.0
_SHORTEST_TURN_US = 2000
_FEWEST_ROUNDS = 9
_MOST_ROUNDS = 200
_RACE_REPS = 5
_ERROR_GROWTH = 10
_MOST_TOLERANCE = 0.1


@dataclass(frozen=True)
class Job:
    modules: tuple[bytes, ...] = field(repr=False)
    """The baseline's vmfb, and then each contestant's."""
    calls: tuple[Call, ...]
    other_calls: tuple[Call, ...]
    parameters: tuple[Parameter, ...]
    parameter_files: tuple[tuple[str, str], ...]
    tolerance: float
    """Of one dispatch. Rounding errors grow from layer to layer, so the model is allowed more."""
    timed: bool = True


@dataclass(frozen=True)
class Outcome:
    faults: tuple[str | None, ...]
    """For each module, how it failed or differed from the baseline. Nothing is timed if one did."""
    rounds: Sequence[Sequence[Sequence[float]]] = ()
    drift: float | None = None
    warnings: tuple[str, ...] = ()


class ModelRig:
    """What lives in the worker."""

    def __init__(self, backend: Backend, ordinal: int) -> None:
        from specmgr.devices.runtime import Runtime

        self._runtime = Runtime(backend, ordinal)
        self._models: list[object] = []
        self._baseline: Job | None = None

    def load_baseline(self, job: Job) -> tuple[str, ...]:
        """Forget the contestants, and return what weakens the comparison with the baseline."""
        del self._models[1:]
        if job != self._baseline:
            started = time.monotonic()
            self._load(job)
            self._baseline_s = time.monotonic() - started
            self._baseline = job
        outputs = [output for call in job.calls for output in self._expected[call]]
        if not outputs:
            return ("the model returns nothing, so only its dispatches' outputs were compared",)
        if not all(output.is_mostly_finite() for output in outputs):
            advice = "give real --input and --parameters"
            return (f"the untuned model's outputs are not finite, which weakens their comparison; {advice}",)
        return ()

    def baseline_s(self) -> float:
        """How long the baseline took to load and to run once."""
        return self._baseline_s

    def _load(self, job: Job) -> None:
        runtime = self._runtime
        self._tolerance = min(job.tolerance * _ERROR_GROWTH, max(job.tolerance, _MOST_TOLERANCE))
        self._calls = job.calls
        runtime.provide_parameters(job.parameters, job.parameter_files)
        self._models = [runtime.load(job.modules[0])]
        self._expected = {call: runtime.outputs(self._models[0], call) for call in job.calls}
        for call in job.other_calls:
            with contextlib.suppress(DeviceError):  # The model need not take these sizes.
                self._expected[call] = runtime.outputs(self._models[0], call)

    def add(self, module: bytes) -> str | None:
        self._models.append(self._runtime.load(module))
        for call, expected in self._expected.items():
            outputs = self._runtime.outputs(self._models[-1], call)
            for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
                if difference := output.mismatch(wanted, self._tolerance):
                    return f"in result {number} of @{call.function}, {difference}"
        return None

    def race(self, timing: Timing) -> tuple[list[list[list[float]]], float | None]:
        """By the host's clock, as a user of the model would see it."""
        runs = [[self._runtime.bind(model, call) for call in self._calls] for model in self._models]

        def turn(index: int, count: int) -> list[float]:
            samples = []
            for _ in range(count):
                started = time.perf_counter_ns()
                for run in runs[index]:
                    run()
                samples.append((time.perf_counter_ns() - started) / 1000)
            return samples

        warmups = math.ceil(timing.warmup_ms * 1000 / turn(0, 1)[0]) or 1
        estimate_us = max(statistics.median(turn(index, warmups)) for index in range(len(runs)))
        count = math.ceil(_SHORTEST_TURN_US / estimate_us)
        rounds = min(
            max(int(_RACE_REPS * timing.rep_ms * 1000 / (count * estimate_us)), _FEWEST_ROUNDS), _MOST_ROUNDS
        )
        samples = interleave([functools.partial(turn, index, count) for index in range(len(runs))], rounds)
        first, last = (
            [sample for one in part for sample in one]
            for part in (samples[0][: rounds // 4], samples[0][-(rounds // 4) :])
        )
        return samples, drift(first, last)


def run(worker: Worker[ModelRig], job: Job, timing: Timing) -> Outcome:
    """Each module gets a call of its own, so that a crash or a hang is laid at the right door."""
    faults: list[str | None] = []
    try:
        alone = dataclasses.replace(job, modules=job.modules[:1], timed=False)
        warnings = worker.call(ModelRig.load_baseline, alone, timeout_s=_BASELINE_TIMEOUT_S)
        faults.append(None)
        limit_s = 60 + 2 * _FEWEST_ROUNDS * worker.call(ModelRig.baseline_s)
        for module in job.modules[1:]:
            faults.append(worker.call(ModelRig.add, module, timeout_s=limit_s))
        if any(faults) or not job.timed:
            return Outcome(tuple(faults), warnings=warnings)
        race_s = len(job.modules) * (limit_s + (2 * timing.warmup_ms + _RACE_REPS * timing.rep_ms) / 100)
        return Outcome(tuple(faults), *worker.call(ModelRig.race, timing, timeout_s=race_s), warnings)
    except (DeviceError, WorkerError) as error:
        worker.kill()
        known = faults[: len(job.modules) - 1]
        return Outcome((*known, *[f"it failed to run: {error}"] * (len(job.modules) - len(known))))


def drift(before: Sequence[float], after: Sequence[float]) -> float | None:
    return statistics.median(after) / statistics.median(before) if before and after else None
