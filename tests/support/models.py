"""Small models as text, and their dispatches."""

import contextlib
import functools
import tempfile
from pathlib import Path

from specmgr.core.files import Source
from specmgr.core.records import DEFAULT
from specmgr.generators.rules import Candidate
from specmgr.iree.target import Target, start_compiler
from specmgr.measure.builder import compile_candidate
from specmgr.measure.model_compiler import Lowerings
from specmgr.measure.protocols import BuildSettings
from specmgr.model.extract import Selection, lower_model
from specmgr.options import Options
from specmgr.specs.build import Build
from specmgr.tuning.plan import make_plan

from support.spec_kit import compiler

MM = ("(m, n, k) -> (m, k)", "(m, n, k) -> (k, n)", "(m, n, k) -> (m, n)")
MMT = ("(m, n, k) -> (m, k)", "(m, n, k) -> (n, k)", "(m, n, k) -> (m, n)")


def maps(*texts):
    return f"[{', '.join(f'affine_map<{text}>' for text in texts)}]"


def zeros(name, kind, sizes=""):
    element = kind.rpartition("x")[2]
    return f"""%{name}_zero = arith.constant {"0" if element[0] == "i" else "0.0"} : {element}
  %{name}_empty = tensor.empty({sizes}) : tensor<{kind}>
  %{name} = linalg.fill ins(%{name}_zero : {element}) outs(%{name}_empty : tensor<{kind}>) -> tensor<{kind}>"""


def binary(op, lhs, rhs, out, name="main"):
    """A function of one op with two inputs. Only the first size of `lhs` and `out` may be dynamic."""
    rows = f"%first = arith.constant 0 : index\n  %rows = tensor.dim %a, %first : tensor<{lhs}>"
    return f"""func.func @{name}(%a: tensor<{lhs}>, %b: tensor<{rhs}>) -> tensor<{out}> {{
  {rows if "?" in out else ""}
  {zeros("init", out, "%rows" if "?" in out else "")}
  %c = {op} ins(%a, %b : tensor<{lhs}>, tensor<{rhs}>) outs(%init : tensor<{out}>) -> tensor<{out}>
  return %c : tensor<{out}>
}}
"""


def contract(layout, lhs, rhs, out, name="main"):
    return binary(f"linalg.contract indexing_maps = {maps(*layout)}", lhs, rhs, out, name)


def matmul(m=128, n=128, k=128, element="f16", result="f32", name="main"):
    return binary("linalg.matmul", f"{m}x{k}x{element}", f"{k}x{n}x{element}", f"{m}x{n}x{result}", name)


def convolution(name, image, weights, out, stride=1, dilation=1):
    steps = f"{{strides = dense<{stride}> : vector<2xi64>, dilations = dense<{dilation}> : vector<2xi64>}}"
    return binary(f"linalg.{name} {steps}", image, weights, out)


def pointwise(result, source, kind, *ops):
    """Apply binary ops of `arith`, in turn, to each element and the constant 3."""
    identity = maps(*["(i, j) -> (i, j)"] * 2)
    steps = "\n".join(f"%v{i + 1} = arith.{op} %v{i}, %{result}_three : f32" for i, op in enumerate(ops))
    return f"""%{result}_three = arith.constant 3.0 : f32
  %{result}_empty = tensor.empty() : tensor<{kind}>
  %{result} = linalg.generic {{indexing_maps = {identity}, iterator_types = ["parallel", "parallel"]}}
      ins(%{source} : tensor<{kind}>) outs(%{result}_empty : tensor<{kind}>) {{
  ^bb0(%v0: f32, %unused: f32):
    {steps}
    linalg.yield %v{len(ops)} : f32
  }} -> tensor<{kind}>"""


def elementwise(kind="256x256xf32", ops=("mulf",), name="main"):
    return f"""func.func @{name}(%x: tensor<{kind}>) -> tensor<{kind}> {{
  {pointwise("y", "x", kind, *ops)}
  return %y : tensor<{kind}>
}}
"""


def matmul_then(*ops, name="main", size=128):
    kind = f"{size}x{size}xf32"
    head = matmul(size, size, size, name=name).partition("  return")[0]
    return f"{head}  {pointwise('y', 'c', kind, *ops)}\n  return %y : tensor<{kind}>\n}}\n"


def softmax(kind="64x256xf32"):
    return f"""func.func @main(%x: tensor<{kind}>) -> tensor<{kind}> {{
  %empty = tensor.empty() : tensor<{kind}>
  %y = linalg.softmax dimension(1) ins(%x : tensor<{kind}>) outs(%empty : tensor<{kind}>) -> tensor<{kind}>
  return %y : tensor<{kind}>
}}
"""


def sums(rows=256, columns=512, axis=1):
    kind, out = f"{rows}x{columns}xf32", f"{rows if axis else columns}xf32"
    return f"""func.func @main(%x: tensor<{kind}>) -> tensor<{out}> {{
  {zeros("init", out)}
  %y = linalg.reduce {{arith.addf}} ins(%x : tensor<{kind}>) outs(%init : tensor<{out}>) dimensions = [{axis}]
  return %y : tensor<{out}>
}}
"""


def transposition():
    return """func.func @main(%x: tensor<128x256xf32>) -> tensor<256x128xf32> {
  %empty = tensor.empty() : tensor<256x128xf32>
  %y = linalg.transpose ins(%x : tensor<128x256xf32>) outs(%empty : tensor<256x128xf32>) permutation = [1, 0]
  return %y : tensor<256x128xf32>
}
"""


def attention(rows=128, masked=False, keys=128, head=64):
    results = ["b, m, k1", "b, k2, k1", "b, k2, n", "", *["b, m, k2"] * masked, "b, m, n"]
    query, key, mask = (
        f"tensor<4x{rows}x{head}xf16>",
        f"tensor<4x{keys}x{head}xf16>",
        f"tensor<4x{rows}x{keys}xf16>",
    )
    return f"""func.func @main(%q: {query}, %k: {key}, %v: {key}, %mask: {mask}) -> {query} {{
  %one = arith.constant 1 : index
  %rows = tensor.dim %q, %one : {query}
  %scale = arith.constant 0.125 : f16
  %empty = tensor.empty({"%rows" * (rows == "?")}) : {query}
  %y = iree_linalg_ext.attention <indexing_maps = {maps(*(f"(b, m, n, k1, k2) -> ({r})" for r in results))}>
      ins(%q, %k, %v, %scale{", %mask" * masked} : {query}, {key}, {key}, f16{f", {mask}" * masked})
      outs(%empty : {query}) {{
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  }} -> {query}
  return %y : {query}
}}
"""


def write(folder, text, name="model.mlir"):
    (folder / name).write_text(text)
    return folder / name


def _compiler(target, flags):
    return compiler(target, flags) if flags else compiler(target)


@functools.cache
def read(text, target="gfx942", flags=(), **selection):
    worker, chip = _compiler(target, flags)
    with tempfile.TemporaryDirectory() as folder:
        source = Source("model.mlir", text.encode())
        return worker.call(lower_model, source, chip, Selection(**selection), Path(folder, "model"))


def tasks(text, target="gfx942", flush_denormals=False, flags=(), **selection):
    return make_plan(
        read(text, target, flags, **selection).dispatches,
        compiler(target)[1],
        Options(flush_denormals=flush_denormals),
    ).tasks


def compiled(candidate, target="gfx942", flags=()):
    worker, chip = _compiler(target, flags)
    return worker.call(compile_candidate, candidate, chip.backend, chip.arch, True)


def default_artifact(dispatch, target="gfx942"):
    return compiled(Candidate(dispatch, DEFAULT), target)


@contextlib.contextmanager
def whole_model(text, arch, **settings):
    """The compiler of a whole model, which is lowered for sm_80 and is to run on `arch`."""
    target = Target.parse("sm_80")
    settings = BuildSettings("cuda", target.flags_with(()), arch, 30, **settings)
    worker, chip = start_compiler(target)
    source = Source("model.mlir", text.encode())
    with contextlib.closing(Lowerings(source, chip, Selection(), settings, worker)) as lowerings:
        yield lowerings.lower(Build.of(settings.flags))


SQUARE = "tensor<64x64xf32>"


def square(result, source, other="w"):
    return f"""{zeros(f"{result}_init", "64x64xf32")}
  %{result} = linalg.matmul ins(%{source}, %{other} : {SQUARE}, {SQUARE}) outs(%{result}_init : {SQUARE}) -> {SQUARE}"""


def function(body, arguments=f"%x: {SQUARE}, %w: {SQUARE}"):
    return f"func.func @main({arguments}) -> {SQUARE} {{\n{body}\nreturn %y : {SQUARE}\n}}"


CHAIN = function("\n".join([square("a", "x"), square("b", "a"), square("y", "b")]))


def language_model(head="lm_head.weight"):
    """Two equal layers, which share a dispatch, and then a head. Each has a named weight, and a line of its own."""
    names, square, wide = (
        ["layers.0.weight", "layers.1.weight", head],
        "tensor<256x256xf32>",
        "tensor<256x512xf32>",
    )
    lines, body = [], []
    for index, (name, kind) in enumerate(zip(names, (square, square, wide), strict=True)):
        lines.append(f'util.global private @w{index} = #flow.parameter.named<"model"::"{name}"> : {kind}')
        body += [
            f"%w{index} = util.global.load @w{index} : {kind}",
            f"%e{index} = tensor.empty() : {kind}",
            f"%z{index} = linalg.fill ins(%zero : f32) outs(%e{index} : {kind}) -> {kind}",
            f"%x{index + 1} = linalg.matmul ins(%x{index}, %w{index} : {square}, {kind}) "
            f"outs(%z{index} : {kind}) -> {kind}",
        ]
    lines += [f"func.func @main(%x0: {square}) -> {wide} {{", "%zero = arith.constant 0.0 : f32", *body]
    return "\n".join([*lines, f"return %x3 : {wide}", "}"])
