// RUN: tolk-opt %s -p tile-check-bounds --split-input-file --verify-diagnostics | filecheck %s

// CHECK: @masked
tile.func @masked(%x: in f32[m, n]) grid (g < (m + 5) floordiv 6) dims (i = [register 6], j = [vector 8]) {
  tile.for k from 0 to n floordiv 8 {
    %main = tile.load %x[6*g*n + i*n + 8*k + j] where (6*g + i < m) : f32<i, j>
    tile.yield
  }
  tile.for k from n floordiv 8 to (n + 7) floordiv 8 {
    %tail = tile.load %x[6*g*n + i*n + 8*k + j] where (6*g + i < m, 8*k + j < n) : f32<i, j>
    tile.yield
  }
  %clamped = tile.load %x[n*min(6*g + i, m - 1) + j] where (j < n) : f32<i, j>
}

// -----

tile.func @unmasked_tail(%x: in f32[1000]) grid (g < 16) dims (t = [register 4, vector 16]) {
  // expected-error @below {{cannot prove 64*g + t < 1000}}
  %in = tile.load %x[64*g + t] : f32<t>
}

// -----

tile.func @before_the_start(%y: out f32[n]) grid (g < n) {
  %zero = tile.constant 0.0 : f32
  tile.store %zero to %y[g - 1] where (g >= 1)
  // expected-error @below {{cannot prove g - 2 >= 0}}
  tile.store %zero to %y[g - 2] where (g >= 1)
}

// -----

tile.func @gather(%x: in f32[n], %at: in i64[8]) dims (t = [vector 8]) {
  %index = tile.load %at[t] : i64<t>
  %p = tile.position %index as p in n : i64<t>
  %guarded = tile.load %x[p] where (p < n) using %p : f32<t>
  // expected-error @below {{cannot prove p < n}}
  %unguarded = tile.load %x[p] using %p : f32<t>
}
