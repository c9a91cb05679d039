// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: <prefetch_num_stages = 2>
// CHECK: <prefetch_num_stages = 0>
// CHECK: "prefetch_shared_memory = true"

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %0 = transform.param.constant #iree_gpu.pipeline_options<prefetch_shared_memory = true> -> !transform.any_param
    %1 = transform.param.constant #iree_gpu.pipeline_options<prefetch_shared_memory = false> -> !transform.any_param
    %2 = transform.param.constant "prefetch_shared_memory = true" -> !transform.any_param
    transform.yield %op : !transform.any_op
  }
}
