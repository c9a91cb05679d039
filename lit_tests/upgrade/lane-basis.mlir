// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: <{lane_basis = 

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %0 = transform.param.constant #iree_gpu.lowering_config<{thread_basis = [[1, 64], [0, 1]]}> -> !transform.any_param
    transform.yield %op : !transform.any_op
  }
}
