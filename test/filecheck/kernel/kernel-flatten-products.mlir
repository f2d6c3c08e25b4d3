// RUN: tolk-opt %s -p kernel-flatten-products | filecheck %s

// CHECK-LABEL: @convolution
// CHECK-SAME: axes (o < 8, w < 10, r < 12)
// CHECK-NEXT: kernel.load %x[12*(r floordiv 3) + (r mod 3) + w] : f32<r, w>
// CHECK-NEXT: kernel.load %f[12*o + r] : f32<o, r>
// CHECK-NEXT: over (r) : f32<o, w>
kernel.func @convolution(%x: in f32[4, 12], %f: in f32[8, 4, 3], %y: out f32[8, 10]) axes (o < 8, w < 10, c < 4, r < 3) {
  %window = kernel.load %x[12*c + w + r] : f32<c, r, w>
  %filter = kernel.load %f[12*o + 3*c + r] : f32<c, o, r>
  %sum = kernel.contract %window, %filter over (c, r) : f32<o, w>
  kernel.store %sum to %y[10*o + w]
}

// Its inner axis is whole blocks already.
// CHECK-LABEL: @long
// CHECK-SAME: c < 4, r < 64)
kernel.func @long(%x: in f32[4, 80], %f: in f32[8, 4, 64], %y: out f32[8, 10]) axes (o < 8, w < 10, c < 4, r < 64) {
  %window = kernel.load %x[80*c + w + r] : f32<c, r, w>
  %filter = kernel.load %f[256*o + 64*c + r] : f32<c, o, r>
  %sum = kernel.contract %window, %filter over (c, r) : f32<o, w>
  kernel.store %sum to %y[10*o + w]
}

// Two rows times narrow panels: the sum is cut into runs.
// CHECK-LABEL: @few_rows
// CHECK-SAME: k < 4, run < 16)
// CHECK-NEXT: kernel.load %x[64*i + 16*k + run] : f32<i, k, run>
// CHECK-NEXT: kernel.load %w[1024*k + 64*run + j] : bf16<j, k, run>
// CHECK: over (k, run) : f32<i, j>
kernel.func @few_rows(%x: in f32[2, 64], %w: in bf16[64, 64], %y: out f32[2, 64]) axes (i < 2, j < 64, k < 64) {
  %row = kernel.load %x[64*i + k] : f32<i, k>
  %code = kernel.load %w[64*k + j] : bf16<j, k>
  %wide = kernel.apply cast %code : f32<j, k>
  %sum = kernel.contract %row, %wide over (k) : f32<i, j>
  kernel.store %sum to %y[64*i + j]
}
