"""The commands `db list` and `db prune`: see the runs in a store, and remove some."""

import datetime
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from specmgr.compiler.release import COMPILER_VERSION
from specmgr.database.store import Store, StoredRun, named_store
from specmgr.errors import InputError
from specmgr.files import StrPath

_IN_LIST = "IN (SELECT value FROM json_each(?1))"
_DELETIONS = (
    f"DELETE FROM sizes WHERE variant IN (SELECT id FROM variants WHERE run {_IN_LIST})",
    *(f"DELETE FROM {table} WHERE run {_IN_LIST}" for table in ("variants", "winners", "trials")),
    # A dispatch's description belongs to the first run that had it, and stays as long as it has any trial.
    "UPDATE dispatches SET run = IFNULL((SELECT MIN(run) FROM trials "
    f"WHERE dispatch_key IN (dispatches.key, repaired_key)), run) WHERE run {_IN_LIST}",
    f"DELETE FROM dispatches WHERE run {_IN_LIST}",
    f"DELETE FROM runs WHERE id {_IN_LIST}",
)


@dataclass(frozen=True)
class RunSummary:
    """One run of `tune` in a store."""

    run: int
    started: str
    """In ISO 8601, in UTC."""
    model: str
    target: str | None
    device: str | None
    """The product that it timed on, or None if it only compiled."""
    compiler: str | None
    flags: tuple[str, ...]
    trials: int
    """Those that it made, without those that it reused."""
    winners: int
    """How many dispatches got a new rule in its spec."""
    speedup: float | None
    """Of the whole model."""
    ended: bool


@dataclass(frozen=True)
class StoreListing:
    """The runs in a store, and the size of its file."""

    db: str
    size_bytes: int
    runs: tuple[RunSummary, ...]


@dataclass(frozen=True)
class PruneResult:
    """The runs that were removed, or that a dry run would remove."""

    db: str
    removed: tuple[RunSummary, ...]
    kept_runs: int
    freed_bytes: int
    dry_run: bool


def db_list(db: StrPath | None = None) -> StoreListing:
    """List the runs in a store, and leave the file as it is."""
    with Store(path := named_store(db), read_only=True) as store:
        return StoreListing(str(path), path.stat().st_size, _summaries(store))


def db_prune(
    db: StrPath | None = None,
    *,
    runs: Sequence[int] = (),
    before: datetime.date | None = None,
    dry_run: bool = False,
) -> PruneResult:
    """Remove runs with all their trials: these `runs`, and those that started `before` a day in UTC.

    With neither, remove the runs of compilers older than the installed one, which it can never reuse.
    """
    listing, path = db_list(db), named_store(db)
    for number in sorted(set(runs) - {run.run for run in listing.runs}):
        raise InputError(f"the results store {path} has no run {number}; `specmgr db list` shows them")

    def goes(run: RunSummary) -> bool:
        if runs or before:
            return run.run in runs or bool(before and run.started < before.isoformat())
        return _is_older(run.compiler or "")

    removed = tuple(filter(goes, listing.runs))
    if removed and not dry_run:
        with Store(path) as store:
            with store.transaction() as connection:
                for statement in _DELETIONS:
                    connection.execute(statement, [json.dumps([run.run for run in removed])])
            store.compact()
    freed_bytes = max(listing.size_bytes - path.stat().st_size, 0)
    return PruneResult(str(path), removed, len(listing.runs) - len(removed), freed_bytes, dry_run)


def _summaries(store: Store) -> tuple[RunSummary, ...]:
    with store.transaction(writes=False):
        trials, winners = (
            {row[0]: row[1] for row in store.rows(f"SELECT run, COUNT(*) FROM {rows} GROUP BY run")}
            for rows in ("trials", "winners WHERE validated")
        )
        return tuple(_summary(run, trials.get(run.id, 0), winners.get(run.id, 0)) for run in store.runs())


def _summary(run: StoredRun, trials: int, winners: int) -> RunSummary:
    setup, model = run.setup, (run.result or {}).get("model", {})
    where = (setup.get("target"), setup.get("device"), setup.get("compiler"), tuple(setup.get("flags", ())))
    return RunSummary(
        run.id, run.started, run.model, *where, trials, winners, model.get("speedup"), bool(run.result)
    )


def _is_older(version: str) -> bool:
    """Compare as `3.13.0rc20261016 < 3.14.0rc20261115 < 3.14.0`. A version with no numbers is never older."""

    def order(text: str) -> tuple[float, ...] | None:
        found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?(?:rc(\d+))?", text)
        return found and (*(int(part or 0) for part in found.groups()[:3]), float(found[4] or "inf"))

    stored, installed = order(version), order(COMPILER_VERSION)
    return bool(stored and installed and stored < installed)
