"""The search of one group. Its lead tries every config, and the other members try the promising ones."""

import collections
import math
from collections.abc import Sequence

from specmgr.records import DEFAULT, Candidate, Config, Dispatch, Trial
from specmgr.search.schedule import Standing
from specmgr.search.strategy import Strategy
from specmgr.tuning.opinions import OPINION
from specmgr.tuning.plan import Group
from specmgr.tuning.settlement import Settlement

_PROMISING = 1.04
_FEWEST_DISAGREEING = 3
_MOST_SUSPECTS = 6
# With a fixed number of trials, at most one in so many goes to a config that is not from the space.
_TRIALS_PER_OFFER = 4


class Hunt:
    def __init__(self, group: Group, strategy: Strategy, most_trials: int | None, runs: bool = True) -> None:
        self.group = group
        self.strategy = strategy
        self.standing = Standing()
        self.trials: dict[str, dict[Config, Trial]] = {member.name: {} for member in group.members}
        self.reused: collections.Counter[str] = collections.Counter()
        self.pending = 0
        self.disqualified: set[Config] = set()
        self.most_trials = most_trials
        self.offered: list[Config] = []
        self.settlement: Settlement | None = None
        self._runs = runs
        self._untried: list[Config] = []
        self._timed = [member for member in group.runnable if member.calls]
        self._calls = sum(member.calls for member in self._timed)
        self._due: list[tuple[Dispatch, Config]] = [(member, DEFAULT) for member in self._timed]
        self._lead_us: dict[Config, float] = {}
        self._statuses: collections.Counter[str] = collections.Counter()

    def resume(self, member: Dispatch, stored: Sequence[Trial]) -> None:
        """Take in stored trials. The lead's come last, so that the others' are known by then."""
        self.reused[member.name] += len(stored)
        self.standing.asked += len(stored) * (member is self.group.lead)
        for trial in stored:
            self._learn(trial)

    def owed(self) -> list[Candidate]:
        """The defaults, and the promising configs that some member has yet to try."""
        if self.doubts_default:
            return []
        due = [(member, config) for member, config in self._due if config not in self.trials[member.name]]
        self._due = []
        self.standing.asked += any(member is self.group.lead for member, _ in due)
        return self._send(due)

    def offer(self, config: Config) -> None:
        """Try a config that is not from the space, ahead of those that are."""
        most = math.inf if self.most_trials is None else self.most_trials // _TRIALS_PER_OFFER
        if config not in self.offered and len(self.offered) < most:
            self.offered.append(config)
            if config not in self.trials[self.group.lead.name]:
                self._untried.append(config)

    def ask(self, count: int, everyone: Sequence[Standing]) -> list[Candidate]:
        if self.doubts_default or (self.failure and self._runs):
            return []
        if self.most_trials is not None:
            count = max(min(count, self.most_trials - self.standing.asked), 0)
        configs, self._untried = self._untried[:count], self._untried[count:]
        if len(configs) < count and not (self.strategy.stops_early and self.standing.is_spent(everyone)):
            configs += self.strategy.ask(count - len(configs))
        self.standing.asked += len(configs)
        return self._send([(self.group.lead, config) for config in configs])

    def tell(self, trial: Trial) -> bool:
        """Return whether the trial is the lead's best so far."""
        self.pending -= 1
        return self._learn(trial)

    @property
    def finding(self) -> str | None:
        return self.settlement.finding if self.settlement else None

    @property
    def failure(self) -> str | None:
        """Why there is nothing to compare candidates with."""
        for member in self._timed:
            default = self.trials[member.name].get(DEFAULT)
            if default and default.status not in ("ok", "compiled"):
                whose = (
                    "its default config" if len(self._timed) == 1 else f"the default config of {member.name}"
                )
                return f"{whose} ends in {default.status}: {default.message}"
        return None

    @property
    def doubts_default(self) -> bool:
        """Whether the default has yet to be compared with the CPU, since there are signs that it is wrong."""
        if self.settlement or not self._runs:
            return False
        wrong = self._statuses["wrong_result"]
        defaults = filter(None, (trials.get(DEFAULT) for trials in self.trials.values()))
        # A default ends in wrong_result if it gives other outputs each time that it runs.
        broken = any(default.status in ("compile_error", "wrong_result") for default in defaults)
        return (
            broken or bool(self.group.stand_in) or wrong >= max(_FEWEST_DISAGREEING, self._statuses["ok"] / 2)
        )

    def suspects(self) -> list[Config]:
        """The configs that could be right if the default is wrong."""
        trials, space = self.trials[self.group.lead.name], self.group.space
        usual = [self.group.stand_in] if self.group.stand_in else []
        wrong = [config for config, trial in trials.items() if trial.status == "wrong_result"]
        likeliest = map(space.config, self.strategy.by_estimate()[:_MOST_SUSPECTS])
        return list(dict.fromkeys([*usual, *wrong[: _MOST_SUSPECTS - 2], *likeliest]))[:_MOST_SUSPECTS]

    @property
    def default_us(self) -> float | None:
        """The default's time, on the scale of `standing.best_us`."""
        return self._calls * self._lead_us[DEFAULT] if DEFAULT in self._lead_us else None

    def time_us(self, config: Config) -> float | None:
        """The group's time in one run of the model.

        A member that has not timed the config counts as the lead.
        """
        lead_us = self._lead_us.get(config)
        trials = [(member, self.trials[member.name].get(config)) for member in self._timed]
        if lead_us is None or config in self.disqualified:
            return None
        if any(trial and trial.status not in ("ok", "duplicate") for _, trial in trials):
            return None
        return sum(member.calls * ((trial and trial.median_us) or lead_us) for member, trial in trials)

    def leaders(self) -> list[tuple[float, Config]]:
        """The configs that seem to beat the default, the best first.

        Those that every member has tried go ahead.
        """
        default_us = self.time_us(DEFAULT) or 0
        timed = [(time_us, c) for c in self._lead_us if (time_us := self.time_us(c)) and time_us < default_us]
        tried = [pair for pair in timed if all(pair[1] in self.trials[member.name] for member in self._timed)]
        best_us = min((time_us for time_us, _ in timed), default=0)
        ahead = tried + [pair for pair in timed if pair[0] == best_us and pair not in tried]
        return sorted(ahead, key=lambda pair: pair[0])

    def _send(self, pairs: Sequence[tuple[Dispatch, Config]]) -> list[Candidate]:
        self.pending += len(pairs)
        return [self.group.candidate(member, config) for member, config in pairs]

    def _learn(self, trial: Trial) -> bool:
        self.trials[trial.dispatch][trial.config] = trial
        if trial.dispatch != self.group.lead.name:
            return False
        self._statuses[trial.status] += 1
        best_us = min(self._lead_us.values(), default=None)
        if OPINION not in trial.config.knobs:
            self.strategy.tell(trial)
        elif (trial.median_us or math.inf) < (best_us or 0):
            self.strategy.hint(trial.config.knobs)
        if trial.median_us is not None:
            self._lead_us[trial.config] = trial.median_us
            if trial.config != DEFAULT and trial.median_us < _PROMISING * (best_us or trial.median_us):
                self._due += [(member, trial.config) for member in self._timed[1:]]
        self.standing.update(self._calls * min(self._lead_us.values()) if self._lead_us else None)
        return trial.median_us is not None and trial.config != DEFAULT and trial.median_us < (best_us or 0)
