"""Stands in for rocprofv3: it runs the command, and reports the kernels that the HIP double saw.

A candidate takes 7 us and has 3 bank conflicts. With DOUBLE_PROFILER=blind, only other kernels are seen.
"""

import os
import subprocess
import sys
from pathlib import Path

split = sys.argv.index("--")
options = sys.argv[1:split]
folder = Path(options[options.index("-d") + 1])
blind = os.environ.get("DOUBLE_PROFILER") == "blind"
if blind and "--pmc" in options:
    sys.exit("there is no counter LDSBankConflict on this chip")

subprocess.run(sys.argv[split + 1 :], env=os.environ | {"DOUBLE_LOG": str(folder / "log")}, check=True)
calls = [line.split() for line in (folder / "log").read_text().splitlines()]
names = {call[3] for call in calls if call[2] == "launch"} | {"__amd_rocclr_fillBufferAligned"}
rows = [(name, name.startswith("main")) for name in names if not (blind and name.startswith("main"))]
if "--pmc" in options:
    lines = [
        f'"{name}","{counter}",{3 if ours and counter[0] == "L" else 99}'
        for name, ours in rows
        for counter in ("LDSBankConflict", "Other")
    ]
    (folder / "results_counter_collection.csv").write_text(
        "\n".join(["Kernel_Name,Counter_Name,Counter_Value", *lines])
    )
else:
    lines = [f'"{name}",{7000 if ours else 50000}' for name, ours in rows]
    (folder / "results_kernel_stats.csv").write_text("\n".join(["Name,AverageNs", *lines]))
