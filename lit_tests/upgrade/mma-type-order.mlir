// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: <MFMA_F32_16x16x16_F16>
// CHECK: <MFMA_I32_32x32x16_I8>
// CHECK: <MFMA_F32_16x16x4_F32>

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %0 = transform.param.constant #iree_gpu.mma_layout<MFMA_F16_16x16x16_F32> -> !transform.any_param
    %1 = transform.param.constant #iree_gpu.mma_layout<MFMA_I8_32x32x16_I32> -> !transform.any_param
    %2 = transform.param.constant #iree_gpu.mma_layout<MFMA_F32_16x16x4_F32> -> !transform.any_param
    transform.yield %op : !transform.any_op
  }
}
