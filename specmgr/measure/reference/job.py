"""Run a reference model twice, in a worker, to learn its outputs and how far rounding moves them."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from specmgr.core.agreement import ExpectedOutput, Sample, jittered
from specmgr.core.calls import Call, Parameter, Request, Slot
from specmgr.core.errors import SpecmgrError
from specmgr.core.files import Source
from specmgr.core.records import Flags
from specmgr.measure.records import MOST_TAMENESS, ModelJob, ModelOutputs, Weakness, telling
from specmgr.results import ReferenceName


@dataclass(frozen=True)
class ReferenceJob:
    """A model, and what it is run on."""

    source: Source
    flags: Flags
    """Those of the user's compiler flags that say how to read it."""
    requests: tuple[Request, ...]
    other_requests: tuple[Request, ...]
    """The model need not take these."""
    parameters: tuple[Parameter, ...]
    parameter_files: tuple[tuple[str, str], ...]
    roundoff: float


class ReferenceModel(Protocol):
    """A model with its weights, in something other than the build that is to be checked."""

    def run(self, request: Request) -> dict[Slot, Sample]:
        """Return the outputs of a request whose inputs all have their values. It starts from the initial state."""

    def jitter(self, roundoff: float) -> None:
        """Change its matrices by one rounding, as `agreement.jittered` does."""


class NoReferenceError(SpecmgrError):
    """A reference cannot give a model's outputs."""


def compute(
    name: ReferenceName, load: Callable[[int], ReferenceModel], job: ReferenceJob
) -> ModelOutputs | Weakness:
    """Return the outputs on the least tamed data on which they can show a fault. `load` takes the tameness."""
    for tameness in range(MOST_TAMENESS + 1):
        by_request = run_twice(load(tameness), job, tameness)
        outputs = [output for request in job.requests for output in telling(by_request[request])]
        if not any(output.sample.count for output in outputs):
            return Weakness.NO_OUTPUTS
        if all(output.is_sound for output in outputs) and any(output.is_evidence for output in outputs):
            return ModelOutputs(name, by_request, tameness)
    return Weakness.UNSTABLE if all(output.sample.is_finite for output in outputs) else Weakness.NOT_FINITE


def run_twice(
    model: ReferenceModel, job: ReferenceJob | ModelJob, tameness: int
) -> dict[Request, Mapping[Slot, ExpectedOutput]]:
    from specmgr.devices.model_data import with_values

    def run(request: Request, error: float) -> dict[Slot, Sample]:
        return model.run(tuple(_jittered(with_values(call, tameness), error) for call in request))

    def run_all(error: float) -> dict[Request, dict[Slot, Sample]]:
        samples = {request: run(request, error) for request in job.requests}
        for request in job.other_requests:
            # Each framework has its own errors for a size that it refuses.
            with contextlib.suppress(Exception):
                samples[request] = run(request, error)
        return samples

    first = run_all(0.0)
    model.jitter(job.roundoff)
    return {
        request: {
            slot: ExpectedOutput(own, second[slot], job.roundoff) for slot, own in first[request].items()
        }
        for request, second in run_all(job.roundoff).items()
        if request in first
    }


def result_slots(request: Request, place: int, results: Iterable[Sample]) -> dict[Slot, Sample]:
    """Return the results of one of a request's calls by their slots."""
    return {Slot("result", request[place].function, place, number): one for number, one in enumerate(results)}


def _jittered(call: Call, error: float) -> Call:
    inputs = (
        replace(one, data=jittered(one.data, one.element, error))
        if one.shape and one.data is not None
        else one
        for one in call.inputs
    )
    return replace(call, inputs=tuple(inputs))
