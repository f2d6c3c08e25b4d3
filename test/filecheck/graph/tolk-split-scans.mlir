// RUN: tolk-opt %s -p tolk-split-scans --target sm_80 | filecheck %s

// CHECK-LABEL: @running_sum
// CHECK-NEXT: tolk.pad %x before [0, 0] with -0.0 : f32[2, 65536]
// CHECK-NEXT: tolk.reindex
// CHECK-NEXT: [[LOCAL:%.*]] = tolk.scan add {{%.*}} : f32[2, 32, 2048]
// CHECK-NEXT: [[TOTALS:%.*]] = tolk.reindex [[LOCAL]] at [d0, d1, 2047]
// CHECK-NEXT: [[RUNNING:%.*]] = tolk.scan add [[TOTALS]] : f32[2, 32]
// CHECK-NEXT: tolk.pad [[RUNNING]] before [0, 1] with -0.0
// CHECK: tolk.add {{%.*}}, [[LOCAL]]
tolk.func @running_sum(%x: f32[2, 65521]) {
  %y = tolk.scan add %x : f32[2, 65521]
  tolk.return %y
}

// CHECK-LABEL: @symbolic
// CHECK-COUNT-2: tolk.scan max
tolk.func @symbolic(%x: i32[n]) {
  %y = tolk.scan max %x : i32[n]
  tolk.return %y
}

// CHECK-LABEL: @product
// CHECK-NEXT: %y = tolk.scan mul %x
tolk.func @product(%x: f32[65521]) {
  %y = tolk.scan mul %x : f32[65521]
  tolk.return %y
}
