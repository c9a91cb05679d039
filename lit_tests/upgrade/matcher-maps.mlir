// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: output_type = f32, indexing_maps = [affine_map

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %sizes:4 = transform.iree.match.contraction %op, lhs_type = f16, rhs_type = f16, output_type = f32
      {indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                        affine_map<(m, n, k) -> (m, n)>]} : !transform.any_op -> !transform.param<i64>
    transform.yield %op : !transform.any_op
  }
}
