// Two configs in one dispatch are an error, so a rule gives way to one on any op of the dispatch.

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
#mine = #iree_codegen.compilation_info<
  lowering_config = #iree_gpu.lowering_config<{workgroup = [8, 256], thread = [1, 8]}>,
  translation_info = <pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [256, 1, 1] subgroup_size = 64>>

// CHECK-LABEL: func.func @users
// CHECK-NOT: workgroup = [128, 32, 0]
// CHECK: workgroup = [8, 256]
// expected-remark @below {{Applied transform configuration strategy @linked::@__kernel_config}}
func.func @users(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  %1 = linalg.copy {compilation_info = #mine}
      ins(%0 : tensor<512x2048xf32>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %1 : tensor<512x2048xf32>
}

// CHECK-LABEL: func.func @specs
// CHECK: workgroup = [128, 32, 0]
// expected-remark @below {{Applied transform configuration strategy @linked::@__kernel_config}}
func.func @specs(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}
