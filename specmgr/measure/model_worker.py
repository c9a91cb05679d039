"""Run whole compiled models in IREE's runtime: compare their outputs, and race them."""

import contextlib
import functools
import itertools
import math
import operator
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from specmgr.bench import Timing, interleave
from specmgr.core import stats
from specmgr.core.calls import Call
from specmgr.core.errors import DeviceError, WorkerError
from specmgr.core.records import Backend
from specmgr.core.stats import FEWEST_ROUNDS, Rounds
from specmgr.core.worker import Worker
from specmgr.measure.records import Failure, ModelJob, ModelRace, Weakness
from specmgr.results import REFERENCE_WORDS

if TYPE_CHECKING:  # IREE's runtime takes a second to import, and only the worker needs it.
    from specmgr.devices.runtime import Output

_Value = TypeVar("_Value")

_BASELINE_TIMEOUT_S = 1800.0
_SHORTEST_TURN_US = 2000
_CALLS_TO_WARM_UP = 7
_MOST_ROUNDS = 200
# A run that is late still races for this long, which is enough for a verdict on most models.
_SHORTEST_RACE_S = 0.5
_SLOW_RUN_US = 100_000
# A model's race takes this many times `--rep` for each contestant.
RACE_TIME_FACTOR = 5
# A model may be off by this many times the tolerance of one dispatch, up to the share below.
_ERROR_GROWTH = 10
_MOST_TOLERANCE = 0.1


class ModelWorker:
    """Lives in a child process, and holds the runtime, the baseline's outputs and the loaded models."""

    def __init__(self, backend: Backend, ordinal: int) -> None:
        from specmgr.devices.runtime import Runtime

        self._runtime = Runtime(backend, ordinal)
        self._models: list[object] = []
        self._baseline: ModelJob | None = None

    def load_baseline(self, job: ModelJob) -> str | None:
        """Forget the contestants, and say how the baseline's outputs differ from the reference's, if they do."""
        del self._models[1:]
        # How long a race takes, and how closely the contestants must agree, does not change what is loaded.
        if (alone := replace(job, timed=False, time_s=0, tolerance=0)) != self._baseline:
            started, self._baseline = time.monotonic(), None
            self._load(job)
            self._baseline_s = time.monotonic() - started
            self._baseline = alone
        self._job = job
        differences = (self._against_reference(call, outputs) for call, outputs in self._expected.items())
        return next(filter(None, differences), None)

    def weakness(self) -> Weakness | None:
        outputs = [output for call in self._calls for output in self._expected[call]]
        if not any(output.size_bytes for output in outputs):
            return Weakness.NO_OUTPUTS
        return None if all(output.sample().is_finite for output in outputs) else Weakness.NOT_FINITE

    def baseline_s(self) -> float:
        """Return how long the baseline took to load and to run once."""
        return self._baseline_s

    def _load(self, job: ModelJob) -> None:
        from specmgr.devices.model_data import weight_indexes

        runtime = self._runtime
        self._calls, self._weights, runtime.tameness = job.calls, job.weights, job.tameness
        runtime.provide_weights(weight_indexes(job.parameters, job.parameter_files, job.tameness))
        self._models = [runtime.load(job.modules[0])]
        self._expected = {call: runtime.outputs(self._models[0], call) for call in job.calls}
        for call in job.other_calls:
            with contextlib.suppress(DeviceError):  # The model need not take these sizes.
                self._expected[call] = runtime.outputs(self._models[0], call)

    def add(self, module: bytes) -> str | None:
        """Load a contestant, and say how its outputs differ from the reference's or the baseline's, if they do."""
        self._models.append(self._runtime.load(module))
        tolerance = min(self._job.tolerance * _ERROR_GROWTH, max(self._job.tolerance, _MOST_TOLERANCE))
        for call, expected in self._expected.items():
            outputs = self._runtime.outputs(self._models[-1], call)
            if difference := self._against_reference(call, outputs):
                return difference
            for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
                if difference := output.mismatch(wanted, tolerance):
                    return f"in result {number} of @{call.function}, {difference}"
        return None

    def _against_reference(self, call: Call, outputs: Sequence["Output"]) -> str | None:
        reference = self._job.expected
        if reference is None or (expected := reference.by_call.get(call)) is None:
            return None
        whose = f"from those of {REFERENCE_WORDS[reference.reference]}"
        if len(outputs) != len(expected):
            return f"{whose}: @{call.function} has {len(outputs)} results, not {len(expected)}"
        for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
            if difference := wanted.mismatch(output.sample(), self._job.roundoff):
                return f"{whose} in result {number} of @{call.function}: {difference}"
        return None

    def race(self, timing: Timing, time_s: float) -> ModelRace:
        """Time the models in turns by the host's clock, as their user would. Each size has turns of its own."""
        deadline = time.monotonic() + max(time_s, _SHORTEST_RACE_S)
        groups = [[call] for call in self._calls] if self._weights else [list(self._calls)]
        bound = {call: self._runtime.bind(self._models, call) for call in self._calls}
        models = len(self._models)
        runs = [[bound[call][index] for call in calls] for calls in groups for index in range(models)]

        def turn(index: int, count: int) -> list[float]:
            self._runtime.prepare_to_time()
            samples = []
            for _ in range(count):
                started = time.perf_counter_ns()
                for run in runs[index]:
                    run()
                samples.append((time.perf_counter_ns() - started) / 1000)
            return samples

        def by_size(values: Sequence[_Value]) -> list[Sequence[_Value]]:
            return [values[start : start + models] for start in range(0, len(values), models)]

        # A slow model needs no warm-up beyond the run in which its outputs were compared.
        samples = interleave([functools.partial(turn, index, 1) for index in range(len(runs))], 1)
        own_us = [own[0][0] for own in samples]
        if max(own_us) < max(timing.warmup_ms * 1000, _SLOW_RUN_US):
            warmups = [math.ceil(timing.warmup_ms * 1000 / max(size)) or 1 for size in by_size(own_us)]
            own_us = [statistics.median(turn(index, warmups[index // models])) for index in range(len(runs))]
            samples = [[] for _ in runs]
        counts = [count for size in by_size(own_us) for count in _calls_in_a_turn(size)]
        turns = [functools.partial(turn, index, count) for index, count in enumerate(counts)]
        turn_us = sum(map(max, by_size(list(map(operator.mul, counts, own_us)))))
        usual = stats.round_count(
            RACE_TIME_FACTOR * timing.rep_ms * 1000, turn_us, FEWEST_ROUNDS, _MOST_ROUNDS
        )
        races = itertools.count(1)

        def race_again() -> bool:
            fit = (deadline - time.monotonic()) * 1e6 / (models * turn_us)
            rounds = int(max(min(next(races) * usual - len(samples[0]), fit), 0 if samples[0] else 1))
            samples[:] = [[*old, *new] for old, new in zip(samples, interleave(turns, rounds), strict=True)]
            return any(stats.is_model_race_open(list(map(stats.medians, size))) for size in by_size(samples))

        stats.race_until_settled(race_again)
        totals = _weighted(by_size(samples), self._weights) if len(groups) > 1 else samples
        quarter = len(totals[0]) // 4
        first, last = (stats.medians(part[:quarter]) for part in (totals[0], totals[0][::-1]))
        return ModelRace(
            (), totals, stats.drift(first, last), by_size=by_size(samples) if self._weights else ()
        )


def _calls_in_a_turn(times_us: Sequence[float]) -> list[int]:
    """Models of about one speed get the same number. One that is far faster gets more, as its first call is cold."""
    slowest_us = max(times_us)
    least = math.ceil(_SHORTEST_TURN_US / slowest_us)
    return [max(least, min(int(slowest_us / own_us), _CALLS_TO_WARM_UP)) for own_us in times_us]


def _weighted(by_size: Sequence[Sequence[Rounds]], weights: Sequence[float]) -> list[list[list[float]]]:
    """Return each model's rounds, each with one sample: the weighted mean of its medians at the sizes."""
    return [
        [
            [sum(map(operator.mul, weights, times_us))]
            for times_us in zip(*map(stats.medians, sizes), strict=True)
        ]
        for sizes in zip(*by_size, strict=True)
    ]


def race_in_worker(worker: Worker[ModelWorker], job: ModelJob, timing: Timing) -> ModelRace:
    """Compare and race the modules. Each gets a call of its own, so that a crash is blamed on the right one."""
    passed, started = 0, time.monotonic()
    try:
        alone = replace(job, modules=job.modules[:1])
        if difference := worker.call(ModelWorker.load_baseline, alone, timeout_s=_BASELINE_TIMEOUT_S):
            return ModelRace((Failure("wrong_result", f"its outputs differ {difference}"),))
        weakness = worker.call(ModelWorker.weakness)
        passed = 1
        limit_s = 60 + 2 * FEWEST_ROUNDS * worker.call(ModelWorker.baseline_s)
        for module in job.modules[1:]:
            if difference := worker.call(ModelWorker.add, module, timeout_s=limit_s):
                return ModelRace(
                    (*[None] * passed, Failure("wrong_result", f"its outputs differ {difference}"))
                )
            passed += 1
        raced = ModelRace(())
        if job.timed:
            race_s = passed * (limit_s + (2 * timing.warmup_ms + RACE_TIME_FACTOR * timing.rep_ms) / 100)
            left_s = job.time_s - (time.monotonic() - started)
            raced = worker.call(ModelWorker.race, timing, left_s, timeout_s=stats.MOST_RACES * race_s)
        return replace(raced, faults=(None,) * passed, weakness=weakness)
    except (DeviceError, WorkerError) as error:
        worker.kill()
        failure = Failure("crash", f"it failed to run: {error}")
        if passed == len(job.modules):
            return ModelRace((None,) * passed, crash=failure)
        return ModelRace((*[None] * passed, failure))
