// RUN: tolk-opt %s -p tolk-guard-indices,tolk-simplify | filecheck %s

tolk.func @partly(%x: f32[9, 4], %i: i64[5]) {
  %rows = tolk.gather %x[%i] : f32[5, 4]
  %first = tolk.slice %rows from [0, 0] by [1, 1] : f32[1, 4]
  tolk.return %first
}
// CHECK:      %[[PLACES:.*]] = tolk.iota d0 : i64[9]
// CHECK-NEXT: %[[CHECKED:.*]] = tolk.gather %[[PLACES]][%i] : i64[5]
// CHECK-NEXT: tolk.materialize %[[CHECKED]]

tolk.func @wholly(%x: f32[9, 4], %i: i64[5]) {
  %rows = tolk.gather %x[%i] : f32[5, 4]
  %sum = tolk.reduce add %rows over [0] : f32[4]
  tolk.return %sum
}
// CHECK:     tolk.func @wholly
// CHECK-NOT: tolk.materialize
