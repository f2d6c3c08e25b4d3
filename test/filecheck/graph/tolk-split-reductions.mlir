// RUN: tolk-opt %s -p tolk-split-reductions | filecheck %s
// RUN: tolk-opt %s -p 'tolk-split-reductions{size=1}' | filecheck %s --check-prefix CAPPED

// CHECK-LABEL: @long_sum
// CHECK-NEXT: [[RUNS:%.*]] = tolk.reindex %x at [16384*d0 + d1] : f32[8, 16384]
// CHECK-NEXT: [[PARTS:%.*]] = tolk.reduce add [[RUNS]] over [1] : f32[8]
// CHECK-NEXT: [[KEPT:%.*]] = tolk.materialize [[PARTS]]
// CHECK-NEXT: %y = tolk.reduce add [[KEPT]] over [0] : f32[]
// CAPPED-LABEL: @long_sum
// CAPPED: over [1] : f32[2]
tolk.func @long_sum(%x: f32[131072]) {
  %y = tolk.reduce add %x over [0] : f32[]
  tolk.return %y
}

// CHECK-LABEL: @prime
// CHECK: tolk.pad {{%.*}} before [0] with -inf : f32[65792]
// CHECK: %y = tolk.cast {{%.*}} : f16[]
tolk.func @prime(%x: f16[65537]) {
  %y = tolk.reduce max %x over [0] : f16[]
  tolk.return %y
}

// CHECK-LABEL: @several_axes
// CHECK: tolk.reduce add {{%.*}} over [2, 3] : i32[2, 4]
// CHECK: over [0, 1] : i32[]
tolk.func @several_axes(%x: i32[2, 64, 1024]) {
  %y = tolk.reduce add %x over [0, 1, 2] : i32[]
  tolk.return %y
}

// CHECK-LABEL: @columns
// CHECK: tolk.reduce add {{%.*}} over [1] : f32[8, 64]
tolk.func @columns(%x: f32[2048, 64]) {
  %y = tolk.reduce add %x over [0] : f32[64]
  tolk.return %y
}

// CHECK-LABEL: @gram
// CHECK: as (piece, k, i), (piece, k, j) -> (piece, i, j)
// CHECK: [[RUNS:%.*]] = tolk.reduce add {{%.*}} over [0] : f32[3, 3]
// CHECK: %y = tolk.add [[RUNS]]
tolk.func @gram(%x: f32[n, 3]) {
  %y = tolk.contract %x, %x as (k, i), (k, j) -> (i, j) : f32[3, 3]
  tolk.return %y
}

// CHECK-LABEL: @left_alone
// CHECK-NEXT: %short = tolk.reduce add %x over [1]
// CHECK-NEXT: %top = tolk.reduce max %z over [0]
tolk.func @left_alone(%x: f32[2, 32767], %z: f32[n]) {
  %short = tolk.reduce add %x over [1] : f32[2]
  %top = tolk.reduce max %z over [0] : f32[]
  %tops = tolk.broadcast %top : f32[n]
  %shifted = tolk.sub %z, %tops : f32[n]
  tolk.return %short, %shifted
}
