// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: [0] parallel
// CHECK: [0] projected_permutation
// CHECK: contraction = ["arith.mulf", "arith.addf"]

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    transform.match.structured %op : !transform.any_op {
    ^bb0(%inner: !transform.any_op):
      transform.match.structured.dim %inner[0] {parallel} : !transform.any_op
      transform.match.structured.input %inner[0] {projected_permutation} : !transform.any_op
      transform.match.structured.body %inner {contraction = ["arith.mulf", "arith.addf"]} : !transform.any_op
      transform.match.structured.yield
    }
    transform.yield %op : !transform.any_op
  }
}
