"""Time a kernel with AMD's profiler, which has to start the process that it watches: this module."""

import contextlib
import csv
import os
import pickle
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from specmgr.bench import Timer, Timing
from specmgr.core.errors import DeviceError, InputError
from specmgr.core.records import Artifact, Dispatch
from specmgr.devices import open_device, rocm
from specmgr.devices.gpu import FLUSH_KERNEL
from specmgr.measure.buffers import Buffers

# The runtime fills and copies buffers with kernels of its own, and we flush caches with one.
_NOT_THE_CANDIDATE = ("__amd_rocclr_", FLUSH_KERNEL)
_LAUNCHES = 50
_COUNTER = "LDSBankConflict"


@dataclass(frozen=True)
class ProfilerJob:
    """What the profiled process launches."""

    ordinal: int
    timing: Timing
    dispatch: Dispatch
    artifact: Artifact


def find_profiler() -> str:
    if (found := rocm.find_tool("rocprofv3")) is None:
        raise InputError(
            "--timer rocprof needs rocprofv3, which is neither in ROCm's bin folder nor on the PATH; "
            "install rocprofiler-sdk, of ROCm 6.2 or later"
        )
    return found


def kernel_time_us(job: ProfilerJob) -> float | None:
    """Sum the mean times of the candidate's kernels. Return None if the profiler saw none of them."""
    with tempfile.TemporaryDirectory(prefix="specmgr-") as folder:
        _profile(job, folder, "--kernel-trace")
        rows = _query(folder, "SELECT name, duration FROM kernels") or [
            (row["Kernel_Name"], int(row["End_Timestamp"]) - int(row["Start_Timestamp"]))
            for row in _csv_rows(folder, "kernel_trace")
        ]
    means_ns = _mean_of_each_kernel(rows)
    return sum(means_ns) / 1000 if means_ns else None


def bank_conflicts(job: ProfilerJob) -> float | None:
    """Return the percentage of the time that bank conflicts stall LDS, or None on a chip without that counter.

    It takes a run of its own, since counting slows a kernel.
    """
    with tempfile.TemporaryDirectory(prefix="specmgr-") as folder:
        # Every release reads counters from a file, while ROCm 6.2 has no --pmc.
        (wanted := Path(folder, "counters.txt")).write_text(f"pmc: {_COUNTER}\n")
        try:
            _profile(job, folder, "-i", str(wanted))
            rows = _counter_rows(folder) or [
                (row["Kernel_Name"], float(row["Counter_Value"]))
                for row in _csv_rows(folder, "counter_collection")
            ]
        except DeviceError:
            return None
    percentages = _mean_of_each_kernel(rows)
    return statistics.fmean(percentages) if percentages else None


def _profile(job: ProfilerJob, folder: str, *options: str) -> None:
    """Have the profiler write its default format: CSV up to ROCm 6.4, and then SQLite, with CSV deprecated."""
    done = subprocess.run(
        [find_profiler(), *options, "-d", folder, "-o", "results", "--", sys.executable, "-m", __name__],
        input=pickle.dumps(job),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode:
        raise DeviceError(f"rocprofv3 failed: {done.stderr.decode(errors='replace').strip()[-500:]}")


def _query(folder: str, query: str) -> list[tuple[str, float]]:
    rows = []
    for file in Path(folder).rglob("*_results.db"):
        try:
            with contextlib.closing(sqlite3.connect(file)) as database:
                rows += database.execute(query).fetchall()
        except sqlite3.Error as error:
            raise DeviceError(f"cannot read the database that rocprofv3 wrote: {error}") from error
    return rows


def _counter_rows(folder: str) -> list[tuple[str, float]]:
    try:
        return _query(folder, "SELECT kernel_name, value FROM counters_collection")
    except DeviceError:  # Another schema of rocpd has this view in its place.
        return _query(folder, "SELECT name, pmc_value FROM kernel_pmc_events")


def _csv_rows(folder: str, table: str) -> list[dict[str, str]]:
    files = Path(folder).rglob(f"results_{table}.csv")
    return [row for file in files for row in csv.DictReader(file.read_text().splitlines())]


def _mean_of_each_kernel(rows: Iterable[tuple[str, float]]) -> list[float]:
    values = defaultdict(list)
    for name, value in rows:
        if not name.startswith(_NOT_THE_CANDIDATE):
            values[name].append(value)
    return [statistics.fmean(own) for own in values.values()]


def _launch(job: ProfilerJob) -> None:
    device = open_device("hip", job.ordinal, flushes=job.timing.flush != "none")
    buffers = Buffers(device, job.dispatch)
    buffers.fill_inputs()
    buffers.reset_outputs()
    with buffers.load(job.artifact) as run:
        # The profiler averages over every launch, so all of them follow a flush.
        Timer(device, job.timing).sample(run, _LAUNCHES)


if __name__ == "__main__":
    _launch(pickle.load(sys.stdin.buffer))
