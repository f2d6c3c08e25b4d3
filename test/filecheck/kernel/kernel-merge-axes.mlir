// RUN: tolk-opt %s -p kernel-merge-axes | filecheck %s
// RUN: tolk-opt %s -p 'kernel-merge-axes{windows=true}' | filecheck %s --check-prefix=WINDOWS

// i and j are walked as one. The bias tells k apart.
kernel.func @bias(%x: in f32[n, 5, 8], %b: in f32[8], %y: out f32[n, 5, 8]) axes (i < n, j < 5, k < 8) {
  %value = kernel.load %x[40*i + 8*j + k] : f32<i, j, k>
  %shift = kernel.load %b[k] : f32<k>
  %sum = kernel.apply add %value, %shift : f32<i, j, k>
  kernel.store %sum to %y[40*i + 8*j + k]
}
// CHECK:      kernel.func @bias({{.*}}) axes (j < 5*n, k < 8)
// CHECK-NEXT:   kernel.load %x[8*j + k] : f32<j, k>

// A reduction keeps its axis apart from the others.
kernel.func @rows(%x: in f32[5, 8], %y: out f32[5]) axes (i < 5, j < 8) {
  %value = kernel.load %x[8*i + j] : f32<i, j>
  %sum = kernel.reduce add %value over (j) : f32<i>
  kernel.store %sum to %y[i]
}
// CHECK: kernel.func @rows({{.*}}) axes (i < 5, j < 8)

kernel.func @scheduled(%x: in f32[5, 8], %y: out f32[5, 8]) axes (i < 5, j < 8) schedule [parallel(i)] {
  %value = kernel.load %x[8*i + j] : f32<i, j>
  kernel.store %value to %y[8*i + j]
}
// CHECK: kernel.func @scheduled({{.*}}) axes (i < 5, j < 8)

// The filter walks its two axes as one, and the image does not.
kernel.func @convolution(%x: in f32[4, 10], %w: in f32[32, 4, 3], %y: out f32[32, 8]) axes (f < 32, i < 8, c < 4, t < 3) {
  %pixel = kernel.load %x[10*c + i + t] : f32<c, i, t>
  %weight = kernel.load %w[12*f + 3*c + t] : f32<c, f, t>
  %sum = kernel.contract %pixel, %weight over (c, t) : f32<f, i>
  kernel.store %sum to %y[8*f + i]
}
// CHECK:        kernel.func @convolution({{.*}}) axes (f < 32, i < 8, c < 4, t < 3)
// WINDOWS:      kernel.func @convolution({{.*}}) axes (f < 32, i < 8, t < 12)
// WINDOWS-NEXT:   kernel.load %x[10*(t floordiv 3) + (t mod 3) + i] : f32<i, t>
// WINDOWS-NEXT:   kernel.load %w[12*f + t] : f32<f, t>
