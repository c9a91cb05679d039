"""Matchers that several kinds of op share."""

from collections.abc import Mapping, Sequence

from specmgr.records import Dispatch, Matcher, Op

_OP = "!transform.any_op"

# MLIR's own marker for a dynamic size. The matchers' -1 would also take in every static size.
_DYNAMIC = -(2**63)


def structured(
    op: Op, matcher: str, types: Mapping[str, int], results: Mapping[str, Sequence[int]]
) -> Matcher:
    """Use one of IREE's matchers, and pin the sizes of the loops that it returns.

    `types` maps its type arguments to operands, and `results` maps the values that it returns to loops.
    """
    arguments = ", ".join(f"{name}_type = {op.operands[operand].element}" for name, operand in types.items())
    lines = [
        f"{', '.join(f'%{name}' for name in results)} = transform.iree.match.{matcher} %op,",
        f"  {arguments},",
        f"  indexing_maps = {op.maps}",
        f"  : {_OP} -> !transform.param<i64>",
    ]
    for name, loops in results.items():
        if loops:
            sizes = [_DYNAMIC if op.dynamic[loop] else op.sizes[loop] for loop in loops]
            lines.append(f"transform.iree.match.dims_equal %{name}, {sizes} : !transform.param<i64>")
    return Matcher("\n".join(lines))


def whole_dispatch(dispatch: Dispatch) -> Matcher:
    """Match a dispatch by all of its compute ops: their attributes, exact types and bodies.

    An elementwise op or a reduction alone is too common: the same one is the epilogue of some matmul.
    IREE's DAG matcher is of no use here, since it never matches a body that uses an outer constant.
    """
    rewrite = dispatch.rewrite
    ops = rewrite.before if rewrite else dispatch.ops
    handles = [f"%op{index}" for index in range(len(ops))]
    lines = [
        f'%function = transform.get_parent_op %op <op_name = "func.func"> : ({_OP}) -> {_OP}',
        f"%ops = transform.structured.match interface{{TilingInterface}} in %function : ({_OP}) -> {_OP}",
        _split("%ops", handles),
    ]
    if (
        rewrite
    ):  # Passes must not erase an op that the spec has yet to visit, so the rule waits for the last one.
        lines.insert(0, _named("%op", "func.return"))
    else:
        lines += [
            f"%root = transform.merge_handles deduplicate %op, %op{dispatch.root} : {_OP}",
            _split("%root", ["%is_root"]),
        ]
    for handle, op in zip(handles, ops, strict=True):
        if op.name == "linalg.fill":
            lines.append(_named(handle, op.name))
            continue
        types = ", ".join(operand.type for operand in op.operands)
        lines += [
            f'{handle}_same = transform.structured.match ops{{["{op.name}"]}}',
            *([f"  attributes {{{op.attributes}}}"] if op.attributes else []),
            f"  filter_operand_types = [{types}] in {handle} : ({_OP}) -> {_OP}",
            _split(f"{handle}_same", [f"{handle}_found"]),
            f"{handle}_inside = transform.structured.match in {handle} : ({_OP}) -> {_OP}",
            _split(f"{handle}_inside", [f"{handle}_body"], len(op.body) + 1),
            *(_named(f"{handle}_body#{index}", name) for index, name in enumerate(op.body[:-1])),
        ]
    return Matcher(
        "\n".join(lines),
        whole_dispatch=True,
        passes=rewrite.passes if rewrite else (),
        rewritten_ops=len(dispatch.ops) if rewrite else 0,
        replaces_microkernel=dispatch.microkernel,
    )


def _split(handle: str, names: Sequence[str], count: int | None = None) -> str:
    """This fails, silenceably, unless the handle holds exactly that many ops."""
    results = ", ".join(names) if count is None else f"{names[0]}:{count}"
    types = ", ".join([_OP] * (count or len(names)))
    return f"{results} = transform.split_handle {handle} pass_through_empty_handle = false : ({_OP}) -> ({types})"


def _named(handle: str, name: str) -> str:
    return f'transform.match.operation_name {handle} ["{name}"] : {_OP}'
