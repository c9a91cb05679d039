// An embedded spec needs no flag. The built-in spec hides it, which is why `materialize` links that one in.

// RUN: specmgr materialize %s --spec %examples/specs/up_projection.mlir --target gfx942 --emit embedded -o %t.mlir
// RUN: iree-compile %t.mlir --iree-hal-target-device=hip --iree-rocm-target=gfx942 --mlir-print-local-scope \
// RUN:   --compile-to=executable-configurations | filecheck %s
// RUN: iree-compile %t.mlir --iree-hal-target-device=hip --iree-rocm-target=gfx942 --mlir-print-local-scope \
// RUN:   --compile-to=executable-configurations --iree-codegen-enable-default-tuning-specs \
// RUN:   | filecheck %s --check-prefix=HIDDEN

#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (n, k)>
#c = affine_map<(m, n, k) -> (m, n)>

// HIDDEN-LABEL: func.func @up_dispatch
// HIDDEN-NOT: workgroup = [128, 32, 0]
// HIDDEN: return
// CHECK-LABEL: func.func @up_dispatch
// CHECK: workgroup = [128, 32, 0]
func.func @up(%a: tensor<512x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<512x2048xf32>) -> tensor<512x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<512x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<512x2048xf32>) -> tensor<512x2048xf32>
  return %0 : tensor<512x2048xf32>
}

// CHECK-LABEL: func.func @near_miss_dispatch
// CHECK-NOT: workgroup = [128, 32, 0]
// CHECK: return
func.func @near_miss(%a: tensor<1024x512xf16>, %b: tensor<2048x512xf16>, %c: tensor<1024x2048xf32>) -> tensor<1024x2048xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<1024x512xf16>, tensor<2048x512xf16>) outs(%c : tensor<1024x2048xf32>) -> tensor<1024x2048xf32>
  return %0 : tensor<1024x2048xf32>
}
