"""Rewrite a group norm to work on its image as that is, and not on a long row for each group.

Those few rows would leave most of a GPU idle. Their reshape also keeps IREE from putting the image's channels last.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from specmgr.iree.ir.mlir import ir, producer_name
from specmgr.iree.ir.ops import indexing_maps
from specmgr.iree.rewrites.dimensions import RESHAPES, only_step, unary_step
from specmgr.iree.rewrites.generics import Operand, add_cast, add_generic, is_plain_sum, reshaped
from specmgr.iree.rewrites.replacement import Replacement, Rewrite, producer, require, static_shape

_WHOLE, _ROWS = "(d0, d1, d2) -> (d0, d1, d2)", "(d0, d1, d2) -> (d0, d1, 0)"
# A channel is summed line by line, unless all of it has at most this many elements.
_LONGEST_PART = 256


@dataclass(frozen=True)
class _Grouping:
    """An image in the replacement, with the number of its groups. A part is a line of a channel, or all of one."""

    new: Replacement
    image: Any
    groups: int

    @classmethod
    def of(cls, rows: Any, new: Replacement) -> Self:
        """Find the image that a tensor with a row for each group is made from, perhaps in a wider type."""
        is_widened = unary_step(producer(rows)) == "arith.extf"
        image = producer(rows).operands[0] if is_widened else rows
        for _ in RESHAPES:
            image = producer(image).operands[0] if producer_name(image) in RESHAPES else image
        shape, row_shape = static_shape(image), static_shape(rows)
        require(len(row_shape) == 3 and len(shape) > 2 and shape != row_shape)
        require(shape[0] == row_shape[0] and shape[1] % row_shape[1] == 0)
        image = new.argument(image)
        if is_widened:
            image = add_cast(new, "arith.extf", image, rows.type.element_type)
        return cls(new, image, row_shape[1])

    @property
    def element(self) -> Any:
        return self.image.type.element_type

    @property
    def whole(self) -> Operand:
        return self.image, range(self.image.type.rank)

    @property
    def parts(self) -> range:
        """The dimensions that tell the parts apart."""
        shape = self.image.type.shape
        return range(2 if math.prod(shape[2:]) <= _LONGEST_PART else max(len(shape) - 1, 2))

    def over_parts(self, step: str, *others: Any) -> Any:
        """Add the sum over each part of a term, which is computed from an element and some values of its part."""
        operands = [self.whole, *((one, self.parts) for one in others)]
        return add_generic(self.new, self.image.type.shape, self._adding(step), operands, kept=self.parts)

    def over_groups(self, step: str, of_parts: list[Any], *of_groups: Any) -> Any:
        """Add the sum over each group of a term, which is computed from values of a part and of its group."""
        batch, channels, *rest = of_parts[0].type.shape
        shape = [batch, self.groups, channels // self.groups, *rest]
        operands: list[Operand] = [(reshaped(self.new, one, shape), range(len(shape))) for one in of_parts]
        operands += ((reshaped(self.new, one, shape[:2]), range(2)) for one in of_groups)
        total = add_generic(self.new, shape, self._adding(step), operands, kept=range(2))
        return reshaped(self.new, total, [*shape[:2], 1])

    def _adding(self, step: str) -> str:
        """Return a body that adds the `%term` of some steps to the total, or else its first operand."""
        return f"{step}\n%y = arith.addf {'%term' if step else '%x0'}, %total : {self.element}"


def sum_in_parts(op: Any, new: Replacement) -> Rewrite:
    """Replace the sum of each group's elements, or that of their squared distances from some value."""
    require(is_plain_sum(op) and _maps(op) == [_WHOLE, _ROWS])
    terms = op.operands[0]
    if not _is_step(terms, "arith.mulf", _WHOLE):
        grouping = _Grouping.of(terms, new)
        return new.instead_of(op.results[0], grouping.over_groups("", [grouping.over_parts("")]))
    distances, same, _ = producer(terms).operands
    require(distances == same and _is_step(distances, "arith.subf", _ROWS))
    rows, centre, _ = producer(distances).operands
    return new.instead_of(op.results[0], _squares(_Grouping.of(rows, new), new.argument(centre)))


def _squares(grouping: _Grouping, centre: Any) -> Any:
    """Sum squares about each part's own mean, and then move that to the centre. One pass can then do both sums."""
    kind, sums = grouping.element, grouping.over_parts("")
    count = math.prod(grouping.image.type.shape[len(grouping.parts) :])
    from_mean = f"""%count = arith.constant {count}.0 : {kind}
        %mean = arith.divf %x1, %count : {kind}
        %distance = arith.subf {{}}, %mean : {kind}"""
    within = f"""{from_mean.format("%x0")}
        %term = arith.mulf %distance, %distance : {kind}"""
    between = f"""{from_mean.format("%x2")}
        %square = arith.mulf %distance, %distance : {kind}
        %squares = arith.mulf %square, %count : {kind}
        %term = arith.addf %x0, %squares : {kind}"""
    return grouping.over_groups(between, [grouping.over_parts(within, sums), sums], centre)


def normalize_image(reshape: Any, new: Replacement) -> Rewrite:
    """Replace the centring and the scaling of each group's row, given the reshape that makes an image of those."""
    scaled, result = reshape.operands[0], reshape.results[0]
    scaled = producer(scaled).operands[0] if producer_name(scaled) in RESHAPES else scaled
    require(_is_step(scaled, "arith.mulf", _ROWS))
    centred, scale, _ = producer(scaled).operands
    require(_is_step(centred, "arith.subf", _ROWS))
    rows, mean, _ = producer(centred).operands
    grouping = _Grouping.of(rows, new)
    require(grouping.image.type == result.type)
    kind, shape = grouping.element, static_shape(result)
    # IREE would carry a reshape of the groups' values on to the image, and then fuse neither its cast nor its padding.
    steps = f"""%batch = linalg.index 0 : index
        %channel = linalg.index 1 : index
        %zero = arith.constant 0 : index
        %channels = arith.constant {shape[1] // grouping.groups} : index
        %group = arith.divui %channel, %channels : index
        %mean = tensor.extract %in1[%batch, %group, %zero] : {mean.type}
        %scale = tensor.extract %in2[%batch, %group, %zero] : {scale.type}
        %centred = arith.subf %x0, %mean : {kind}
        %y = arith.mulf %centred, %scale : {kind}"""
    tables = new.argument(mean), new.argument(scale)
    return new.instead_of(result, add_generic(new, shape, steps, [grouping.whole], tables=tables))


def _is_step(value: Any, name: str, second_map: str) -> bool:
    """Whether a value is one op of arithmetic on a tensor of rows, and on another tensor with the given map."""
    if producer_name(value) != "linalg.generic":
        return False
    op = producer(value)
    return _maps(op) == [_WHOLE, second_map, _WHOLE] and only_step(op) == (name, [0, 1])


def _maps(op: Any) -> list[str]:
    return [str(ir.AffineMapAttr(own).value) for own in indexing_maps(op)]
