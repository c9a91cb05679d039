"""Find the faults that IREE accepts in a config with no error: ignored keys, and sizes that cannot work."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from specmgr.core import elements
from specmgr.core.errors import counted
from specmgr.iree.configs import CompilationInfo, LoweringConfig, read_decomposition
from specmgr.iree.ir.mlir import ir, loops_of
from specmgr.iree.knobs import CPU_TILINGS, GPU_TILINGS
from specmgr.iree.quirks.ignored import RETIRED_KEYS, dictionaries, nearest
from specmgr.iree.target import Chip, shared_bytes
from specmgr.specs.analysis import RuleAnalysis
from specmgr.specs.matcher import maps_of

Fault = tuple[Literal["error", "warning"], str]


def unknown_keys(value: Any) -> Iterator[Fault]:
    """Find each key that IREE would ignore, at any depth. One that looks like a typo is an error."""
    for place, keys, known in dictionaries(value):
        for key in (key for key in keys if known and key not in known and key not in RETIRED_KEYS):
            if meant := nearest(key, known or ()):
                yield "error", f"unknown key '{key}' in {place}; did you mean '{meant}'?"
            else:
                yield "warning", f"unknown key '{key}' in {place}, which IREE ignores"


def config_faults(info: CompilationInfo, rule: RuleAnalysis | None, chip: Chip | None) -> Iterator[Fault]:
    """Check a config, against the op that its rule matches and against the chip where those are known."""
    config = info.lowering
    traits, annotations = (rule.matcher.traits, rule.annotations) if rule else ({}, {})
    maps, kind = maps_of(traits), str(traits.get("kind", ""))
    if isinstance(given := annotations.get("indexing_maps"), ir.ArrayAttr):
        maps = [attribute.value for attribute in given]  # The rule interchanges the op's loops.
    if {config.family, info.family} == {"cpu", "gpu"}:
        yield "error", f"a {config.family.upper()} lowering_config cannot run under {info.pipeline}"
    if config.family == "cpu" and maps:
        for key, sizes in config.entries.items():
            if key in CPU_TILINGS and isinstance(sizes, list) and len(sizes) > maps[0].n_dims:
                yield "error", f"'{key}' has {len(sizes)} sizes, but the op has {maps[0].n_dims} loops"
    if config.family != "gpu" or info.family == "cpu":
        return
    if faults := list(_shape_faults(info, maps, kind)):
        yield from faults
        return
    inner = read_decomposition(annotations.get("decomposition_config"))
    yield from _thread_faults(next(iter(inner), config), info, chip)
    if chip:
        for part in (config, *inner):
            if part.mma and part.mma.name not in {mma.name for mma in chip.mmas}:
                yield "error", f"{chip.arch} has no instruction {part.mma.name}"
        needed = _least_shared_bytes(info, maps if kind == "contraction" else [])
        limit = chip.shared_memory_bytes
        if needed > limit:
            yield "error", f"the promoted tiles need {needed} bytes of shared memory, over the chip's {limit}"
    if config.mma and kind in ("contraction", "convolution"):
        for index, taken in enumerate(config.mma.types[:2]):
            if (actual := traits.get(f"operand {index} type", taken)) != taken:
                yield "warning", f"{config.mma.name} takes {taken}, but operand {index} is {actual}"
                return


def _shape_faults(info: CompilationInfo, maps: list[Any], kind: str) -> Iterator[Fault]:
    config = info.lowering
    ranks = {key: len(config.sizes(key)) for key in (*GPU_TILINGS, "padding") if key in config.entries}
    fills_instructions = config.mma and kind == "contraction"
    for key, rank in ranks.items():
        if config.sizes(key) != config.entries[key] or min(config.sizes(key), default=0) < 0:
            yield "error", f"'{key}' must be a list of sizes, not {config.entries[key]}"
        # IREE pads a short list with zeros, which suits only an op with no matrix instruction to fill.
        elif maps and rank != maps[0].n_dims and (rank > maps[0].n_dims or fills_instructions):
            yield "error", f"'{key}' has {rank} sizes, but the op has {maps[0].n_dims} loops"
        elif config.mma and not maps and rank != ranks.get("workgroup", rank):
            yield "error", f"'{key}' has {rank} sizes, but 'workgroup' has {ranks['workgroup']}"
    loops = ranks.get("workgroup") if config.mma else None
    if maps and kind == "contraction":  # A convolution may be tiled as a matmul, which has other loops.
        loops = maps[0].n_dims
    for key in (key for key in ("subgroup_basis", "lane_basis") if key in config.entries):
        basis = config.basis(key)
        if basis is None or not all(0 <= index < len(basis[0]) for index in basis[1]):
            yield "error", f"'{key}' must be [counts, indices into the counts], not {config.entries[key]}"
        elif loops and len(basis[1]) != loops:
            yield "error", f"'{key}' maps {len(basis[1])} loops, but the op has {loops}"
    if maps and (beyond := [i for i in config.sizes("promote_operands") if not 0 <= i < len(maps)]):
        yield "error", f"'promote_operands' names operand {beyond[0]}, but the op has {len(maps)}"
    if config.mma:
        levels = {"TileAndFuse": "subgroup", "VectorDistribute": "subgroup_basis"}
        for key in filter(None, ("workgroup", "reduction", levels.get(str(info.knobs.get("pipeline"))))):
            if key not in config.entries:
                yield "error", f"a config with an mma_kind needs '{key}' under {info.pipeline}"


def _thread_faults(config: LoweringConfig, info: CompilationInfo, chip: Chip | None) -> Iterator[Fault]:
    threads, width = (int(str(info.knobs.get(name, 0))) for name in ("threads", "subgroup_size"))
    if not threads:
        return
    if chip and width and width not in chip.subgroup_sizes:
        sizes = " or ".join(map(str, chip.subgroup_sizes))
        yield "error", f"{chip.arch} has subgroups of {sizes}, not {width}"
    subgroups = _subgroups(config, info.knobs.get("pipeline"))
    tiling = f" for {counted(subgroups, 'subgroup')} of {width}" if subgroups and width else ""
    if chip and threads > chip.max_threads:
        yield "error", f"{threads} threads{tiling}, over the chip's {chip.max_threads}"
    elif tiling and threads != subgroups * width:
        yield "error", f"{threads} threads{tiling}; workgroup_size should multiply to {subgroups * width}"


def _subgroups(config: LoweringConfig, pipeline: object) -> int:
    """Return how many subgroups a tiling for a matrix instruction keeps busy, or 0 if it does not say."""
    if config.mma and pipeline == "VectorDistribute" and (basis := config.basis("subgroup_basis")):
        return math.prod(basis[0])
    pairs = list(zip(config.sizes("workgroup"), config.sizes("subgroup"), strict=False))
    mismatched = any(bool(outer) != bool(inner) for outer, inner in pairs)
    if not config.mma or pipeline != "TileAndFuse" or mismatched:
        return 0
    each = math.prod(inner or 1 for _, inner in pairs) * config.mma.m * config.mma.n * config.mma.batch
    count, rest = divmod(math.prod(outer or 1 for outer, _ in pairs), each)
    return 0 if rest else count


def _least_shared_bytes(info: CompilationInfo, maps: list[Any]) -> int:
    """Return a lower bound on the promoted tiles' shared memory. IREE may pad them or keep several copies."""
    config, workgroup = info.lowering, info.lowering.sizes("workgroup")
    promoted = {0, 1} & set(config.sizes("promote_operands"))
    if not config.mma:
        return 0
    unit = config.mma.k if info.knobs.get("pipeline") == "TileAndFuse" else 1
    depth = unit * math.prod(size or 1 for size in config.sizes("reduction"))
    if maps:
        sides = [math.prod(workgroup[i] or 1 for i in loops_of(maps[o]) if i is not None) for o in promoted]
    else:  # With no maps to say which size belongs to which operand, a square tile is the smallest.
        sides = [math.isqrt(math.prod(size or 1 for size in workgroup))] * 2 if len(promoted) == 2 else []
    return int(shared_bytes(sum(sides), elements.size_bytes(config.mma.types[0], depth), padding=0))
