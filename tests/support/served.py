"""Models with state and several entry points."""

ROWS, WIDTH = 8, 64
CACHE, ROW = f"tensor<{ROWS}x{WIDTH}xf32>", f"tensor<1x{WIDTH}xf32>"
SQUARE = f"tensor<{WIDTH}x{WIDTH}xf32>"


def _product(left, rows):
    result, sizes = f"tensor<{rows}x{WIDTH}xf32>", "%rows" if rows == "?" else ""
    return f"""%zero = arith.constant 0.0 : f32
  %empty = tensor.empty({sizes}) : {result}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {result}) -> {result}
  %y = linalg.matmul ins({left}, %w : {result}, {SQUARE}) outs(%zeros : {result}) -> {result}"""


def decoder(start="dense<0.0>", stored="%y", returns_cache=False):
    """`prefill` fills the first rows of a cache and returns nothing. `decode` adds a row, and fails once it is full."""
    result, kind = ("%new", CACHE) if returns_cache else ("%y", ROW)
    return f"""util.global private mutable @cache = {start} : {CACHE}
util.global private mutable @length = 0 : index
func.func @prefill(%x: tensor<?x{WIDTH}xf32>, %w: {SQUARE}) {{
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : tensor<?x{WIDTH}xf32>
  {_product("%x", "?")}
  %old = util.global.load @cache : {CACHE}
  %new = tensor.insert_slice %y into %old[0, 0] [%rows, {WIDTH}] [1, 1] : tensor<?x{WIDTH}xf32> into {CACHE}
  util.global.store %new, @cache : {CACHE}
  util.global.store %rows, @length : index
  return
}}
func.func @decode(%x: {ROW}, %w: {SQUARE}) -> {kind} {{
  %length = util.global.load @length : index
  %end = arith.constant {ROWS} : index
  %has_room = arith.cmpi ult, %length, %end : index
  cf.assert %has_room, "the cache is full"
  {_product("%x", 1)}
  %old = util.global.load @cache : {CACHE}
  %new = tensor.insert_slice {stored} into %old[%length, 0] [1, {WIDTH}] [1, 1] : {ROW} into {CACHE}
  util.global.store %new, @cache : {CACHE}
  %c1 = arith.constant 1 : index
  %longer = arith.addi %length, %c1 : index
  util.global.store %longer, @length : index
  return {result} : {kind}
}}
"""


def accumulator(operation="add", result="%x"):
    """A PyTorch model that changes its first argument in place."""
    value, mutable = (f"!torch.{kind}<[1,{WIDTH}],f32>" for kind in ("vtensor", "tensor"))
    return f"""func.func @main(%sums: {mutable}, %x: {value}) -> {value} {{
  %old = torch.copy.to_vtensor %sums : {value}
  %one = torch.constant.int 1
  %new = torch.aten.{operation}.Tensor %old, %x, %one : {value}, {value}, !torch.int -> {value}
  torch.overwrite.tensor.contents %new overwrites %sums : {value}, {mutable}
  return {result} : {value}
}}
"""
