"""Share `--budget` among the steps of a run, from estimates of how long each will take."""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from specmgr.core.records import DEFAULT, Dispatch, Trial
from specmgr.core.stats import FEWEST_ROUNDS
from specmgr.measure.context import TuneContext
from specmgr.measure.model_worker import RACE_TIME_FACTOR
from specmgr.options import Options
from specmgr.tuning.confirm import Pace, finalists
from specmgr.tuning.incumbent import OldSpecs
from specmgr.tuning.model_builds import ModelBuilds
from specmgr.tuning.other_sizes import untuned_sizes
from specmgr.tuning.task import TaskState
from specmgr.tuning.untuned import UntunedTimes

# Launches in the race of a kernel that is too slow for `--rep` to matter. Those beyond the rounds check and warm up.
_LAUNCHES_IN_A_RACE = FEWEST_ROUNDS + 15
# With IREE's verifier on, a candidate takes a third longer to compile.
_VERIFIED_COMPILE = 4 / 3
# The compilers that the end of the search killed start again, and so does the worker that runs models.
_WORKERS_START_S = 1.0
# Loading a contestant and comparing its outputs takes this long.
_CHECK_S = 0.05
# Of the time that a dispatch takes to compile alone, a whole model spends these shares on all cores and on one.
_PARALLEL_SHARE, _SERIAL_SHARE = 0.7, 0.1
# The rest of a model's compilation takes this long, and this much more for each byte of its code and weights.
_MODEL_COMPILE_S, _MODEL_BYTE_S = 0.2, 1e-8
_MODEL_START_S = 0.2
# Beside a GPU, the models to compare with are built meanwhile, so only this share of that is left to wait for.
_LEFT_TO_WAIT = 0.25
# An estimate is announced once each builder has compiled about this many defaults.
_SAMPLE_PER_BUILDER = 3
# The CUDA driver assembles one dispatch's PTX after another as it loads a model, in this share of its compile time.
_PTX_SHARE = 0.09


@dataclass
class StepTimes:
    """The estimates. Each takes the tasks' states as they are now."""

    context: TuneContext
    options: Options
    old: OldSpecs
    builds: ModelBuilds
    untuned: UntunedTimes
    is_raced: Callable[[TaskState], bool] = lambda state: False
    """Whether a task has been confirmed during the search."""

    def can_estimate(self, states: Sequence[TaskState]) -> bool:
        """Whether enough defaults have been tried to go by. Those that end first are the quickest to compile."""
        tried = sum(DEFAULT in state.own_trials for state in states)
        return tried >= min(len(states), _SAMPLE_PER_BUILDER * len(self.context.evaluator.builders))

    def defaults_s(self, states: Sequence[TaskState]) -> float:
        """Return how long it takes to compile the defaults that have not been tried yet."""
        left = sum(
            DEFAULT not in state.trials[m.id] for state in states for m in state.task.runnable if m.calls
        )
        return left * _usual_compile_s(states) / len(self.context.evaluator.builders)

    def confirming_s(self, states: Sequence[TaskState], pace: Pace) -> float:
        timing, backend = self.options.timing, self.context.target.backend
        timing_s = (
            pace.share_on(backend)
            * (timing.warmup_ms + timing.rep_ms * (3 if backend == "cpu" else 1))
            / 1000
        )
        compiles_s, racing_s = [], 0.0
        for state in (
            state for state in states if state.default_us and not state.failure and not self.is_raced(state)
        ):
            raced = [state.own_trials[config] for config in finalists(state, states, backend, pace.finalists)]
            candidates = ((t, state.task.candidate(m, t.config)) for t in raced for m in state.task.runnable)
            unbuilt = [
                trial for trial, candidate in candidates if not self.context.evaluator.has_code(candidate)
            ]
            if state.task.representative.id in self.old.rules:
                raced.append(_fastest(state))
                unbuilt += raced[-1:] * len(state.task.runnable)
            compiles_s += [_VERIFIED_COMPILE * trial.compile_s for trial in unbuilt]
            for trial in (state.own_trials[DEFAULT], *raced) if raced else ():
                launches_s = _LAUNCHES_IN_A_RACE * (trial.median_us or 0) / 1e6
                racing_s += (_CHECK_S + max(timing_s, launches_s)) * len(state.task.launches)
            racing_s += bool(raced) * _other_sizes_s(state)
        building_s = _in_parallel_s(compiles_s, len(self.context.evaluator.builders))
        return _WORKERS_START_S + building_s + racing_s

    def checking_s(self, states: Sequence[TaskState]) -> float:
        """Return how long it takes to compile and load the models, and to compare their outputs."""
        lowering, backend = self.context.compiler.lowering, self.context.target.backend
        untuned, tuned = self._compiles_s(states)
        models, finished = 2 + bool(self.builds.rival_name), self.builds.finished

        def compiling_s(times_s: Sequence[float]) -> float:
            rest_s = (
                _MODEL_COMPILE_S + _MODEL_BYTE_S * lowering.path.stat().st_size + _SERIAL_SHARE * sum(times_s)
            )
            return rest_s + _PARALLEL_SHARE * _in_parallel_s(times_s, os.cpu_count() or 1)

        others = (models - 1 - finished) * (1 if backend == "cpu" else _LEFT_TO_WAIT)
        building_s = compiling_s(tuned) + others * compiling_s(untuned)
        loading_s = _MODEL_START_S + (backend == "cuda") * _PTX_SHARE * (models - 1) * sum(tuned)
        return building_s + loading_s + (1 + bool(lowering.other_calls)) * self.round_s(states)

    def round_s(self, states: Sequence[TaskState]) -> float:
        """Return how long it takes to run each of the models once."""
        tuned = {member.id for state in states for member in state.task.members}
        skipped = [dispatch for dispatch in self.context.dispatches if dispatch.id not in tuned]
        skipped_us = self.untuned.skipped_us * self._share_run(skipped)
        shares = {state: self._share_run(state.task.members) for state in states}
        untuned_us = skipped_us + sum(share * (state.default_us or 0) for state, share in shares.items())
        tuned_us = skipped_us + sum(share * (state.stats.best_us or 0) for state, share in shares.items())
        sizes = len(self.context.compiler.lowering.sizes) or 1
        return sizes * (untuned_us + (1 + bool(self.builds.rival_name)) * tuned_us) / 1e6

    def _share_run(self, dispatches: Sequence[Dispatch]) -> float:
        """Return the share of their calls that a run really makes, which leaves out the repeats of commands."""
        real, calls = self.context.compiler.lowering.real_calls, sum(d.calls for d in dispatches)
        return sum(real.get(d.name, 0) for d in dispatches) / calls if real and calls else 1.0

    def model_race_s(self, states: Sequence[TaskState]) -> float:
        timing, models = self.options.timing, 2 + bool(self.builds.rival_name)
        usual_s = models * (timing.warmup_ms + RACE_TIME_FACTOR * timing.rep_ms) / 1000
        return max(usual_s, (FEWEST_ROUNDS + 1) * self.round_s(states))

    def _compiles_s(self, states: Sequence[TaskState]) -> tuple[list[float], list[float]]:
        """Return how long each dispatch takes to compile alone: untuned, and with its best config so far."""
        usual_s, by_id = _usual_compile_s(states), {m.id: s for s in states for m in s.task.members}
        timed = [by_id.get(dispatch.id) for dispatch in self.context.dispatches]
        known = [state for state in timed if state and state.default_us]
        unknown_s = [usual_s] * (len(timed) - len(known))
        untuned_s = [state.own_trials[DEFAULT].compile_s for state in known]
        return untuned_s + unknown_s, [_fastest(state).compile_s for state in known] + unknown_s


def default_launches_s(state: TaskState) -> float:
    """Return how long the default's launches take in a task's race. No finalist's take longer."""
    default = state.own_trials.get(DEFAULT)
    return _LAUNCHES_IN_A_RACE * len(state.task.launches) * ((default and default.median_us) or 0) / 1e6


def _other_sizes_s(state: TaskState) -> float:
    """Return about how long the default and one finalist take at the sizes that are not tuned."""
    return 2 * _CHECK_S * len(untuned_sizes(state.task.representative))


def _fastest(state: TaskState) -> Trial:
    return state.own_trials[state.best_config]


def _usual_compile_s(states: Sequence[TaskState]) -> float:
    defaults = [trials[DEFAULT] for state in states for trials in state.trials.values() if DEFAULT in trials]
    return fmean(trial.compile_s for trial in defaults) if defaults else 0.0


def _in_parallel_s(times_s: Sequence[float], workers: int) -> float:
    """Return how long some jobs take. The longest may start late, so half of it is added to the workers' share."""
    longest_s = max(times_s, default=0.0)
    return max(longest_s, sum(times_s) / workers + longest_s / 2)


# The ways to confirm, from the most thorough to the quickest. The search leaves time for the second.
_PACES = (Pace(3), Pace(2, 0.5), Pace(1, 0.2))
# These shares of the budget go to searching and to confirming, however long the other steps take.
_LEAST_SEARCH, _LEAST_CONFIRMING = 0.15, 0.15
_LEAST_SECOND_SEARCH = 0.03
# The race of the whole model is cut short so that it takes no more than this share.
_LONGEST_MODEL_RACE = 0.4
# A run may go over its limit by this share before it drops any work, or says that it needs longer.
_SLACK = 0.04
# A limit that has to be raised gets this much to spare, so that it is seldom raised twice.
_SPARE = 1.2
# Writing the results and ending the workers take this long.
_EXIT_S = 0.5
_ESTIMATE_EVERY_S = 0.25
# The search is about to end once it has less than this long left.
_LAST_SEARCH_S = 1.0
# A run that is about to be killed spends at most this long on confirming, and this long on the race of the model.
_HURRIED_S = 3.0
_TO_TUNE = "to tune and check this model"


class Budget:
    """The run's time limit. `times` is None where nothing follows the search."""

    def __init__(
        self,
        limit_s: float,
        started: float,
        times: StepTimes | None = None,
        hurried: Callable[[], bool] = lambda: False,
        warn: Callable[[str], None] = lambda warning: None,
        has_searched: bool = False,
    ) -> None:
        """A run that `has_searched` as it chose its options is owed less of a search."""
        self._least_search_s = (_LEAST_SECOND_SEARCH if has_searched else _LEAST_SEARCH) * limit_s
        self._has_searched = has_searched
        self._asked_s = self.limit_s = limit_s
        self._started, self._times, self.hurried, self._warn = started, times, hurried, warn
        self._searched_s: float | None = None
        """When the defaults had all been tried, so that the search proper began."""
        self._reserve_s = self._estimated_s = 0.0
        self._search_is_ending = False
        """Once set, this stays set, although each task that is confirmed early gives the search more time."""

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started + _EXIT_S

    @property
    def left_s(self) -> float:
        return self.limit_s - self.elapsed_s

    @property
    def model_race_s(self) -> float:
        """How long the race of the whole model may take from now."""
        return min(self.left_s + _SLACK * self.limit_s, _HURRIED_S if self.hurried() else math.inf)

    def allows_search(self, states: Sequence[TaskState]) -> bool:
        """Whether there is time to search on. If not even a short search fits, the limit is raised."""
        if self._times is None or self.limit_s == math.inf:
            return self.left_s > 0
        if self._searched_s is None and all(state.stats.ended for state in states):
            self._searched_s = self.elapsed_s
        spent_s = 0 if self._searched_s is None else self.elapsed_s - self._searched_s
        owed_s = max(self._least_search_s - spent_s, 0)
        if self.elapsed_s - self._estimated_s > _ESTIMATE_EVERY_S:
            times, checking_s = self._times, self._times.checking_s(states)
            least_s = times.defaults_s(states) + owed_s + checking_s + times.round_s(states)
            confirming_s = times.confirming_s(states, _PACES[1])
            if owed_s and times.can_estimate(states):
                # Few tasks have finalists yet, unless the run has searched before.
                share_s = _LEAST_CONFIRMING * self._asked_s
                self.need(least_s + (min(share_s, confirming_s) if self._has_searched else share_s), _TO_TUNE)
            self._reserve_s = confirming_s + checking_s + self._model_race_s(states)
            self._estimated_s = self.elapsed_s
        searching_s = max(owed_s, self.left_s - self._reserve_s)
        self._search_is_ending |= self._searched_s is not None and searching_s < _LAST_SEARCH_S
        return searching_s > 0

    def is_time_to_race(self, state: TaskState) -> bool:
        """Whether to confirm a task that is still being searched.

        A faster config may yet turn up, so the race has to be short enough to be run twice.
        """
        return self._search_is_ending and default_launches_s(state) < _SLACK * self.limit_s

    def pace(self, states: Sequence[TaskState], interrupted: bool) -> Pace:
        """Choose how thoroughly to confirm. If even the quickest way takes too long, the last tasks are not raced."""
        assert self._times is not None
        times, started_s = self._times, self.elapsed_s
        if any(state.leaders() for state in states):
            self.need(times.checking_s(states) + times.round_s(states), _TO_TUNE)
        ample_s = 0 if interrupted else self.left_s - times.checking_s(states) - self._model_race_s(states)
        chosen = next((pace for pace in _PACES if times.confirming_s(states, pace) <= ample_s), _PACES[-1])

        def goes_on() -> bool:
            spent_s = self.elapsed_s - started_s
            if self.hurried() and spent_s > _HURRIED_S:
                return False
            spare_s = self.left_s + _SLACK * self.limit_s - times.checking_s(states) - times.round_s(states)
            return spare_s > 0 or spent_s < _LEAST_CONFIRMING * self._asked_s

        return replace(chosen, goes_on=goes_on)

    def need(self, more_s: float, purpose: str) -> None:
        """Raise the limit, with a warning, if the run cannot do without so many more seconds."""
        if more_s > self.left_s + _SLACK * self.limit_s:
            self.limit_s = math.ceil(self.elapsed_s + _SPARE * more_s)
            self._warn(
                f"--budget {self._asked_s:g}s is too short {purpose}; the run will take about {self.limit_s} s"
            )

    def _model_race_s(self, states: Sequence[TaskState]) -> float:
        assert self._times is not None
        cut_s = max(_LONGEST_MODEL_RACE * self._asked_s, self._times.round_s(states))
        return min(self._times.model_race_s(states), cut_s)
