"""The records that describe a compute op, for spaces, matchers and lint."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ARGMAX = "iree_linalg_ext.arg_compare"
GATHER, SCATTER = "iree_linalg_ext.gather", "iree_linalg_ext.scatter"

Kind = Literal["contraction", "convolution", "attention", "reduction", "elementwise", "other"]
Form = Literal["plain", "horizontal", "scaled", "fused", "data_tiled"]
"""Which sort of contraction an op is, beyond those that MLIR itself calls one.

- `horizontal`: several matmuls that share their left operand.
- `scaled`: each block of K has a scale of its own, as in MXFP4.
- `fused`: the body does more than multiply and add, such as dequantizing a weight.
- `data_tiled`: the operands are packed into tiles already.
"""


@dataclass(frozen=True)
class Operand:
    """An input or an output of an op."""

    type: str
    element: str
    loops: tuple[tuple[int, ...], ...]
    """For each dimension of the tensor, the loops that index it."""
    computed: bool = False
    """Whether another op of the dispatch computes it."""
    tile_bytes: int = 0
    """How much of it one iteration reads, for an op whose loops count whole tiles."""
    shape: tuple[int | None, ...] | None = None
    """None for a scalar or a buffer. Within a shape, None is a dynamic size."""
    encoded: bool = False
    """Whether its type has a data-tiling encoding that is not materialized yet."""


@dataclass(frozen=True)
class Op:
    """A compute op as a spec sees it. `iree.ir.ops.describe` makes it, for spaces and matchers alike."""

    name: str
    sizes: tuple[int, ...] = ()
    """Each loop's trip count. For a dynamic loop it is the count at the sizes being tuned."""
    dynamic: tuple[bool, ...] = ()
    reductions: tuple[int, ...] = ()
    operands: tuple[Operand, ...] = ()
    """Inputs, then outputs."""
    maps: str = ""
    attributes: str = ""
    """The attributes that tell this op from others of its name and types, as an MLIR dictionary."""
    body: tuple[str, ...] = ()
    """The names of the ops inside it."""
    rounds_to: tuple[str, ...] = ()
    """The types to which those narrow floats, even if they then widen them again."""
    computation: str = ""
    """The body of a `linalg.generic` with its data flow, in a form that is equal for equal bodies."""
    strided: tuple[int, ...] = ()
    """The loops that step through some operand by more than one element."""
    kind: Kind = "other"
    roles: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The loops that play each part in this kind of op, such as `m`, `n` and `k`."""
    steps: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """A convolution's `strides` and `dilations`."""
    as_matmul: "Op | None" = None
    """For a convolution, the implicit GEMM that IREE would turn it into."""
    form: Form = "plain"
    outputs: int = 1
    inner_volume: int = 1
    """The multiply-adds in one iteration, for an op whose loops count whole tiles."""
    k_multiple: int = 1
    """What the length of its last reduction is known to be a multiple of, where that is dynamic."""

    # Each of a space's thousands of tilings asks for these, so they are cached.
    @functools.cached_property
    def parallel(self) -> tuple[int, ...]:
        return tuple(loop for loop in range(len(self.sizes)) if loop not in self.reductions)

    @functools.cached_property
    def factors(self) -> tuple[Operand, Operand, Operand]:
        """The left operand, the right operand and the accumulator of a contraction or a convolution."""
        return self.operands[0], self.operands[1], self.operands[-self.outputs]

    def extent(self, role: str) -> int:
        return math.prod(self.sizes[loop] for loop in self.roles[role])
