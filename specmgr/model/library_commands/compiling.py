"""How BOO and fusilli call IREE's compiler: with which flags, and for which target."""

import re
from collections.abc import Collection

from specmgr.core.records import DeviceInfo, Flags
from specmgr.iree.flags import passes_flag
from specmgr.iree.release import SPLIT_REDUCTION_FLAG
from specmgr.iree.target import Target
from specmgr.model.library_commands.problems import Library

# The flags that each library compiles with.
_BOTH_ON_AMD = (
    "--iree-opt-level=O3",
    "--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",
    SPLIT_REDUCTION_FLAG,
    *passes_flag("iree-preprocessing-backward-data-conv-pipeline"),
)
_FUSILLI_ON_AMD = (
    "--iree-flow-enable-pad-handling",
    "--iree-global-opt-propagate-transposes-through-conv",
    "--iree-global-opt-enable-sink-transpose-through-pad",
    "--iree-dispatch-creation-enable-aggressive-reshape-movement",
)
_BOO_ON_RDNA = ("--iree-dispatch-creation-split-reduction-low-parallelism",)
_BOO_ELSEWHERE = ("--iree-opt-level=O1",)
_RDNA_NAMES = ("gfx10", "gfx11", "gfx12", "rx", "r9", "v7", "w5", "w6", "w7")

# The products of each chip that both libraries name to IREE. A name comes before any other that it starts with.
_PRODUCTS = {
    "gfx908": ("mi100",),
    "gfx90a": ("mi250x", "mi250", "mi210"),
    "gfx942": ("mi300x", "mi300a", "mi308x", "mi325x"),
    "gfx950": ("mi355x", "mi350x"),
    "gfx1100": ("rx7900xtx", "rx7900xt", "w7900", "w7800"),
    "gfx1101": ("rx7800xt", "rx7700xt", "w7700", "v710"),
    "gfx1200": ("rx9060xt",),
    "gfx1201": ("rx9070xt", "rx9070", "r9700"),
}
_BRAND_OR_PARTITION = re.compile(r"^amd (?:instinct|radeon(?: ai)?(?: pro)?) | \(\w+, nps\d+\)$")


def library_flags(libraries: Collection[Library], target: Target) -> Flags:
    """Return those of the libraries' own compiler flags that change which dispatches IREE forms."""
    if target.backend != "hip":
        return _BOO_ELSEWHERE if "BOO" in libraries else ()
    flags: Flags = _BOTH_ON_AMD
    if "fusilli" in libraries:
        flags += _FUSILLI_ON_AMD
    if "BOO" in libraries and target.name.startswith(_RDNA_NAMES):
        flags += _BOO_ON_RDNA
    return flags


def library_target(libraries: Collection[Library], device: DeviceInfo) -> Target | None:
    """Return the product that the libraries compile for on a device, or None if they compile for its chip.

    BOO knows a product only by its whole name, while fusilli looks for it anywhere in the device's.
    """
    name = _BRAND_OR_PARTITION.sub("", device.product.lower()).replace(" ", "")
    for product in _PRODUCTS.get(device.arch, ()):
        if product == name or ("fusilli" in libraries and product in name):
            return Target("hip", product)
    return None


def chip_warnings(target: Target) -> tuple[str, ...]:
    """Warn of a target that names only a chip, where the libraries would name a product."""
    if not (products := _PRODUCTS.get(target.name)):
        return ()
    return (
        f"BOO and fusilli compile for the product, for which IREE has other defaults than for {target.name}, "
        f"so a rule may lose to the default that they run; give --target {' or '.join(products)}",
    )
