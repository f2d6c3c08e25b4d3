// RUN: tolk-opt %s -p kernel-schedule --target sm_80 | filecheck %s --check-prefixes CHECK,AMPERE
// RUN: tolk-opt %s -p kernel-schedule --target sm_90a | filecheck %s --check-prefixes CHECK,HOPPER

// A warp holds a whole row, in 16-byte vectors.
// CHECK-LABEL: @center
// CHECK-SAME: schedule [tile(i, warp 4) tile(j, register 6, lane 32, vector 4) parallel(i)]
kernel.func @center(%x: in f32[4096, 768], %y: out f32[4096, 768]) axes (i < 4096, j < 768) {
  %row = kernel.load %x[768*i + j] : f32<i, j>
  %top = kernel.reduce max %row over (j) : f32<i>
  %shifted = kernel.apply sub %row, %top : f32<i, j>
  kernel.store %shifted to %y[768*i + j]
}

// CHECK-LABEL: @product
// AMPERE-SAME: mma(mma_bf16) pipeline(3) group(16)]
// HOPPER-SAME: mma(wgmma_bf16) pipeline(4, tma) group(16) persist(132) cluster()]
kernel.func @product(%x: in bf16[4096, 4096], %w: in bf16[4096, 4096], %y: out f32[4096, 4096]) axes (i < 4096, j < 4096, k < 4096) {
  %left = kernel.load %x[4096*i + k] : bf16<i, k>
  %right = kernel.load %w[4096*k + j] : bf16<j, k>
  %sum = kernel.contract %left, %right over (k) : f32<i, j>
  kernel.store %sum to %y[4096*i + j]
}
