"""Find the ops of a model that IREE gives needless or slow dispatches, and write equivalent ops that do better.

Each file has one kind of rewrite. They work on a model at the phase `abi`, and only on tensors of static size.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.iree.ir.mlir import ir, walk
from specmgr.iree.release import ATTENTION
from specmgr.iree.rewrites import (
    attention,
    concats,
    convolutions,
    group_norms,
    pads,
    projections,
    reductions,
    slices,
)
from specmgr.iree.rewrites.replacement import NotRewritableError, Replacement, Rewrite

__all__ = ["KINDS", "Rewrite", "RewriteKind"]


@dataclass(frozen=True)
class RewriteKind:
    """One way to rewrite a model."""

    name: str
    purpose: str
    anchor: str
    """The name of the ops from which it looks for a pattern."""
    rewrite: Callable[[Any, Replacement], Rewrite]
    """Fills in the replacement for one such op, or raises `NotRewritableError`."""
    lowers_pads: bool = False
    """Whether its patterns are of a model whose gathered pads have become fills and insertions."""

    def find(self, module: Any) -> list[Rewrite]:
        """Return the distinct rewrites of this kind for a model, which is left as it is."""
        with module.context, ir.Location.unknown():
            return list(dict.fromkeys(self._each(module)))

    def _each(self, module: Any) -> Iterator[Rewrite]:
        for op in (op for op in walk(module) if op.name == self.anchor and not _is_in_dispatch(op)):
            replacement = Replacement()
            try:
                yield self.rewrite(op, replacement)
            except (NotRewritableError, ir.MLIRError, LookupError, ValueError, AttributeError):
                continue  # The model can still be tuned with ops that no rewrite can read.
            finally:
                replacement.close()


def _is_in_dispatch(op: Any) -> bool:
    """Whether the model has made a dispatch of an op itself."""
    while op := op.parent:
        if op.name.startswith("flow.dispatch") or op.name.endswith(".executable"):
            return True
    return False


KINDS: Sequence[RewriteKind] = (
    RewriteKind(
        "fuse_attention",
        "One op does the two matmuls and the softmax of an attention, so that its scores are never stored.",
        "linalg.generic",
        attention.fuse,
    ),
    RewriteKind(
        "join_projections",
        "One matmul computes the queries, keys and values, and one op rotates the queries and keys.",
        ATTENTION,
        projections.join,
    ),
    RewriteKind(
        "slice_weights",
        "Each half of a gated projection gets its own half of the weights, so that the gate becomes an epilogue.",
        "tensor.extract_slice",
        slices.slice_weights,
    ),
    RewriteKind(
        "reshape_before_slice",
        "A tensor is reshaped before it is sliced, so that the slice's consumer reads it in place.",
        "tensor.expand_shape",
        slices.reshape_first,
    ),
    RewriteKind(
        "gather_concat",
        "One op reads the pieces of a concatenation, where IREE would transpose and copy each.",
        "tensor.concat",
        concats.gather_last,
    ),
    RewriteKind(
        "gather_other_concat",
        "One op reads the pieces of a concatenation that no later gather has taken in.",
        "tensor.concat",
        concats.gather,
    ),
    RewriteKind(
        "read_through_pad",
        "A gather tests its indices, so that no padded copy is made for it.",
        "tensor.extract",
        pads.read_source,
        lowers_pads=True,
    ),
    RewriteKind(
        "share_sum",
        "A sum is rounded from the wider sum of the same terms, which the model computes anyway.",
        "linalg.generic",
        reductions.share_wider_sum,
    ),
    RewriteKind(
        "sum_groups_in_parts",
        "A group norm sums each line of its image first, since a row for each group would leave most of the GPU idle.",
        "linalg.generic",
        group_norms.sum_in_parts,
    ),
    RewriteKind(
        "normalize_image",
        "A group norm scales its image as it is, since a reshape would keep the channels from going last.",
        "tensor.expand_shape",
        group_norms.normalize_image,
    ),
    RewriteKind(
        "depthwise_channels_last",
        "A depthwise convolution has its channels last, as the convolutions around it do.",
        convolutions.DEPTHWISE,
        convolutions.depthwise,
    ),
    RewriteKind(
        "grouped_channels_last",
        "A grouped convolution has its channels last, as the convolutions around it do.",
        "tensor.collapse_shape",
        convolutions.grouped,
    ),
    RewriteKind(
        "reduce_in_steps",
        "A large tensor is reduced to a few elements in two steps, since one would run on a few workgroups.",
        "linalg.generic",
        reductions.in_two_steps,
    ),
)
"""They are applied in this order, each to what the earlier ones have left."""
