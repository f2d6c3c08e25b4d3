// RUN: tolk-opt %s -p tolk-state-precision,tolk-state-precision --print-debuginfo | filecheck %s
// RUN: tolk-opt %s --precision 'layer0.*' --target sm_80 | filecheck %s --check-prefix QUERY
// RUN: not tolk-opt %s --precision 'layer1.*' 2>&1 | filecheck %s --check-prefix NONE

tolk.func @layer(%x: f32[64, 64], %w: bf16[64, 64]) {
  %wide = tolk.cast %w : f32[64, 64]
  %layer0.up = tolk.contract %x, %wide as (m, k), (k, n) -> (m, n) : f32[64, 64]
  %narrow = tolk.cast %layer0.up : bf16[64, 64]
  %layer0.gate = tolk.tanh %narrow : bf16[64, 64]
  tolk.return %layer0.gate
}
// CHECK:      loc("wide"("cast bf16 -> [compute f32] -> f32"("{{.*}}":6:11)))
// CHECK-NEXT: loc("layer0.up"("contract f32,bf16 -> [act f32 | weight bf16->f32 | mma f32*f32 | accumulate f32 | scale none] -> f32"(
// CHECK-NEXT: loc("narrow"("cast f32 -> [compute f32] -> bf16"(
// CHECK-NEXT: loc("layer0.gate"("tanh bf16 -> [compute f32] -> bf16"(
// CHECK-NEXT: "result0"("return bf16 -> [move bf16] -> bf16"(

// QUERY:      target sm_80
// QUERY-NEXT: policy ALLOW_TF32=0
// QUERY-NEXT: node op required rule kernel
// QUERY-NEXT: layer0.up contract f32,bf16 -> [act f32 | weight bf16->f32 | mma f32*f32 | accumulate f32 | scale none] -> f32 - @layer_layer0_gate
// QUERY-NEXT: layer0.gate tanh bf16 -> [compute f32] -> bf16 - @layer_layer0_gate

// NONE: error: no node matches 'layer1.*'; the nodes are wide, layer0.up, narrow, layer0.gate
