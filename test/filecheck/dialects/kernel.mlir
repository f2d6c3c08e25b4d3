// Every op prints as it is written, and comes back the same through the generic form.
// RUN: tolk-opt %s | filecheck %s
// RUN: tolk-opt %s --print-op-generic --print-debuginfo | tolk-opt | filecheck %s

kernel.program @every_op(%x: f32[n, 64], %rows: i64[n]) {
  %table = kernel.dense "0x0000803F" : f32[1]
  %sums = kernel.alloc at 0 : f32[n]
  %y = kernel.alloc : f32[n, 64]
  kernel.launch @squares(%x, %table, %sums)
  kernel.launch @running(%sums, %rows, %y) repeat bits(n)
  kernel.return %y
}
kernel.func @squares(%x: in f32[n, 64], %table: in f32[1], %sums: out f32[n]) axes (i < n, j < 64) schedule [tile(j, register 2, vector 8) parallel(i)] {
  %row = kernel.load %x[64*i + j] where (j <= i) : f32<i, j>
  %one = kernel.load %table[0] : f32
  %start = kernel.broadcast %one : f32<i>
  %total = kernel.fold j where (j <= i) carrying (%partial = %start) {
    %next = kernel.contract %row, %row over (j) plus %partial : f32<i>
    kernel.yield %next
  } : f32<i>
  %top = kernel.reduce max %row over (j) : f32<i>
  %ratio = kernel.apply div %total, %top : f32<i>
  kernel.store %ratio to %sums[i]
}
kernel.func @running(%sums: in f32[n], %rows: in i64[n], %y: out f32[n, 64]) axes (i < n, j < 64) {
  %index = kernel.load %rows[i] : i64<i>
  %place = kernel.position %index as p in n : i64<i>
  %sum = kernel.load %sums[p] where (p < n) using %place : f32<i>
  %first = kernel.test (j < 3) : bool<j>
  %number = kernel.index j + round : i64<j>
  %zero = kernel.constant 0.0 : f32
  %value = kernel.apply select %first, %sum, %zero : f32<i, j>
  kernel.serial j {
    kernel.store %value to %y[64*i + j]
    kernel.yield
  }
}

// CHECK:      kernel.program @every_op(%x: f32[n, 64], %rows: i64[n]) {
// CHECK-NEXT:   %table = kernel.dense "0x0000803F" : f32[1]
// CHECK-NEXT:   %sums = kernel.alloc at 0 : f32[n]
// CHECK-NEXT:   %y = kernel.alloc : f32[n, 64]
// CHECK-NEXT:   kernel.launch @squares(%x, %table, %sums)
// CHECK-NEXT:   kernel.launch @running(%sums, %rows, %y) repeat bits(n)
// CHECK-NEXT:   kernel.return %y
// CHECK-NEXT: }
// CHECK-NEXT: kernel.func @squares(%x: in f32[n, 64], %table: in f32[1], %sums: out f32[n]) axes (i < n, j < 64) schedule [tile(j, register 2, vector 8) parallel(i)] {
// CHECK-NEXT:   %row = kernel.load %x[64*i + j] where (j <= i) : f32<i, j>
// CHECK-NEXT:   %one = kernel.load %table[0] : f32
// CHECK-NEXT:   %start = kernel.broadcast %one : f32<i>
// CHECK-NEXT:   %total = kernel.fold j where (j <= i) carrying (%partial = %start) {
// CHECK-NEXT:     %next = kernel.contract %row, %row over (j) plus %partial : f32<i>
// CHECK-NEXT:     kernel.yield %next
// CHECK-NEXT:   } : f32<i>
// CHECK-NEXT:   %top = kernel.reduce max %row over (j) : f32<i>
// CHECK-NEXT:   %ratio = kernel.apply div %total, %top : f32<i>
// CHECK-NEXT:   kernel.store %ratio to %sums[i]
// CHECK-NEXT: }
// CHECK-NEXT: kernel.func @running(%sums: in f32[n], %rows: in i64[n], %y: out f32[n, 64]) axes (i < n, j < 64) {
// CHECK-NEXT:   %index = kernel.load %rows[i] : i64<i>
// CHECK-NEXT:   %place = kernel.position %index as p in n : i64<i>
// CHECK-NEXT:   %sum = kernel.load %sums[p] where (p < n) using %place : f32<i>
// CHECK-NEXT:   %first = kernel.test (j < 3) : bool<j>
// CHECK-NEXT:   %number = kernel.index j + round : i64<j>
// CHECK-NEXT:   %zero = kernel.constant 0.0 : f32
// CHECK-NEXT:   %value = kernel.apply select %first, %sum, %zero : f32<i, j>
// CHECK-NEXT:   kernel.serial j {
// CHECK-NEXT:     kernel.store %value to %y[64*i + j]
// CHECK-NEXT:     kernel.yield
// CHECK-NEXT:   }
// CHECK-NEXT: }
