"""Search the sets of options: halve the major ones, improve the leader step by step, and race the best few whole."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from specmgr.core.deadline import Deadline
from specmgr.core.records import Backend
from specmgr.iree.pipeline_options import PipelineOption
from specmgr.tuning.pipeline.pool import TaskPool
from specmgr.tuning.pipeline.variants import Moves, OptionSet, Variant, Variants, merged
from specmgr.tuning.pipeline.whole_models import WholeModels
from specmgr.tuning.policy import Policy

_log = logging.getLogger(__name__)


@dataclass
class Halving:
    """Chooses a variant. Each comparison is of what the variants could reach once tuned."""

    variants: Variants
    moves: Moves
    pool: TaskPool
    models: WholeModels
    deadline: Deadline
    backend: Backend
    policy: Policy

    def choose(self, first: Sequence[OptionSet] = ()) -> Variant | None:
        """Return the best variant that works, if any does. `first` are tried along with the major options."""
        policy, own = self.policy, self.variants.own
        seeds = {option: self.variants.get(options) for option, options in self.moves.seeds().items()}
        field = [own, *map(self.variants.get, first), *seeds.values()]
        self.variants.lower(field, self._until(policy.first_round_end / 2))
        self._tune(field, policy.first_trials, policy.first_round_end)
        if not (own.failure or self._scores([own])):
            # Nothing can be compared with a baseline that is not timed.
            self.pool.tune([own], 1, self.deadline.unlimited())
        if self.backend != "cpu" and not self.deadline.interrupted:
            self.models.start_baseline()
        scores = self._scores(field)
        behind = {v for v, score in scores.items() if score > policy.far_behind * scores.get(own, math.inf)}
        hopeless = [option for option, seed in seeds.items() if seed.failure or seed in behind]
        leader = next(iter(self._halve(self._ranked(field, as_groups=True))), own)
        _log.info("%s leads after halving, at %.1f s", leader.name, self.deadline.elapsed_s)
        leader = self._improve(leader, hopeless)
        _log.info("%s goes to the race of whole models, at %.1f s", leader.name, self.deadline.elapsed_s)
        return None if self.deadline.hurry.is_set() else self._race(leader)

    def _until(self, end: float) -> Deadline:
        return self.deadline.share(end, at_least=self.policy.shortest_step)

    def _halve(self, ranked: list[Variant]) -> list[Variant]:
        """Keep the better half by reach, and the one that is fastest already, and give those twice the trials."""
        trials = self.policy.first_trials
        while len(ranked) > 1 and not self.deadline.share(self.policy.halving_end).passed:
            times, scores = self.pool.times(ranked), self._scores(ranked, as_groups=True)
            last = len(ranked) <= self.policy.variant_finalists + 1
            half = ranked[: max(len(ranked) // 2, self.policy.variant_finalists)]
            close = (
                variant for variant in half if scores[variant] < self.policy.far_behind * scores[ranked[0]]
            )
            ranked = list(dict.fromkeys([*close, min(ranked, key=lambda variant: times[variant].tuned_us)]))
            if len(ranked) > 1:
                self._tune(ranked, trials := 2 * trials, self.policy.halving_end)
            ranked = self._ranked(ranked, as_groups=True)
            if last:
                break
        return ranked

    def _improve(self, leader: Variant, hopeless: Sequence[PipelineOption]) -> Variant:
        """Add and drop options while that helps and there is time. Near the end, options are only dropped.

        Nothing is added to a leader that has only lost idle options, since that has been tried on its dispatches.
        """
        policy, trials, added_to = self.policy, self.pool.most_trials, set[Variant]()
        deadline, step_s = self.deadline.share(policy.improving_end), 0.0
        most_adding = max(trials // policy.trials_per_step, 1) if trials else policy.most_improving_steps
        for _ in range(0 if deadline.passed else policy.most_improving_steps):
            started_s, additions = deadline.elapsed_s, []
            if deadline.left_s > step_s and leader.original not in added_to and len(added_to) < most_adding:
                additions = self.moves.additions(leader.options, hopeless)
                added_to.add(leader.original)
            before, leader = leader, self._step(leader, additions)
            step_s = deadline.elapsed_s - started_s
            if leader is before or deadline.passed:
                break
        return leader

    def _step(self, leader: Variant, additions: Sequence[OptionSet]) -> Variant:
        """Try each set that is one option away from the leader, and then all the changes that help at once."""
        deadline, end, options = self.deadline, self.policy.improving_end, frozenset(leader.options)
        removals = [self.variants.get(options - {option}) for option in leader.options]
        neighbors = [*removals, *map(self.variants.get, additions)]
        self.variants.release_all_but(
            [leader, *self._ranked(self.variants.all)[: self.policy.variant_finalists]]
        )
        # The time that is left goes in equal parts to lowering the neighbors, to timing them, and to the rest.
        now = min(deadline.elapsed_s / deadline.limit_s, end)
        self.variants.lower(
            neighbors, self._until(now + (end - now) / 3) if additions else deadline.unlimited()
        )
        self._tune([leader, *neighbors], self.policy.first_trials, now + (end - now) * 2 / 3)
        scores = self._scores([leader, *neighbors])
        better = sorted(
            (v for v in scores if scores[v] < scores.get(leader, math.inf)), key=scores.__getitem__
        )
        if len(better) < 2 or leader not in scores:
            return next(iter(better), leader)
        combined = options.intersection(*(variant.options for variant in better if variant in removals))
        for variant in reversed(better):
            combined = merged(combined, frozenset(variant.options) - options)
        self.variants.lower([both := self.variants.get(combined)], deadline.unlimited())
        self._tune([better[0], both], self.policy.first_trials, end)
        scores = self._scores([better[0], both])
        return min(scores, key=scores.__getitem__, default=leader)

    def _race(self, leader: Variant) -> Variant | None:
        """Race the leader, its closest rival and the user's own flags as whole models. If all fail, try the next."""
        own, time_s = self.variants.own, self.policy.variant_race * self.deadline.limit_s
        racing, failed = self.deadline.share(self.policy.racing_end), list[Variant]()
        most_failures = self.policy.most_failed_leaders if time_s == math.inf else math.inf
        while scores := self._scores([leader]) | self._scores(self._ranked(self.variants.all)):
            # A variant with the dispatches of one that has failed is likely to fail too, so those come last.
            scores = {v: score for v, score in scores.items() if v.original not in failed} or scores
            if leader not in scores:
                # It is shortened only once it has won. Each subset that was tried would be the next to fail.
                leader = min(scores, key=scores.__getitem__)
                continue
            times = self.pool.times(scores)
            others = (v for v in scores if v.original not in (leader.original, own))
            close = [v for v in others if scores[v] < self.policy.far_behind * scores[leader]]
            rival = [] if self.deadline.interrupted else sorted(close, key=lambda v: times[v].tuned_us)[:1]
            if leader.original is own and not rival and not own.failure:
                return own
            contestants, started_s = list(dict.fromkeys([leader, *rival, own])), racing.elapsed_s
            if not (failed or self._has_time_to_race(len(contestants), racing)):
                _log.info("there is no time for that race, so only the last check will race the leader")
                return own if leader.original is own else leader
            finalists = self.models.check(contestants)
            if not leader.failure and finalists:
                winner = self.models.fastest(finalists, time_s)
                is_short = winner is own or (winner is leader and not failed)
                # Pruning ends in another race like this one.
                is_late = racing.left_s < racing.elapsed_s - started_s
                return winner if is_short or is_late else self._pruned(winner, time_s, racing)
            failed.append(leader.original)
            if self.deadline.passed or len(failed) == most_failures:
                break
        return None

    def _has_time_to_race(self, contestants: int, deadline: Deadline) -> bool:
        """Check the baseline, which a run needs in any case. Each contestant is taken to need as long as that.

        If the baseline fails or the run is interrupted, there is no falling back later, so the race is always held.
        """
        started_s = deadline.elapsed_s
        self.models.check_baseline()
        needed_s = contestants * (deadline.elapsed_s - started_s)
        return bool(self.variants.own.failure) or deadline.interrupted or needed_s < deadline.left_s

    def _pruned(self, winner: Variant, time_s: float, deadline: Deadline) -> Variant:
        """Drop the options of a variant that won the race unexpectedly, unless the whole model then gets slower."""
        shorter = self._shortened(winner, deadline)
        if shorter is winner or not self.models.check([shorter]):
            return winner
        return self.models.fastest([shorter, winner], time_s)

    def _shortened(self, variant: Variant, deadline: Deadline) -> Variant:
        """Drop the options without which the kernels are no slower."""
        while not deadline.passed and (shorter := self._step(variant, [])) is not variant:
            variant = shorter
        return variant

    def _tune(self, variants: Sequence[Variant], trials: int, end: float) -> None:
        lowered = [v for v in dict.fromkeys(variants) if v.dispatches is not None and not v.failure]
        if lowered and not self.deadline.interrupted:
            self.pool.tune(lowered, trials, self._until(end))

    def _scores(self, variants: Iterable[Variant], as_groups: bool = False) -> dict[Variant, float]:
        """Charge each variant for its options. A group that has yet to be shortened counts as one option."""
        scores = {}
        for variant, times in self.pool.times(variants).items():
            count = min(len(variant.options), 1) if as_groups else len(variant.options)
            scores[variant] = times.reach_us * (1 + self.policy.option_cost[self.backend] * count)
        return scores

    def _ranked(self, variants: Iterable[Variant], as_groups: bool = False) -> list[Variant]:
        """Return the timed variants, the best first, and only the shortest of those that are the same."""
        scores, best = self._scores(variants, as_groups), dict[Variant, Variant]()
        for variant in sorted(scores, key=lambda variant: (scores[variant], len(variant.options))):
            best.setdefault(variant.original, variant)
        return list(best.values())
