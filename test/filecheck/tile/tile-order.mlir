// RUN: tolk-opt %s -p tile-order,tile-order | filecheck %s
// RUN: tolk-opt %s -p 'tile-order{by-structure=false trace=true}' 2>&1 | filecheck %s --check-prefix=KEPT

tile.func @f(%in: in f32[16], %out: out f32[8]) dims (t = [vector 8]) {
  tile.for k from 0 to 1 {
    %x = tile.load %in[t] : f32<t>
    %y = tile.load %in[t + 8] : f32<t>
    %a = tile.apply neg %x : f32<t>
    %b = tile.apply exp %y : f32<t>
    %two = tile.constant 2.0 : f32
    %c = tile.apply mul %b, %two : f32<t>
    %d = tile.apply add %a, %c : f32<t>
    tile.store %d to %out[t]
    tile.yield
  }
}

// CHECK:      %x = tile.load
// CHECK-NEXT: %y = tile.load
// CHECK-NEXT: %two =
// CHECK-NEXT: %b =
// CHECK-NEXT: %c =
// CHECK-NEXT: %a =
// CHECK-NEXT: %d =
// CHECK-NEXT: tile.store

// KEPT:      2 tile.load loops (k) priority fixed
// KEPT-NEXT: 3 tile.constant loops (k) priority 0
// KEPT-NEXT: 4 tile.apply neg loops (k) priority 1
// KEPT:      %two =
// KEPT-NEXT: %a =
// KEPT-NEXT: %b =
// KEPT-NEXT: %c =
