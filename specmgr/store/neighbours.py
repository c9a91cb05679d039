"""Say which dispatches are alike, and how nearly, so that a search can start from another's winners."""

import math
from dataclasses import dataclass

from specmgr.core.records import Dispatch

# Another prologue or epilogue counts as this much of a doubling, which ranks a layer's own earlier self first.
_OTHER_OPS = 0.25
# Doubling a length doubles two loops of an attention. Much further off, the leaders do worse than the estimate's picks.
_CLOSE = 2.5
# A variant that `--pipeline` drops early has fewer trials than this, and its leaders are only the first guesses.
_SEARCHED = 8


@dataclass(frozen=True)
class Neighbour:
    """A stored dispatch of the same family as one that is to be searched."""

    key: str
    timed: int
    """How many of its trials have a time."""
    dispatch: Dispatch | None
    """The store does not describe those of format 1."""
    distance: float

    @property
    def is_close(self) -> bool:
        """Whether its fastest configs are likely to be among the other's fastest."""
        return self.distance <= _CLOSE

    @property
    def rank(self) -> tuple[bool, float]:
        """The nearest goes first, but a close one that has been searched goes before any that has hardly been."""
        return not (self.is_close and self.timed >= _SEARCHED), self.distance


def family(dispatch: Dispatch) -> tuple[object, ...]:
    """Return what dispatches have in common when they differ only in size."""
    op = dispatch.op
    return op.kind, op.reductions, [(operand.element, operand.loops) for operand in op.operands]


def distance(one: Dispatch, other: Dispatch) -> float:
    """Count the doublings and halvings of loops that turn one dispatch of a family into another."""
    sizes = zip((*one.op.sizes, one.parts), (*other.op.sizes, other.parts), strict=False)
    doublings = sum(abs(math.log2(max(own, 1) / max(theirs, 1))) for own, theirs in sizes)
    has_same_ops = [op.body for op in one.ops] == [op.body for op in other.ops]
    return doublings if has_same_ops else doublings + _OTHER_OPS
