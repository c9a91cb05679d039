"""Read BOO's commands for PyTorch's matmuls and attention.

Each has an op's name and then four lists, as PyTorch's profiler records them: the shapes, types, strides and
values of its arguments.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from specmgr.core.errors import InputError
from specmgr.model.library_commands.problems import (
    Addend,
    AttentionProblem,
    CommandParser,
    MatmulProblem,
    Problem,
    Stored,
    UnsupportedCommandError,
    check_shapes,
    real_number,
)

ATEN_OPS = {"aten::mm": 2, "aten::bmm": 2, "aten::addmm": 5, "aten::scaled_dot_product_attention": 8}
"""The number of each op's arguments."""

_ELEMENTS = {"float": "f32", "c10::Half": "f16", "c10::BFloat16": "bf16", "bool": "i1"}
_NUMBER = r"(?:0|[1-9][0-9]{0,17})"
_LIST = rf"\[(?:{_NUMBER}(?:,{_NUMBER})*)?\]"
_LISTS = rf"(\[{_LIST}(?:,{_LIST})*\])"
_ARGUMENTS = re.compile(rf"{_LISTS}\[([^][]*)\]{_LISTS}\[([^][]*)\](.*)")
_RUN_OPTIONS = CommandParser({"iter": "", "time": "t"})


@dataclass(frozen=True)
class _Argument:
    """One entry of each of the four lists."""

    shape: list[int]
    type: str
    strides: list[int]
    value: str

    def tensor(self, *ranks: int, is_mask: bool = False) -> Stored:
        if self.type not in _ELEMENTS or (self.type == "bool" and not is_mask):
            raise UnsupportedCommandError(f"the type '{self.type[:40]}' is not supported")
        if len(self.shape) not in ranks or len(self.strides) != len(self.shape):
            wanted = " or ".join(map(str, ranks))
            raise InputError(f"the shape {self.shape} and its strides must each have {wanted} dimensions")
        check_shapes(self.shape)
        return Stored(tuple(self.shape), self._order(), _ELEMENTS[self.type])

    def flag(self) -> bool:
        if self.value not in ("True", "False"):
            raise InputError(f"a value is '{self.value[:40]}', but must be True or False")
        return self.value == "True"

    def _order(self) -> tuple[int, ...]:
        """Return the dimensions in the order of memory. BOO copies a tensor that is not dense to the plain order."""
        plain = tuple(range(len(self.shape)))
        by_stride = tuple(sorted(plain, key=lambda dim: (self.strides[dim], dim), reverse=True))
        return next(filter(self._is_dense, (plain, by_stride)), plain)

    def _is_dense(self, order: Sequence[int]) -> bool:
        sizes = [self.shape[dim] for dim in order]
        steps = ((dim, math.prod(sizes[place + 1 :])) for place, dim in enumerate(order))
        return all(self.shape[dim] == 1 or self.strides[dim] == step for dim, step in steps)


def read_aten(name: str, words: Sequence[str]) -> list[Problem]:
    if not (found := _ARGUMENTS.fullmatch(re.sub(r" ?([][,]) ?", r"\1", " ".join(words)))):
        raise InputError(
            f"{name} needs four whole lists: the shapes, types, strides and values of its arguments"
        )
    _RUN_OPTIONS.parse(found[5].split())
    lists = (json.loads(found[1]), found[2].split(","), json.loads(found[3]), found[4].split(","))
    if any(len(one) != ATEN_OPS[name] for one in lists):
        raise InputError(f"each list of {name} must have {ATEN_OPS[name]} entries")
    arguments = list(map(_Argument, *lists))
    if name == "aten::scaled_dot_product_attention":
        return [_attention(arguments)]
    if name != "aten::addmm":
        return [_product(arguments, rank=3 if name == "aten::bmm" else 2)]
    matmul, bias = _product(arguments[1:3], rank=2), arguments[0].tensor(0, 1, 2)
    _check_broadcast(bias, matmul.shapes[2])
    beta, alpha = real_number("beta", arguments[3].value), real_number("alpha", arguments[4].value)
    addends = (Addend(bias.shape, bias.order, bias.element, beta),) if beta else ()
    return [replace(matmul, alpha=alpha, addends=addends)]


def _product(arguments: Sequence[_Argument], rank: int) -> MatmulProblem:
    a, b = (one.tensor(rank) for one in arguments)
    (*batch, m, k), n = a.shape, b.shape[-1]
    if b.shape != (*batch, k, n) or a.element != b.element:
        raise InputError(f"{a} cannot be multiplied by {b}")
    check_shapes((*batch, m, n))
    return MatmulProblem(
        "BOO", m, n, k, math.prod(batch), (a.element, a.element, a.element), (a.order, b.order)
    )


def _attention(arguments: Sequence[_Argument]) -> AttentionProblem:
    *operands, masking, dropout, causal, scaling, grouped = arguments
    if any(len(one.shape) != 4 for one in operands):
        raise UnsupportedCommandError("attention is tuned only for tensors of 4 dimensions")
    if real_number("dropout_p", dropout.value):
        raise UnsupportedCommandError("attention is tuned only with no dropout")
    query, key, value = (one.tensor(4) for one in operands)
    (batch, heads, rows, depth), (_, key_heads, columns, _) = query.shape, key.shape
    fit = key.shape == (batch, key_heads, columns, depth) and value.shape[:3] == key.shape[:3]
    heads_fit = heads % key_heads == 0 if grouped.flag() else heads == key_heads
    if not (fit and heads_fit and query.element == key.element == value.element):
        raise InputError(f"the query {query}, the key {key} and the value {value} do not go together")
    mask = masking.tensor(2, 3, 4, is_mask=True) if masking.shape else None
    if mask:
        _check_broadcast(mask, (batch, heads, rows, columns))
        if causal.flag():
            raise InputError("attention cannot both have a mask and be causal")
    check_shapes((batch, heads, rows, columns))
    scale = None if scaling.value in ("", "None") else real_number("scale", scaling.value)
    return AttentionProblem(query, key, value, mask, causal.flag(), scale)


def _check_broadcast(tensor: Stored, shape: Sequence[int]) -> None:
    if any(
        size not in (1, whole) for size, whole in zip(reversed(tensor.shape), reversed(shape), strict=False)
    ):
        raise InputError(f"{tensor} cannot be broadcast to {'x'.join(map(str, shape))}")
