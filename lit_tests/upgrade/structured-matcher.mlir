// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: transform.iree.match.convolution
// CHECK-SAME: (d0, d1 * 2 + d4, d2 * 2 + d5, d6)
// CHECK-NEXT: dims_equal %{{.*}}, [16, 16]

module attributes {transform.with_named_sequence} {
  transform.named_sequence @match(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param) {
    %ins, %outs = transform.iree.match.cast_compatible_dag_from_root %op {
    ^bb0(%a: tensor<?x34x34x64xf16>, %b: tensor<3x3x64x64xf16>, %c: tensor<?x16x16x64xf32>):
      %0 = linalg.conv_2d_nhwc_hwcf {strides = dense<2> : vector<2xi64>}
          ins(%a, %b : tensor<?x34x34x64xf16>, tensor<3x3x64x64xf16>)
          outs(%c : tensor<?x16x16x64xf32>) -> tensor<?x16x16x64xf32>
    } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
    %config = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{
        mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [0, 1],
        workgroup = [1, 2, 16, 32, 0], subgroup = [1, 1, 1, 1, 0], reduction = [0, 0, 0, 0, 2]}>,
      translation_info = <pipeline = LLVMGPUTileAndFuse workgroup_size = [256, 1, 1] subgroup_size = 64,
        {gpu_pipeline_options = #iree_gpu.pipeline_options<use_igemm_convolution = true>}>> -> !transform.any_param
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
