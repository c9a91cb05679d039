// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK-LABEL: @match(
// CHECK: transform.iree.match.online_attention
// CHECK-SAME: output_type = f32, max_type = f32, sum_type = f32
// CHECK-SAME: -> (d0, d1, d2)>, affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2)>]
// CHECK: subgroup_basis = {{\[\[}}1, 1, 2, 1, 1, 1], [0, 1, 2, 3, 5]]
// CHECK-LABEL: @match_collapsed(
// CHECK: workgroup = [1, 32, 0, 0, 0]
// CHECK: subgroup_basis = {{\[\[}}1, 2, 1, 1, 1], [0, 1, 2, 4]]
// CHECK-SAME: subgroup_basis = {{\[\[}}1, 2, 1, 1, 1], [0, 1, 3, 4]]
// CHECK: @match_collapsed -> @apply

module attributes {transform.with_named_sequence} {
  transform.named_sequence @match(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param, !transform.any_param) {
    %sizes:5 = transform.iree.match.attention %op,
      query_type = f16, key_type = f16, value_type = f16, output_type = f16,
      indexing_maps = [
        affine_map<(b, h, m, n, k1, k2) -> (b, h, m, k1)>,
        affine_map<(b, h, m, n, k1, k2) -> (b, h, k2, k1)>,
        affine_map<(b, h, m, n, k1, k2) -> (b, h, k2, n)>,
        affine_map<(b, h, m, n, k1, k2) -> ()>,
        affine_map<(b, h, m, n, k1, k2) -> (b, h, m, n)>] : !transform.any_op -> !transform.param<i64>
    %config = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{
        workgroup = [1, 1, 32, 0, 0, 0], reduction = [0, 0, 0, 0, 0, 32], promote_operands = [1, 2]}>,
      translation_info = <pipeline = LLVMGPUVectorDistribute workgroup_size = [128] subgroup_size = 64>> -> !transform.any_param
    %parts = transform.param.constant {
      qk_attrs = {attention_qk_matmul, lowering_config = #iree_gpu.lowering_config<{
        mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>,
        subgroup_m_count = 2, subgroup_n_count = 1, promote_operands = [1]}>},
      pv_attrs = {attention_pv_matmul, lowering_config = #iree_gpu.lowering_config<{
        mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>,
        subgroup_m_count = 2, subgroup_n_count = 1, promote_operands = [1]}>}} -> !transform.any_param
    transform.yield %op, %config, %parts : !transform.any_op, !transform.any_param, !transform.any_param
  }
  transform.named_sequence @apply(%op: !transform.any_op {transform.readonly},
      %config: !transform.any_param {transform.readonly}, %parts: !transform.any_param {transform.readonly}) {
    transform.annotate %op "compilation_info" = %config : !transform.any_op, !transform.any_param
    transform.annotate %op "decomposition_config" = %parts : !transform.any_op, !transform.any_param
    transform.yield
  }
  transform.named_sequence @__kernel_config(%func: !transform.any_op {transform.consumed}) {
    transform.foreach_match in %func @match -> @apply : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}
