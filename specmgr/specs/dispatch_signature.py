"""The condition that a dispatch consists of exactly these compute ops, as transform ops and back.

An elementwise op or a reduction alone is too common to match: the same one is the epilogue of some matmul.
IREE's DAG matcher is of no use here, since it never matches a body that uses an outer constant.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

from specmgr.compiler.mlir import ANY_OP, attribute, find_ops
from specmgr.compiler.ops import attribute_list
from specmgr.op_records import Op
from specmgr.records import Dispatch

_SIGNATURE = f"({ANY_OP}) -> {ANY_OP}"


@dataclass(frozen=True)
class OpSignature:
    """Identifies one compute op. A fill is known by its name alone."""

    name: str
    attributes: str = ""
    types: tuple[str, ...] = ()
    inner_ops: int = 0
    body: tuple[str, ...] = ()
    """The names of the ops inside it, without the terminator."""

    @classmethod
    def of(cls, op: Op) -> "OpSignature":
        whole = cls(
            op.name, op.attributes, tuple(one.type for one in op.operands), len(op.body), op.body[:-1]
        )
        return cls(op.name) if op.name == "linalg.fill" else whole


@dataclass(frozen=True)
class DispatchSignature:
    """Identifies a dispatch by all of its compute ops."""

    ops: tuple[OpSignature, ...]
    root: int | None
    """Which op is matched. With None it is the function's `return`, which a rule that runs passes has to wait
    for, since those must not erase an op that the spec has yet to visit."""

    @classmethod
    def of(cls, dispatch: Dispatch) -> "DispatchSignature":
        ops = map(OpSignature.of, dispatch.rewrite.before if dispatch.rewrite else dispatch.ops)
        return cls(tuple(ops), None if dispatch.rewrite else dispatch.root)

    @classmethod
    def guess(cls, sequence: Any) -> "DispatchSignature | None":
        """Return the signature whose `checks` a sequence seems to hold. The caller confirms that it does."""
        splits, merges = (find_ops(sequence, f"transform.{op}") for op in ("split_handle", "merge_handles"))
        with contextlib.suppress(LookupError, ValueError):
            handles = list(splits[0].results)
            root = handles.index(merges[0].operands[1]) if merges else None
            return cls(tuple(map(_read_op, handles)), root)
        return None

    def checks(self) -> list[str]:
        """Print the ops that test the dispatch of `%op`, and bind its compute ops to `%op0`, `%op1` and so on."""
        handles = [f"%op{index}" for index in range(len(self.ops))]
        lines = [
            f'%function = transform.get_parent_op %op <op_name = "func.func"> : {_SIGNATURE}',
            f"%ops = transform.structured.match interface{{TilingInterface}} in %function : {_SIGNATURE}",
            _split("%ops", ", ".join(handles), len(handles)),
        ]
        if self.root is None:
            lines.insert(0, _named("%op", "func.return"))
        else:
            lines.append(f"%root = transform.merge_handles deduplicate %op, %op{self.root} : {ANY_OP}")
            lines.append(_split("%root", "%is_root", 1))
        for handle, op in zip(handles, self.ops, strict=True):
            if not op.types:
                lines.append(_named(handle, op.name))
                continue
            lines += [
                f'{handle}_same = transform.structured.match ops{{["{op.name}"]}}',
                *([f"  attributes {{{op.attributes}}}"] if op.attributes else []),
                f"  filter_operand_types = [{', '.join(op.types)}] in {handle} : {_SIGNATURE}",
                _split(f"{handle}_same", f"{handle}_found", 1),
                f"{handle}_inside = transform.structured.match in {handle} : {_SIGNATURE}",
                _split(f"{handle}_inside", f"{handle}_body:{op.inner_ops + 1}", op.inner_ops + 1),
                *(_named(f"{handle}_body#{index}", name) for index, name in enumerate(op.body)),
            ]
        return lines


def _split(handle: str, results: str, count: int) -> str:
    """Print an op that fails, silenceably, unless the handle holds exactly `count` ops."""
    types = f"({ANY_OP}) -> ({', '.join([ANY_OP] * count)})"
    return f"{results} = transform.split_handle {handle} pass_through_empty_handle = false : {types}"


def _named(handle: str, name: str) -> str:
    return f'transform.match.operation_name {handle} ["{name}"] : {ANY_OP}'


def _read_op(handle: Any) -> OpSignature:
    if not (matches := _users(handle, "structured.match")):
        return OpSignature(_read_name(handle))
    same, inside = sorted(matches, key=lambda op: "ops" not in op.attributes)
    [split] = _users(inside.result, "split_handle")
    return OpSignature(
        same.attributes["ops"][0].value,
        attribute_list((entry.name, entry.attr) for entry in attribute(same, "op_attrs") or ()),
        tuple(map(str, same.attributes["filter_operand_types"])),
        len(split.results) - 1,
        tuple(map(_read_name, list(split.results)[:-2])),
    )


def _read_name(handle: Any) -> str:
    return str(_users(handle, "match.operation_name")[0].attributes["op_names"][0].value)


def _users(handle: Any, name: str) -> list[Any]:
    return [use.owner.operation for use in handle.uses if use.owner.operation.name == f"transform.{name}"]
