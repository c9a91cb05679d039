// A perceptron with one hidden layer, on a batch of 256. Its weights are named, and need no file.
#element = affine_map<(row, column) -> (row, column)>
#column = affine_map<(row, column) -> (column)>

util.global private @hidden.weight = #flow.parameter.named<"mlp"::"hidden.weight"> : tensor<384x768xf32>
util.global private @hidden.bias = #flow.parameter.named<"mlp"::"hidden.bias"> : tensor<768xf32>
util.global private @output.weight = #flow.parameter.named<"mlp"::"output.weight"> : tensor<768x384xf32>

func.func @main(%x: tensor<256x384xf32>) -> tensor<256x384xf32> {
  %zero = arith.constant 0.0 : f32
  %hidden_weight = util.global.load @hidden.weight : tensor<384x768xf32>
  %hidden_bias = util.global.load @hidden.bias : tensor<768xf32>
  %output_weight = util.global.load @output.weight : tensor<768x384xf32>

  %wide = tensor.empty() : tensor<256x768xf32>
  %wide_zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<256x768xf32>) -> tensor<256x768xf32>
  %product = linalg.matmul ins(%x, %hidden_weight : tensor<256x384xf32>, tensor<384x768xf32>)
      outs(%wide_zeros : tensor<256x768xf32>) -> tensor<256x768xf32>
  %hidden = linalg.generic {indexing_maps = [#element, #column, #element], iterator_types = ["parallel", "parallel"]}
      ins(%product, %hidden_bias : tensor<256x768xf32>, tensor<768xf32>) outs(%wide : tensor<256x768xf32>) {
  ^bb0(%value: f32, %bias: f32, %unused: f32):
    %sum = arith.addf %value, %bias : f32
    %rectified = arith.maximumf %sum, %zero : f32
    linalg.yield %rectified : f32
  } -> tensor<256x768xf32>

  %narrow = tensor.empty() : tensor<256x384xf32>
  %narrow_zeros = linalg.fill ins(%zero : f32) outs(%narrow : tensor<256x384xf32>) -> tensor<256x384xf32>
  %y = linalg.matmul ins(%hidden, %output_weight : tensor<256x768xf32>, tensor<768x384xf32>)
      outs(%narrow_zeros : tensor<256x384xf32>) -> tensor<256x384xf32>
  return %y : tensor<256x384xf32>
}
