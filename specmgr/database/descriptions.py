"""What the store keeps of a dispatch, so that a cost model can learn from its trials without the model."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from specmgr.op_records import Op, Operand
from specmgr.records import Config, Dispatch, Work, knobs_from_json


def description(dispatch: Dispatch) -> dict[str, object]:
    return {
        "ops": [asdict(op) for op in dispatch.ops],
        "root": dispatch.root,
        "work": asdict(dispatch.work),
        "default": dict(dispatch.default.knobs),
        "sizes": timed_sizes(dispatch),
        "parts": dispatch.parts,
    }


def described_dispatch(name: str, found: Mapping[str, Any]) -> Dispatch:
    """Return a dispatch that has a space and an estimate, but no code."""
    ops, default = tuple(map(_op, found["ops"])), Config("", knobs=knobs_from_json(found["default"]))
    more = {"work": Work(**found["work"]), "parts": found.get("parts", 1)}
    return Dispatch(name, 1, b"", "", ops, found["root"], default, (), **more)


def timed_sizes(dispatch: Dispatch) -> list[tuple[tuple[int, ...], float]]:
    return [
        (launch.workload, weight) for launch, weight in zip(dispatch.launches, dispatch.weights, strict=False)
    ]


def _op(found: Mapping[str, Any]) -> Op:
    fields = _with_tuples(found)
    fields["operands"] = tuple(Operand(**operand) for operand in fields["operands"])
    return Op(**fields | {"as_matmul": found["as_matmul"] and _op(found["as_matmul"])})


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
