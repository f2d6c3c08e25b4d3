// RUN: tolk-opt %s -p 'tolk-split-scatters{target=sm_80}' | filecheck %s
// RUN: tolk-opt %s -p 'tolk-split-scatters{target=x86-64-v3}' | filecheck %s --check-prefix CPU

// CHECK-LABEL: @histogram
// CHECK: [[PART:%.*]] = tolk.iota d0 : i64[16, 64]
// CHECK: [[COPIES:%.*]] = tolk.scatter add {{%.*}} into {{.*}}[[PART]], {{.*}} : f32[16, 10]
// CHECK-NEXT: [[TOTAL:%.*]] = tolk.reduce add [[COPIES]] over [0]
// CHECK-NEXT: tolk.add %base, [[TOTAL]]
tolk.func @histogram(%base: f32[10], %bins: i64[1024], %weights: f32[1024]) {
  %y = tolk.scatter add %weights into %base[%bins] : f32[10]
  tolk.return %y
}

// The last write must win, so the order stays.
// CHECK-LABEL: @assignment
// CHECK-NEXT: tolk.scatter set %values into %base[%places]
tolk.func @assignment(%base: f32[10], %places: i64[1024], %values: f32[1024]) {
  %y = tolk.scatter set %values into %base[%places] : f32[10]
  tolk.return %y
}

// CHECK-LABEL: @too_large_to_copy
// CHECK-NEXT: tolk.scatter add %values into %base[%places]
tolk.func @too_large_to_copy(%base: f32[8000000], %places: i64[1024], %values: f32[1024]) {
  %y = tolk.scatter add %values into %base[%places] : f32[8000000]
  tolk.return %y
}

// A CPU takes a few long runs, and only where the updates far outnumber the copies' elements.
// CPU: tolk.scatter add %weights into %base[%bins] : f32[10]
// CPU-LABEL: @many_updates
// CPU: tolk.scatter add {{.*}} : i32[16, 2048]
tolk.func @many_updates(%base: i32[2048], %bins: i64[262144], %ones: i32[262144]) {
  %y = tolk.scatter add %ones into %base[%bins] : i32[2048]
  tolk.return %y
}
