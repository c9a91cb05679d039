func.func @main(%a: tensor<64x16384xf16>, %b: tensor<16384x64xf16>) -> tensor<64x64xf32> {
  
  %init_zero = arith.constant 0.0 : f32
  %init_empty = tensor.empty() : tensor<64x64xf32>
  %init = linalg.fill ins(%init_zero : f32) outs(%init_empty : tensor<64x64xf32>) -> tensor<64x64xf32>
  %c = linalg.matmul ins(%a, %b : tensor<64x16384xf16>, tensor<16384x64xf16>) outs(%init : tensor<64x64xf32>) -> tensor<64x64xf32>
  return %c : tensor<64x64xf32>
}
