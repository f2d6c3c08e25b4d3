// A transformer's feed-forward block: x + gelu(x @ up) @ down, where gelu(h) = h * (1 + erf(h / sqrt(2))) / 2.

tolk.func @mlp(%x: f32[128, 384], %up: f32[384, 1536], %down: f32[1536, 384]) {
  %hidden = tolk.contract %x, %up as (i, k), (k, j) -> (i, j) : f32[128, 1536]
  %root = tolk.constant 1.4142135623730951 : f32[128, 1536]
  %scaled = tolk.div %hidden, %root : f32[128, 1536]
  %erf = tolk.erf %scaled : f32[128, 1536]
  %one = tolk.constant 1.0 : f32[128, 1536]
  %gate = tolk.add %erf, %one : f32[128, 1536]
  %gated = tolk.mul %hidden, %gate : f32[128, 1536]
  %two = tolk.constant 2.0 : f32[128, 1536]
  %gelu = tolk.div %gated, %two : f32[128, 1536]
  %update = tolk.contract %gelu, %down as (i, k), (k, j) -> (i, j) : f32[128, 384]
  %y = tolk.add %x, %update : f32[128, 384]
  tolk.return %y
}
