// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: <op_name = "func.func", nth_parent = 2>

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %0 = transform.get_parent_op %op {op_name = "func.func", nth_parent = 2 : i64} : (!transform.any_op) -> !transform.any_op
    transform.yield %op : !transform.any_op
  }
}
