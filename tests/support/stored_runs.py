"""Made-up runs in a results store."""

import contextlib
import dataclasses
import json
import re
import sqlite3

from specmgr.bench import Timing
from specmgr.commands.report import report
from specmgr.core.records import DEFAULT, Resources, Trial
from specmgr.iree.knobs import gpu_config
from specmgr.results import DispatchResult, ModelResult, SearchResult, TuneResult
from specmgr.store import Store
from specmgr.store.run_log import RunLog

from support.paths import ROOT

HOSTILE = "</script><img src=x onerror=alert(1)><b>&amp;%{x}$data"
SETUP = {
    "compiler": "3.14.0",
    "target": "gfx942",
    "arch": "gfx942",
    "flags": [],
    "device": "Test GPU",
    "timing": dataclasses.asdict(Timing()),
}


def rows_config(rows, depth=1):
    tiles = {"workgroup": (rows, 64, 0), "reduction": (0, 0, depth)}
    return gpu_config({"pipeline": "TileAndFuse", "threads": 256, "subgroup_size": 64, **tiles})


def searched(name, timed=12):
    """The default takes 100 us, and the best candidate, which comes fourth, takes 40 us."""
    trials = [Trial(name, DEFAULT, "ok", 100.0, resources=Resources(64, 0))]
    for number in range(timed):
        rows, time_us = [(16, 200.0), (32, 120.0), (64, 80.0), (128, 40.0)][number % 4]
        resources = Resources(rows, 16 * (rows == 128))
        trials.append(
            Trial(name, rows_config(rows, number + 1), "ok", time_us + number // 4 / 100, 9, resources)
        )
    return [
        *trials,
        Trial(name, rows_config(1), "compile_error", message="it uses 70000 bytes of shared memory"),
        Trial(name, rows_config(2), "compile_error", message="it uses 90000 bytes of shared memory"),
        Trial(name, rows_config(3), "wrong_result", message=f"@{name} differs"),
    ]


def add_run(db, trials, ends=True, reused=0, model="model.mlir", version="", changes=None):
    """`trials` has a list for each dispatch's name. Each trial ends a second after the one before.

    `version` is that of IREE's generator, and `changes` are to the whole model's result.
    """
    with Store(db) as store:
        listed = [
            {"name": n, "kind": "contraction", "calls": 3, "key": n, "default": rows_config(8).text}
            for n in trials
        ]
        store.set_dispatches(run := store.begin_run(model, SETUP), listed)
        rows = [(name, name, trial) for name, own in trials.items() for trial in own]
        for second, row in enumerate(rows[:8], 1):
            store.add(run, second, [row], {"iree": version})
        store.add(run, 9, rows[8:], {"iree": version})
        won = {"baseline_us": 102.0, "best_us": 51.0, "config": rows_config(128, 4).text, "reused": reused}
        dispatches = tuple(
            DispatchResult(name, "contraction", 3, "improved", trials={"ok": len(own) + reused}, **won)
            for name, own in trials.items()
        )
        search = SearchResult("guided", "guided")
        whole = ModelResult(400.0, 250.0, 1.59, "faster", **changes or {"outputs_match": True})
        result = TuneResult("spec.mlir", None, "gfx942", "Test GPU", 12.0, search, whole, dispatches)
        if ends:
            store.end_run(run, dataclasses.asdict(result))
    return run


def begin_run(store, cache, dispatches, model="model"):
    cache.record_dispatches(log := RunLog(store, model, 0.0), dispatches)
    return log


def figures(db, **options):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', report(db, **options))[1])


def from_fixture(tmp_path, version=1):
    """`version` is a format, or the rest of a name in tests/stores."""
    with contextlib.closing(sqlite3.connect(tmp_path / "trials.db")) as connection:
        connection.executescript((ROOT / f"tests/stores/format{version}.sql").read_text())
    return tmp_path / "trials.db"
