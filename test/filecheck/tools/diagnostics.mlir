// RUN: tolk-opt %s --split-input-file --verify-diagnostics
// RUN: not tolk-opt %s --split-input-file 2>&1 | filecheck %s

tolk.func @shapes(%x: f32[4], %y: f32[5]) {
  // CHECK:      diagnostics.mlir:9:8: error: 'tolk.add' op
  // CHECK-NEXT: %z = tolk.add %x, %y : f32[4]
  // CHECK-NEXT: ^
  // expected-error @below {{differ in shape}}
  %z = tolk.add %x, %y : f32[4]
  tolk.return %z
}

// -----

tolk.func @unknown(%x: f32[4]) {
  // CHECK: diagnostics.mlir:17:{{[0-9]+}}: error: Operation tolk.frobnicate is not registered
  %z = tolk.frobnicate %x : f32[4] // expected-error-re {{tolk.\w+ is not registered}}
}

// -----

func.func @too_early() -> i32 {
  // expected-error @+1 {{operand #0 is not defined before this use}}
  %sum = arith.addi %one, %one : i32
  %one = arith.constant 1 : i32
  func.return %sum : i32
}
