"""A kernel for whole runs on the HIP double, where a smaller workgroup is faster, so the winner is known."""

import contextlib
import re
import shlex
import sqlite3
import subprocess
import sys
import time

import psutil

from specmgr.generators.rules import emit_spec

from support.models import matmul, tasks, write
from support.paths import TOOLS

KERNEL = matmul(512, 512, 256)
DEFAULT_THREADS = 256
# The default is then several times slower than any candidate. A busy machine can add a few milliseconds to every
# launch, so a test that needs a winner also needs a kernel whose default takes much longer than that.
SLOW_DEFAULT = ("--iree-llvmcpu-distribution-size=1",)


def without_its_weights():
    """Return the kernel with a constant whose data was stripped. Its dispatch compiles, but the model does not."""
    rhs = "tensor<256x512xf16>"
    head, brace, body = KERNEL.replace(f", %b: {rhs})", ")", 1).partition("{\n")
    return f"{head}{brace}%b = arith.constant dense_resource<absent> : {rhs}\n{body}"


def threads(config):
    return int(re.search(r"workgroup_size = \[(\d+)", config)[1])


def spec_with(text, count, target="gfx942"):
    [task] = tasks(text, target)
    tiling = next(t for t in task.space.tilings if t["threads"] == count)
    return emit_spec([task.rule(task.space.config(tiling))]).replace("match_main", f"old{count}")


def stock(*arguments, folder=None):
    """Run one of IREE's own tools, and return what it prints."""
    done = subprocess.run(arguments, cwd=folder, env=TOOLS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def configured(command, folder=None):
    """Run a command that `tune` printed, as far as the configs of the dispatches."""
    return stock(*shlex.split(command)[:-2], "--compile-to=executable-configurations", folder=folder)


def wait_for(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.04)
    return False


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def stored(db):
    if not db.exists():
        return set()
    with contextlib.closing(sqlite3.connect(db)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        tables = connection.execute("SELECT name FROM sqlite_master").fetchall()
        query = "SELECT id, config_key, run, status FROM trials WHERE config != ''"
        return set(connection.execute(query)) if tables else set()


def start(tmp_path, *arguments, **options):
    """Start `specmgr tune` on the kernel, in a folder that also gets its store."""
    command = [sys.executable, "-m", "specmgr", "tune", write(tmp_path, KERNEL), "--db", "trials.db"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen([*command, "--rep", "10", "-j1", *arguments], cwd=tmp_path, **streams | options)
