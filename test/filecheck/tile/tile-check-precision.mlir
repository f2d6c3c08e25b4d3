// RUN: tolk-opt %s -p tile-check-precision --split-input-file --verify-diagnostics | filecheck %s

// CHECK: @rounded
tile.func @rounded(%y: out f32[]) {
  %x = tile.constant 1.5 : f32
  %e = tile.apply exp %x : f32 loc("e"("exp bf16 -> [compute f32] -> bf16"))
  %narrow = tile.apply cast %e : bf16 loc("e"("exp bf16 -> [compute f32] -> bf16"))
  %wide = tile.apply cast %narrow : f32
  %s = tile.apply sin %wide : f32 loc("s"("sin bf16 -> [compute f32] -> f32"))
  tile.store %s to %y[0]
}

// -----

// expected-error @below {{s in @dropped, cpu.vector: in[0]: required bf16, observed f32}}
tile.func @dropped(%y: out f32[]) {
  %x = tile.constant 1.5 : f32
  %e = tile.apply exp %x : f32 loc("e"("exp bf16 -> [compute f32] -> bf16"))
  %s = tile.apply sin %e : f32 loc("s"("sin bf16 -> [compute f32] -> f32"))
  tile.store %s to %y[0]
}

// -----

// expected-error @below {{e in @widened, cpu.vector: compute: required f32, observed f64}}
tile.func @widened(%y: out f64[]) {
  %x = tile.constant 1.5 : f64
  %e = tile.apply exp %x : f64 loc("e"("exp f32 -> [compute f32] -> f32"))
  tile.store %e to %y[0]
}
