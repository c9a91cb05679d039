"""A task is a set of dispatches that share one rule. Its state is the trials that it has made so far."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from specmgr.core.records import DEFAULT, HEURISTIC, IREE, Baseline, Config, Dispatch, Trial, failure_phrase
from specmgr.generators import GENERATORS, replaces_code
from specmgr.generators.base import TunedRule
from specmgr.generators.rules import Candidate, emit_spec
from specmgr.iree.pipeline_options import flags_acting_on
from specmgr.measure.records import Failure
from specmgr.search.cost_model.roofline import USUAL_PEAKS, USUAL_TIME_OVER_FLOOR
from specmgr.search.space import Space
from specmgr.search.strategy import Strategy
from specmgr.specs.matcher import Matcher
from specmgr.specs.spec import RuleNote
from specmgr.tuning.policy import POLICY, Policy


@dataclass(frozen=True, eq=False)
class Task:
    """The dispatches that one matcher takes, and the configs to try on them."""

    members: tuple[Dispatch, ...]
    matcher: Matcher
    spaces: Mapping[str, Space]
    """By the name of each generator that has candidates for it."""
    searched: bool = True
    """A task that `--only` leaves out is not searched, but a wrong default is repaired all the same."""

    @property
    def representative(self) -> Dispatch:
        """The member that is called most. It tries every config, and the others only the promising ones."""
        return self.members[0]

    @property
    def baseline(self) -> Baseline:
        return self.representative.baseline

    @property
    def space(self) -> Space:
        """The first generator's, which a repair is taken from."""
        return next(iter(self.spaces.values()))

    @property
    def gets_kernels(self) -> bool:
        """Whether it is searched with a generator that writes whole kernels."""
        return self.searched and any(
            name in GENERATORS and GENERATORS[name].replaces_code for name in self.spaces
        )

    @property
    def space_size(self) -> int:
        return 1 + sum(space.size - 1 for space in self.spaces.values())

    @property
    def runnable(self) -> list[Dispatch]:
        return [member for member in self.members if member.launches]

    @property
    def launches(self) -> list[tuple[Dispatch, int, float]]:
        """Each timed launch as its member, its index there, and how often one run of the model makes it."""
        return [
            (m, index, m.mean_calls * weight) for m in self.runnable for index, weight in enumerate(m.weights)
        ]

    @property
    def sizes(self) -> list[str]:
        """The sizes of a dynamic model that it is tuned for, unless its dispatches are the same at all sizes."""
        return list(dict.fromkeys(use.at for m in self.runnable if m.workload for use in m.sizes))

    def rule(self, config: Config, comment: str = "") -> TunedRule:
        note = RuleNote(comment, self.baseline.is_repair)
        return TunedRule(self.representative, self.matcher, config, note, members=self.members)

    def candidate(self, member: Dispatch, config: Config) -> Candidate:
        rule = None if config == DEFAULT else replace(self.rule(config), members=(member,))
        return Candidate(member, config, rule)

    def with_baseline(self, config: Config, reason: str) -> "Task":
        """Return the task with a config in the place of IREE's default, which is wrong or does not compile."""
        baseline = Baseline(config, emit_spec([self.rule(config)]), reason)
        space = self.spaces[config.generator]
        spaces = {**self.spaces, config.generator: replace(space, default_point=space.as_point(config.knobs))}
        return replace(
            self, members=tuple(replace(m, baseline=baseline) for m in self.members), spaces=spaces
        )


@dataclass
class TaskStats:
    """The progress of the representative's search, which the scheduler goes by."""

    asked: int = 0
    ended: int = 0
    best_us: float | None = None
    """The task's time in one run of the model, with the best config so far."""
    floor_us: float | None = None
    """The least that `best_us` could be on this device."""
    _last_gain: int = 0
    _last_gain_us: float = math.inf

    @property
    def since_gain(self) -> int:
        """How many trials have been asked for since the last clear gain."""
        return self.asked - self._last_gain

    def scale(self, factor: float) -> None:
        self.best_us, self._last_gain_us = self.best_us and factor * self.best_us, factor * self._last_gain_us

    def update(self, best_us: float | None, clear_gain: float = POLICY.clear_gain) -> None:
        """Count one more trial."""
        self.ended += 1
        self.best_us = best_us
        if best_us is not None and best_us < (1 - clear_gain) * self._last_gain_us:
            self._last_gain, self._last_gain_us = self.ended, best_us


@dataclass(frozen=True)
class DefaultCheck:
    """What a comparison of the default's outputs with the CPU's showed."""

    finding: str
    repair: Config | None = None
    """A config that agrees with the CPU, where the default does not."""
    fault: Failure | None = None
    """How the default fails. With no repair, the CPU's code could be what is wrong."""
    cleared: bool = False
    """Whether the default agrees with the CPU."""
    repair_is_untested: bool = False
    """Whether the repair comes from a table or from another task, and has not met the CPU on all of these members."""


class TaskState:
    """Asks a task's strategies for candidates, and keeps their trials."""

    def __init__(
        self, task: Task, strategies: Mapping[str, Strategy], most_trials: int | None, policy: Policy = POLICY
    ) -> None:
        """There is a strategy for each of the task's spaces."""
        self.task = task
        self.strategies = dict(strategies)
        self.most_trials = most_trials
        self.policy = policy
        self.stats = TaskStats()
        self.trials: dict[str, dict[Config, Trial]] = {member.id: {} for member in task.members}
        self.statuses: Counter[str] = Counter()
        """How the representative's trials have ended."""
        self.pending = 0
        self.check: DefaultCheck | None = None
        self.offered: list[Config] = []
        self.likely_shares: Mapping[str, float] = {}
        """By generator, the share of the default's time that it reached on a stored dispatch of nearly these sizes."""
        self._untried: list[Config] = []
        self._proposed: Counter[str] = Counter()
        self._rejected: set[Config] = set()
        self._called = [member for member in task.runnable if member.calls]
        self._calls = sum(member.mean_calls for member in self._called)
        self._due = [(member, DEFAULT) for member in self._called]
        self._times_us: dict[Config, float] = {}
        self._scale_us: dict[str, float] = {}
        """The time of each member's default, on whose scale its trials are."""
        self._first_scale_us: float | None = None
        """The representative's first scale, to which times are brought before a strategy learns from them."""

    @property
    def own_trials(self) -> dict[Config, Trial]:
        """The representative's."""
        return self.trials[self.task.representative.id]

    def resume(self, member: Dispatch, earlier: Sequence[Trial]) -> None:
        """Take in earlier trials. The representative's must come last, so that the others' are known by then."""
        if member is self.task.representative:
            self.stats.asked += len(earlier)
            self._proposed.update(trial.config.generator for trial in earlier)
        for trial in earlier:
            self._learn(trial)

    def due(self) -> list[Candidate]:
        """Return the defaults, and the promising configs, that some member has yet to try.

        A default is timed even if it is stored, since the device may be faster or slower now.
        """
        stored = ((member, config, self.trials[member.id].get(config)) for member, config in self._due)
        due = [
            (m, config) for m, config, trial in stored if not trial or (config == DEFAULT and trial.median_us)
        ]
        self._due = []
        if (self.task.representative, DEFAULT) in due and DEFAULT not in self.own_trials:
            self.stats.asked += 1
        return self._send(due)

    def offer(self, config: Config) -> None:
        """Queue a config that is not from its generator's space, ahead of those that are."""
        most = math.inf if self.most_trials is None else self.most_trials // self.policy.trials_per_offer
        strategy = self.strategies.get(config.generator)
        if (
            strategy
            and strategy.space.allows(config.knobs)
            and config not in self.offered
            and len(self.offered) < most
        ):
            self.offered.append(config)
            strategy.exclude(config.knobs)
            if config not in self.own_trials:
                self._untried.append(config)

    def hint(self, config: Config, same_sizes: bool = False) -> None:
        """Have the search start near a config that won elsewhere."""
        if strategy := self.strategies.get(config.generator):
            strategy.hint(config.knobs, same_sizes)

    def ask(self, count: int, searching: bool = True) -> list[Candidate]:
        """Return up to `count` new candidates: those that were offered and, if `searching`, a strategy's."""
        if self.most_trials is not None:
            count = max(min(count, self.most_trials - self.stats.asked), 0)
        configs: list[Config] = []
        # What one generator cannot fill goes to the others.
        for generator, share in (
            *self._shares(count).items(),
            *dict.fromkeys(self.strategies, count).items(),
        ):
            configs += self._propose(generator, min(share, count - len(configs)), searching)
        self.stats.asked += len(configs)
        return self._send([(self.task.representative, config) for config in configs])

    def tell(self, trial: Trial) -> bool:
        """Take in a trial that has ended, and return whether it is the representative's best so far."""
        self.pending -= 1
        if trial.config != DEFAULT or DEFAULT not in self.trials[trial.dispatch]:
            return self._learn(trial)
        self._rescale(trial)
        self.trials[trial.dispatch][DEFAULT] = trial
        return False

    def forget_pending(self) -> None:
        """Note that the candidates under way were cancelled. If the search goes on, the needed ones are due again."""
        if self.pending:
            self.pending, self.stats.asked = 0, self.stats.ended
            self._due = self.missing_trials()

    def missing_trials(self) -> list[tuple[Dispatch, Config]]:
        """Return each member that has yet to try the default or the best config, with that config."""
        needed = itertools.product(self._called, dict.fromkeys([DEFAULT, self.best_config]))
        return [(member, config) for member, config in needed if config not in self.trials[member.id]]

    def reject(self, trial: Trial) -> None:
        """Rule out a config that passed its first check, but failed a fuller one."""
        self.trials[trial.dispatch][trial.config] = trial
        self._rejected.add(trial.config)

    @property
    def failure(self) -> str | None:
        """Why there is no default to compare candidates with."""
        for member in self._called:
            default = self.trials[member.id].get(DEFAULT)
            if default and default.status not in ("ok", "compiled"):
                only = len(self._called) == 1
                whose = "its default config" if only else f"the default config of {member.name}"
                return f"{whose} {failure_phrase(default.status)}: {default.message}"
        return None

    @property
    def broken(self) -> list[Dispatch]:
        """The members whose default fails in a way that more time would not mend."""
        defaults = ((member, self.trials[member.id].get(DEFAULT)) for member in self._called)
        return [
            member
            for member, own in defaults
            if own and own.status not in ("ok", "compiled", "compile_timeout")
        ]

    @property
    def lacks_a_kernel(self) -> bool:
        """Whether it is due a first generated kernel, or a few more since none has run well yet."""
        if not self.task.gets_kernels or self.stats.asked > self.policy.first_turn_trials:
            return False
        has_one = any(
            replaces_code(trial.config) and trial.status == "ok" for trial in self.own_trials.values()
        )
        return self.stats.asked <= 1 or not (has_one or self.pending)

    @property
    def is_wrong(self) -> bool:
        """Whether the default has failed its comparison with the CPU, and no repair was found."""
        return bool(self.check and self.check.fault and not self.check.repair)

    @property
    def default_us(self) -> float | None:
        """The default's time, on the scale of `stats.best_us`."""
        return self._calls * self._times_us[DEFAULT] if DEFAULT in self._times_us else None

    @property
    def best_config(self) -> Config:
        return min(self._times_us, key=self._times_us.__getitem__, default=DEFAULT)

    def time_us(self, config: Config) -> float | None:
        """Return the task's time in one run of the model. The representative stands in for untried members."""
        own_us = self._times_us.get(config)
        trials = [(member, self.trials[member.id].get(config)) for member in self._called]
        failed = any(trial and trial.status not in ("ok", "duplicate") for _, trial in trials)
        if own_us is None or failed or config in self._rejected:
            return None
        return sum(member.mean_calls * ((trial and trial.median_us) or own_us) for member, trial in trials)

    def leaders(self) -> list[tuple[float, Config]]:
        """Return the configs that beat the default, fastest first: the best, and those that all members tried."""
        default_us = self.time_us(DEFAULT) or 0
        timed = [
            (us, config) for config in self._times_us if (us := self.time_us(config)) and us < default_us
        ]
        tried = [pair for pair in timed if all(pair[1] in self.trials[member.id] for member in self._called)]
        best_us = min((time_us for time_us, _ in timed), default=0)
        ahead = tried + [pair for pair in timed if pair[0] == best_us and pair not in tried]
        return sorted(ahead, key=lambda pair: pair[0])

    def _propose(self, generator: str, count: int, searching: bool) -> list[Config]:
        configs = [config for config in self._untried if config.generator == generator][:count]
        self._untried = [config for config in self._untried if config not in configs]
        if searching and len(configs) < count:
            configs += self.strategies[generator].ask(count - len(configs))
        self._proposed[generator] += len(configs)
        return configs

    def _shares(self, count: int) -> Counter[str]:
        """Share new trials among the generators, so that the one that promises the fastest kernel has the most."""
        costs = {name: self._promised_us(name) ** self.policy.generator_bias for name in self.strategies}
        shares = Counter[str]()
        for _ in range(count):
            shares[min(costs, key=lambda name: (1 + self._proposed[name] + shares[name]) * costs[name])] += 1
        return shares

    def _promised_us(self, generator: str) -> float:
        """Return a generator's best time. Until it has one, that is a guess, which grows with each failure."""
        own = [
            trial
            for config, trial in self.own_trials.items()
            if config != DEFAULT and config.generator == generator
        ]
        guess_us = self._times_us.get(DEFAULT, 1.0)
        if generator in self.likely_shares:
            guess_us *= self.likely_shares[generator]
        elif generator != IREE and DEFAULT in self._times_us:
            # The default shows what IREE's configs are like, and says nothing of a kernel that replaces IREE's.
            floor_us = self.stats.floor_us or sum(map(usual_floor_us, self._called))
            guess_us = min(USUAL_TIME_OVER_FLOOR * floor_us / self._calls, *self._times_us.values())
        failures = sum(trial.status not in ("ok", "compiled", "duplicate") for trial in own)
        return min((trial.median_us for trial in own if trial.median_us), default=guess_us * (1 + failures))

    def _send(self, pairs: Sequence[tuple[Dispatch, Config]]) -> list[Candidate]:
        self.pending += len(pairs)
        return [self.task.candidate(member, config) for member, config in pairs]

    def _rescale(self, trial: Trial) -> None:
        """Bring a member's earlier trials to the scale of this one."""
        key, scale_us = trial.dispatch, trial.default_us
        if not (scale_us and trial.median_us):
            return
        if (factor := scale_us / self._scale_us.setdefault(key, scale_us)) == 1:
            return
        self._scale_us[key] = scale_us
        self.trials[key] = {config: old.scaled_to(scale_us) for config, old in self.trials[key].items()}
        if key == self.task.representative.id:
            self._times_us = {config: factor * time_us for config, time_us in self._times_us.items()}
            self.stats.scale(factor)

    def _learn(self, trial: Trial) -> bool:
        self._rescale(trial)
        self.trials[trial.dispatch][trial.config] = trial
        if trial.dispatch != self.task.representative.id:
            return False
        self.statuses[trial.status] += 1
        best_us = min(self._times_us.values(), default=None)
        if HEURISTIC not in trial.config.knobs:
            self._first_scale_us = self._first_scale_us or trial.default_us
            for generator, strategy in self.strategies.items():
                if trial.config == DEFAULT or trial.config.generator == generator:
                    strategy.tell(trial.scaled_to(self._first_scale_us))
        elif (trial.median_us or math.inf) < (best_us or 0):
            self.hint(trial.config)
        if trial.median_us is not None:
            self._times_us[trial.config] = trial.median_us
            if trial.config != DEFAULT and trial.median_us < self.policy.promising * (
                best_us or trial.median_us
            ):
                self._due += [(member, trial.config) for member in self._called[1:]]
        total_us = self._calls * min(self._times_us.values()) if self._times_us else None
        self.stats.update(total_us, self.policy.clear_gain)
        return trial.median_us is not None and trial.config != DEFAULT and trial.median_us < (best_us or 0)


def usual_floor_us(dispatch: Dispatch) -> float:
    """Return a dispatch's least time in one run of the model, on a usual device."""
    return dispatch.mean_calls * USUAL_PEAKS.floor_us(dispatch.work)


def first_and_count(dispatches: Sequence[Dispatch]) -> str:
    return dispatches[0].name + (f" and {len(dispatches) - 1} more" if len(dispatches) > 1 else "")


def identity(dispatch: Dispatch) -> Hashable:
    """Return what is equal for the dispatches, in whichever variants, that are one kernel timed at the same sizes."""
    sizes = tuple((use.at, dispatch.launches[use.launch].workload) for use in dispatch.sizes)
    return dispatch.fingerprint or dispatch.name, dispatch.default.text, sizes, *flags_acting_on(dispatch)
