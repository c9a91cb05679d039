"""Cut a model down to what some of its values are computed from, and have it report those as it runs.

This works on a module at the phase `flow`. The key of a `flow.tensor.trace` is the tag of the op that it reports on.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from iree.compiler.dialects import arith

from specmgr.iree.compiler import Compiler
from specmgr.iree.configs import strip_config
from specmgr.iree.ir.data_flow import DataFlow, Source
from specmgr.iree.ir.mlir import ir, operand_group, shape_and_element, symbol_name, tag_of, top_level_ops
from specmgr.iree.release import EMBEDDED_SPEC

# An initializer keeps the weights that it reads until it has been emptied and erased, which takes a second round.
_CLEANUP = "symbol-dce, canonicalize, iree-util-fold-globals, canonicalize, symbol-dce"
_NAME = re.compile(r"[@%][\w$.]+")
_LARGEST_PRINTED = 4096


def traced_part(compiler: Compiler, whole: DataFlow, tags: Collection[int]) -> tuple[Any, set[Source]]:
    """Return a module that traces what the host reads, and the indices of the launches with these tags.

    Also return the weights and the arguments whose values it needs.
    """
    module = whole.module.clone(ip=False).operation
    flow = DataFlow(module, whole.entry_points)
    reads, launches = flow.host_reads, [launch for launch in flow.indexed_launches if launch.tag in tags]
    roots = [*(op.result for op in reads), *(value for one in launches for value in one.operands.values())]
    needed = set(flow.behind(roots))
    sources = set(filter(None, map(flow.source, needed)))
    loads = (value.owner.operation for value in needed if isinstance(value, ir.OpResult))
    loaded = {op.attributes["global"].value for op in loads if op.name == "util.global.load"}
    unneeded = [op for op in flow.ops if needed.isdisjoint(op.results) or op.name == "hal.tensor.barrier"]
    with module.context, ir.Location.unknown():
        for op in reads:
            with ir.InsertionPoint.after(op):
                _trace(op, _as_halves(op.result), [])
        for launch in launches:
            tensors, sizes = list(launch.operands.values()), _dynamic_sizes(launch.op)
            with ir.InsertionPoint(launch.op):
                _trace(launch.op, tensors, [size for tensor in tensors for size in sizes[tensor]])
        for op in unneeded:
            _drop(op, loaded)
        for function in top_level_ops(module):
            if function.name == "util.func" and symbol_name(function) not in flow.entry_points:
                function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    if EMBEDDED_SPEC in module.attributes:
        del module.attributes[EMBEDDED_SPEC]
    compiler.run_passes(module, _CLEANUP)
    strip_config(module)
    return module, sources


def digest(module: Any) -> str:
    """Hash a module but for its names and its large constants. This tells apart the parts of one model."""
    text = module.get_asm(large_elements_limit=_LARGEST_PRINTED, large_resource_limit=_LARGEST_PRINTED)
    numbers: dict[str, str] = {}
    unnamed = _NAME.sub(lambda name: numbers.setdefault(name[0], f"%{len(numbers)}"), text)
    return hashlib.sha256(unnamed.encode()).hexdigest()


def _trace(op: Any, tensors: Sequence[Any], sizes: Sequence[Any]) -> None:
    attributes = {
        "key": ir.StringAttr.get(str(tag_of(op))),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(tensors), len(sizes)]),
    }
    ir.Operation.create("flow.tensor.trace", [], [*tensors, *sizes], attributes)


def _as_halves(scalar: Any) -> list[Any]:
    """Put an integer in two tensors of one i32, the low half first. To fill one of i64, IREE would compile a kernel."""
    wide, half = ir.IntegerType.get_signless(64), ir.IntegerType.get_signless(32)
    if isinstance(scalar.type, ir.IndexType):
        scalar = arith.index_cast(wide, scalar)
    elif scalar.type.width < wide.width:
        scalar = (arith.extui if scalar.type.width == 1 else arith.extsi)(wide, scalar)
    halves = [arith.trunci(half, one) for one in (scalar, arith.shrui(scalar, arith.constant(wide, 32)))]
    kind = ir.RankedTensorType.get([1], half)
    return [ir.Operation.create("flow.tensor.splat", [kind], [one]).result for one in halves]


def _dynamic_count(value: Any) -> int:
    return shape_and_element(value.type)[0].count(None)


def _dynamic_sizes(dispatch: Any) -> dict[Any, list[Any]]:
    sizes = iter(operand_group(dispatch, 2))
    return {one: [next(sizes) for _ in range(_dynamic_count(one))] for one in operand_group(dispatch, 1)}


def _drop(op: Any, loaded: Collection[str]) -> None:
    """Erase an op that would do work for nothing, or that would keep such work from being erased."""
    with ir.InsertionPoint(op):
        if op.name in ("flow.dispatch", "hal.tensor.import"):
            sizes = iter(operand_group(op, 3 if op.name == "flow.dispatch" else 1))
            replacements = [_empty(result, sizes) for result in op.results]
        elif op.name == "util.global.load" and _is_tensor(op.result) and not _dynamic_count(op.result):
            replacements = [_empty(op.result, iter(()))]
        elif op.name == "hal.tensor.export":
            replacements = [ir.Operation.create("util.null", [op.result.type]).result]
        elif op.name == "hal.tensor.alias":
            replacements = [op.operands[0]]
        elif op.name == "hal.tensor.barrier":
            *replacements, fence = op.operands
            ir.Operation.create("hal.fence.signal", [], [fence])
        elif op.name in ("cf.assert", "flow.tensor.trace") or _is_dead_store(op, loaded):
            replacements = []
        else:
            return
    for result, replacement in zip(op.results, replacements, strict=True):
        result.replace_all_uses_with(replacement)
    op.erase()


def _empty(like: Any, sizes: Iterator[Any]) -> Any:
    own = [next(sizes) for _ in range(_dynamic_count(like))]
    return ir.Operation.create("flow.tensor.empty", [like.type], own).result


def _is_tensor(value: Any) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _is_dead_store(op: Any, loaded: Collection[str]) -> bool:
    """Scalars stay, since they may be sizes or the bounds of loops."""
    is_tensor = op.name == "util.global.store" and _is_tensor(op.operands[0])
    return is_tensor and op.attributes["global"].value not in loaded
