// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: } apply_cse

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    transform.apply_patterns to %op {
      transform.apply_patterns.canonicalization
    } {apply_cse} : !transform.any_op
    transform.yield %op : !transform.any_op
  }
}
