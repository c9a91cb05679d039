"""Race each group's finalists against the default. Only a clear win counts."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from specmgr import stats
from specmgr.evaluate.builder import Failure
from specmgr.evaluate.pipeline import Pipeline
from specmgr.evaluate.runner import Entry
from specmgr.records import DEFAULT, Artifact, Candidate, Config, Trial
from specmgr.tuning.hunt import Hunt
from specmgr.tuning.incumbents import Incumbent
from specmgr.tuning.plan import Group

_MOST_HEATS = 3
_MINOR_SHARE = 0.08


@dataclass(frozen=True)
class Showing:
    """How one contestant did across a group."""

    configs: Mapping[str, Config]
    """For each member."""
    times_us: Mapping[str, float] = field(default_factory=dict)
    totals_us: Sequence[float] = ()
    """For each round, the members' times weighted by their calls."""
    failure: Trial | None = None

    def against(self, other: "Showing") -> stats.Comparison:
        return stats.compare(other.totals_us, self.totals_us, stats.KERNEL_MARGIN)


@dataclass(frozen=True, eq=False)
class Final:
    group: Group
    default: Showing
    incumbent: Showing | None = None
    winner: Showing | None = None
    failures: tuple[Trial, ...] = ()
    """The finalists that passed their first check, but not this fuller one."""

    @property
    def incumbent_is_beaten(self) -> bool:
        """Whether the default is better than what the old specs give."""
        old = self.incumbent
        return bool(
            old
            and not self.default.failure
            and (old.failure or old.against(self.default).verdict == "slower")
        )


def finalists(hunt: Hunt, everyone: Sequence[Hunt], spread: float, most: int) -> list[Config]:
    """The leaders that are within `spread` of the best. A group that hardly matters sends only one."""
    if (hunt.standing.best_us or 0) < _MINOR_SHARE * sum(other.standing.best_us or 0 for other in everyone):
        most = 1
    leaders = hunt.leaders()
    default_us = hunt.time_us(DEFAULT) or 0
    close = (
        c
        for time_us, c in leaders
        if time_us <= leaders[0][0] * (1 + spread) and time_us * (1 + stats.KERNEL_MARGIN) < default_us
    )
    return list(close)[:most]


def hold_finals(
    pipeline: Pipeline, hunts: Sequence[Hunt], incumbents: Mapping[str, Incumbent], spread: float, most: int
) -> dict[Group, Final]:
    """If all of a group's finalists fail the fuller check, the next in line get a heat of their own."""
    finals: dict[Group, Final] = {}
    remaining = [hunt for hunt in hunts if not hunt.failure]
    for _ in range(_MOST_HEATS):
        fields = {
            hunt: _field(hunt.group, finalists(hunt, hunts, spread, most), incumbents) for hunt in remaining
        }
        fields = {hunt: rows for hunt, rows in fields.items() if len(rows) > 1}
        built = iter(
            pipeline.build([candidate for rows in fields.values() for row in rows for candidate in row])
        )
        remaining = []
        for hunt, rows in fields.items():
            showings = _race(pipeline, rows, [[next(built) for _ in row] for row in rows])
            earlier = finals[hunt.group].failures if hunt.group in finals else ()
            final = _judge(
                hunt.group, showings, any(m.name in incumbents for m in hunt.group.runnable), earlier
            )
            finals[hunt.group] = final
            for trial in final.failures:
                hunt.trials[trial.dispatch][trial.config] = trial
                hunt.disqualified.add(trial.config)
            if final.winner is None and len(final.failures) > len(earlier):
                remaining.append(hunt)
    return finals


def _field(
    group: Group, configs: Sequence[Config], incumbents: Mapping[str, Incumbent]
) -> list[list[Candidate]]:
    """A row of candidates, one for each member, for the default, for the old specs, and for each finalist."""
    rows = [[group.candidate(member, config) for member in group.runnable] for config in (DEFAULT, *configs)]
    if any(member.name in incumbents for member in group.runnable):
        rows.insert(
            1,
            [incumbents[c.dispatch.name].candidate if c.dispatch.name in incumbents else c for c in rows[0]],
        )
    return rows


def _race(
    pipeline: Pipeline, rows: Sequence[Sequence[Candidate]], built: Sequence[Sequence[Artifact | Failure]]
) -> list[Showing]:
    members = [candidate.dispatch for candidate in rows[0]]
    columns = [
        pipeline.race(member, [row[index] for row in built]).entries for index, member in enumerate(members)
    ]
    return [_showing(row, [column[index] for column in columns]) for index, row in enumerate(rows)]


def _showing(row: Sequence[Candidate], entries: Sequence[Entry]) -> Showing:
    configs = {candidate.dispatch.name: candidate.config for candidate in row}
    for candidate, entry in zip(row, entries, strict=True):
        failure = entry.failure or (None if all(entry.rounds) else Failure("compiled", "not measured"))
        if failure:
            trial = Trial(
                candidate.dispatch.name,
                candidate.config,
                failure.status,
                message=failure.message,
                limit_s=failure.limit_s,
            )
            return Showing(configs, failure=trial)
    medians = [[statistics.median(samples) for samples in entry.rounds] for entry in entries]
    weighted = [
        [c.dispatch.calls * time_us for time_us in times] for c, times in zip(row, medians, strict=True)
    ]
    times_us = {c.dispatch.name: statistics.median(times) for c, times in zip(row, medians, strict=True)}
    return Showing(configs, times_us, list(map(sum, zip(*weighted, strict=False))))


def _judge(
    group: Group, showings: Sequence[Showing], has_incumbent: bool, earlier: tuple[Trial, ...]
) -> Final:
    default, *challengers = showings
    incumbent = challengers.pop(0) if has_incumbent else None
    if default.failure:
        return Final(group, default, failures=earlier)
    rivals = [default, *([incumbent] if incumbent and not incumbent.failure else [])]
    clear = [
        showing
        for showing in challengers
        if not showing.failure and all(showing.against(rival).verdict == "faster" for rival in rivals)
    ]
    winner = max(clear, key=lambda showing: showing.against(default).speedup, default=None)
    return Final(
        group, default, incumbent, winner, (*earlier, *(s.failure for s in challengers if s.failure))
    )
