"""How a model's own arguments and results map to the flat ones of its compiled function.

An importer stores this with the function, so that it is in every module that is built of the model.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from specmgr.core.errors import InputError

SIGNATURE = "specmgr.signature"
"""Its key among a function's reflection attributes."""


class DynamicSize(msgspec.Struct, array_like=True):
    """A dimension of one of the compiled function's arguments, whose length is `scale * symbol + offset`."""

    argument: int
    axis: int
    symbol: str
    scale: int
    offset: int
    least: int
    most: int | None
    """These bound the length, and IREE takes them on trust."""

    def length(self, symbol: int) -> int:
        return self.scale * symbol + self.offset

    def symbol_for(self, length: int) -> int:
        """Return the symbol's value for this length. A length between two steps goes up to the next."""
        return -((self.offset - length) // self.scale)

    def symbol_near(self, length: int) -> int:
        """Return the symbol's value for the nearest length within the bounds."""
        return self.symbol_for(max(length if self.most is None else min(length, self.most), self.least))


class Leaf(msgspec.Struct, tag=True, omit_defaults=True):
    """One argument or result of the compiled function."""

    element: str = ""
    """Where its type has a sign, which the compiled function forgets."""


class Constant(msgspec.Struct, tag=True):
    """A value that was fixed as the model was exported, and that the compiled function does without."""

    value: Any


class Container(msgspec.Struct, tag=True, omit_defaults=True):
    """A tuple, a list, a dictionary or a record."""

    kind: str
    """The qualified name of its class."""
    items: "list[Leaf | Constant | Container]"
    keys: list[str | int] | None = None


Tree = Leaf | Constant | Container


class Signature(msgspec.Struct):
    """The structure of one function."""

    arguments: dict[str, Tree]
    """By name, in the order of the compiled function."""
    results: Tree
    updated: list[int] = []
    """The positions of the compiled function's arguments that it updates."""
    sizes: list[DynamicSize] = []
    positional: int | None = None
    """How many of the arguments may be given without their names, if not all."""

    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def read(cls, text: str) -> "Signature":
        return msgspec.json.decode(text, type=cls)

    def flatten(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        """Return the compiled function's arguments for a call in the model's own terms."""
        given = dict(zip(list(self.arguments)[: self.positional], arguments, strict=False))
        if len(given) < len(arguments) or keywords.keys() - (self.arguments.keys() - given.keys()):
            taken, names = list(self.arguments), [*["_"] * len(arguments), *keywords]
            if self.positional is not None and self.positional < len(taken):
                taken.insert(self.positional, "*")
            raise InputError(f"it takes ({', '.join(taken)}), but was given ({', '.join(names)})")
        given |= keywords
        flat: list[Any] = []
        for name, tree in self.arguments.items():
            if name in given:
                _add_leaves(tree, given[name], name, flat)
            elif not isinstance(tree, Constant):
                raise InputError(f"its argument {name} is missing")
        if self.sizes and (problem := size_problem(self.sizes, flat)):
            raise InputError(problem)
        return flat


def size_problem(sizes: Sequence[DynamicSize], flat: Sequence[Any], strict: bool = False) -> str | None:
    """Say which size of a call's arguments is not as the model states. A kernel might then read outside a tensor.

    PyTorch states a lower bound of 2 for most symbols, but takes 1 too, and so does IREE. Only `strict` refuses that.
    """
    firsts: dict[str, tuple[DynamicSize, int]] = {}
    for size in sizes:
        if size.axis >= len(shape := getattr(flat[size.argument], "shape", None) or ()):
            continue
        length = shape[size.axis]
        found = f"{_place(size)} is {length}, but it was exported for"
        first, symbol = firsts.setdefault(size.symbol, (size, size.symbol_for(length)))
        if size is not first and length != size.length(symbol):
            return f"{found} {size.length(symbol)} here, since {_place(first)} is {first.length(symbol)}"
        is_too_short = length < size.least and (strict or symbol != 1 or size.least != size.length(2))
        if is_too_short or (size.most is not None and length > size.most):
            ends = f"{size.least} or more" if size.most is None else f"{size.least} to {size.most}"
            return f"{found} {ends}. `torch.export.Dim` takes other bounds"
        if length != size.length(symbol):
            return f"{found} steps of {size.scale}, such as {size.length(symbol)}"
    return None


def _place(size: DynamicSize) -> str:
    return f"dimension {size.axis} of its tensor {size.argument}"


def leaves_of(tree: Tree) -> Iterator[Leaf]:
    if isinstance(tree, Container):
        for item in tree.items:
            yield from leaves_of(item)
    elif isinstance(tree, Leaf):
        yield tree


def rebuilt(tree: Tree, values: Iterator[Any]) -> Any:
    """Put flat results into their structure. A record whose class has not been imported becomes a dict or a tuple."""
    if isinstance(tree, Leaf):
        return next(values)
    if isinstance(tree, Constant):
        return tree.value
    items, kind = [rebuilt(item, values) for item in tree.items], _imported_class(tree.kind)
    if tree.keys is None:
        is_named = kind is not None and issubclass(kind, tuple) and hasattr(kind, "_make")
        return items if kind is list else kind._make(items) if is_named else tuple(items)
    fields: dict[Any, Any] = dict(zip(tree.keys, items, strict=True))
    return kind(**fields) if hasattr(kind, "__dataclass_fields__") else fields


def _add_leaves(tree: Tree, value: Any, name: str, flat: list[Any]) -> None:
    if isinstance(tree, Leaf):
        flat.append(value)
    elif isinstance(tree, Constant):
        if hasattr(value, "shape") or value != tree.value:
            raise InputError(f"its argument {name} was fixed at {tree.value!r} as the model was exported")
    elif tree.keys is None:
        if not isinstance(value, Sequence) or len(value) != len(tree.items):
            raise InputError(f"its argument {name} has to be a sequence of {len(tree.items)} items")
        for index, (item, part) in enumerate(zip(tree.items, value, strict=True)):
            _add_leaves(item, part, f"{name}[{index}]", flat)
    else:
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        if {key for key, part in fields.items() if part is not None or key in tree.keys} != set(tree.keys):
            raise InputError(f"its argument {name} has to have the keys {tree.keys}")
        for key, item in zip(tree.keys, tree.items, strict=True):
            _add_leaves(item, fields[key], f"{name}[{key!r}]", flat)


def _imported_class(name: str) -> Any:
    """Find a class by its qualified name. Nothing is imported, since the name comes from a file."""
    parts = name.split(".")
    for split in reversed(range(1, len(parts))):
        found: object = sys.modules.get(".".join(parts[:split]))
        for part in parts[split:]:
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type):
            return found
    return None
