// RUN: tolk-opt %s -p tile-fast-division | filecheck %s

tile.func @f(%u: inout u32[8], %wide: inout i64[8]) dims (t = [vector 8]) {
  %x = tile.load %u[t] : u32<t>
  %seven = tile.constant 7 : u32
  // CHECK:      tile.apply cast %x : u64<t>
  // CHECK-NEXT: tile.constant 613566757 : u64
  // CHECK-NEXT: tile.apply mul
  // CHECK-NOT:  floordiv
  // CHECK:      tile.store
  %q = tile.apply floordiv %x, %seven : u32<t>
  tile.store %q to %u[t]

  %y = tile.load %wide[t] : i64<t>
  %eight = tile.constant 8 : i64
  %ten = tile.constant 10 : i64
  %zero = tile.constant 0 : i64
  // CHECK: %[[A:.*]] = tile.apply shr %y
  %a = tile.apply floordiv %y, %eight : i64<t>
  // CHECK-NEXT: tile.apply mod %[[A]], %ten
  %b = tile.apply mod %a, %ten : i64<t>
  // CHECK-NEXT: tile.apply floordiv %b, %zero
  %c = tile.apply floordiv %b, %zero : i64<t>
  tile.store %c to %wide[t]
}
