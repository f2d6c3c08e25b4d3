// RUN: tolk-opt %s -p tile-guard-updates | filecheck %s

// All 32 lanes read the counter, and one writes it.
// CHECK-LABEL: @shared
// CHECK: tile.barrier
// CHECK-NEXT: tile.store %next to %count
tile.func @shared(%count: inout f32[1], %y: out f32[32]) dims (t = [lane 32]) {
  %old = tile.load %count[0] : f32
  %next = tile.apply neg %old : f32
  tile.store %next to %count[0]
  tile.store %old to %y[t]
}

// CHECK-LABEL: @own
// CHECK-NOT: tile.barrier
tile.func @own(%x: inout f32[32]) dims (t = [lane 32]) {
  %old = tile.load %x[t] : f32<t>
  %next = tile.apply neg %old : f32<t>
  tile.store %next to %x[t]
}
