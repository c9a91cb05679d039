// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: name = "a, {b}" skip_regions

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    transform.print %op {name = "a, {b}", skip_regions} : !transform.any_op
    transform.yield %op : !transform.any_op
  }
}
