// RUN: tolk-opt %s --split-input-file -p tolk-fuse,kernel-split-few-rows | filecheck %s

tolk.func @large(%x: f32[n, 512], %w: f32[512, 512]) {
  %y = tolk.contract %x, %w as (i, k), (k, j) -> (i, j) : f32[n, 512]
  tolk.return %y
}
// CHECK:      kernel.launch @large_y_one({{.*}}) repeat min(1, n) - min((n floordiv 2), 1)
// CHECK-NEXT: kernel.launch @large_y_few({{.*}}) repeat min((n floordiv 2), 1) - min((n floordiv 9), 1)
// CHECK-NEXT: kernel.launch @large_y({{.*}}) repeat min((n floordiv 9), 1)
// CHECK:      kernel.func @large_y_one({{.*}}) axes (i < min(1, n), j < 512, k < 512)
// CHECK:      kernel.func @large_y_few({{.*}}) axes (i < min(8, n), j < 512, k < 512)
// CHECK:      kernel.func @large_y({{.*}}) axes (i < n, j < 512, k < 512)

// -----

tolk.func @small(%x: f32[n, 64], %w: f32[64, 64]) {
  %y = tolk.contract %x, %w as (i, k), (k, j) -> (i, j) : f32[n, 64]
  tolk.return %y
}
// CHECK-LABEL: kernel.program @small
// CHECK-NOT:   repeat

// -----

tolk.func @packed(%x: f32[n, 512], %w: f32[32, 512, 16]) {
  %y = tolk.contract %x, %w as (i, k), (p, k, j) -> (i, p, j) : f32[n, 32, 16]
  tolk.return %y
}
// CHECK-LABEL: kernel.program @packed
// CHECK-NOT:   repeat
