// RUN: tolk-opt %s -p tolk-legalize-dtypes | filecheck %s
// RUN: tolk-opt %s -p 'tolk-legalize-dtypes{emulated=f16,i8}' | filecheck %s --check-prefix EMULATED

// CHECK-LABEL: @edges
// CHECK-NEXT: [[X:%.*]] = tolk.cast %x : f32[n, 8]
// CHECK-NEXT: [[SQUARE:%.*]] = tolk.mul [[X]], [[X]] : f32[n, 8]
// CHECK-NEXT: %square = tolk.cast [[SQUARE]] : f16[n, 8]
// CHECK-NEXT: %padded = tolk.pad %square before [0, 1] with 0.0 : f16[n, 9]
// CHECK-NEXT: [[PADDED:%.*]] = tolk.cast %padded : f32[n, 9]
// CHECK-NEXT: [[SUM:%.*]] = tolk.reduce add [[PADDED]] over [1] : f32[n]
// CHECK-NEXT: %sum = tolk.cast [[SUM]] : f16[n]
// CHECK-NEXT: %gram = tolk.contract %x, %x
// EMULATED-LABEL: @edges
// EMULATED-NOT: tolk.cast %x
// EMULATED: tolk.bitcast %x : u16[n, 8]
// EMULATED: %square = tolk.bitcast {{%.*}} : f16[n, 8]
// EMULATED-NOT: tolk.contract %x
// EMULATED: tolk.return
tolk.func @edges(%x: f16[n, 8]) {
  %square = tolk.mul %x, %x : f16[n, 8]
  %padded = tolk.pad %square before [0, 1] with 0.0 : f16[n, 9]
  %sum = tolk.reduce add %padded over [1] : f16[n]
  %gram = tolk.contract %x, %x as (m, k), (p, k) -> (m, p) : f32[n, n]
  tolk.return %sum, %gram
}

// CHECK-LABEL: @whole_axes
// CHECK: tolk.scan add {{%.*}} : f32[300]
// CHECK: tolk.sort {{%.*}} : f32[300], i64[300]
// CHECK: tolk.scatter add {{.*}} : f32[300]
// CHECK: tolk.scatter set {{.*}} : bf16[300]
tolk.func @whole_axes(%x: bf16[300]) {
  %running = tolk.scan add %x : bf16[300]
  %sorted, %order = tolk.sort %x : bf16[300], i64[300]
  %places = tolk.iota d0 mod 2 : i64[300]
  %added = tolk.scatter add %x into %x[%places] : bf16[300]
  %placed = tolk.scatter set %x into %x[%order] : bf16[300]
  tolk.return %running, %sorted, %added, %placed
}

// CHECK-LABEL: @bytes
// CHECK-NEXT: %y = tolk.mul %x, %x : i8[4]
// EMULATED-LABEL: @bytes
// EMULATED: tolk.mul {{.*}} : i32[4]
tolk.func @bytes(%x: i8[4]) {
  %y = tolk.mul %x, %x : i8[4]
  tolk.return %y
}
