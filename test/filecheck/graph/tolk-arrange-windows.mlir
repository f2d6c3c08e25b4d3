// RUN: tolk-opt %s -p tolk-arrange-windows | filecheck %s

// CHECK-LABEL: @convolution
// CHECK: tolk.materialize {{%.*}} : f16[8194, 64]
// CHECK: tolk.materialize {{%.*}} : f16[128, 3, 64]
// CHECK: tolk.contract {{.*}} as (o, r, c), (w, r, c) -> (o, w)
tolk.func @convolution(%x: f16[64, 8194], %f: f16[128, 64, 3]) {
  %windows = tolk.reindex %x at [d0, d1 + d2] : f16[64, 8192, 3]
  %y = tolk.contract %f, %windows as (o, c, r), (c, w, r) -> (o, w) : f32[128, 8192]
  tolk.return %y
}

// Three channels make no aligned piece.
// CHECK-LABEL: @colours
// CHECK-NOT: tolk.materialize
tolk.func @colours(%x: f16[3, 80006], %f: f16[128, 3, 7]) {
  %windows = tolk.reindex %x at [d0, d1 + d2] : f16[3, 80000, 7]
  %y = tolk.contract %f, %windows as (o, c, r), (c, w, r) -> (o, w) : f32[128, 80000]
  tolk.return %y
}
