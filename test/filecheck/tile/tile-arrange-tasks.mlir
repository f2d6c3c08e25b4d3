// RUN: tolk-opt %s -p tile-arrange-tasks | filecheck %s

// CHECK-LABEL: @persistent
// CHECK-SAME: grid (worker < 5)
// CHECK-NEXT: tile.for turn from 0 to
// CHECK-NEXT: tile.for i from 2*(((5*turn + worker) floordiv 6) mod 2) + ((5*turn + worker) mod 2) to
// CHECK-NEXT: tile.for j from (((5*turn + worker) floordiv 2) mod 3) to
// CHECK-NOT: tile.requests
tile.func @persistent(%y: out i64[4, 3]) grid (i < 4, j < 3) {
  %place = tile.index 3*i + j : i64
  tile.store %place to %y[3*i + j]
} attributes {tile.requests = #tolk.schedule<[group(2) persist(5)]>}

// CHECK-LABEL: @balanced
// CHECK-SAME: grid (worker < 3)
// CHECK-NEXT: tile.for end from 0 to min(-2*(worker mod 3) + 5, 2)
tile.func @balanced(%y: out i64[5]) grid (i < 5) {
  %place = tile.index i : i64
  tile.store %place to %y[i]
} attributes {tile.requests = #tolk.schedule<[balance()]>}

// CHECK-LABEL: @reversed
// CHECK-NEXT: tile.for i from -(worker mod 5) + 4 to
tile.func @reversed(%y: out i64[5]) grid (i < 5) {
  %place = tile.index i : i64
  tile.store %place to %y[i]
} attributes {tile.requests = #tolk.schedule<[reverse()]>}
