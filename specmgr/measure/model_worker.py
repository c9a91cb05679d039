"""Run whole compiled models in IREE's runtime: compare their outputs, and race them."""

import functools
import itertools
import math
import operator
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from specmgr.bench import Timing, interleave
from specmgr.core import stats
from specmgr.core.agreement import ExpectedOutput
from specmgr.core.calls import Request, Slot
from specmgr.core.errors import DeviceError, WorkerError
from specmgr.core.records import Backend
from specmgr.core.stats import FEWEST_ROUNDS, Rounds
from specmgr.core.worker import Worker
from specmgr.measure.records import Failure, ModelJob, ModelRace, Weakness, telling
from specmgr.results import REFERENCE_WORDS

if TYPE_CHECKING:  # IREE's runtime takes a second to import, and only the worker needs it.
    from specmgr.devices.runtime import Model, Output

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
# Where rounding moves the baseline's own outputs further, an element may be off by this many times that.
_NOISE_FACTOR = 2


class ModelWorker:
    """Lives in a child process, and holds the runtime, the baseline's outputs and the loaded models."""

    def __init__(self, backend: Backend, ordinal: int) -> None:
        from specmgr.devices.runtime import Runtime

        self._runtime = Runtime(backend, ordinal)
        self._models: list[Model] = []
        self._baseline: ModelJob | None = None
        self._place = backend, ordinal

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
        differences = (
            self._against_reference(request, outputs) for request, outputs in self._expected.items()
        )
        return next(filter(None, differences), None)

    def weakness(self) -> Weakness | None:
        outputs = [output for request in self._requests for output in telling(self._expected[request])]
        if not any(output.size_bytes for output in outputs):
            return Weakness.NO_OUTPUTS
        return None if all(output.sample().is_finite for output in outputs) else Weakness.NOT_FINITE

    def baseline_s(self) -> float:
        """Return how long the baseline took to load and to run once."""
        return self._baseline_s

    def _load(self, job: ModelJob) -> None:
        from specmgr.devices.model_data import weight_indexes

        runtime = self._runtime
        self._noisy: Mapping[Request, Mapping[Slot, ExpectedOutput]] | None = None
        self._requests, self._weights, runtime.tameness = job.requests, job.weights, job.tameness
        runtime.provide_weights(weight_indexes(job.parameters, job.parameter_files, job.tameness))
        self._models = [runtime.load(job.modules[0])]
        self._expected = {request: runtime.outputs(self._models[0], request) for request in job.requests}
        for request in job.other_requests:
            try:
                self._expected[request] = runtime.outputs(self._models[0], request)
            except DeviceError:
                # The model need not take these sizes. But after a bad address a GPU fails every later call,
                # and that has to show here, where no contestant is blamed for it.
                runtime.outputs(self._models[0], job.requests[0])

    def add(self, module: bytes) -> str | None:
        """Load a contestant, and say how its outputs differ from the reference's or the baseline's, if they do."""
        self._models.append(self._runtime.load(module))
        for request, expected in self._expected.items():
            outputs = self._runtime.outputs(self._models[-1], request)
            if difference := self._against_reference(request, outputs):
                return difference
            if difference := _other_result_count(outputs, expected):
                return f"in number: {difference}"
            for slot in _in_both(outputs, expected):
                if difference := self._against_baseline(request, slot, outputs[slot]):
                    return f"in {slot}, {difference}"
        return None

    def _against_baseline(self, request: Request, slot: Slot, output: "Output") -> str | None:
        """Compare every element. A deep model in 16 bits can exceed any fixed tolerance by its rounding alone."""
        job, expected = self._job, self._expected[request][slot]
        tolerance = min(job.tolerance * _ERROR_GROWTH, max(job.tolerance, _MOST_TOLERANCE))
        if not (difference := output.mismatch(expected, tolerance)):
            return None
        own = self._baseline_noise().get(request, {}).get(slot)
        if own and own.is_sound and not own.mismatch(output.sample(), job.roundoff):
            return output.mismatch(expected, max(tolerance, _NOISE_FACTOR * own.largest_noise))
        return difference

    def _baseline_noise(self) -> Mapping[Request, Mapping[Slot, ExpectedOutput]]:
        """Measure how far rounding moves the baseline's outputs. This loads it twice more, so it is done on demand."""
        from specmgr.devices.model_data import read_weights
        from specmgr.measure.reference.job import run_twice
        from specmgr.measure.reference.module import CompiledReference

        if self._noisy is None:
            job = self._job
            weights = read_weights(job.parameters, job.parameter_files, job.tameness)
            self._noisy = run_twice(
                CompiledReference(job.modules[0], weights, *self._place), job, job.tameness
            )
        return self._noisy

    def _against_reference(self, request: Request, outputs: Mapping[Slot, "Output"]) -> str | None:
        reference = self._job.expected
        if reference is None or (expected := reference.by_request.get(request)) is None:
            return None
        whose = f"from those of {REFERENCE_WORDS[reference.reference]}"
        if difference := _other_result_count(outputs, expected):
            return f"{whose}: {difference}"
        for slot in _in_both(outputs, expected):
            if difference := expected[slot].mismatch(outputs[slot].sample(), self._job.roundoff):
                return f"{whose} in {slot}: {difference}"
        return None

    def race(self, timing: Timing, time_s: float) -> ModelRace:
        """Time the models in turns by the host's clock, as their user would.

        With weights, each call at each size has turns of its own. Without them, a sample is all of the calls.
        """
        deadline = time.monotonic() + max(time_s, _SHORTEST_RACE_S)
        bound = [call for request in self._requests for call in self._runtime.bind(self._models, request)]
        groups = [[call] for call in bound] if self._weights else [bound]
        models = len(self._models)
        runs = [[call[index] for call in calls] for calls in groups for index in range(models)]
        resets_us = [0.0] * len(runs)

        def turn(index: int, count: int) -> list[float]:
            self._runtime.prepare_to_time()
            samples, began = [], time.perf_counter_ns()
            for _ in range(count):
                for call in reversed(runs[index]):  # The first call's state is the one to start from.
                    call.reset()
                started = time.perf_counter_ns()
                for call in runs[index]:
                    call.run()
                samples.append((time.perf_counter_ns() - started) / 1000)
            resets_us[index] = ((time.perf_counter_ns() - began) / 1000 - sum(samples)) / count
            return samples

        def by_group(values: Sequence[_Value]) -> list[Sequence[_Value]]:
            return [values[start : start + models] for start in range(0, len(values), models)]

        # A slow model needs no warm-up beyond the run in which its outputs were compared.
        samples = interleave([functools.partial(turn, index, 1) for index in range(len(runs))], 1)
        own_us = [own[0][0] + reset_us for own, reset_us in zip(samples, resets_us, strict=True)]
        if max(own_us) < max(timing.warmup_ms * 1000, _SLOW_RUN_US):
            warmups = [math.ceil(timing.warmup_ms * 1000 / max(group)) or 1 for group in by_group(own_us)]
            own_us = [statistics.median(turn(index, warmups[index // models])) for index in range(len(runs))]
            own_us = list(map(operator.add, own_us, resets_us))
            samples = [[] for _ in runs]
        counts = [count for group in by_group(own_us) for count in _calls_in_a_turn(group)]
        turns = [functools.partial(turn, index, count) for index, count in enumerate(counts)]
        turn_us = sum(map(max, by_group(list(map(operator.mul, counts, own_us)))))
        usual = stats.round_count(
            RACE_TIME_FACTOR * timing.rep_ms * 1000, turn_us, FEWEST_ROUNDS, _MOST_ROUNDS
        )
        races = itertools.count(1)

        def race_again() -> bool:
            fit = (deadline - time.monotonic()) * 1e6 / (models * turn_us)
            rounds = int(max(min(next(races) * usual - len(samples[0]), fit), 0 if samples[0] else 1))
            samples[:] = [[*old, *new] for old, new in zip(samples, interleave(turns, rounds), strict=True)]
            return any(
                stats.is_model_race_open(list(map(stats.medians, group))) for group in by_group(samples)
            )

        stats.race_until_settled(race_again)
        race = self._summed(by_group(samples)) if self._weights else ModelRace((), samples)
        quarter = len(race.rounds[0]) // 4
        first, last = (stats.medians(part[:quarter]) for part in (race.rounds[0], race.rounds[0][::-1]))
        return replace(race, drift=stats.drift(first, last))

    def _summed(self, tables: Sequence[Sequence[Rounds]]) -> ModelRace:
        """Add up the models' rounds in each call of each request."""
        repeats = [call.repeats for call in self._requests[0]]
        starts = range(0, len(tables), len(repeats))
        by_size = [_weighted(tables[start : start + len(repeats)], repeats) for start in starts]
        by_call = [_weighted(tables[call :: len(repeats)], self._weights) for call in range(len(repeats))]
        return ModelRace((), _weighted(by_size, self._weights), by_size=by_size, by_call=by_call)


def _other_result_count(outputs: Mapping[Slot, object], expected: Mapping[Slot, object]) -> str | None:
    """Name a call that has more or fewer results than expected, if there is one."""
    odd = next((slot for slot in outputs.keys() ^ expected.keys() if slot.kind == "result"), None)
    if odd is None:
        return None
    found, wanted = (
        sum(slot.kind == "result" and slot.call == odd.call for slot in own) for own in (outputs, expected)
    )
    return f"@{odd.name} has {found} results, not {wanted}"


def _in_both(outputs: Mapping[Slot, object], others: Mapping[Slot, object]) -> list[Slot]:
    """IREE drops a global that nothing reads, and a framework may have its own idea of what is state."""
    return [slot for slot in outputs if slot in others]


def _calls_in_a_turn(times_us: Sequence[float]) -> list[int]:
    """Models of about one speed get the same number. One that is far faster gets more, as its first call is cold."""
    slowest_us = max(times_us)
    least = math.ceil(_SHORTEST_TURN_US / slowest_us)
    return [max(least, min(int(slowest_us / own_us), _CALLS_TO_WARM_UP)) for own_us in times_us]


def _weighted(tables: Sequence[Sequence[Rounds]], weights: Sequence[float]) -> Sequence[Rounds]:
    """Return each model's rounds, each with one sample: the weighted sum of its medians in the tables."""
    if list(weights) == [1]:
        return tables[0]
    return [
        [
            [sum(map(operator.mul, weights, times_us))]
            for times_us in zip(*map(stats.medians, own), strict=True)
        ]
        for own in zip(*tables, strict=True)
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
