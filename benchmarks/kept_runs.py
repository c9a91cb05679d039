"""Runs of `specmgr tune` from an empty store, kept in a folder so that several benchmarks can use the same ones."""

import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from common import SPECMGR

from specmgr.store import Store


def tune(
    model: Path,
    budget_s: float,
    folder: Path,
    pipeline: bool = False,
    triton: bool = True,
    calls: Sequence[str] = (),
) -> dict:
    """Return the run's JSON with its wall time, its search's and its trials. One that is in the folder is reused.

    The search lasts from the end of the first trial to that of the last.
    """
    options = [*["--pipeline"] * pipeline, *["--no-triton"] * (not triton)]
    kept = folder / f"{model.stem}.{budget_s:g}s{''.join(option[1:] for option in options)}.json"
    if not kept.exists():
        folder.mkdir(parents=True, exist_ok=True)
        db, started = kept.with_suffix(".db"), time.monotonic()
        files = ["--db", db, "--fresh", "-o", kept.with_suffix(".spec.mlir")]
        command = [*SPECMGR, "tune", model, "--budget", f"{budget_s}s", *options, *files]
        command += (f"--call={call}" for call in calls)
        result = json.loads(subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout)
        result["label"] = " ".join([model.stem, f"{budget_s:g}s", *options])
        result["wall_s"] = time.monotonic() - started
        with Store(db, read_only=True) as store:
            keys = {d[key] for d in store.runs()[-1].dispatches for key in ("key", "repaired_key")}
            ends_s = [found.elapsed_s for key in keys for found in store.trials(key, "")]
        kept.write_text(json.dumps(result | {"search_s": max(ends_s) - min(ends_s), "trials": len(ends_s)}))
    return json.loads(kept.read_text())
