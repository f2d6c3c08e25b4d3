// RUN: tolk-opt %s -p 'kernel-schedule{target=x86-64-v3}' | filecheck %s --check-prefixes=CHECK,AVX2
// RUN: tolk-opt %s -p 'kernel-schedule{target=x86-64-v4}' | filecheck %s --check-prefixes=CHECK,AVX512
// RUN: tolk-opt %s -p 'kernel-schedule{target=aarch64}' | filecheck %s --check-prefixes=CHECK,NEON

// The register tile follows the target, and the right factor is packed.
kernel.func @matmul(%a: in f32[960, 256], %b: in f32[256, 1024], %c: out f32[960, 1024]) axes (i < 960, j < 1024, k < 256) {
  %left = kernel.load %a[256*i + k] : f32<i, k>
  %right = kernel.load %b[1024*k + j] : f32<j, k>
  %sum = kernel.contract %left, %right over (k) : f32<i, j>
  kernel.store %sum to %c[1024*i + j]
}
// AVX2:       tile(j, register {{[23]}}, vector 8)
// AVX512:     tile(j, register {{[34]}}, vector 16)
// NEON:       tile(j, register {{[34]}}, vector 4)
// CHECK-SAME: parallel(j
// CHECK-SAME: stage(right

// A schedule that is written down wins.
kernel.func @copy(%x: in f32[4096], %y: out f32[4096]) axes (i < 4096) schedule [tile(i, vector 2)] {
  %value = kernel.load %x[i] : f32<i>
  kernel.store %value to %y[i]
}
// CHECK: @copy({{.*}}) axes (i < 4096) schedule [tile(i, vector 2)] {
