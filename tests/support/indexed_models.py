"""Models that scatter, gather, copy into a slice or pick a position, each with valid values for its integers."""

from typing import NamedTuple

import numpy as np

from support.models import zeros
from support.triton_models import element_of, generic, main

REPLACE = "iree_linalg_ext.yield %new : {0}"


class Case(NamedTuple):
    """A model, the values of its inputs by element type, and the shapes to call it with."""

    text: str
    values: dict
    inputs: tuple = ()


def combining(op):
    return f"%y = arith.{op} %old, %new : {{0}}\niree_linalg_ext.yield %y : {{0}}"


def scatter(table, updates, indices, dimensions=(0,), unique=True, body=REPLACE, mask=None, producer=False):
    """With a `producer`, the updates are negated and the indices doubled in the scatter's own dispatch."""
    element, given = element_of(table), {"updates": updates, "indices": indices}
    given |= {"mask": mask} if mask else {}
    names, ops = [f"%{name}" for name in given], []
    if producer:
        names[:2] = "%negated", "%doubled"
        ops = [
            generic(
                "negated", "ij", [("updates", updates, "ij")], (updates, "ij"), "%y = arith.negf %x0 : f32"
            ),
            generic(
                "doubled", "i", [("indices", indices, "i")], (indices, "i"), "%y = arith.addi %x0, %x0 : i32"
            ),
        ]
    op = f"""iree_linalg_ext.scatter dimension_map = {list(dimensions)} unique_indices({str(unique).lower()})
      ins({", ".join(names)} : {", ".join(f"tensor<{kind}>" for kind in given.values())})
      outs(%table : tensor<{table}>) {{
  ^bb0(%new: {element}, %old: {element}):
    {body.format(element)}
  }} -> tensor<{table}>"""
    return main(
        {"table": table, **given}, table, in_one_dispatch(table, op, *ops) if ops else f"%result = {op}"
    )


def histogram():
    """Add 1 to a bin seven times for each of five numbers, so that nothing varies along the second loop."""
    spread = generic(
        "all", "ij", [("bins", "5xi64", "i")], ("5x7xi64", "ij"), "%y = arith.addi %x0, %total : i64"
    )
    op = f"""iree_linalg_ext.scatter dimension_map = [0] unique_indices(false)
      ins(%ones, %all : tensor<5x7xi32>, tensor<5x7xi64>) outs(%counts : tensor<9xi32>) {{
  ^bb0(%new: i32, %old: i32):
    {combining("addi").format("i32")}
  }} -> tensor<9xi32>"""
    ones = "%ones = arith.constant dense<1> : tensor<5x7xi32>"
    return main({"counts": "9xi32", "bins": "5xi64"}, "9xi32", in_one_dispatch("9xi32", op, ones, spread))


def in_one_dispatch(kind, last, *others):
    ops = "\n".join([*others, f"%last = {last}", f"flow.return %last : tensor<{kind}>"])
    return f"%result = flow.dispatch.region -> (tensor<{kind}>) {{\n{ops}\n}}"


def gather(table, indices, out, dimensions=(0,), mask=None):
    given = {"table": table, "indices": indices} | ({"mask": mask} if mask else {})
    op = f"""%result = iree_linalg_ext.gather dimension_map = {list(dimensions)}
      ins({", ".join(f"%{name}" for name in given)} : {", ".join(f"tensor<{kind}>" for kind in given.values())})
      outs(%out : tensor<{out}>) -> tensor<{out}>"""
    return main(given | {"out": out}, out, op)


def embedding_bag():
    body = """%row = arith.index_cast %x0 : i32 to index
    %column = linalg.index 1 : index
    %term = tensor.extract %table[%row, %column] : tensor<50x40xf32>
    %y = arith.addf %term, %total : f32"""
    op = generic("result", "ijk", [("ids", "6x7xi32", "ik")], ("6x40xf32", "ij"), body)
    return main({"table": "50x40xf32", "ids": "6x7xi32"}, "6x40xf32", op)


def dynamic_slice():
    """IREE collapses the last two dimensions, so that the offset becomes an `affine.linearize_index`."""
    rows = "4x5x24xf32"
    ops = f"""%first = arith.constant 0 : index
  %length = tensor.dim %past, %first : tensor<?xf32>
  %rows = tensor.extract_slice %cache[0, %length, 0] [4, 5, 24] [1, 1, 1] : tensor<4x30x24xf32> to tensor<{rows}>"""
    op = generic("result", "ijk", [("rows", rows, "ijk")], (rows, "ijk"), "%y = arith.negf %x0 : f32")
    return main({"cache": "4x30x24xf32", "past": "?xf32"}, rows, ops, op)


def gather_by_flat_index():
    body = """%flat = arith.index_cast %x0 : i32 to index
    %at:2 = affine.delinearize_index %flat into (9, 20) : index, index
    %y = tensor.extract %table[%at#1, %at#0] : tensor<20x9xf32>"""
    op = generic("result", "i", [("ids", "35xi32", "i")], ("35xf32", "i"), body)
    return main({"table": "20x9xf32", "ids": "35xi32"}, "35xf32", op)


def copy_out():
    op = "%result = tensor.extract_slice %a[0, 40] [33, 20] [1, 2] : tensor<33x120xf16> to tensor<33x20xf16>"
    return main({"a": "33x120xf16"}, "33x20xf16", op)


def cache_update(offset="3", computed=False):
    """Put rows into the middle dimension of a cache.

    The offset may be `%read`, which is read from a tensor, or for rows that are `computed`, another tensor's `%length`.
    """
    cache, rows = "4x30x24xf32", "4x5x24xf32"
    ops = [
        "%number = tensor.extract %position[] : tensor<i32>\n%read = arith.index_cast %number : i32 to index"
    ]
    if computed:
        ops = ["%first = arith.constant 0 : index\n%length = tensor.dim %past, %first : tensor<?xf32>"]
        ops.append(generic("rows", "ijk", [("x", rows, "ijk")], (rows, "ijk"), "%y = arith.negf %x0 : f32"))
    last = f"""tensor.insert_slice {"%rows" if computed else "%x"} into %cache[0, {offset}, 0] [4, 5, 24] [1, 1, 1]
      : tensor<{rows}> into tensor<{cache}>"""
    body = [in_one_dispatch(cache, last, *ops)] if computed else [*ops, f"%result = {last}"]
    return main(
        {"cache": cache, "x": rows, "position": "i32"} | ({"past": "?xf32"} if computed else {}), cache, *body
    )


def arg_compare(test="cmpf ogt", element="f32", start="0xFF800000", columns=70, labelled=False):
    """Return the position of each row's best element or, if it is `labelled`, what another tensor has there."""
    given = {"a": f"6x{columns}x{element}"} | ({"labels": f"6x{columns}xi32"} if labelled else {})
    ops = f"""%start = arith.constant dense<{start}> : tensor<6x{element}>
  {zeros("first", "6xi32")}
  %best, %result = iree_linalg_ext.arg_compare dimension(1)
      ins({", ".join(f"%{name}" for name in given)} : {", ".join(f"tensor<{kind}>" for kind in given.values())})
      outs(%start, %first : tensor<6x{element}>, tensor<6xi32>) {{
  ^bb0(%new: {element}, %old: {element}):
    %wins = arith.{test}, %new, %old : {element}
    iree_linalg_ext.yield %wins : i1
  }} -> tensor<6x{element}>, tensor<6xi32>"""
    return main(given, "6xi32", ops)


def maximum_with_position():
    """It is what `torch.max` along a dimension comes to."""
    kinds = "!torch.vtensor<[6,70],f32>", "!torch.vtensor<[6],f32>, !torch.vtensor<[6],si64>"
    return f"""func.func @main(%x: {kinds[0]}) -> ({kinds[1]}) {{
  %axis = torch.constant.int 1
  %keep = torch.constant.bool false
  %y:2 = torch.aten.max.dim %x, %axis, %keep : {kinds[0]}, !torch.int, !torch.bool -> {kinds[1]}
  return %y#0, %y#1 : {kinds[1]}
}}"""


def _distinct(limit, count):
    return np.random.default_rng(0).permutation(limit)[:count]


_PAIRS = np.stack(np.divmod(_distinct(9 * 20, 35), 20), axis=1)
_REPEATED = np.arange(21) * 5 % 4
_EVERY_THIRD_MASKED = np.arange(7) % 3 > 0
# An index that is masked may be anything.
_MASKED = {"i32": np.where(_EVERY_THIRD_MASKED, _distinct(30, 7), 1 << 20), "i8": _EVERY_THIRD_MASKED}
CASES = {
    "scatter of slices": Case(scatter("30x3x20xf16", "7x3x20xf16", "7xi64"), {"i64": _distinct(30, 7)}),
    "scatter of elements": Case(scatter("20x9xf32", "5x7xf32", "5x7x2xi32", (1, 0)), {"i32": _PAIRS}),
    "scatter of one slice": Case(scatter("30x50xf16", "1x50xf16", "1x1xi32", unique=False), {"i32": [17]}),
    "scatter that combines": Case(
        scatter("30x20xf16", "7x20xf16", "7xi32", body=combining("subf")), {"i32": _distinct(30, 7)}
    ),
    "scatter with producers": Case(
        scatter("30x20xf32", "7x20xf32", "7xi32", producer=True), {"i32": _distinct(15, 7)}
    ),
    "masked scatter": Case(
        scatter("30x20xf32", "7x20xf32", "7xi32", body=combining("mulf"), mask="7xi1"), _MASKED
    ),
    "dynamic scatter": Case(
        scatter("?x20xf16", "?x20xf16", "?xi32"),
        {"i32": _distinct(30, 7)},
        ("30x20xf16", "7x20xf16", "7xi32"),
    ),
    "sum of repeated slices": Case(
        scatter("9x20xf32", "21x20xf32", "21xi32", unique=False, body=combining("addf")), {"i32": _REPEATED}
    ),
    "maximum of repeated elements": Case(
        scatter("9xi32", "21xi32", "21xi64", unique=False, body=combining("maxsi")), {"i64": _REPEATED}
    ),
    "gather of slices": Case(gather("9x3x20xf16", "3x7xi64", "3x7x3x20xf16"), {"i64": _REPEATED}),
    "gather of elements": Case(gather("20x9xf32", "35x2xi32", "35xf32", (1, 0)), {"i32": _PAIRS}),
    "masked gather": Case(gather("30x20xf32", "7xi32", "7x20xf32", mask="7xi1"), _MASKED),
    "embedding bag": Case(embedding_bag(), {"i32": _distinct(50, 42)}),
    "gather by a flat index": Case(gather_by_flat_index(), {"i32": _distinct(180, 35)}),
    "slice at a dynamic offset": Case(dynamic_slice(), {}, ("4x30x24xf32", "11xf32")),
    "copy out of a slice": Case(copy_out(), {}),
    "copy into a slice": Case(cache_update(), {}),
    "copy to an offset that is read": Case(cache_update("%read"), {"i32": [11]}),
    "result at a dynamic offset": Case(
        cache_update("%length", computed=True), {}, ("4x30x24xf32", "4x5x24xf32", "i32=0", "11xf32")
    ),
    "argmax": Case(arg_compare(), {}),
    "argmax of labels": Case(arg_compare(labelled=True), {"i32": _distinct(1000, 420)}),
    "maximum with its position": Case(maximum_with_position(), {}),
}
