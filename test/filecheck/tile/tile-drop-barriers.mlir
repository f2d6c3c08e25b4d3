// RUN: tolk-opt %s -p tile-drop-barriers | filecheck %s

// CHECK-LABEL: @two_buffers
// CHECK: tile.barrier
// CHECK-NEXT: tile.store %value to %a
// CHECK-NEXT: tile.barrier
// CHECK-NEXT: tile.load %a
// CHECK-NEXT: tile.store %turned to %b
// CHECK-NEXT: tile.barrier
// CHECK-NEXT: tile.store %value to %a
// CHECK-NEXT: tile.barrier
tile.func @two_buffers(%x: in f32[64]) dims (t = [warp 2, lane 32]) {
  %a = tile.alloc : scratch f32[64]
  %b = tile.alloc : scratch f32[64]
  %value = tile.load %x[t] : f32<t>
  tile.barrier
  tile.store %value to %a[t]
  tile.barrier
  %turned = tile.load %a[63 - t] : f32<t>
  tile.barrier
  tile.store %turned to %b[t]
  tile.barrier
  tile.store %value to %a[t]
  tile.barrier
}

// A copy counts where it is waited for.
// CHECK-LABEL: @copied
// CHECK: tile.barrier
// CHECK-NEXT: tile.copy
// CHECK-NEXT: tile.commit
// CHECK-NEXT: tile.wait
// CHECK-NEXT: tile.barrier
// CHECK-NEXT: tile.load
tile.func @copied(%x: in f32[64]) dims (t = [warp 2, lane 32]) {
  %a = tile.matrix : scratch f32[8, 8]
  tile.barrier
  tile.copy %x[t] to %a[t]
  tile.commit
  tile.barrier
  tile.wait 0
  tile.barrier
  %turned = tile.load %a[63 - t] : f32<t>
  tile.barrier
}
