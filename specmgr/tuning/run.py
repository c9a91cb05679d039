"""What all the steps of a run share, and what they have found under one set of options."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from specmgr.core.deadline import Deadline
from specmgr.core.files import Source
from specmgr.core.records import DEFAULT, Config, Dispatch
from specmgr.generators import triton
from specmgr.generators.iree import build_space, replacement_for
from specmgr.iree.quirks.miscompiles import is_miscompiled
from specmgr.measure.context import TuneContext
from specmgr.measure.model_bench import ModelBench
from specmgr.measure.protocols import ModelCompiler
from specmgr.model.extract import Lowering
from specmgr.options import UNCHECKED, USUAL_BUDGET_S, Options
from specmgr.results import Phase, PipelineResult, Progress, UnprovedError, WrongDispatchError
from specmgr.specs.build import Build
from specmgr.store import Store
from specmgr.store.cache import Conditions, TrialCache
from specmgr.store.run_log import RunLog
from specmgr.tuning.baseline import DefaultChecks
from specmgr.tuning.earlier import EarlierBuilds, OldSpecs, Rival
from specmgr.tuning.output import Destination, store_path
from specmgr.tuning.plan import Plan, gets_kernel
from specmgr.tuning.policy import POLICY, Policy
from specmgr.tuning.proof import Proof, Repaired
from specmgr.tuning.scheduler import Scheduler
from specmgr.tuning.task import Task, TaskState
from specmgr.tuning.validate import Validation

_log = logging.getLogger(__name__)


@dataclass
class Run:
    """One run of `tune`. With a context that replays, it starts no process."""

    context: TuneContext
    options: Options
    policy: Policy
    deadline: Deadline
    cache: TrialCache
    log: RunLog
    scheduler: Scheduler
    bench: ModelBench
    proof: Proof
    destination: Destination
    earlier: EarlierBuilds
    on_progress: Callable[[Progress], None]
    warnings: list[str] = field(default_factory=list)
    """Those that a user should see before the run ends."""
    _known_repairs: dict[str, Config] = field(default_factory=dict)
    _latest: Progress = field(default_factory=lambda: Progress("reading", 0.0))

    @property
    def uses_triton(self) -> bool:
        return bool(self.options.triton and self.context.target.backend != "cpu" and triton.installed())

    def report(self, phase: Phase, speedup: float | None = None) -> None:
        elapsed_s, trials, warnings = self.deadline.elapsed_s, self.scheduler.ended, tuple(self.warnings)
        if phase != self._latest.phase:
            _log.info("%s begins at %.1f s, after %d trials", phase, elapsed_s, trials)
        self._latest = Progress(phase, elapsed_s, trials, speedup, self.context.product, warnings)
        self.on_progress(self._latest)

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        self.report(self._latest.phase, self._latest.speedup)

    def budget_for_choosing_s(self, dispatches: Iterable[Dispatch], s_per_dispatch: float) -> float:
        """Return the least budget whose time for choosing allows a step that takes a builder so long a dispatch."""
        called = sum(bool(dispatch.calls) for dispatch in dispatches)
        return called * s_per_dispatch / len(self.context.evaluator.builders) / self.policy.improving_end

    def baseline_config(self, dispatch: Dispatch) -> Config:
        """Return the baseline that the run now has for a dispatch's kernel, in whichever lowering it found that."""
        # A task whose default is known to be wrong gets its repair only once that has been checked.
        if (found := self.scheduler.latest_like(dispatch)) and (
            found[1].baseline.is_repair or not self.context.device
        ):
            return found[1].baseline.config
        if not is_miscompiled(dispatch, self.context.chip, dispatch.default):
            return DEFAULT
        if dispatch.id not in self._known_repairs:
            space = build_space(dispatch, self.context.chip)
            self._known_repairs[dispatch.id] = replacement_for(dispatch, space) if space.tilings else DEFAULT
        return self._known_repairs[dispatch.id]


@dataclass(frozen=True)
class ChosenOptions:
    """The options to tune a model under."""

    build: Build
    baseline: Build
    """Those that it is compared with: the user's own flags, unless the model fails with them."""
    pipeline: PipelineResult | None = None

    def as_own_baseline(self, reason: str) -> "ChosenOptions":
        """Compare the tuned model with the untuned one under the same options, since it fails without them."""
        assert self.pipeline is not None
        tried = (
            one if one.options else replace(one, status="failed", reason=reason)
            for one in self.pipeline.tried
        )
        return ChosenOptions(self.build, self.build, replace(self.pipeline, tried=tuple(tried)))

    def withdrawn(self, reason: str, *, failed: bool) -> "ChosenOptions":
        """Go back to the user's own flags, since the chosen options `failed` the last check, or else were slower."""
        assert self.pipeline is not None
        tried = []
        for one in self.pipeline.tried:
            if one.status == "chosen":
                tried.append(replace(one, status="failed" if failed else "not_faster", reason=reason))
            else:
                tried.append(one if one.options else replace(one, status="chosen", reason=None))
        return ChosenOptions(self.baseline, self.baseline, PipelineResult(None, (), tuple(tried)))


@dataclass
class Tuning:
    """The tuning of a model under one set of options. Each step adds what it has found."""

    chosen: ChosenOptions
    compiler: ModelCompiler
    plan: Plan
    old: OldSpecs
    rivals: Sequence[Rival]
    untuned: Repaired
    states: Sequence[TaskState] = ()
    finished: Sequence[TaskState] = ()
    """Those whose search had nothing more to try."""
    validation: Validation = field(default_factory=Validation)
    own_fault: str | None = None
    """How the model fails under the user's own flags, until the chosen options have been shown to mend that."""
    error: UnprovedError | None = None
    """What ended the steps early."""

    @property
    def lowering(self) -> Lowering:
        return self.compiler.lowering

    @property
    def repaired(self) -> list[Task]:
        """The tasks that need a rule, since their default is wrong."""
        return [*(state.task for state in self.states if state.task.baseline.is_repair), *self.plan.repairs]

    @property
    def why_options_lose(self) -> str | None:
        """Say why the user's own flags are better than the chosen options, if the last check showed that."""
        final, own = self.validation, self.chosen.baseline
        if self.chosen.build == own:
            return None
        if self.error:
            return self.error.fault if isinstance(self.error, WrongDispatchError) else None
        if final.unsound:
            return final.unsound
        if final.beaten_by:
            is_own = final.beaten_by.build.untuned == own
            return (
                f"the whole model was faster with {final.beaten_by.name} and no options" if is_own else None
            )
        return "the whole model was slower with them" if final.loses_to_baseline else None


@contextlib.contextmanager
def open_run(
    context: TuneContext,
    options: Options,
    specs: Sequence[Source],
    deadline: Deadline,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    policy: Policy = POLICY,
) -> Iterator[Run]:
    destination = Destination(context, options)
    earlier = EarlierBuilds(context, destination if context.device else None, specs)
    with Store(Path(":memory:") if options.dry_run else store_path(options)) as store:
        conditions = Conditions.of(
            context.target, context.chip, context.flags, context.device, options.timing
        )
        cache = TrialCache(store, conditions, options)
        log = RunLog(store, context.source.name, deadline.started)
        checks = (
            DefaultChecks(context.evaluator, context.reference_of, context.chip) if context.device else None
        )
        scheduler = Scheduler(context.evaluator, cache, log, options, checks, policy)
        bench = ModelBench(context, lambda dispatch: gets_kernel(dispatch, context.chip, options))
        whole_on_cpu_s = policy.whole_on_cpu * min(deadline.limit_s, USUAL_BUDGET_S)
        yield Run(
            context,
            options,
            policy,
            deadline,
            cache,
            log,
            scheduler,
            bench,
            Proof(context, bench, scheduler, whole_on_cpu_s, UNCHECKED in options.allow),
            destination,
            earlier,
            on_progress,
        )


def how_to_mend(pipeline: PipelineResult | None) -> str:
    """Say what to do about a model that fails untuned."""
    if pipeline is None:
        return "Add --pipeline to look for compiler options under which it works"
    if any(variant.status == "not_reached" for variant in pipeline.tried):
        return "There was no time to try all compiler options on it, so run again with a larger --budget"
    return "No option that was tried mends it, so change the model or your compiler flags"
