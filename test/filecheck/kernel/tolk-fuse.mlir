// RUN: tolk-opt %s -p tolk-fuse --split-input-file | filecheck %s

// The loops of a softmax share one axis, one load and one exponential.
tolk.func @softmax(%x: f32[n, 64]) {
  %top = tolk.reduce max %x over [1] : f32[n]
  %tops = tolk.reindex %top at [d0] : f32[n, 64]
  %shifted = tolk.sub %x, %tops : f32[n, 64]
  %weight = tolk.exp %shifted : f32[n, 64]
  %total = tolk.reduce add %weight over [1] : f32[n]
  %totals = tolk.reindex %total at [d0] : f32[n, 64]
  %y = tolk.div %weight, %totals : f32[n, 64]
  tolk.return %y
}
// CHECK:      kernel.program @softmax
// CHECK-NEXT:   %y = kernel.alloc : f32[n, 64]
// CHECK-NEXT:   kernel.launch @softmax_y(%x, %y)
// CHECK-NEXT:   kernel.return %y
// CHECK:      kernel.func @softmax_y(%x: in f32[n, 64], %y: out f32[n, 64]) axes (i < n, j < 64) {
// CHECK-NEXT:   %x.1 = kernel.load %x[64*i + j] : f32<i, j>
// CHECK-NEXT:   %top = kernel.reduce max %x.1 over (j) : f32<i>
// CHECK-NEXT:   %shifted = kernel.apply sub %x.1, %top : f32<i, j>
// CHECK-NEXT:   %weight = kernel.apply exp %shifted : f32<i, j>
// CHECK-NEXT:   %total = kernel.reduce add %weight over (j) : f32<i>
// CHECK-NEXT:   %y.1 = kernel.apply div %weight, %total : f32<i, j>
// CHECK-NEXT:   kernel.store %y.1 to %y[64*i + j]

// -----

// A reshape splits the axis rather than leave a division in the offset, and a pad is the load's condition.
tolk.func @views(%x: f32[8, 4]) {
  %turned = tolk.permute %x to [1, 0] : f32[4, 8]
  %wide = tolk.pad %turned before [0, 2] with 0.0 : f32[4, 10]
  %y = tolk.reshape %wide : f32[40]
  %z = tolk.neg %y : f32[40]
  tolk.return %z
}
// CHECK:      kernel.func @views_z({{.*}}) axes (i < 4, j < 10) {
// CHECK:        %x.1 = kernel.load %x[4*j + i - 8] where (j >= 2) : f32<i, j>
// CHECK-NEXT:   %z.1 = kernel.apply neg %x.1
// CHECK-NEXT:   kernel.store %z.1 to %z[10*i + j]

// -----

// A product takes its epilogue, and stops at a reduction.
tolk.func @product(%a: f32[512, 256], %b: f32[256, 512]) {
  %c = tolk.contract %a, %b as (m, k), (k, n) -> (m, n) : f32[512, 512]
  %t = tolk.tanh %c : f32[512, 512]
  %s = tolk.reduce add %t over [1] : f32[512]
  tolk.return %s
}
// CHECK:      kernel.launch @product_t(%a, %b, %t)
// CHECK:      kernel.launch @product_s(%t, %s)
// CHECK:      kernel.func @product_t
// CHECK:        kernel.contract %a.1, %b.1 over (k) : f32<i, j>
// CHECK-NEXT:   kernel.apply tanh

// -----

// A slice of an argument is written in place.
tolk.func @cache(%keys: f32[100, 8], %new: f32[1, 8]) {
  %next = tolk.insert %new into %keys from [7, 0] by [1, 1] : f32[100, 8]
  tolk.update %keys = %next
  tolk.return
}
// CHECK:      kernel.program @cache
// CHECK-NEXT:   kernel.launch @cache_next(%new, %keys)
// CHECK-NEXT:   kernel.return
// CHECK:        kernel.store %new.1 to %keys[i + 56]

// -----

// An update that reads other elements than it writes goes by way of a temporary.
tolk.func @mirror(%x: f32[4]) {
  %back = tolk.slice %x from [3] by [-1] : f32[4]
  %sum = tolk.add %x, %back : f32[4]
  tolk.update %x = %sum
  tolk.return
}
// CHECK:      kernel.launch @mirror_sum(%x, %sum)
// CHECK-NEXT: kernel.launch @mirror_copy(%sum, %x)

// -----

// The mask of an online softmax becomes the fold's condition.
tolk.func @causal(%s: f32[n, n], %v: f32[n, 8]) {
  %i = tolk.iota d0 : i64[n, n]
  %j = tolk.iota d1 : i64[n, n]
  %seen = tolk.le %j, %i : bool[n, n]
  %never = tolk.constant -inf : f32[n, n]
  %masked = tolk.select %seen, %s, %never : f32[n, n]
  %top, %total, %sum = tolk.online_contract %masked, %v as (i, j), (j, e) -> (i, e) : f32[n], f32[n], f32[n, 8]
  tolk.return %sum, %total
}
// CHECK:      kernel.fold k where (k <= i)
// CHECK:      kernel.store {{.*}} to %sum[8*i + j]
// CHECK-NEXT: kernel.store {{.*}} to %total[i]
