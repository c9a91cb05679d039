"""Share `--budget` among the steps of a run, and say at once if it is too short for them."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from specmgr.tuner.confirm import Pace
from specmgr.tuner.step_times import StepTimes, default_launches_s
from specmgr.tuner.task import TaskState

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
