"""Read the structure of a PyTorch program's arguments and results, and the bounds of its dynamic sizes."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from specmgr.core.signature import Constant, Container, DynamicSize, Leaf, Signature, Tree

TREES = "specmgr.trees"
"""The key, in a graph module's `meta`, of the trees of its arguments and its results as a `.pt2` has them."""

_Saved = Mapping[str, Any]
"""A `TreeSpec` as PyTorch serializes it."""


def read_signature(program: Any, updated: Collection[str]) -> Signature:
    """`updated` has the names of the graph's inputs that it changes."""
    saved_arguments, saved_results = program.graph_module.meta[TREES]
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    outputs = [
        spec.arg for spec in program.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT
    ]
    passed = [one.name for one in inputs if not isinstance(one, ConstantArgument)]

    leaves = (Constant(one.value) if isinstance(one, ConstantArgument) else Leaf() for one in inputs)
    positional, keywords = (_tree(part, leaves) for part in saved_arguments["children_spec"])
    assert isinstance(positional, Container) and isinstance(keywords, Container)
    count, stated = len(positional.items), program.module_call_graph[0].signature.forward_arg_names or ()
    names = [
        *(stated[n] if n < len(stated) else f"arg{n}" for n in range(count)),
        *map(str, keywords.keys or ()),
    ]
    return Signature(
        arguments=dict(zip(names, [*positional.items, *keywords.items], strict=True)),
        results=_tree(saved_results, (_result(one, values.get(one.name)) for one in outputs)),
        updated=[position for position, name in enumerate(passed) if name in updated],
        sizes=[
            size for position, name in enumerate(passed) for size in _sizes(program, position, values[name])
        ],
        # The order of an example's keywords need not be that of the module's parameters.
        positional=count if len(names) > 1 else None,
    )


def leave_out_constants(program: Any) -> None:
    """Remove the results that IREE has no type for, which are None and text. The signature has them."""
    output, specs = program.graph.output_node(), program.graph_signature.output_specs
    kept = [index for index, spec in enumerate(specs) if not _is_left_out(spec.arg)]
    output.args = (tuple(output.args[0][index] for index in kept),)
    specs[:] = [specs[index] for index in kept]


def _is_left_out(argument: Any) -> bool:
    return isinstance(argument, ConstantArgument) and isinstance(argument.value, str | None)


def _result(argument: Any, value: Any) -> Leaf | Constant:
    if _is_left_out(argument):
        return Constant(argument.value)
    if isinstance(argument, TensorArgument) and str(value.dtype).startswith("torch.uint"):
        return Leaf(f"ui{8 * value.dtype.itemsize}")
    return Leaf("i1" if isinstance(getattr(argument, "value", value), bool | torch.SymBool) else "")


def _tree(saved: _Saved, leaves: Iterator[Leaf | Constant]) -> Tree:
    if saved["type"] is None:
        return next(leaves)
    items = [_tree(child, leaves) for child in saved["children_spec"]]
    if saved["type"] == "collections.namedtuple":
        return Container(saved["context"], items)
    return Container(saved["type"], items, _keys(saved["context"], len(items)))


def _keys(context: Any, count: int) -> list[str | int] | None:
    """Find the keys of a dictionary or a record. Those of a dataclass come before the names of its empty fields."""
    try:
        found = json.loads(context) if isinstance(context, str) else context
    except ValueError:
        return None
    for keys in (found, *found[:1]) if isinstance(found, list) else ():
        if isinstance(keys, list) and len(keys) == count and all(isinstance(key, str | int) for key in keys):
            return keys
    return None


def _sizes(program: Any, position: int, value: Any) -> Iterator[DynamicSize]:
    for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
        if isinstance(size, torch.SymInt) and len((length := size.node.expr).free_symbols) == 1:
            [symbol] = length.free_symbols
            scale, offset = length.coeff(symbol), length.subs(symbol, 0)
            bounds = program.range_constraints.get(symbol)
            if bounds is not None and length == scale * symbol + offset and scale.is_Integer and scale > 0:
                most = int(scale * bounds.upper + offset) if isinstance(bounds.upper, sympy.Integer) else None
                least = int(scale * max(bounds.lower, 0) + offset)
                yield DynamicSize(position, axis, str(symbol), int(scale), int(offset), least, most)
