"""The parts that an `Evaluator` and a run work with.

Each has a version for this machine, for Ray or for replay. A builder or a runner raises `LostError` once it is gone.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from specmgr.core.files import Source
from specmgr.core.records import Artifact, Backend, Config, DeviceInfo, Dispatch, Flags
from specmgr.devices import DeviceChoice
from specmgr.generators import GENERATORS, Generators
from specmgr.generators.iree.heuristics import Heuristics
from specmgr.generators.rules import Candidate, ExistingRules
from specmgr.iree.ir.split_ops import SplittableOp
from specmgr.iree.target import Target
from specmgr.measure.records import (
    CompiledModel,
    DispatchOutputs,
    Failure,
    ModelJob,
    ModelRace,
    Race,
    RunSettings,
)
from specmgr.model.dynamic_ops import DynamicOp
from specmgr.model.extract import Lowering
from specmgr.specs.link import RuleName
from specmgr.specs.spec import Finding


@dataclass(frozen=True)
class BuildSettings:
    """How a builder compiles."""

    backend: Backend
    flags: Flags
    """The run's. A dispatch may add some of its own."""
    arch: str
    """The chip that will run the code, which may be newer than the target."""
    timeout_s: float
    memory_limit_bytes: int | None = None
    """By default, a worker gets its core's share of the machine's memory."""
    generators: Generators = field(default_factory=lambda: dict(GENERATORS))
    has_device: bool = False
    """Whether the code will be run."""


Built = Artifact | Failure
Expected = Sequence[tuple[Dispatch, Config]]
"""The config that a spec is meant to give each dispatch."""
ReferenceOf = Callable[[Dispatch], DispatchOutputs | str]
"""Returns a dispatch's outputs on the CPU, or why there are none. Any thread may call it."""


class Builder(Protocol):
    """Compiles candidates. One thread builds, while others may pause, abort or close it."""

    host: str

    def start(self) -> None: ...

    def build(self, candidate: Candidate, final: bool) -> tuple[Built, float]:
        """Compile a candidate, and return the seconds too. A `final` build is verified, and gets more time."""

    def pause(self, paused: bool) -> None: ...

    def abort(self) -> None: ...

    def close(self) -> None: ...


class Runner(Protocol):
    """Checks and times compiled code on one device. One thread at a time uses it, while others may close it."""

    host: str
    name: str

    def start(self) -> DeviceInfo: ...

    def trial(
        self, dispatch: Dispatch, launch: int, default: Artifact, artifact: Artifact, best_us: float
    ) -> list[float] | Failure:
        """Check a candidate against the default, and time it just well enough to rank it against `best_us`."""

    def race(
        self, dispatch: Dispatch, launch: int, artifacts: Sequence[Artifact], drift: bool, share: float = 1.0
    ) -> Race:
        """Check the artifacts against the first, the default, at every launch. Then time them in turns at one.

        `share` is how much of the usual time the race gets.
        """

    def check_against(
        self, dispatch: Dispatch, reference: DispatchOutputs, artifact: Artifact
    ) -> Failure | None:
        """Compare an artifact's outputs with a reference, and not with the default's."""

    def prepare_models(self) -> None:
        """Start what `race_models` will need, without waiting for it."""

    def race_models(self, job: ModelJob) -> ModelRace:
        """Compare the modules, and time them unless one fails. The result ends at the first that does."""

    def close(self) -> None: ...


class Executor(Protocol):
    """Provides builders and runners, on this machine or on a cluster."""

    def choose_devices(self, target: str, devices: DeviceChoice) -> tuple[Target, DeviceInfo]:
        """Resolve a target's name, and pick devices for `runners` that are all one product."""

    def builders(self, settings: BuildSettings, jobs: int | None) -> list[Builder]: ...

    def runners(self, settings: RunSettings) -> list[Runner]: ...

    def close(self) -> None: ...


class ModelCompiler(Protocol):
    """Does the compiling for one lowering that is not of a single candidate. Calls wait for their turn."""

    lowering: Lowering

    def start(self) -> None:
        """Start what `build` will need, without waiting for it."""

    def build(
        self,
        spec: str | None,
        expected: Expected = (),
        finish: bool = True,
        timeout_s: float | None = None,
        refused: Sequence[Dispatch] = (),
        stop: threading.Event | None = None,
    ) -> CompiledModel:
        """Compile the whole model. Unless `finish` is set, stop once the `expected` configs have been checked.

        It fails at once if the spec leaves one of the `refused` a default that would take minutes or hours.
        """

    def abort(self, stop: threading.Event) -> None:
        """End the `build` that has this event, whether it is under way or waits for its turn. It returns a fault."""

    def existing_rules(self, specs: Sequence[Source]) -> ExistingRules: ...

    def link(self, new: str | None, specs: Sequence[Source], without: Iterable[RuleName] = ()) -> str | None:
        """Link new rules ahead of those of the specs. Return None if no rule is left."""

    def other_options(self, specs: Sequence[Source], flags: Flags) -> list[Finding]:
        """Warn of the specs that were tuned under other options than these."""

    def unmatched_rules(self, spec: Source, targets: Collection[str]) -> list[str]:
        """Name the rules that specmgr tuned for these targets, and that match nothing. Repairs are not among them."""

    def probes(self) -> Mapping[str, Dispatch]:
        """Return the dispatches whose times give the device's peak rates."""

    def splittable_ops(self, source: Source) -> list[SplittableOp]: ...

    def dynamic_ops(self, dispatches: Sequence[Dispatch]) -> list[DynamicOp]: ...

    def heuristic_configs(self, dispatches: Sequence[Dispatch]) -> AbstractContextManager[Heuristics]:
        """Start asking compilers with other flags for their configs. Leaving the context stops them."""


ParameterKeys = Mapping[tuple[str, str], Collection[str]]
"""The names of the weights in each file, by its scope and its path."""
