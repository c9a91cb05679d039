"""What IREE silently ignores in a spec: keys that it does not read, and matchers for ops that it no longer shows."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen

from specmgr.iree.configs import config_families, constants, read_config, read_lowering
from specmgr.iree.ir.mlir import attribute
from specmgr.iree.knobs import CPU_TILINGS, GPU_TILINGS
from specmgr.iree.release import ATTENTION, DENORMAL_MODE, MATCH

_GPU_KEYS = (
    *GPU_TILINGS,
    *("mma_kind", "subgroup_basis", "lane_basis", "promote_operands", "promotion_types", "expand_dims"),
    *("padding", "padding_conv", "convert_acc_gemm", "lowering_strategy", "workgroup_reordering_strategy"),
)
_TRANSLATION_KEYS = (
    *("gpu_pipeline_options", "llvm_func_attrs", "waves_per_eu", DENORMAL_MODE),
    *("enable_loop_peeling", "enable_decomposition", "pipeline_depth", "store_stage"),
)
DECOMPOSITION_KEYS = ("qk_attrs", "pv_attrs", "use_exp2")
RETIRED_KEYS = {
    "subgroup_m_count": "subgroup_basis",
    "subgroup_n_count": "subgroup_basis",
    "thread_basis": "lane_basis",
    "attention_qk_matmul": "col_major = true",
    "attention_pv_matmul": "col_major = true",
    "denormal-fp-math-f32": DENORMAL_MODE,
}

# On a GPU these have become `linalg.generic` by the time that a spec runs.
GENERALIZED_OP = (
    r"linalg\.(?:(?:batch_)?matmul(?:_transpose_[ab])?|matvec|vecmat|dot|(?:depthwise_)?conv_\dd\w*)"
)


def nearest(name: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)), None)


def dictionaries(value: Any) -> Iterator[tuple[str, list[str], Collection[str] | None]]:
    """Yield the name and the keys of each dictionary in an attribute, with the keys that IREE reads there.

    Those are None where any key may be meant.
    """
    if iree_codegen.CompilationInfoAttr.isinstance(value):
        info = iree_codegen.CompilationInfoAttr(value)
        yield from dictionaries(info.lowering_config)
        yield from dictionaries(info.translation_info)
    elif iree_codegen.TranslationInfoAttr.isinstance(value):
        entries = list(iree_codegen.TranslationInfoAttr(value).configuration or ())
        yield "translation_info", [entry.name for entry in entries], _TRANSLATION_KEYS
        nested = (entry for entry in entries if isinstance(entry.attr, ir.DictAttr))
        yield from ((entry.name, [inner.name for inner in entry.attr], None) for entry in nested)
    elif isinstance(value, ir.DictAttr):
        is_decomposition = any(nearest(entry.name, DECOMPOSITION_KEYS) for entry in value)
        known = DECOMPOSITION_KEYS if is_decomposition else None
        yield "decomposition_config", [entry.name for entry in value], known
        for entry in value:
            if entry.name in DECOMPOSITION_KEYS and isinstance(entry.attr, ir.DictAttr):
                yield entry.name, [inner.name for inner in entry.attr], ("lowering_config",)
            yield from dictionaries(entry.attr)
    elif (config := read_lowering(value)).family != "other":
        yield "lowering_config", list(config.entries), _GPU_KEYS if config.family == "gpu" else CPU_TILINGS


def stale_reasons(ops: Sequence[Any]) -> Iterator[str]:
    """Say why a rule that consists of these ops has stopped working, if it has."""
    # A rule asks for an op by a list of names, or by holding an example of it in a DAG matcher.
    wanted = [[name.value for name in attribute(op, "op_names") or ()] or [op.name] for op in ops]
    if [ATTENTION] in wanted or [f"{MATCH}attention"] in wanted:
        yield "specs now see attention as online_attention"
    named = [names[-1] for names in wanted if names and all(re.fullmatch(GENERALIZED_OP, n) for n in names)]
    if named and "gpu" in config_families(ops):
        yield f"on a GPU, specs see {named[0]} as linalg.generic"
    infos = filter(None, map(read_config, constants(ops)))
    if any(info.family == "cpu" and "tile_sizes" in info.lowering.entries for info in infos):
        yield "CPU pipelines now read #iree_cpu.lowering_config"
    keys = (key for value in constants(ops) for _, found, _ in dictionaries(value) for key in found)
    for key in dict.fromkeys(key for key in keys if key in RETIRED_KEYS):
        yield f"IREE ignores '{key}' and reads '{RETIRED_KEYS[key]}'"
