// Every op prints as it is written, and comes back the same through the generic form.
// RUN: tolk-opt %s | filecheck %s
// RUN: tolk-opt %s --print-op-generic --print-debuginfo | tolk-opt | filecheck %s

kernel.program @every_op(%x: f32[n, 64], %rows: i64[n]) {
  %y = kernel.alloc : f32[n]
  kernel.launch @squares(%x, %rows, %y)
  kernel.return %y
}
tile.func @squares(%x: in f32[n, 64], %rows: in i64[n], %y: out f32[n]) grid (g < n) dims (t = [register 2, vector 8]) operations 128*n {
  %scratch = tile.alloc : scratch f32[16]
  %index = tile.load %rows[g] : i64
  %place = tile.position %index as p in n : i64
  %zero = tile.constant 0.0 : f32
  %start = tile.broadcast %zero : f32<t>
  %sums = tile.for k from 0 to 4 carrying (%partial = %start) {
    tile.prefetch %x[16*k + t + 64]
    %row = tile.load %x[64*p + 16*k + t] where (p < n) using %place : f32<t>
    %next = tile.dot %row, %row plus %partial : f32<t>
    tile.yield %next
  } : f32<t>
  tile.store %sums to %scratch[t]
  tile.barrier
  %reversed = tile.load %scratch[-t + 15] : f32<t>
  %early = tile.test (t < 9) : bool<t>
  %number = tile.index g + t : i64<t>
  %kept = tile.apply select %early, %reversed, %zero : f32<t>
  %total = tile.reduce add %kept over (t) : f32
  tile.store %total to %y[g] hint streaming
}

// CHECK:      kernel.program @every_op(%x: f32[n, 64], %rows: i64[n]) {
// CHECK-NEXT:   %y = kernel.alloc : f32[n]
// CHECK-NEXT:   kernel.launch @squares(%x, %rows, %y)
// CHECK-NEXT:   kernel.return %y
// CHECK-NEXT: }
// CHECK-NEXT: tile.func @squares(%x: in f32[n, 64], %rows: in i64[n], %y: out f32[n]) grid (g < n) dims (t = [register 2, vector 8]) operations 128*n {
// CHECK-NEXT:   %scratch = tile.alloc : scratch f32[16]
// CHECK-NEXT:   %index = tile.load %rows[g] : i64
// CHECK-NEXT:   %place = tile.position %index as p in n : i64
// CHECK-NEXT:   %zero = tile.constant 0.0 : f32
// CHECK-NEXT:   %start = tile.broadcast %zero : f32<t>
// CHECK-NEXT:   %sums = tile.for k from 0 to 4 carrying (%partial = %start) {
// CHECK-NEXT:     tile.prefetch %x[16*k + t + 64]
// CHECK-NEXT:     %row = tile.load %x[64*p + 16*k + t] where (p < n) using %place : f32<t>
// CHECK-NEXT:     %next = tile.dot %row, %row plus %partial : f32<t>
// CHECK-NEXT:     tile.yield %next
// CHECK-NEXT:   } : f32<t>
// CHECK-NEXT:   tile.store %sums to %scratch[t]
// CHECK-NEXT:   tile.barrier
// CHECK-NEXT:   %reversed = tile.load %scratch[-t + 15] : f32<t>
// CHECK-NEXT:   %early = tile.test (t < 9) : bool<t>
// CHECK-NEXT:   %number = tile.index g + t : i64<t>
// CHECK-NEXT:   %kept = tile.apply select %early, %reversed, %zero : f32<t>
// CHECK-NEXT:   %total = tile.reduce add %kept over (t) : f32
// CHECK-NEXT:   tile.store %total to %y[g] hint streaming
// CHECK-NEXT: }
