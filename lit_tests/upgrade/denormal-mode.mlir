// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: {iree_codegen.denormal_fp_math_f32 = #iree_codegen.denormal_fp_math<"preserve-sign">, llvm_func_attrs = {keep = "1"}}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    %0 = transform.param.constant #iree_codegen.translation_info<pipeline = LLVMGPUDistribute,
      {llvm_func_attrs = {"denormal-fp-math-f32" = "preserve-sign", keep = "1"}}> -> !transform.any_param
    transform.yield %op : !transform.any_op
  }
}
