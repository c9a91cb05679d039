// Tuning spec by specmgr 0.2.0
// compiler: 3.14.0rc20261115
// target: gfx942

module @ranges attributes {transform.with_named_sequence} {
  transform.named_sequence @apply_ranges(
      %op: !transform.any_op {transform.readonly},
      %ranges: !transform.any_param {transform.readonly}) {
    transform.annotate %op "iree_codegen.specialization_ranges" = %ranges : !transform.any_op, !transform.any_param
    transform.yield
  }

  // main_dispatch_0_matmul_Dx512x256_f16xf16xf32: a kernel for 128x256xf16; a kernel for 512x256xf16
  transform.named_sequence @ranges_0_main_dispatch_0_matmul_Dx512x256_f16xf16xf32(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param) {
    transform.match.operation_name %op ["linalg.matmul"] : !transform.any_op
    transform.include @is_ranges_0_main_dispatch_0_matmul_Dx512x256_f16xf16xf32 failures(propagate) (%op) : (!transform.any_op) -> ()
    %ranges = transform.param.constant #util<int.assumption.multi_array[[<umin = 1, umax = 256>, <umin = 0>, <umin = 0>]]> -> !transform.any_param
    transform.yield %op, %ranges : !transform.any_op, !transform.any_param
  }

  transform.named_sequence @is_ranges_0_main_dispatch_0_matmul_Dx512x256_f16xf16xf32(%op: !transform.any_op {transform.readonly}) {
    %function = transform.get_parent_op %op <op_name = "func.func"> : (!transform.any_op) -> !transform.any_op
    %ops = transform.structured.match interface{TilingInterface} in %function : (!transform.any_op) -> !transform.any_op
    %op0, %op1 = transform.split_handle %ops pass_through_empty_handle = false : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %root = transform.merge_handles deduplicate %op, %op1 : !transform.any_op
    %is_root = transform.split_handle %root pass_through_empty_handle = false : (!transform.any_op) -> (!transform.any_op)
    transform.match.operation_name %op0 ["linalg.fill"] : !transform.any_op
    %op1_same = transform.structured.match ops{["linalg.matmul"]}
      attributes {"indexing_maps" = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>]}
      filter_operand_types = [tensor<?x256xf16>, tensor<256x512xf16>, tensor<?x512xf32>] in %op1 : (!transform.any_op) -> !transform.any_op
    %op1_found = transform.split_handle %op1_same pass_through_empty_handle = false : (!transform.any_op) -> (!transform.any_op)
    %op1_inside = transform.structured.match in %op1 : (!transform.any_op) -> !transform.any_op
    %op1_body:6 = transform.split_handle %op1_inside pass_through_empty_handle = false : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op)
    transform.match.operation_name %op1_body#0 ["arith.extf"] : !transform.any_op
    transform.match.operation_name %op1_body#1 ["arith.extf"] : !transform.any_op
    transform.match.operation_name %op1_body#2 ["arith.mulf"] : !transform.any_op
    transform.match.operation_name %op1_body#3 ["arith.addf"] : !transform.any_op
    transform.yield
  }

  transform.named_sequence @__transform_main(%func: !transform.any_op {transform.consumed}) -> !transform.any_op {
    %result = transform.foreach_match in %func
        @ranges_0_main_dispatch_0_matmul_Dx512x256_f16xf16xf32 -> @apply_ranges
        : (!transform.any_op) -> !transform.any_op
    transform.yield %result : !transform.any_op
  }
}
