"""Search every group at once, with each batch going to the one that has most to gain."""

import itertools
from collections.abc import Callable, Sequence

from specmgr.evaluate import Evaluator
from specmgr.evaluate.pipeline import Pipeline
from specmgr.records import Config, Trial
from specmgr.search import create_strategy
from specmgr.tuning.history import History, family
from specmgr.tuning.hunt import Hunt
from specmgr.tuning.opinions import Opinions
from specmgr.tuning.options import Options
from specmgr.tuning.plan import Group
from specmgr.tuning.settlement import Settlement, Settlements
from specmgr.tuning.survey import Survey

_TICK_S = 0.1

# With nothing timed, a guided search has nothing to stop it.
_USUAL_COMPILE_ONLY_TRIALS = 16

# Every other batch is a small one for a dispatch that has had no turn, however little it seems to matter.
_FIRST_TURN_EVERY = 2
_FIRST_TURN_TRIALS = 3


class Campaign:
    """Without the three helpers it only searches the groups' spaces, and knows no floors."""

    def __init__(
        self,
        groups: Sequence[Group],
        history: History,
        options: Options,
        opinions: Opinions | None = None,
        survey: Survey | None = None,
        settlements: Settlements | None = None,
    ) -> None:
        self._options, self._history = options, history
        self._opinions, self._survey, self._settlements = opinions, survey, settlements
        self._by_name: dict[str, Hunt] = {}
        self.hunts = [self._new_hunt(group) for group in groups]
        self.ended = 0
        """How many trials this run has made."""
        self._batches = itertools.count(1)

    @property
    def skipped_us(self) -> float:
        """What the dispatches that are not tuned take in one run of the model, as far as they have been timed."""
        return self._survey.skipped_us if self._survey else 0.0

    def run(self, evaluator: Evaluator, goes_on: Callable[[], bool]) -> None:
        """Return when nothing is left to try, or when `goes_on` says so.

        Candidates may still be under way.
        """
        while goes_on():
            self._settle([hunt for hunt in self.hunts if not hunt.pending])
            self._feed(evaluator)
            busy = any(hunt.pending or hunt.doubts_default for hunt in self.hunts)
            if not busy and all(helper.is_done for helper in (self._opinions, self._survey) if helper):
                return
            self.take(evaluator.completed(_TICK_S))

    def take(self, trials: Sequence[Trial]) -> None:
        survey = self._survey
        self._history.record([t for t in trials if not (survey and survey.is_probe(t.dispatch))])
        for trial in trials:
            if hunt := self._by_name.get(trial.dispatch):
                self._tell(hunt, trial)
            elif survey:
                survey.tell(trial)
                for hunt in self.hunts:
                    self._set_floor(hunt)

    def end(self, pipeline: Pipeline) -> None:
        """Give up on the candidates that are under way, but leave no default in doubt and no peak unknown."""
        if self._settlements:
            self._settlements.wait()  # Their builds must not be cancelled.
        pipeline.cancel()
        self.take(pipeline.completed(0))
        if self._settlements:
            self._settle(self.hunts)
            self._settlements.wait()
            self._settle(self.hunts)
        for candidate in self._survey.probes_again() if self._survey else ():
            pipeline.submit(candidate)
        while self._survey and not self._survey.is_done:
            self.take(pipeline.completed(_TICK_S))

    def _settle(self, hunts: Sequence[Hunt]) -> None:
        """Where the default proves wrong, the search starts again with the repair in the default's place."""
        for hunt in [hunt for hunt in hunts if hunt.doubts_default]:
            if self._settlements is None:
                hunt.settlement = Settlement("it was not compared with the CPU")
            elif not self._settlements.has_started(hunt.group):
                self._settlements.start(hunt.group, hunt.suspects())
            elif settlement := self._settlements.result(hunt.group):
                successor = self._restart(hunt, settlement.repair) if settlement.repair else hunt
                successor.settlement = settlement

    def _restart(self, old: Hunt, repair: Config) -> Hunt:
        self._history.mark_repaired(old.group)
        hunt = self.hunts[self.hunts.index(old)] = self._new_hunt(old.group.repaired(repair))
        for config in old.offered:
            hunt.offer(config)
        return hunt

    def _new_hunt(self, group: Group) -> Hunt:
        options, most = self._options, self._options.trials if group.searched else 1
        if most is None and options.compile_only and options.budget_s is None and options.search == "guided":
            most = _USUAL_COMPILE_ONLY_TRIALS
        strategy = create_strategy(options.search, group.space, options.seed)
        hunt = Hunt(group, strategy, most, runs=not options.compile_only)
        self._by_name |= {member.name: hunt for member in group.members}
        self._set_floor(hunt)
        for knobs in self._history.winners_like(group.lead):
            strategy.hint(knobs)
        for member in reversed(group.runnable):
            hunt.resume(member, self._history.recall(group, member))
        return hunt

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
        waits = (
            self._opinions
            and not self._opinions.is_done
            and any(h.most_trials and h.group.searched for h in self.hunts)
        )
        standings = [hunt.standing for hunt in self.hunts]
        active = [] if waits else list(self.hunts)
        while evaluator.has_room():
            first_turn = not active or next(self._batches) % _FIRST_TURN_EVERY == 0
            batch = self._survey.ask(evaluator.batch_size) if self._survey and first_turn else []
            if not batch and not active:
                return
            if not batch:
                # Until a default has been built, its candidates would hold compilers that only wait for it.
                ready = [hunt for hunt in active if hunt.standing.ended] or active
                untried = [hunt for hunt in ready if first_turn and hunt.standing.asked <= 1]
                hunt = max(untried or ready, key=lambda hunt: hunt.standing.promise)
                count = min(evaluator.batch_size, _FIRST_TURN_TRIALS) if untried else evaluator.batch_size
                if not (batch := hunt.ask(count, standings)):
                    active.remove(hunt)
            for candidate in batch:
                evaluator.submit(candidate)
