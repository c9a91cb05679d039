"""The knobs of IREE's configs, each declared once, and the attributes that they are printed as.

A knob that is a list of sizes has the name of its key in IREE's lowering config. `KNOBS` has the others. A fine knob
that is left at its usual value is absent.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from specmgr.core.records import Annotation, Config, Knob, Knobs, tiles
from specmgr.iree.release import DENORMAL_MODE

GPU_TILINGS = ("workgroup", "partial_reduction", "reduction", "serial", "thread", "subgroup", "lane")
CPU_TILINGS = (
    *("distribution", "cache_parallel", "cache_reduction"),
    *("vector_common_parallel", "vector_reduction", "vector_inner_parallel"),
)
_GPU_TILES = (*GPU_TILINGS, "padding", "padding_conv", "promote_operands")
_BASES = ("lane_basis", "subgroup_basis")

PLAIN_COPY = "#iree_gpu.derived_thread_config"
DIRECT_LOAD = "#iree_gpu.use_global_load_dma"
FLUSH_DENORMALS = '#iree_codegen.denormal_fp_math<"preserve-sign">'

_ANNOTATION = re.compile(r"(\d+): (\S+) = (.*)", re.DOTALL)


@dataclass(frozen=True)
class KnobSetting:
    """A knob, and the setting of a config that holds it."""

    knob: str
    setting: str
    """Its name in the result of `configs.settings_of`."""
    read: Callable[[Any], Knob] | None = None
    """Gives the knob's value from the setting's. Without it, the setting is only listed under the knob's name."""
    place: Literal["pipeline_options", "translation_info"] | None = None
    spelling: str = ""
    """What is printed in that place where the knob is set, with its value for `{}`."""


def _option(knob: str, setting: str, value: str, read: Callable[[Any], Knob] = int) -> KnobSetting:
    return KnobSetting(knob, setting, read, "pipeline_options", f"{setting} = {value}")


def _instruction(text: str) -> str:
    """Return the name in a plain `mma_kind`. A scaled or a data-tiled one has none."""
    return "" if text.startswith("#") else text.partition(",")[0]


def _promotion(copies: object) -> str:
    if DIRECT_LOAD in str(copies):
        return "direct_load"
    return "swizzle" if "swizzle" in str(copies) else ""


def _least_waves(text: object) -> int:
    least = str(text).partition(",")[0]
    return int(least) if least.isdigit() else 0


KNOBS = (
    KnobSetting("mma_kind", "mma_kind", _instruction),
    KnobSetting("promotion", "promotion_types", _promotion),
    KnobSetting("pipeline", "pipeline", lambda name: "" if name.startswith("#") else name),
    KnobSetting("threads", "workgroup_size", math.prod),
    KnobSetting("subgroup_size", "subgroup_size", int),
    _option("prefetch", "prefetch_num_stages", "{}", lambda stages: stages if stages > 1 else 0),
    _option("unpadded_banks", "no_reduce_shared_memory_bank_conflicts", "true"),
    _option("igemm", "use_igemm_convolution", "true"),
    _option("reorder", "reorder_workgroups_strategy", "<Transpose>", lambda order: int("Transpose" in order)),
    KnobSetting("reorder", "workgroup_reordering_strategy"),
    KnobSetting(
        "flush_denormals",
        DENORMAL_MODE,
        lambda mode: int(mode == FLUSH_DENORMALS),
        "translation_info",
        f"{DENORMAL_MODE} = {FLUSH_DENORMALS}",
    ),
    KnobSetting(
        "waves_per_eu",
        "llvm_func_attrs.amdgpu-waves-per-eu",
        _least_waves,
        "translation_info",
        'llvm_func_attrs = {{"amdgpu-waves-per-eu" = "{}"}}',
    ),
    KnobSetting("peel", "enable_loop_peeling", int, "translation_info", "enable_loop_peeling"),
    KnobSetting("subgroups", "qk.subgroup_basis"),
    KnobSetting("lanes", "qk.lane_basis"),
    KnobSetting("qk_mma", "qk.mma_kind", _instruction),
    KnobSetting("pv_mma", "pv.mma_kind", _instruction),
)
BY_SETTING = {one.setting: one for one in KNOBS}


def knobs_of(settings: Mapping[str, Any]) -> Knobs:
    """Return the knobs among a config's settings. Of a list of lists, such as a basis, the first is the knob."""
    found: dict[str, Knob] = {}
    for name, value in settings.items():
        if declared := BY_SETTING.get(name):
            if declared.read:
                found[declared.knob] = declared.read(value)
        elif name.isidentifier() and value and isinstance(value, list):
            found[name] = tuple(integers(value) or integers(value[0]))
    return {name: knob for name, knob in found.items() if knob}


def integers(value: Any) -> list[int]:
    return value if isinstance(value, list) and all(isinstance(item, int) for item in value) else []


def annotated(config: Config, *annotations: Annotation) -> Config:
    """Return a config that sets these attributes too."""
    lines = (f"op {one.op}: {one.name} = {one.value}" for one in annotations)
    return replace(config, text="\n".join([config.text, *lines]))


def config_parts(text: str) -> tuple[str, list[Annotation]]:
    """Split a config's text into the root op's `compilation_info` and what `annotated` has added."""
    info, *lines = text.split("\nop ")
    parts = (found.groups() for found in map(_ANNOTATION.fullmatch, lines) if found)
    return info, [Annotation(int(op), name, value) for op, name, value in parts]


def mma_attribute(name: object, col_major: bool = False) -> str:
    mnemonic = "virtual_mma_layout" if str(name).startswith("V") else "mma_layout"
    return f"#iree_gpu.{mnemonic}<{name}{', col_major = true' if col_major else ''}>"


def scaled_mma_attribute(name: object, lhs: str, rhs: str, accumulator: str) -> str:
    types = f"lhs_elem_type = {lhs}, rhs_elem_type = {rhs}, acc_elem_type = {accumulator}"
    return f"#iree_gpu.scaled_mma_layout<intrinsic = {name}, {types}>"


def swizzled_copy(row: int, vector: int) -> str:
    swizzle = f"#iree_codegen.xor_shuffle<{row}, {vector}>"
    return f"#iree_gpu.swizzle_operand<copy_config = {PLAIN_COPY}, swizzle = {swizzle}>"


def conditional_transpose(compute_units: int) -> str:
    return f"workgroup_reordering_strategy = #iree_gpu.conditional_transpose<1, {compute_units}>"


def basis(counts: tuple[int, ...], loops: Iterable[int] | None = None) -> str:
    return str([list(counts), list(range(len(counts)) if loops is None else loops)])


def gpu_lowering(knobs: Knobs, *more: str) -> str:
    entries = [f"{key} = {list(tiles(knobs, key))}" for key in _GPU_TILES if tiles(knobs, key)]
    entries += [f"{key} = {basis(tiles(knobs, key))}" for key in _BASES if key in knobs]
    if "mma_kind" in knobs:
        entries.append(f"mma_kind = {mma_attribute(knobs['mma_kind'])}")
    return f"#iree_gpu.lowering_config<{{{', '.join(sorted([*entries, *more]))}}}>"


def gpu_config(knobs: Knobs, lowering: str | None = None, annotations: tuple[Annotation, ...] = ()) -> Config:
    implied = dict(knobs)
    if knobs.get("promotion") in ("swizzle", "direct_load"):
        implied["unpadded_banks"] = 1
    if knobs["pipeline"] != "VectorDistribute":  # Under other pipelines, the lowering config has the order.
        implied.pop("reorder", None)
    options = ", ".join(_printed(implied, "pipeline_options"))
    settings = [f"gpu_pipeline_options = #iree_gpu.pipeline_options<{options}>"] if options else []
    pipeline = (
        f"#iree_gpu.pipeline<{knobs['pipeline']}> "
        f"workgroup_size = [{knobs['threads']}, 1, 1] subgroup_size = {knobs['subgroup_size']}"
    )
    return _config(knobs, lowering or gpu_lowering(knobs), pipeline, settings, annotations)


def buffer_copy_config(knobs: Knobs) -> Config:
    sizes = list(tiles(knobs, "workgroup"))
    return gpu_config(knobs, f"#iree_codegen.lowering_config<tile_sizes = [{sizes}]>")


def cpu_lowering(knobs: Knobs) -> str:
    entries = ", ".join(f"{key} = {list(tiles(knobs, key))}" for key in sorted(CPU_TILINGS) if key in knobs)
    return f"#iree_cpu.lowering_config<{entries}>"


def cpu_config(knobs: Knobs, annotations: tuple[Annotation, ...] = ()) -> Config:
    return _config(knobs, cpu_lowering(knobs), f"#iree_cpu.pipeline<{knobs['pipeline']}>", [], annotations)


def compilation_info(lowering: object, translation: object) -> str:
    return f"#iree_codegen.compilation_info<lowering_config = {lowering}, translation_info = {translation}>"


def _config(
    knobs: Knobs, lowering: str, pipeline: str, settings: list[str], annotations: tuple[Annotation, ...] = ()
) -> Config:
    settings = [*settings, *_printed(knobs, "translation_info")]
    translation = f"{pipeline}, {{{', '.join(settings)}}}" if settings else pipeline
    info = compilation_info(lowering, f"#iree_codegen.translation_info<pipeline = {translation}>")
    return annotated(Config(info, knobs), *annotations)


def _printed(knobs: Knobs, place: str) -> list[str]:
    declared = (one for one in KNOBS if one.place == place)
    return [one.spelling.format(knobs[one.knob]) for one in declared if knobs.get(one.knob)]
