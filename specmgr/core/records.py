"""The frozen, picklable records that pass between modules and processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from specmgr.core.calls import Origin, SizeRange, SizeUse
from specmgr.core.graph import Graph
from specmgr.core.ops import Kind, Op

Backend = Literal["hip", "cuda", "cpu"]
Flags = tuple[str, ...]
Status = Literal[
    "ok",
    "compiled",
    "duplicate",
    "spills",
    "regresses",
    "compile_error",
    "compile_timeout",
    "wrong_result",
    "crash",
    "run_timeout",
]
FAILURE_WORDS: Mapping[Status, str] = {
    "spills": "rejected for spilling",
    "regresses": "rejected for being slower at some input size",
    "compile_error": "failed to compile",
    "compile_timeout": "took too long to compile",
    "wrong_result": "gave wrong results",
    "crash": "crashed",
    "run_timeout": "took too long to run",
}
"""What follows a count of the trials that ended in each of these ways."""
REJECTIONS: tuple[Status, ...] = ("spills", "regresses")
"""The ways in which specmgr turns down a candidate that may well work."""
Knob = int | str | tuple[int, ...]
Knobs = Mapping[str, Knob]
"""A point of a search space. Tile sizes have one entry for each loop of the root op."""

IREE = "iree"
"""The name of the generator of IREE's own configs."""
TRITON = "triton"
"""The name of the generator of Triton kernels."""
HEURISTIC = "opinion"
"""The knob that marks a config which is not from a space. It names the flag that led IREE to it, or `--spec`."""
MOST_INDEX_BYTES = 16 << 20
"""A larger tensor of indices is made up even if its values are known, since each candidate is sent with them."""


def tiles(knobs: Knobs, name: str) -> tuple[int, ...]:
    """Return a knob that is a list of sizes, or an empty tuple if it is absent."""
    value = knobs.get(name, ())
    return value if isinstance(value, tuple) else ()


def knobs_from_json(loaded: Mapping[str, Any]) -> Knobs:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in loaded.items()}


@dataclass(frozen=True)
class Indices:
    """What to put in a tensor that a dispatch indexes by."""

    bounds: tuple[int, ...]
    """Any value from 0 to below its bound is valid. The elements take the bounds in turn. Empty if they are unknown."""
    unique: bool | None = None
    """For the indices of a scatter, whether the model promises that no position comes twice."""
    values: bytes = field(default=b"", repr=False)
    """Those of a real run, if there are any."""


@dataclass(frozen=True)
class Tensor:
    """A part of a binding that a dispatch reads or writes."""

    binding: int
    offset: int
    size_bytes: int
    element: str
    read: bool
    written: bool
    indices: Indices | None = None


@dataclass(frozen=True)
class Launch:
    """What one call passes to a dispatch."""

    workload: tuple[int, ...]
    constants: tuple[int, ...]
    tensors: tuple[Tensor, ...]
    binding_count: int

    @property
    def binding_bytes(self) -> tuple[int, ...]:
        return tuple(
            max((t.offset + t.size_bytes for t in self.tensors if t.binding == binding), default=0)
            for binding in range(self.binding_count)
        )


@dataclass(frozen=True)
class Annotation:
    """An attribute that a rule sets on one of a dispatch's ops, besides the root's `compilation_info`."""

    op: int
    """An index into the dispatch's ops."""
    name: str
    value: str
    knobs: Knobs = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Config:
    """What a generator makes of one point of its space."""

    text: str
    """All that the generator needs to print a rule. IREE's configs are attributes, one to a line."""
    knobs: Knobs = field(default_factory=dict, compare=False)
    generator: str = IREE


DEFAULT = Config("")
"""No rule at all: whatever the compiler chooses. As a candidate, it stands for the dispatch's `baseline`."""


@dataclass(frozen=True)
class Baseline:
    """The config that a dispatch's candidates have to agree with and to beat."""

    config: Config = DEFAULT
    spec: str | None = field(default=None, repr=False)
    """The spec that applies it."""
    reason: str | None = None
    """What is wrong with IREE's default, where this takes its place."""

    @property
    def is_repair(self) -> bool:
        return self.reason is not None


@dataclass(frozen=True)
class Work:
    """What one launch of a dispatch has to do, whatever its config."""

    moved_bytes: int = 0
    matmul_flops: Mapping[str, int] = field(default_factory=dict)
    """By the element type of the left operand."""
    other_ops: int = 0


@dataclass(frozen=True)
class Rewrite:
    """Passes that a rule runs on a dispatch before it sets a config."""

    passes: tuple[str, ...]
    before: tuple[Op, ...]
    """The compute ops that the rule's matcher sees."""


@dataclass(frozen=True)
class Dispatch:
    """One kernel of a model, with all that is needed to compile and launch it alone."""

    name: str
    calls: int
    """How often one run of the model launches it."""
    module: bytes = field(repr=False)
    """Its executable alone, as bytecode at the phase `executable-sources`."""
    fingerprint: str
    """Equal for the same computation at the same sizes and spread of indices, whatever its names and buffer offsets."""
    ops: tuple[Op, ...]
    """Its compute ops as a rule configures them, which is after `rewrite`."""
    root: int | None
    default: Config
    """What the compiler chooses, spelled out."""
    launches: tuple[Launch, ...]
    """The launches to time, then some at other dynamic sizes. There is none if the sizes are unknown."""
    indexed: bool = False
    """Whether it uses its integer inputs as indices."""
    skip_reason: str | None = None
    """Why it cannot be tuned."""
    unconfigurable: bool = False
    """Whether that is because IREE fails as it chooses a config for it."""
    rewrite: Rewrite | None = None
    microkernel: bool = False
    """Whether IREE gives its root op a microkernel and a config before any spec runs."""
    work: Work = Work()
    may_be_empty: bool = False
    """Whether the model lets one of its dynamic sizes be 0."""
    baseline: Baseline = Baseline()
    followers: tuple[Annotation, ...] = field(default=(), compare=False)
    """What `default` sets besides the root's config, with the knobs of each."""
    flags: Flags = ()
    """The compiler flags that its lowering adds to the run's."""
    weights: tuple[float, ...] = (1.0,)
    """The share of its calls that each of the first launches stands for. These are timed, and the rest only checked."""
    parts: int = 1
    """Into how many parts its reduction is split. Its ops have the sizes of one part."""
    uses: tuple[SizeUse, ...] = ()
    """Its launch at each size of a dynamic model: those that are tuned, and then some around them."""
    frequency: float = 1.0
    """The share of `calls` that a run makes on average. It is below 1 if only some of the sizes launch it."""
    extremes: int = 0
    """How many of the last launches are at extreme sizes, at which only a config that has won its race is run."""
    export: str = ""
    """Where IREE specializes a dispatch, this is one of its kernels, and the model launches it by this name."""
    ranges: tuple[tuple[int, int, SizeRange], ...] = ()
    """The sizes that such a kernel is for, each after an operand and a dimension of the root op that specs see."""
    assumptions: tuple[str, ...] = ()
    """All that such a kernel assumes, as attributes, where a matcher cannot test one of its ranges by itself."""
    works: tuple[Work, ...] = ()
    """For each of several timed launches. Then `work` is their weighted mean."""
    origin: Origin = field(default=Origin(), compare=False)
    graph: Graph | str = field(default="it is not for a GPU", repr=False, compare=False)
    """What it computes, or why that cannot be said."""

    @property
    def is_launched(self) -> bool:
        """Whether the model calls it, with a launch that can be timed."""
        return bool(self.calls and self.launches)

    def work_at(self, launch: int) -> Work:
        return self.works[launch] if self.works else self.work

    @property
    def mean_calls(self) -> float:
        return self.calls * self.frequency

    @property
    def sizes(self) -> list[SizeUse]:
        """Its uses at the sizes that are tuned."""
        return [use for use in self.uses if use.tuned]

    @property
    def id(self) -> str:
        """Unlike its name, this is unique among all the lowerings of a run."""
        return " ".join([self.name, *self.flags])

    @property
    def key(self) -> str:
        """The key under which workers keep the baseline's code, outputs and time."""
        return f"{self.id} repaired" if self.baseline.is_repair else self.id

    @property
    def op(self) -> Op:
        return Op("") if self.root is None else self.ops[self.root]

    @property
    def workload(self) -> tuple[int, ...]:
        return self.launches[0].workload if self.launches else ()

    @property
    def kind(self) -> Kind:
        return self.op.kind


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel uses on the chip."""

    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None

    def spills_beyond(self, default: "Resources", allowed_bytes: int) -> bool:
        return (self.spill_bytes or 0) > (default.spill_bytes or 0) + allowed_bytes


@dataclass(frozen=True)
class Kernel:
    """An entry point of compiled code, and the geometry to launch it with."""

    entry: str
    grid: tuple[int, ...] = (1, 1, 1)
    block: tuple[int, ...] = (1, 1, 1)
    dynamic_shared_bytes: int = 0


@dataclass(frozen=True)
class Artifact:
    """A compiled candidate: a code object for a GPU, or a vmfb for the CPU."""

    code: bytes = field(repr=False)
    digest: str
    kernels: tuple[Kernel, ...]
    """One for each of the dispatch's launches."""
    resources: Resources = Resources()


@dataclass(frozen=True)
class Trial:
    """What became of one candidate."""

    dispatch: str
    """The dispatch's `id`."""
    config: Config
    status: Status
    median_us: float | None = None
    samples: int = 0
    resources: Resources = Resources()
    message: str = ""
    compile_s: float = 0.0
    device: str = ""
    """Which of the run's devices ran it."""
    limit_s: float | None = None
    """The time limit that it ran into."""
    default_us: float | None = None
    """The default's time in the same run, which sets the scale of `median_us`."""
    transient: bool = False
    """Whether it failed in a way that may be the fault of the machine or of specmgr, and not of the config."""
    reused: bool = field(default=False, compare=False)
    """Whether an earlier run made it."""

    def scaled_to(self, default_us: float | None) -> "Trial":
        """Return the trial as it would be on a device where the default takes so long."""
        if not (self.median_us and self.default_us and default_us) or default_us == self.default_us:
            return self
        return replace(self, median_us=self.median_us * default_us / self.default_us, default_us=default_us)


@dataclass(frozen=True)
class DeviceInfo:
    """What a device says of itself. A limit of 0, or an empty one, is unknown."""

    product: str
    """Times are compared only within one product. A partition's has the modes that its chip is in."""
    arch: str
    memory_bytes: int
    compute_units: int
    """As HIP counts them. On RDNA these are workgroup processors, which hold two compute units each."""
    l2_bytes: int = 0
    last_level_cache_bytes: int = 0
    warnings: tuple[str, ...] = ()
    driver: int | None = None
    """The version of the GPU's driver."""
    shared_memory_bytes: int = 0
    """The most that one workgroup can have."""
    max_threads: int = 0
    """In one workgroup."""
    max_grid: tuple[int, ...] = ()
    """The most workgroups in each dimension."""
    subgroup_size: int = 0
    integrated: bool = False
    """Whether it shares its memory and its power with the host's CPU, as an APU does."""
    partition_of: str = ""
    """For a partition of a chip, the chip's PCI address."""


def failure_phrase(status: Status) -> str:
    """Say what became of one config that has no time, in words that follow its name."""
    words = FAILURE_WORDS.get(status, "was not timed")
    return f"was {words}" if status in REJECTIONS else words
