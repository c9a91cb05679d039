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
