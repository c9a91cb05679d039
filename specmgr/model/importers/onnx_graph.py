"""Walk and edit an ONNX graph, and name its nodes."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from specmgr.iree.importers import Place


def graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph, and then the branches and the bodies of loops within it."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from graphs(inner)


def nodes(main: Any) -> list[Any]:
    return [node for graph in graphs(main) for node in graph.node]


def value_names(main: Any) -> set[str]:
    given = {value.name for graph in graphs(main) for value in (*graph.input, *graph.initializer)}
    return given | {name for node in nodes(main) for name in node.output}


def unused_name(name: str, taken: set[str]) -> str:
    """Return the name, with a number after it if it is taken, and add it to those that are."""
    choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    taken.add(chosen := next(choice for choice in choices if choice not in taken))
    return chosen


def remove(field: Any, items: Iterable[Any]) -> None:
    """Remove these very messages from a repeated field. Protobuf's own `remove` compares their data."""
    unwanted = {id(item) for item in items}
    for index in reversed([index for index, item in enumerate(field) if id(item) in unwanted]):
        del field[index]


def name_nodes(main: Any) -> dict[str, Place]:
    """Give each node a name of its own, and return its place by that name.

    A node with no name is called after its op and its result. PyTorch's exporter also records the module and the
    lines of Python that a node came from.
    """
    places, taken = {}, set[str]()
    for node in nodes(main):
        layer = node.name or f"{node.op_type} -> {', '.join(node.output)}"
        node.name = unused_name(layer, taken)
        notes = {entry.key: entry.value for entry in node.metadata_props}
        # The scopes are the paths of the modules around the op, from the root inwards, and then the op.
        scopes = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
        path = "/".join(filter(None, [*scopes[-2:-1], layer]))
        places[node.name] = Place(path, notes.get("pkg.torch.onnx.stack_trace", ""))
    return places
