// Causal attention over 12 heads of 512 tokens, written as its plain formula.
//
//   tolk-run examples/attention.mlir --check --bench
//   tolk-opt examples/attention.mlir --emit kernel      (one kernel, with no scores in memory)

tolk.func @attention(%q: f32[1, 12, 512, 64], %k: f32[1, 12, 512, 64], %v: f32[1, 12, 512, 64]) {
  // Each query i against each key j, over the square root of the head size.
  %products = tolk.contract %q, %k as (b, h, i, d), (b, h, j, d) -> (b, h, i, j) : f32[1, 12, 512, 512]
  %scale = tolk.constant 0.125 : f32[1, 12, 512, 512]
  %scaled = tolk.mul %products, %scale : f32[1, 12, 512, 512]

  // A query sees no later key.
  %query = tolk.iota d2 : i64[1, 12, 512, 512]
  %key = tolk.iota d3 : i64[1, 12, 512, 512]
  %visible = tolk.le %key, %query : bool[1, 12, 512, 512]
  %hidden = tolk.constant -inf : f32[1, 12, 512, 512]
  %scores = tolk.select %visible, %scaled, %hidden : f32[1, 12, 512, 512]

  // The softmax of each row.
  %maximum = tolk.reduce max %scores over [3] : f32[1, 12, 512]
  %maxima = tolk.reindex %maximum at [d0, d1, d2] : f32[1, 12, 512, 512]
  %shifted = tolk.sub %scores, %maxima : f32[1, 12, 512, 512]
  %weights = tolk.exp %shifted : f32[1, 12, 512, 512]
  %total = tolk.reduce add %weights over [3] : f32[1, 12, 512]
  %totals = tolk.reindex %total at [d0, d1, d2] : f32[1, 12, 512, 512]
  %shares = tolk.div %weights, %totals : f32[1, 12, 512, 512]

  %result = tolk.contract %shares, %v as (b, h, i, j), (b, h, j, d) -> (b, h, i, d) : f32[1, 12, 512, 64]
  tolk.return %result
}
