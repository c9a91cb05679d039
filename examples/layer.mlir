// A transformer's feed-forward block on 512 tokens: two f16 matmuls, with a ReLU between them.
#lhs = affine_map<(m, n, k) -> (m, k)>
#rhs = affine_map<(m, n, k) -> (n, k)>
#out = affine_map<(m, n, k) -> (m, n)>
#each = affine_map<(m, n) -> (m, n)>

func.func @main(%x: tensor<512x512xf16>, %w_up: tensor<2048x512xf16>, %w_down: tensor<512x2048xf16>)
    -> tensor<512x512xf32> {
  %zero = arith.constant 0.0 : f32

  %wide = tensor.empty() : tensor<512x2048xf32>
  %wide_zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  %up = linalg.matmul indexing_maps = [#lhs, #rhs, #out]
      ins(%x, %w_up : tensor<512x512xf16>, tensor<2048x512xf16>)
      outs(%wide_zeros : tensor<512x2048xf32>) -> tensor<512x2048xf32>

  %half = tensor.empty() : tensor<512x2048xf16>
  %hidden = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel"]}
      ins(%up : tensor<512x2048xf32>) outs(%half : tensor<512x2048xf16>) {
  ^bb0(%value: f32, %unused: f16):
    %positive = arith.maximumf %value, %zero : f32
    %rounded = arith.truncf %positive : f32 to f16
    linalg.yield %rounded : f16
  } -> tensor<512x2048xf16>

  %narrow = tensor.empty() : tensor<512x512xf32>
  %narrow_zeros = linalg.fill ins(%zero : f32) outs(%narrow : tensor<512x512xf32>) -> tensor<512x512xf32>
  %down = linalg.matmul indexing_maps = [#lhs, #rhs, #out]
      ins(%hidden, %w_down : tensor<512x2048xf16>, tensor<512x2048xf16>)
      outs(%narrow_zeros : tensor<512x512xf32>) -> tensor<512x512xf32>
  return %down : tensor<512x512xf32>
}
