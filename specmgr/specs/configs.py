"""Find what IREE accepts in a config with no word: keys that it ignores, and sizes that cannot work."""

import difflib
import math
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_gpu

from specmgr.specs.pattern import Pattern, loops_of, maps_of
from specmgr.specs.stale import RETIRED_KEYS
from specmgr.specs.text import Text
from specmgr.target import Chip

Fault = tuple[Literal["error", "warning"], str]

_GPU_TILINGS = ("workgroup", "partial_reduction", "reduction", "serial", "thread", "subgroup", "lane")
_CPU_TILINGS = (
    *("distribution", "cache_parallel", "cache_reduction"),
    *("vector_common_parallel", "vector_reduction", "vector_inner_parallel"),
)
_GPU_KEYS = (
    *_GPU_TILINGS,
    *("mma_kind", "subgroup_basis", "lane_basis", "promote_operands", "promotion_types", "expand_dims"),
    *("padding", "padding_conv", "convert_acc_gemm", "lowering_strategy", "workgroup_reordering_strategy"),
)
_TRANSLATION_KEYS = (
    *("gpu_pipeline_options", "llvm_func_attrs", "waves_per_eu", "iree_codegen.denormal_fp_math_f32"),
    *("enable_loop_peeling", "enable_decomposition", "pipeline_depth", "store_stage"),
)
DECOMPOSITION_KEYS = ("qk_attrs", "pv_attrs", "use_exp2")


def nearest(name: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)), None)


def unknown_keys(attribute: Any) -> Iterator[tuple[str, Fault]]:
    """Yield each key that IREE would ignore, at any depth. One that looks like a slip is an error."""
    for place, keys, known in _dictionaries(attribute):
        for key in keys:
            if key not in known and key not in RETIRED_KEYS:
                if meant := nearest(key, known):
                    yield key, ("error", f"unknown key '{key}' in {place}; did you mean '{meant}'?")
                else:
                    yield key, ("warning", f"unknown key '{key}' in {place}, which IREE ignores")


def config_faults(info: Any, pattern: Pattern | None, chip: Chip | None) -> Iterator[Fault]:
    """Check a `compilation_info`, against the op and the chip where they are known."""
    info = iree_codegen.CompilationInfoAttr(info)
    translation = iree_codegen.TranslationInfoAttr(info.translation_info)
    pipeline = str(translation.pass_pipeline)
    maps = maps_of(pattern.traits) if pattern else []
    if pattern and isinstance(given := pattern.annotations.get("indexing_maps"), ir.ArrayAttr):
        maps = [attribute.value for attribute in given]  # The rule interchanges the op's loops.
    if not iree_gpu.LoweringConfigAttr.isinstance(info.lowering_config):
        if pipeline.startswith("#iree_gpu.pipeline") and "#iree_cpu." in str(info.lowering_config):
            yield "error", f"a CPU lowering_config cannot run under {pipeline}"
        for item in _cpu_items(info.lowering_config):
            rank = len(Text(item.value).items(0)) if item.value.startswith("[") else 0
            if item.key in _CPU_TILINGS and maps and rank > maps[0].n_dims:
                yield "error", f"'{item.key}' has {rank} sizes, but the op has {maps[0].n_dims} loops"
        return
    if pipeline.startswith("#iree_cpu."):
        yield "error", f"a GPU lowering_config cannot run under {pipeline}"
        return
    config = _GpuConfig(info.lowering_config)
    kind = str(pattern.traits.get("kind", "")) if pattern else ""
    if faults := list(_shape_faults(config, maps, kind, pipeline)):
        yield from faults
        return
    inner = _decomposed(pattern.annotations.get("decomposition_config")) if pattern else []
    yield from _thread_faults(next(iter(inner), config), translation, chip)
    if chip:
        for part in (config, *inner):
            if part.mma is not None and part.mma_name not in {mma.name for mma in chip.mmas}:
                yield "error", f"{chip.arch} has no instruction {part.mma_name}"
        needed = _shared_bytes(config, maps if kind == "contraction" else [], "TileAndFuse" in pipeline)
        if needed > chip.shared_memory_bytes:
            limit = chip.shared_memory_bytes
            yield "error", f"the promoted tiles need {needed} bytes of shared memory, over the chip's {limit}"
    if pattern and kind in ("contraction", "convolution") and config.mma is not None:
        yield from _type_faults(config, pattern)


class _GpuConfig:
    def __init__(self, attribute: Any) -> None:
        self.attributes = iree_gpu.LoweringConfigAttr(attribute).attributes
        self.mma, self.mma_name = None, ""
        if "mma_kind" in self.attributes:
            kind = self.attributes["mma_kind"]
            for known in (iree_gpu.MMAAttr, iree_gpu.VirtualMMAAttr):
                if known.isinstance(kind):
                    self.mma, self.mma_name = known(kind), re.split("[<>,]", str(kind))[1]

    def instruction_shape(self) -> tuple[int, ...]:
        """Return m, n, k and the number of blocks. `mnk_shape` is wrong for an instruction with several."""
        assert self.mma is not None
        blocked = re.search(r"_(\d+)x(\d+)x(\d+)x(\d+)B_", self.mma_name)
        return tuple(map(int, blocked.groups())) if blocked else (*self.mma.mnk_shape, 1)

    def sizes(self, key: str) -> list[int]:
        """Return a list of integers, or an empty one if the key is absent or holds something else."""
        return _integers(self.attributes[key]) if key in self.attributes else []

    def basis(self, key: str) -> tuple[list[int], list[int]] | None:
        value = self.attributes[key]
        return (
            (_integers(value[0]), _integers(value[1]))
            if isinstance(value, ir.ArrayAttr) and len(value) == 2
            else None
        )


def _integers(attribute: Any) -> list[int]:
    if isinstance(attribute, ir.ArrayAttr) and all(isinstance(item, ir.IntegerAttr) for item in attribute):
        return [item.value for item in attribute]
    return []


def _cpu_items(attribute: Any) -> list[Any]:
    """The bindings have no accessors for a CPU config."""
    text = str(attribute)
    return Text(text).items(text.index("<")) if text.startswith("#iree_cpu.lowering_config<") else []


def _dictionaries(attribute: Any) -> Iterator[tuple[str, list[str], Collection[str]]]:
    if iree_codegen.CompilationInfoAttr.isinstance(attribute):
        info = iree_codegen.CompilationInfoAttr(attribute)
        yield from _dictionaries(info.lowering_config)
        yield from _dictionaries(info.translation_info)
    elif iree_codegen.TranslationInfoAttr.isinstance(attribute):
        configuration = iree_codegen.TranslationInfoAttr(attribute).configuration
        yield (
            "translation_info",
            [entry.name for entry in ir.DictAttr(configuration)] if configuration else [],
            _TRANSLATION_KEYS,
        )
    elif iree_gpu.LoweringConfigAttr.isinstance(attribute):
        yield "lowering_config", [entry.name for entry in _GpuConfig(attribute).attributes], _GPU_KEYS
    elif isinstance(attribute, ir.DictAttr):
        if any(nearest(entry.name, DECOMPOSITION_KEYS) for entry in attribute):
            yield "decomposition_config", [entry.name for entry in attribute], DECOMPOSITION_KEYS
        for entry in attribute:
            if entry.name in DECOMPOSITION_KEYS and isinstance(entry.attr, ir.DictAttr):
                yield entry.name, [inner.name for inner in entry.attr], ("lowering_config",)
            yield from _dictionaries(entry.attr)
    else:
        yield "lowering_config", [item.key for item in _cpu_items(attribute)], _CPU_TILINGS


def _decomposed(attribute: Any) -> list[_GpuConfig]:
    """Return the configs of an attention's two matmuls."""
    parts = [entry.attr for entry in attribute] if isinstance(attribute, ir.DictAttr) else []
    configs = [p["lowering_config"] for p in parts if isinstance(p, ir.DictAttr) and "lowering_config" in p]
    return [_GpuConfig(config) for config in configs if iree_gpu.LoweringConfigAttr.isinstance(config)]


def _shape_faults(config: _GpuConfig, maps: list[Any], kind: str, pipeline: str) -> Iterator[Fault]:
    ranks = {key: len(config.sizes(key)) for key in (*_GPU_TILINGS, "padding") if key in config.attributes}
    for key, rank in ranks.items():
        if (not rank and str(config.attributes[key]) != "[]") or min(config.sizes(key), default=0) < 0:
            yield "error", f"'{key}' must be a list of sizes, not {config.attributes[key]}"
        # IREE pads a short list with zeros, which suits only an op with no matrix instruction to fill.
        elif maps and (
            rank > maps[0].n_dims
            or (rank < maps[0].n_dims and config.mma is not None and kind == "contraction")
        ):
            yield "error", f"'{key}' has {rank} sizes, but the op has {maps[0].n_dims} loops"
        elif config.mma is not None and not maps and rank != ranks.get("workgroup", rank):
            yield "error", f"'{key}' has {rank} sizes, but 'workgroup' has {ranks['workgroup']}"
    for key in ("subgroup_basis", "lane_basis"):
        if key in config.attributes:
            basis = config.basis(key)
            if basis is None or not all(0 <= index < len(basis[0]) for index in basis[1]):
                yield (
                    "error",
                    f"'{key}' must be [counts, indices into the counts], not {config.attributes[key]}",
                )
    if maps and (
        beyond := [index for index in config.sizes("promote_operands") if not 0 <= index < len(maps)]
    ):
        yield "error", f"'promote_operands' names operand {beyond[0]}, but the op has {len(maps)}"
    if config.mma is not None:
        needed = {"TileAndFuse": "subgroup", "VectorDistribute": "subgroup_basis"}.get(pipeline[19:-1])
        for key in filter(None, ("workgroup", "reduction", needed)):
            if key not in config.attributes:
                yield "error", f"a config with an mma_kind needs '{key}' under {pipeline}"


def _thread_faults(config: _GpuConfig, translation: Any, chip: Chip | None) -> Iterator[Fault]:
    if not translation.workgroup_size:
        return
    threads, width = math.prod(translation.workgroup_size), translation.subgroup_size
    if chip and width and width not in chip.subgroup_sizes:
        yield (
            "error",
            f"{chip.arch} has subgroups of {' or '.join(map(str, chip.subgroup_sizes))}, not {width}",
        )
    subgroups = _subgroups(config, str(translation.pass_pipeline))
    tiling = f" for {subgroups} subgroup{'s' * (subgroups != 1)} of {width}" if subgroups and width else ""
    if chip and threads > chip.max_threads:
        yield "error", f"{threads} threads{tiling}, over the chip's {chip.max_threads}"
    elif tiling and threads != subgroups * width:
        yield "error", f"{threads} threads{tiling}; workgroup_size should multiply to {subgroups * width}"


def _subgroups(config: _GpuConfig, pipeline: str) -> int:
    """Return how many subgroups a tiling for a matrix instruction keeps busy, or 0 if it does not say."""
    if config.mma is None:
        return 0
    if "VectorDistribute" in pipeline and "subgroup_basis" in config.attributes:
        basis = config.basis("subgroup_basis")
        return math.prod(basis[0]) if basis else 0
    if "TileAndFuse" not in pipeline:
        return 0
    tiles = list(zip(config.sizes("workgroup"), config.sizes("subgroup"), strict=False))
    if any(bool(outer) != bool(inner) for outer, inner in tiles):
        return 0
    m, n, _, blocks = config.instruction_shape()
    count, rest = divmod(
        math.prod(t[0] or 1 for t in tiles), math.prod(t[1] or 1 for t in tiles) * m * n * blocks
    )
    return 0 if rest else int(count)


def _shared_bytes(config: _GpuConfig, maps: list[Any], counts_instructions: bool) -> int:
    """Return a lower bound, since IREE may pad the tiles or keep several copies."""
    promoted = {0, 1} & set(config.sizes("promote_operands"))
    if config.mma is None or not promoted:
        return 0
    workgroup, reduction = config.sizes("workgroup"), config.sizes("reduction")
    depth = math.prod(size or 1 for size in reduction) * (
        config.instruction_shape()[2] if counts_instructions else 1
    )
    if maps:
        sides = [math.prod(workgroup[i] or 1 for i in loops_of(maps[o]) if i is not None) for o in promoted]
    else:  # With no maps to say which size is whose, a square tile is the smallest.
        sides = [math.isqrt(math.prod(size or 1 for size in workgroup))] * 2 if len(promoted) == 2 else []
    return int(sum(sides) * depth * config.mma.abc_element_types[0].width // 8)


def _type_faults(config: _GpuConfig, pattern: Pattern) -> Iterator[Fault]:
    assert config.mma is not None
    for index, taken in enumerate(map(str, config.mma.abc_element_types[:2])):
        given = pattern.traits.get(f"operand {index} type", taken)
        if given != taken:
            yield "warning", f"{config.mma_name} takes {taken}, but operand {index} is {given}"
            return
