"""Read a model's host code: its entry points, their arguments, and the dispatches that they launch."""

import difflib
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from specmgr.core.calls import Argument, Call, Parameter, user_functions
from specmgr.core.errors import InputError
from specmgr.core.signature import SIGNATURE, Signature
from specmgr.iree.ir import mlir
from specmgr.iree.ir.interpreter import Interpreter
from specmgr.iree.ir.mlir import (
    Shape,
    attribute,
    find_ops,
    ir,
    operand_group,
    shape_and_element,
    symbol_name,
    tag_of,
)

REPEATS = "specmgr.repeats"
"""The key, among a function's reflection attributes, of how many times a run of the model calls it."""

FROM_FLOATS = ("arith.cmpf", "arith.fptosi", "arith.fptoui")
"""The ops that make an integer of floats, which the interpreter does not compute."""

# IREE prints these names as they are, with no escapes.
_PARAMETER = re.compile(r'#\w+\.parameter\.named<(?:"(.*?)"::)?"(.*?)"[,>]')

_TORCH_TENSOR = re.compile(r"!torch\.v?tensor<\[([\d?,]*)\],([a-z]+\d\w*|complex<\w+>)>")

# For each type of a tensor argument, whether it is a bare buffer.
_BUFFERS = {"!hal.buffer_view": False, "!hal.buffer": True}

# After so many branches, conditions count as unknown, so that an endless loop cannot hang the interpreter.
_MOST_BRANCHES = 20_000


@dataclass(frozen=True)
class CallSite:
    """One place that launches a dispatch. A value is None where it depends on data."""

    executable: str
    export: str
    calls: int
    workload: tuple[int | None, ...]
    constants: tuple[int | None, ...]
    guessed: bool = False
    """Whether it comes after a branch whose condition is unknown, and before the two ways join."""
    tag: int | None = None
    """That of a launch which indexes by a tensor."""
    indices: Callable[[], Mapping[int, bytes]] = field(default=dict, compare=False, repr=False)
    """Waits for a real run, and returns what was in those tensors, by the tags of their loads."""


@dataclass
class HostState:
    """What is known of a model's data. Each call that is followed leaves it as the next one finds it."""

    scalars: dict[str, int | None]
    """The integers in the model's globals."""
    answers: Mapping[int, deque[int]]
    """The integers that a real run has read from its data, in order, by the tags of the ops that read them."""
    mutable: frozenset[str]
    change: Callable[[int], int] = int
    """Is applied to each answer and to each load of a mutable global, to see what other data would launch."""

    @classmethod
    def initial(cls, module: Any, answers: Mapping[int, Sequence[int]]) -> Self:
        """Return the state of a model that has just been loaded."""
        ops = mlir.top_level_ops(module)
        stated = {symbol_name(op): op for op in ops if op.name == "util.global"}
        values = {name: attribute(op, "initial_value") for name, op in stated.items()}
        state = cls(
            {name: int(v.value) for name, v in values.items() if isinstance(v, ir.IntegerAttr | ir.BoolAttr)},
            {tag: deque(own) for tag, own in answers.items()},
            frozenset(name for name, op in stated.items() if "is_mutable" in op.attributes),
        )
        for initializer in (op for op in ops if op.name == "util.initializer"):
            HostInterpreter(module, state).run_region(initializer.regions[0])
        return state

    def copy(self) -> Self:
        answers = {tag: own.copy() for tag, own in self.answers.items()}
        return replace(self, scalars=dict(self.scalars), answers=answers)

    def load(self, name: str) -> int | None:
        value = self.scalars.get(name)
        return self.change(value) if value is not None and name in self.mutable else value

    def answer(self, op: Any) -> int | None:
        """Return the next value that an op had in the real run. A narrow integer is returned as its bits."""
        if not (left := self.answers.get(tag_of(op) or 0)):
            return None
        value, width = self.change(left.popleft()), getattr(op.result.type, "width", 64)
        return value if width == 64 else value % 2**width


@dataclass(frozen=True)
class _BufferView:
    """Stands for a tensor argument of the entry point."""

    position: int
    shape: Shape | None


class HostInterpreter(Interpreter):
    """Follows the calls, loops and branches of a module at the phase `executable-sources`."""

    def __init__(self, module: Any, state: HostState | None = None) -> None:
        """With no `state`, whatever is read from a global or from a tensor is unknown."""
        super().__init__()
        self.sites: list[CallSite] = []
        self.imports: dict[int, Any] = {}
        self.least_ranks: dict[int, int] = {}
        """How many dimensions each argument has at least, going by those whose sizes were read."""
        self.submissions = self.assertions = 0
        """How many pieces of work it has handed to the device, and how many assertions it has passed."""
        self.copies: list[tuple[Any, int]] = []
        """Each copy between buffers that it has made, with its length."""
        self.repeats = 1
        """How many times a run of the model makes the call."""
        self.guesses = 0
        """How many branches it has taken both ways."""
        self._functions = _functions(module)
        self._stack: list[str] = []
        self._state = state
        self._branches = 0
        self._guessing: list[Any] = []

    def call(self, call: Call) -> Self:
        values: list[_BufferView | int | None] = []
        for position, given in enumerate(call.inputs):
            if given.shape is not None:
                values.append(_BufferView(position, given.shape))
            elif given.data is not None and given.data.dtype.kind in "iu":
                values.append(int(given.data))
            else:
                values.append(None)
        self.enter(call.function, values)
        self.repeats = _stated_repeats(self._functions[call.function])
        self.sites = [replace(site, calls=site.calls * self.repeats) for site in self.sites]
        return self

    def enter(self, name: str, arguments: Sequence[Any]) -> Sequence[Any]:
        if name in self._stack:
            return []
        self._stack.append(name)
        results = self.run_region(self._functions[name].regions[0], arguments)
        self._stack.pop()
        return results

    def run_region(self, region: Any, arguments: Sequence[Any] = ()) -> Sequence[Any]:
        """Run a region's blocks, loops included. A branch that depends on unknown data is taken once each way."""
        before = self.guesses
        results = self._run_until(region.blocks[0], arguments, None) if len(region.blocks) else None
        return results if results and self.guesses == before else []

    def _run_until(self, block: Any, arguments: Sequence[Any], join: Any) -> Sequence[Any] | None:
        """Return the arguments with which the block `join` is reached, or else the function's results."""
        while join is None or block != join:
            operands = self.run(block, arguments)
            end = _terminator(block)
            if end is None or not len(end.successors):
                return operands if join is None else None
            ways = list(zip(end.successors, successor_operands(end, operands), strict=True))
            self._branches += len(ways) > 1
            if end.name == "cf.cond_br" and operands[0] is not None and self._branches < _MOST_BRANCHES:
                ways = [ways[0 if operands[0] else 1]]
            if len(ways) == 1:
                [(block, arguments)] = ways
                continue
            if end in self._guessing:
                return None
            self.guesses += 1
            self._guessing.append(end)
            block = _join_after(block)
            arrivals = [self._run_until(start, own, block) for start, own in reversed(ways)]
            self._guessing.pop()
            if (arrived := next((one for one in reversed(arrivals) if one is not None), None)) is None:
                return None
            if block is None:
                return arrived if join is None else None
            arguments = arrived
        return arguments

    def visit(self, op: Any, operands: list[Any]) -> Sequence[Any]:
        name = op.name
        if name == "stream.cmd.execute":
            self.submissions += 1
        elif name == "cf.assert":
            self.assertions += 1
        if name == "util.call":
            return self.enter(op.attributes["callee"].value, operands)
        if name == "stream.cmd.dispatch":
            path = op.attributes["entry_points"][0].value
            workload, constants = (tuple(map(self.known.get, operand_group(op, group))) for group in (0, 1))
            guessed = bool(self._guessing)
            self.sites.append(CallSite(path[0], path[-1], 1, workload, constants, guessed, tag_of(op)))
        elif name == "stream.cmd.copy" and operands[-1]:
            self.copies.append((op, operands[-1]))
        elif self._state and name in ("stream.resource.load", *FROM_FLOATS):
            return [self._state.answer(op)]
        elif self._state and name == "util.global.load":
            return [self._state.load(op.attributes["global"].value)]
        elif self._state and name == "util.global.store":
            is_known = isinstance(operands[0], int) and not self._guessing
            self._state.scalars[op.attributes["global"].value] = operands[0] if is_known else None
        elif name == "hal.buffer_view.dim" and isinstance(view := operands[0], _BufferView):
            index = op.attributes["index"].value
            self.least_ranks[view.position] = max(self.least_ranks.get(view.position, 0), index + 1)
            return [view.shape[index]] if view.shape and index < len(view.shape) else []
        elif name == "stream.tensor.import" and isinstance(operands[0], _BufferView):
            self.imports[operands[0].position] = op.attributes["result_encoding"].value
        elif len(op.regions):
            for region in op.regions:
                self.run_region(region)
        elif not name.startswith(("stream.", "hal.")):
            return super().visit(op, operands)
        return []


def _terminator(block: Any) -> Any:
    return block.operations[len(block.operations) - 1].operation if len(block.operations) else None


def _join_after(branching: Any) -> Any:
    """Return the first block that all ways from this one to the function's end pass, or None if there is none."""

    def way_out(*without: Any) -> list[Any] | None:
        ways = deque([[block] for block in _terminator(branching).successors])
        seen = {branching, *without}
        while ways:
            if (last := (way := ways.popleft())[-1]) not in seen:
                seen.add(last)
                if not len(following := _terminator(last).successors):
                    return way
                ways += ([*way, block] for block in following)
        return None

    return next((block for block in way_out() or () if way_out(block) is None), None)


def successor_operands(terminator: Any, operands: list[Any]) -> list[Sequence[Any]]:
    if terminator.name == "cf.cond_br":
        split = 1 + len(operand_group(terminator, 1))
        return [operands[1:split], operands[split:]]
    return [operands if terminator.name == "cf.br" else ()] * len(terminator.successors)


def entry_points(module: Any) -> list[str]:
    """List the functions that a user can call."""
    defined = {name: op for name, op in _functions(module).items() if len(op.regions[0].blocks)}
    visibility = {name: attribute(op, "sym_visibility") for name, op in defined.items()}
    public = [name for name, stated in visibility.items() if stated is None or stated.value == "public"]
    return user_functions(public)


def select_functions(names: list[str], function: str | None, needs_one: bool) -> list[str]:
    listed = ", ".join(names) or "none"
    if function is None:
        if needs_one and len(names) != 1:
            raise InputError(
                f"choose one of the model's public functions with --function, or several with --call: {listed}"
            )
        return names
    if (function := function.removeprefix("@")) not in names:
        nearest = difflib.get_close_matches(function, names, n=1)
        advice = f"did you mean '{nearest[0]}'?" if nearest else f"it has: {listed}"
        raise InputError(f"the model has no public function '{function}'; {advice}")
    return [function]


def declared_tensors(module: Any) -> dict[tuple[str, int], Argument]:
    """Return the tensor arguments of a model that is not lowered yet, by their function and position.

    Lowering forgets the type of an argument whose values are not used.
    """
    found = {}
    for function in (op for op in mlir.top_level_ops(module) if op.name in ("func.func", "util.func")):
        for position, kind in enumerate(function.attributes["function_type"].value.inputs):
            if tensor := _declared_tensor(kind):
                found[symbol_name(function), position] = tensor
    return found


def _declared_tensor(kind: Any) -> Argument | None:
    if isinstance(kind, ir.RankedTensorType):
        shape, element = shape_and_element(kind)
    elif found := _TORCH_TENSOR.fullmatch(str(kind)):
        shape = tuple(None if size == "?" else int(size) for size in re.findall(r"\?|\d+", found[1]))
        element = re.sub(r"^[su]i", "i", found[2])
    else:
        return None
    return Argument(element, tuple(-1 if size is None else size for size in shape))


def signature(module: Any, function: str, declared: Mapping[tuple[str, int], Argument]) -> list[Argument]:
    """Return the arguments of a lowered function. `declared` is what `declared_tensors` gave before the lowering."""
    kinds = [str(value.type) for value in _functions(module)[function].regions[0].blocks[0].arguments]
    host = HostInterpreter(module)
    views = [_BufferView(i, None) if kind in _BUFFERS else None for i, kind in enumerate(kinds)]
    host.enter(function, views)

    def argument(position: int, kind: str) -> Argument:
        if kind not in _BUFFERS:
            return Argument(kind, None)
        if position not in host.imports:  # Its values are not used, but its sizes may be.
            sizes = (-1,) * host.least_ranks.get(position, 0)
            stated = declared.get((function, position), Argument("f32", sizes or (1,)))
            # A dynamic size that nothing reads needs no --input.
            own = stated.shape if sizes else tuple(1 if size < 0 else size for size in stated.shape or ())
            return Argument(stated.element, own, used=False, storage=_BUFFERS[kind])
        shape, element = shape_and_element(host.imports[position])
        sizes = tuple(-1 if size is None else size for size in shape)
        return Argument(element, sizes, storage=_BUFFERS[kind])

    return [argument(position, kind) for position, kind in enumerate(kinds)]


def initializer_sites(module: Any) -> list[CallSite]:
    host = HostInterpreter(module)
    for initializer in find_ops(module, "util.initializer"):
        host.run_region(initializer.regions[0])
    return host.sites


def parameters(module: Any) -> tuple[Parameter, ...]:
    """List the weights of a module at the phase `abi`. Later phases forget their types."""
    ops = find_ops(module, "util.global", "flow.tensor.constant", "stream.tensor.constant")
    values = (attribute(op, "initial_value" if op.name == "util.global" else "value") for op in ops)
    return tuple(dict.fromkeys(filter(None, map(named_parameter, values))))


def named_parameter(value: Any) -> Parameter | None:
    """Return the weight that an attribute names, if it names one."""
    # Inline weights have a class of their own, so this never prints them.
    if value.__class__.__name__ != "Attribute" or not (named := _PARAMETER.match(str(value))):
        return None
    shape, element = shape_and_element(value.type)
    return Parameter(named[1] or "", named[2], element, tuple(size or 0 for size in shape))


def _functions(module: Any) -> dict[str, Any]:
    return {symbol_name(op): op for op in mlir.top_level_ops(module) if op.name == "util.func"}


def stated_signatures(module: Any) -> dict[str, Signature]:
    """Return the signatures that an importer has stored, by their functions' names."""
    stated = {name: _reflection(function).get(SIGNATURE) for name, function in _functions(module).items()}
    return {name: Signature.read(text.value) for name, text in stated.items() if text is not None}


def _reflection(function: Any) -> dict[str, Any]:
    return {entry.name: entry.attr for entry in attribute(function, "iree.reflection") or ()}


def _stated_repeats(function: Any) -> int:
    """Return how many times a run calls a function, which is once unless it has the attribute `REPEATS`."""
    if REPEATS not in (stated := _reflection(function)):
        return 1
    if not re.fullmatch("[1-9][0-9]*", text := str(getattr(stated[REPEATS], "value", ""))):
        raise InputError(f"{REPEATS} of @{symbol_name(function)} must be a whole number above 0")
    return int(text)
