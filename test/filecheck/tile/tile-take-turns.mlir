// RUN: tolk-opt %s -p tile-take-turns | filecheck %s

// CHECK: %scores = tile.dot
// CHECK-NEXT: tile.take_turn
// CHECK-NEXT: tile.apply exp
// CHECK-NEXT: tile.pass_turn
// CHECK-NEXT: tile.dot
tile.func @chain(%x: in f32[256], %y: out f32[256]) dims (t = [warp 8, lane 32]) {
  %a = tile.load %x[t] : f32<t>
  %scores = tile.dot %a, %a plus %a : f32<t>
  %weights = tile.apply exp %scores : f32<t>
  %sum = tile.dot %weights, %a plus %a : f32<t>
  tile.store %sum to %y[t]
} attributes {tile.requests = #tolk.schedule<[alternate()]>}
