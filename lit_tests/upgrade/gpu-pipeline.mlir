// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: pipeline = #iree_gpu.pipeline<TileAndFuse>
// CHECK: pipeline = #iree_gpu.pipeline<VectorDistribute>

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %0 = transform.param.constant #iree_codegen.translation_info<pipeline = LLVMGPUTileAndFuse> -> !transform.any_param
    %1 = transform.param.constant #iree_codegen.translation_info<pipeline = LLVMGPUVectorDistribute> -> !transform.any_param
    transform.yield %op : !transform.any_op
  }
}
