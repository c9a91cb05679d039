// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: pipeline = #iree_cpu.pipeline<DoubleTilingExpert>
// CHECK: pipeline = #iree_cpu.pipeline<Mmt4dTilingExpert>
// CHECK: pipeline = #iree_codegen.vmvx_pipeline

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %0 = transform.param.constant #iree_codegen.translation_info<pipeline = CPUDoubleTilingExpert> -> !transform.any_param
    %1 = transform.param.constant #iree_codegen.translation_info<pipeline = Mmt4dTilingExpert> -> !transform.any_param
    %2 = transform.param.constant #iree_codegen.translation_info<pipeline = VMVXDefault> -> !transform.any_param
    transform.yield %op : !transform.any_op
  }
}
