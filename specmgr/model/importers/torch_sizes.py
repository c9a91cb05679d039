"""Respell what IREE gets wrong, or cannot import, where a PyTorch program's sizes are dynamic."""

import itertools
import operator
from typing import Any

import torch

from specmgr.model.importers.torch_nodes import RESHAPES, add_call, aten, static_shape


def respell_dynamic_sizes(program: Any) -> None:
    for node in list(program.graph.nodes):
        if node.target in RESHAPES:
            _merge_first(node)
        elif node.target is torch.sym_float:
            # IREE's importer lacks this, but can multiply a size by a float.
            node.target, node.args = operator.mul, (*node.args, 1.0)


def _merge_first(reshape: Any) -> None:
    """Flatten the dynamic axes that a reshape merges, ahead of it.

    If the reshape changes other axes too, IREE takes all but one of those to be of length 1, and reads wrong elements.
    """
    source = reshape.args[0]
    dynamic = [axis for axis, size in enumerate(static_shape(source)) if size is None]
    if static_shape(reshape).count(None) >= len(dynamic):
        return
    ends, kept_ends = _ends(source), set(_ends(reshape))
    with reshape.graph.inserting_before(reshape):
        for first, last in reversed(list(itertools.pairwise(dynamic))):
            if kept_ends.isdisjoint(ends[first:last]):
                source = add_call(reshape, aten.flatten.using_ints, source, first, last)
    reshape.update_arg(0, source)


def _ends(node: Any) -> list[str]:
    """Spell the product of the sizes up to each axis, since a comparison of dynamic sizes would constrain them."""
    return list(map(str, itertools.accumulate(node.meta["val"].shape, operator.mul)))
