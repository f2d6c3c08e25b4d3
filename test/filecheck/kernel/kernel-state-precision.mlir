// RUN: tolk-opt %s -p kernel-state-precision,kernel-state-precision --print-debuginfo | filecheck %s

kernel.func @total(%x: in bf16[8], %y: out f32[]) axes (k < 8) {
  %term = kernel.load %x[k] : bf16<k>
  %wide = kernel.apply cast %term : f32<k>
  %sum = kernel.reduce add %wide over (k) : f32
  kernel.store %sum to %y[0]
}
// CHECK:      loc("wide"("cast bf16 -> [compute f32] -> f32"(
// CHECK-NEXT: loc("sum"("reduce.add bf16 -> [accumulate f32] -> f32"("{{.*}}":6:10)))
