// RUN: tolk-opt %s -p tolk-simplify | filecheck %s --check-prefix GRAPH
// RUN: tolk-opt %s -p tolk-fuse | filecheck %s

// A factor that is made from fewer bytes is decoded inside the product. The smaller factor is computed first.
tolk.func @dequantized(%x: f32[64, 512], %codes: i8[512, 256], %scales: f32[256]) {
  %squares = tolk.mul %x, %x : f32[64, 512]
  %wide = tolk.cast %codes : f32[512, 256]
  %spread = tolk.broadcast %scales : f32[512, 256]
  %w = tolk.mul %wide, %spread : f32[512, 256]
  %y = tolk.contract %squares, %w as (m, k), (k, n) -> (m, n) right "int8/channel" : f32[64, 256]
  tolk.return %y
}

// GRAPH: -> (m, n) right "int8/channel" : f32[64, 256]

// CHECK-NOT: kernel.alloc : f32[512, 256]
// CHECK: kernel.launch {{.*}}(%x, %squares)
// CHECK-NOT: kernel.alloc : f32[512, 256]
// CHECK: kernel.launch {{.*}}(%squares, %codes, %scales, %y)
// CHECK-NEXT: kernel.return
