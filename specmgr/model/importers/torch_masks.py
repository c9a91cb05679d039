"""Give an attention PyTorch's result for a query that its mask hides from every key, as in a batch padded on the left.

IREE gives such a query NaNs, which the next layer spreads to all tokens. PyTorch gives it zeros, or the mean of the
values if the mask has the lowest finite number.
"""

import math
from collections.abc import Collection
from typing import Any

import torch

from specmgr.model.importers.torch_nodes import add_call, aten, replace_node

_MASK = 3
# This swallows any score, but stays finite when IREE multiplies it by log2(e).
_LOWEST_BIAS = -1e30


def guard_hidden_queries(program: Any) -> None:
    """Guard each attention whose mask depends on the data. Any other mask is the same when the model is checked."""
    graph, signature = program.graph, program.graph_signature
    state = signature.buffers_to_mutate.values()
    buffers = (name for name, buffer in signature.inputs_to_buffers.items() if buffer in state)
    varying = _following(graph, {*signature.user_inputs, *buffers})
    attentions = graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    for node in [node for node in attentions if varying.intersection(node.args[_MASK : _MASK + 1])]:
        with graph.inserting_before(node):
            replace_node(node, _guarded(node))


def _guarded(node: Any) -> Any:
    arguments = list(node.args)
    seen = mask = arguments[_MASK]
    if (element := mask.meta["val"].dtype) != torch.bool:
        seen = add_call(node, aten.ne.Scalar, mask, -math.inf)
        if torch.finfo(element).min < _LOWEST_BIAS:
            raised = add_call(node, aten.clamp.default, mask, _LOWEST_BIAS)
            arguments[_MASK] = add_call(node, aten.where.self, seen, raised, mask)
    sees_any = add_call(node, aten.any.dim, seen, -1, True)
    attended = add_call(node, node.target, *arguments, **node.kwargs)
    return add_call(node, aten.where.ScalarOther, sees_any, attended, 0.0)


def _following(graph: Any, inputs: Collection[object]) -> set[Any]:
    """Return the nodes whose values follow from those of some inputs, and not only from their sizes."""
    found: set[Any] = set()
    for node in graph.nodes:
        if node.name in inputs or (
            node.target != aten.sym_size.int and not found.isdisjoint(node.all_input_nodes)
        ):
            found.add(node)
    return found
