"""The options of IREE's pass pipeline that `tune --pipeline` chooses among. To add one, add a row to `OPTIONS`."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from specmgr.core.ops import Kind
from specmgr.core.records import Backend, Dispatch, Flags
from specmgr.iree import release
from specmgr.iree.flags import (
    DEVICE_FLAG,
    codegen_flags,
    named_values,
    options_among,
    passes_flag,
    passes_in,
    range_spec_in,
    split_off_rewrites,
)
from specmgr.iree.ir.split_ops import Split


@dataclass(frozen=True)
class PipelineOption:
    """One change to the way that IREE lowers a model."""

    name: str
    flags: Flags = ()
    passes: str = ""
    """What it runs in preprocessing."""
    backends: tuple[Backend, ...] = ("hip", "cuda", "cpu")
    kinds: tuple[Kind, ...] = ()
    """The kinds of dispatch that it can affect. If it names none, it can affect any."""
    partners: tuple[str, ...] = ()
    """The options without which it seldom helps, and which are therefore switched on with it."""
    major: bool = False
    """Whether it can change a model's time so much that the search starts with it."""
    risk: str = ""
    """How it can change the model's results. An option with a risk is tried only if the user allows it by name."""
    one_of: str = ""
    """Options that have the same value here rule each other out."""
    changes_code_of: Callable[[Dispatch], bool] | None = None
    """For an option that acts after the dispatches are made, which of them it can change, if not all."""
    split: Split | None = None
    range_spec: str | None = field(default=None, repr=False)
    rewrites: bool = False
    """Whether it applies the rewrite spec that is written for the model."""
    for_triton: bool = False
    """Whether it helps only Triton's kernels."""
    since: str = ""
    """The first release of IREE that has it, unless every supported one does."""

    @property
    def is_in_compiler(self) -> bool:
        return not self.since or release.is_at_least(self.since)


_FUSION, _GLOBAL = "--iree-dispatch-creation-", "--iree-global-opt-"
_GPU: tuple[Backend, ...] = ("hip", "cuda")
_CONV: tuple[Kind, ...] = ("convolution",)
_MATMUL: tuple[Kind, ...] = ("contraction",)
_PRODUCT: tuple[Kind, ...] = ("contraction", "convolution")
_REDUCING: tuple[Kind, ...] = (*_PRODUCT, "reduction")
_O3 = ("aggressive-fusion", "generalize-matmul", "propagate-transposes", "outer-concat")

OPTIONS: Sequence[PipelineOption] = (
    # O3 is tried as its parts, since the flag itself also strips assertions and reorders sums.
    PipelineOption("O3", partners=_O3, major=True),
    PipelineOption("aggressive-fusion", (f"{_FUSION}enable-aggressive-fusion",)),
    PipelineOption("generalize-matmul", ("--iree-opt-generalize-matmul",), kinds=_PRODUCT),
    PipelineOption("propagate-transposes", ("--iree-opt-aggressively-propagate-transposes",)),
    PipelineOption("outer-concat", ("--iree-opt-outer-dim-concat",)),
    PipelineOption(
        "data-tiling",
        ("--iree-opt-data-tiling",),
        backends=("cpu", "hip"),
        kinds=_PRODUCT,
        partners=("im2col",),
        major=True,
    ),
    PipelineOption(
        "reshape-movement",
        (f"{_FUSION}enable-aggressive-reshape-movement",),
        kinds=_MATMUL,
        partners=_O3,
        major=True,
    ),
    PipelineOption(
        "horizontal-fusion",
        (f"{_FUSION}enable-fuse-horizontal-contractions",),
        backends=_GPU,
        kinds=_MATMUL,
        partners=_O3,
        major=True,
    ),
    PipelineOption("split-reduction", (release.SPLIT_REDUCTION_FLAG,), kinds=_REDUCING, major=True),
    PipelineOption("im2col", (release.IM2COL_FLAG,), kinds=_CONV, major=True),
    # This also puts the input channels last in the filters, as matrix instructions like them.
    PipelineOption(
        "channels-last",
        passes="iree-preprocessing-transpose-convolution-pipeline",
        backends=_GPU,
        kinds=_CONV,
        major=True,
        one_of="layout",
    ),
    # This leaves the output channels last in the filters, which is the loop that a CPU's vectors run along.
    PipelineOption(
        "channels-last-hwcf",
        passes="util.func(iree-global-opt-detach-elementwise-from-named-ops, "
        "iree-preprocessing-convert-conv-to-channels-last)",
        kinds=_CONV,
        major=True,
        one_of="layout",
    ),
    PipelineOption("fuse-padding", (f"{_FUSION}enable-fuse-padding-into-linalg-consumer-ops",), kinds=_CONV),
    PipelineOption("collapse-across-expands", (f"{_FUSION}propagate-collapse-across-expands",)),
    PipelineOption(
        "early-data-tiling",
        ("--iree-opt-experimental-early-data-tiling",),
        backends=("cpu",),
        kinds=_PRODUCT,
        partners=("data-tiling", "im2col"),
        since="3.14",
    ),
    PipelineOption(
        "cpu-microkernels",
        ("--iree-llvmcpu-enable-ukernels=all",),
        backends=("cpu",),
        kinds=_PRODUCT,
        partners=("data-tiling", "im2col"),
        changes_code_of=lambda dispatch: dispatch.kind == "other" or dispatch.op.form == "data_tiled",
    ),
    PipelineOption(
        "tensor-microkernels",
        ("--iree-rocm-enable-tensor-ukernels",),
        backends=("hip",),
        kinds=_MATMUL,
        changes_code_of=lambda dispatch: dispatch.microkernel,
    ),
    PipelineOption(
        "pad-to-instructions", passes="iree-preprocessing-pad-to-intrinsics", backends=_GPU, kinds=_PRODUCT
    ),
    PipelineOption(
        "transposes-through-convolutions",
        (f"{_GLOBAL}propagate-transposes-through-conv", f"{_GLOBAL}enable-sink-transpose-through-pad"),
        kinds=_CONV,
        partners=("propagate-transposes",),
    ),
    PipelineOption("early-truncation", (f"{_FUSION}enable-early-trunc-fusion",)),
    PipelineOption(
        "edge-reshapes", (f"{_GLOBAL}experimental-enable-edge-reshape-propagation",), kinds=_MATMUL
    ),
    PipelineOption(
        "transpose-attention-values", (f"{_GLOBAL}enable-attention-v-transpose",), kinds=("attention",)
    ),
    PipelineOption(
        "fuse-padding-into-producers",
        (f"{_FUSION}enable-fuse-padding-into-linalg-producer-ops",),
        kinds=_CONV,
    ),
    # A dispatch into which IREE has inlined a small weight, such as a bias, can get no kernel from Triton.
    PipelineOption(
        "separate-constants",
        ("--iree-flow-inline-constants-max-byte-length=0",),
        backends=_GPU,
        major=True,
        for_triton=True,
    ),
    PipelineOption(
        "rewrites",
        backends=_GPU,
        partners=(*_O3, "horizontal-fusion"),
        major=True,
        rewrites=True,
        for_triton=True,
    ),
    PipelineOption("strip-assertions", (release.STRIP_ASSERTIONS_FLAG,), risk="drops the model's assertions"),
    PipelineOption(
        "reassociate-sums",
        ("--iree-llvmcpu-reassociate-fp-reductions",),
        backends=("cpu",),
        risk="lets LLVM reorder floating-point sums",
    ),
    PipelineOption(
        "fast-min-max",
        ("--iree-llvmcpu-use-fast-min-max-ops",),
        backends=("cpu",),
        risk="lets a minimum or a maximum ignore a NaN",
    ),
    *(
        PipelineOption(
            f"demote-to-{element}",
            (
                f"{_GLOBAL}demote-contraction-inputs-type={element}",
                f"{_GLOBAL}demote-contraction-inputs-operations=all",
            ),
            kinds=_PRODUCT,
            major=True,
            risk=f"rounds the f32 inputs of matmuls and convolutions to {element}",
            one_of="demotion",
        )
        for element in ("f16", "bf16")
    ),
    PipelineOption(
        "integer-math",
        (f"{_GLOBAL}enable-qdq-to-integer-math",),
        kinds=_PRODUCT,
        major=True,
        risk="multiplies quantized operands as integers, which rounds differently",
    ),
)

_FUSIONS = (
    *_O3,
    "horizontal-fusion",
    "fuse-padding",
    "collapse-across-expands",
    "early-truncation",
    "separate-constants",
)
USUAL_WITH_TRITON: Sequence[tuple[str, ...]] = (
    (*_FUSIONS, "rewrites"),
    (*_FUSIONS, "rewrites", "reshape-movement"),
    (*_FUSIONS, "rewrites", "channels-last"),
    (*_FUSIONS, "rewrites", "reshape-movement", "channels-last"),
    (*_FUSIONS, "channels-last"),  # This is left if the rewrites fail, or do harm.
)
"""The sets of options that most often win where Triton writes the kernels, since those can take any fusion."""
USUAL_ON_THE_CPU: Sequence[tuple[str, ...]] = (("data-tiling", "im2col"), ("channels-last-hwcf",), _O3)
"""The sets of options that gain most on a CPU with no tuning, the likeliest first."""

_HOPPER = {"arch": '"sm_90a"', "features": '"+ptx83"', "max_workgroup_memory_bytes": 227 << 10}

RISKS: Mapping[str, str] = {option.name: option.risk for option in OPTIONS if option.risk}

# The options that each optimization level adds to those of the one below.
_LEVELS = {
    "O1": ("outer-concat", "strip-assertions"),
    "O2": ("aggressive-fusion", "generalize-matmul", "reassociate-sums"),
    "O3": ("propagate-transposes",),
}
_LEVEL_FLAG = "--iree-opt-level"


def available_options(
    backend: Backend, kinds: Collection[Kind] | None, fixed: Flags, allowed: Collection[str]
) -> list[PipelineOption]:
    """Return the options that could change a model with these kinds of dispatch, and that `fixed` leaves open."""
    settled = _settings(fixed).keys()
    return [
        option
        for option in OPTIONS
        if option.is_in_compiler
        and backend in option.backends
        and (not option.risk or option.name in allowed)
        if kinds is None or not option.kinds or any(kind in kinds for kind in option.kinds)
        if settled.isdisjoint(name for name, _ in named_values(option.flags))
        if not (option.passes and option.passes in passes_in(fixed))
    ]


def hopper_option(target_attribute: str) -> PipelineOption:
    """Return the option that compiles for Hopper's own instructions, given the target attribute of an older chip.

    IREE has no name for that chip, but it takes a whole target as an attribute. Its own kernels stay as they are.
    """
    for key, value in _HOPPER.items():
        target_attribute = re.sub(rf"\b{key} = [^,]+", f"{key} = {value}", target_attribute)
    return PipelineOption("sm_90a", (f'{DEVICE_FLAG}=#hal.device.target<"cuda", [{target_attribute}]>',))


def flags_of(options: Sequence[PipelineOption], fixed: Flags = ()) -> Flags:
    """Return the flags that the options add to `fixed`, except those of specs. Their passes run after the user's."""
    passes = [option.passes for option in options if option.passes]
    flags = (flag for option in options for flag in option.flags)
    return (*flags, *(passes_flag(passes_in(fixed), *passes) if passes else ()))


def flags_acting_on(dispatch: Dispatch) -> Sequence[tuple[str, str]]:
    """Return the flags of a dispatch's lowering that can change its code."""
    idle = (one for one in OPTIONS if one.changes_code_of and not one.changes_code_of(dispatch))
    return _codegen_flags_without(dispatch.flags, tuple(flag for option in idle for flag in option.flags))


@functools.lru_cache(1024)  # The search asks for each dispatch at every step.
def _codegen_flags_without(flags: Flags, ignored: Flags) -> Sequence[tuple[str, str]]:
    return codegen_flags([flag for flag in flags if flag not in ignored])


def option_differences(tuned: Flags, used: Flags) -> list[str]:
    """Say how the options that a spec is used under differ from those that it was tuned under."""
    before, now = _settings(tuned), _settings(used)
    differences = []
    for name in before | now:
        if (value := now.get(name, "false")) != before.get(name, "false"):
            words = {"false": f"without {name}", "true": f"with {name}"}
            differences.append(words.get(value, f"with {name}={value}"))
    return differences


def _settings(flags: Flags) -> dict[str, str]:
    """Return each option's value in one spelling, with an optimization level as the options that it stands for."""
    given = dict(named_values(options_among(flags)))
    level = given.pop(_LEVEL_FLAG, "O0")
    names = [name for own, added in _LEVELS.items() if own <= level for name in added]
    implied = {flag: "" for option in OPTIONS if option.name in names for flag in option.flags}
    booleans = {"": "true", "1": "true", "0": "false"}
    values = implied | given
    # A spec may have been moved or linked, so its path says nothing.
    rewrite_spec, passes = split_off_rewrites(passes_in(flags))
    if rewrite_spec:
        del values[release.PASSES_FLAG]
        values |= {"a rewrite spec": "", **dict(named_values(passes_flag(passes)))}
    if release.SPLIT_SPEC_FLAG in given:
        values[release.SPLIT_SPEC_FLAG] = ""
    if arch := re.search(r'\barch = "(\w+)"', given.get(DEVICE_FLAG, "")):
        values |= {f"the target {arch[1]}": ""}
        del values[DEVICE_FLAG]
    if range_spec_in(flags):
        values[release.RANGE_SPEC_FLAG] = ""
    return {name: booleans.get(value, value) for name, value in values.items()}
