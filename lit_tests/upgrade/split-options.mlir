// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: fail_on_payload_too_small = false

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %0:2 = transform.split_handle %op {fail_on_payload_too_small = false, overflow_result = 1}
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield %op : !transform.any_op
  }
}
