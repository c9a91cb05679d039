"""Rewrite a gather from a padded tensor, as in PyTorch's adaptive pooling, to read the tensor itself."""

from typing import Any

from specmgr.iree.ir.mlir import find_ops, producer_name
from specmgr.iree.rewrites.dimensions import unchanged
from specmgr.iree.rewrites.replacement import Replacement, Rewrite, producer, require, static_shape


def has_gathered_pads(module: Any) -> bool:
    return any(producer_name(op.operands[0]) == "tensor.pad" for op in find_ops(module, "tensor.extract"))


def read_source(extract: Any, new: Replacement) -> Rewrite:
    """Replace the reading of one element, where the padding has become a fill into which the tensor is inserted."""
    insert = producer(extract.operands[0], "tensor.insert_slice")
    require(len(insert.operands) == 2 and set(insert.attributes["static_strides"]) == {1})
    source, fill = insert.operands[0], producer(insert.operands[1], "linalg.fill").operands[0]
    sizes, whole = static_shape(source), static_shape(insert.results[0])
    require(len(sizes) == len(whole) and fill.type == source.type.element_type)
    tensor, padding = new.argument(source), unchanged(new, fill)
    indices, tests = list(map(new.argument, list(extract.operands)[1:])), []
    for dimension, low in enumerate(insert.attributes["static_offsets"]):
        if sizes[dimension] < whole[dimension]:
            # An index before the tensor wraps around, so one unsigned comparison tests both ends.
            index = new.add(
                f"%c = arith.constant {low} : index %0 = arith.subi %in0, %c : index", indices[dimension]
            )
            last = new.add(f"%0 = arith.constant {sizes[dimension] - 1} : index")
            tests.append(new.add("%0 = arith.cmpi ule, %in0, %in1 : index", index, last))
            indices[dimension] = new.add("%0 = arith.minui %in0, %in1 : index", index, last)
    places = ", ".join(f"%in{number + 1}" for number in range(len(indices)))
    element = new.add(f"%0 = tensor.extract %in0[{places}] : {source.type}", tensor, *indices)
    for test in tests:
        element = new.add(f"%0 = arith.select %in0, %in1, %in2 : {fill.type}", test, element, padding)
    return new.instead_of(extract.results[0], element)
