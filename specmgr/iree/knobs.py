"""Print knobs as IREE's attributes. `config_reader` reads them back.

Knobs are spelled as the keys of IREE's lowering config wherever there is such a key. A fine knob that
is left at its usual value is absent.
"""

from collections.abc import Iterable

from specmgr.core.records import Annotation, Config, Knobs, tiles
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
    options = []
    if knobs.get("prefetch"):
        options.append(f"prefetch_num_stages = {knobs['prefetch']}")
    if knobs.get("unpadded_banks") or knobs.get("promotion") in ("swizzle", "direct_load"):
        options.append("no_reduce_shared_memory_bank_conflicts = true")
    if knobs.get("igemm"):
        options.append("use_igemm_convolution = true")
    if knobs.get("reorder") and knobs["pipeline"] == "VectorDistribute":
        options.append("reorder_workgroups_strategy = <Transpose>")
    settings = [f"gpu_pipeline_options = #iree_gpu.pipeline_options<{', '.join(options)}>"] if options else []
    if knobs.get("flush_denormals"):
        settings.append(f"{DENORMAL_MODE} = {FLUSH_DENORMALS}")
    if knobs.get("waves_per_eu"):
        settings.append(f'llvm_func_attrs = {{"amdgpu-waves-per-eu" = "{knobs["waves_per_eu"]}"}}')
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
    settings = ["enable_loop_peeling"] if knobs.get("peel") else []
    pipeline = f"#iree_cpu.pipeline<{knobs['pipeline']}>"
    return _config(knobs, cpu_lowering(knobs), pipeline, settings, annotations)


def compilation_info(lowering: object, translation: object) -> str:
    return f"#iree_codegen.compilation_info<lowering_config = {lowering}, translation_info = {translation}>"


def _config(
    knobs: Knobs, lowering: str, pipeline: str, settings: list[str], annotations: tuple[Annotation, ...] = ()
) -> Config:
    translation = f"{pipeline}, {{{', '.join(settings)}}}" if settings else pipeline
    info = compilation_info(lowering, f"#iree_codegen.translation_info<pipeline = {translation}>")
    return Config(info, annotations, knobs)
