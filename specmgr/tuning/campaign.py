"""Search every group at once, with each batch going to the one that has most to gain."""

from collections.abc import Callable, Sequence

from specmgr.evaluate import Evaluator
from specmgr.records import Trial
from specmgr.search import create_strategy
from specmgr.tuning.history import History, family
from specmgr.tuning.hunt import Hunt
from specmgr.tuning.options import Options
from specmgr.tuning.plan import Group

_TICK_S = 0.1

# With nothing timed, a guided search has nothing to stop it.
_USUAL_COMPILE_ONLY_TRIALS = 16


class Campaign:
    def __init__(self, groups: Sequence[Group], history: History, options: Options) -> None:
        most = options.trials
        if most is None and options.compile_only and options.budget_s is None and options.search == "guided":
            most = _USUAL_COMPILE_ONLY_TRIALS
        self.hunts = [Hunt(g, create_strategy(options.search, g.space, options.seed), most) for g in groups]
        self.ended = 0
        """How many trials this run has made."""
        self._history = history
        self._by_name = {member.name: hunt for hunt in self.hunts for member in hunt.group.members}
        for hunt in self.hunts:
            for knobs in history.winners_like(hunt.group.lead):
                hunt.strategy.hint(knobs)
            for member in reversed(hunt.group.runnable):
                hunt.resume(member, history.recall(hunt.group, member))

    def run(self, evaluator: Evaluator, goes_on: Callable[[], bool]) -> None:
        """Return when nothing is left to try, or when `goes_on` says so.

        Candidates may still be under way.
        """
        while goes_on():
            self._feed(evaluator)
            if not any(hunt.pending for hunt in self.hunts):
                return
            self.take(evaluator.completed(_TICK_S))

    def take(self, trials: Sequence[Trial]) -> None:
        self._history.record(trials)
        for trial in trials:
            self.ended += 1
            hunt = self._by_name[trial.dispatch]
            if hunt.tell(trial):
                for other in self.hunts:
                    if other is not hunt and family(other.group.lead) == family(hunt.group.lead):
                        other.strategy.hint(trial.config.knobs)

    def _feed(self, evaluator: Evaluator) -> None:
        for hunt in self.hunts:
            for candidate in hunt.owed():
                evaluator.submit(candidate)
        standings = [hunt.standing for hunt in self.hunts]
        active = list(self.hunts)
        while active and evaluator.has_room():
            hunt = max(active, key=lambda hunt: hunt.standing.promise)
            batch = hunt.ask(evaluator.batch_size, standings)
            for candidate in batch:
                evaluator.submit(candidate)
            if not batch:
                active.remove(hunt)
