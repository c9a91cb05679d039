"""The options of `tune` and `bench`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from specmgr.bench import Timing
from specmgr.core.errors import InputError, require_choice
from specmgr.core.files import StrPath
from specmgr.devices import DeviceChoice
from specmgr.iree.pipeline_options import RISKS

Search = Literal["guided", "quick", "full", "exhaustive", "random", "greedy"]

USUAL_BUDGET_S = 300.0
UNCHECKED = "unchecked"


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to compile and call a model, and where and how to time it."""

    target: str = "auto"
    function: str | None = None
    inputs: Sequence[str] = ()
    """In IREE's spelling, such as `8x128xi64` or `@tokens.npy`."""
    sizes: Sequence[str] = ()
    """As `--at` takes them: the shapes of one call's dynamic arguments, and a weight, such as `8x128xi64:0.5`."""
    calls: Sequence[str] = ()
    """As `--call` takes them, in place of `function` and `inputs`: such as `prefill,64x256` and then `decode:128`."""
    parameters: Sequence[str] = ()
    """As `scope=file`."""
    compiler_flags: Sequence[str] = ()
    trust: bool = False
    """Whether to load a `.pt2` even if that runs code of its own, as unpickling does."""
    timing: Timing = field(default_factory=Timing)
    devices: DeviceChoice = None
    jobs: int | None = None
    """Compile workers. By default there is one for each core."""
    ray: str | None = None
    """A Ray cluster's address, or `local`."""
    compile_timeout_s: float = 30.0
    run_timeout_s: float | None = None
    """For one launch. By default it is 3 s plus ten times the default config's time."""

    def __post_init__(self) -> None:
        _require_positive({"--jobs": self.jobs, "--compile-timeout": self.compile_timeout_s})
        _require_positive({"--run-timeout": self.run_timeout_s})
        if self.calls and (self.function or self.inputs):
            raise InputError(
                "--call names its own function and inputs, so it cannot go with --function or --input"
            )
        listed = None if self.devices == "all" else self.devices
        if listed is not None and not 0 < len(listed) == len(set(listed)):
            raise InputError("--devices takes `all`, or different device numbers such as 0,1,2")


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """What `tune` searches, for how long, and where its results go."""

    output: StrPath | None = None
    """By default, `<model>.spec.mlir` in the current folder."""
    specs: Sequence[StrPath] = ()
    in_place: bool = False
    """Whether the output may be one of `specs`."""
    search: Search = "guided"
    budget_s: float | None = None
    """By default, 5 minutes for a guided or random search with no `trials`, and otherwise no limit."""
    trials: int | None = None
    """The most candidates for each dispatch, the default and stored ones included."""
    seed: int = 0
    only: Sequence[str] = ()
    knobs: Sequence[str] = ()
    """The only values to try of some knobs, as `waves_per_eu=2,4`."""
    max_spill_words: int = 32
    flush_denormals: bool = False
    triton: bool = True
    """Whether to try Triton kernels too, where Triton is installed and the target is a GPU."""
    db: StrPath | None = None
    fresh: bool = False
    dry_run: bool = False
    compile_only: bool = False
    pipeline: bool = False
    """Whether to choose compiler options too, and write them to a flags file beside the spec."""
    allow: Sequence[str] = ()
    """`unchecked`, for a spec whose whole model cannot be checked, and the risky options that `pipeline` may try."""
    vmfb: StrPath | None = None
    """Where to write the compiled module that was validated."""
    root: StrPath | None = None
    """The folder from which the paths in a flags file start, if it holds the output. By default, the current one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_positive({"--budget": self.budget_s, "--trials": self.trials})
        require_choice("search", self.search, get_args(Search))
        if self.max_spill_words < 0 or not 0 <= self.seed < 2**32:
            raise InputError("--max-spill must be 0 or more, and --seed from 0 to 4294967295")
        for name in self.allow:
            require_choice("option to --allow named", name, [UNCHECKED, *RISKS])
        if RISKS.keys() & self.allow and not self.pipeline:
            raise InputError("--allow names options for --pipeline to try; add --pipeline")
        if self.only and self.pipeline:
            raise InputError(
                "--only cannot go with --pipeline, whose variants each have their own dispatches"
            )
        if self.vmfb and not self.times_candidates:
            raise InputError(
                "--vmfb writes a module that has been run, so it cannot go with --dry-run or --compile-only"
            )

    @property
    def times_candidates(self) -> bool:
        return not (self.dry_run or self.compile_only)

    @property
    def max_spill_bytes(self) -> int:
        return 4 * self.max_spill_words

    @property
    def time_limit_s(self) -> float:
        endless = self.search in ("guided", "random") and self.trials is None
        return self.budget_s or (USUAL_BUDGET_S if endless else math.inf)


def usual_run_limit_s(default_s: float) -> float:
    """Return how long a launch may take with no `--run-timeout`, where the default config's takes so long."""
    return 3.0 + 10 * default_s


def _require_positive(values: dict[str, float | None]) -> None:
    for option, value in values.items():
        if value is not None and not value > 0:
            raise InputError(f"{option} must be more than 0")
