"""`bench --fail-if-slower`: judge each contestant against a limit, and race for as long as noise leaves that open."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from specmgr.commands.bench_results import Gate, Measurement
from specmgr.core import stats
from specmgr.core.errors import InputError
from specmgr.measure.records import ModelRace


@dataclass(frozen=True)
class LossLimit:
    """By how many percent a contestant may take longer than the baseline."""

    percent: float

    def __post_init__(self) -> None:
        if not 0 <= self.percent < math.inf:
            raise InputError(
                f"--fail-if-slower takes a percentage of 0 or more, such as 5, not {self.percent:g}"
            )

    def judge(self, low: float, high: float) -> Gate:
        """Judge the interval of a speedup. One that holds the limit decides nothing."""
        # Identical code differs by up to the margin, with where it lies in memory.
        least = 1 / (1 + max(self.percent / 100, stats.MODEL_MARGIN))
        if high < least:
            return "slower"
        if low >= least:
            return "passed"
        return "undecided" if low >= least / stats.LARGE_DIFFERENCE else "too_noisy"

    def race(self, race_once: Callable[[], ModelRace]) -> ModelRace:
        """Pool the rounds of several races, until each contestant is judged at every size and in every call."""
        races: list[ModelRace] = []

        def race_again() -> bool:
            races.append(race_once())
            gates = set(self._gates(_pooled(races))) - {"passed"}
            # Each race loads the contestants anew, so a second one shows that a loss is not the luck of one load.
            return bool(gates - {"slower"} if len(races) > 1 else gates)

        stats.race_until_settled(race_again)
        return _pooled(races)

    def applied(self, found: Measurement) -> Measurement:
        return replace(found, gate=self.judge(*found.interval)) if found.interval else found

    def messages(self, results: Sequence[Measurement], *gates: Gate) -> Iterator[str]:
        """Explain each result that has one of these gates."""
        for found in results:
            if found.gate not in gates or not (found.interval and found.speedup):
                continue
            where = f" at {found.at}" if found.at else f" in @{found.function}" if found.function else ""
            most, least = (1 / end for end in found.interval)
            if found.gate == "slower":
                yield (
                    f"{found.name} takes {1 / found.speedup - 1:.1%} longer than the baseline{where}, "
                    f"and the limit is {self.percent:g}%"
                )
            else:
                advice = "; use a quieter machine, or a larger --rep" if found.gate == "too_noisy" else ""
                yield (
                    f"cannot tell whether {found.name} is over {self.percent:g}% slower{where}, "
                    f"since it takes {least:.2f} to {most:.2f} times as long as the baseline{advice}"
                )

    def _gates(self, race: ModelRace) -> Iterator[Gate]:
        for part in map(race.part, (race.rounds, *race.by_size, *race.by_call)):
            for found in (part.compare(index) for index, own in enumerate(part.rounds) if index and own):
                yield self.judge(found.low, found.high)


def _pooled(races: Sequence[ModelRace]) -> ModelRace:
    """Join the rounds of races of the same models. A model that failed in any of them has none."""
    faults = tuple(
        next(filter(None, own), None) for own in zip(*(race.faults for race in races), strict=True)
    )
    if faults[0]:
        return ModelRace(faults)

    def joined(*tables: Sequence[stats.Rounds]) -> list[stats.Rounds]:
        return [
            [] if fault else [one for table in tables for one in table[index]]
            for index, fault in enumerate(faults)
        ]

    return replace(
        races[-1],
        faults=faults,
        rounds=joined(*(race.rounds for race in races)),
        by_size=list(map(joined, *(race.by_size for race in races))),
        by_call=list(map(joined, *(race.by_call for race in races))),
    )
