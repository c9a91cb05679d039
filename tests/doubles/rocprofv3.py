"""Stands in for rocprofv3: it runs the command, and reports the kernels that the HIP double saw.

A candidate takes 6 and 8 us in turn, and bank conflicts stall it 12% of the time. DOUBLE_ROCM picks the release whose
options and files it has: 6.2 has no --pmc and writes CSV, and 7.0 writes a rocpd database unless it is told otherwise.
`next` is 7.0 with another view of the counters.
With DOUBLE_PROFILER=blind, only other kernels are seen, and there is no counter.
"""

import argparse
import contextlib
import csv
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

release = os.environ.get("DOUBLE_ROCM", "7.0")
is_new = release != "6.2"
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--kernel-trace", action="store_true")
parser.add_argument("-i", "--input", type=Path)
parser.add_argument("-d", "--output-directory", type=Path)
parser.add_argument("-o", "--output-file")
parser.add_argument("--output-format", default="rocpd" if is_new else "csv")
split = sys.argv.index("--")
options = parser.parse_args(sys.argv[1:split])
if is_new and options.output_format == "csv":
    sys.exit("direct CSV output is deprecated")

folder, counters = options.output_directory, []
if options.input:
    assert options.input.suffix == ".txt"
    counters = options.input.read_text().partition("pmc:")[2].split()
    (folder := folder / "pmc_1").mkdir()
blind = os.environ.get("DOUBLE_PROFILER") == "blind"
if counters and (blind or counters != ["LDSBankConflict"]):
    sys.exit(f"there is no counter {counters} on this chip")

subprocess.run(sys.argv[split + 1 :], env=os.environ | {"DOUBLE_LOG": str(folder / "log")}, check=True)
calls = [line.split() for line in (folder / "log").read_text().splitlines()]
names = {call[3] for call in calls if call[2] == "launch"} | {"__amd_rocclr_fillBufferAligned"}
seen = [(f"{name}.kd", name.startswith("main")) for name in names if not (blind and name.startswith("main"))]
traced = [(name, 100, 100 + (ns if ours else 50000)) for name, ours in seen for ns in (6000, 8000)]
traced *= options.kernel_trace
counted = [(name, counter, 12 if ours else 99) for name, ours in seen for counter in counters]

if options.output_format == "rocpd":
    with (
        contextlib.closing(sqlite3.connect(folder / f"{options.output_file}_results.db")) as database,
        database,
    ):
        database.execute("CREATE TABLE kernels (name, start, end, duration AS (end - start))")
        view, columns = ("counters_collection", "kernel_name, counter_name, value")
        if release == "next":
            view, columns = ("kernel_pmc_events", "name, pmc_name, pmc_value")
        database.execute(f"CREATE TABLE {view} ({columns})")
        database.executemany("INSERT INTO kernels VALUES (?, ?, ?)", traced)
        database.executemany(f"INSERT INTO {view} VALUES (?, ?, ?)", counted)
else:
    tables = {
        "kernel_trace": (("Kernel_Name", "Start_Timestamp", "End_Timestamp"), traced),
        "counter_collection": (("Kernel_Name", "Counter_Name", "Counter_Value"), counted),
    }
    for table, (header, rows) in tables.items():
        if rows:
            with (folder / f"{options.output_file}_{table}.csv").open("w") as file:
                csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([header, *rows])
