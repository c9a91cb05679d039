"""Edit the graph of a functional PyTorch program, without tracing it again."""

from typing import Any

import torch
from torch._guards import detect_fake_mode

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


def replace_node(node: Any, new: Any) -> None:
    """Put a new node in the place of one, and erase what only that one used."""
    node.replace_all_uses_with(new)
    _erase_unused(node)
    new.name = node.name  # The program's signature names its results.


def add_call(origin: Any, op: Any, *arguments: Any, **keywords: Any) -> Any:
    """Add a node that has the layer and the line of another."""
    node = origin.graph.call_function(op, arguments, keywords)
    values = torch.fx.node.map_arg(arguments, lambda argument: argument.meta["val"])
    with detect_fake_mode(values) or torch.no_grad():
        node.meta = {**origin.meta, "val": op(*values, **keywords)}
    node.meta.pop("tensor_meta", None)
    return node


def _erase_unused(node: Any) -> None:
    if node.op == "call_function" and not node.users and not node._erased:
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in operands:
            _erase_unused(operand)


def static_shape(node: Any) -> tuple[int | None, ...]:
    """Return a tensor's sizes, with None for those that are dynamic."""
    return tuple(size if isinstance(size, int) else None for size in node.meta["val"].shape)
