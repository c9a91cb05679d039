// The spec has a rule for this shape, which applies only where the user has not chosen.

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
  lowering_config = #iree_gpu.lowering_config<{
    mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [0, 1],
    workgroup = [256, 32, 0], subgroup = [8, 1, 0], reduction = [0, 0, 1]}>,
  translation_info = <pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [256, 1, 1] subgroup_size = 64>>

// CHECK-LABEL: func.func @users
// CHECK: workgroup = [256, 32, 0]
// expected-remark @below {{Applied transform configuration strategy @linked::@__kernel_config}}
func.func @users(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c] {compilation_info = #mine}
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK-LABEL: func.func @specs
// CHECK: workgroup = [128, 32, 0]
// expected-remark @below {{Applied transform configuration strategy @linked::@__kernel_config}}
func.func @specs(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK-LABEL: func.func @near_miss
// CHECK-NOT: workgroup = [128, 32, 0]
// CHECK: return
// expected-remark @below {{Applied transform configuration strategy @linked::@__kernel_config}}
func.func @near_miss(%a: tensor<1024x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<1024x2048xf32>) -> tensor<1024x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<1024x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<1024x2048xf32>) -> tensor<1024x2048xf32>
  return %0 : tensor<1024x2048xf32>
}
