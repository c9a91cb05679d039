"""A second path in the kernel of a dynamic matmul, for the sizes at which it has only a few rows.

Tiles that suit a thousand rows leave most of the chip idle for one, and IREE's default would then be faster. A rule has
to hold at every size, so the kernel treats those rows as reductions, as that default does.
"""

from collections import defaultdict

import numpy as np

from specmgr.core.graph import Graph
from specmgr.core.index import Index
from specmgr.core.records import Knob, tiles
from specmgr.generators import gpu_model
from specmgr.generators.triton.template import Setting, Template, number
from specmgr.generators.triton.writer import ENTRY, JIT, Kernel, Shortcut, arguments_of

KNOB = "few_rows_block"
"""The `block` of the template `Rows`, which writes that path."""
_MOST_BLOCKS = 4


def blocks_by_warps(template: Template, setting: Setting) -> dict[int, list[Knob]]:
    """Return some blocks for each number of warps that both paths share, by their estimates at the smallest sizes.

    They differ in their rows, which decide how much of the chip is busy and how contiguous its loads are.
    """
    smallest = Setting(
        setting.graph, setting.chip, {name: own[1] for name, own in setting.graph.sizes.items()}
    )
    tilings = list(template.tilings(smallest))
    usages = np.array([template.usage(smallest, tiling) for tiling in tilings], float).T
    order = np.argsort(gpu_model.estimate(setting.chip, gpu_model.Demand(*usages)).cost)
    by_rows: dict[int, dict[int, Knob]] = defaultdict(dict)
    for tiling in (tilings[index] for index in order):
        by_rows[number(tiling, "warps")].setdefault(tiles(tiling, "block")[0], tiling["block"])
    return {warps: list(blocks.values())[:_MOST_BLOCKS] for warps, blocks in by_rows.items()}


def with_second_path(whole: Graph, rows: Index, limit: int, many: Kernel, few: Kernel) -> Kernel:
    """Return a kernel that runs one of two others, by the number of rows."""
    arguments, functions = arguments_of(whole), list[str]()
    for name, kernel in (("few_rows", few), ("many_rows", many)):
        renamed = kernel.text.replace(f"def {ENTRY}(", f"def {name}(")
        functions += (text.strip() for text in renamed.split(JIT)[1:])
    body = [
        f"if {rows} <= {limit}:",
        f"    few_rows({arguments})",
        "else:",
        f"    many_rows({arguments})",
    ]
    functions.append("\n    ".join([f"def {ENTRY}({arguments}):", *body]))
    text = "\n\n".join(JIT + own for own in dict.fromkeys(functions)) + "\n"
    return Kernel(text, many.programs, Shortcut(rows, limit, few.programs))
