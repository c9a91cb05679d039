"""Compile the whole models that the tuned one is compared with: the baseline, and the one with the old specs."""

import concurrent.futures
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from specmgr.core.errors import LoweringError, one_line
from specmgr.core.files import Source
from specmgr.core.records import Flags
from specmgr.core.worker import in_background
from specmgr.measure.context import TuneContext
from specmgr.measure.protocols import Expected, ModelBuild
from specmgr.tuning.rules import repair_spec
from specmgr.tuning.task import Task


@dataclass(frozen=True)
class OtherBuilds:
    """Models that were compiled under other options, and that take the place of this lowering's own."""

    baseline: ModelBuild | None = None
    """Under the user's own flags."""
    rival: ModelBuild | None = None
    """What the user had before this run."""
    rival_name: str = ""


class ModelBuilds:
    """Makes each build once: when it is first needed or, where that disturbs no timing, during the search."""

    def __init__(
        self, context: TuneContext, rivals: Sequence[Source] = (), others: OtherBuilds | None = None
    ) -> None:
        self._compiler, self._others = context.compiler, others or OtherBuilds()
        self.set_rivals(rivals)
        self._baseline_spec: str | None = None
        self._repairs: Expected = ()
        self._builds: dict[str | None, Future[ModelBuild]] = {}

    @property
    def finished(self) -> int:
        """How many of the baseline and the rival have been built."""
        own = (self._builds.get(spec) for spec in self._needed())
        return (
            bool(self._others.baseline)
            + bool(self._others.rival)
            + sum(build.done() for build in own if build)
        )

    @property
    def rival_name(self) -> str:
        """It is empty if there is no rival."""
        return self._others.rival_name or " and ".join(source.name for source in self._rivals)

    def set_rivals(self, specs: Sequence[Source]) -> None:
        self._rivals = specs
        self.rival_spec = self._compiler.link(None, specs) if specs else None

    def set_repairs(self, tasks: Sequence[Task]) -> None:
        """Give the baseline the repairs of these tasks."""
        self._baseline_spec = repair_spec(tasks)
        self._repairs = [(member, task.repair) for task in tasks if task.repair for member in task.members]

    def start(self, after: Future[Any] | None = None) -> None:
        """Start both builds, once the compiler has done the more urgent work of `after`."""
        for spec, expected in self._needed().items():
            after = self._start(spec, expected, after)

    def baseline(self) -> ModelBuild:
        return self._others.baseline or self._start(self._baseline_spec, self._repairs, None).result()

    def rival_of(self, spec: str | None) -> ModelBuild | None:
        """Return the model that the user had, unless there is none or this spec gives the same."""
        if self._others.rival or self.rival_spec in (None, spec):
            return self._others.rival
        return self._start(self.rival_spec, (), None).result()

    def _needed(self) -> dict[str | None, Expected]:
        needed = {} if self._others.baseline else {self._baseline_spec: self._repairs}
        return needed | {self.rival_spec: ()} if self.rival_spec and not self._others.rival else needed

    def _start(self, spec: str | None, expected: Expected, after: Future[Any] | None) -> Future[ModelBuild]:
        def build() -> ModelBuild:
            concurrent.futures.wait([after] if after else [])
            return self._compiler.build(spec, expected)

        if spec not in self._builds:
            self._builds[spec] = in_background(build)
        return self._builds[spec]


def start_build(
    context: TuneContext,
    added: Flags,
    spec: str | None,
    expected: Expected = (),
    limit_s: float | None = None,
) -> Future[ModelBuild]:
    """Compile the whole model in the background, under more flags."""

    def build() -> ModelBuild:
        try:
            return context.lower(added).build(spec, expected, timeout_s=limit_s)
        except LoweringError as error:
            return ModelBuild(None, one_line(error), 0.0)

    return in_background(build)
