// A linked spec needs nothing but iree-compile, with or without IREE's built-in spec behind it.
// With threads, iree-compile can hang, rarely, when it is given a spec's path.

// RUN: specmgr link %examples/specs/up_projection.mlir %examples/specs/down_projection.mlir -o %t.spec.mlir
// RUN: iree-compile %s --iree-hal-target-device=hip --iree-rocm-target=gfx942 \
// RUN:   --mlir-print-local-scope --mlir-disable-threading \
// RUN:   --compile-to=executable-configurations --mlir-disable-threading --iree-codegen-tuning-spec-path=%t.spec.mlir \
// RUN:   | filecheck %s --check-prefixes=CHECK,ALONE
// RUN: iree-compile %s --iree-hal-target-device=hip --iree-rocm-target=gfx942 \
// RUN:   --mlir-print-local-scope --mlir-disable-threading \
// RUN:   --compile-to=executable-configurations --mlir-disable-threading --iree-codegen-tuning-spec-path=%t.spec.mlir \
// RUN:   --iree-codegen-enable-default-tuning-specs | filecheck %s --check-prefixes=CHECK,BUILTIN

#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (n, k)>
#c = affine_map<(m, n, k) -> (m, n)>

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

// CHECK-LABEL: func.func @built_in_dispatch
// ALONE-NOT: __tuning_spec_applied__
// BUILTIN: __tuning_spec_applied__
func.func @built_in(%a: tensor<2048x5120xf16>, %b: tensor<1280x5120xf16>, %c: tensor<2048x1280xf32>) -> tensor<2048x1280xf32> {
  %0 = linalg.matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<2048x5120xf16>, tensor<1280x5120xf16>) outs(%c : tensor<2048x1280xf32>) -> tensor<2048x1280xf32>
  return %0 : tensor<2048x1280xf32>
}
