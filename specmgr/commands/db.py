"""The commands `db list`, `db prune` and `db merge`."""

import contextlib
import datetime
import json
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specmgr.core.errors import InputError
from specmgr.core.files import StrPath, check_output
from specmgr.iree.release import COMPILER_VERSION
from specmgr.store import Store, StoredRun, named_store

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
# Two runs can be the same only if these columns are equal.
_IDENTITY = ("started", "model", "setup", "environment")
_CACHE_KIB = 256 << 10
_Ids = dict[int, int]
"""Maps the id of a row in the other store to the id of the same row in ours."""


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
    """How many trials it made. Reused ones do not count."""
    winners: int
    """How many dispatches got a new rule in its spec."""
    speedup: float | None
    """The whole model's speedup."""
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


@dataclass(frozen=True)
class MergedStore:
    """What one store added."""

    file: str
    runs: int
    trials: int
    winners: int
    known_runs: int
    """How many of its runs were there already."""


@dataclass(frozen=True)
class MergeResult:
    """The store that was merged into, and what each input added to it."""

    db: str
    inputs: tuple[MergedStore, ...]


def db_list(db: StrPath | None = None) -> StoreListing:
    """List the runs in a store, and leave the file as it is."""
    with Store(path := named_store(db), read_only=True) as store:
        return StoreListing(str(path), path.stat().st_size, _summaries(store))


def db_prune(
    db: StrPath | None = None,
    *,
    runs: Sequence[int] = (),
    before: datetime.date | None = None,
    older_compilers: bool = False,
    dry_run: bool = False,
) -> PruneResult:
    """Remove runs with all their trials: these `runs`, and those that started `before` a day in UTC.

    `older_compilers` adds the runs of compilers older than the installed one, which it can never reuse.
    """
    if not (runs or before or older_compilers):
        raise InputError("nothing was removed; choose the runs with --run, --before or --older-compilers")
    listing, path = db_list(db), named_store(db)
    if absent := set(runs) - {run.run for run in listing.runs}:
        raise InputError(f"the results store {path} has no run {min(absent)}; `specmgr db list` shows them")

    def is_removed(run: RunSummary) -> bool:
        is_early = before is not None and run.started < before.isoformat()
        return run.run in runs or is_early or (older_compilers and _is_older(run.compiler or ""))

    removed = tuple(filter(is_removed, listing.runs))
    if removed and not dry_run:
        with Store(path) as store:
            with store.transaction() as connection:
                for statement in _DELETIONS:
                    connection.execute(statement, [json.dumps([run.run for run in removed])])
            store.compact()
    freed_bytes = max(listing.size_bytes - path.stat().st_size, 0)
    return PruneResult(str(path), removed, len(listing.runs) - len(removed), freed_bytes, dry_run)


def db_merge(stores: Sequence[StrPath], db: StrPath | None = None) -> MergeResult:
    """Add the runs of the `stores` to `db`, in one transaction. What is there already is not added again."""
    path = named_store(db)
    if not stores:
        raise InputError("give at least one store to merge")
    if path.parent.is_dir():  # Otherwise opening the store makes its folder.
        check_output(path, stores, "name the store to merge into with --db")
    with contextlib.ExitStack() as owned:
        advice = "leave it out of the merge"
        others = [owned.enter_context(Store(Path(name), True, advice)) for name in stores]
        store = owned.enter_context(Store(path, sources=stores))
        with store.transaction() as ours:
            ours.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")  # The indexes are filled in no order.
            return MergeResult(str(path), tuple(_merge(store, ours, other) for other in others))


def _summaries(store: Store) -> tuple[RunSummary, ...]:
    with store.transaction(writes=False):
        trials, winners = (
            {row[0]: row[1] for row in store.rows(f"SELECT run, COUNT(*) FROM {rows} GROUP BY run")}
            for rows in ("trials", "winners WHERE validated")
        )
        return tuple(_summary(run, trials.get(run.id, 0), winners.get(run.id, 0)) for run in store.runs())


def _summary(run: StoredRun, trials: int, winners: int) -> RunSummary:
    return RunSummary(
        run=run.id,
        started=run.started,
        model=run.model,
        target=run.setup.get("target"),
        device=run.setup.get("device"),
        compiler=run.setup.get("compiler"),
        flags=tuple(run.setup.get("flags", ())),
        trials=trials,
        winners=winners,
        speedup=(run.result or {}).get("model", {}).get("speedup"),
        ended=bool(run.result),
    )


def _is_older(version: str) -> bool:
    """Whether a compiler is older than the installed one. A version with no numbers never is.

    The order is `3.13.0rc20261016 < 3.14.0rc20261115 < 3.14.0`.
    """

    def order(text: str) -> tuple[float, ...] | None:
        found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?(?:rc(\d+))?", text)
        return found and (*(int(part or 0) for part in found.groups()[:3]), float(found[4] or "inf"))

    stored, installed = order(version), order(COMPILER_VERSION)
    return bool(stored and installed and stored < installed)


def _merge(store: Store, ours: sqlite3.Connection, other: Store) -> MergedStore:
    """Add the rows of another store that ours lacks.

    Runs have no identity but their contents. The other store may hold a run that ours got from an earlier merge,
    perhaps while that run was still under way, so the rows of such a run are compared one by one.
    """
    # The other's queries report their own errors, so any that is left, such as a full disk, is ours.
    with other.transaction(writes=False), store.errors():
        other.runs()  # A run that cannot be read should not get into ours.
        theirs = list(other.rows("SELECT * FROM runs ORDER BY id"))
        known = _same_runs(ours, other, theirs)
        runs = {run["id"]: _put_run(ours, run, known.get(run["id"])) for run in theirs}
        added = {
            table: _insert(ours, table, (row for _, row in _missing(ours, other, table, "run", runs, known)))
            for table in ("trials", "winners")
        }
        described = (dict(row) for row in other.rows("SELECT * FROM dispatches"))
        rows = ([*(row | {"run": runs[row["run"]]}).values()] for row in described if row["run"] in runs)
        _insert(ours, "dispatches", rows)
        known_variants: _Ids = {}
        variants = {
            number: _insert_one(ours, "variants", row)
            for number, row in _missing(ours, other, "variants", "run", runs, known, known_variants)
        }
        sizes = _missing(ours, other, "sizes", "variant", variants | known_variants, known_variants)
        _insert(ours, "sizes", (row for _, row in sizes))
    return MergedStore(str(other.path), len(runs) - len(known), added["trials"], added["winners"], len(known))


def _same_runs(ours: sqlite3.Connection, other: Store, theirs: Sequence[sqlite3.Row]) -> _Ids:
    """Find the runs that both stores have.

    Different runs may start in the same second with the same settings. Two are the same if they share a trial.
    With no trial to go by, they are the same unless both have trials or their results differ.
    """
    wanted, alike = {_identity(run) for run in theirs}, defaultdict(list)
    for run in ours.execute("SELECT * FROM runs ORDER BY id"):
        if _identity(run) in wanted:
            alike[_identity(run)].append(run)
    if not alike:
        return {}
    identities = {run["id"]: identity for identity, runs in alike.items() for run in runs}
    rows = _rows_of(ours.execute, "trials", "run", identities)
    owners = {hash((identities[run], content)): run for _, run, content in rows}
    our_busy, their_busy = set(owners.values()), set()
    same: _Ids = {}
    taken: set[int] = set()
    their_identities = {run["id"]: _identity(run) for run in theirs if _identity(run) in alike}
    for _, run, content in _rows_of(other.rows, "trials", "run", their_identities):
        their_busy.add(run)
        owner = owners.get(hash((their_identities[run], content)))
        if run not in same and owner is not None and owner not in taken:
            same[run] = owner
            taken.add(owner)
    for run in (run for run in theirs if run["id"] not in same):
        for own in (own for own in alike.get(_identity(run), ()) if own["id"] not in taken):
            results = _result(run), _result(own)
            undecided = None in results and not (run["id"] in their_busy and own["id"] in our_busy)
            if undecided or (results[0] is not None and results[0] == results[1]):
                same[run["id"]] = own["id"]
                taken.add(own["id"])
                break
    return same


def _identity(run: sqlite3.Row) -> tuple[object, ...]:
    return tuple(run[column] for column in _IDENTITY)


def _result(run: sqlite3.Row, number: int | None = None) -> dict[str, Any] | None:
    """Return a run's result as it would be under another number."""
    result: dict[str, Any] | None = json.loads(run["result"] or "null")
    return result and result | ({"run": number} if "run" in result else {})


def _put_run(ours: sqlite3.Connection, run: sqlite3.Row, number: int | None) -> int:
    """Add a run or, if it is there under `number` and had not ended, bring it up to date. Return its number."""
    if number is None:
        number = _insert_one(ours, "runs", [*(dict(run) | {"id": None, "result": None}).values()])
    if run["result"]:
        ours.execute(
            "UPDATE runs SET result = ?, peaks = ?, dispatches = ? WHERE id = ? AND result IS NULL",
            (json.dumps(_result(run, number)), run["peaks"], run["dispatches"], number),
        )
    return number


def _missing(
    ours: sqlite3.Connection,
    other: Store,
    table: str,
    parent: str,
    parents: _Ids,
    known_parents: _Ids,
    found: _Ids | None = None,
) -> Iterator[tuple[int, list[object]]]:
    """Yield the id and the new values of each row that the other store has and ours lacks.

    `parent` is the column that names a row's owner. `found` gets the ids of the rows that both stores have.
    """
    present = defaultdict(list)  # Only hashes are kept, since a store may have millions of rows.
    for number, known, content in _rows_of(ours.execute, table, parent, set(known_parents.values())):
        present[hash((known, content))].append(number)
    place = [row["name"] for row in ours.execute(f"PRAGMA table_info({table})")].index(parent)
    for row in other.rows(f"SELECT * FROM {table} ORDER BY id"):
        if (owner := parents.get(row[place])) is None:
            continue
        if present and (equal := present.get(hash((owner, _content(row, place))))):
            number = equal.pop(0)
            if found is not None:
                found[row[0]] = number
        else:
            yield row[0], [None, *row[1:place], owner, *row[place + 1 :]]


def _rows_of(
    query: Callable[[str], Iterable[sqlite3.Row]], table: str, parent: str, owners: Collection[int]
) -> Iterator[tuple[int, int, tuple[object, ...]]]:
    """Yield the id, the owner and the other columns of each row that belongs to one of the `owners`."""
    if not owners:
        return
    place = None
    for row in query(f"SELECT * FROM {table} ORDER BY id"):
        place = place or row.keys().index(parent)
        if row[place] in owners:
            yield row[0], row[place], _content(row, place)


def _content(row: sqlite3.Row, place: int) -> tuple[object, ...]:
    return row[1:place] + row[place + 1 :]


def _insert(ours: sqlite3.Connection, table: str, rows: Iterable[Sequence[object]]) -> int:
    """Insert whole rows, but none whose key is there, and return how many."""
    columns = len(ours.execute(f"PRAGMA table_info({table})").fetchall())
    marks = ", ".join("?" * columns)
    return ours.executemany(f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT DO NOTHING", rows).rowcount


def _insert_one(ours: sqlite3.Connection, table: str, row: Sequence[object]) -> int:
    return ours.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row).lastrowid or 0
