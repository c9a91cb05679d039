"""The results store: every trial, kept in SQLite as it ends."""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from specmgr.core.errors import InputError, SpecmgrError
from specmgr.core.files import StrPath, cache_path, file_path, inherited_mode, make_folder, unused_name
from specmgr.core.records import IREE, Config, Flags, Knobs, Resources, Trial, knobs_from_json
from specmgr.store.schema import APPLICATION_ID, CREATE, MIGRATIONS, VERSION

_BUSY_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class StoredRun:
    """A row of the table `runs`."""

    id: int
    started: str
    model: str
    setup: Mapping[str, Any]
    dispatches: Sequence[Mapping[str, Any]]
    result: Mapping[str, Any] | None
    peaks: Mapping[str, Any] | None = None
    """The device's `Peaks`, if the run measured them."""


@dataclass(frozen=True)
class StoredTrial:
    """A row of the table `trials`."""

    trial: Trial
    run: int
    elapsed_s: float
    environment: str | None = None
    """Its run's, as JSON. Format 1 did not record it."""
    generator_version: str = ""


@dataclass(frozen=True)
class StoredWinner:
    """A row of the table `winners`, without its rule."""

    run: int
    dispatch_key: str
    config_key: str
    default_us: float
    tuned_us: float
    validated: bool


def latest_trials(stored: Sequence[StoredTrial]) -> list[StoredTrial]:
    """Return the latest trial of each config, with all their times on the scale of the latest that was timed."""
    latest = {found.trial.config: found for found in stored}
    default_us = next((found.trial.default_us for found in reversed(stored) if found.trial.median_us), None)
    return [dataclasses.replace(s, trial=s.trial.scaled_to(default_us)) for s in latest.values()]


def default_path() -> Path:
    return cache_path() / "trials.db"


def named_store(db: StrPath | None) -> Path:
    return file_path(db or default_path())


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def config_key(config: Config) -> str:
    return digest(config.text) if config.generator == IREE else digest(config.generator, config.text)


class Store:
    """The SQLite file, which several runs may share.

    It has a rollback journal, since a write-ahead log fails on NFS.
    """

    def __init__(
        self,
        path: Path,
        read_only: bool = False,
        advice: str = "name another with --db",
        *,
        sources: Sequence[StrPath] = (),
    ) -> None:
        """`advice` says what to do about a file that cannot be used. A new one is no more readable than `sources`."""
        self.path, self._advice = path, advice
        if read_only and not path.is_file():
            raise InputError(f"there is no results store at {path}; run `specmgr tune` first, or {advice}")
        try:
            if not read_only:
                make_folder(path.parent)
            if not path.exists() and str(path) != ":memory:":
                path.touch(inherited_mode(path, sources))
            self._db = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            message = f"cannot open the results store {path}: {error}; {advice}"
            raise InputError(message) from error
        self._db.row_factory = sqlite3.Row
        try:
            self._check_or_create(read_only)
        except BaseException:
            self._db.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._db.close()

    def begin_run(self, model: str, setup: Mapping[str, Any], **more: Any) -> int:
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        row = {"started": started, "model": model.encode(errors="replace").decode()}
        return self.insert("runs", [row | {"setup": dict(setup), "dispatches": []} | more])

    def set_dispatches(self, run: int, dispatches: Sequence[Mapping[str, Any]]) -> None:
        with self.transaction():
            self._db.execute("UPDATE runs SET dispatches = ? WHERE id = ?", (json.dumps(dispatches), run))

    def end_run(self, run: int, result: Mapping[str, Any], peaks: Mapping[str, Any] | None = None) -> None:
        with self.transaction():
            values = (json.dumps(result), peaks and json.dumps(peaks), run)
            self._db.execute("UPDATE runs SET result = ?, peaks = ? WHERE id = ?", values)

    def insert(self, table: str, rows: Sequence[Mapping[str, object]]) -> int:
        """Commit rows, but none whose key is there, and return the last one's id. Containers become JSON."""
        last = 0
        with self.transaction():
            for row in rows:
                values = [json.dumps(v) if isinstance(v, dict | list | tuple) else v for v in row.values()]
                columns = f"({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
                cursor = self._db.execute(f"INSERT INTO {table} {columns} ON CONFLICT DO NOTHING", values)
                last = cursor.lastrowid or 0
        return last

    def add(
        self,
        run: int,
        elapsed_s: float,
        trials: Sequence[tuple[str, str, Trial]],
        versions: Mapping[str, str],
    ) -> None:
        """Commit trials, each with its dispatch's key and its family's. `versions` has each generator's."""
        rows = [
            (
                *(dispatch_key, family_key, config_key(trial.config), run, elapsed_s),
                *(trial.config.generator, versions.get(trial.config.generator, ""), trial.config.text),
                json.dumps(trial.config.knobs),
                *(trial.status, trial.median_us, trial.samples, *dataclasses.astuple(trial.resources)),
                *(trial.message, trial.compile_s, trial.device, trial.limit_s),
                *(trial.default_us, trial.transient),
            )
            for dispatch_key, family_key, trial in trials
        ]
        with self.transaction():
            self._db.executemany(f"INSERT INTO trials VALUES (NULL{', ?' * 21})", rows)

    def trials(self, dispatch_key: str, name: str) -> list[StoredTrial]:
        """Return a dispatch's trials under the name that it has now, the oldest first even after a merge."""
        rows = self._query(
            "SELECT trials.*, environment FROM trials JOIN runs ON runs.id = run "
            "WHERE dispatch_key = ? ORDER BY started, trials.id",
            dispatch_key,
        )
        more = ("run", "elapsed_s", "environment", "generator_version")
        return [StoredTrial(_read_trial(row, name), *(row[key] for key in more)) for row in rows]

    def leaders(self, dispatch_key: str, generator: str, limit: int) -> list[Knobs]:
        """Return the knobs of a dispatch's fastest configs. Those that have won a race come first."""
        rows = self._query(
            "SELECT knobs FROM trials "
            "WHERE dispatch_key = ?1 AND generator = ?2 AND median_us IS NOT NULL AND config != '' "
            "GROUP BY config_key ORDER BY config_key NOT IN (SELECT config_key FROM winners WHERE dispatch_key = ?1), "
            "MIN(median_us / IFNULL(default_us, 1)) LIMIT ?3",
            dispatch_key,
            generator,
            limit,
        )
        return [_read_knobs(row["knobs"]) for row in rows]

    def best_share(self, dispatch_key: str, generator: str) -> float | None:
        """Return the time of a generator's fastest config for a dispatch, as a share of its default's."""
        [(share,)] = self._query(
            "SELECT MIN(median_us / default_us) FROM trials WHERE dispatch_key = ? AND generator = ? AND config != ''",
            dispatch_key,
            generator,
        )
        return share and float(share)

    def searched_in(self, family_key: str) -> dict[str, int]:
        """Count the timed configs of each of a family's dispatches that has any, by its key, the latest first."""
        rows = self._query(
            "SELECT dispatch_key, COUNT(*) FROM trials WHERE family_key = ? AND median_us IS NOT NULL "
            "AND config != '' GROUP BY dispatch_key ORDER BY MAX(id) DESC",
            family_key,
        )
        return {row[0]: row[1] for row in rows}

    def descriptions(self, dispatch_keys: Set[str]) -> dict[str, dict[str, Any]]:
        """Return the description of each of these dispatches that has one."""
        rows = self._query(
            "WITH wanted AS (SELECT value FROM json_each(?)) "
            "SELECT key, repaired_key, description FROM dispatches WHERE key IN wanted OR repaired_key IN wanted",
            json.dumps(list(dispatch_keys)),
        )
        return {key: json.loads(text) for *keys, text in rows for key in keys if key in dispatch_keys}

    def has_trials(self, dispatch_key: str) -> bool:
        return bool(self._query("SELECT 1 FROM trials WHERE dispatch_key = ? LIMIT 1", dispatch_key))

    def runs(self) -> list[StoredRun]:
        rows = self._query(
            "SELECT id, started, model, setup, dispatches, result, peaks FROM runs ORDER BY id"
        )
        try:
            return [StoredRun(*row[:3], *(json.loads(text or "null") for text in row[3:])) for row in rows]
        except ValueError as error:
            raise self._damaged(f"a run is not valid JSON: {error}") from error

    def confirmed(self, dispatch_keys: Sequence[str]) -> list[StoredWinner]:
        """Return the winners of these dispatches, the oldest first."""
        rows = self._query(
            "SELECT run, dispatch_key, config_key, default_us, tuned_us, validated FROM winners "
            "JOIN runs ON runs.id = run WHERE dispatch_key IN (SELECT value FROM json_each(?)) "
            "ORDER BY started, winners.id",
            json.dumps(dispatch_keys),
        )
        return [StoredWinner(*row) for row in rows]

    def winning_spec(self, dispatch_key: str, config: Config, last_run: int) -> str | None:
        """Return a spec with only the rule of a config, from the latest run up to `last_run` in which that won."""
        rows = self._query(
            "SELECT spec FROM winners WHERE dispatch_key = ? AND config_key = ? AND run <= ? ORDER BY run DESC LIMIT 1",
            dispatch_key,
            config_key(config),
            last_run,
        )
        return rows[0]["spec"] if rows else None

    def variant_flags(self) -> dict[int, list[Flags]]:
        """Return the flags that each run's variants added to its own."""
        found = defaultdict(list)
        for run, flags in self._query("SELECT DISTINCT run, flags FROM variants"):
            found[run].append(tuple(json.loads(flags)))
        return dict(found)

    @contextlib.contextmanager
    def transaction(self, writes: bool = True) -> Iterator[sqlite3.Connection]:
        """Lend the connection for one transaction, in which no other run changes the store."""
        with self.errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield self._db

    def rows(self, sql: str, *values: object) -> Iterator[sqlite3.Row]:
        """Yield a query's rows one at a time. An error names this store, even inside another's transaction."""
        with self.errors():
            # `yield from` would close the cursor when this is collected, which fails once the store is closed.
            for row in self._db.execute(sql, values):  # noqa: UP028
                yield row

    def compact(self) -> None:
        """Give the space of deleted rows back to the file system."""
        self._query("VACUUM")

    def _check_or_create(self, read_only: bool) -> None:
        def identity() -> tuple[int, int, int]:
            queries = ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
            application, version, objects = (self._query(query)[0][0] for query in queries)
            return application, version, objects

        if identity() == (0, 0, 0) and not read_only:
            with self.transaction():
                if identity() == (0, 0, 0):  # Another run may have been first.
                    for statement in CREATE:
                        self._db.execute(statement)
        application, version, _ = identity()
        if application != APPLICATION_ID or version < 1:
            raise InputError(f"{self.path} is not a specmgr results store; {self._advice}")
        if version > VERSION:
            raise InputError(
                f"{self.path} was written by a newer specmgr (format {version}; this one reads {VERSION}). "
                f"Upgrade specmgr, or {self._advice}"
            )
        if (verdict := self._query("PRAGMA quick_check(1)")[0][0]) != "ok":
            raise self._damaged(verdict)
        if version < VERSION:
            self._migrate(in_memory=read_only)

    def _migrate(self, in_memory: bool) -> None:
        """Bring the store to this format, whole or not at all. A reader migrates a copy, and leaves the file alone."""
        if in_memory:
            with contextlib.closing(self._db) as file, self.errors():
                file.backup(copy := sqlite3.connect(":memory:", isolation_level=None))
            self._db, copy.row_factory = copy, sqlite3.Row
        with self.transaction():
            found = self._query("PRAGMA user_version")[0][0]  # Another run may have been first.
            if found < VERSION and not in_memory:
                self._keep_copy(found)
            for version in range(found, VERSION):
                for statement in MIGRATIONS[version]:
                    self._db.execute(statement)
            self._db.execute(f"PRAGMA user_version = {VERSION}")

    def _keep_copy(self, version: int) -> None:
        """Copy the file for older releases, which refuse the new format. No other run writes to it meanwhile."""
        copy = unused_name(self.path.with_name(f"{self.path.name}.format{version}"))
        try:
            with (
                contextlib.closing(sqlite3.connect(self.path)) as old,
                contextlib.closing(sqlite3.connect(copy)) as new,
            ):
                shutil.copymode(self.path, copy)
                old.backup(new)
        except (OSError, sqlite3.Error) as error:
            copy.unlink(missing_ok=True)
            raise SpecmgrError(
                f"cannot keep a copy of {self.path} before changing its format: {error}"
            ) from error

    def _query(self, sql: str, *values: object) -> list[sqlite3.Row]:
        with self.errors():
            return self._db.execute(sql, values).fetchall()

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Report SQLite's errors as this store's."""
        try:
            yield
        except sqlite3.OperationalError as error:
            raise SpecmgrError(
                f"cannot use the results store {self.path}: {error}. "
                "The trials in it are kept, and the same command will resume from them."
            ) from error
        except sqlite3.DatabaseError as error:
            raise self._damaged(str(error)) from error

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"the results store {self.path} is damaged ({' '.join(cause.split())}), and has been left as it is. "
            f"Move it away, or {self._advice}"
        )


def _read_knobs(text: str) -> Knobs:
    return knobs_from_json(json.loads(text))


def _read_trial(row: sqlite3.Row, name: str) -> Trial:
    config = Config(row["config"], _read_knobs(row["knobs"]), row["generator"])
    resources = Resources(row["registers"], row["spill_bytes"], row["shared_bytes"])
    details = ("status", "median_us", "samples", "message", "compile_s", "device", "limit_s", "default_us")
    fields = {key: row[key] for key in details}
    return Trial(name, config, resources=resources, transient=bool(row["transient"]), **fields)
