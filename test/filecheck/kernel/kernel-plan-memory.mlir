// RUN: tolk-opt %s -p kernel-plan-memory | filecheck %s
// RUN: tolk-opt %s -p 'kernel-plan-memory{share=false}' | filecheck %s --check-prefix APART

// CHECK: %a = kernel.alloc at 0 :
// CHECK-NEXT: %b = kernel.alloc at 128 :
// CHECK-NEXT: %c = kernel.alloc at 0 :
// CHECK-NEXT: %y = kernel.alloc :
// CHECK-NEXT: %p = kernel.alloc at 256 :
// CHECK-NEXT: %q = kernel.alloc at 64*n + 256 :
// CHECK-NEXT: %r = kernel.alloc at 256 :
// APART: %c = kernel.alloc at 256 :
// APART: %r = kernel.alloc at 128*n + 384 :
kernel.program @chains(%x: f32[17], %z: f32[n, 16]) {
  %a = kernel.alloc : f32[17]
  %b = kernel.alloc : f32[17]
  %c = kernel.alloc : f32[17]
  %y = kernel.alloc : f32[17]
  %p = kernel.alloc : f32[n, 16]
  %q = kernel.alloc : f32[n, 16]
  %r = kernel.alloc : f32[n, 16]
  %w = kernel.alloc : f32[n, 16]
  kernel.launch @flip(%x, %a)
  kernel.launch @flip_rows(%z, %p)
  kernel.launch @flip(%a, %b)
  kernel.launch @flip_rows(%p, %q)
  kernel.launch @flip(%b, %c)
  kernel.launch @flip_rows(%q, %r)
  kernel.launch @flip(%c, %y)
  kernel.launch @flip_rows(%r, %w)
  kernel.return %y, %w
}
kernel.func @flip(%x: in f32[17], %y: out f32[17]) axes (i < 17) {
  %v = kernel.load %x[16 - i] : f32<i>
  kernel.store %v to %y[i]
}
kernel.func @flip_rows(%x: in f32[n, 16], %y: out f32[n, 16]) axes (i < 16*n) {
  %v = kernel.load %x[16*n - 1 - i] : f32<i>
  kernel.store %v to %y[i]
}
