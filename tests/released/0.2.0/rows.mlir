func.func @main(%a: tensor<?x256xf16>, %b: tensor<256x512xf16>) -> tensor<?x512xf32> {
  %first = arith.constant 0 : index
  %rows = tensor.dim %a, %first : tensor<?x256xf16>
  %init_zero = arith.constant 0.0 : f32
  %init_empty = tensor.empty(%rows) : tensor<?x512xf32>
  %init = linalg.fill ins(%init_zero : f32) outs(%init_empty : tensor<?x512xf32>) -> tensor<?x512xf32>
  %c = linalg.matmul ins(%a, %b : tensor<?x256xf16>, tensor<256x512xf16>) outs(%init : tensor<?x512xf32>) -> tensor<?x512xf32>
  return %c : tensor<?x512xf32>
}
