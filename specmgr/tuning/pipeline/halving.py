"""Search the sets of options: halve the major ones, improve the leader step by step, and race the best few whole."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from specmgr.core.records import Backend
from specmgr.iree.pipeline_options import PipelineOption
from specmgr.tuning.pipeline.pool import TaskPool
from specmgr.tuning.pipeline.variants import Moves, OptionSet, Variant, Variants, merged
from specmgr.tuning.pipeline.whole_models import WholeModels

# The first round, the halving and the improving of the leader end at these shares of the budget.
_FIRST_ROUND_END, _HALVING_END, _IMPROVING_END = 0.24, 0.32, 0.5
# However late it is, a round of trials gets this share of the budget, and so does the start of some lowerings.
_SHORTEST_STEP = 0.04
_LONGEST_RACE = 0.08
# In the first round, the tasks that matter get this many trials. Each round of halving doubles that.
_FIRST_TRIALS = 8
_FINALISTS = 2
_MOST_STEPS = 4
# Each option has to save this share of the kernels' time, or it may be noise.
_OPTION_COST = {"cpu": 0.02, "hip": 0.01, "cuda": 0.01}
# A variant that can reach no less than this many times another's time is out of the running against it.
_FAR_BEHIND = 1.25


@dataclass(frozen=True)
class Clock:
    """The run's time limit, and the signals that end it early."""

    limit_s: float
    elapsed_s: Callable[[], float]
    goes_on: Callable[[], bool] = lambda: True
    """Reports progress, and returns False once the user has interrupted."""
    hurried: Callable[[], bool] = lambda: False

    def is_before(self, share: float, more_s: float = 0.0) -> bool:
        return self.goes_on() and self.elapsed_s() + more_s < share * self.limit_s

    def until(self, share: float) -> Callable[[], bool]:
        """Return a test of whether a step that starts now, and should end at this share of the limit, may go on."""
        end = max(share, self.elapsed_s() / self.limit_s + _SHORTEST_STEP)
        return lambda: self.is_before(end)


@dataclass
class Halving:
    """Chooses a variant. Each comparison is of what the variants could reach once tuned."""

    variants: Variants
    moves: Moves
    pool: TaskPool
    models: WholeModels
    clock: Clock
    backend: Backend

    def choose(self, first: Sequence[OptionSet] = ()) -> Variant | None:
        """Return the best variant that works, if any does. `first` are tried along with the major options."""
        clock, own = self.clock, self.variants.get(())
        seeds = {option: self.variants.get(options) for option, options in self.moves.seeds().items()}
        field = [own, *map(self.variants.get, first), *seeds.values()]
        self.variants.lower(field, clock.until(_FIRST_ROUND_END / 2), clock.goes_on)
        self._tune(field, _FIRST_TRIALS, _FIRST_ROUND_END)
        if not (
            own.failure or self._scores([own])
        ):  # Nothing can be compared with a baseline that is not timed.
            self.pool.tune([own], 1, clock.goes_on, clock.hurried)
        if self.backend != "cpu" and clock.goes_on():
            self.models.start_baseline()
        scores = self._scores(field)
        behind = {v for v, score in scores.items() if score > _FAR_BEHIND * scores.get(own, math.inf)}
        hopeless = [option for option, seed in seeds.items() if seed.failure or seed in behind]
        leader = next(iter(self._halve(self._ranked(field, as_groups=True))), own)
        leader = self._improve(leader, hopeless)
        return None if clock.hurried() else self._race(leader)

    def _halve(self, ranked: list[Variant]) -> list[Variant]:
        """Keep the better half by reach, and the one that is fastest already, and give those twice the trials."""
        trials = _FIRST_TRIALS
        while len(ranked) > 1 and self.clock.is_before(_HALVING_END):
            times, scores = self.pool.times(ranked), self._scores(ranked, as_groups=True)
            last = len(ranked) <= _FINALISTS + 1
            half = ranked[: max(len(ranked) // 2, _FINALISTS)]
            close = (variant for variant in half if scores[variant] < _FAR_BEHIND * scores[ranked[0]])
            ranked = list(dict.fromkeys([*close, min(ranked, key=lambda variant: times[variant].tuned_us)]))
            if len(ranked) > 1:
                self._tune(ranked, trials := 2 * trials, _HALVING_END)
            ranked = self._ranked(ranked, as_groups=True)
            if last:
                break
        return ranked

    def _improve(self, leader: Variant, hopeless: Sequence[PipelineOption]) -> Variant:
        """Add and drop options while that helps and there is time. Near the end, options are only dropped."""
        adding = self.clock.is_before(_IMPROVING_END)
        for _ in range(_MOST_STEPS):
            started_s = self.clock.elapsed_s()
            additions = self.moves.additions(leader.options, hopeless) if adding else []
            before, leader = leader, self._step(leader, additions)
            step_s = self.clock.elapsed_s() - started_s
            if leader is before or not self.clock.is_before(_IMPROVING_END):
                break
            adding = self.clock.is_before(_IMPROVING_END, step_s)
        return leader

    def _step(self, leader: Variant, additions: Sequence[OptionSet]) -> Variant:
        """Try each set that is one option away from the leader, and then all the changes that help at once."""
        clock, options = self.clock, frozenset(leader.options)
        removals = [self.variants.get(options - {option}) for option in leader.options]
        neighbors = [*removals, *map(self.variants.get, additions)]
        self.variants.release_all_but([leader, *self._ranked(self.variants.all)[:_FINALISTS]])
        # The time that is left goes in equal parts to lowering the neighbors, to timing them, and to the rest.
        now = min(clock.elapsed_s() / clock.limit_s, _IMPROVING_END)
        may_start = clock.until(now + (_IMPROVING_END - now) / 3) if additions else clock.goes_on
        self.variants.lower(neighbors, may_start, clock.goes_on)
        self._tune([leader, *neighbors], _FIRST_TRIALS, now + (_IMPROVING_END - now) * 2 / 3)
        scores = self._scores([leader, *neighbors])
        better = sorted(
            (v for v in scores if scores[v] < scores.get(leader, math.inf)), key=scores.__getitem__
        )
        if len(better) < 2 or leader not in scores:
            return next(iter(better), leader)
        combined = options.intersection(*(variant.options for variant in better if variant in removals))
        for variant in reversed(better):
            combined = merged(combined, frozenset(variant.options) - options)
        self.variants.lower([both := self.variants.get(combined)], clock.goes_on, clock.goes_on)
        self._tune([better[0], both], _FIRST_TRIALS, _IMPROVING_END)
        scores = self._scores([better[0], both])
        return min(scores, key=scores.__getitem__, default=leader)

    def _race(self, leader: Variant) -> Variant | None:
        """Race the leader, its closest rival and the user's own flags as whole models. If all fail, try the next."""
        own, time_s = self.variants.get(()), _LONGEST_RACE * self.clock.limit_s
        while scores := self._scores([leader]) | self._scores(self._ranked(self.variants.all)):
            if leader not in scores:
                leader = self._shortened(min(scores, key=scores.__getitem__))
                continue
            times = self.pool.times(scores)
            others = (v for v in scores if v.original not in (leader.original, own))
            close = [v for v in others if scores[v] < _FAR_BEHIND * scores[leader] and self.clock.goes_on()]
            rival = sorted(close, key=lambda variant: times[variant].tuned_us)[:1]
            if leader.original is own and not rival and not own.failure:
                return own
            finalists = self.models.check(list(dict.fromkeys([leader, *rival, own])))
            if not leader.failure and finalists:
                winner = self.models.fastest(finalists, time_s)
                return winner if winner in (leader, own) else self._pruned(winner, time_s)
            if not self.clock.goes_on():
                break
        return None

    def _pruned(self, winner: Variant, time_s: float) -> Variant:
        """Drop the options of a variant that won the race unexpectedly, unless the whole model then gets slower."""
        shorter = self._shortened(winner)
        if shorter is winner or not self.models.check([shorter]):
            return winner
        return self.models.fastest([shorter, winner], time_s)

    def _shortened(self, variant: Variant) -> Variant:
        """Drop the options without which the kernels are no slower."""
        while self.clock.goes_on() and (shorter := self._step(variant, [])) is not variant:
            variant = shorter
        return variant

    def _tune(self, variants: Sequence[Variant], trials: int, end: float) -> None:
        lowered = [v for v in dict.fromkeys(variants) if v.dispatches is not None and not v.failure]
        if lowered and self.clock.goes_on():
            self.pool.tune(lowered, trials, self.clock.until(end), self.clock.hurried)

    def _scores(self, variants: Iterable[Variant], as_groups: bool = False) -> dict[Variant, float]:
        """Charge each variant for its options. A group that has yet to be shortened counts as one option."""
        scores = {}
        for variant, times in self.pool.times(variants).items():
            count = min(len(variant.options), 1) if as_groups else len(variant.options)
            scores[variant] = times.reach_us * (1 + _OPTION_COST[self.backend] * count)
        return scores

    def _ranked(self, variants: Iterable[Variant], as_groups: bool = False) -> list[Variant]:
        """Return the timed variants, the best first, and only the shortest of those that are the same."""
        scores, best = self._scores(variants, as_groups), dict[Variant, Variant]()
        for variant in sorted(scores, key=lambda variant: (scores[variant], len(variant.options))):
            best.setdefault(variant.original, variant)
        return list(best.values())
