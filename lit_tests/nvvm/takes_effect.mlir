// IREE ignores --iree-codegen-tuning-spec-path on CUDA, which is why `materialize` embeds the spec.

// RUN: specmgr materialize %s --spec %S/../Inputs/sm_80.mlir --target sm_80 \
// RUN:   | iree-opt --mlir-print-local-scope | filecheck %s
// RUN: iree-compile %s --iree-hal-target-device=cuda --iree-cuda-target=sm_80 --mlir-print-local-scope \
// RUN:   --compile-to=executable-configurations --iree-codegen-tuning-spec-path=%S/../Inputs/sm_80.mlir \
// RUN:   | filecheck %s --check-prefix=FLAG

#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (n, k)>
#c = affine_map<(m, n, k) -> (m, n)>

// FLAG-LABEL: func.func @up_dispatch
// FLAG-NOT: workgroup = [128, 32, 0]
// FLAG: return
// CHECK-LABEL: func.func @up_dispatch
// CHECK: workgroup = [128, 32, 0]
func.func @up(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK-LABEL: func.func @near_miss_dispatch
// CHECK-NOT: workgroup = [128, 32, 0]
// CHECK: return
func.func @near_miss(%a: tensor<1024x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<1024x2048xf32>) -> tensor<1024x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<1024x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<1024x2048xf32>) -> tensor<1024x2048xf32>
  return %0 : tensor<1024x2048xf32>
}
