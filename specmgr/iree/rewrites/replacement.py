"""Build the function that takes the place of some ops, and the patterns by which a spec finds those ops."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.iree.ir.mlir import ir, op_text, producer_name, shape_and_element, top_level_ops, walk
from specmgr.iree.release import CONFIG_ANNOTATIONS, SPLIT_SIZES

Path = tuple[int, ...]
"""The operands that lead from an op to one of its ancestors."""

_NAME = "replacement"


class NotRewritableError(Exception):
    """The ops around an anchor are not those that a kind of rewrite is for."""


@dataclass(frozen=True)
class OuterConstant:
    """A constant that an op in a body reads from outside that."""

    reader: str
    """The name of that op."""
    operand: int
    value: str


@dataclass(frozen=True)
class Pattern:
    """The ops that compute one of the values which a rewrite replaces."""

    path: Path
    """From the anchor to the last of them."""
    example: str
    """The body of a DAG matcher for them."""
    arguments: tuple[int, ...]
    """For each input of the example, which argument of the function it is."""
    constants: tuple[OuterConstant, ...]
    """The example has these inside its bodies, so it matches only once the model has too."""


@dataclass(frozen=True)
class Rewrite:
    """Some patterns, and a function that computes the same values. It holds in any model that has those patterns."""

    patterns: tuple[Pattern, ...]
    function: str
    """The text of a `util.func`, from its arguments on."""
    last: int
    """Which of the patterns ends last. The function is called after that."""


def require(condition: object) -> None:
    if not condition:
        raise NotRewritableError


def producer(value: Any, *names: str) -> Any:
    """Return the op that defines a value, which must have one result and, if any names are given, one of those."""
    require(isinstance(value, ir.OpResult) and (not names or producer_name(value) in names))
    op = value.owner.operation
    require(len(op.results) == 1)
    return op


def users(value: Any) -> list[Any]:
    return list(dict.fromkeys(use.owner.operation for use in value.uses))


def static_shape(value: Any) -> list[int]:
    """Return the sizes of a tensor, which must be static, above zero and not encoded."""
    require(isinstance(value.type, ir.RankedTensorType) and value.type.encoding is None)
    require(all(shape_and_element(value.type)[0]))
    return list(value.type.shape)


def with_shape(value: Any, shape: Sequence[int]) -> Any:
    """Return the type of a tensor that has the elements of another."""
    return ir.RankedTensorType.get(list(shape), value.type.element_type)


def ops_between(root: Any, inputs: Collection[Any]) -> list[Any]:
    """Return the ops that compute a value from some others, each after those that it reads."""
    found: dict[Any, None] = {}

    def visit(value: Any) -> None:
        if value in inputs:
            return
        require(isinstance(value, ir.OpResult))
        if (op := value.owner.operation) not in found:
            for operand in op.operands:
                visit(operand)
            found[op] = None

    visit(root)
    return list(found)


class Replacement:
    """A function under construction. It takes the model's values that it asks for as its arguments.

    The patterns are all the model's ops between those and the replaced values, so none is relied on but not matched.
    """

    def __init__(self) -> None:
        self._function: Any = None
        self._arguments: dict[Any, Any] = {}

    @property
    def inputs(self) -> Collection[Any]:
        return self._arguments.keys()

    def argument(self, value: Any) -> Any:
        """Return the argument that stands for one of the model's values."""
        if value not in self._arguments:
            if isinstance(value.type, ir.ShapedType):
                static_shape(value)
            self._arguments[value] = self._block.add_argument(value.type, ir.Location.unknown())
        return self._arguments[value]

    def copy(self, op: Any, operands: Iterable[Any], kind: Any = None) -> Any:
        """Add a copy of an op, with other operands and perhaps another type, and return its first result."""
        # What the model itself says of an op's tiles is for the op as it is.
        require(not any(name in op.attributes for name in (SPLIT_SIZES, *CONFIG_ANNOTATIONS)))
        operands = list(operands)
        copy = op.clone(ip=ir.InsertionPoint(self._block))
        for number, operand in enumerate(operands):
            copy.operands[number] = operand
        _sink_constants(copy)
        copy.results[0].set_type(kind or op.results[0].type)
        return copy.results[0]

    def add(self, text: str, *operands: Any) -> Any:
        """Add ops in which `%in0` is the first operand, `%in1` the second, and so on. Return the last one's result."""
        arguments = ", ".join(f"%in{number}: {operand.type}" for number, operand in enumerate(operands))
        module = ir.Module.parse(f"util.func @added({arguments}) {{\n{text}\nutil.return\n}}")
        [function] = top_level_ops(module.operation)
        values = dict(zip(function.regions[0].blocks[0].arguments, operands, strict=True))
        for op in top_level_ops(function)[:-1]:
            copy = op.clone(ip=ir.InsertionPoint(self._block))
            for inner in walk(copy):
                for number, operand in enumerate(list(inner.operands)):
                    inner.operands[number] = values.get(operand, operand)
            values[op.results[0]] = copy.results[0]
        return copy.results[0]

    def slice(self, value: Any, dimension: int, offset: int, size: int) -> Any:
        """Add a slice along one dimension."""
        sizes = list(value.type.shape)
        offsets = [offset if own == dimension else 0 for own in range(len(sizes))]
        sizes[dimension] = size
        types = f"{value.type} to {with_shape(value, sizes)}"
        return self.add(
            f"%0 = tensor.extract_slice %in0{offsets} {sizes} {[1] * len(sizes)} : {types}", value
        )

    def instead_of(self, old: Any, new: Any) -> Rewrite:
        """Finish a rewrite of the anchor's own result."""
        return self.instead_of_all([((), old, new)], last=0)

    def instead_of_all(self, replaced: Sequence[tuple[Path, Any, Any]], last: int) -> Rewrite:
        """Finish a rewrite, given the path to each of the model's values, that value, and the one to take its place."""
        patterns = tuple(self._pattern(path, old) for path, old, _ in replaced)
        return Rewrite(patterns, self._text([new for _, _, new in replaced]), last)

    def close(self) -> None:
        if self._function is not None:
            self._function.erase()

    @property
    def _block(self) -> Any:
        if self._function is None:
            attributes = {"sym_name": ir.StringAttr.get(_NAME)}
            self._function = ir.Operation.create("util.func", attributes=attributes, regions=1, ip=False)
            self._function.regions[0].blocks.append()
        return self._function.regions[0].blocks[0]

    def _pattern(self, path: Path, root: Any) -> Pattern:
        example, copies = Replacement(), dict[Any, Any]()
        matched = ops_between(root, self.inputs)
        try:
            for op in matched:
                operands = (copies[one] if one in copies else example.argument(one) for one in op.operands)
                copies |= zip(op.results, example.copy(op, operands).owner.results, strict=True)
            head, *ops, _, _ = example._text([]).splitlines()
        finally:
            example.close()
        numbers = tuple(self._arguments[value].arg_number for value in example.inputs)
        text = "\n".join([f"^bb0{head.removesuffix(' {')}:", *ops])
        constants = (
            OuterConstant(reader.name, place, str(producer(reader.operands[place]).attributes["value"]))
            for op in matched
            for reader, place in outer_uses(op)
        )
        return Pattern(path, text, numbers, tuple(constants))

    def _text(self, results: Sequence[Any]) -> str:
        ir.Operation.create("util.return", operands=list(results), ip=ir.InsertionPoint(self._block))
        kind = ir.FunctionType.get([one.type for one in self._block.arguments], [one.type for one in results])
        self._function.attributes["function_type"] = ir.TypeAttr.get(kind)
        try:
            self._function.verify()
        except ir.MLIRError as error:
            raise NotRewritableError from error
        return op_text(self._function).partition(f"@{_NAME}")[2].rstrip()


def outer_uses(op: Any) -> list[tuple[Any, int]]:
    """Return each op in an op's body that reads a value from outside, and which of its operands that is."""
    inner = walk(op)[1:]
    own = {result for one in inner for result in one.results}
    own.update(value for region in op.regions for block in region for value in block.arguments)
    return [(one, place) for one in inner for place, value in enumerate(one.operands) if value not in own]


def _sink_constants(op: Any) -> None:
    """Copy each outer constant to just before its reader, as a spec does, since no DAG matcher looks outside a body."""
    uses = outer_uses(op)
    require(len(dict(uses)) == len(uses))
    for reader, place in uses:
        constant = producer(reader.operands[place], "arith.constant")
        reader.operands[place] = constant.clone(ip=ir.InsertionPoint(reader)).results[0]
