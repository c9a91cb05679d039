"""Tie each dispatch to the model: where its op is in the source, and which weights it reads.

This reads a module at the phase `flow`. Later phases pack the weights into shared buffers.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from specmgr.core.calls import Origin
from specmgr.iree.ir.host_code import named_parameter
from specmgr.iree.ir.mlir import attribute, file_position, ir, layer_name, symbol_name, top_level_ops, walk

_Weights = Mapping[str, int]
"""The number of elements in each weight, by its name."""

# IREE gives these names to the constants that it makes, which mean nothing to the model's author.
_GENERATED = ("__constant", "__hoisted")


def read_origins(module: Any) -> dict[str, Origin]:
    """Return each dispatch's origin, by its name. If it is launched in several places, the first is its source."""
    tracer, ops = _WeightTracer(), top_level_ops(module)
    for kind in ("util.global", "util.initializer", "util.func"):
        for op in (op for op in ops if op.name == kind):
            tracer.visit(op)
    return {name: _origin(location, tuple(tracer.read[name])) for name, location in tracer.locations.items()}


class _WeightTracer:
    """Follows weights through the ops that compute from weights alone, such as a transpose at load time."""

    def __init__(self) -> None:
        self.locations: dict[str, Any] = {}
        self.read: dict[str, dict[str, None]] = defaultdict(dict)
        """The weights of each dispatch, launch by launch, and within a launch the largest first."""
        self._globals: dict[str, _Weights] = {}
        self._values: dict[Any, _Weights] = {}

    def visit(self, top: Any) -> None:
        if top.name == "util.global":
            self._declare(top)
            return
        for op in walk(top):
            if op.name == "util.global.load":
                if (weights := self._globals.get(op.attributes["global"].value)) is not None:
                    self._values[op.results[0]] = weights
            elif op.name == "util.global.store":
                if top.name == "util.initializer" and op.operands[0] in self._values:
                    self._globals[op.attributes["global"].value] = self._values[op.operands[0]]
            elif op.name.startswith("flow."):
                self._follow(op)

    def _declare(self, op: Any) -> None:
        value, name = attribute(op, "initial_value"), symbol_name(op)
        if value is None or not isinstance(kind := op.attributes["type"].value, ir.RankedTensorType):
            return
        if parameter := named_parameter(value):
            name = parameter.key
        elif "is_mutable" in op.attributes:
            return
        self._globals[symbol_name(op)] = {} if name.startswith(_GENERATED) else {name: math.prod(kind.shape)}

    def _follow(self, op: Any) -> None:
        operands = [self._values.get(value) for value in op.operands if _is_tensor(value)]
        weights = {name: size for own in operands if own for name, size in own.items()}
        if op.name == "flow.tensor.constant" and (parameter := named_parameter(op.attributes["value"])):
            weights = {parameter.key: math.prod(parameter.shape)}
        if None not in operands:
            self._values |= dict.fromkeys(op.results, weights)
        if op.name == "flow.dispatch":
            name = op.attributes["entry_points"][0].value[-1]
            self.locations.setdefault(name, op.location)
            self.read[name] |= dict.fromkeys(sorted(weights, key=lambda weight: -weights[weight]))


def _is_tensor(value: Any) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _origin(location: Any, weights: Sequence[str]) -> Origin:
    file, line, _ = file_position(location)
    source = f"{file}:{line}" if file and not file.startswith("<") else None
    return Origin(source, layer_name(location) or None, tuple(weights))
