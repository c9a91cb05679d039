// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: <WMMAR3_F32_16x16x16_F16>
// CHECK: <WMMA_F32_16x16x32_F16>

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %0 = transform.param.constant #iree_gpu.mma_layout<WMMA_F32_16x16x16_F16> -> !transform.any_param
    %1 = transform.param.constant #iree_gpu.mma_layout<WMMA_F32_16x16x32_F16> -> !transform.any_param
    transform.yield %op : !transform.any_op
  }
}
