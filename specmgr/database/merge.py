"""The `db merge` command: add other stores' runs to ours, each of them once.

Runs have no identity but their contents. A store may hold a run that ours got from an earlier merge, perhaps
while that run was still under way, so the rows of such a run are compared one by one.
"""

import contextlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specmgr.database.store import Store, named_store
from specmgr.errors import InputError
from specmgr.files import StrPath, check_output

_IDENTITY = ("started", "model", "setup", "environment")
_CACHE_KIB = 256 << 10

_Ids = dict[int, int]
"""By the id of a row in the other store, that of the same row in ours."""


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


def db_merge(stores: Sequence[StrPath], db: StrPath | None = None) -> MergeResult:
    """Add all that the `stores` hold to `db`, or else nothing. What is there already is not added again."""
    path = named_store(db)
    if not stores:
        raise InputError("give at least one store to merge")
    if path.parent.is_dir():  # Otherwise opening the store makes its folder.
        check_output(path, stores, "name the store to merge into with --db")
    with contextlib.ExitStack() as owned:
        others = [
            owned.enter_context(Store(Path(name), True, "leave it out of the merge")) for name in stores
        ]
        with owned.enter_context(Store(path)).transaction() as ours:
            ours.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")  # The indexes are filled in no order.
            return MergeResult(str(path), tuple(_merge(ours, other) for other in others))


def _merge(ours: sqlite3.Connection, other: Store) -> MergedStore:
    with other.transaction(writes=False):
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
    """Yield the other store's rows that ours lacks, ready to insert, with their ids there. `found` gets the rest."""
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
    place = None
    for row in query(f"SELECT * FROM {table} ORDER BY id") if owners else ():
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
