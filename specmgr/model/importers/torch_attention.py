"""Rewrite one token's grouped-query attention, so that it reads each head of keys and values where it lies.

PyTorch's models repeat those heads to match the query's. IREE fuses that repeat into the attention of several
tokens, but for a single one it copies the whole cache, once for each query head of a group.
"""

from typing import Any

from torch.fx.operator_schemas import normalize_function

from specmgr.model.importers.torch_nodes import RESHAPES, add_call, aten, replace_node, static_shape


def group_queries(program: Any) -> None:
    """In a functional program, make the query heads that share their keys the rows of one head."""
    graph = program.graph
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        normalized = normalize_function(
            node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True
        )
        given = dict(normalized.kwargs) if normalized else {}
        if not given or given["is_causal"] or len(static_shape(given["query"])) != 4:
            continue
        query, mask = given["query"], given["attn_mask"]
        key, value = _before_repeat(given["key"]), _before_repeat(given["value"])
        if len(static_shape(key)) != 4 or len(static_shape(value)) != 4:
            continue
        heads, groups = static_shape(query)[1], static_shape(key)[1]
        if (
            static_shape(query)[2] != 1
            or not heads
            or not groups
            or groups >= heads
            or static_shape(value)[1] != groups
        ):
            continue
        with graph.inserting_before(node):
            while mask is not None and len(static_shape(mask)) < 4:
                mask = add_call(node, aten.unsqueeze.default, mask, 0)
            if mask is not None and static_shape(mask)[1] == heads:
                mask = _grouped(mask, groups, heads, node)
            arguments = (_grouped(query, groups, heads, node), key, value, mask, given["dropout_p"])
            result = add_call(node, node.target, *arguments, scale=given["scale"])
            result = add_call(
                node, aten.unsqueeze.default, add_call(node, aten.flatten.using_ints, result, 1, 2), 2
            )
        replace_node(node, result)


def _before_repeat(node: Any) -> Any:
    """Return the tensor of which this one repeats each head, or else this one."""
    if len(shape := static_shape(node)) != 4:
        return node
    if node.target == aten.repeat_interleave.self_int and node.args[2:] in ((1,), (-3,)):
        return node.args[0]
    if node.target not in RESHAPES:
        return node
    expanded = _past_copies(node.args[0])
    if expanded.target != aten.expand.default:
        return node
    widened = _past_copies(expanded.args[0])
    if widened.target != aten.unsqueeze.default or widened.args[1] not in (2, -3):
        return node
    source = widened.args[0]
    # Only the new dimension may grow, and only the heads may take it in.
    sizes, before, wide = (list(map(str, one.meta["val"].shape)) for one in (node, source, expanded))
    is_repeat = len(before) == len(shape) and before == [*wide[:2], *wide[3:]] == [
        sizes[0],
        wide[1],
        *sizes[2:],
    ]
    return source if is_repeat else node


def _past_copies(node: Any) -> Any:
    """Skip clones, and the slices that take all of a dimension, as `x[:, :, None]` can leave."""
    while node.target in (aten.clone.default, aten.slice.Tensor, aten.alias.default):
        if str(node.meta["val"].shape) != str(node.args[0].meta["val"].shape):
            break
        node = node.args[0]
    return node


def _grouped(tensor: Any, groups: int, heads: int, origin: Any) -> Any:
    """Reshape `[..., heads, 1, size]` to `[..., groups, heads / groups, size]`."""
    rows = add_call(origin, aten.squeeze.dim, tensor, -2)
    return add_call(origin, aten.unflatten.int, rows, len(static_shape(rows)) - 2, [groups, heads // groups])
