// IREE's remark prints for every function, matched or not, so the configs are checked too.

// RUN: specmgr link %examples/specs/up_projection.mlir %examples/specs/down_projection.mlir -o %t.spec.mlir
// RUN: iree-opt %s --iree-gpu-test-target=gfx942 --verify-diagnostics --mlir-print-local-scope \
// RUN:   --iree-codegen-test-notify-transform-strategy-application \
// RUN:   --pass-pipeline='builtin.module(func.func(iree-codegen-gpu-generalize-named-ops), \
// RUN:     iree-codegen-materialize-tuning-specs{tuning-spec-path=%t.spec.mlir}, \
// RUN:     iree-codegen-materialize-user-configs, iree-llvmgpu-select-lowering-strategy)' \
// RUN:   | filecheck %s

#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (n, k)>
#c = affine_map<(m, n, k) -> (m, n)>

// CHECK-LABEL: func.func @up
// CHECK: workgroup = [128, 32, 0]
// expected-remark @below {{Applied transform configuration strategy @linked::@__kernel_config}}
func.func @up(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK-LABEL: func.func @down
// CHECK: workgroup = [32, 32, 0]
// expected-remark @below {{Applied transform configuration strategy @linked::@__kernel_config}}
func.func @down(%a: tensor<512x2048xf16>, %b: tensor<512x2048xf16>, %c: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x2048xf16>, tensor<512x2048xf16>) outs(%c : tensor<512x512xf32>) -> tensor<512x512xf32>
  return %0 : tensor<512x512xf32>
}

// CHECK-LABEL: func.func @near_miss_in_size
// CHECK-NOT: workgroup = [128, 32, 0]
// CHECK: return
// expected-remark @below {{Applied transform configuration strategy @linked::@__kernel_config}}
func.func @near_miss_in_size(%a: tensor<512x1024xf16>, %b: tensor<2048x1024xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x1024xf16>, tensor<2048x1024xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK-LABEL: func.func @near_miss_in_type
// CHECK-NOT: workgroup = [128, 32, 0]
// CHECK: return
// expected-remark @below {{Applied transform configuration strategy @linked::@__kernel_config}}
func.func @near_miss_in_type(%a: tensor<512x512xbf16>, %b: tensor<2048x512xbf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x512xbf16>, tensor<2048x512xbf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}
