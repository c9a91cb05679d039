// Tuning spec by specmgr 0.1.0
// compiler: 3.14.0rc20261115
// target: gfx942
// device: Double
// date: 2027-01-01
module @specmgr attributes {iree_codegen.tuning_spec_with_default_entrypoint, transform.with_named_sequence} {
  transform.named_sequence @dispatch_has_no_config(%arg0: !transform.any_op {transform.readonly}) {
    %0 = transform.get_parent_op %arg0 <isolated_from_above> : (!transform.any_op) -> !transform.any_op
    %1 = transform.structured.match in %0 : (!transform.any_op) -> !transform.any_op
    transform.foreach %1 : !transform.any_op {
    ^bb0(%arg1: !transform.any_op):
      transform.iree.match.has_no_lowering_config %arg1 : !transform.any_op
    }
    transform.yield
  }

  transform.named_sequence @apply_config(
      %op0: !transform.any_op {transform.readonly}, %value0: !transform.any_param {transform.readonly}) {
    transform.annotate %op0 "compilation_info" = %value0 : !transform.any_op, !transform.any_param
    transform.yield
  }

  // main_dispatch_0_matmul_64x64x16384_f16xf16xf32: 84.0 us -> 36.0 us, 1 call
  transform.named_sequence @match_main_dispatch_0_matmul_64x64x16384_f16xf16xf32(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param) {
    transform.iree.match.has_no_lowering_config %op : !transform.any_op
    %batch, %m, %n, %k = transform.iree.match.contraction %op,
      lhs_type = f16, rhs_type = f16, output_type = f32,
      indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d2, d1)>, affine_map<(d0, d1, d2) -> (d0, d1)>]
      : !transform.any_op -> !transform.param<i64>
    transform.iree.match.dims_equal %m, [64] : !transform.param<i64>
    transform.iree.match.dims_equal %n, [64] : !transform.param<i64>
    transform.iree.match.dims_equal %k, [16384] : !transform.param<i64>
    transform.include @dispatch_has_no_config failures(propagate) (%op) : (!transform.any_op) -> ()
    %config = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_gpu.lowering_config<{mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [1], reduction = [0, 0, 64], subgroup_basis = [[1, 1, 1], [0, 1, 2]], workgroup = [64, 64, 0]}>,
      translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<VectorDistribute> workgroup_size = [64, 1, 1] subgroup_size = 64, {llvm_func_attrs = {"amdgpu-waves-per-eu" = "1"}}>> -> !transform.any_param
    transform.yield %op, %config : !transform.any_op, !transform.any_param
  }

  transform.named_sequence @__kernel_config(%function: !transform.any_op {transform.consumed}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %result = transform.foreach_match in %function
        @match_main_dispatch_0_matmul_64x64x16384_f16xf16xf32 -> @apply_config
      : (!transform.any_op) -> !transform.any_op
    transform.yield %result : !transform.any_op
  }
}
