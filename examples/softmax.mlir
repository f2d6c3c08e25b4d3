// The softmax of each of any number of rows.

tolk.func @softmax(%x: f32[rows, 1000]) {
  %maximum = tolk.reduce max %x over [1] : f32[rows]
  %maxima = tolk.reindex %maximum at [d0] : f32[rows, 1000]
  %shifted = tolk.sub %x, %maxima : f32[rows, 1000]
  %weights = tolk.exp %shifted : f32[rows, 1000]
  %total = tolk.reduce add %weights over [1] : f32[rows]
  %totals = tolk.reindex %total at [d0] : f32[rows, 1000]
  %shares = tolk.div %weights, %totals : f32[rows, 1000]
  tolk.return %shares
}
