// RUN: tolk-opt %s -p tolk-guard-views | filecheck %s

// CHECK: @linear{{.*}} requires (n >= 7 else "tolk.slice %y goes outside axis 0, of size n") {
tolk.func @linear(%x: f32[n]) {
  %y = tolk.slice %x from [3] by [1] : f32[4]
  tolk.return %y
}

// CHECK: @covered{{.*}} requires (n >= 9 else "too short") {
tolk.func @covered(%x: f32[n]) requires (n >= 9 else "too short") {
  %y = tolk.slice %x from [1] by [1] : f32[n - 1]
  tolk.return %y
}

// CHECK: @proved(%x: f32[n]) {
// CHECK-NEXT: tolk.reindex
tolk.func @proved(%x: f32[n]) {
  %y = tolk.reindex %x at [(d0 + 3) mod n] : f32[n]
  tolk.return %y
}

// CHECK: @unproved
// CHECK-NEXT: tolk.iota
// CHECK-NEXT: tolk.gather %x
tolk.func @unproved(%x: f32[n]) {
  %y = tolk.reindex %x at [d0*d0] : f32[4]
  tolk.return %y
}
