"""Write knobs as IREE's attributes, and read them back.

Knobs are spelled as the keys of IREE's lowering config wherever there is such a key. A fine knob that
is left at its usual value is absent.
"""

import re
from collections.abc import Iterable

from specmgr.records import Annotation, Config, Knobs

_GPU_TILES = (
    "padding",
    "padding_conv",
    "partial_reduction",
    "promote_operands",
    "reduction",
    "serial",
    "subgroup",
    "thread",
    "workgroup",
)
_BASES = ("lane_basis", "subgroup_basis")
_CPU_TILES = (
    "cache_parallel",
    "distribution",
    "vector_common_parallel",
    "vector_inner_parallel",
    "vector_reduction",
)

PLAIN_COPY = "#iree_gpu.derived_thread_config"
FLUSH_DENORMALS = 'iree_codegen.denormal_fp_math_f32 = #iree_codegen.denormal_fp_math<"preserve-sign">'


def tiles(knobs: Knobs, name: str) -> tuple[int, ...]:
    value = knobs.get(name, ())
    return value if isinstance(value, tuple) else ()


def mma_attribute(name: object, col_major: bool = False) -> str:
    mnemonic = "virtual_mma_layout" if str(name).startswith("V") else "mma_layout"
    return f"#iree_gpu.{mnemonic}<{name}{', col_major = true' if col_major else ''}>"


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
        settings.append(FLUSH_DENORMALS)
    if knobs.get("waves_per_eu"):
        settings.append(f'llvm_func_attrs = {{"amdgpu-waves-per-eu" = "{knobs["waves_per_eu"]}"}}')
    pipeline = (
        f"#iree_gpu.pipeline<{knobs['pipeline']}> "
        f"workgroup_size = [{knobs['threads']}, 1, 1] subgroup_size = {knobs['subgroup_size']}"
    )
    return _config(knobs, lowering or gpu_lowering(knobs), pipeline, settings, annotations)


def cpu_lowering(knobs: Knobs) -> str:
    entries = ", ".join(f"{key} = {list(tiles(knobs, key))}" for key in _CPU_TILES if key in knobs)
    return f"#iree_cpu.lowering_config<{entries}>"


def cpu_config(knobs: Knobs, annotations: tuple[Annotation, ...] = ()) -> Config:
    settings = ["enable_loop_peeling"] if knobs.get("peel") else []
    return _config(
        knobs, cpu_lowering(knobs), f"#iree_cpu.pipeline<{knobs['pipeline']}>", settings, annotations
    )


def read_knobs(compilation_info: str) -> Knobs:
    """Describe a config from elsewhere, such as the compiler's own, well enough for a search to learn from.

    This reads the printed form, since the bindings have no accessors for the CPU's configs.
    """
    lowering, _, translation = compilation_info.partition("translation_info")
    knobs: dict[str, int | str | tuple[int, ...]] = {
        key: tuple(map(int, numbers.split(",")))
        for key, numbers in re.findall(r"(\w+) = \[\[?(\d[\d, ]*)\]", lowering)
    }
    if found := re.search(r"mma_layout<(\w+)", lowering):
        knobs["mma_kind"] = found[1]
    if found := re.search(r"\.pipeline<(\w+)>", translation):
        knobs["pipeline"] = found[1]
    if found := re.search(r"workgroup_size = \[(\d+), (\d+), (\d+)\]", translation):
        knobs["threads"] = int(found[1]) * int(found[2]) * int(found[3])
    numbers = {
        "subgroup_size": r"subgroup_size = (\d+)",
        "prefetch": r"prefetch_num_stages = ([2-9])",
        "waves_per_eu": r'waves-per-eu" = "(\d+)',
    }
    knobs |= {
        key: int(found[1]) for key, pattern in numbers.items() if (found := re.search(pattern, translation))
    }
    switches = {
        "unpadded_banks": "bank_conflicts = true",
        "igemm": "use_igemm_convolution = true",
        "reorder": "<Transpose>",
        "flush_denormals": FLUSH_DENORMALS,
        "peel": "enable_loop_peeling",
    }
    return knobs | {key: 1 for key, text in switches.items() if text in translation}


def _config(
    knobs: Knobs, lowering: str, pipeline: str, settings: list[str], annotations: tuple[Annotation, ...] = ()
) -> Config:
    translation = f"{pipeline}, {{{', '.join(settings)}}}" if settings else pipeline
    return Config(
        f"#iree_codegen.compilation_info<lowering_config = {lowering}, "
        f"translation_info = #iree_codegen.translation_info<pipeline = {translation}>>",
        annotations,
        knobs,
    )
