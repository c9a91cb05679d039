"""Share `--budget` among the steps of a run, from estimates of how long each will take."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from specmgr.core.deadline import Deadline
from specmgr.core.records import DEFAULT, Dispatch, Trial
from specmgr.core.stats import FEWEST_ROUNDS
from specmgr.generators.rules import ExistingRules
from specmgr.measure.context import TuneContext
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.model_worker import RACE_TIME_FACTOR
from specmgr.model.extract import Lowering
from specmgr.options import Options
from specmgr.tuning.confirm import Confirmer, fallbacks, finalists, other_sizes_s
from specmgr.tuning.policy import POLICY, Pace, Policy
from specmgr.tuning.task import TaskState
from specmgr.tuning.untuned import UntunedTimes

_log = logging.getLogger(__name__)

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
# A whole model's PTX is read on one core before it is assembled, in this share of its dispatches' compile time.
_PTX_SHARE = 0.02


@dataclass
class StepTimes:
    """The estimates. Each takes the tasks' states as they are now."""

    context: TuneContext
    options: Options
    lowering: Lowering
    existing: ExistingRules
    rivals: int
    """How many earlier builds the whole model is raced against."""
    bench: ModelBench
    untuned: UntunedTimes
    confirmer: Confirmer
    policy: Policy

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
            min(pace.share, self.policy.first_race[backend])
            * (timing.warmup_ms + timing.rep_ms * (3 if backend == "cpu" else 1))
            / 1000
        )
        compiles_s, racing_s = [], 0.0
        for state in (
            state
            for state in states
            if state.default_us and not state.failure and not self.confirmer.has_raced(state)
        ):
            raced = [state.own_trials[config] for config in finalists(state, states, backend, pace.finalists)]
            candidates = ((t, state.task.candidate(m, t.config)) for t in raced for m in state.task.runnable)
            unbuilt = [
                trial for trial, candidate in candidates if not self.context.evaluator.has_code(candidate)
            ]
            if state.task.representative.id in self.existing:
                raced.append(_fastest(state))
                unbuilt += raced[-1:] * len(state.task.runnable)
            compiles_s += [_VERIFIED_COMPILE * trial.compile_s for trial in unbuilt]
            for trial in (state.own_trials[DEFAULT], *raced) if raced else ():
                launches_s = _LAUNCHES_IN_A_RACE * (trial.median_us or 0) / 1e6
                racing_s += (_CHECK_S + max(timing_s, launches_s)) * len(state.task.launches)
            if raced and (sizes_s := other_sizes_s(state)):
                # A finalist often loses at another size. Then some other configs are tried there, and one is raced.
                spare = [state.own_trials[config] for config in fallbacks(state)[len(raced) :: 2]]
                compiles_s += [_VERIFIED_COMPILE * trial.compile_s for trial in spare]
                racing_s += sizes_s * sum(
                    map(bool, (raced, spare, state.task.representative.id in self.existing))
                )
                racing_s += 2 * (_CHECK_S + timing_s) * len(state.task.launches) if spare else 0
        building_s = _in_parallel_s(compiles_s, len(self.context.evaluator.builders))
        return _WORKERS_START_S + building_s + racing_s

    def checking_s(self, states: Sequence[TaskState]) -> float:
        """Return how long it takes to compile and load the models, and to compare their outputs."""
        lowering, backend = self.lowering, self.context.target.backend
        untuned, tuned = self._compiles_s(states)
        models, finished = 2 + self.rivals, self.bench.compiled_count

        def compiling_s(times_s: Sequence[float]) -> float:
            rest_s = (
                _MODEL_COMPILE_S + _MODEL_BYTE_S * lowering.path.stat().st_size + _SERIAL_SHARE * sum(times_s)
            )
            return rest_s + _PARALLEL_SHARE * _in_parallel_s(times_s, os.cpu_count() or 1)

        others = max(models - 1 - finished, 0) * (1 if backend == "cpu" else _LEFT_TO_WAIT)
        building_s = compiling_s(tuned) + others * compiling_s(untuned)
        assembling_s = _PTX_SHARE * sum(tuned) if backend == "cuda" else 0
        runs = 2 if lowering.other_requests else 1
        return building_s + _MODEL_START_S + assembling_s + runs * self.round_s(states)

    def round_s(self, states: Sequence[TaskState]) -> float:
        """Return how long it takes to run each of the models once."""
        tuned = {member.id for state in states for member in state.task.members}
        skipped = [dispatch for dispatch in self.lowering.dispatches if dispatch.id not in tuned]
        skipped_us = self.untuned.skipped_us * self._share_run(skipped)
        shares = {state: self._share_run(state.task.members) for state in states}
        untuned_us = skipped_us + sum(share * (state.default_us or 0) for state, share in shares.items())
        tuned_us = skipped_us + sum(share * (state.stats.best_us or 0) for state, share in shares.items())
        sizes = len(self.lowering.sizes) or 1
        return sizes * (untuned_us + (1 + self.rivals) * tuned_us) / 1e6

    def _share_run(self, dispatches: Sequence[Dispatch]) -> float:
        """Return the share of their calls that a run really makes, which leaves out the repeats of a call."""
        real, calls = self.lowering.real_calls, sum(d.calls for d in dispatches)
        return sum(real.get(d.name, 0) for d in dispatches) / calls if real and calls else 1.0

    def model_race_s(self, states: Sequence[TaskState]) -> float:
        timing, models = self.options.timing, 2 + self.rivals
        usual_s = models * (timing.warmup_ms + RACE_TIME_FACTOR * timing.rep_ms) / 1000
        return max(usual_s, (FEWEST_ROUNDS + 1) * self.round_s(states))

    def _compiles_s(self, states: Sequence[TaskState]) -> tuple[list[float], list[float]]:
        """Return how long each dispatch takes to compile alone: untuned, and with its best config so far."""
        usual_s, by_id = _usual_compile_s(states), {m.id: s for s in states for m in s.task.members}
        timed = [by_id.get(dispatch.id) for dispatch in self.lowering.dispatches]
        known = [state for state in timed if state and state.default_us]
        unknown_s = [usual_s] * (len(timed) - len(known))
        untuned_s = [state.own_trials[DEFAULT].compile_s for state in known]
        return untuned_s + unknown_s, [_fastest(state).compile_s for state in known] + unknown_s


def default_launches_s(state: TaskState) -> float:
    """Return how long the default's launches take in a task's race. No finalist's take longer."""
    default = state.own_trials.get(DEFAULT)
    return _LAUNCHES_IN_A_RACE * len(state.task.launches) * ((default and default.median_us) or 0) / 1e6


def _fastest(state: TaskState) -> Trial:
    return state.own_trials[state.best_config]


def _usual_compile_s(states: Sequence[TaskState]) -> float:
    defaults = [trials[DEFAULT] for state in states for trials in state.trials.values() if DEFAULT in trials]
    return fmean(trial.compile_s for trial in defaults) if defaults else 0.0


def _in_parallel_s(times_s: Sequence[float], workers: int) -> float:
    """Return how long some jobs take. The longest may start late, so half of it is added to the workers' share."""
    longest_s = max(times_s, default=0.0)
    return max(longest_s, sum(times_s) / workers + longest_s / 2)


# Writing the results and ending the workers take this long.
_EXIT_S = 0.5
_ESTIMATE_EVERY_S = 0.25
# The search is about to end once it has less than this long left.
_LAST_SEARCH_S = 1.0
_TO_TUNE = "to tune and check this model"


class Budget:
    """Decides when the search ends and how long the later steps get. It may raise the deadline's limit."""

    def __init__(
        self,
        deadline: Deadline,
        times: StepTimes | None = None,
        warn: Callable[[str], None] = lambda warning: None,
        after_choosing: bool = False,
        policy: Policy = POLICY,
    ) -> None:
        """`times` is None where nothing follows the search. After choosing options, most tasks have had a search."""
        self.deadline, self._times, self._warn, self._policy = deadline, times, warn, policy
        self._asked_s, self._after_choosing = deadline.limit_s, after_choosing
        self._search_began_s: float | None = None
        """When the defaults had all been tried."""
        self._reserve_s = self._estimated_s = 0.0
        self._search_is_ending = False
        """Once set, this stays set, although each task that is confirmed early gives the search more time."""

    @property
    def model_race_s(self) -> float:
        """How long the race of the whole model may take from now."""
        return self.deadline.finishing(self._left_s + self._slack_s, self._policy.hurried_s).left_s

    def allows_search(self, states: Sequence[TaskState]) -> bool:
        """Whether there is time to search on. If not even a short search fits, the limit is raised."""
        policy, times, now_s = self._policy, self._times, self.deadline.elapsed_s
        if self.deadline.interrupted or times is None or self._asked_s == math.inf:
            return self.deadline.left_s > _EXIT_S
        if self._search_began_s is None and all(state.stats.ended for state in states):
            self._search_began_s = now_s
        spent_s = 0 if self._search_began_s is None else now_s - self._search_began_s
        least = policy.least_search_after_choosing if self._after_choosing else policy.least_search
        owed_s = max(least * self._asked_s - spent_s, 0)
        if now_s - self._estimated_s > _ESTIMATE_EVERY_S:
            checking_s, confirming_s = times.checking_s(states), times.confirming_s(states, policy.paces[1])
            if owed_s and times.can_estimate(states):
                # Few tasks have finalists yet, unless they had a search while the options were chosen.
                share_s = policy.least_confirming * self._asked_s
                racing_s = min(share_s, confirming_s) if self._after_choosing else share_s
                self.need(
                    times.defaults_s(states) + owed_s + racing_s + checking_s + times.round_s(states),
                    _TO_TUNE,
                )
            self._reserve_s, self._estimated_s = confirming_s + checking_s + self._model_race_s(states), now_s
            if not times.bench.compiled_count:
                self._reserve_s = min(self._reserve_s, policy.most_early_reserve * self._asked_s)
        searching_s = max(owed_s, self._left_s - self._reserve_s)
        self._search_is_ending |= self._search_began_s is not None and searching_s < _LAST_SEARCH_S
        if searching_s <= 0:
            _log.info("the search ends at %.1f s, since the later steps need %.1f s", now_s, self._reserve_s)
        return searching_s > 0

    def is_time_to_race(self, state: TaskState) -> bool:
        """Whether to confirm a task that is still being searched.

        A faster config may yet turn up, so the race has to be short enough to be run twice.
        """
        return self._search_is_ending and default_launches_s(state) < self._slack_s

    def for_confirming(self, states: Sequence[TaskState]) -> tuple[Pace, Deadline]:
        """Choose how thoroughly to confirm. If even the quickest way takes too long, the last tasks are not raced."""
        assert self._times is not None
        policy, times = self._policy, self._times
        checking_s, round_s = times.checking_s(states), times.round_s(states)
        if any(state.leaders() for state in states):
            self.need(checking_s + round_s, _TO_TUNE)
        # The search has ended just as the usual pace stopped fitting, so that needs the slack.
        ample_s = self._left_s + self._slack_s - checking_s - self._model_race_s(states)
        ample_s = 0 if self.deadline.interrupted else ample_s
        pace = next(
            (own for own in policy.paces if times.confirming_s(states, own) <= ample_s), policy.paces[-1]
        )
        most_s = max(
            self._left_s + self._slack_s - checking_s - round_s, policy.least_confirming * self._asked_s
        )
        _log.info(
            "confirming gets up to %.1f s at %s, and checking the model %.1f s", most_s, pace, checking_s
        )
        return pace, self.deadline.finishing(most_s, policy.hurried_s)

    def need(self, more_s: float, purpose: str) -> None:
        """Raise the limit, with a warning, if the run cannot do without so many more seconds."""
        if more_s > self._left_s + self._slack_s:
            limit_s = math.ceil(self.deadline.elapsed_s + _EXIT_S + self._policy.spare * more_s)
            self.deadline.limit_s = limit_s
            _log.info("the limit rises to %d s, since %.1f s more are needed %s", limit_s, more_s, purpose)
            self._warn(
                f"--budget {self._asked_s:g}s is too short {purpose}; the run will take about {limit_s} s"
            )

    @property
    def _left_s(self) -> float:
        return self.deadline.limit_s - self.deadline.elapsed_s - _EXIT_S

    @property
    def _slack_s(self) -> float:
        return self._policy.slack * self.deadline.limit_s

    def _model_race_s(self, states: Sequence[TaskState]) -> float:
        assert self._times is not None
        cut_s = max(self._policy.longest_model_race * self._asked_s, self._times.round_s(states))
        return min(self._times.model_race_s(states), cut_s)
