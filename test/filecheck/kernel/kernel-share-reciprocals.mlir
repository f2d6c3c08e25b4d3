// RUN: tolk-opt %s -p kernel-share-reciprocals | filecheck %s

kernel.func @by_sum(%x: in f32[5, 8], %y: out f32[5, 8]) axes (i < 5, j < 8) {
  %value = kernel.load %x[8*i + j] : f32<i, j>
  %total = kernel.reduce add %value over (j) : f32<i>
  %share = kernel.apply div %value, %total : f32<i, j>
  kernel.store %share to %y[8*i + j]
}
// CHECK:      %reciprocal = kernel.apply div {{.*}} : f32<i>
// CHECK-NEXT: %[[SCALED:.*]] = kernel.apply mul %value, %scale : f32<i, j>
// CHECK-NEXT: %share = kernel.apply mul %[[SCALED]], %reciprocal : f32<i, j>

// A maximum is exact, so a division by it stays correctly rounded.
kernel.func @by_maximum(%x: in f32[5, 8], %y: out f32[5, 8]) axes (i < 5, j < 8) {
  %value = kernel.load %x[8*i + j] : f32<i, j>
  %top = kernel.reduce max %value over (j) : f32<i>
  %share = kernel.apply div %value, %top : f32<i, j>
  kernel.store %share to %y[8*i + j]
}
// CHECK: %share = kernel.apply div %value, %top
