"""Find a run in the store, and the trials that it made or reused."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.core.errors import InputError
from specmgr.store import Store, StoredRun, StoredTrial, StoredWinner, latest_trials
from specmgr.store.cache import calibrated

_RUNS_LISTED = 5


@dataclass(frozen=True)
class DispatchTrials:
    """A dispatch of a stored run, with its trials."""

    name: str
    kind: str
    calls: int
    default_config: str
    result: Mapping[str, Any]
    """Its `DispatchResult`, which is empty if the run did not end."""
    stored: Sequence[StoredTrial]


def read_run(store: Store, number: int | None) -> tuple[StoredRun, list[DispatchTrials]]:
    run = _choose_run(store, number)
    results = {result["name"]: result for result in run.result["dispatches"]} if run.result else {}
    winners, dispatches = defaultdict[str, list[StoredWinner]](list), []
    for won in store.confirmed([d.get(key, "") for d in run.dispatches for key in ("key", "repaired_key")]):
        if won.run < run.id:
            winners[won.dispatch_key].append(won)
    for listed in run.dispatches:
        name, result = listed["name"], results.get(listed["name"], {})
        reuses = result.get("reused", True)  # A run that did not end does not say, and most runs do.
        repaired, plain = (
            [
                found
                for key in (listed.get(f"format_1_{which}", ""), listed.get(which, ""))
                for found in store.trials(key, name)
                if found.run == run.id or (reuses and found.run < run.id)
            ]
            for which in ("repaired_key", "key")
        )
        # The run saw the earlier runs' trials as their races had corrected them, and its own as they were timed.
        raced = winners[listed.get("repaired_key" if repaired else "key", "")]
        stored = latest_trials(calibrated(repaired or plain, raced))
        kind, calls, default = listed["kind"], listed["calls"], listed["default"]
        dispatches.append(DispatchTrials(name, kind, calls, default, result, stored))
    return run, dispatches


def _choose_run(store: Store, number: int | None) -> StoredRun:
    runs = store.runs()
    if not runs:
        raise InputError(f"the results store {store.path} has no runs; run `specmgr tune` first")
    if number is None:
        return runs[-1]
    for run in runs:
        if run.id == number:
            return run
    latest = ", ".join(f"{run.id} ({run.model})" for run in runs[-_RUNS_LISTED:])
    raise InputError(f"the results store {store.path} has no run {number}; its latest are {latest}")
