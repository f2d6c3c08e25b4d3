// RUN: tolk-opt %s -p tile-preload | filecheck %s

// CHECK-LABEL: @decoded
// CHECK: [[FIRST:%.*]] = tile.load %codes[t] where (n >= 1)
// CHECK-NEXT: tile.for k from 0 to n carrying (%sum = %zero, [[CODE:%[a-z_0-9]*]] = [[FIRST]])
// CHECK-NEXT: tile.apply cast [[CODE]]
// CHECK-NEXT: [[NEXT:%.*]] = tile.load %codes[32*min({{.*}}) + t]
// CHECK-NEXT: tile.dot
// CHECK-NEXT: tile.yield %more, [[NEXT]]
tile.func @decoded(%codes: in i8[n, 32], %y: out f32[32]) dims (t = [lane 32]) {
  %none = tile.constant 0.0 : f32
  %zero = tile.broadcast %none : f32<t>
  %total = tile.for k from 0 to n carrying (%sum = %zero) {
    %code = tile.load %codes[32*k + t] : i8<t>
    %wide = tile.apply cast %code : f32<t>
    %more = tile.dot %wide, %wide plus %sum : f32<t>
    tile.yield %more
  } : f32<t>
  tile.store %total to %y[t]
} attributes {tile.requests = #tolk.schedule<[preload()]>}

// What the loop writes cannot be read early.
// CHECK-LABEL: @written
// CHECK: carrying (%sum = %zero) {
// CHECK-NEXT: tile.load %y[t]
tile.func @written(%y: inout f32[32]) dims (t = [lane 32]) {
  %none = tile.constant 0.0 : f32
  %zero = tile.broadcast %none : f32<t>
  %total = tile.for k from 0 to 4 carrying (%sum = %zero) {
    %old = tile.load %y[t] : f32<t>
    %more = tile.dot %old, %old plus %sum : f32<t>
    tile.store %more to %y[t]
    tile.yield %more
  } : f32<t>
} attributes {tile.requests = #tolk.schedule<[preload()]>}
