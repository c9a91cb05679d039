"""Search every group at once, with each batch going to the one that has most to gain."""

import itertools
from collections.abc import Callable, Sequence

from specmgr.evaluate import Evaluator
from specmgr.records import Trial
from specmgr.search import create_strategy
from specmgr.tuning.history import History, family
from specmgr.tuning.hunt import Hunt
from specmgr.tuning.opinions import Opinions
from specmgr.tuning.options import Options
from specmgr.tuning.plan import Group
from specmgr.tuning.settlement import Settlement
from specmgr.tuning.survey import Survey

_TICK_S = 0.1

# With nothing timed, a guided search has nothing to stop it.
_USUAL_COMPILE_ONLY_TRIALS = 16

# One batch in so many goes to a dispatch that has had no turn, however little it seems to matter.
_FIRST_TURN_EVERY = 3


class Campaign:
    """With no survey, nothing is timed but the groups, and trials are shared out without floors."""

    def __init__(
        self,
        groups: Sequence[Group],
        history: History,
        options: Options,
        opinions: Opinions | None = None,
        survey: Survey | None = None,
    ) -> None:
        self._options, self._history, self._opinions, self._survey = options, history, opinions, survey
        self.hunts = [self._new_hunt(group) for group in groups]
        self.ended = 0
        """How many trials this run has made."""
        self._by_name = {member.name: hunt for hunt in self.hunts for member in hunt.group.members}
        self._batches = itertools.count(1)
        for hunt in self.hunts:
            for knobs in history.winners_like(hunt.group.lead):
                hunt.strategy.hint(knobs)
            for member in reversed(hunt.group.runnable):
                hunt.resume(member, history.recall(hunt.group, member))

    def run(self, evaluator: Evaluator, goes_on: Callable[[], bool]) -> None:
        """Return when nothing is left to try, when a default needs settling, or when `goes_on` says so.

        Candidates may still be under way.
        """
        while goes_on():
            self._feed(evaluator)
            if any(hunt.doubts_default and not hunt.pending for hunt in self.hunts):
                return
            helpers = (self._opinions, self._survey)
            if not any(hunt.pending for hunt in self.hunts) and all(h.is_done for h in helpers if h):
                return
            self.take(evaluator.completed(_TICK_S))

    def take(self, trials: Sequence[Trial]) -> None:
        self._history.record([trial for trial in trials if self._is_stored(trial)])
        for trial in trials:
            if hunt := self._by_name.get(trial.dispatch):
                self._tell(hunt, trial)
            elif self._survey:
                self._survey.tell(trial)
                for hunt in self.hunts:
                    self._set_floor(hunt)

    def settle(self, hunt: Hunt, settlement: Settlement) -> None:
        """Let a search go on. If the default is wrong, it starts again with the repair in the default's place."""
        if settlement.repair:
            index, old = self.hunts.index(hunt), hunt
            hunt = self.hunts[index] = self._new_hunt(old.group.repaired(settlement.repair))
            self._by_name |= {member.name: hunt for member in hunt.group.members}
            self._set_floor(hunt)
            for config in old.offered:
                hunt.offer(config)
        hunt.finding = settlement.finding

    def _new_hunt(self, group: Group) -> Hunt:
        options, most = self._options, self._options.trials
        if most is None and options.compile_only and options.budget_s is None and options.search == "guided":
            most = _USUAL_COMPILE_ONLY_TRIALS
        strategy = create_strategy(options.search, group.space, options.seed)
        return Hunt(group, strategy, most, runs=not options.compile_only)

    def _is_stored(self, trial: Trial) -> bool:
        """Trials that were compared with a repair would not hold for a run that has yet to find one."""
        if hunt := self._by_name.get(trial.dispatch):
            return hunt.group.repair is None
        return not (self._survey and self._survey.is_probe(trial.dispatch))

    def _tell(self, hunt: Hunt, trial: Trial) -> None:
        self.ended += 1
        if hunt.tell(trial):
            for other in self.hunts:
                if other is not hunt and family(other.group.lead) == family(hunt.group.lead):
                    other.strategy.hint(trial.config.knobs)

    def _set_floor(self, hunt: Hunt) -> None:
        if self._survey and (peaks := self._survey.peaks):
            hunt.standing.floor_us = sum(m.calls * peaks.floor_us(m.work) for m in hunt.group.runnable)

    def _feed(self, evaluator: Evaluator) -> None:
        probes = self._survey.owed() if self._survey else []
        for candidate in (*probes, *(candidate for hunt in self.hunts for candidate in hunt.owed())):
            evaluator.submit(candidate)
        for name, config in self._opinions.take() if self._opinions else ():
            self._by_name[name].offer(config)
        # With a fixed number of trials, which ones are made must not depend on when the opinions arrive.
        waits = self._opinions and not self._opinions.is_done and any(h.most_trials for h in self.hunts)
        standings = [hunt.standing for hunt in self.hunts]
        active = [] if waits else list(self.hunts)
        while evaluator.has_room():
            first_turn = not active or next(self._batches) % _FIRST_TURN_EVERY == 0
            batch = self._survey.ask(evaluator.batch_size) if self._survey and first_turn else []
            if not batch and not active:
                return
            if not batch:
                hunt = max(active, key=lambda h: (first_turn and h.standing.asked <= 1, h.standing.promise))
                if not (batch := hunt.ask(evaluator.batch_size, standings)):
                    active.remove(hunt)
            for candidate in batch:
                evaluator.submit(candidate)
