// With no GPU, a dry run lists the variants whose dispatches differ, and only counts the others.

// RUN: specmgr tune %s --pipeline --dry-run --target gfx942 | filecheck %s

// CHECK: variant {{ *}}status {{ *}}launches
// CHECK-NEXT: no added options {{ *}}distinct {{ *}}1
// CHECK-NOT: early-truncation
// CHECK: split-reduction {{ *}}distinct {{ *}}2
// CHECK-NOT: early-truncation
// CHECK: split-contraction_64x64x16384_f16-in-64 {{ *}}distinct {{ *}}2
// CHECK: Variants: {{[0-9]+}} distinct, {{[0-9]+}} duplicate
func.func @main(%a: tensor<64x16384xf16>, %b: tensor<16384x64xf16>) -> tensor<64x64xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<64x64xf32>
  %c = linalg.fill ins(%zero : f32) outs(%empty : tensor<64x64xf32>) -> tensor<64x64xf32>
  %0 = linalg.matmul ins(%a, %b : tensor<64x16384xf16>, tensor<16384x64xf16>) outs(%c : tensor<64x64xf32>) -> tensor<64x64xf32>
  return %0 : tensor<64x64xf32>
}
