// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: transform.iree.match.online_attention

module attributes {transform.with_named_sequence} {
  transform.named_sequence @match(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param, !transform.any_param) {
    %ins, %outs = transform.iree.match.cast_compatible_dag_from_root %op {
    ^bb0(%q: tensor<?x?x?x?xf16>, %k: tensor<?x?x?x?xf16>, %v: tensor<?x?x?x?xf16>, %scale: f16, %out: tensor<?x?x?x?xf16>):
      %0 = iree_linalg_ext.attention {indexing_maps = [
          affine_map<(b, h, m, n, k1, k2) -> (b, h, m, k1)>,
          affine_map<(b, h, m, n, k1, k2) -> (b, h, k2, k1)>,
          affine_map<(b, h, m, n, k1, k2) -> (b, h, k2, n)>,
          affine_map<(b, h, m, n, k1, k2) -> ()>,
          affine_map<(b, h, m, n, k1, k2) -> (b, h, m, n)>]}
          ins(%q, %k, %v, %scale : tensor<?x?x?x?xf16>, tensor<?x?x?x?xf16>, tensor<?x?x?x?xf16>, f16)
          outs(%out : tensor<?x?x?x?xf16>) {
      ^bb0(%score: f32):
        iree_linalg_ext.yield %score : f32
      } -> tensor<?x?x?x?xf16>
    } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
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
