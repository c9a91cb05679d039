"""Tell one target from another inside a spec, and look up several chips in one compiler process.

No transform op reads a part of an attribute. A back end shows in the name of the variant that holds a dispatch,
but a chip only in the variant's whole target attribute, which also changes with a product's name and some flags.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from specmgr.core.errors import CompileError, InputError
from specmgr.core.records import Flags
from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import config_families, lowering_configs
from specmgr.iree.flags import named_values, spelled
from specmgr.iree.ir.mlir import ANY_OP
from specmgr.iree.spec_passes import BUILT_IN_ENTRY
from specmgr.iree.target import Chip, Target, read_chip, target_attribute

PRODUCTS = {
    "gfx908": ("mi100",),
    "gfx90a": ("mi210", "mi250", "mi250x"),
    "gfx942": ("mi300a", "mi300x", "mi308x", "mi325x"),
    "gfx950": ("mi350x", "mi355x"),
    "gfx1100": ("rx7900xt", "rx7900xtx", "w7800", "w7900"),
    "gfx1101": ("rx7700xt", "rx7800xt", "v710", "w7700"),
    "gfx1200": ("rx9060xt",),
    "gfx1201": ("r9700", "rx9070", "rx9070xt"),
    "sm_80": ("a100",),
    "sm_86": ("rtx3090",),
    "sm_89": ("rtx4090",),
}
"""The other names that a build may give each chip."""

_CPU_ARCHES = ("x86_64", "arm_64", "riscv_64")
VARIANT_NAMES = {
    "hip": ["rocm_hsaco_fb"],
    "cuda": ["cuda_nvptx_fb"],
    "cpu": [f"{form}_elf_{arch}" for form in ("embedded", "system") for arch in _CPU_ARCHES],
}

_VARIANT = "hal.executable.variant"
_BACKEND_FLAG = re.compile(r"--iree-(rocm|hip|cuda)-")
# Unless a target is given, a rule is taken to be for the first chip here that has one of its instructions.
_IMPLIED_TARGETS = {
    r"NV_": "sm_80",
    r"WMMAR3_": "gfx1100",
    r"WMMAR4_": "gfx1201",
    r"WMMA_": "gfx1250",
    r"MFMA_(?:F32_(?:16x16x32|32x32x16)_B?F16|I32_(?:16x16x64|32x32x32)_I8|\w+_F8(?:E5M2|E4M3FN))$": "gfx950",
}


def instructions(ops: Sequence[Any]) -> frozenset[str]:
    return frozenset(config.mma.name for config in lowering_configs(ops) if config.mma)


def implied_target(ops: Sequence[Any]) -> str | None:
    """Return the target that the instructions or the pipeline of some rules imply."""
    families, names = config_families(ops), instructions(ops)
    chips = (chip for pattern, chip in _IMPLIED_TARGETS.items() if any(re.match(pattern, n) for n in names))
    return "cpu" if "cpu" in families else next(chips, "gfx942" if "gpu" in families else None)


def named_chip(name: str) -> Chip:
    """Return the chip that a target's name stands for. This belongs in a worker whose compiler has no flags."""
    target = Target.parse(name)
    return read_chip(_session(target.flags), target)


@functools.cache
def known_chip(name: str) -> Chip | None:
    with contextlib.suppress(InputError, ValueError):
        return named_chip(name)
    return None


def chip_name(target: str) -> str:
    """Return the same name for a chip and for each of its products, such as gfx942 and mi300x."""
    name = target.lower()
    return chip.name if name != "cpu" and (chip := known_chip(name)) else name


def target_conditions(name: str, products: Iterable[str], options: Iterable[Flags]) -> list[str]:
    """Print the attributes by which a variant shows that it is for a back end or a chip.

    A chip has one for each of its names, with no options and with each set of them.
    """
    if name in VARIANT_NAMES:
        return [f'sym_name = "{variant}"' for variant in VARIANT_NAMES[name]]
    own_flags = (spelled(p for p in named_values(flags) if _BACKEND_FLAG.match(p[0])) for flags in options)
    found = []
    for flags in sorted({(), *own_flags}):
        for product in sorted({name, *products, *PRODUCTS.get(name, ())}):
            # Another release may have had other flags and other products.
            with contextlib.suppress(CompileError, ValueError):
                text = target_attribute(_session((*Target.parse(product).flags, *flags)))
                # specmgr itself configures a model without the entry that names IREE's built-in spec.
                found += [text, BUILT_IN_ENTRY.sub("", text)]
    return [f"target = {text}" for text in dict.fromkeys(found) if text]


def target_checks(conditions: Sequence[str], handle: str, wanted: bool) -> list[str]:
    """Print ops that fail if the variant around `%arg0` has one of these attributes or, if one is `wanted`, none.

    They pass on an op that is in no variant.
    """
    lines = [
        f'%0 = transform.get_parent_op %arg0 <allow_empty_results, op_name = "{_VARIANT}"> : ({handle}) -> {ANY_OP}',
        f"transform.foreach %0 : {ANY_OP} {{",
        f"^bb0(%arg1: {ANY_OP}):",
    ]
    for number, condition in enumerate(conditions, 1):
        match = f'transform.structured.match ops{{["{_VARIANT}"]}} attributes {{{condition}}} in %arg1'
        lines.append(f"  %{number} = {match} : ({ANY_OP}) -> {ANY_OP}")
        if not wanted:
            lines.append(f"  transform.match.operation_empty %{number} : {ANY_OP}")
    if wanted and not conditions:  # This IREE does not know the chip, so no variant can be for it.
        lines.append(f"  transform.match.operation_empty %arg1 : {ANY_OP}")
    elif wanted:
        found = ", ".join(f"%{number}" for number in range(1, len(conditions) + 1))
        lines.append(f"  %found = transform.merge_handles deduplicate {found} : {ANY_OP}")
        split = "transform.split_handle %found pass_through_empty_handle = false"
        lines.append(f"  %variant = {split} : ({ANY_OP}) -> {ANY_OP}")
    return [*lines, "}"]


@functools.cache
def _session(flags: Flags) -> Compiler:
    """Return a compiler whose flags are set on its session alone, so that one process can have several.

    It is never freed, since other caches hold attributes of its context.
    """
    compiler = Compiler()
    compiler.session.set_flags(*flags)
    return compiler
