"""Find the launches that a request makes: from the host code, and from a real run where that does not decide them."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specmgr.core.calls import Call, Request
from specmgr.core.errors import printable
from specmgr.iree.ir.host_code import CallSite, HostInterpreter, HostState
from specmgr.model.real_run import RealRun, RealRuns
from specmgr.model.spread_inputs import with_spread_inputs
from specmgr.results import short_name

# Each keeps the order of any two values, and leaves 0 and 1 as they are, which may be conditions.
_SMALLER: tuple[Callable[[int], int], ...] = (
    lambda value: value - (value > 1),
    lambda value: min(value, (value + 1) // 2),
    lambda value: min(value, 1),
)
_MOST_NAMES = 5


@dataclass(frozen=True)
class Followed:
    """What a request does."""

    request: Request
    """The request, with spread values in the made-up inputs that are only indexed by."""
    runs: Sequence[HostInterpreter]
    """One for each call."""
    sites: Sequence[CallSite]
    smaller: Sequence[Sequence[CallSite]]
    """For each of some smaller values of the data, the launches whose sizes change with those."""


class Workload:
    """Follows the requests to a module at the phase `executable-sources`."""

    def __init__(self, module: Any, real_runs: RealRuns | None) -> None:
        self._module, self._real_runs = module, real_runs
        self._interpreted = functools.cache(lambda call, scalars: HostInterpreter(module).call(call))
        self._tuned: list[tuple[RealRun | None, Collection[str], Collection[str]]] = []

    def alone(self, call: Call) -> HostInterpreter:
        """Follow a call with no knowledge of the model's state or data."""
        # Calls count as equal whatever their values are, but a scalar's may decide what is launched.
        return self._interpreted(call, tuple(str(one.data) for one in call.inputs if one.shape is None))

    def sites(self, request: Request, may_run: bool = False) -> list[CallSite]:
        """Return the launches of a request that is not tuned."""
        real = self._real_runs.of(request, with_indices=False) if self._real_runs and may_run else None
        return _weighted(request, [run.sites for run in self._follow(request, real)[0]])

    def tuned(self, request: Request) -> Followed:
        real = self._real_runs.of(request, with_indices=True) if self._real_runs else None
        runs, answers = self._follow(request, real)
        turns = Counter[int]()

        def with_indices(call: Call, site: CallSite) -> CallSite:
            if not (real and site.tag):
                return site
            turns[site.tag] += 1
            return replace(site, indices=real.indices(call, site.tag, turns[site.tag] - 1))

        pairs = zip(request, runs, strict=True)
        sites = _weighted(request, [[with_indices(call, site) for site in run.sites] for call, run in pairs])
        guesses = _weighted(request, [self.alone(call).sites for call in request])
        made_up = bool(real and answers and real.reads_made_up_data)
        unknown = {site.export: None for site in sites if site.guessed}
        doubtful = {site.export: None for site in guesses if site.guessed and made_up}
        self._tuned.append((real, unknown, [name for name in doubtful if name not in unknown]))
        # A branch that made-up data does not take may well be the one that real data does.
        launched = {site.export for site in sites}
        untaken = [
            site if made_up else replace(site, calls=0) for site in guesses if site.export not in launched
        ]
        sized = {site.export for site in guesses if None in site.workload}
        largest = {site.export: site.workload for site in sorted(sites, key=_size) if site.export in sized}
        smaller = [self._smaller(request, answers, change, largest) for change in _SMALLER if largest]
        if self._real_runs:
            flow, pairs = self._real_runs.flow, zip(request, runs, strict=True)
            request = tuple(with_spread_inputs(self._module, flow, call, run.sites) for call, run in pairs)
        return Followed(request, runs, [*sites, *untaken], smaller)

    def warnings(self) -> list[str]:
        """Wait for the real runs of the tuned requests, and say what they have left unknown."""
        found = []
        for real, unknown, doubtful in self._tuned:
            if problem := real and real.problem:
                found.append(
                    f"the model could not be run on the CPU to see what its data decides ({problem}), "
                    "so its indices are made up, and a dispatch whose sizes depend on data is skipped"
                )
            if unknown:
                found.append(
                    f"the number of calls is unknown for {_listed(unknown)}, so the shares of time are a guess"
                )
            if doubtful:
                found.append(
                    f"the number of calls of {_listed(doubtful)} depends on data that was made up; "
                    "give the model's real inputs and weights with --input and --parameters"
                )
        return list(dict.fromkeys(found))

    def _follow(
        self, request: Request, real: RealRun | None
    ) -> tuple[list[HostInterpreter], Mapping[int, Sequence[int]]]:
        """Follow a request by the cheapest means that decide its launches. Also return what the host has read."""
        runs, answers = list(map(self.alone, request)), dict[int, list[int]]()
        if not _are_decided(runs):
            runs = self._in_order(request, self._initial_state.copy())
        if not _are_decided(runs) and real and (answers := real.answers()):
            runs = self._in_order(request, HostState.initial(self._module, answers))
        return runs, answers

    @functools.cached_property
    def _initial_state(self) -> HostState:
        return HostState.initial(self._module, {})

    def _in_order(self, request: Request, state: HostState) -> list[HostInterpreter]:
        return [HostInterpreter(self._module, state).call(call) for call in request]

    def _smaller(
        self,
        request: Request,
        answers: Mapping[int, Sequence[int]],
        change: Callable[[int], int],
        largest: Mapping[str, tuple[int | None, ...]],
    ) -> list[CallSite]:
        """Return the launches that shrink if the host reads smaller values from its data and its mutable globals."""
        state = HostState.initial(self._module, answers)
        state.change = change
        return [
            site
            for run in self._in_order(request, state)
            for site in run.sites
            if site.export in largest and site.workload != largest[site.export]
            if all(
                own == most or 0 < (own or 0) < (most or 0)
                for own, most in zip(site.workload, largest[site.export], strict=True)
            )
        ]


def _are_decided(runs: Sequence[HostInterpreter]) -> bool:
    sites = (site for run in runs for site in run.sites)
    return not any(run.guesses for run in runs) and all(
        None not in (*one.workload, *one.constants) for one in sites
    )


def _weighted(request: Request, by_call: Sequence[Sequence[CallSite]]) -> list[CallSite]:
    pairs = zip(request, by_call, strict=True)
    return [replace(site, calls=site.calls * call.repeats) for call, sites in pairs for site in sites]


def _size(site: CallSite) -> int:
    return sum(size or 0 for size in site.workload)


def _listed(exports: Collection[str]) -> str:
    names = [printable(short_name(name)) for name in exports]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
