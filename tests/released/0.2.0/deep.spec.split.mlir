// Tuning spec by specmgr 0.2.0
// compiler: 3.14.0rc20261115
// target: gfx942

module @splits attributes {transform.with_named_sequence} {
  transform.named_sequence @apply_split(
      %op: !transform.any_op {transform.readonly},
      %sizes: !transform.any_param {transform.readonly}) {
    transform.annotate %op "iree_linalg_ext.split_reduction" = %sizes : !transform.any_op, !transform.any_param
    transform.yield
  }

  // A reduction of 16384 is split into 64 parts.
  transform.named_sequence @split_0_contraction_64x64x16384_f16(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param) {
    transform.iree.match.has_no_lowering_config %op : !transform.any_op
    %ins, %outs = transform.iree.match.cast_compatible_dag_from_root %op {
    ^bb0(%arg0: tensor<64x16384xf16>, %arg1: tensor<16384x64xf16>, %arg2: tensor<64x64xf32>):
      %0 = linalg.matmul ins(%arg0, %arg1 : tensor<64x16384xf16>, tensor<16384x64xf16>) outs(%arg2 : tensor<64x64xf32>) -> tensor<64x64xf32>
    } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
    %sizes = transform.param.constant [256 : index] -> !transform.any_param
    transform.yield %op, %sizes : !transform.any_op, !transform.any_param
  }

  transform.named_sequence @__transform_main(%func: !transform.any_op {transform.consumed}) -> !transform.any_op {
    %result = transform.foreach_match in %func
        @split_0_contraction_64x64x16384_f16 -> @apply_split
        : (!transform.any_op) -> !transform.any_op
    transform.yield %result : !transform.any_op
  }
}
