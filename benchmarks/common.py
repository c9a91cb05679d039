"""What the benchmarks share."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from specmgr.core.records import Annotation, Config, Dispatch
from specmgr.generators.base import TunedRule
from specmgr.generators.rules import emit_spec
from specmgr.iree.knobs import annotated
from specmgr.iree.target import Chip, Target, start_compiler
from specmgr.measure.evaluator import Evaluator
from specmgr.model.extract import Lowering, Selection, lower_model
from specmgr.model.open import open_model
from specmgr.options import Options
from specmgr.specs.matcher import DispatchSignature, Matcher
from specmgr.store import Store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.store.run_log import RunLog
from specmgr.tuning.scheduler import Scheduler
from specmgr.tuning.task import Task

KERNELS = Path(__file__).parent / "kernels"
SPACES = Path(__file__).parent / "spaces"
WIDE_SPACES = SPACES / "wide"
SPECMGR = (sys.executable, "-m", "specmgr")


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def read(model: Path, target: str, flags: Sequence[str] = ()) -> tuple[Lowering, Chip]:
    worker, chip = start_compiler(Target.parse(target), tuple(flags))
    with worker, scratch() as folder:
        selection = Selection(assume_sizes=True)
        return worker.call(lower_model, open_model(model), chip, selection, folder / "model"), chip


def main_dispatch(dispatches: Sequence[Dispatch]) -> Dispatch:
    """Return the dispatch that a kernel's recorded space is for, and not one that pads or transposes for it."""
    return max(dispatches, key=lambda d: (bool(d.op.reductions), d.calls))


def spec_for(dispatch: Dispatch, config: Config) -> str:
    matcher = Matcher.for_op(dispatch.op) or Matcher(dispatch=DispatchSignature.of(dispatch))
    return emit_spec([TunedRule(dispatch, matcher, config)])


def scheduler_for(tasks: Sequence[Task], evaluator: Evaluator, store: Store, options: Options) -> Scheduler:
    cache, log = (
        TrialCache(store, Conditions({"seed": options.seed}), options),
        RunLog(store, "", time.monotonic()),
    )
    cache.record_dispatches(log, [])
    scheduler = Scheduler(evaluator, cache, log, options)
    scheduler.focus(map(scheduler.add, tasks))
    return scheduler


def search(scheduler: Scheduler, goes_on: Callable[[], bool] = lambda: True) -> None:
    while goes_on() and scheduler.step():
        pass
    scheduler.finish()


def best_known() -> dict[str, dict]:
    return {entry["kernel"]: entry for entry in json.loads((KERNELS / "best_known.json").read_text())}


def write_best_known_spec(kernel: str, path: Path) -> Path:
    entry = best_known()[kernel]
    [dispatch] = read(KERNELS / f"{kernel}.mlir", entry["target"])[0].dispatches
    extra = [Annotation(dispatch.root or 0, k, entry[k]) for k in ("decomposition_config",) if k in entry]
    path.write_text(spec_for(dispatch, annotated(Config(entry["compilation_info"]), *extra)))
    return path


def matmul(m: int, n: int, k: int) -> str:
    lhs, rhs, out = f"tensor<{m}x{k}xf16>", f"tensor<{k}x{n}xf16>", f"tensor<{m}x{n}xf32>"
    return f"""func.func @main(%a: {lhs}, %b: {rhs}) -> {out} {{
  %zeros = arith.constant dense<0.0> : {out}
  %c = linalg.matmul ins(%a, %b : {lhs}, {rhs}) outs(%zeros : {out}) -> {out}
  return %c : {out}
}}"""


def run_watching_memory(arguments: Sequence[object]) -> tuple[dict, int]:
    """Run specmgr, and return its JSON and the peak of the resident memory of all of its processes."""
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(
            [*SPECMGR, *map(str, arguments), "--json"], stdout=output, stderr=subprocess.DEVNULL
        )
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                # A child that has just been forked would count its parent's memory again.
                family = [process, *process.children()]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        output.seek(0)
        return json.load(output), peak
