// RUN: tolk-opt %s -p kernel-widen-factors,kernel-widen-factors | filecheck %s

kernel.func @dot(%a: in bf16[8], %b: in bf16[8], %y: out f32[]) axes (k < 8) {
  %left = kernel.load %a[k] : bf16<k>
  %right = kernel.load %b[k] : bf16<k>
  %sum = kernel.contract %left, %right over (k) : f32
  kernel.store %sum to %y[0]
}
// CHECK:      %wide_left = kernel.apply cast %left : f32<k>
// CHECK-NEXT: %wide_right = kernel.apply cast %right : f32<k>
// CHECK-NEXT: %sum = kernel.contract %wide_left, %wide_right over (k) : f32
