// RUN: tolk-opt %s -p tile-share-scatters | filecheck %s

// CHECK: grid (owner < 8) dims (t = [lane 32], sifted = [register 16, lane 32])
// CHECK-NEXT: tile.for sifting from 0 to 2
// CHECK-NEXT: tile.load %places[512*sifting + sifted] where (512*sifting + sifted < 600)
// CHECK-NEXT: tile.position {{.*}} as p in 100 where (512*sifting + sifted < 600)
// CHECK-NEXT: [[MINE:%.*]] = tile.test (owner <= (p mod 8), (p mod 8) <= owner, 512*sifting + sifted < 600)
// CHECK-NEXT: tile.each step of [[MINE]]
// CHECK-NEXT: tile.for k from 512*sifting + step to 512*sifting + step + 1
// CHECK-NEXT: tile.load %places[k]
tile.func @assignment(%places: in i64[600], %rows: in f32[600, 32], %y: inout f32[100, 32]) dims (t = [lane 32]) {
  tile.for k from 0 to 600 {
    %place = tile.load %places[k] : i64
    %index = tile.position %place as p in 100 : i64
    %row = tile.load %rows[32*k + t] : f32<t>
    tile.store %row to %y[32*p + t] where (p < 100) using %index
    tile.yield
  }
} attributes {tile.requests = #tolk.schedule<[share(8)]>}
