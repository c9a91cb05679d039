"""Models for the Triton generator: one of each kind of dispatch, and seeded random ones."""

import random

from specmgr.core.records import TRITON
from specmgr.generators.triton.rule import config_text
from specmgr.iree.ir.executables import dispatch_functions
from specmgr.iree.pipeline_options import hopper_option
from specmgr.iree.release import SPLIT_REDUCTION_FLAG
from specmgr.specs.apply import apply_spec

from support import special_models
from support.kernels import KERNELS, SEVERAL
from support.models import MMT, contract, convolution, maps, matmul, tasks, zeros

FUSING = ("--iree-dispatch-creation-enable-aggressive-fusion",)


def generic(result, loops, operands, out, body, init=None):
    """Print a `linalg.generic`. An operand is a name, its type and its loops, and `out` is a type and its loops.

    In the body, the operands are `%x0` and so on, the result so far is `%total`, and `%y` is yielded.
    """
    kind, kept = out
    layout = maps(*(f"({', '.join(loops)}) -> ({', '.join(own)})" for *_, own in [*operands, out]))
    iterators = ", ".join('"parallel"' if loop in kept else '"reduction"' for loop in loops)
    arguments = [f"%x{place}: {element_of(own)}" for place, (_, own, _) in enumerate(operands)]
    names = ", ".join(f"%{name}" for name, _, _ in operands)
    kinds = ", ".join(f"tensor<{own}>" for _, own, _ in operands)
    return f"""{"" if init else zeros(f"{result}_init", kind)}
  %{result} = linalg.generic {{indexing_maps = {layout}, iterator_types = [{iterators}]}}
      {f"ins({names} : {kinds})" if operands else ""} outs(%{init or f"{result}_init"} : tensor<{kind}>) {{
  ^bb0({", ".join([*arguments, f"%total: {element_of(kind)}"])}):
    {body}
    linalg.yield %y : {element_of(kind)}
  }} -> tensor<{kind}>"""


def element_of(kind):
    return kind.rpartition("x")[2]


def main(arguments, result, *ops):
    """Print a function of these arguments, by name and type, that returns `%result`."""
    listed = ", ".join(f"%{name}: tensor<{kind}>" for name, kind in arguments.items())
    body = "\n".join(ops)
    return (
        f"func.func @main({listed}) -> tensor<{result}> {{\n{body}\nreturn %result : tensor<{result}>\n}}\n"
    )


def scalar_model(body, inputs="f32", output="f32", size=96):
    """Apply a body to the elements of two vectors."""
    kind, out = f"{size}x{inputs}", f"{size}x{output}"
    op = generic("result", "i", [("a", kind, "i"), ("b", kind, "i")], (out, "i"), body)
    return main({"a": kind, "b": kind}, out, op)


def row_reduction(combiner, element="f32", start="0.0", columns=70):
    kind, out = f"6x{columns}x{element}", f"6x{element}"
    first = f"%start = arith.constant dense<{start}> : tensor<{out}>"
    body = f"%y = arith.{combiner} %x0, %total : {element}"
    return main(
        {"a": kind}, out, first, generic("result", "ij", [("a", kind, "ij")], (out, "i"), body, "start")
    )


def long_softmax(length):
    kind = f"8x{length}xf32"
    op = f"""%empty = tensor.empty() : tensor<{kind}>
  %result = linalg.softmax dimension(1) ins(%a : tensor<{kind}>) outs(%empty : tensor<{kind}>) -> tensor<{kind}>"""
    return main({"a": kind}, kind, op)


def masked_attention(test, rows=70, keys=70, element="f16", boolean=False):
    """An attention of two groups of three heads. Its mask is computed by `test` from `%row` and `%key`."""
    query, key = f"2x3x{rows}x24x{element}", f"2x{keys}x24x{element}"
    mask = f"2x3x{rows}x{keys}x{'i1' if boolean else element}"
    body = f"%row = linalg.index 2 : index\n%key = linalg.index 3 : index\n{test}\n"
    if boolean:
        body = body.replace("%seen", "%y")
    else:
        body += f"""%open = arith.constant 0.0 : {element}
    %lowest = arith.constant 0xFF800000 : f32
    %hidden = arith.truncf %lowest : f32 to {element}
    %y = arith.select %seen, %open, %hidden : {element}"""
    results = ["b, g, m, k1", "b, k2, k1", "b, k2, n", "", "b, g, m, k2", "b, g, m, n"]
    attention = f"""%scale = arith.constant 0.25 : {element}
  %empty = tensor.empty() : tensor<{query}>
  %attended = iree_linalg_ext.attention <indexing_maps = {maps(*(f"(b, g, m, n, k1, k2) -> ({r})" for r in results))}>
      ins(%q, %k, %v, %scale, %mask : tensor<{query}>, tensor<{key}>, tensor<{key}>, {element}, tensor<{mask}>)
      outs(%empty : tensor<{query}>) {{
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  }} -> tensor<{query}>"""
    # IREE itself would compute such a mask once, or in a dispatch of its own.
    region = f"""%result = flow.dispatch.region -> (tensor<{query}>) {{
  {generic("mask", "bgmk", [], (mask, "bgmk"), body)}
  {attention}
  flow.return %attended : tensor<{query}>
  }}"""
    return main({"q": query, "k": key, "v": key}, query, region)


CAUSAL = "%seen = arith.cmpi sge, %row, %key : index"


def padded_convolution(channels=32, layout="hwcf"):
    image, padded = f"2x7x9x{channels}xf16", f"2x9x11x{channels}xf16"
    weights, out = (
        {"hwcf": f"3x3x{channels}x20xf16", "fhwc": f"20x3x3x{channels}xf16"}[layout],
        "2x7x9x20xf32",
    )
    ops = f"""%zero = arith.constant 0.0 : f16
  %padded = tensor.pad %a low[0, 1, 1, 0] high[0, 1, 1, 0] {{
  ^bb0(%n: index, %h: index, %w: index, %c: index):
    tensor.yield %zero : f16
  }} : tensor<{image}> to tensor<{padded}>
  {zeros("init", out)}
  %result = linalg.conv_2d_nhwc_{layout} ins(%padded, %b : tensor<{padded}>, tensor<{weights}>)
      outs(%init : tensor<{out}>) -> tensor<{out}>"""
    return main({"a": image, "b": weights}, out, ops)


def padded_pool(kind, element, side):
    """A strided pool of an f16 image, which is widened first if `element` is f32."""
    image, padded, out = (f"1x2x{n}x{n}x{element}" for n in (side, side + 2, side // 2))
    body = "%y = arith.extf %x0 : f16 to f32"
    widened = generic("wide", "nchw", [("a", f"1x2x{side}x{side}xf16", "nchw")], (image, "nchw"), body)
    ops = f"""%zero = arith.constant 0.0 : {element}
  %padded = tensor.pad {"%a" if element == "f16" else "%wide"} low[0, 0, 1, 1] high[0, 0, 1, 1] {{
  ^bb0(%n: index, %c: index, %h: index, %w: index):
    tensor.yield %zero : {element}
  }} : tensor<{image}> to tensor<{padded}>
  {zeros("init", out)}
  %window = tensor.empty() : tensor<3x3x{element}>
  %result = linalg.pooling_nchw_{kind} {{strides = dense<2> : vector<2xi64>}}
      ins(%padded, %window : tensor<{padded}>, tensor<3x3x{element}>) outs(%init : tensor<{out}>) -> tensor<{out}>"""
    return main({"a": f"1x2x{side}x{side}xf16"}, out, *([] if element == "f16" else [widened]), ops)


def sliced_matmul():
    """Its left operand is a slice whose rows are neither contiguous nor aligned."""
    ops = f"""%slice = tensor.extract_slice %a[1, 3] [20, 40] [1, 1] : tensor<30x50xf16> to tensor<20x40xf16>
  {zeros("init", "20x24xf32")}
  %result = linalg.matmul ins(%slice, %b : tensor<20x40xf16>, tensor<40x24xf16>)
      outs(%init : tensor<20x24xf32>) -> tensor<20x24xf32>"""
    return main({"a": "30x50xf16", "b": "40x24xf16"}, "20x24xf32", ops)


def gather():
    body = """%row = arith.index_cast %x0 : i32 to index
    %column = linalg.index 1 : index
    %y = tensor.extract %table[%row, %column] : tensor<9x50xf16>"""
    op = generic("result", "ij", [("ids", "33xi32", "i")], ("33x50xf16", "ij"), body)
    return main({"table": "9x50xf16", "ids": "33xi32"}, "33x50xf16", op)


def accumulating_matmul():
    ops = """%result = linalg.matmul ins(%a, %b : tensor<40x24xf16>, tensor<24x36xf16>)
      outs(%c : tensor<40x36xf32>) -> tensor<40x36xf32>"""
    return main({"a": "40x24xf16", "b": "24x36xf16", "c": "40x36xf32"}, "40x36xf32", ops)


def shared_values(heads=3, name="main"):
    """A projection whose result each head gets a copy of."""
    product = f"""{zeros("init", "40x24xf32")}
  %sum = linalg.matmul ins(%a, %b : tensor<40x48xf16>, tensor<48x24xf16>)
      outs(%init : tensor<40x24xf32>) -> tensor<40x24xf32>"""
    out, narrow = f"{heads}x24x40xf16", "%y = arith.truncf %x0 : f32 to f16"
    copies = generic("result", "hnm", [("sum", "40x24xf32", "mn")], (out, "hnm"), narrow)
    kind = f"tensor<{out}>"
    region = f"%all = flow.dispatch.region -> ({kind}) {{ {product} {copies} flow.return %result : {kind} }}"
    text = main({"a": "40x48xf16", "b": "48x24xf16"}, out, region)
    return text.replace("\nreturn %result", "\nreturn %all").replace("@main", f"@{name}")


def split(text, op, *sizes):
    return text.replace(
        op, f"{op} {{iree_linalg_ext.split_reduction = [{', '.join(f'{n} : index' for n in sizes)}]}}"
    )


PADDING = ("--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",)
MODELS = {
    **{name: (text, ()) for name, (_, text) in KERNELS.items()},
    "horizontal": (special_models.shared_left_operand(), special_models.HORIZONTAL),
    "int4": (special_models.int4_weights(), ()),
    "strided 1x1": (special_models.pointwise_convolution(stride=2), ()),
    "fp8": (contract(MMT, "64x96xf8E5M2", "48x96xf8E5M2", "64x48xf32"), ()),
    "causal": (masked_attention(CAUSAL), ()),
    "causal booleans": (masked_attention(CAUSAL, rows=40, element="bf16", boolean=True), ()),
    "padded": (padded_convolution(), PADDING),
    "sliced": (sliced_matmul(), ()),
    "gather": (gather(), ()),
    "accumulating": (accumulating_matmul(), ()),
    "shared values": (shared_values(), ()),
    "pool": (convolution("pooling_nhwc_max", "2x9x9x12xf32", "3x3xf32", "2x4x4x12xf32", 2), ()),
    "split": (split(matmul(20, 24, 256), "linalg.matmul", 64), ()),
    "split unevenly": (split(matmul(40, 24, 200), "linalg.matmul", 64), ()),
    "split twice": (
        split(contract(SEVERAL, "2x9x4x48xf16", "24x4x48xf16", "9x2x24xf32"), maps(*SEVERAL), 2, 16),
        (),
    ),
    "split argmax": (special_models.argmax(65536), (SPLIT_REDUCTION_FLAG,)),
    "over 2 GB": (matmul(1 << 16, 1 << 16, 32, result="f16"), ()),
}

_EPILOGUES = (
    "%y = arith.addf %x0, %x1 : f32",
    "%y = arith.subf %x1, %x0 : f32",
    "%y = arith.maximumf %x0, %x1 : f32",
    "%t = math.erf %x0 : f32\n%y = arith.mulf %t, %x1 : f32",
    "%t = arith.cmpf ugt, %x0, %x1 : f32\n%y = arith.select %t, %x0, %x1 : f32",
)


def random_model(seed):
    """A contraction or a sum, with random sizes and layouts, and an epilogue that may broadcast and transpose."""
    generator = random.Random(seed)
    sizes = {loop: generator.choice([1, 2, 3, 5, 8, 17, 32]) for loop in "bpmqnjk"}
    sizes |= {loop: generator.choice([7, 16, 33, 40]) for loop in "mnk"}
    loops = [loop for loop in sizes if loop in "mnk" or generator.random() < 0.35]

    def tensor(allowed, element):
        own = [loop for loop in loops if loop in allowed]
        generator.shuffle(own)
        return "".join(f"{sizes[loop]}x" for loop in own) + element, own

    element = generator.choice(["f16", "bf16", "f32"])
    left, right, total = tensor("bpmjk", element), tensor("bqnjk", element), tensor("bpmqn", "f32")
    widen = "arith.extf %x{0} : " + element + " to f32" if element != "f32" else "arith.negf %x{0} : f32"
    term = generator.choice(["mulf", "mulf", "mulf", "subf"])
    body = f"%l = {widen.format(0)}\n%r = {widen.format(1)}\n%t = arith.{term} %l, %r : f32\n"
    product = generic(
        "sum", loops, [("a", *left), ("b", *right)], total, body + "%y = arith.addf %total, %t : f32"
    )
    other, out = tensor(generator.choice(["n", "m", "bpmqn"]), "f32"), tensor("bpmqn", "f32")
    epilogue = generic(
        "result", total[1], [("sum", *total), ("c", *other)], out, generator.choice(_EPILOGUES)
    )
    return main({"a": left[0], "b": right[0], "c": other[0]}, out[0], product, epilogue)


def triton_task(text, target="gfx942", flags=(), inputs=()):
    """Return the task that does most of a model's work, and its space of Triton kernels."""
    task = max(
        tasks(text, target, flags=flags, inputs=inputs, assume_sizes=True),
        key=lambda own: (own.representative.parts, len(own.representative.op.sizes)),
    )
    assert TRITON in task.spaces, task.representative.graph
    return task, task.spaces[TRITON]


def for_chip(chip):
    """Return the target and the flags for a chip."""
    if chip != "sm_90a":
        return chip, ()
    return "sm_80", hopper_option(
        triton_task(matmul(), "sm_80")[0].representative.graph.target.attribute
    ).flags


def likeliest(text, target="gfx942", flags=(), **knobs):
    """Return the candidate with the best estimate, with some knobs changed."""
    task, space = triton_task(text, target, flags)
    return task.candidate(task.representative, space.config({**space.likeliest, **knobs}))


def kernels_given(compiler, module, spec):
    """In a worker, return the config of the kernel that a spec gives each function of a dispatch, or else None."""
    return [config_text(function) for function in dispatch_functions(apply_spec(compiler, module, spec))]
