"""Find what a model's calls change, and give the model functions with which the runtime reads and resets that.

Each is added after IREE has decided what they could otherwise affect, so the dispatches are those of a stock build.
"""

from collections.abc import Collection, Sequence
from typing import Any

from specmgr.core.calls import BUFFERS, GET, READ, SET, WAIT
from specmgr.iree.compiler import Compiler
from specmgr.iree.ir.mlir import (
    attribute,
    find_ops,
    ir,
    producer_name,
    reference,
    symbol_name,
    top_level_ops,
)

_TIMEPOINT, _RESOURCE, _CONSTANT = "!stream.timepoint", "!stream.resource<", "!stream.resource<constant>"


def updated_arguments(module: Any) -> set[tuple[str, int]]:
    """Return each function and position of an argument that is updated in place, in a module at the phase `abi`."""
    storages = (
        op.operands[len(op.operands) - 1 - _has_fence(op)] for op in find_ops(module, "hal.tensor.alias")
    )
    arguments = (value for value in storages if isinstance(value, ir.BlockArgument))
    return {(symbol_name(value.owner.owner).removesuffix("$async"), value.arg_number) for value in arguments}


def lower_to_flow(compiler: Compiler, module: Any) -> set[str]:
    """Lower a module from the phase `abi` to `flow`. Return the globals that `lower_from_flow` may add readers for."""
    defined = _defined_globals(module)
    compiler.run(module, "abi", "flow")
    return defined


def lower_from_flow(compiler: Compiler, module: Any, defined: Collection[str]) -> bool:
    """Lower a module to `executable-sources`, and add the functions for its state. Return whether it has state."""
    _add_readers(compiler, module, defined)
    compiler.run(module, "flow", "executable-sources")
    return _add_snapshot_functions(compiler, module)


def _defined_globals(module: Any) -> set[str]:
    """Name the mutable globals that start with defined values, at the phase `abi`. Only those can be compared."""
    values = {symbol_name(op): attribute(op, "initial_value") for op in _globals(module) if _is_mutable(op)}
    # Inline values have a class of their own, so this never prints them.
    undefined = {
        name
        for name, value in values.items()
        if value is None or (type(value) is ir.Attribute and str(value).startswith("#util.uninitialized"))
    }
    initializers = (op for op in top_level_ops(module) if op.name == "util.initializer" and undefined)
    stores = (store for op in initializers for store in find_ops(op, "util.global.store"))
    written = {op.attributes["global"].value for op in stores if not _is_empty(op.operands[0])}
    return values.keys() - (undefined - written)


def _add_readers(compiler: Compiler, module: Any, names: Collection[str]) -> None:
    """Add a `READ` function for each of these globals that is still mutable at the phase `flow`."""
    types = {symbol_name(op): _type(op) for op in _globals(module)}
    readers = []
    for name in (symbol_name(op) for op in _globals(module) if _is_mutable(op) and symbol_name(op) in names):
        kind, body = types[name], [_load("%value", name, types[name])]
        if isinstance(kind, ir.RankedTensorType):
            sizes = {
                f"%d{axis}": f"{name}__d{axis}" for axis in range(kind.rank) if kind.is_dynamic_dim(axis)
            }
            if types.keys() >= set(sizes.values()):  # IREE has merged or folded a size that is missing.
                body += (_load(value, size, "index") for value, size in sizes.items())
                body.append(f"%view = hal.tensor.export %value : {kind}{_braced(sizes)} -> !hal.buffer_view")
                readers.append(_function(READ + name, body, {"%view": "!hal.buffer_view"}))
        elif isinstance(kind, ir.IndexType | ir.IntegerType | ir.F32Type | ir.F64Type):
            readers.append(_function(READ + name, body, {"%value": kind}))
    _append(compiler, module, readers)


def _add_snapshot_functions(compiler: Compiler, module: Any) -> bool:
    """Add `WAIT`, `GET`, `SET` and `BUFFERS` to a module that has state, at the phase `executable-sources`.

    By then IREE has packed the tensors into buffers. One that is updated in place may be in an immutable global.
    Return whether it has state.
    """
    own = {f"%g{number}": op for number, op in enumerate(_globals(module))}
    types = {value: str(_type(op)) for value, op in own.items()}
    timepoints = [value for value, op in own.items() if _is_mutable(op) and types[value] == _TIMEPOINT]
    mutable = {
        value: types[value] for value, op in own.items() if _is_mutable(op) and value not in timepoints
    }
    buffers = {
        value: kind for value, kind in types.items() if kind.startswith(_RESOURCE) and kind != _CONSTANT
    }
    if not (mutable or buffers):
        return False

    def loads(values: Collection[str]) -> list[str]:
        return [_load(value, symbol_name(own[value]), types[value]) for value in values]

    waits = [*loads(timepoints), *map(_wait, timepoints)]
    stores = [
        f"util.global.store {value}, {reference(symbol_name(own[value]))} : {kind}"
        for value, kind in mutable.items()
    ]
    functions = [
        _function(WAIT, waits, {}),
        _function(GET, loads(mutable), mutable),
        _function(SET, stores, {}, mutable),
        _function(BUFFERS, loads(buffers), buffers),
    ]
    _append(compiler, module, functions)
    return True


def _globals(module: Any) -> list[Any]:
    return [op for op in top_level_ops(module) if op.name == "util.global"]


def _type(op: Any) -> Any:
    return op.attributes["type"].value


def _is_mutable(op: Any) -> bool:
    return "is_mutable" in op.attributes


def _is_empty(value: Any) -> bool:
    return producer_name(value) in ("tensor.empty", "flow.tensor.empty", "flow.tensor.alloca")


def _has_fence(op: Any) -> bool:
    return str(op.operands[len(op.operands) - 1].type) == "!hal.fence"


def _load(value: str, name: str, kind: object) -> str:
    return f"{value} = util.global.load {reference(name)} : {kind}"


def _wait(timepoint: str) -> str:
    """Stream's own wait has no effect without a resource, so this waits on a fence that follows the timepoint."""
    fence, forever, status = (f"{timepoint}_{part}" for part in ("fence", "forever", "status"))
    return f"""{fence} = stream.timepoint.export {timepoint} => (!hal.fence)
      {forever} = arith.constant -1 : i32
      {status} = hal.fence.await until([{fence}]) timeout_millis({forever}) flags("None") : i32
      util.status.check_ok {status}"""


def _braced(values: Collection[str]) -> str:
    return f"{{{', '.join(values)}}}" if values else ""


def _function(
    name: str, body: Sequence[str], results: dict[str, Any], arguments: dict[str, str] | None = None
) -> str:
    taken = ", ".join(f"{value}: {kind}" for value, kind in (arguments or {}).items())
    kinds = ", ".join(map(str, results.values()))
    end = f"util.return {', '.join(results)} : {kinds}" if results else "util.return"
    return "\n".join([f"util.func public {reference(name)}({taken}) -> ({kinds}) {{", *body, end, "}"])


def _append(compiler: Compiler, module: Any, functions: Sequence[str]) -> None:
    """Add functions that use the module's globals. They are parsed beside declarations of those, to be verified."""
    if not functions:
        return
    declared = (
        f"util.global private mutable {reference(symbol_name(op))} : {_type(op)}" for op in _globals(module)
    )
    parsed = compiler.parse("\n".join([*declared, *functions]))
    for op in (op for op in top_level_ops(parsed) if op.name == "util.func"):
        op.clone(ip=ir.InsertionPoint(module.regions[0].blocks[0]))
