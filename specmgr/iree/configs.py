"""Read configs: from an attribute, from a function that IREE has configured, or from stored text."""

import contextlib
import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_gpu

from specmgr.core.records import DEFAULT, Annotation, Config, Knobs
from specmgr.core.worker import Worker
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import attribute, walk
from specmgr.iree.ir.ops import CONFIG_ATTRIBUTES, compute_ops
from specmgr.iree.ir.text import Text
from specmgr.iree.knobs import BY_SETTING, annotated, compilation_info, config_parts, integers, knobs_of
from specmgr.iree.quirks.migrations import migrate
from specmgr.iree.release import CONFIG_ANNOTATIONS
from specmgr.iree.target import Mma, read_mma

Family = Literal["gpu", "cpu", "other"]
Settings = dict[str, Any]

_PLAIN_LAYOUT = re.compile(r"#iree_gpu\.(?:virtual_)?mma_layout<(.*)>")
_ATTENTION_MATMUL = re.compile(r"^decomposition_config\.(qk|pv)_attrs\.(lowering_config\.)?")
_COLUMN_MAJOR = ", col_major = true"


@dataclass(frozen=True)
class LoweringConfig:
    """How one op is tiled."""

    family: Family
    entries: Mapping[str, Any]
    """Integers and lists are Python's own. Any other value is as MLIR prints it."""
    mma: Mma | None = None

    def sizes(self, key: str) -> list[int]:
        """Return a list of integers, or an empty one if the key is absent or holds something else."""
        return integers(self.entries.get(key))

    def basis(self, key: str) -> tuple[list[int], list[int]] | None:
        """Return the counts of a `subgroup_basis` or `lane_basis`, and the index into them for each loop."""
        if isinstance(value := self.entries.get(key), list) and len(value) == 2:
            return integers(value[0]), integers(value[1])
        return None


@dataclass(frozen=True)
class CompilationInfo:
    """The root op's tiling, and the pipeline that compiles its dispatch."""

    lowering: LoweringConfig
    family: Family
    pipeline: str
    """The whole attribute, as MLIR prints it. Its bare name is the knob `pipeline`."""
    attribute: Any

    @functools.cached_property
    def knobs(self) -> Knobs:
        return knobs_of(settings_of(self.attribute))


def read_config(value: Any) -> CompilationInfo | None:
    """Read a `compilation_info` attribute, or return None for any other value."""
    if value is None or not iree_codegen.CompilationInfoAttr.isinstance(value):
        return None
    info = iree_codegen.CompilationInfoAttr(value)
    pipeline = iree_codegen.TranslationInfoAttr(info.translation_info).pass_pipeline
    return CompilationInfo(read_lowering(info.lowering_config), _pipeline(pipeline)[0], str(pipeline), value)


def read_lowering(value: Any) -> LoweringConfig:
    if iree_gpu.LoweringConfigAttr.isinstance(value):
        entries = {entry.name: entry.attr for entry in iree_gpu.LoweringConfigAttr(value).attributes}
        mma = read_mma(entries["mma_kind"]) if "mma_kind" in entries else None
        return LoweringConfig("gpu", {key: _plain(entry) for key, entry in entries.items()}, mma)
    # The bindings have no accessors for the CPU's config, or for the generic one.
    name, _, _ = (text := str(value)).partition("<")
    items = Text(text).items(len(name)) if name.endswith(".lowering_config") else []
    return LoweringConfig(
        "cpu" if name == "#iree_cpu.lowering_config" else "other",
        {i.key: json.loads(i.value) if re.fullmatch(r"[][\d, -]+", i.value) else i.value for i in items},
    )


def read_decomposition(value: Any) -> list[LoweringConfig]:
    """Return the configs of the two matmuls in an attention's `decomposition_config`."""
    parts = [entry.attr for entry in value] if isinstance(value, ir.DictAttr) else []
    configs = (p["lowering_config"] for p in parts if isinstance(p, ir.DictAttr) and "lowering_config" in p)
    return [config for config in map(read_lowering, configs) if config.family == "gpu"]


def constants(ops: Sequence[Any]) -> list[Any]:
    return [op.attributes["value"] for op in ops if op.name == "transform.param.constant"]


def lowering_configs(ops: Sequence[Any]) -> list[LoweringConfig]:
    """Return every tiling in the constants among a rule's ops."""
    values = constants(ops)
    roots = (info.lowering if (info := read_config(value)) else read_lowering(value) for value in values)
    return [*roots, *(config for value in values for config in read_decomposition(value))]


def config_families(ops: Sequence[Any]) -> set[Family]:
    """Return whether a rule's tilings and pipelines are for a `gpu`, a `cpu`, or both."""
    infos = filter(None, map(read_config, constants(ops)))
    return {*(info.family for info in infos), *(config.family for config in lowering_configs(ops))}


def has_config(function: Any) -> bool:
    return any(name in op.attributes for op in walk(function) for name in CONFIG_ANNOTATIONS)


def applied_config(function: Any) -> Config:
    """Return the config that a configured function has, as a rule would set it, or `DEFAULT` if it has none."""
    return applied_parts(function)[0]


def applied_parts(function: Any) -> tuple[Config, tuple[Annotation, ...]]:
    """Return a function's `applied_config`, and the annotations that this has besides the root op's config."""
    carried = [
        Annotation(index, name, str(op.attributes[name]), knobs_of(settings_of(op.attributes[name])))
        for index, op in enumerate(compute_ops(function))
        for name in CONFIG_ATTRIBUTES
        if name in op.attributes
    ]
    tiled = [annotation for annotation in carried if annotation.name == "lowering_config"]
    distributed = [a for a in tiled if a.knobs.keys() & {"workgroup", "distribution"}] or tiled
    if not distributed or "translation_info" not in function.attributes:
        return DEFAULT, ()
    root = distributed[-1]
    text = compilation_info(root.value, function.attributes["translation_info"])
    others = tuple(annotation for annotation in carried if annotation is not root)
    knobs = knobs_of(settings_of(ir.Attribute.parse(text, function.context)))
    return annotated(Config(text, knobs), *others), others


def carries(function: Any, config: Config) -> bool:
    """Whether a configured function has all of the config. IREE's own remark does not tell."""
    text, annotations = config_parts(config.text)
    info = iree_codegen.CompilationInfoAttr(ir.Attribute.parse(text, function.context))
    values = (one.value for one in annotations if one.name in CONFIG_ATTRIBUTES)
    wanted = {info.lowering_config, *(ir.Attribute.parse(value, function.context) for value in values)}
    present = {attribute(op, name) for op in compute_ops(function) for name in CONFIG_ATTRIBUTES}
    return bool(function.attributes["translation_info"] == info.translation_info and wanted <= present)


def strip_config(function: Any) -> None:
    for op in (function, *compute_ops(function)):
        for key in {"translation_info", *CONFIG_ATTRIBUTES} & set(op.attributes):
            del op.attributes[key]


def settings_of(value: Any, name: str = "") -> Settings:
    """Flatten an attribute into numbers, strings and lists. The names of nested ones are joined with dots.

    Knobs keep only what a search varies. Settings leave nothing out, so two configs differ only if these do.
    """
    prefix = f"{name}." if name else ""
    if iree_codegen.CompilationInfoAttr.isinstance(value):
        info = iree_codegen.CompilationInfoAttr(value)
        translation = iree_codegen.TranslationInfoAttr(info.translation_info)
        found = settings_of(info.lowering_config) | _translation_settings(translation)
        found["pipeline"] = _pipeline(translation.pass_pipeline)[1] or found["pipeline"]
    elif iree_codegen.TranslationInfoAttr.isinstance(value):
        found = _translation_settings(iree_codegen.TranslationInfoAttr(value))
    elif isinstance(value, ir.DictAttr):
        found = {k: v for entry in value for k, v in settings_of(entry.attr, entry.name).items()}
    elif iree_gpu.PipelineOptionsAttr.isinstance(value):
        items = Text(text := str(value)).items(text.index("<"))
        return {item.key: _number_or_text(item.value) for item in items}
    elif entries := read_lowering(value).entries:
        found = {key: _without_wrapper(entry) for key, entry in entries.items()}
    else:
        return {name: _plain_setting(value)}
    return {prefix + key: setting for key, setting in found.items()}


def knobs_of_texts(texts: Iterable[str]) -> dict[str, Knobs]:
    """Read the knobs of stored configs. This starts a worker."""
    return {text: knobs_of(settings) for text, settings in _settings_of_texts(texts).items()}


def knob_tables(texts: Iterable[str]) -> dict[str, dict[str, str]]:
    """List the settings of stored configs by name, for a person to compare them. This starts a worker."""
    return {text: _knob_table(settings) for text, settings in _settings_of_texts(texts).items()}


def _settings_of_texts(texts: Iterable[str]) -> dict[str, Settings]:
    with Worker(Compiler) as worker:
        return worker.call(_read_texts, sorted(set(texts)))


def _read_texts(compiler: Compiler, texts: Iterable[str]) -> dict[str, Settings]:
    """Read the settings of each config. One that does not parse, even after migration, has none."""

    def read(text: str) -> Settings:
        info, annotations = config_parts(text)
        with contextlib.suppress(ir.MLIRError):
            found = settings_of(ir.Attribute.parse(info, compiler.context))
            for one in annotations:
                prefix = "" if one.name == "decomposition_config" else f"op {one.op}: "
                own = settings_of(ir.Attribute.parse(one.value, compiler.context), one.name)
                found |= {prefix + _short_name(name): value for name, value in own.items()}
            return found
        return {}

    # MLIR's parser crashes on empty text, which stands for a default that IREE chose no config for.
    return {text: (read(text) or read(migrate(text)[0])) if text else {} for text in texts}


def _short_name(setting: str) -> str:
    return _ATTENTION_MATMUL.sub(r"\1.", setting).removeprefix("lowering_config.")


def _knob_table(settings: Settings) -> dict[str, str]:
    """Name each setting as `--knob` does, and leave out those that are off, which do not differ from absent ones."""
    values = defaultdict(list)
    for setting, value in settings.items():
        op, colon, name = setting.rpartition(": ")
        knob = BY_SETTING[name].knob if name in BY_SETTING else name
        if knob == "threads" and math.prod(value[1:]) == 1:
            value = value[0]
        if isinstance(value, str) and value.endswith(_COLUMN_MAJOR):
            value = value.removesuffix(_COLUMN_MAJOR)
            values[f"{op}{colon}col_major"].append(knob)
        if value:
            values[f"{op}{colon}{knob}"].append(_spelt(value))
    return {knob: ", ".join(own) for knob, own in values.items()}


def _spelt(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spelt, value))}]"
    return "1" if value is True else re.sub(r"^<(\w+)>$", r"\1", re.sub(r"#iree_\w+\.", "", str(value)))


def _pipeline(value: Any) -> tuple[Family, str]:
    if iree_gpu.PipelineAttr.isinstance(value):
        return "gpu", iree_gpu.PipelineAttr(value).value.name
    on_cpu = re.fullmatch(r"#iree_cpu\.pipeline<(\w+)>", str(value))
    return ("cpu", on_cpu[1]) if on_cpu else ("other", "")


def _translation_settings(translation: Any) -> Settings:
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
    return value.value if isinstance(value, ir.IntegerAttr) else str(value)


def _plain_setting(value: Any) -> Any:
    if isinstance(value, ir.ArrayAttr):
        return list(map(_plain_setting, value))
    if isinstance(value, ir.BoolAttr | ir.IntegerAttr | ir.StringAttr):
        return value.value
    return True if isinstance(value, ir.UnitAttr) else str(value)


def _number_or_text(text: str) -> Any:
    return json.loads(text) if re.fullmatch(r"\d+|true|false", text) else text
