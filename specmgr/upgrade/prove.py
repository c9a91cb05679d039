"""Show that a rule matches the op that it describes, and that the op compiles with its config."""

import os
import re
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from specmgr.compiler import Compiler
from specmgr.errors import CompileError, InputError, WorkerCrashedError, WorkerTimeoutError
from specmgr.files import Source
from specmgr.materialize import dispatch_sources
from specmgr.model import start_compiler
from specmgr.specs.trace import configure
from specmgr.target import Chip, Target
from specmgr.upgrade.samples import Sample
from specmgr.worker import Worker

TIMEOUT_S = 120.0

_TRIALS_PER_WORKER = 8
_MAX_WORKERS = 8
# The first chip that fits is the one that a rule is taken to be for, when nobody says.
_HOME_TARGETS = {
    r"#iree_cpu\.": "cpu",
    r"<NV_": "sm_80",
    r"<WMMAR3_": "gfx1100",
    r"<WMMAR4_": "gfx1201",
    r"<WMMA_": "gfx1250",
    r"<MFMA_(?:F32_(?:16x16x32|32x32x16)_B?F16|I32_(?:16x16x64|32x32x32)_I8)\b": "gfx950",
    r"<MFMA_\w+_F8(?:E5M2|E4M3FN)\b": "gfx950",
    r"#iree_gpu\.pipeline<": "gfx942",
}


@dataclass(frozen=True)
class Trial:
    spec: str
    """A spec that holds just the rule."""
    sample: Sample
    home: str | None
    understood: bool
    """Whether the sample meets every condition of the matcher, so that a miss is the rule's fault."""


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["proved", "unproved", "dead"]
    reason: str


def home_target(spec: str) -> str | None:
    """Return the target that a spec's instructions or pipeline imply."""
    return next((name for pattern, name in _HOME_TARGETS.items() if re.search(pattern, spec)), None)


def prove_all(
    trials: Iterable[tuple[Trial, Target]], flags: tuple[str, ...], jobs: int | None
) -> dict[tuple[Trial, Target], Verdict]:
    """Run each distinct trial once, with a compiler for each target on each of `jobs` threads."""
    distinct = list(dict.fromkeys(trials))
    threads = jobs or min(os.cpu_count() or 1, _MAX_WORKERS, 1 + len(distinct) // _TRIALS_PER_WORKER)
    compilers: dict[tuple[int, Target], tuple[Worker[Compiler], Chip]] = {}

    def run(job: tuple[Trial, Target]) -> Verdict:
        trial, target = job
        if (key := (threading.get_ident(), target)) not in compilers:
            compilers[key] = start_compiler(target, flags)
        return prove(*compilers[key], trial, target)

    pool = ThreadPoolExecutor(threads)
    try:
        return dict(zip(distinct, pool.map(run, distinct), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker, _ in list(compilers.values()):
            worker.close()


def prove(worker: Worker[Compiler], chip: Chip, trial: Trial, target: Target) -> Verdict:
    if missing := set(re.findall(r"mma_layout<(\w+)", trial.spec)) - {mma.name for mma in chip.mmas}:
        return Verdict("dead", f"{chip.arch} has no instruction {min(missing)}")
    op = trial.sample.op
    for model, where in (
        (trial.sample.alone, ""),
        (trial.sample.pinned, ", in a dispatch that keeps its shape"),
    ):
        try:
            if worker.call(_compile, model, trial.spec, timeout_s=TIMEOUT_S):
                return Verdict("proved", f"matches and compiles for {target.name} on its {op}{where}")
        except WorkerTimeoutError:
            return Verdict("unproved", f"compiling its {op} took over {TIMEOUT_S:g} s")
        except (CompileError, InputError, WorkerCrashedError) as error:
            try:
                worker.call(_compile, model, None, timeout_s=TIMEOUT_S)
            except (CompileError, InputError, WorkerCrashedError, WorkerTimeoutError) as other:
                return Verdict("unproved", f"its {op} does not compile even with no spec: {_cause(other)}")
            return Verdict(
                "dead", f"its config does not compile for {target.name} on its {op}: {_cause(error)}"
            )
    if trial.understood:
        return Verdict("dead", f"it does not match its own {op}, as IREE now shows that to a spec")
    return Verdict("unproved", f"it asks for more than a lone {op} has; --model can prove it")


def _compile(compiler: Compiler, model: str, spec: str | None) -> bool:
    """Compile the model, unless the spec's rule does not match it."""
    module = dispatch_sources(compiler, Source("<sample>", model.encode()))
    try:
        choices = configure(compiler, module, [Source("<rule>", spec.encode())] if spec else [])
        if spec and not any(choice.chosen_by == "rule" for choice in choices):
            return False
        compiler.run(module, start="executable-configurations")
        return True
    finally:
        module.erase()


def _cause(error: Exception) -> str:
    if isinstance(error, WorkerCrashedError):
        return f"the compiler crashed ({str(error).partition(':')[0]})"
    message = error.first.message if isinstance(error, CompileError) else str(error)
    return message.strip().partition("\n")[0][:200]
