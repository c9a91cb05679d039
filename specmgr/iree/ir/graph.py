"""Read a dispatch's function, as a spec sees it on a GPU, into an expression graph."""

import contextlib
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_gpu

from specmgr.core import graph, graph_ops
from specmgr.core.graph import Graph, Indices, InexpressibleError, Scalar, Tensor, coordinates
from specmgr.core.index import ONE, ZERO, Index, flattened, unflattened, volume
from specmgr.core.ops import ARGMAX, GATHER, SCATTER
from specmgr.iree.ir.interpreter import ORDINAL, assumed_range, assumptions
from specmgr.iree.ir.mlir import (
    DYNAMIC,
    attribute,
    find_ops,
    op_text,
    operand_group,
    producer_name,
    shape_and_element,
    top_level_ops,
    walk,
)
from specmgr.iree.ir.ops import compute_ops, has_unique_indices, indexing_maps
from specmgr.iree.release import ASSUMPTION, ONLINE_ATTENTION

SUBSPAN, PUSH_CONSTANT = "hal.interface.binding.subspan", "hal.interface.constant.load"
STORE = "iree_codegen.store_to_buffer"
SPLIT_LOOP = "scf.forall"
COPY = "linalg.generic"
"""In a dispatch that only copies, IREE has put this op on buffers in the place of a load and a store."""

_SAME_TENSOR = ("amdgpu.fat_raw_buffer_cast", "memref.assume_alignment")
_ROUNDING = ("math.floor", "math.ceil", "math.round", "math.roundeven", "arith.fptosi", "arith.fptoui")
_ARITHMETIC: dict[Any, Callable[[Index, Index], Index]] = {
    **dict.fromkeys(["addi", ir.AffineAddExpr], operator.add),
    **dict.fromkeys(["muli", ir.AffineMulExpr], operator.mul),
    **dict.fromkeys(["divui", "divsi", ir.AffineFloorDivExpr], operator.floordiv),
    ir.AffineModExpr: operator.mod,
    ir.AffineCeilDivExpr: Index.ceil_div,
}
# Graphs are read, pickled and printed by recursion, which this keeps within Python's limit.
_MOST_COMPUTING_OPS = 150


def read_graph(function: Any, target: Any) -> Graph | str:
    """Return the graph, or why there is none. `target` is the attribute of the function's variant."""
    try:
        return _Reader(function).read(_target(target))
    except InexpressibleError as error:
        return str(error)
    except (LookupError, ValueError, AttributeError) as error:
        # The dispatch can still be tuned with no graph.
        return f"specmgr cannot read its ops: {error!r}"


class _Reader:
    """Reads each value when it is first needed, starting from the stores."""

    def __init__(self, function: Any) -> None:
        self._function, self._ops = function, top_level_ops(function)
        self._scalars: dict[Any, Scalar] = {}
        self._tensors: dict[Any, Tensor] = {}
        self._results: dict[Any, Sequence[graph.Tensor]] = {}
        self._sizes: dict[str, tuple[int, int]] = {}
        self._constants: list[str] = []
        self._uses_constants = False
        self._counts: dict[str, int] = {}
        self._lengths: dict[str, Indices] = {}
        self._counters: set[Scalar] = set()
        self._loaded: list[graph.Buffer] = []

    def read(self, target: graph.GpuTarget) -> Graph:
        self._refuse_what_has_no_graph()
        for op in self._named(ORDINAL):
            name = f"size{len(self._sizes)}"
            self._sizes[name] = op.attributes["ordinal"].value, assumed_range(op.operands[0]).multiple
            self._scalars[op.result] = self._scalars[op.operands[0]] = graph.Parameter("i64", name)
        self._constants = [f"constant{number}" for number, _ in enumerate(self._named(PUSH_CONSTANT))]
        buffers = tuple(self._buffer(op, number) for number, op in enumerate(self._named(SUBSPAN)))
        for op in self._named(SPLIT_LOOP):
            self._split(op)
        stores = tuple(self._store(*op.operands) for op in self._named(STORE))
        stores += tuple(map(self._copy, filter(_is_copy, self._ops)))
        for store in (store for store in stores if store.scatter):
            if self._loaded.count(_buffer_of(store.destination)) > 1:
                raise InexpressibleError("it also reads the tensor that it scatters into")
        return Graph(
            nests=graph.nests_of(stores),
            stores=stores,
            buffers=buffers,
            in_place=any(buffer.written for buffer in self._loaded),
            sizes=self._sizes,
            constants=tuple(self._constants) if self._uses_constants else (),
            rounds_to_integers=bool(find_ops(self._function, *_ROUNDING)),
            compute_ops=len(compute_ops(self._function)),
            parts=graph.Parts(self._counts, self._lengths),
            target=target,
            text=op_text(self._function.parent).rstrip(),
        )

    def _named(self, name: str) -> list[Any]:
        return [op for op in self._ops if op.name == name]

    def _refuse_what_has_no_graph(self) -> None:
        if len(find_ops(self._function.parent, "func.func")) > 1:
            raise InexpressibleError("it is one of several kernels for ranges of sizes")
        stored = [op.operands[0] for op in self._named(STORE)]
        for op in self._ops[:-1]:
            if op.name != STORE and not len(op.results) and (stored or not _is_copy(op)):
                raise InexpressibleError(f"it has a {op.name} on buffers")
        stored += (op.operands[1] for op in self._ops if _is_copy(op))
        if not stored or len(set(stored)) < len(stored):
            raise InexpressibleError("it stores one tensor twice" if stored else "it stores no tensor")
        if sum(len(walk(op)) - 1 for op in self._ops) > _MOST_COMPUTING_OPS:
            raise InexpressibleError(f"it has over {_MOST_COMPUTING_OPS} ops")

    def _buffer(self, op: Any, number: int) -> graph.Buffer:
        shape, element = shape_and_element(op.result.type)
        if element == "i1":
            raise InexpressibleError("it has booleans that are packed in memory")
        sizes = self._filled(shape, operand_group(op, 1))
        stated = attribute(op, "alignment")
        alignment = math.gcd(stated.value if stated else 1, *map(_known_multiple, operand_group(op, 0)))
        written = "ReadOnly" not in op_text(op).partition(" flags(")[2]
        name = f"{'out' if written else 'in'}{number}"
        buffer = graph.Buffer(_element(element), sizes, name, alignment, written, str(op.result.type))
        self._tensors[op.result] = buffer
        return buffer

    def _store(self, value: Any, buffer: Any) -> graph.Store:
        destination, static = self._tensor(buffer), shape_and_element(value.type)[0]
        shape, scatter = destination.shape, None
        if producer_name(value) == SCATTER:
            tensor, scatter = self._scatter(value.owner.operation, destination)
        elif producer_name(value) == SPLIT_LOOP:
            tensor, destination = self._part_of(value, destination)
        else:
            shape = (tensor := self._tensor(value)).shape
        dynamic = tuple(size for size, stated in zip(shape, static, strict=True) if stated is None)
        return graph.Store(tensor, destination, str(value.type), dynamic, scatter)

    def _split(self, op: Any) -> None:
        """Read the loop over the parts of a split reduction."""
        starts, ends, steps = (
            list(op.attributes[f"static{one}"]) for one in ("LowerBound", "UpperBound", "Step")
        )
        if self._counts or any(starts) or min(*ends, *steps) < 1:
            raise InexpressibleError("its reduction is not split once, into a fixed number of parts")
        if any(producer_name(initial) != "tensor.empty" for initial in op.operands):
            raise InexpressibleError("the parts of its reduction update a tensor")
        arguments = list(op.regions[0].blocks[0].arguments)
        for argument, end, step in zip(arguments, ends, steps, strict=False):
            self._counts[name := f"part{len(self._counts)}"] = -(-end // step)
            counter = graph.Affine("i64", coordinates(1)[0] * step, (graph.Parameter("i64", name),))
            self._scalars[argument] = counter
            self._counters.add(counter)
        self._tensors |= zip(arguments[len(ends) :], map(self._tensor, op.operands), strict=True)

    def _part_of(self, result: Any, destination: Tensor) -> tuple[Tensor, Tensor]:
        """Return what one part of a split reduction puts into a result, and the slice that this goes to."""
        loop = result.owner.operation
        shared = loop.regions[0].blocks[0].arguments[len(self._counts) + result.result_number]
        [op] = (one for one in top_level_ops(top_level_ops(loop)[-1]) if one.operands[1] == shared)
        static = shape_and_element(op.operands[0].type)[0]
        return self._tensor(op.operands[0]), self._slice(op, destination, static, first_group=2)

    def _copy(self, op: Any) -> graph.Store:
        source, destination = map(self._tensor, op.operands)
        if _buffer_of(source).written:
            raise InexpressibleError("it copies from a tensor that it also writes")
        kind, [result] = op.operands[1].type, self._nest(op)
        return graph.Store(result, destination, str(kind), (), copies_to=str(kind.memory_space))

    def _scatter(self, op: Any, destination: Tensor) -> tuple[Tensor, graph.Scatter]:
        """Return the elements that a scatter writes, and where they go."""
        updates, original = self._tensor(op.operands[0]), op.operands[len(op.operands) - 1]
        if self._tensor(original) is not destination or len(list(original.uses)) > 1:
            raise InexpressibleError("its scatter does not update a tensor in place")
        lookup, block = self._lookup(op, updates.shape, destination), op.regions[0].blocks[0]
        place, enabled = lookup.place(), lookup.enabled()
        update, old = graph.Argument(updates.element, 0), graph.Extract(updates.element, destination, place)
        self._scalars |= dict(zip(block.arguments, (update, old), strict=True))
        value, combiner = self._scalar(top_level_ops(op)[-1].operands[0]), None
        if not has_unique_indices(op) and volume(updates.shape[: lookup.batch_rank]) != ONE:
            if not isinstance(value, graph.Apply) or set(value.inputs) != {update, old}:
                raise InexpressibleError("its indices may repeat, and the order of its updates matters")
            combiner, value = value.name, update
        yields = [value, *place, *([enabled] if enabled else [])]
        written, *others = graph_ops.elementwise(updates.shape, lookup.operands(updates), yields)
        return written, graph.Scatter(tuple(others[: len(place)]), others[-1] if enabled else None, combiner)

    def _lookup(self, op: Any, sizes: Indices, table: Tensor) -> graph_ops.Lookup:
        indices, *mask = map(self._tensor, list(op.operands)[1:-1])
        dimensions = list(op.attributes["dimension_map"])
        return graph_ops.Lookup(sizes, table, indices, mask[0] if mask else None, dimensions)

    def _size(self, value: Any) -> Index:
        return self._as_size(self._scalar(value))

    def _as_size(self, node: Scalar) -> Index:
        """Convert a size or an offset, which is arithmetic on the dispatch's dynamic sizes."""
        match node:
            case graph.Constant():
                return Index.of(int(node.value))
            case graph.Parameter() if node.name in (*self._sizes, *self._counts, *self._lengths):
                return Index.of(node.name)
            case graph.Affine():
                return graph.mapped([node.expression], list(map(self._as_size, node.inputs)))[0]
            case graph.Apply() if node.name in _ARITHMETIC:
                return _ARITHMETIC[node.name](*map(self._as_size, node.inputs))
        raise InexpressibleError("one of its sizes or offsets does not follow from its workload")

    def _mixed(self, op: Any, name: str, dynamic: Sequence[Any]) -> Indices:
        """Read a list whose static entries are in an attribute, and whose others are operands."""
        return self._filled([None if size == DYNAMIC else size for size in op.attributes[name]], dynamic)

    def _filled(self, static: Sequence[int | None], dynamic: Sequence[Any]) -> Indices:
        others = map(self._size, dynamic)
        return tuple(next(others) if size is None else Index.of(size) for size in static)

    def _tensor(self, value: Any) -> Tensor:
        if value not in self._tensors:
            if not isinstance(value.type, ir.RankedTensorType | ir.MemRefType):
                scalar = self._scalar(value)
                return graph.Splat(scalar.element, (), scalar)
            self._tensors[value] = self._read_tensor(value, value.owner.operation)
        return self._tensors[value]

    def _read_tensor(self, value: Any, op: Any) -> Tensor:
        static, element = shape_and_element(value.type)
        element, name = _element(element), op.name.partition(".")[2]
        if op.name == "iree_codegen.load_from_buffer":
            self._loaded.append(_buffer_of(view := self._tensor(op.operands[0])))
            return view
        if op.name in _SAME_TENSOR:
            return self._tensor(op.operands[0])
        if op.name == "linalg.fill":
            return graph.Splat(element, self._tensor(op.operands[1]).shape, self._scalar(op.operands[0]))
        if op.name in (ONLINE_ATTENTION, ARGMAX) or (op.name.startswith("linalg.") and len(op.regions)):
            if op not in self._results:
                self._results[op] = self._arg_compare(op) if op.name == ARGMAX else self._nest(op)
            return self._results[op][int(value.result_number)]
        if op.name == GATHER:
            table, initial = self._tensor(op.operands[0]), self._tensor(op.operands[len(op.operands) - 1])
            return graph_ops.gather(self._lookup(op, initial.shape, table), initial)
        if op.name in ("tensor.empty", "arith.constant"):
            shape = self._filled(static, op.operands)
            fill = _splat_value(op.attributes["value"]) if name == "constant" else 0
            return graph.Splat(element, shape, graph.Constant(element, fill))
        if op.name == "tensor.pad":
            return self._pad(op)
        if name in ("expand_shape", "collapse_shape"):
            return self._reshape(op)
        if name in ("subview", "extract_slice"):
            return self._slice(op, self._tensor(op.operands[0]), static)
        raise InexpressibleError(f"it has a {op.name}")

    def _nest(self, op: Any) -> Sequence[graph.Tensor]:
        operands, block = tuple(map(self._tensor, op.operands)), op.regions[0].blocks[0]
        given, outputs = [own.value for own in indexing_maps(op)], max(len(op.results), 1)
        maps = tuple(tuple(_affine(result, own.n_dims) for result in own.results) for own in given)
        pairs = (
            pair for own, one in zip(maps, operands, strict=True) for pair in zip(own, one.shape, strict=True)
        )
        # Where operands state one size in different ways, a static one is taken.
        known = dict(sorted(pairs, key=lambda pair: pair[1].constant is not None))
        loops, written = coordinates(given[0].n_dims), maps[-outputs:]
        if not all(set(own) <= set(loops) and len(set(own)) == len(own) for own in written):
            raise InexpressibleError("it writes through a map that is no permutation")
        sizes, yielded = tuple(known[loop] for loop in loops), list(top_level_ops(op)[-1].operands)
        if op.name == ONLINE_ATTENTION:
            if yielded != list(block.arguments) or "use_exp2" in op_text(op):
                raise InexpressibleError("its attention changes its scores")
            return graph.Nest("attention", sizes, operands, maps, outputs).results()
        for number, argument in enumerate(block.arguments):
            self._scalars[argument] = graph.Argument(_element(str(argument.type)), number)
        nest = graph.Nest("generic", sizes, operands, maps, outputs, tuple(map(self._scalar, yielded)))
        if any(set(own) != set(written[0]) for own in written):
            return graph_ops.with_uniform_result(nest)
        return (
            graph_ops.argmax(nest)
            if graph_ops.is_argmax(nest)
            else graph_ops.with_wide_booleans(nest).results()
        )

    def _arg_compare(self, op: Any) -> Sequence[graph.Result]:
        """Its inputs are the values and perhaps their indices. After its outputs, it may have a first index."""
        bases = [self._scalar(one) for one in op.operands if not isinstance(one.type, ir.RankedTensorType)]
        operands = tuple(map(self._tensor, list(op.operands)[: len(op.operands) - len(bases)]))
        term, *labels, old, old_label = (graph.Argument(one.element, n) for n, one in enumerate(operands))
        self._scalars |= dict(zip(op.regions[0].blocks[0].arguments, (term, old), strict=True))
        wins, loop = self._scalar(top_level_ops(op)[-1].operands[0]), op.attributes["dimension"].value
        position: Scalar = graph.LoopIndex("i64", loop)
        if bases:
            position = graph.Apply("i64", "addi", (position, *bases))
        label = labels[0] if labels else graph.Apply(old_label.element, "index_cast", (position,))
        yields = graph_ops.select(wins, term, old), graph_ops.select(wins, label, old_label)
        sizes = operands[0].shape
        loops = coordinates(len(sizes))
        maps = (loops,) * (len(operands) - 2) + (loops[:loop] + loops[loop + 1 :],) * 2
        return graph_ops.argmax(graph.Nest("generic", sizes, operands, maps, 2, yields))

    def _pad(self, op: Any) -> Tensor:
        source, (*body, last) = self._tensor(op.operands[0]), top_level_ops(op)
        if body or not isinstance(last.operands[0], ir.OpResult):
            raise InexpressibleError("it pads with a value that varies")
        low = self._mixed(op, "static_low", operand_group(op, 1))
        high = self._mixed(op, "static_high", operand_group(op, 2))
        shape = tuple(
            before + size + after for before, size, after in zip(low, source.shape, high, strict=True)
        )
        return graph.Pad(source.element, shape, source, low, self._scalar(last.operands[0]))

    def _reshape(self, op: Any) -> Tensor:
        source = self._tensor(op.operands[0])
        groups = [[dimension.value for dimension in group] for group in op.attributes["reassociation"]]
        if op.name.endswith("expand_shape"):
            shape = self._mixed(op, "static_output_shape", list(op.operands)[1:])
            own = coordinates(len(shape))
            index = [flattened([own[d] for d in group], [shape[d] for d in group]) for group in groups]
        else:
            parts = [[source.shape[d] for d in group] for group in groups]
            shape = tuple(math.prod(sizes[1:], start=sizes[0]) for sizes in parts)
            digits = map(unflattened, coordinates(len(shape)), parts)
            index = [digit for own in digits for digit in own] or [ZERO] * len(source.shape)
        return graph.View(source.element, shape, source, tuple(index))

    def _slice(self, op: Any, source: Tensor, static: Sequence[int | None], first_group: int = 1) -> Tensor:
        """`first_group` is the group of the op's operands that holds its offsets. Its sizes and strides follow."""
        sizes = self._mixed(op, "static_sizes", operand_group(op, first_group + 1))
        strides = self._mixed(op, "static_strides", operand_group(op, first_group + 2))
        computed: list[Scalar] = []

        def offset_of(value: Any) -> Index:
            with contextlib.suppress(InexpressibleError):
                return self._size(value)
            computed.append(self._scalar(value))
            return coordinates(len(static) + len(computed))[-1]

        dynamic = map(offset_of, operand_group(op, first_group))
        offsets = [next(dynamic) if n == DYNAMIC else Index.of(n) for n in op.attributes["static_offsets"]]
        shape: list[Index] = []
        index, own = [], coordinates(len(static))
        for offset, size, stride in zip(offsets, sizes, strides, strict=True):
            # A slice may leave out dimensions of size 1.
            if size.constant == 1 and (len(shape) == len(static) or static[len(shape)] != 1):
                index.append(offset)
            else:
                index.append(offset + own[len(shape)] * stride)
                shape.append(size)
        return graph.View(source.element, tuple(shape), source, tuple(index), tuple(computed))

    def _scalar(self, value: Any) -> Scalar:
        if value not in self._scalars:
            self._scalars[value] = self._read_scalar(value, value.owner.operation)
        return self._scalars[value]

    def _read_scalar(self, value: Any, op: Any) -> Scalar:
        element, (dialect, _, name) = _element(str(value.type)), op.name.partition(".")
        if op.name == "arith.constant":
            return graph.Constant(element, op.attributes["value"].value)
        if op.name == ASSUMPTION:
            return self._scalar(op.operands[value.result_number])
        if op.name == PUSH_CONSTANT:
            self._uses_constants = True
            return graph.Parameter(element, self._constants[self._named(PUSH_CONSTANT).index(op)])
        if op.name == "linalg.index":
            return graph.LoopIndex(element, op.attributes["dim"].value)
        if op.name in ("tensor.extract", "memref.load"):
            tensor, *index = op.operands
            if op.name == "memref.load" and _buffer_of(self._tensor(tensor)).written:
                raise InexpressibleError("it reads an offset from a tensor that it also writes")
            return graph.Extract(element, self._tensor(tensor), tuple(map(self._scalar, index)))
        if op.name == "affine.apply":
            own = op.attributes["map"].value
            inputs = tuple(map(self._scalar, op.operands))
            return graph.Affine(element, _affine(own.results[0], own.n_dims), inputs)
        if op.name in ("affine.linearize_index", "affine.delinearize_index"):
            inputs = tuple(map(self._scalar, op.operands))
            return graph.Affine(element, _change_of_basis(op, value.result_number), inputs)
        if op.name == "affine.min" and all(self._scalar(one) in self._counters for one in op.operands):
            own = op.attributes["map"].value
            bounds = [_affine(result, own.n_dims) for result in own.results]
            length = f"length{len(self._lengths)}"
            self._lengths[length] = graph.mapped(bounds, list(map(self._size, op.operands)))
            return graph.Parameter(element, length)
        if op.name == "arith.select" and self._is_counter_negative(self._scalar(op.operands[0])):
            return self._scalar(op.operands[2])
        if dialect not in ("arith", "math") or len(op.results) > 1 or "roundingmode" in op.attributes:
            raise InexpressibleError(f"it has a {op.name}")
        predicate = op.attributes["predicate"].value if name in ("cmpi", "cmpf") else 0
        return graph.Apply(element, name, tuple(map(self._scalar, op.operands)), predicate)

    def _is_counter_negative(self, test: Scalar) -> bool:
        """Whether it tests the sign of a split loop's counter, as IREE does to divide it. The test always fails."""
        match test:
            case graph.Apply(name="cmpi", inputs=(counter, graph.Constant(value=0))):
                return test.predicate == graph_ops.INTEGERS_LESS and counter in self._counters
        return False


def _is_copy(op: Any) -> bool:
    return bool(op.name == COPY and not len(op.results) and len(op.operands) == 2)


def _buffer_of(view: Tensor) -> graph.Buffer:
    while isinstance(view, graph.View):
        view = view.source
    assert isinstance(view, graph.Buffer)
    return view


def _element(name: str) -> str:
    return "i64" if name == "index" else name


def _splat_value(value: Any) -> float:
    if not (isinstance(value, ir.DenseElementsAttr) and value.is_splat):
        raise InexpressibleError("IREE has inlined a small weight into it, which would end up in the spec")
    number: float = value.get_splat_value().value
    return number


def _affine(expression: Any, dimensions: int) -> Index:
    """Convert an affine expression. Its symbols become the coordinates after its dimensions."""
    if isinstance(expression, ir.AffineConstantExpr):
        return Index.of(expression.value)
    if isinstance(expression, ir.AffineDimExpr):
        return coordinates(expression.position + 1)[-1]
    if isinstance(expression, ir.AffineSymbolExpr):
        return coordinates(dimensions + expression.position + 1)[-1]
    left, right = _affine(expression.lhs, dimensions), _affine(expression.rhs, dimensions)
    if left.subtracts and not isinstance(expression, ir.AffineAddExpr | ir.AffineMulExpr):
        raise InexpressibleError("it divides an index that may be negative")
    return _ARITHMETIC[type(expression)](left, right)


def _change_of_basis(op: Any, result: int) -> Index:
    """Convert an op that flattens or unflattens an index. Its dynamic sizes are its last operands."""
    static, operands = list(op.attributes["static_basis"]), coordinates(len(op.operands))
    given = len(operands) - static.count(DYNAMIC)
    dynamic = iter(operands[given:])
    basis = [next(dynamic) if size == DYNAMIC else Index.of(size) for size in static]
    # The outermost size does not matter, and may be left out.
    if op.name == "affine.linearize_index":
        return flattened(operands[:given], [ONE, *basis][-given:])
    return unflattened(operands[0], [ONE, *basis][-len(op.results) :])[result]


def _known_multiple(offset: Any) -> int:
    if producer_name(offset) == "arith.constant":
        return int(offset.owner.attributes["value"].value)
    if producer_name(offset) != ASSUMPTION:
        return 1
    rows = assumptions(offset.owner.operation)[offset.result_number]
    return math.gcd(
        *(row["umax"] if row.get("umin", 0) == row.get("umax") else row.get("udiv", 1) for row in rows)
    )


def _target(value: Any) -> graph.GpuTarget:
    with value.context:
        info = iree_gpu.TargetInfo.get_gpu_target_info(value)
    # The bindings have no accessor for the features.
    features = re.search(r'features = "([^"]*)"', text := str(value))
    return graph.GpuTarget(
        attribute=text,
        arch=info.arch,
        features=features[1] if features else "",
        subgroup_size=info.subgroup_size_choices[0],
        shared_memory_bytes=info.max_workgroup_memory_bytes,
    )
