// RUN: tolk-opt %s -p tolk-simplify | filecheck %s

// CHECK-LABEL: @repeated_and_dead
// CHECK-NEXT: %a = tolk.exp %x
// CHECK-NEXT: %y = tolk.add %a, %a
// CHECK-NEXT: tolk.return %y
tolk.func @repeated_and_dead(%x: f32[n, 4]) {
  %a = tolk.exp %x : f32[n, 4]
  %turned = tolk.permute %x to [1, 0] : f32[4, n]
  %back = tolk.permute %turned to [1, 0] : f32[n, 4]
  %wide = tolk.cast %back : f64[n, 4]
  %same = tolk.cast %wide : f32[n, 4]
  %b = tolk.exp %same : f32[n, 4]
  %dead = tolk.log %b : f32[n, 4]
  %y = tolk.add %a, %b : f32[n, 4]
  tolk.update %x = %back
  tolk.return %y
}

// CHECK-LABEL: @no_fast_math
// CHECK: %a = tolk.mul %x, %zero
// CHECK-NEXT: %b = tolk.add %a, %zero
// CHECK-NEXT: %c = tolk.cast %b : f16[4]
// CHECK-NEXT: %d = tolk.cast %c : f32[4]
// CHECK: %e = tolk.div %d, %three
// CHECK-NEXT: [[EIGHTH:%.*]] = tolk.constant 0.125
// CHECK-NEXT: %f = tolk.mul %e, [[EIGHTH]]
// CHECK: %g = tolk.div %f, %least
tolk.func @no_fast_math(%x: f32[4]) {
  %zero = tolk.constant 0.0 : f32[4]
  %a = tolk.mul %x, %zero : f32[4]
  %b = tolk.add %a, %zero : f32[4]
  %c = tolk.cast %b : f16[4]
  %d = tolk.cast %c : f32[4]
  %three = tolk.constant 3.0 : f32[4]
  %e = tolk.div %d, %three : f32[4]
  %eight = tolk.constant 8.0 : f32[4]
  %f = tolk.div %e, %eight : f32[4]
  %least = tolk.constant 1.401298464324817e-45 : f32[4]
  %g = tolk.div %f, %least : f32[4]
  tolk.return %g
}

// CHECK-LABEL: @constants
// CHECK-DAG: %uniform = tolk.constant 7 : i8[3]
// CHECK-DAG: tolk.iota 3*d0 + 1 : i64[4]
// CHECK-DAG: %sum = tolk.dense "0x08100B" : i8[3]
tolk.func @constants() {
  %uniform = tolk.dense "0x070707" : i8[3]
  %steps = tolk.dense "0x0104070A" : i8[4]
  %other = tolk.dense "0x010904" : i8[3]
  %sum = tolk.add %uniform, %other : i8[3]
  tolk.return %uniform, %steps, %sum
}

// CHECK-LABEL: @iotas
// CHECK-DAG: %sum = tolk.iota 3*d0 + d1 : i64[n, 100]
// CHECK-DAG: %wraps = tolk.add %small, %small : i8[n, 100]
tolk.func @iotas(%x: f32[n]) {
  %rows = tolk.iota d0 : i64[n, 100]
  %line = tolk.iota d0 : i64[100]
  %columns = tolk.broadcast %line : i64[n, 100]
  %three = tolk.constant 3 : i64[n, 100]
  %scaled = tolk.mul %rows, %three : i64[n, 100]
  %sum = tolk.add %scaled, %columns : i64[n, 100]
  %small = tolk.cast %columns : i8[n, 100]
  %wraps = tolk.add %small, %small : i8[n, 100]
  tolk.return %sum, %wraps
}

// CHECK-LABEL: @band
// CHECK-NEXT: [[COLUMN:%.*]] = tolk.iota d1 : i64[4, 4]
// CHECK-NEXT: [[ROW:%.*]] = tolk.iota d0 : i64[4, 4]
// CHECK-NEXT: %mask = tolk.le [[COLUMN]], [[ROW]]
// CHECK: %bias = tolk.select %mask
tolk.func @band() {
  %mask = tolk.dense "0x01000000010100000101010001010101" : bool[4, 4]
  %kept = tolk.cast %mask : f32[4, 4]
  %bias = tolk.neg %kept : f32[4, 4]
  tolk.return %bias
}

// CHECK-LABEL: @product_by_hand
// CHECK-NOT: tolk.cast
// CHECK: %y = tolk.contract %a, %b as (d0, d1), (d1, d2) -> (d0, d2) : f32[n, 5]
tolk.func @product_by_hand(%a: f16[n, 7], %b: f16[7, 5]) {
  %wide_a = tolk.cast %a : f32[n, 7]
  %wide_b = tolk.cast %b : f32[7, 5]
  %column = tolk.reshape %wide_a : f32[n, 7, 1]
  %left = tolk.broadcast %column : f32[n, 7, 5]
  %right = tolk.broadcast %wide_b : f32[n, 7, 5]
  %products = tolk.mul %left, %right : f32[n, 7, 5]
  %y = tolk.reduce add %products over [1] : f32[n, 5]
  tolk.return %y
}

// CHECK-LABEL: @empty
// CHECK-NEXT: %y = tolk.constant 0.0 : f32[2, 3]
// CHECK-NEXT: %top = tolk.constant -inf : f32[2]
// CHECK-NEXT: %none = tolk.constant 0.0 : f32[2, 0]
// CHECK-NEXT: tolk.return %y, %top, %none, %c
tolk.func @empty(%a: f32[2, 0], %b: f32[0, 3], %c: f32[2, 3]) {
  %y = tolk.contract %a, %b as (m, k), (k, n) -> (m, n) : f32[2, 3]
  %top = tolk.reduce max %a over [1] : f32[2]
  %none = tolk.exp %a : f32[2, 0]
  %joined = tolk.concatenate %a, %c along 1 : f32[2, 3]
  tolk.return %y, %top, %none, %joined
}
