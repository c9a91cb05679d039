"""Follow one dimension of a tensor back through the ops that compute it, and copy those with another size there."""

import math
from collections.abc import Sequence
from typing import Any

from specmgr.iree.ir.mlir import ir, loops_of, producer_name, top_level_ops, walk
from specmgr.iree.ir.ops import indexing_maps
from specmgr.iree.rewrites.replacement import (
    NotRewritableError,
    Replacement,
    producer,
    require,
    static_shape,
    with_shape,
)

MATMULS = ("linalg.matmul", "linalg.batch_matmul")
RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape")
SIZE_ATTRIBUTES = {"tensor.expand_shape": "static_output_shape", "tensor.extract_slice": "static_sizes"}
"""The attribute in which an op repeats the sizes of its result."""

_CONSTANTS = ("arith.constant", "flow.tensor.constant")


def operand_dimensions(op: Any, dimension: int) -> list[int | None]:
    """Return the dimension of each operand that runs along one of the result's, or None for an operand with none.

    A stretch of the result along that dimension needs only the corresponding stretch of each such operand.
    """
    shape = static_shape(op.results[0])
    if op.name == "tensor.empty":
        return []
    if op.name == "linalg.fill":
        return [None, dimension]
    if op.name == "linalg.transpose":
        return [list(op.attributes["permutation"])[dimension], dimension]
    if op.name in ("linalg.generic", *MATMULS):
        require(all(inner.name != "linalg.index" for inner in walk(op)))
        maps = [own.value for own in indexing_maps(op)]
        indices = (index for own in maps for index in own.results)
        require(all(isinstance(index, ir.AffineDimExpr | ir.AffineConstantExpr) for index in indices))
        loops = list(map(loops_of, maps))
        loop = loops[-1][dimension]
        require(loop is not None and all(own.count(loop) <= 1 for own in loops))
        return [own.index(loop) if loop in own else None for own in loops]
    if op.name == "tensor.concat":
        require(op.attributes["dim"].value != dimension)
        return [dimension] * len(op.operands)
    require(len(op.operands) == 1)
    source = static_shape(op.operands[0])
    if op.name == "tensor.extract_slice":
        require(len(source) == len(shape) and source[dimension] == shape[dimension])
        return [dimension]
    if op.name == "tensor.expand_shape":
        for number, group in enumerate(groups_of(op)):
            if dimension in group and math.prod(shape[group[0] : dimension]) == 1:
                return [number]
    raise NotRewritableError


def resized_copy(new: Replacement, op: Any, operands: Sequence[Any], dimension: int, size: int) -> Any:
    """Copy an op, with another size in one dimension of its result."""
    shape = static_shape(op.results[0])
    shape[dimension] = size
    result = new.copy(op, operands, with_shape(op.results[0], shape))
    if op.name in SIZE_ATTRIBUTES:
        result.owner.attributes[SIZE_ATTRIBUTES[op.name]] = ir.DenseI64ArrayAttr.get(shape)
    return result


def unchanged(new: Replacement, value: Any) -> Any:
    """Return one of the model's values for use in a replacement. A scalar constant is copied, and so is matched."""
    if producer_name(value) == "arith.constant" and not isinstance(value.type, ir.ShapedType):
        return new.copy(producer(value), ())
    return new.argument(value)


def is_whole(op: Any, operand: int) -> bool:
    """Whether an operand's dimensions are all of its op's loops, in their order."""
    own = list(indexing_maps(op))[operand].value
    return loops_of(own) == list(range(own.n_dims))


def only_step(op: Any) -> tuple[str, list[int | None]]:
    """Return the name of the one op in a generic op's body, and which arguments it takes. Others give a blank."""
    first, *rest = top_level_ops(op)
    if len(rest) != 1 or list(rest[0].operands) != list(first.results):
        return "", []
    numbers = {argument: number for number, argument in enumerate(op.regions[0].blocks[0].arguments)}
    return first.name, list(map(numbers.get, first.operands))


def unary_step(op: Any) -> str | None:
    """Return the name of the op in the body, if a generic op only applies that to each element of its one input."""
    if op.name != "linalg.generic" or len(op.operands) != 2 or len(set(indexing_maps(op))) != 1:
        return None
    name, arguments = only_step(op)
    return name if arguments == [0] else None


def groups_of(reshape: Any) -> list[list[int]]:
    return [[dimension.value for dimension in group] for group in reshape.attributes["reassociation"]]


def is_weight(value: Any) -> bool:
    """Whether a value is a constant, so that IREE computes what follows from it only once."""
    if producer_name(value) != "util.global.load":
        return producer_name(value) in _CONSTANTS
    load = scope = producer(value)
    while scope.name != "builtin.module":
        scope = scope.parent
    return "is_mutable" not in ir.SymbolTable(scope)[load.attributes["global"].value].attributes


def follows_from_weights(value: Any) -> bool:
    """Whether a value is a constant, or is computed from constants by generic ops alone."""
    if producer_name(value) == "linalg.generic":
        return all(map(follows_from_weights, value.owner.operands))
    return producer_name(value) == "tensor.empty" or is_weight(value)
