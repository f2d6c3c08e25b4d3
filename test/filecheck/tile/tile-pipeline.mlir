// RUN: tolk-opt %s -p kernel-to-tile,tile-share-matrices,tile-pipeline | filecheck %s

// CHECK-LABEL: @product
// CHECK-COUNT-2: tile.matrix : scratch f16[192, 64]
// CHECK: tile.for early from 0 to 2 {
// CHECK-COUNT-2: tile.copy
// CHECK: tile.commit
// CHECK: tile.for k_block
// CHECK-NEXT: tile.wait 1
// CHECK-NEXT: tile.barrier
// CHECK-NEXT: tile.load %left_scratch[4096*(k_block mod 3) + 64*i + k]
// CHECK: tile.dot
// CHECK-NEXT: tile.for exists from 0 to min(-k_block + 2, 1) {
// CHECK-NEXT: tile.copy %x[{{.*}} + 128] to %left_scratch[4096*((k_block + 2) mod 3) +
kernel.func @product(%x: in f16[64, 256], %w: in f16[256, 64], %y: out f16[64, 64]) axes (i < 64, j < 64, k < 256) schedule [
  tile(i, warp 4, register 2, lane 8 by 4) tile(j, register 8, lane 4, vector 2) tile(k, register 64) block(k, 64) parallel(i, j)
  stage(left, i register 4 warp 4 lane 4 by 8, k lane 8 vector 8) stage(right, j lane 8 vector 8, k register 4 warp 4 lane 4 by 8)
  mma(mma_f16) pipeline(3)
] {
  %left = kernel.load %x[256*i + k] : f16<i, k>
  %right = kernel.load %w[64*k + j] : f16<j, k>
  %sum = kernel.contract %left, %right over (k) : f32<i, j>
  %narrow = kernel.apply cast %sum : f16<i, j>
  kernel.store %narrow to %y[64*i + j]
}

// Both tasks read the same right factor.
// CHECK-LABEL: @specialized
// CHECK-NEXT: %left_scratch = tile.queue 3 : scratch f16[64, 64]
// CHECK-NEXT: %right_scratch = tile.queue 3 among 2 : scratch f16[64, 64]
// CHECK-NEXT: tile.producer {
// CHECK-NEXT: tile.for k_block from 0 to 4 {
// CHECK-COUNT-2: tile.copy
// CHECK-NOT: tile.barrier
// CHECK-COUNT-2: tile.receive
// CHECK: tile.dot
// CHECK-COUNT-2: tile.release
// CHECK: where (64*i_task + i < 100) hint boxed
kernel.func @specialized(%x: in f16[100, 256], %w: in f16[256, 64], %y: out f16[100, 64]) axes (i < 100, j < 64, k < 256) schedule [
  tile(i, warp 4, register 2, lane 8 by 4) tile(j, register 8, lane 4, vector 2) tile(k, register 64) block(k, 64) parallel(i, j)
  stage(left, i register 4 warp 4 lane 4 by 8, k lane 8 vector 8) stage(right, j lane 8 vector 8, k register 4 warp 4 lane 4 by 8)
  mma(wgmma_f16) pipeline(3, tma) cluster()
] {
  %left = kernel.load %x[256*i + k] : f16<i, k>
  %right = kernel.load %w[64*k + j] : f16<j, k>
  %sum = kernel.contract %left, %right over (k) : f32<i, j>
  %narrow = kernel.apply cast %sum : f16<i, j>
  kernel.store %narrow to %y[64*i + j]
}
