"""Small models whose ops MLIR does not call what they are, or that need a compiler flag to take their form."""

from specmgr.iree.release import is_at_least

from support.models import MMT, contract, maps, zeros

HORIZONTAL = ("--iree-dispatch-creation-enable-fuse-horizontal-contractions",)
CPU_DATA_TILING = ("--iree-opt-data-tiling",)
GPU_DATA_TILING = (*CPU_DATA_TILING, "--iree-dispatch-creation-data-tiling")
MICROKERNELS = ("--iree-rocm-enable-tensor-ukernels",)

_MULTIPLY_ADD = """%product = arith.mulf %left, %right : f32
    %total = arith.addf %sum, %product : f32
    linalg.yield %total : f32"""


def _generic(layout, parallel, operands, out, body):
    """A function of one op that sums products into f32. The body makes `%left` and `%right` of `%x0` and on."""
    loops = layout[0].partition("->")[0].count(",") + 1
    kinds = ", ".join(['"parallel"'] * parallel + ['"reduction"'] * (loops - parallel))
    types = [f"tensor<{operand}>" for operand in operands]
    names = [f"%in{index}" for index in range(len(types))]
    scalars = ", ".join(f"%x{index}: {kind.rpartition('x')[2]}" for index, kind in enumerate(operands))
    return f"""{zeros("init", out)}
  %y = linalg.generic {{indexing_maps = {maps(*layout)}, iterator_types = [{kinds}]}}
      ins({", ".join(names)} : {", ".join(types)}) outs(%init : tensor<{out}>) {{
  ^bb0({scalars}, %sum: f32):
    {body}
    {_MULTIPLY_ADD}
  }} -> tensor<{out}>
  return %y : tensor<{out}>"""


_WIDEN = "%left = arith.extf %x0 : f16 to f32\n    %right = arith.extf %x1 : f16 to f32"


def pointwise_convolution(stride=1, channels=64):
    """A 1x1 convolution with its channels first. After a ReLU, IREE leaves its strides in its maps."""
    shapes = (f"2,{channels},{16 * stride},{16 * stride}", f"32,{channels},1,1", "2,32,16,16")
    image, weights, out = (f"!torch.vtensor<[{shape}],f16>" for shape in shapes)
    pairs = "\n".join(
        f"%{name} = torch.constant.int {value}\n"
        f"%{name}s = torch.prim.ListConstruct %{name}, %{name} : (!torch.int, !torch.int) -> !torch.list<int>"
        for name, value in (("stride", stride), ("zero", 0), ("one", 1))
    )
    return f"""func.func @main(%x: {image}, %w: {weights}) -> {out} {{
  {pairs}
  %none = torch.constant.none
  %active = torch.aten.relu %x : {image} -> {image}
  %y = torch.aten.conv2d %active, %w, %none, %strides, %zeros, %ones, %one
      : {image}, {weights}, !torch.none, {"!torch.list<int>, " * 3}!torch.int -> {out}
  return %y : {out}
}}"""


def shared_left_operand():
    """Two matmuls, which `HORIZONTAL` fuses."""
    lhs, rhs, out = "tensor<128x256xf16>", "tensor<64x256xf16>", "tensor<128x64xf32>"
    products = "\n".join(
        f"""%y{i} = linalg.generic {{indexing_maps = {maps(*MMT)},
      iterator_types = ["parallel", "parallel", "reduction"]}} ins(%a, %b{i} : {lhs}, {rhs}) outs(%init : {out}) {{
  ^bb0(%x0: f16, %x1: f16, %sum: f32):
    {_WIDEN}
    {_MULTIPLY_ADD}
  }} -> {out}"""
        for i in range(2)
    )
    return f"""func.func @main(%a: {lhs}, %b0: {rhs}, %b1: {rhs}) -> ({out}, {out}) {{
  {zeros("init", "128x64xf32")}
  {products}
  return %y0, %y1 : {out}, {out}
}}"""


def mxfp4():
    loops = "(m, n, k, j)"
    layout = [f"{loops} -> ({result})" for result in ("m, k, j", "n, k, j", "m, k", "n, k", "m, n")]
    packed, values, scales = "tensor<256x16x16xi8>", "256x16x32xf4E2M1FN", "256x16xf8E8M0FNU"
    body = "\n".join(
        f"%{name} = arith.scaling_extf %x{i}, %x{i + 2} : f4E2M1FN, f8E8M0FNU to f32"
        for i, name in enumerate(("left", "right"))
    )
    return f"""func.func @main(%a: {packed}, %b: {packed}, %in2: tensor<{scales}>, %in3: tensor<{scales}>)
    -> tensor<256x256xf32> {{
  %in0 = iree_tensor_ext.bitcast %a : {packed} -> tensor<{values}>
  %in1 = iree_tensor_ext.bitcast %b : {packed} -> tensor<{values}>
  {_generic(layout, 2, (values, values, scales, scales), "256x256xf32", body)}
}}"""


def int4_weights():
    """The weights are dequantized in groups of 128."""
    loops, weights = "(m, n, g, k)", "256x4x128"
    layout = [f"{loops} -> ({result})" for result in ("m, g, k", "n, g, k", "m, n")]
    widened = maps(*(f"(n, g, k) -> ({result})" for result in ("n, g, k", "n, g", "n, g, k")))
    return f"""func.func @main(%in0: tensor<128x4x128xf16>, %codes: tensor<{weights}xi4>, %scales: tensor<256x4xf16>)
    -> tensor<128x256xf32> {{
  %empty = tensor.empty() : tensor<{weights}xf16>
  %in1 = linalg.generic {{indexing_maps = {widened}, iterator_types = ["parallel", "parallel", "parallel"]}}
      ins(%codes, %scales : tensor<{weights}xi4>, tensor<256x4xf16>) outs(%empty : tensor<{weights}xf16>) {{
  ^bb0(%code: i4, %scale: f16, %unused: f16):
    %wide = arith.extui %code : i4 to i32
    %level = arith.uitofp %wide : i32 to f16
    %weight = arith.mulf %level, %scale : f16
    linalg.yield %weight : f16
  }} -> tensor<{weights}xf16>
  {_generic(layout, 2, ("128x4x128xf16", f"{weights}xf16"), "128x256xf32", _WIDEN)}
}}"""


def large_bf16_matmul():
    """Large enough for `MICROKERNELS` to give it one."""
    operands, out = ("4096x4096xbf16",) * 2, "4096x4096xf32"
    return f"""func.func @main(%in0: tensor<{operands[0]}>, %in1: tensor<{operands[1]}>) -> tensor<{out}> {{
  {_generic(MMT, 2, operands, out, _WIDEN.replace("f16", "bf16"))}
}}"""


def one_row():
    return contract(MMT, "1x2048xf16", "4096x2048xf16", "1x4096xf32")


def argmax(length=16384):
    row, index = f"!torch.vtensor<[2,{length}],f16>", "!torch.vtensor<[2],si64>"
    return f"""func.func @main(%x: {row}) -> {index} {{
  %axis = torch.constant.int 1
  %keep = torch.constant.bool false
  %y = torch.aten.argmax %x, %axis, %keep : {row}, !torch.int, !torch.bool -> {index}
  return %y : {index}
}}"""


def sort(rows, length):
    kind = f"tensor<{rows}x{length}xf32>"
    # Before IREE 3.14, a sort has no inputs and works in place.
    operands = f"ins(%x : {kind}) outs(%empty : {kind})" if is_at_least("3.14") else f"outs(%x : {kind})"
    return f"""func.func @main(%x: {kind}) -> {kind} {{
  %empty = tensor.empty() : {kind}
  %y = iree_linalg_ext.sort dimension(1) {operands} {{
  ^bb0(%first: f32, %second: f32):
    %in_order = arith.cmpf ogt, %first, %second : f32
    iree_linalg_ext.yield %in_order : i1
  }} -> {kind}
  return %y : {kind}
}}"""


def linear_on_images():
    """A linear layer on a 4-D tensor, as PyTorch exports it: the weight is copied for each row of each image."""
    layout = maps("(i, r, k, n) -> (k, n)", "(i, r, k, n) -> (i, r, k, n)")
    return f"""func.func @main(%x: tensor<4x8x16x64xf16>, %w: tensor<64x128xf16>) -> tensor<4x8x16x128xf32> {{
  %empty = tensor.empty() : tensor<4x8x64x128xf16>
  %copies = linalg.generic {{indexing_maps = {layout},
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}}
      ins(%w : tensor<64x128xf16>) outs(%empty : tensor<4x8x64x128xf16>) {{
  ^bb0(%value: f16, %unused: f16):
    linalg.yield %value : f16
  }} -> tensor<4x8x64x128xf16>
  %a = tensor.collapse_shape %x [[0, 1], [2], [3]] : tensor<4x8x16x64xf16> into tensor<32x16x64xf16>
  %b = tensor.collapse_shape %copies [[0, 1], [2], [3]] : tensor<4x8x64x128xf16> into tensor<32x64x128xf16>
  {zeros("init", "32x16x128xf32")}
  %c = linalg.batch_matmul ins(%a, %b : tensor<32x16x64xf16>, tensor<32x64x128xf16>)
      outs(%init : tensor<32x16x128xf32>) -> tensor<32x16x128xf32>
  %y = tensor.expand_shape %c [[0, 1], [2], [3]] output_shape [4, 8, 16, 128]
      : tensor<32x16x128xf32> into tensor<4x8x16x128xf32>
  return %y : tensor<4x8x16x128xf32>
}}
"""
