// Every op prints as it is written, and comes back the same through the generic form.
// RUN: tolk-opt %s | filecheck %s
// RUN: tolk-opt %s --print-op-generic --print-debuginfo | tolk-opt | filecheck %s

tolk.func @every_op(%x: f32[n, 64], %half: f16[64, 8], %state: f32[n, 64]) requires (n >= 2 else "too few rows") {
  %zero = tolk.constant -0.0 : f32[n, 64]
  %bytes = tolk.dense "0x01FF" : i8[2]
  %rows = tolk.iota n - d0 - 1 : i64[n]
  %less = tolk.lt %x, %zero : bool[n, 64]
  %chosen = tolk.select %less, %zero, %x : f32[n, 64]
  %narrow = tolk.cast %chosen : f16[n, 64]
  %bits = tolk.bitcast %narrow : u16[n, 64]
  %heads = tolk.reshape %x : f32[n, 4, 16]
  %turned = tolk.permute %heads to [1, 0, 2] : f32[4, n, 16]
  %twice = tolk.broadcast %x : f32[2, n, 64]
  %flipped = tolk.slice %x from [n - 1, 1] by [-1, 2] : f32[n, 32]
  %rolled = tolk.reindex %x at [((d0 + 1) mod n), d1 + d2] : f32[n, 62, 3]
  %padded = tolk.pad %x before [1, 0] with -inf : f32[n + 2, 64]
  %joined = tolk.concatenate %x, %padded along 0 : f32[2*n + 2, 64]
  %kept = tolk.materialize %x : f32[n, 64]
  %picked = tolk.gather %x[%rows] : f32[n, 64]
  %added = tolk.scatter add %picked into %state[%rows] : f32[n, 64]
  %placed = tolk.insert %flipped into %added from [0, 32] by [1, 1] : f32[n, 64]
  %top = tolk.reduce max %x over [1] : f32[n]
  %product = tolk.contract %narrow, %half as (i, k), (k, j) -> (i, j) : f32[n, 8]
  %maximum, %total, %weighted = tolk.online_contract %x, %half as (i, k), (k, j) -> (i, j) : f32[n], f32[n], f32[n, 8]
  %running = tolk.scan add %x : f32[n, 64]
  %sorted, %order = tolk.sort %x : f32[n, 64], i64[n, 64]
  tolk.update %state = %placed
  tolk.return %bytes, %bits, %turned, %twice, %rolled, %joined, %kept, %top, %product, %weighted, %running, %order
}

// CHECK:      tolk.func @every_op(%x: f32[n, 64], %half: f16[64, 8], %state: f32[n, 64]) requires (n >= 2 else "too few rows") {
// CHECK-NEXT:   %zero = tolk.constant -0.0 : f32[n, 64]
// CHECK-NEXT:   %bytes = tolk.dense "0x01FF" : i8[2]
// CHECK-NEXT:   %rows = tolk.iota n - d0 - 1 : i64[n]
// CHECK-NEXT:   %less = tolk.lt %x, %zero : bool[n, 64]
// CHECK-NEXT:   %chosen = tolk.select %less, %zero, %x : f32[n, 64]
// CHECK-NEXT:   %narrow = tolk.cast %chosen : f16[n, 64]
// CHECK-NEXT:   %bits = tolk.bitcast %narrow : u16[n, 64]
// CHECK-NEXT:   %heads = tolk.reshape %x : f32[n, 4, 16]
// CHECK-NEXT:   %turned = tolk.permute %heads to [1, 0, 2] : f32[4, n, 16]
// CHECK-NEXT:   %twice = tolk.broadcast %x : f32[2, n, 64]
// CHECK-NEXT:   %flipped = tolk.slice %x from [n - 1, 1] by [-1, 2] : f32[n, 32]
// CHECK-NEXT:   %rolled = tolk.reindex %x at [((d0 + 1) mod n), d1 + d2] : f32[n, 62, 3]
// CHECK-NEXT:   %padded = tolk.pad %x before [1, 0] with -inf : f32[n + 2, 64]
// CHECK-NEXT:   %joined = tolk.concatenate %x, %padded along 0 : f32[2*n + 2, 64]
// CHECK-NEXT:   %kept = tolk.materialize %x : f32[n, 64]
// CHECK-NEXT:   %picked = tolk.gather %x[%rows] : f32[n, 64]
// CHECK-NEXT:   %added = tolk.scatter add %picked into %state[%rows] : f32[n, 64]
// CHECK-NEXT:   %placed = tolk.insert %flipped into %added from [0, 32] by [1, 1] : f32[n, 64]
// CHECK-NEXT:   %top = tolk.reduce max %x over [1] : f32[n]
// CHECK-NEXT:   %product = tolk.contract %narrow, %half as (i, k), (k, j) -> (i, j) : f32[n, 8]
// CHECK-NEXT:   %maximum, %total, %weighted = tolk.online_contract %x, %half as (i, k), (k, j) -> (i, j) : f32[n], f32[n], f32[n, 8]
// CHECK-NEXT:   %running = tolk.scan add %x : f32[n, 64]
// CHECK-NEXT:   %sorted, %order = tolk.sort %x : f32[n, 64], i64[n, 64]
// CHECK-NEXT:   tolk.update %state = %placed
// CHECK-NEXT:   tolk.return %bytes, %bits, %turned, %twice, %rolled, %joined, %kept, %top, %product, %weighted, %running, %order
// CHECK-NEXT: }
