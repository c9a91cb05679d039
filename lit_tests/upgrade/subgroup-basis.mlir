// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: reduction = [0, 0, 32], subgroup_basis = {{\[\[}}4, 1, 1], [0, 1, 2]], workgroup

module attributes {transform.with_named_sequence} {
  transform.named_sequence @match(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param) {
    %ins, %outs = transform.iree.match.cast_compatible_dag_from_root %op {
    ^bb0(%a: tensor<512x256xf16>, %b: tensor<256x256xf16>, %c: tensor<512x256xf32>):
      %0 = linalg.matmul ins(%a, %b : tensor<512x256xf16>, tensor<256x256xf16>)
          outs(%c : tensor<512x256xf32>) -> tensor<512x256xf32>
    } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
    %config = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{
        mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [0, 1],
        subgroup_m_count = 4, subgroup_n_count = 1, workgroup = [64, 32, 0], reduction = [0, 0, 32]}>,
      translation_info = <pipeline = LLVMGPUVectorDistribute workgroup_size = [256] subgroup_size = 64>> -> !transform.any_param
    transform.yield %op, %config : !transform.any_op, !transform.any_param
  }
  transform.named_sequence @apply(%op: !transform.any_op {transform.readonly},
      %config: !transform.any_param {transform.readonly}) {
    transform.annotate %op "compilation_info" = %config : !transform.any_op, !transform.any_param
    transform.yield
  }
  transform.named_sequence @__kernel_config(%func: !transform.any_op {transform.consumed}) {
    transform.foreach_match in %func @match -> @apply : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}
