// RUN: tolk-opt %s -p kernel-to-tile,tile-share-matrices | filecheck %s

// CHECK-COUNT-2: tile.matrix : scratch f16[64, 64]
// CHECK: tile.store %narrow to %y[{{.*}}] hint regrouped
kernel.func @product(%x: in f16[64, 256], %w: in f16[256, 64], %y: out f16[64, 64]) axes (i < 64, j < 64, k < 256) schedule [
  tile(i, warp 4, register 2, lane 8 by 4) tile(j, register 8, lane 4, vector 2) tile(k, register 64) block(k, 64) parallel(i, j)
  stage(left, i register 4 warp 4 lane 4 by 8, k lane 8 vector 8) stage(right, j lane 8 vector 8, k register 4 warp 4 lane 4 by 8)
  mma(mma_f16)
] {
  %left = kernel.load %x[256*i + k] : f16<i, k>
  %right = kernel.load %w[64*k + j] : f16<j, k>
  %sum = kernel.contract %left, %right over (k) : f32<i, j>
  %narrow = kernel.apply cast %sum : f16<i, j>
  kernel.store %narrow to %y[64*i + j]
}

// Scratch with no rows is left as it is.
tile.func @no_rows(%y: out f32[8]) dims (i = [register 8], k = [vector 4]) operations 0 {
  %empty = tile.alloc : scratch f32[0]
  %zero = tile.constant 0.0 : f32
  %start = tile.broadcast %zero : f32<i>
  tile.for t from 0 to 0 {
    %row = tile.load %empty[8*i + k] : f32<i, k>
    %sum = tile.dot %row, %row plus %start : f32<i>
    tile.store %sum to %y[i]
    tile.yield
  }
}
// CHECK-LABEL: @no_rows
// CHECK-NEXT: %empty = tile.alloc : scratch f32[0]
