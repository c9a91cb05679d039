"""Show that a rule matches the op that it describes, and that the op compiles with its config."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from specmgr.compiler.session import Compiler
from specmgr.compiler.target import Chip, Target, start_compiler
from specmgr.errors import CompileError, InputError, WorkerCrashedError, WorkerTimeoutError
from specmgr.files import Source
from specmgr.frontend.model import dispatch_sources
from specmgr.records import Flags
from specmgr.specs.apply import configure
from specmgr.upgrade.samples import Sample
from specmgr.worker import Worker

TIMEOUT_S = 120.0

_TESTS_PER_WORKER = 8
_MAX_WORKERS = 8


@dataclass(frozen=True)
class RuleTest:
    """One rule, and a sample op to try it on."""

    spec: str
    """A spec that holds just the rule."""
    sample: Sample
    implied: str | None
    instructions: frozenset[str]
    understood: bool
    """Whether the sample meets every condition of the matcher, so that a miss is the rule's fault."""


@dataclass(frozen=True)
class RuleTestResult:
    """Whether a rule matched its sample and compiled."""

    outcome: Literal["proved", "unproved", "dead"]
    reason: str


def run_rule_tests(
    tests: Iterable[tuple[RuleTest, Target]], flags: Flags, jobs: int | None
) -> dict[tuple[RuleTest, Target], RuleTestResult]:
    """Run each distinct trial once, with a compiler for each target on each of `jobs` threads."""
    distinct = list(dict.fromkeys(tests))
    threads = jobs or min(os.cpu_count() or 1, _MAX_WORKERS, 1 + len(distinct) // _TESTS_PER_WORKER)
    compilers: dict[tuple[int, Target], tuple[Worker[Compiler], Chip]] = {}

    def run(job: tuple[RuleTest, Target]) -> RuleTestResult:
        test, target = job
        if (key := (threading.get_ident(), target)) not in compilers:
            compilers[key] = start_compiler(target, flags)
        return run_rule_test(*compilers[key], test, target)

    pool = ThreadPoolExecutor(threads)
    try:
        return dict(zip(distinct, pool.map(run, distinct), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker, _ in list(compilers.values()):
            worker.close()


def run_rule_test(worker: Worker[Compiler], chip: Chip, test: RuleTest, target: Target) -> RuleTestResult:
    if missing := test.instructions - {mma.name for mma in chip.mmas}:
        return RuleTestResult("dead", f"{chip.arch} has no instruction {min(missing)}")
    op = test.sample.op
    for model, where in (
        (test.sample.alone, ""),
        (test.sample.pinned, ", in a dispatch that keeps its shape"),
    ):
        try:
            if worker.call(_compile, model, test.spec, timeout_s=TIMEOUT_S):
                return RuleTestResult("proved", f"matches and compiles for {target.name} on its {op}{where}")
        except WorkerTimeoutError:
            return RuleTestResult("unproved", f"compiling its {op} took over {TIMEOUT_S:g} s")
        except (CompileError, InputError, WorkerCrashedError) as error:
            try:
                worker.call(_compile, model, None, timeout_s=TIMEOUT_S)
            except (CompileError, InputError, WorkerCrashedError, WorkerTimeoutError) as other:
                return RuleTestResult(
                    "unproved", f"its {op} does not compile even with no spec: {_cause(other)}"
                )
            return RuleTestResult(
                "dead", f"its config does not compile for {target.name} on its {op}: {_cause(error)}"
            )
    if test.understood:
        return RuleTestResult("dead", f"it does not match its own {op}, as IREE now shows that to a spec")
    return RuleTestResult("unproved", f"it asks for more than a lone {op} has; --model can prove it")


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
