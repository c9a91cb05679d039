"""List all that an attribute of a rule sets, under the names that it has in the spec.

Knobs keep only what a search varies. These settings leave nothing out, so two configs differ only if they do.
"""

import json
import re
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_gpu

from specmgr.compiler.config_reader import read_config, read_lowering
from specmgr.compiler.text import Text

_PLAIN_LAYOUT = re.compile(r"#iree_gpu\.(?:virtual_)?mma_layout<(.*)>")


def settings_of(value: Any, name: str = "") -> dict[str, Any]:
    """Flatten an attribute into numbers, strings and lists. The names of nested ones are joined with dots."""
    prefix = f"{name}." if name else ""
    if info := read_config(value):
        whole = iree_codegen.CompilationInfoAttr(value)
        translation = _translation_settings(iree_codegen.TranslationInfoAttr(whole.translation_info))
        translation["pipeline"] = info.knobs.get("pipeline", info.pipeline)
        return settings_of(whole.lowering_config, name) | {prefix + k: v for k, v in translation.items()}
    if iree_codegen.TranslationInfoAttr.isinstance(value):
        found = _translation_settings(iree_codegen.TranslationInfoAttr(value))
    elif isinstance(value, ir.DictAttr):
        found = {k: v for entry in value for k, v in settings_of(entry.attr, entry.name).items()}
    elif iree_gpu.PipelineOptionsAttr.isinstance(value):
        items = Text(text := str(value)).items(text.index("<"))
        return {item.key: _number_or_text(item.value) for item in items}
    elif entries := read_lowering(value).entries:
        found = {key: _without_wrapper(entry) for key, entry in entries.items()}
    else:
        return {name: _plain(value)}
    return {prefix + key: setting for key, setting in found.items()}


def _translation_settings(translation: Any) -> dict[str, Any]:
    found = {
        "pipeline": str(translation.pass_pipeline),
        "codegen_spec": translation.codegen_spec and str(translation.codegen_spec),
        "workgroup_size": list(translation.workgroup_size),
        "subgroup_size": translation.subgroup_size,
    }
    present = {key: setting for key, setting in found.items() if setting}
    return present | (settings_of(translation.configuration) if translation.configuration else {})


def _without_wrapper(entry: Any) -> Any:
    layout = _PLAIN_LAYOUT.fullmatch(entry) if isinstance(entry, str) else None
    return layout[1] if layout else entry


def _plain(value: Any) -> Any:
    if isinstance(value, ir.ArrayAttr):
        return list(map(_plain, value))
    if isinstance(value, ir.BoolAttr | ir.IntegerAttr | ir.StringAttr):
        return value.value
    return True if isinstance(value, ir.UnitAttr) else str(value)


def _number_or_text(text: str) -> Any:
    return json.loads(text) if re.fullmatch(r"\d+|true|false", text) else text
