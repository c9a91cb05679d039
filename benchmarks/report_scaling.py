"""Time `specmgr report` on a store of made-up trials, and the page in Chromium if that is on the PATH."""

import argparse
import dataclasses
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

from specmgr.bench import Timing
from specmgr.commands.report import report
from specmgr.core.records import DEFAULT, Resources, Trial
from specmgr.iree.knobs import gpu_config
from specmgr.store import Store

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


def made_up_trial(name: str, number: int, chance: random.Random) -> Trial:
    rows, columns, depth = (chance.choice([16, 32, 64, 128, 256]) for _ in range(3))
    config = gpu_config(
        {
            "pipeline": "TileAndFuse",
            "workgroup": (rows, columns, 0),
            "reduction": (0, 0, depth),
            "subgroup": (number, 1, 0),  # It makes each config a new one.
            "threads": chance.choice([64, 128, 256]),
            "subgroup_size": 64,
        }
    )
    if chance.random() < 0.1:
        return Trial(name, config, "compile_error", message=f"it uses {rows * depth} bytes of shared memory")
    resources = Resources(32 + rows * columns // 256, max(rows * columns // 256 - 200, 0))
    return Trial(name, config, "ok", (20 + 2000 / rows + depth / 8) * chance.uniform(1, 1.3), 50, resources)


def fill(store: Store, dispatches: int, trials: int) -> None:
    chance, names = random.Random(0), [f"main_dispatch_{number}_matmul" for number in range(dispatches)]
    setup = {"compiler": "none", "target": "none", "arch": "none", "flags": [], "device": "made up"}
    listed = [{"name": name, "kind": "contraction", "calls": 1, "key": name, "default": ""} for name in names]
    run = store.begin_run("made-up.mlir", setup | {"timing": dataclasses.asdict(Timing())})
    store.set_dispatches(run, listed)
    store.add(run, 0.0, [(name, name, Trial(name, DEFAULT, "ok", 80.0)) for name in names], {})
    numbers = range(dispatches, trials)
    for start in range(0, len(numbers), 500):
        batch = [made_up_trial(names[n % dispatches], n, chance) for n in numbers[start : start + 500]]
        store.add(run, start / 100, [(trial.dispatch, trial.dispatch, trial) for trial in batch], {})


def time_page(page_file: Path, chromium: str) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        sandbox = os.geteuid() != 0  # It does not start as root.
        browser = playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_FLAGS, chromium_sandbox=sandbox
        )
        page = browser.new_page()
        started = time.perf_counter()
        page.goto(page_file.as_uri())
        page.wait_for_selector("#progress .point")
        print(f"open in Chromium: {time.perf_counter() - started:.2f} s")
        last = page.locator("#list a").last
        started = time.perf_counter()
        last.click()
        page.wait_for_selector("#list a:last-child[aria-current=true]")
        print(f"choose a dispatch: {time.perf_counter() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--dispatches", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "trials.db")
        with Store(db) as store:
            fill(store, arguments.dispatches, arguments.trials)
        for format in ("html", "csv", "json"):
            started = time.perf_counter()
            size = Path(folder, f"report.{format}").write_bytes(report(db, format=format).encode())
            print(f"{format}: {time.perf_counter() - started:.2f} s, {size / 1e6:.1f} MB", flush=True)
        if chromium := shutil.which("chromium"):
            time_page(Path(folder, "report.html"), chromium)


if __name__ == "__main__":
    main()
