// RUN: tolk-opt %s -p kernel-to-tile --split-input-file --verify-diagnostics | filecheck %s

// The sum lands before the loop that uses it. A peeled axis has an unmasked loop, then a masked remainder.
kernel.func @center(%x: in f32[n, 20], %y: out f32[n, 20]) axes (i < n, j < 20) schedule [tile(j, vector 8) parallel(i) peel(j)] {
  %row = kernel.load %x[20*i + j] : f32<i, j>
  %total = kernel.reduce add %row over (j) : f32<i>
  %rest = kernel.apply sub %row, %total : f32<i, j>
  kernel.store %rest to %y[20*i + j]
}
// CHECK:      tile.func @center({{.*}}) grid (i_task < n) dims (j = [vector 8])
// CHECK:        tile.for [[SUM:j_tile[0-9]*]] from 0 to 2 carrying
// CHECK-NEXT:     tile.load %x[20*i_task + 8*[[SUM]] + j] : f32<j>
// CHECK:        tile.load %x[20*i_task + j + 16] where (j < 4) : f32<j>
// CHECK:        tile.reduce add {{.*}} over (j) : f32
// CHECK-NEXT:   %total = tile.apply add
// CHECK-NEXT:   tile.for j_tile from 0 to 2 {
// CHECK:        tile.store {{.*}} to %y[20*i_task + j + 16] where (j < 4)

// -----

// A staged factor is packed once for each block of its own axes, outside the loop over rows.
kernel.func @matmul(%a: in f32[12, 32], %b: in f32[32, 64], %c: out f32[12, 64]) axes (i < 12, j < 64, k < 32) schedule [tile(i, register 6) tile(j, register 2, vector 8) parallel(j) stage(right)] {
  %left = kernel.load %a[32*i + k] : f32<i, k>
  %right = kernel.load %b[64*k + j] : f32<j, k>
  %sum = kernel.contract %left, %right over (k) : f32<i, j>
  kernel.store %sum to %c[64*i + j]
}
// CHECK:      %right_scratch = tile.alloc : scratch f32[512]
// CHECK:      tile.store {{.*}} to %right_scratch[16*{{k_tile[0-9]*}} + j]
// CHECK:      tile.for i_tile from 0 to 2 {
// CHECK:        tile.for k_tile from 0 to 32 carrying
// CHECK-NEXT:     %left = tile.load %a[192*i_tile + 32*i + k_tile] : f32<i>
// CHECK-NEXT:     %right = tile.load %right_scratch[16*k_tile + j] : f32<j>
// CHECK-NEXT:     tile.dot %left, %right plus {{.*}} : f32<i, j>

// -----

// A long float sum is taken in runs, which each start at zero.
kernel.func @long(%x: in f32[1000], %y: out f32[]) axes (k < 1000) schedule [] {
  %term = kernel.load %x[k] : f32<k>
  %total = kernel.reduce add %term over (k) : f32
  kernel.store %total to %y[0]
}
// CHECK:      [[ZERO:%.*]] = tile.constant 0.0 : f32
// CHECK-NEXT: tile.for k_tile_run from 0 to 8 carrying ([[TOTAL:%.*]] = [[ZERO]])
// CHECK-NEXT:   [[PART:%.*]] = tile.for k_tile from 0 to min({{.*}}) carrying ({{.*}} = [[ZERO]])
// CHECK-NEXT:     tile.load %x[{{k_tile \+ 128\*k_tile_run|128\*k_tile_run \+ k_tile}}]
// CHECK:        tile.apply add [[TOTAL]], [[PART]]

// -----

// expected-error @+1 {{tasks along j would write the same elements}}
kernel.func @racing(%x: in f32[4, 8], %y: out f32[4]) axes (i < 4, j < 8) schedule [parallel(j)] {
  %row = kernel.load %x[8*i + j] : f32<i, j>
  %total = kernel.reduce add %row over (j) : f32<i>
  kernel.store %total to %y[i]
}
