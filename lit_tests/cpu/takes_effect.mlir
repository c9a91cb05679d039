// RUN: specmgr materialize %s --spec %S/../Inputs/cpu.mlir --target cpu \
// RUN:   | iree-opt --mlir-print-local-scope | filecheck %s
// RUN: specmgr check %S/../Inputs/cpu.mlir --model %s --target cpu --strict

#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (n, k)>
#c = affine_map<(m, n, k) -> (m, n)>

// CHECK-LABEL: func.func @up_dispatch
// CHECK: distribution = [128, 32, 0]
func.func @up(%a: tensor<512x512xf32>, %b: tensor<2048x512xf32>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x512xf32>, tensor<2048x512xf32>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK-LABEL: func.func @near_miss_dispatch
// CHECK-NOT: distribution = [128, 32, 0]
// CHECK: return
func.func @near_miss(%a: tensor<1024x512xf32>, %b: tensor<2048x512xf32>, %c: tensor<1024x2048xf32>) -> tensor<1024x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<1024x512xf32>, tensor<2048x512xf32>) outs(%c : tensor<1024x2048xf32>) -> tensor<1024x2048xf32>
  return %0 : tensor<1024x2048xf32>
}
