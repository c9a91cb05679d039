"""What `tune` returns. `dataclasses.asdict` of it is what `--json` prints."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Literal

from specmgr.core.calls import Origin
from specmgr.core.errors import SpecmgrError, counted
from specmgr.core.ops import Kind
from specmgr.core.records import Status

ReferenceName = Literal["pytorch", "onnxruntime", "cpu"]
REFERENCE_WORDS: Mapping[ReferenceName, str] = {
    "pytorch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "cpu": "the CPU",
}

Phase = Literal["reading", "choosing", "checking", "searching", "racing", "proving"]
VariantStatus = Literal["chosen", "not_faster", "duplicate", "failed", "not_reached", "distinct", "compiled"]
"""`distinct` is for a dry run, and `compiled` for one that only compiles."""


@dataclass(frozen=True)
class ModelResult:
    """The whole model's time without the spec and with it."""

    baseline_us: float | None = None
    tuned_us: float | None = None
    speedup: float | None = None
    verdict: Literal["faster", "same", "slower", "not_run"] = "not_run"
    conclusive: bool | None = None
    """False where the verdict is `same` only because the race was too noisy or too short to tell."""
    outputs_match: bool | None = None
    """None if they were not compared. False if they differed with every winner, so that none was kept."""
    incumbent_us: float | None = None
    """The model's time with the specs that the run started from, if the new spec differs from them."""
    interval: tuple[float, float] | None = None
    """The 99% confidence interval of the speedup. None if the race had too few rounds for one."""
    kernel_us: float | None = None
    """The sum of the dispatches' times with the spec, each timed alone."""
    reason: str | None = None
    """Why the whole model was not timed."""
    reference: ReferenceName | None = None
    """What the outputs were compared with, besides the untuned model. MLIR that is tuned for the CPU has none."""
    reference_matches: bool | None = None
    by_dispatch: bool = False
    """Whether each dispatch was compared with the CPU, in place of the whole model."""
    unchecked: str | None = None
    """Why the whole model could not be checked."""


@dataclass(frozen=True)
class PartTimes:
    """The time of one part of the whole model's race, without the spec and with it.

    Dataclasses order their fields from the last base. A result names this base first, so its label leads its JSON.
    """

    baseline_us: float | None = None
    tuned_us: float | None = None
    speedup: float | None = None
    verdict: Literal["faster", "same", "slower", "not_run"] = "not_run"
    conclusive: bool | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class _SizeLabel:
    """Which size a result is for."""

    at: str
    weight: float
    """Its share of all the sizes' weights."""


@dataclass(frozen=True)
class SizeResult(PartTimes, _SizeLabel):
    """The whole model's time at one of the sizes of `--at`, without the spec and with it."""


@dataclass(frozen=True)
class _FunctionLabel:
    """Which call a result is for."""

    function: str
    calls: int
    """How many times it counts in the whole model's time."""


@dataclass(frozen=True)
class FunctionResult(PartTimes, _FunctionLabel):
    """The time of one of the calls of `--call`, without the spec and with it."""


@dataclass(frozen=True)
class CheckBasis:
    """The weights and the inputs that the whole model runs with. Weights that are inline are its own."""

    weights_by_file: Mapping[str, int] = field(default_factory=dict)
    synthetic_weights: int = 0
    given_inputs: int = 0
    synthetic_inputs: int = 0
    tamed: bool = False
    """Whether floats and made-up lengths among the inputs were made positive, since the outputs showed nothing."""

    def __str__(self) -> str:
        counts = {"given input": self.given_inputs, "synthetic input": self.synthetic_inputs}
        parts = [counted(count, noun) for noun, count in counts.items() if count]
        parts += (f"{counted(count, 'weight')} from {file}" for file, count in self.weights_by_file.items())
        if self.synthetic_weights:
            parts.append(counted(self.synthetic_weights, "synthetic weight"))
        tamed = ", with the inputs tamed" if self.tamed else ""
        return (", ".join(parts) or "the model's own constants") + tamed


@dataclass(frozen=True)
class SearchResult:
    """Which search strategy was asked for, and which ran."""

    requested: str
    effective: str
    """It names both where a search fell back to another for only some dispatches."""


@dataclass(frozen=True)
class DispatchResult:
    """What became of one dispatch."""

    name: str
    kind: Kind
    calls: int
    outcome: Literal["improved", "kept_default", "skipped", "not_run"]
    reason: str | None = None
    space_size: int | None = None
    baseline_us: float | None = None
    best_us: float | None = None
    config: str | None = None
    """The config that the spec gives it."""
    reused: int = 0
    trials: Mapping[Status, int] = field(default_factory=dict)
    """How many trials ended with each status, the reused ones included."""
    registers: tuple[int, int] | None = None
    """The fewest and the most registers that its candidates use."""
    spill_bytes: tuple[int, int] | None = None
    floor_us: float | None = None
    """The least time that one call could take, from its FLOPs and bytes and the device's measured peaks."""
    knobs: Mapping[str, tuple[str, ...]] | None = None
    """The values of each knob in its space, as `--knob` spells them. Only a dry run lists them."""
    at: tuple[str, ...] = ()
    """The sizes of a dynamic model that launch it. Its times are weighted means over those."""
    frequency: float = 1.0
    """The share of `calls` that a run makes on average. It is below 1 if only some of the sizes launch it."""
    interval: tuple[float, float] | None = None
    """The 99% confidence interval of `baseline_us / best_us`, where the spec gives it a config."""
    source: str | None = None
    """Where the model has its op, as `file:line`. Of several places that share it, this is the first."""
    node: str | None = None
    """The model's own name for that op, such as that of an ONNX node."""
    weights: tuple[str, ...] = ()
    """The names of the weights that its calls read."""
    flops: int | None = None
    """The arithmetic of one call. A multiply-add counts as two in a matmul, and as one elsewhere."""
    moved_bytes: int | None = None
    """What one call has to read and write."""
    kept_from: str | None = None
    """The earlier spec whose rule it keeps, where this run gave it no new one."""
    generator: str | None = None
    """The generator that made `config`."""
    no_kernel: str | None = None
    """On a GPU, why no Triton kernel can be written for it."""

    @property
    def time_us(self) -> float | None:
        """What one call takes with the spec."""
        return self.best_us or self.baseline_us

    @property
    def total_us(self) -> float:
        """What it takes with the spec in one run of the model, or 0 if it was not timed."""
        return self.calls * self.frequency * (self.time_us or 0)


@dataclass(frozen=True)
class VariantResult:
    """What became of one set of options that `--pipeline` tried."""

    flags: tuple[str, ...]
    """What it adds to the user's flags."""
    status: VariantStatus
    untuned_us: float | None = None
    """The time of its kernels in one run of the model, each with its default config."""
    tuned_us: float | None = None
    """The same with the best configs that had been found when the options were chosen."""
    options: tuple[str, ...] = ()
    """The names of its options."""
    reason: str | None = None
    launches: int | None = None
    model_us: float | None = None
    """The whole model's time with those configs, if it was raced."""


@dataclass(frozen=True)
class OptionResult:
    """An option that was chosen, and the measurement that justifies it."""

    name: str
    flags: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class PipelineResult:
    """The options that `--pipeline` chose, and all that it tried."""

    file: str | None
    """The flags file."""
    flags: tuple[str, ...]
    """What that file adds to the target, the user's flags and the tuning spec."""
    tried: tuple[VariantResult, ...]
    options: tuple[OptionResult, ...] = ()


@dataclass(frozen=True)
class ImportResult:
    """The files that were made of an ONNX or PyTorch model."""

    mlir: str
    parameters: str | None
    """The archive of its weights, if it has any."""
    run_command: str | None
    """The `iree-run-module` command that runs the compiled module with them."""


@dataclass(frozen=True)
class Remaining:
    """Where the model's time goes after tuning, in shares that add up to 1, and what to try next."""

    tuned: float
    """The share of the dispatches that have a rule, from this run or an earlier one."""
    untuned: float
    """The share of the dispatches that could have been tuned, but keep their default."""
    skipped: float
    outside_kernels: float | None
    """None if the whole model was not timed. The other shares are then of the kernels' time."""
    untimed_dispatches: int
    """How many dispatches of a run have no time. Theirs counts as outside the kernels."""
    next_step: str


@dataclass(frozen=True)
class BuiltModule:
    """The module that a run has validated, and the files of its weights, by scope."""

    vmfb: bytes = field(repr=False)
    parameters: tuple[tuple[str, str], ...] = ()
    stamps: Mapping[str, list[int]] = field(default_factory=dict)
    """By its path, what tells whether each file has changed since."""


@dataclass(frozen=True)
class TuneResult:
    """What a run found, and the spec that it wrote."""

    spec: str | None
    """The file that was written."""
    command: str | None
    """The `iree-compile` command that applies it."""
    target: str
    device: str | None
    elapsed_s: float
    search: SearchResult
    model: ModelResult
    dispatches: tuple[DispatchResult, ...]
    warnings: tuple[str, ...] = ()
    interrupted: bool = False
    run: int | None = None
    """Its number in the results store."""
    basis: CheckBasis = field(default_factory=CheckBasis)
    failed: bool = False
    """Whether the run ended in an error, as when every default config failed. `error` says which."""
    pipeline: PipelineResult | None = None
    vmfb: str | None = None
    """The compiled module that was written."""
    imported: ImportResult | None = None
    sizes: tuple[SizeResult, ...] = ()
    """With any, the times in `model` are weighted means over these."""
    remaining: Remaining | None = None
    """None if nothing was timed."""
    spec_unchanged: bool = False
    """Whether `spec` was there before the run, and was left as it was."""
    kept: str | None = None
    """The folder that holds the build which this run replaced."""
    error: str | None = None
    functions: tuple[FunctionResult, ...] = ()
    """With any, the times in `model` are the sums of these, each times its `calls`."""
    built: InitVar[BuiltModule | None] = None
    """What `load` takes. It is no field, so that the result stays small as JSON."""

    def __post_init__(self, built: BuiltModule | None) -> None:
        object.__setattr__(self, "built", built)


class UnprovedError(SpecmgrError):
    """A model does not compile, gives wrong results or cannot be checked, so its build was not delivered."""

    result: TuneResult | None = None
    """What the run had found by then."""


class WrongDispatchError(UnprovedError):
    """One of the dispatches that were to be delivered fails, and has no repair. Other options may avoid it."""

    def __init__(self, message: str, fault: str = "") -> None:
        """`fault` says what is wrong, and not what the run did about it."""
        super().__init__(message)
        self.fault = fault


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    phase: Phase
    elapsed_s: float
    trials: int = 0
    speedup: float | None = None
    """An estimate for the whole model, from the search's times. None until every dispatch has been timed."""
    device: str | None = None
    warnings: tuple[str, ...] = ()
    """The warnings so far that a user should see before the run ends. The result has them too."""


def time_shares(results: Iterable[DispatchResult]) -> dict[str, float]:
    """Return each timed dispatch's share of the tuned model's kernel time."""
    times_us = {result.name: result.total_us for result in results if result.time_us}
    total_us = sum(times_us.values())
    return {name: time_us / total_us if total_us else 0.0 for name, time_us in times_us.items()}


def unfinished(results: Iterable[DispatchResult]) -> list[DispatchResult]:
    """Return the dispatches that the model launches, and that the run ended before it had searched and raced."""
    return [result for result in results if result.outcome == "not_run" and result.calls]


def unfinished_words(results: Collection[DispatchResult]) -> str:
    total = counted(len(results), "dispatch", "dispatches")
    return f"The search did not get through {len(unfinished(results))} of {total}"


def check_words(model: ModelResult, basis: CheckBasis | None) -> str:
    """Say what the whole model's outputs were compared with, and on what inputs and weights, if those are known."""
    reference = REFERENCE_WORDS[model.reference] if model.reference else None
    if model.reference_matches is False:
        words = f"outputs differ from those of {reference}"
    elif model.unchecked:
        return f"NOT CHECKED, since {model.unchecked}"
    elif model.reference_matches and model.by_dispatch:
        whole = f", and {check_words(ModelResult(outputs_match=True), basis)}" if model.outputs_match else ""
        return f"each dispatch matches {reference} or a second kernel{whole}"
    elif model.reference_matches:
        words = f"outputs match those of {reference}"
    elif model.outputs_match is None:
        return "the whole model's outputs were not compared"
    else:
        words = (
            "outputs match the untuned model's"
            if model.outputs_match
            else "outputs differed with every winner"
        )
    return f"{words}, on {basis}" if basis else words


def short_name(name: str) -> str:
    """Return a dispatch's name without that of its function. One from `--commands` keeps its line."""
    return re.sub(r"^(line\d+_)?[^_].*?_dispatch_(?=\d)", r"\1", name)


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Drop the function's name from the front of each dispatch's, where the rest tells them apart."""
    short = {name: short_name(name) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}


def origin_label(source: str | None, node: str | None, weights: Sequence[str]) -> str:
    """Say in a few words where a dispatch comes from. Weights that differ only in a layer's number count as one."""
    groups = defaultdict(list)
    for name in weights:
        groups[re.sub(r"\d+", "0", name)].append(name)
    names = [own[0] if len(own) == 1 else _with_wildcards(own) for own in groups.values()]
    # An exporter numbers the weights that it has transposed. One with a path of modules in its name says more.
    first = next((name for name in names if "." in name), names[0] if names else "")
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    # A module's line tells its ops apart where no weight does.
    line = "" if node and names else (source or "").rpartition("/")[2]
    return ", ".join(filter(None, [node, line, first + others]))


def layer_words(dispatch: str, origin: Origin) -> str:
    """Name a dispatch in an error, by its place in the model if that is known."""
    label = origin_label(origin.source, origin.node, origin.weights)
    return f"the layer at {label} ({dispatch})" if label else dispatch


def _with_wildcards(names: Sequence[str]) -> str:
    """Put a star for each number in which the names differ."""
    parts = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
    return "".join(part[0] if len(set(part)) == 1 else "*" for part in parts)
