"""Find where a model's data decides its launches, and what that data is computed from.

This reads a module at the phase `flow`, where each tensor is still a value of its own.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specmgr.core.calls import Parameter
from specmgr.iree.ir.host_code import FROM_FLOATS, named_parameter, successor_operands
from specmgr.iree.ir.indexing import INDEX_TYPES, buffer_of, index_loads
from specmgr.iree.ir.mlir import (
    attribute,
    find_ops,
    ir,
    operand_group,
    producer_name,
    set_tag,
    shape_and_element,
    symbol_name,
    tag_of,
    top_level_ops,
    walk,
)

_HOST_CODE = ("util.func", "util.initializer")
_READS = ("flow.tensor.load", *FROM_FLOATS)
# The result of each of these has the bytes of its first operand.
_VIEWS = ("flow.tensor.reshape", "flow.tensor.bitcast", "flow.tensor.clone", "hal.tensor.import")

Source = Parameter | tuple[str, int]
"""A weight that is loaded by name, or an entry point and the position of one of its arguments."""


@dataclass(frozen=True)
class IndexedLaunch:
    """A `flow.dispatch` that indexes by some of its operands."""

    op: Any
    tag: int
    operands: Mapping[int, Any]
    """Those operands, by the tags of the ops that load them in the dispatch."""


def tag_data_uses(module: Any) -> bool:
    """Tag each op whose values a real run could supply, and return whether there is any.

    Those are the host's reads of integers from data, the launches that index by a tensor, and the loads of those.
    """
    tagged, indexing = [], dict[str, bool]()
    functions = _DispatchFunctions(module)
    for op in (op for top in top_level_ops(module) if top.name in _HOST_CODE for op in walk(top)):
        if op.name in _READS and _is_integer(op.result.type) and _decides_launches(op.result):
            tagged.append(op)
        elif op.name == "flow.dispatch" and any(map(_may_be_indices, op.operands)):
            if (name := _export(op)) not in indexing:
                loads = [load.owner.operation for load in functions.index_loads(op)]
                indexing[name] = bool(loads)
                tagged += loads
            if indexing[name]:
                tagged.append(op)
    for tag, op in enumerate(tagged, start=1):
        set_tag(op, tag)
    return bool(tagged)


class DataFlow:
    """Follows values backwards through the host code that some entry points run, and through the globals."""

    def __init__(self, module: Any, entry_points: Iterable[str]) -> None:
        self.module, self.entry_points = module, set(entry_points)
        self.ops: list[Any] = []
        """All ops of those functions, of the functions that they call, and of the initializers."""
        self._symbols = {symbol_name(op): op for op in top_level_ops(module) if "sym_name" in op.attributes}
        self._stored: dict[str, list[Any]] = defaultdict(list)
        self._passed: dict[Any, list[Any]] = defaultdict(list)
        self._inputs: dict[Any, Sequence[Any]] = {}
        due = [self._symbols[name] for name in sorted(self.entry_points)]
        due += (op for op in top_level_ops(module) if op.name == "util.initializer")
        for function in due:
            for op in walk(function):
                self.ops.append(op)
                if op.name == "util.call" and self._callee(op) not in due:
                    due.append(self._callee(op))
                self._record(op)

    @functools.cached_property
    def host_reads(self) -> list[Any]:
        """The tagged ops with which the host gets an integer from data."""
        return [op for op in self.ops if op.name in _READS and tag_of(op)]

    @functools.cached_property
    def indexed_launches(self) -> list[IndexedLaunch]:
        found = []
        functions, positions = _DispatchFunctions(self.module), dict[str, dict[int, int]]()
        for op in self.ops:
            if op.name == "flow.dispatch" and (tag := tag_of(op)):
                if (name := _export(op)) not in positions:
                    loads = functions.index_loads(op)
                    positions[name] = {tag_of(one.owner) or 0: buffer_of(one).arg_number for one in loads}
                arguments = operand_group(op, 1)
                operands = {load: arguments[place] for load, place in positions[name].items()}
                found.append(IndexedLaunch(op, tag, operands))
        return found

    def behind(self, values: Iterable[Any]) -> Iterator[Any]:
        """Yield the values, and all that they are computed from. The conditions of branches are not among those."""
        seen = dict.fromkeys(values)
        due = list(seen)
        while due:
            yield (value := due.pop())
            if value not in self._inputs:
                self._inputs[value] = self._inputs_of(value)
            new = [one for one in dict.fromkeys(self._inputs[value]) if one not in seen]
            seen |= dict.fromkeys(new)
            due += new

    def source(self, value: Any) -> Source | None:
        """Return the weight or the argument that a value is, if it is one."""
        if isinstance(value, ir.BlockArgument):
            function = value.owner.owner.operation
            if function.name != "util.func" or value.owner != function.regions[0].blocks[0]:
                return None
            return (name, value.arg_number) if (name := symbol_name(function)) in self.entry_points else None
        op = value.owner.operation
        if op.name == "util.global.load":
            return named_parameter(attribute(self._symbols[op.attributes["global"].value], "initial_value"))
        return named_parameter(op.attributes["value"]) if op.name == "flow.tensor.constant" else None

    def as_given(self, value: Any) -> tuple[str, int] | None:
        """Return the argument of an entry point whose bytes a tensor has, if nothing computes it."""
        while not isinstance(found := self.source(value), tuple):
            if producer_name(value) in _VIEWS:
                value = value.owner.operands[0]
            elif len(passed := self._passed.get(value, [])) == 1:
                value = passed[0]
            else:
                return None
        return None if value in self._passed else found

    def only_indexed_by(self, function: str, positions: Iterable[int]) -> dict[int, dict[int, int]]:
        """Find those of a function's arguments that are only used as indices, by launches that use no other indices.

        Return their positions, by the tag of each such launch and then by the tag of the load.
        """
        arguments = self._symbols[function].regions[0].blocks[0].arguments
        uses = {place: found for place in positions if (found := self._index_uses(arguments[place]))}
        while True:
            by_launch = defaultdict[int, dict[int, int]](dict)
            for place, own in uses.items():
                for launch, load in own:
                    by_launch[launch][load] = place
            mixed = [
                one.tag
                for one in self.indexed_launches
                if 0 < len(by_launch.get(one.tag, ())) < len(one.operands)
            ]
            if not mixed:
                return dict(by_launch)
            uses = {
                place: own for place, own in uses.items() if all(launch not in mixed for launch, _ in own)
            }

    def _index_uses(self, argument: Any) -> list[tuple[int, int]]:
        """Return the tags of each launch and load that index by an argument, or none if it has any other use."""
        launches = {launch.op: launch for launch in self.indexed_launches}
        found, due = [], [argument]
        for value in due:
            for use in value.uses:
                user = use.owner.operation
                if user.name in _VIEWS and user.name != "flow.tensor.bitcast":
                    due.append(user.result)
                elif user.name == "util.call" and len(blocks := self._callee(user).regions[0].blocks):
                    due += {blocks[0].arguments[use.operand_number]}.difference(due)
                elif (launch := launches.get(user)) and value in launch.operands.values():
                    found += [(launch.tag, load) for load, one in launch.operands.items() if one == value]
                elif user.name != "hal.buffer_view.dim":
                    return []
        return found

    def _callee(self, call: Any) -> Any:
        return self._symbols[call.attributes["callee"].value]

    def _record(self, op: Any) -> None:
        """Note what an op hands to a global, to a function or to another block."""
        ways: Iterable[tuple[Any, Sequence[Any]]] = ()
        if op.name == "util.global.store":
            self._stored[op.attributes["global"].value].append(op.operands[0])
        elif op.name == "util.call":
            ways = [(block, list(op.operands)) for block in list(self._callee(op).regions[0].blocks)[:1]]
        elif len(op.successors):
            ways = zip(op.successors, successor_operands(op, list(op.operands)), strict=True)
        for block, operands in ways:
            for argument, operand in zip(block.arguments, operands, strict=False):
                self._passed[argument].append(operand)

    def _inputs_of(self, value: Any) -> Sequence[Any]:
        if isinstance(value, ir.BlockArgument):
            if (op := value.owner.owner.operation).name in _HOST_CODE:
                return self._passed.get(value, ())
            return _carried(op, len(value.owner.arguments) - value.arg_number)
        op = value.owner.operation
        if op.name == "util.global.load":
            return self._stored.get(op.attributes["global"].value, ())
        if op.name == "util.call" and (ends := find_ops(self._callee(op), "util.return")):
            return [end.operands[value.result_number] for end in ends]
        if op.name == "hal.tensor.barrier":
            return [op.operands[value.result_number]]
        if op.name.startswith("scf."):
            return _carried(op, len(op.results) - value.result_number)
        return [] if op.name == "hal.buffer_view.dim" else list(op.operands)


class _DispatchFunctions:
    """Finds the function that a `flow.dispatch` launches."""

    def __init__(self, module: Any) -> None:
        self._executables = {
            symbol_name(op): op for op in top_level_ops(module) if op.name == "flow.executable"
        }

    def index_loads(self, dispatch: Any) -> list[Any]:
        executable = self._executables.get(dispatch.attributes["entry_points"][0].value[0])
        functions = find_ops(executable, "func.func") if executable else []
        own = (function for function in functions if symbol_name(function) == _export(dispatch))
        loads = (load for function in own for load in index_loads(function))
        return [load for load in loads if isinstance(buffer_of(load), ir.BlockArgument)]


def _export(dispatch: Any) -> str:
    return str(dispatch.attributes["entry_points"][0].value[-1])


def _carried(op: Any, from_end: int) -> list[Any]:
    """Return what a loop or a branch may put in one of its results or block arguments.

    In all ops of `scf`, the values that are carried come last among the operands, and in the same order.
    """
    ends = [block.operations[len(block.operations) - 1] for region in op.regions for block in region.blocks]
    return [
        one.operands[len(one.operands) - from_end] for one in (op, *ends) if len(one.operands) >= from_end
    ]


def _is_integer(kind: Any) -> bool:
    return isinstance(kind, ir.IntegerType | ir.IndexType)


def _may_be_indices(value: Any) -> bool:
    return isinstance(value.type, ir.RankedTensorType) and shape_and_element(value.type)[1] in INDEX_TYPES


def _decides_launches(scalar: Any) -> bool:
    """Whether a scalar reaches more than assertions, the elements of tensors and the results of the model."""
    seen, due = {scalar}, [scalar]
    while due:
        value = due.pop()
        for user in (use.owner.operation for use in value.uses):
            if user.name.startswith("arith."):
                new = set(user.results) - seen
                seen |= new
                due += new
            elif user.name in ("flow.tensor.splat", "flow.tensor.store"):
                if isinstance(value.type, ir.IndexType):
                    return True
            elif user.name != "cf.assert" and not (user.name == "util.return" and _is_public(user.parent)):
                return True
    return False


def _is_public(function: Any) -> bool:
    stated = attribute(function, "sym_visibility")
    return stated is None or bool(stated.value == "public")
