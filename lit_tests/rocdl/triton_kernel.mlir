// A rule that carries a Triton kernel replaces its dispatch's ops, after user configs, with the stock compiler alone.

// RUN: sed 's/ {compilation_info = #mine}//' %s > %t.plain.mlir
// RUN: python %S/../Inputs/kernel_spec.py %t.plain.mlir gfx942 > %t.spec.mlir
// RUN: iree-compile %s --iree-hal-target-device=hip --iree-rocm-target=gfx942 --mlir-print-local-scope \
// RUN:   --mlir-disable-threading --iree-codegen-tuning-spec-path=%t.spec.mlir --compile-to=executable-configurations | filecheck %s
// RUN: iree-compile %s --iree-hal-target-device=hip --iree-rocm-target=gfx90a --mlir-print-local-scope \
// RUN:   --mlir-disable-threading --iree-codegen-tuning-spec-path=%t.spec.mlir --compile-to=executable-configurations \
// RUN:   | filecheck %s --check-prefix=OTHER
// RUN: iree-compile %s --iree-hal-target-device=hip --iree-rocm-target=gfx942 \
// RUN:   --mlir-disable-threading --iree-codegen-tuning-spec-path=%t.spec.mlir -o %t.vmfb
// RUN: specmgr materialize %s --spec %t.spec.mlir --target gfx942 -o %t.out.mlir 2>&1 | filecheck %s --check-prefix=WHO

// OTHER-NOT: iree_codegen.ukernel.generic
// WHO: users_dispatch_0_matmul_512x2048x512_f16xf16xf32: config chosen by the user
// WHO: specs_dispatch_0_matmul_256x2048x512_f16xf16xf32: config chosen by rule

#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (n, k)>
#c = affine_map<(m, n, k) -> (m, n)>
#mine = #iree_codegen.compilation_info<
  lowering_config = #iree_gpu.lowering_config<{
    mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [0, 1],
    workgroup = [256, 32, 0], subgroup = [8, 1, 0], reduction = [0, 0, 1]}>,
  translation_info = <pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [256, 1, 1] subgroup_size = 64>>

// CHECK-LABEL: func.func @users_dispatch
// CHECK-NOT: iree_codegen.ukernel.generic
// CHECK: workgroup = [256, 32, 0]
func.func @users(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c] {compilation_info = #mine}
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK-LABEL: func.func @specs_dispatch
// CHECK-SAME: hal.executable.objects
// CHECK: iree_codegen.ukernel.generic
func.func @specs(%a: tensor<256x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<256x2048xf32>) -> tensor<256x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<256x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<256x2048xf32>) -> tensor<256x2048xf32>
  return %0 : tensor<256x2048xf32>
}
