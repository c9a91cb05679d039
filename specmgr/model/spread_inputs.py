"""Make up valid, spread values for the inputs that a model only indexes by.

A whole model then reads as much of its tables as its kernels do when they are timed alone.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from specmgr.core import elements, numerics
from specmgr.core.calls import Call, Input
from specmgr.core.records import MOST_INDEX_BYTES, Indices, Tensor
from specmgr.iree.ir.data_flow import DataFlow
from specmgr.iree.ir.executables import exports_of, launched_function
from specmgr.iree.ir.host_code import CallSite
from specmgr.iree.ir.indexing import IndexReader


def with_spread_inputs(module: Any, flow: DataFlow, call: Call, sites: Sequence[CallSite]) -> Call:
    """`module` is at the phase `executable-sources`, and `sites` are the call's launches."""
    made_up = (place for place, given in enumerate(call.inputs) if _is_made_up(given))
    if not (positions := flow.only_indexed_by(call.function, list(made_up))):
        return call
    exports, found = exports_of(module), dict[int, list[Indices]]()
    for site in dict.fromkeys(site for site in sites if site.tag in positions):
        function = launched_function(exports[site.export].parent, site.export, site.workload)
        by_load = IndexReader(function).by_tag(site.constants)
        for load, position in positions[site.tag or 0].items():
            found.setdefault(position, []).append(by_load.get(load, Indices(())))
    # The bounds of one input may rest on those of another, so either all are spread or none is.
    if any(len({len(one.bounds) for one in own}) > 1 or not own[0].bounds for own in found.values()):
        return call
    return replace(
        call, inputs=tuple(_spread(given, place, found) for place, given in enumerate(call.inputs))
    )


def _size_bytes(given: Input) -> int:
    return elements.size_bytes(given.element, math.prod(given.shape or ()))


def _is_made_up(given: Input) -> bool:
    is_integer = given.shape is not None and not elements.is_float(given.element)
    return is_integer and given.data is None and 0 < _size_bytes(given) <= MOST_INDEX_BYTES


def _spread(given: Input, position: int, found: Mapping[int, Sequence[Indices]]) -> Input:
    if position not in found:
        return given
    bounds = tuple(map(min, zip(*(own.bounds for own in found[position]), strict=True)))
    indices = Indices(bounds, unique=any(own.unique for own in found[position]) or None)
    tensor = Tensor(0, 0, _size_bytes(given), given.element, read=True, written=False)
    return replace(given, data=np.resize(numerics.index_values(indices, tensor, position), given.shape or ()))
