"""Models whose launches depend on their data."""


def lookup(index="%row = arith.index_cast %id : i32 to index", rows=1000, ids="%ids", before="", top=""):
    """Gather 64 rows of a table. `index` computes `%row` from `%id`, and `before` may compute other ids."""
    table = f"tensor<{rows}x16xf32>"
    return f"""{top}
func.func @main(%ids: tensor<64xi32>, %table: {table}) -> tensor<64x16xf32> {{
  {before}
  %empty = tensor.empty() : tensor<64x16xf32>
  %rows = linalg.generic {{
      indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>],
      iterator_types = ["parallel", "parallel"]}} ins({ids} : tensor<64xi32>) outs(%empty : tensor<64x16xf32>) {{
  ^bb0(%id: i32, %out: f32):
    %column = linalg.index 1 : index
    {index}
    %value = tensor.extract %table[%row, %column] : {table}
    linalg.yield %value : f32
  }} -> tensor<64x16xf32>
  return %rows : tensor<64x16xf32>
}}"""


def scatter(unique="true"):
    """Write 8 rows into a cache whose first dimension has a size of 1."""
    cache = "tensor<1x4096x64xf32>"
    return f"""
func.func @main(%places: tensor<8x2xi32>, %new: tensor<8x64xf32>, %cache: {cache}) -> {cache} {{
  %updated = iree_linalg_ext.scatter dimension_map = [0, 1] unique_indices({unique})
      ins(%new, %places : tensor<8x64xf32>, tensor<8x2xi32>) outs(%cache : {cache}) {{
  ^bb0(%update: f32, %old: f32):
    iree_linalg_ext.yield %update : f32
  }} -> {cache}
  return %updated : {cache}
}}"""


def _matmul(result, left, right, m, n, k):
    """`m` is a number, or the name of a value."""
    size, rows = (m, "?") if isinstance(m, str) else ("", m)
    kind = f"tensor<{rows}x{n}xf32>"
    return f"""
  {result}_zero = arith.constant 0.0 : f32
  {result}_empty = tensor.empty({size}) : {kind}
  {result}_start = linalg.fill ins({result}_zero : f32) outs({result}_empty : {kind}) -> {kind}
  {result} = linalg.matmul ins({left}, {right} : tensor<{rows}x{k}xf32>, tensor<{k}x{n}xf32>)
      outs({result}_start : {kind}) -> {kind}"""


STORED_POSITION = f"""
util.global private mutable @cache = dense<0.0> : tensor<64x32xf32>
util.global private mutable @position = 0 : index
func.func @prefill() {{
  %length = arith.constant 16 : index
  util.global.store %length, @position : index
  return
}}
func.func @decode(%x: tensor<1x32xf32>, %w: tensor<32x32xf32>) -> tensor<64x32xf32> {{
  {_matmul("%key", "%x", "%w", 1, 32, 32)}
  %position = util.global.load @position : index
  %cache = util.global.load @cache : tensor<64x32xf32>
  %updated = tensor.insert_slice %key into %cache[%position, 0] [1, 32] [1, 1]
      : tensor<1x32xf32> into tensor<64x32xf32>
  util.global.store %updated, @cache : tensor<64x32xf32>
  %one = arith.constant 1 : index
  %next = arith.addi %position, %one : index
  util.global.store %next, @position : index
  return %updated : tensor<64x32xf32>
}}"""

COUNTED_LOOP = f"""
func.func @main(%count: tensor<i32>, %x: tensor<8x32xf32>, %w: tensor<32x32xf32>, %v: tensor<32x16xf32>)
    -> tensor<8x16xf32> {{
  %first = arith.constant 0 : i32
  %step = arith.constant 1 : i32
  %end = tensor.extract %count[] : tensor<i32>
  %last = scf.for %i = %first to %end step %step iter_args(%h = %x) -> tensor<8x32xf32> : i32 {{
    {_matmul("%next", "%h", "%w", 8, 32, 32)}
    scf.yield %next : tensor<8x32xf32>
  }}
  {_matmul("%y", "%last", "%v", 8, 16, 32)}
  return %y : tensor<8x16xf32>
}}"""

# With 0.5 on the diagonal of the weights, each step halves the first element.
UNTIL_SMALL = f"""
util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<32x32xf32>
func.func @main(%x: tensor<8x32xf32>) -> tensor<8x32xf32> {{
  %w = util.global.load @w : tensor<32x32xf32>
  %origin = arith.constant 0 : index
  %limit = arith.constant 1.0 : f32
  %last = scf.while (%h = %x) : (tensor<8x32xf32>) -> tensor<8x32xf32> {{
    %corner = tensor.extract %h[%origin, %origin] : tensor<8x32xf32>
    %large = arith.cmpf ogt, %corner, %limit : f32
    scf.condition(%large) %h : tensor<8x32xf32>
  }} do {{
  ^bb0(%h: tensor<8x32xf32>):
    {_matmul("%next", "%h", "%w", 8, 32, 32)}
    scf.yield %next : tensor<8x32xf32>
  }}
  return %last : tensor<8x32xf32>
}}"""

BRANCH = f"""
func.func @main(%flag: tensor<i1>, %x: tensor<8x32xf32>, %w: tensor<32x32xf32>, %v: tensor<32x16xf32>)
    -> tensor<8x16xf32> {{
  %condition = tensor.extract %flag[] : tensor<i1>
  %h = scf.if %condition -> tensor<8x32xf32> {{
    {_matmul("%product", "%x", "%w", 8, 32, 32)}
    scf.yield %product : tensor<8x32xf32>
  }} else {{
    %negated = arith.negf %x : tensor<8x32xf32>
    scf.yield %negated : tensor<8x32xf32>
  }}
  {_matmul("%y", "%h", "%v", 8, 16, 32)}
  return %y : tensor<8x16xf32>
}}"""


def first_rows(length="%loaded = tensor.extract %length[] : tensor<i64>", top=""):
    """Multiply as many rows as the data says."""
    return f"""{top}
func.func @main(%length: tensor<i64>, %x: tensor<64x32xf32>, %w: tensor<32x32xf32>) -> tensor<?x32xf32> {{
  {length}
  %rows = arith.index_cast %loaded : i64 to index
  %some = tensor.extract_slice %x[0, 0] [%rows, 32] [1, 1] : tensor<64x32xf32> to tensor<?x32xf32>
  {_matmul("%y", "%some", "%w", "%rows", 32, 32)}
  return %y : tensor<?x32xf32>
}}"""
