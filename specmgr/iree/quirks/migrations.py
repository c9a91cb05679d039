"""The changes to spec syntax between IREE releases, each as an edit of the text.

A migration must leave current syntax alone, so that upgrading twice changes nothing.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from specmgr.iree.ir.text import Edit, Text
from specmgr.iree.release import is_at_least

_GPU_PIPELINES = "Default|BaseLowering|Distribute|Vectorize|VectorDistribute|WinogradVectorize|TileAndFuse"
_CPU_PIPELINES = (
    "Default|DoubleTilingExpert|ConvTileAndDecomposeExpert|Mmt4dTilingExpert|BufferOpsTileAndVectorize"
    "|DataTiling|LinalgExtTileAndVectorize"
)
_SPIRV_PIPELINES = (
    "BaseLowering|BaseDistribute|BaseVectorize|SubgroupReduce|MatmulPromoteVectorize"
    "|CooperativeMatrixVectorize|WinogradVectorize"
)
_VALUE = r"%[\w$.#-]+"
# The name of an instruction, with its input type before its shape and its result type after it.
_OLD_MMA_NAME = r"(MFMA|WMMA)_(F16|BF16|I8|F8\w+?)_(\d+x\d+x\d+)_(F32|I32)"

_Rewrite = Callable[[Text], Iterator[Edit]]


@dataclass(frozen=True)
class Migration:
    """One change of syntax between releases."""

    name: str
    release: str
    """The first release that needs it."""
    rewrite: _Rewrite


def _replace(*pairs: tuple[str, str]) -> _Rewrite:
    """Replace each pattern's group `old`, which is all that the diff then shows."""

    def rewrite(text: Text) -> Iterator[Edit]:
        for pattern, template in pairs:
            for match in text.find(pattern):
                yield Edit(match.start("old"), match.end("old"), match.expand(template))

    return rewrite


def _pipelines(*pairs: tuple[str, str]) -> _Rewrite:
    return _replace(*((rf"\bpipeline\s*=\s*(?P<old>{old})\b", new) for old, new in pairs))


def _dictionary_becomes(head: str, opener: str, closer: str, *, commas: bool = True) -> _Rewrite:
    """Rewrite the `{...}` that follows `head`, since an op's own attributes may no longer be in a dictionary."""

    def rewrite(text: Text) -> Iterator[Edit]:
        for match in text.find(rf"\b{head}(?P<gap>\s*)\{{"):
            opening = match.end() - 1
            closing = text.closing(opening)
            if opener.startswith(","):
                yield Edit(match.start("gap"), match.start("gap"), ",")
            yield Edit(opening, opening + 1, ("" if match["gap"] else " ") + opener.removeprefix(","))
            for item in text.items(opening):
                if typed := re.fullmatch(r"-?\d+(\s*:\s*i\d+)", item.value):
                    yield Edit(item.end - len(typed[1]), item.end, "")
            if not commas:
                for item in text.items(opening)[:-1]:
                    comma = text.code.index(",", item.end)
                    yield Edit(comma, comma + 1, "" if text.code[comma + 1].isspace() else " ")
            yield Edit(closing, closing + 1, closer)

    return rewrite


def _keywords(head: str) -> _Rewrite:
    return _dictionary_becomes(head, "", "", commas=False)


def _apply_patterns_options(text: Text) -> Iterator[Edit]:
    for match in text.find(rf"\btransform\.apply_patterns\s+to\s+{_VALUE}\s*\{{"):
        after_region = text.closing(match.end() - 1) + 1
        if options := re.compile(r"\s*(\{)\s*apply_cse\s*(\})").match(text.code, after_region):
            yield Edit(options.start(1), options.end(2), "apply_cse")


def _transposed_matmuls(text: Text) -> Iterator[Edit]:
    for match in text.find(r"\blinalg\.(?:batch_)?matmul_transpose_[ab]\b"):
        yield Edit(match.start(), match.end(), spelt_today(match[0]))


def spelt_today(name: str) -> str:
    """Return the text that replaces an op's old name. The transposed matmuls became a matmul with maps."""
    plain, _, side = name.partition("_transpose_")
    if not side:
        return name
    batch = "b, " if "batch" in plain else ""
    operands = ("k, m", "k, n", "m, n") if side == "a" else ("m, k", "n, k", "m, n")
    maps = ", ".join(f"affine_map<({batch}m, n, k) -> ({batch}{loops})>" for loops in operands)
    return f"{plain} indexing_maps = [{maps}]"


def _default_form(text: Text) -> Iterator[Edit]:
    """Remove the mark of the default form if the entry point is not just one `foreach_match`."""
    for mark in text.find(r"\biree_codegen\.tuning_spec_with_default_entrypoint\b"):
        head = r"@__kernel_config\s*\([^)]*\)[^{]*\battributes\s*\{[^}]*\}\s*\{"
        if entry := next(text.find(head, mark.end()), None):
            body = text.code[entry.end() : text.closing(entry.end() - 1)]
            if re.findall(r"(?<![!\w.])transform\.(\w+)", body) != ["foreach_match", "yield"]:
                items = text.items(text.enclosing(mark.start()))
                yield from text.remove(items, [item for item in items if item.key == mark[0]])


MIGRATIONS = (
    Migration("mma-type-order", "3.0", _replace((rf"<\s*(?P<old>{_OLD_MMA_NAME})\b", r"\2_\5_\4_\3"))),
    Migration(
        "pipeline-keyword",
        "3.0",
        _replace((r"\btranslation_info\s*(?:=\s*)?<\s*(?P<old>)(?=[A-Z])", "pipeline = ")),
    ),
    Migration(
        "reorder-strategy",
        "3.0",
        _replace((r"\breorder_workgroups_strategy\s*=\s*(?P<old>[A-Z]\w*)", r"<\g<old>>")),
    ),
    Migration("wmma-generation", "3.3", _replace((r"\b(?P<old>WMMA)_[A-Z0-9]+_16x16x16_", "WMMAR3"))),
    Migration("default-form", "3.3", _default_form),
    Migration("transposed-matmul", "3.7", _transposed_matmuls),
    Migration("virtual-mma", "3.7", _replace((r"\bvirtual_mma_layout\s*<\s*(?P<old>intrinsic\s*=\s*)", ""))),
    Migration(
        "matcher-maps",
        "3.8",
        _dictionary_becomes(r"output_type\s*=\s*\w+(?=\s*\{\s*indexing_maps\b)", ",", ""),
    ),
    Migration(
        "prefetch-stages",
        "3.10",
        _replace(
            (r"\b(?P<old>prefetch_shared_memory(\s*=\s*)true)\b", r"prefetch_num_stages\g<2>2"),
            (r"\b(?P<old>prefetch_shared_memory(\s*=\s*)false)\b", r"prefetch_num_stages\g<2>0"),
        ),
    ),
    Migration("gpu-pipeline", "3.12", _pipelines((f"LLVMGPU({_GPU_PIPELINES})", r"#iree_gpu.pipeline<\2>"))),
    Migration(
        "cpu-pipeline",
        "3.12",
        _pipelines(
            (f"(?:CPU)?({_CPU_PIPELINES})", r"#iree_cpu.pipeline<\2>"),
            ("VMVXDefault", "#iree_codegen.vmvx_pipeline"),
        ),
    ),
    Migration(
        "spirv-pipeline", "3.12", _pipelines((f"SPIRV({_SPIRV_PIPELINES})", r"#iree_gpu.spirv_pipeline<\2>"))
    ),
    Migration(
        "special-pipeline",
        "3.12",
        _pipelines(
            ("None", "#iree_codegen.no_pipeline"),
            ("TransformDialectCodegen", "#iree_codegen.transform_dialect_codegen"),
        ),
    ),
    Migration("print-options", "3.12", _keywords(rf"transform\.print(?:\s+{_VALUE})?")),
    Migration("split-options", "3.12", _keywords(rf"transform\.split_handle\s+{_VALUE}")),
    Migration(
        "structured-options",
        "3.12",
        _keywords(rf"transform\.match\.structured\.(?:body|dim|input|init|result)\s+{_VALUE}(?:\[[^\]]*\])?"),
    ),
    Migration("patterns-options", "3.12", _apply_patterns_options),
    Migration(
        "parent-options", "3.12", _dictionary_becomes(rf"transform\.get_parent_op\s+{_VALUE}", "<", ">")
    ),
    Migration(
        "attention-properties",
        "3.13",
        _dictionary_becomes(r"iree_linalg_ext\.(?:online_)?attention(?=\s*\{\s*indexing_maps\b)", "<", ">"),
    ),
)

# What IREE dropped with nothing in its place, by a pattern that finds it.
_REMOVED = {
    r"\bpipeline\s*=\s*((?:LLVMGPU|CPU|SPIRV)\w+)": "IREE no longer has the pipeline {}",
    r"\bmma_schedule\b": "IREE no longer reads an mma_schedule",
    r"\breorder_workgroups_strategy\s*=\s*<\s*(Swizzle)": "IREE no longer has the workgroup order {}",
}


def migrate(spec: str) -> tuple[str, list[tuple[Migration, int]]]:
    """Return the text in the installed release's syntax, and each migration that changed it, with its first line.

    No migration adds or removes a line.
    """
    text, applied = Text(spec), []
    for migration in MIGRATIONS:
        if is_at_least(migration.release) and (edits := list(migration.rewrite(text))):
            applied.append((migration, text.line(min(edits).start)))
            text = Text(text.edited(_keeping_lines(text, edit) for edit in edits))
    return text.text, applied


def removed_feature(text: Text, start: int = 0, end: int | None = None) -> str | None:
    """If a part of some migrated text uses a feature that IREE has dropped, say which."""
    for pattern, reason in _REMOVED.items():
        if match := next(text.find(pattern, start, end), None):
            return reason.format(*match.groups())
    return None


def _keeping_lines(text: Text, edit: Edit) -> Edit:
    lost = text.text.count("\n", edit.start, edit.end) - edit.replacement.count("\n")
    return Edit(edit.start, edit.end, edit.replacement + "\n" * lost)
