// Tuning spec by specmgr 0.2.0
// compiler: 3.14.0rc20261115
// target: gfx942
// device: Double
// options: --iree-rocm-specialize-dispatches=false '--iree-hal-preprocess-executables-with=builtin.module(iree-preprocessing-transform-interpreter{transform-spec-path="ranges.mlir"})'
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
      %op0: !transform.any_op {transform.readonly},
      %value0: !transform.any_param {transform.readonly}) {
    transform.annotate %op0 "compilation_info" = %value0 : !transform.any_op, !transform.any_param
    transform.yield
  }

  // main_dispatch_0_matmul_Dx512x256_f16xf16xf32: 40.0 us -> 20.0 us, 1 call, at 128x256xf16
  transform.named_sequence @match_main_dispatch_0_matmul_Dx512x256_f16xf16xf32(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param) {
    transform.iree.match.has_no_lowering_config %op : !transform.any_op
    %batch_dims, %m_dims, %n_dims, %k_dims = transform.iree.match.contraction %op,
      lhs_type = f16, rhs_type = f16, output_type = f32,
      indexing_maps = [
        affine_map<(d0, d1, d2) -> (d0, d2)>,
        affine_map<(d0, d1, d2) -> (d2, d1)>,
        affine_map<(d0, d1, d2) -> (d0, d1)>] : !transform.any_op -> !transform.param<i64>
    transform.iree.match.dims_equal %m_dims, [-9223372036854775808] : !transform.param<i64>
    transform.iree.match.dims_equal %n_dims, [512] : !transform.param<i64>
    transform.iree.match.dims_equal %k_dims, [256] : !transform.param<i64>
    %operand2 = transform.get_operand %op[2] : (!transform.any_op) -> !transform.any_value
    transform.iree.match.dim_bounds %operand2[0], umin = 1, umax = 256 : !transform.any_value
    transform.include @dispatch_has_no_config failures(propagate) (%op) : (!transform.any_op) -> ()
    %config = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_gpu.lowering_config<{mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, padding = [128, 32, 16], promote_operands = [0, 1], reduction = [0, 0, 1], subgroup = [4, 2, 0], workgroup = [128, 32, 0]}>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [128, 1, 1] subgroup_size = 64, {gpu_pipeline_options = #iree_gpu.pipeline_options<no_reduce_shared_memory_bank_conflicts = true>, llvm_func_attrs = {"amdgpu-waves-per-eu" = "4"}}>> -> !transform.any_param
    transform.yield %op, %config : !transform.any_op, !transform.any_param
  }

  // main_dispatch_0_matmul_Dx512x256_f16xf16xf32_0: 160.0 us -> 20.0 us, 1 call, at 512x256xf16
  transform.named_sequence @match_main_dispatch_0_matmul_Dx512x256_f16xf16xf32_0(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param) {
    transform.iree.match.has_no_lowering_config %op : !transform.any_op
    %batch_dims, %m_dims, %n_dims, %k_dims = transform.iree.match.contraction %op,
      lhs_type = f16, rhs_type = f16, output_type = f32,
      indexing_maps = [
        affine_map<(d0, d1, d2) -> (d0, d2)>,
        affine_map<(d0, d1, d2) -> (d2, d1)>,
        affine_map<(d0, d1, d2) -> (d0, d1)>] : !transform.any_op -> !transform.param<i64>
    transform.iree.match.dims_equal %m_dims, [-9223372036854775808] : !transform.param<i64>
    transform.iree.match.dims_equal %n_dims, [512] : !transform.param<i64>
    transform.iree.match.dims_equal %k_dims, [256] : !transform.param<i64>
    transform.include @dispatch_has_no_config failures(propagate) (%op) : (!transform.any_op) -> ()
    %config = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_gpu.lowering_config<{mma_kind = #iree_gpu.virtual_mma_layout<VMFMA_F32_16x16x32_F16>, padding = [64, 32, 256], promote_operands = [0, 1], reduction = [0, 0, 8], subgroup = [1, 1, 0], workgroup = [64, 32, 0]}>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse> workgroup_size = [512, 1, 1] subgroup_size = 64, {gpu_pipeline_options = #iree_gpu.pipeline_options<no_reduce_shared_memory_bank_conflicts = true>, llvm_func_attrs = {"amdgpu-waves-per-eu" = "2"}}>> -> !transform.any_param
    transform.yield %op, %config : !transform.any_op, !transform.any_param
  }

  transform.named_sequence @__kernel_config(%func: !transform.any_op {transform.consumed}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %result = transform.foreach_match in %func
        @match_main_dispatch_0_matmul_Dx512x256_f16xf16xf32 -> @apply_config,
        @match_main_dispatch_0_matmul_Dx512x256_f16xf16xf32_0 -> @apply_config
        : (!transform.any_op) -> !transform.any_op
    transform.yield %result : !transform.any_op
  }
}
