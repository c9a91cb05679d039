// RUN: specmgr upgrade %s | iree-opt --mlir-print-local-scope | filecheck %s

// CHECK: linalg.matmul
// CHECK: #iree_cpu.lowering_config<distribution = [64, 64, 0], vector_common_parallel = [4, 16, 0], vector_inner_parallel = [0, 0, 0], vector_reduction = [0, 0, 8]>

module attributes {transform.with_named_sequence} {
  transform.named_sequence @match(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param) {
    %ins, %outs = transform.iree.match.cast_compatible_dag_from_root %op {
    ^bb0(%a: tensor<512x256xf32>, %b: tensor<256x256xf32>, %c: tensor<512x256xf32>):
      %0 = linalg.matmul ins(%a, %b : tensor<512x256xf32>, tensor<256x256xf32>)
          outs(%c : tensor<512x256xf32>) -> tensor<512x256xf32>
    } : (!transform.any_op) -> (!transform.any_value, !transform.any_value)
    %config = transform.param.constant #iree_codegen.compilation_info<
      lowering_config = #iree_codegen.lowering_config<tile_sizes = [[64, 64, 0], [4, 16, 0], [0, 0, 8], [0, 0, 0]]>,
      translation_info = <pipeline = CPUDoubleTilingExpert>> -> !transform.any_param
    transform.yield %op, %config : !transform.any_op, !transform.any_param
  }
  transform.named_sequence @apply(%op: !transform.any_op {transform.readonly},
      %config: !transform.any_param {transform.readonly}) {
    transform.annotate %op "compilation_info" = %config : !transform.any_op, !transform.any_param
    transform.yield
  }
  transform.named_sequence @__kernel_config(%func: !transform.any_op {transform.consumed}) {
    transform.foreach_match in %func @match -> @apply : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}
