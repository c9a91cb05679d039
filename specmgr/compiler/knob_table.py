"""List all that a stored config sets, for a person to compare it with another.

What a search varies has the name of its knob, as `--knob` spells it. Anything else has its name in the spec.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from iree.compiler import ir

from specmgr.compiler.config_settings import settings_of
from specmgr.compiler.migrations import migrate
from specmgr.compiler.release import DENORMAL_MODE
from specmgr.compiler.session import Compiler
from specmgr.worker import Worker

KnobTable = dict[str, str]

_KNOB_OF_SETTING = {
    "workgroup_size": "threads",
    "promotion_types": "promotion",
    "workgroup_reordering_strategy": "reorder",
    "reorder_workgroups_strategy": "reorder",
    "prefetch_num_stages": "prefetch",
    "no_reduce_shared_memory_bank_conflicts": "unpadded_banks",
    "use_igemm_convolution": "igemm",
    "llvm_func_attrs.amdgpu-waves-per-eu": "waves_per_eu",
    DENORMAL_MODE: "flush_denormals",
    "enable_loop_peeling": "peel",
    "qk.subgroup_basis": "subgroups",
    "qk.lane_basis": "lanes",
    "qk.mma_kind": "qk_mma",
    "pv.mma_kind": "pv_mma",
}
_ANNOTATION = re.compile(r"(\d+): (\S+) = (.*)", re.DOTALL)
_ATTENTION_MATMUL = re.compile(r"^decomposition_config\.(qk|pv)_attrs\.(lowering_config\.)?")
_COLUMN_MAJOR = ", col_major = true"
_DIALECT = re.compile(r"#iree_\w+\.")
_ENUM = re.compile(r"^<(\w+)>$")


def knob_tables(texts: Iterable[str]) -> dict[str, KnobTable]:
    """Read configs that were kept as text, perhaps by an older release. This starts a worker."""
    with Worker(Compiler) as worker:
        return worker.call(_read_each, sorted(set(texts)))


def _read_each(compiler: Compiler, texts: Iterable[str]) -> dict[str, KnobTable]:
    # MLIR's parser crashes on empty text, which stands for a default that IREE chose no config for.
    return {
        text: (_read(compiler, text) or _read(compiler, migrate(text)[0])) if text else {} for text in texts
    }


def _read(compiler: Compiler, text: str) -> KnobTable:
    """Return an empty table for a config that does not parse."""
    root, *annotations = text.split("\nop ")
    with contextlib.suppress(ir.MLIRError):
        table = _as_knobs(settings_of(ir.Attribute.parse(root, compiler.context)))
        for op, name, value in (found.groups() for found in map(_ANNOTATION.fullmatch, annotations) if found):
            settings = settings_of(ir.Attribute.parse(value, compiler.context), name)
            prefix = "" if name == "decomposition_config" else f"op {op}: "
            table |= {prefix + knob: spelt for knob, spelt in _as_knobs(settings).items()}
        return table
    return {}


def _as_knobs(settings: Mapping[str, Any]) -> KnobTable:
    """A setting that is off is left out, so that it does not differ from one that is absent."""
    values = defaultdict(list)
    for setting, value in settings.items():
        name = _ATTENTION_MATMUL.sub(r"\1.", setting).removeprefix("lowering_config.")
        knob = _KNOB_OF_SETTING.get(name, name)
        if knob == "threads" and math.prod(value[1:]) == 1:
            value = value[0]
        if isinstance(value, str) and value.endswith(_COLUMN_MAJOR):
            value = value.removesuffix(_COLUMN_MAJOR)
            values["col_major"].append(knob)
        if value:
            values[knob].append(_spelt(value))
    return {knob: ", ".join(own) for knob, own in values.items()}


def _spelt(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spelt, value))}]"
    return "1" if value is True else _ENUM.sub(r"\1", _DIALECT.sub("", str(value)))
