// Each dispatch gets a remark that names who chose its config, beside IREE's own.

// RUN: specmgr materialize %s --spec %examples/specs/up_projection.mlir --target gfx942 --iree-remarks \
// RUN:   -o %t.mlir -- --iree-codegen-enable-default-tuning-specs 2>&1 | filecheck %s
// RUN: filecheck %s --check-prefix=IR --input-file=%t.mlir

// CHECK-COUNT-4: remark: Applied transform configuration strategy @linked::@__kernel_config

// IR-DAG: workgroup = [128, 32, 0]
// IR-DAG: workgroup = [256, 32, 0]
// IR-DAG: __tuning_spec_applied__

#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (n, k)>
#c = affine_map<(m, n, k) -> (m, n)>
#mine = #iree_codegen.compilation_info<
  lowering_config = #iree_gpu.lowering_config<{
    mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [0, 1],
    workgroup = [256, 32, 0], subgroup = [8, 1, 0], reduction = [0, 0, 1]}>,
  translation_info = <pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [256, 1, 1] subgroup_size = 64>>

// CHECK: who_chose.mlir:24:8: remark: up_dispatch{{.*}} by rule @match_up_projection ({{.*}}up_projection.mlir:6)
func.func @up(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK: who_chose.mlir:31:8: remark: users_dispatch{{.*}} by the user
func.func @users(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c] {compilation_info = #mine}
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK: who_chose.mlir:38:8: remark: built_in_dispatch{{.*}} by IREE's built-in spec, rule @match_mmt
func.func @built_in(%a: tensor<2048x5120xf16>, %b: tensor<1280x5120xf16>, %c: tensor<2048x1280xf32>) -> tensor<2048x1280xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<2048x5120xf16>, tensor<1280x5120xf16>) outs(%c : tensor<2048x1280xf32>) -> tensor<2048x1280xf32>
  return %0 : tensor<2048x1280xf32>
}

// CHECK: who_chose.mlir:45:8: remark: near_miss_dispatch{{.*}} by the compiler's heuristics
func.func @near_miss(%a: tensor<1024x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<1024x2048xf32>) -> tensor<1024x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<1024x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<1024x2048xf32>) -> tensor<1024x2048xf32>
  return %0 : tensor<1024x2048xf32>
}
