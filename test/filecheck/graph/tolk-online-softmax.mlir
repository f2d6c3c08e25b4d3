// RUN: tolk-opt %s -p tolk-online-softmax --verify-diagnostics | filecheck %s

// The sum and the maximum are used before the product too.
// CHECK-LABEL: @with_log_sum
// CHECK-NEXT: %top, %sum, [[WEIGHTED:%.*]] = tolk.online_contract %s, %v as (q, k), (k, d) -> (q, d)
// CHECK-NEXT: %log = tolk.log %sum
// CHECK-NEXT: %log_sum = tolk.add %log, %top
// CHECK-NEXT: [[SUM:%.*]] = tolk.reindex %sum at [d0] : f32[5, 8]
// CHECK-NEXT: %y = tolk.div [[WEIGHTED]], [[SUM]]
// CHECK-NEXT: tolk.return %y, %log_sum
tolk.func @with_log_sum(%s: f32[5, n], %v: f32[n, 8]) requires (n >= 1 else "no keys") {
  %top = tolk.reduce max %s over [1] : f32[5]
  %tops = tolk.reindex %top at [d0] : f32[5, n]
  %shifted = tolk.sub %s, %tops : f32[5, n]
  %e = tolk.exp %shifted : f32[5, n]
  %sum = tolk.reduce add %e over [1] : f32[5]
  %log = tolk.log %sum : f32[5]
  %log_sum = tolk.add %log, %top : f32[5]
  %sums = tolk.reindex %sum at [d0] : f32[5, n]
  %p = tolk.div %e, %sums : f32[5, n]
  %y = tolk.contract %p, %v as (q, k), (k, d) -> (q, d) : f32[5, 8]
  tolk.return %y, %log_sum
}

// CHECK-LABEL: @narrow_and_swapped
// CHECK-NEXT: [[SCORES:%.*]] = tolk.cast %s : f32[6, 5]
// CHECK-NEXT: tolk.online_contract [[SCORES]], %v as (k, q), (d, k) -> (d, q) : f32[5], f32[5], f32[8, 5]
// CHECK-NEXT: tolk.return
tolk.func @narrow_and_swapped(%s: f16[6, 5], %v: f16[8, 6]) {
  %top = tolk.reduce max %s over [0] : f16[5]
  %tops = tolk.broadcast %top : f16[6, 5]
  %shifted = tolk.sub %s, %tops : f16[6, 5]
  %e = tolk.exp %shifted : f16[6, 5]
  %y = tolk.contract %v, %e as (d, k), (k, q) -> (d, q) : f32[8, 5]
  tolk.return %y
}

// The shapes are those of a softmax, but each row loses the maximum of a column.
// CHECK-LABEL: @other_axis
// CHECK: tolk.contract
tolk.func @other_axis(%s: f32[6, 6], %v: f32[6, 8]) {
  %top = tolk.reduce max %s over [0] : f32[6]
  %tops = tolk.reindex %top at [d0] : f32[6, 6]
  %shifted = tolk.sub %s, %tops : f32[6, 6]
  %e = tolk.exp %shifted : f32[6, 6]
  // expected-remark @+1 {{not that of the same scores}}
  %y = tolk.contract %e, %v as (q, k), (k, d) -> (q, d) : f32[6, 8]
  tolk.return %y
}

// CHECK-LABEL: @weights_returned
// CHECK: tolk.contract
tolk.func @weights_returned(%s: f32[6, 6], %v: f32[6, 8]) {
  %top = tolk.reduce max %s over [1] : f32[6]
  %tops = tolk.reindex %top at [d0] : f32[6, 6]
  %shifted = tolk.sub %s, %tops : f32[6, 6]
  %e = tolk.exp %shifted : f32[6, 6]
  // expected-remark @+1 {{the weights have another use}}
  %y = tolk.contract %e, %v as (q, k), (k, d) -> (q, d) : f32[6, 8]
  tolk.return %y, %e
}
