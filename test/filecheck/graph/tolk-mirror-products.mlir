// RUN: tolk-opt %s -p tolk-mirror-products | filecheck %s

// CHECK-LABEL: @gram
// CHECK: [[ABOVE:%.*]] = tolk.contract {{.*}} : f32[144, 156]
// CHECK-NEXT: [[KEPT:%.*]] = tolk.materialize [[ABOVE]]
// CHECK-NEXT: tolk.reindex [[KEPT]] at [d1, d0]
// CHECK: tolk.contract {{.*}} : f32[144, 144]
// CHECK: tolk.contract {{.*}} : f32[156, 156]
// CHECK-NOT: tolk.contract
tolk.func @gram(%x: f32[500, 300]) {
  %y = tolk.contract %x, %x as (k, i), (k, j) -> (i, j) : f32[300, 300]
  tolk.return %y
}

// CHECK-LABEL: @not_symmetric
// CHECK-NEXT: tolk.contract %x, %x
tolk.func @not_symmetric(%x: f32[300, 300]) {
  %y = tolk.contract %x, %x as (i, k), (k, j) -> (i, j) : f32[300, 300]
  tolk.return %y
}

// The result is much larger than the factor, so it is better fused with what reads it.
// CHECK-LABEL: @short_sum
// CHECK-NEXT: tolk.contract %x, %x
tolk.func @short_sum(%x: f32[3000, 300]) {
  %y = tolk.contract %x, %x as (i, k), (j, k) -> (i, j) : f32[3000, 3000]
  tolk.return %y
}
