"""Run a reference model twice, in a worker, to learn its outputs and how far rounding moves them."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from specmgr.core.agreement import ExpectedOutput, Sample, jittered
from specmgr.core.calls import Call, Parameter
from specmgr.core.errors import SpecmgrError
from specmgr.core.files import Source
from specmgr.core.records import Flags
from specmgr.measure.records import MOST_TAMENESS, ModelOutputs, Weakness
from specmgr.results import ReferenceName


@dataclass(frozen=True)
class ReferenceJob:
    """A model, and what it is run on."""

    source: Source
    flags: Flags
    """Those of the user's compiler flags that say how to read it."""
    calls: tuple[Call, ...]
    other_calls: tuple[Call, ...]
    """The model need not take these."""
    parameters: tuple[Parameter, ...]
    parameter_files: tuple[tuple[str, str], ...]
    roundoff: float


class ReferenceModel(Protocol):
    """A model with its weights, in something other than the build that is to be checked."""

    def run(self, call: Call) -> list[Sample]:
        """Return the outputs of a call whose inputs all have their values."""

    def jitter(self, roundoff: float) -> None:
        """Change its matrices by one rounding, as `agreement.jittered` does."""


class NoReferenceError(SpecmgrError):
    """A reference cannot give a model's outputs."""


def compute(
    name: ReferenceName, load: Callable[[int], ReferenceModel], job: ReferenceJob
) -> ModelOutputs | Weakness:
    """Return the outputs on the least tamed data on which they can show a fault. `load` takes the tameness."""
    for tameness in range(MOST_TAMENESS + 1):
        by_call = run_twice(load(tameness), job, tameness)
        outputs = [output for call in job.calls for output in by_call[call]]
        if not any(output.sample.count for output in outputs):
            return Weakness.NO_OUTPUTS
        if all(output.is_sound for output in outputs) and any(output.is_evidence for output in outputs):
            return ModelOutputs(name, by_call, tameness)
    return Weakness.UNSTABLE if all(output.sample.is_finite for output in outputs) else Weakness.NOT_FINITE


def run_twice(
    model: ReferenceModel, job: ReferenceJob, tameness: int
) -> dict[Call, Sequence[ExpectedOutput]]:
    from specmgr.devices.model_data import with_values

    def run_all(error: float) -> dict[Call, list[Sample]]:
        samples = {call: model.run(_jittered(with_values(call, tameness), error)) for call in job.calls}
        for call in job.other_calls:
            # Each framework has its own errors for a size that it refuses.
            with contextlib.suppress(Exception):
                samples[call] = model.run(_jittered(with_values(call, tameness), error))
        return samples

    first = run_all(0.0)
    model.jitter(job.roundoff)
    return {
        call: [ExpectedOutput(*pair, job.roundoff) for pair in zip(first[call], second, strict=True)]
        for call, second in run_all(job.roundoff).items()
        if call in first
    }


def _jittered(call: Call, error: float) -> Call:
    inputs = (
        replace(one, data=jittered(one.data, one.element, error))
        if one.shape and one.data is not None
        else one
        for one in call.inputs
    )
    return replace(call, inputs=tuple(inputs))
