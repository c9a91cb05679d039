"""Read configs: from an attribute, from a function that IREE has configured, or from stored text."""

import contextlib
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
from specmgr.iree.knobs import DIRECT_LOAD, FLUSH_DENORMALS, compilation_info
from specmgr.iree.quirks.migrations import migrate
from specmgr.iree.release import CONFIG_ANNOTATIONS, DENORMAL_MODE
from specmgr.iree.target import Mma, read_mma

Family = Literal["gpu", "cpu", "other"]


@dataclass(frozen=True)
class LoweringConfig:
    """How one op is tiled."""

    family: Family
    entries: Mapping[str, Any]
    """Integers and lists are Python's own. Any other value is as MLIR prints it."""
    mma: Mma | None = None

    def sizes(self, key: str) -> list[int]:
        """Return a list of integers, or an empty one if the key is absent or holds something else."""
        return _integers(self.entries.get(key))

    def basis(self, key: str) -> tuple[list[int], list[int]] | None:
        """Return the counts of a `subgroup_basis` or `lane_basis`, and the index into them for each loop."""
        value = self.entries.get(key)
        is_pair = isinstance(value, list) and len(value) == 2
        return (_integers(self.entries[key][0]), _integers(self.entries[key][1])) if is_pair else None

    @property
    def knobs(self) -> Knobs:
        """Of a list of lists, such as a basis, the first one is the knob."""
        lists = {key: value for key, value in self.entries.items() if value and isinstance(value, list)}
        sizes = {key: tuple(_integers(value) or _integers(value[0])) for key, value in lists.items()}
        copies = " ".join(map(str, lists.get("promotion_types", ())))
        named = {
            "mma_kind": self.mma.name if self.mma else "",
            "promotion": "direct_load" if DIRECT_LOAD in copies else "swizzle" if "swizzle" in copies else "",
        }
        knobs: Knobs = {**sizes, **named}
        return {key: value for key, value in knobs.items() if value}


@dataclass(frozen=True)
class CompilationInfo:
    """The root op's tiling, and the pipeline that compiles its dispatch."""

    lowering: LoweringConfig
    family: Family
    pipeline: str
    """As it is spelt. Its bare name is the knob `pipeline`."""
    knobs: Knobs


def read_config(value: Any) -> CompilationInfo | None:
    """Return None for anything but a `compilation_info` attribute."""
    if value is None or not iree_codegen.CompilationInfoAttr.isinstance(value):
        return None
    info = iree_codegen.CompilationInfoAttr(value)
    lowering = read_lowering(info.lowering_config)
    translation = iree_codegen.TranslationInfoAttr(info.translation_info)
    family, name = _pipeline(translation.pass_pipeline)
    knobs = {
        "pipeline": name,
        "threads": math.prod(translation.workgroup_size or [0]),
        "subgroup_size": translation.subgroup_size,
        **_settings({entry.name: entry.attr for entry in translation.configuration or ()}),
    }
    present = {name: knob for name, knob in knobs.items() if knob}
    return CompilationInfo(lowering, family, str(translation.pass_pipeline), {**lowering.knobs, **present})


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


def knobs_of_texts(texts: Iterable[str]) -> dict[str, Knobs]:
    """Read the knobs of configs that were kept as text, perhaps by an older release. This starts a worker."""
    with Worker(Compiler) as worker:
        return {text: worker.call(_knobs_of_text, text) if text else {} for text in set(texts)}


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
    """Return the config of a rule that would give the function what it carries, or else `DEFAULT`."""
    carried = [
        Annotation(index, name, str(op.attributes[name]), read_lowering(op.attributes[name]).knobs)
        for index, op in enumerate(compute_ops(function))
        for name in CONFIG_ATTRIBUTES
        if name in op.attributes
    ]
    tiled = [annotation for annotation in carried if annotation.name == "lowering_config"]
    distributed = [a for a in tiled if a.knobs.keys() & {"workgroup", "distribution"}] or tiled
    if not distributed or "translation_info" not in function.attributes:
        return DEFAULT
    root, translation = distributed[-1], function.attributes["translation_info"]
    text = compilation_info(root.value, translation)
    others = tuple(annotation for annotation in carried if annotation is not root)
    info = read_config(ir.Attribute.parse(text, function.context))
    return Config(text, others, info.knobs if info else {})


def carries(function: Any, config: Config) -> bool:
    """Whether a configured function has all of the config. IREE's own remark does not tell."""
    info = ir.Attribute.parse(config.compilation_info, function.context)
    info = iree_codegen.CompilationInfoAttr(info)
    values = (a.value for a in config.annotations if a.name in CONFIG_ATTRIBUTES)
    wanted = {info.lowering_config, *(ir.Attribute.parse(value, function.context) for value in values)}
    present = {attribute(op, name) for op in compute_ops(function) for name in CONFIG_ATTRIBUTES}
    return bool(function.attributes["translation_info"] == info.translation_info and wanted <= present)


def strip_config(function: Any) -> None:
    for op in (function, *compute_ops(function)):
        for key in {"translation_info", *CONFIG_ATTRIBUTES} & set(op.attributes):
            del op.attributes[key]


def _knobs_of_text(compiler: Compiler, text: str) -> Knobs:
    with contextlib.suppress(ir.MLIRError):  # What no longer parses has no knobs.
        root, *annotations = migrate(text)[0].split("\nop ")
        if info := read_config(ir.Attribute.parse(root, compiler.context)):
            values = (line.partition(": decomposition_config = ")[2] for line in annotations)
            matmuls = [read_decomposition(ir.Attribute.parse(v, compiler.context)) for v in values if v]
            return {**info.knobs, **(_attention_knobs(*matmuls[0]) if matmuls else {})}
    return {}


def _attention_knobs(*matmuls: LoweringConfig) -> Knobs:
    """Name the instructions of an attention's matmuls. MLIR sorts their keys, which puts `pv` before `qk`."""
    named = zip(("pv_mma", "qk_mma"), matmuls, strict=False)
    return {name: matmul.mma.name for name, matmul in named if matmul.mma}


def _pipeline(value: Any) -> tuple[Family, str]:
    if iree_gpu.PipelineAttr.isinstance(value):
        return "gpu", iree_gpu.PipelineAttr(value).value.name
    on_cpu = re.fullmatch(r"#iree_cpu\.pipeline<(\w+)>", str(value))
    return ("cpu", on_cpu[1]) if on_cpu else ("other", "")


def _settings(entries: Mapping[str, Any]) -> dict[str, int]:
    """Read the knobs in a `translation_info`'s dictionary. One that is at its usual value is 0."""
    knobs = {
        "flush_denormals": int(str(entries.get(DENORMAL_MODE)) == FLUSH_DENORMALS),
        "peel": int("enable_loop_peeling" in entries),
    }
    if isinstance(llvm := entries.get("llvm_func_attrs"), ir.DictAttr) and "amdgpu-waves-per-eu" in llvm:
        least = str(llvm["amdgpu-waves-per-eu"]).strip('"').partition(",")[0]
        knobs["waves_per_eu"] = int(least) if least.isdigit() else 0
    if (given := entries.get("gpu_pipeline_options")) and iree_gpu.PipelineOptionsAttr.isinstance(given):
        options = iree_gpu.PipelineOptionsAttr(given)
        order = options.reorder_workgroups_strategy
        knobs |= {
            "prefetch": options.prefetch_num_stages if (options.prefetch_num_stages or 0) > 1 else 0,
            "unpadded_banks": int(bool(options.no_reduce_shared_memory_bank_conflicts)),
            "igemm": int(bool(options.use_igemm_convolution)),
            "reorder": int(
                bool(order) and iree_gpu.ReorderWorkgroupsStrategyAttr(order).value.name == "Transpose"
            ),
        }
    return knobs


def _plain(value: Any) -> Any:
    if isinstance(value, ir.ArrayAttr):
        return list(map(_plain, value))
    return value.value if isinstance(value, ir.IntegerAttr) else str(value)


def _integers(value: Any) -> list[int]:
    return value if isinstance(value, list) and all(isinstance(item, int) for item in value) else []


# List all that an attribute of a rule sets, under the names that it has in the spec.
#
# Knobs keep only what a search varies. These settings leave nothing out, so two configs differ only if they do.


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
        return {name: _plain_setting(value)}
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


def _plain_setting(value: Any) -> Any:
    if isinstance(value, ir.ArrayAttr):
        return list(map(_plain_setting, value))
    if isinstance(value, ir.BoolAttr | ir.IntegerAttr | ir.StringAttr):
        return value.value
    return True if isinstance(value, ir.UnitAttr) else str(value)


def _number_or_text(text: str) -> Any:
    return json.loads(text) if re.fullmatch(r"\d+|true|false", text) else text


# List all that a stored config sets, for a person to compare it with another.
#
# What a search varies has the name of its knob, as `--knob` spells it. Anything else has its name in the spec.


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
