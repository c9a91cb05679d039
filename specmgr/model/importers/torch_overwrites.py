"""Copy what an update would overwrite while it is still being read, as in `x.copy_(x.flip(1))`.

IREE writes an update straight into its target, even from a dispatch that reads other elements of that target, and it
drops any `clone` between the two. The copies here are `alias_copy` ops, which `import_fx` makes IREE keep.
"""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from specmgr.model.importers.torch_nodes import RESHAPES, add_call, aten

_SLICE_UPDATES = {aten.slice_scatter: aten.slice, aten.select_scatter: aten.select}
"""The ops that replace a slice, each with the op that reads that slice."""
_INDEXED_UPDATES = {
    *(aten.index_copy, aten.index_put, aten.index_add),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce),
}
_NO_OPS = (*RESHAPES, aten.clone.default, aten._to_copy.default, aten.alias.default)
"""These leave each element where it is, so IREE may give the result the operand's memory."""
_PRODUCTS = {
    *(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm),
    *(aten.conv1d, aten.conv2d, aten.convolution, aten.scaled_dot_product_attention),
}
"""IREE never puts one of these into the dispatch of another that reads its result."""


def copy_overwritten(program: Any) -> None:
    """Add the copies to a functional program. An update of a cache with new rows needs none."""
    graph = program.graph
    nodes = {node.name: node for node in graph.nodes}
    for new, name in program.graph_signature.user_inputs_to_mutate.items():
        argument = nodes[name]
        is_safe = _keeps_rest(nodes[new], argument) and not _returns_old_value(graph, nodes[new])
        if (readers := list(argument.users)) and not is_safe:
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                copy = add_call(nodes[new], aten.alias_copy.default, argument)
            for reader in readers:
                reader.replace_input_with(argument, copy)
    for update in filter(_is_update, nodes.values()):
        target = update.args[0]
        for source in _sources(update):
            if _reads_target(source, update):
                with graph.inserting_before(update):
                    update.replace_input_with(source, add_call(update, aten.alias_copy.default, source))
        update.update_arg(0, target)  # The target may have been a source too.


def _keeps_rest(new: Any, argument: Any) -> bool:
    """Whether a new value is the argument with only parts of it replaced, which IREE does in the right order."""
    while _is_update(new) or new.target in _NO_OPS:
        if _op(new) in _SLICE_UPDATES and _count(new.args[1]) == _count(new):
            return False
        new = new.args[0]
    return new is argument


def _returns_old_value(graph: Any, new: Any) -> bool:
    """Whether a result shares an argument's memory, but is to have a value from before the last update."""
    results = graph.output_node().all_input_nodes
    return any(_memory(one) is _memory(new) and _viewed(one) is not _viewed(new) for one in results)


def _reads_target(source: Any, update: Any) -> bool:
    """Whether the dispatch that writes an update may compute this operand from other elements of the target."""
    memory, place = _memory(update), None
    if _op(update) in _SLICE_UPDATES:
        place = [*_place(update.args[0]), (_SLICE_UPDATES[_op(update)], update.args[2:])]
    # Each entry says whether the node's elements end up where they are in it, and how many products follow it.
    due, seen = [(source, place is not None, 0)], set()
    while due:
        node, is_aligned, products = entry = due.pop()
        products += _op(node) in _PRODUCTS
        if entry in seen or products > 1 or (is_aligned and _place(node) == place):
            continue
        seen.add(entry)
        in_step = _operands_in_step(node) if is_aligned else []
        if not in_step and _memory(node) is memory:
            return True
        if node.target != aten.alias_copy.default:
            due += ((one, one in in_step, products) for one in _operands(node))
    return False


def _operands_in_step(node: Any) -> list[Any]:
    """Return the operands that, if they have as many elements as the result, go into it element by element."""
    if _is_update(node) or node.target in (*_NO_OPS, aten.expand.default):
        return [node.args[0]]
    is_pointwise = node.target == aten.copy.default or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return _operands(node) if is_pointwise else []


def _memory(node: Any) -> Any:
    """Return the tensor in whose memory IREE may keep this one."""
    while _is_update(node := _viewed(node)):
        node = node.args[0]
    return node


def _viewed(node: Any) -> Any:
    """Return the tensor of which this one is a view or a plain copy, or else this one."""
    while node.target in _NO_OPS or getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def _place(node: Any) -> list[Any]:
    """Return a tensor, and the slices that lead from it to this part. PyTorch repeats those nodes."""
    return (
        [*_place(node.args[0]), (_op(node), node.args[1:])]
        if _op(node) in _SLICE_UPDATES.values()
        else [node]
    )


def _is_update(node: Any) -> bool:
    """One that goes by a mask does not count, since it may become an elementwise op."""
    if _op(node) == aten.index_put:
        return all(index is None or index.meta["val"].dtype != torch.bool for index in node.args[1])
    return _op(node) in _SLICE_UPDATES or _op(node) in _INDEXED_UPDATES


def _operands(node: Any) -> list[Any]:
    """Return the nodes whose elements a node reads. A size is not among them, nor is what it overwrites."""
    is_overwrite = node.target in (aten.copy.default, aten.fill.Tensor)
    given = node.args[1:2] if is_overwrite else node.all_input_nodes
    return [one for one in given if isinstance(one.meta.get("val"), torch.Tensor | tuple | list)]


def _sources(update: Any) -> list[Any]:
    """Return an update's values and indices."""
    return [one for one in _operands(update) if one in pytree.tree_leaves((update.args[1:], update.kwargs))]


def _op(node: Any) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _count(node: Any) -> str:
    """Spell a tensor's number of elements, since a comparison of dynamic sizes would constrain them."""
    return str(node.meta["val"].numel())
