// RUN: tolk-opt %s -p tolk-narrow-factors | filecheck %s

// CHECK-LABEL: @codes
// CHECK: [[NARROW:%.*]] = tolk.cast %values : bf16[64, 16]
// CHECK-NEXT: tolk.contract %x, [[NARROW]]
tolk.func @codes(%x: bf16[4, 64], %codes: i8[64, 16]) {
  %wide = tolk.cast %x : f32[4, 64]
  %values = tolk.cast %codes : f32[64, 16]
  %y = tolk.contract %wide, %values as (m, k), (k, c) -> (m, c) right "int8/channel" : f32[4, 16]
  tolk.return %y
}

// A code times its scale has 15 digits.
// CHECK-LABEL: @two_parts
// CHECK: [[PARTS:%.*]] = tolk.select {{.*}} : bf16[2, 64, 16]
// CHECK-NEXT: tolk.contract {{%.*}}, [[PARTS]] as (part, m, k), (part, k, c) -> (m, c)
tolk.func @two_parts(%x: bf16[40, 64], %values: f32[64, 16]) {
  %wide = tolk.cast %x : f32[40, 64]
  %y = tolk.contract %wide, %values as (m, k), (k, c) -> (m, c) right "int8/g32" : f32[40, 16]
  tolk.return %y
}

// CHECK-LABEL: @wide_rows
// CHECK: tolk.contract %x, %values
tolk.func @wide_rows(%x: f32[4, 64], %codes: i8[64, 16]) {
  %values = tolk.cast %codes : f32[64, 16]
  %y = tolk.contract %x, %values as (m, k), (k, c) -> (m, c) right "int8/channel" : f32[4, 16]
  tolk.return %y
}
