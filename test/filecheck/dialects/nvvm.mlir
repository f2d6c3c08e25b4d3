// RUN: tolk-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: nvvm.ldmatrix "x2.trans"(%address) : (i32) -> !llvm.struct<(i32, i32)>
llvm.func @valid(%address: i32) {
  %pair = nvvm.ldmatrix "x2.trans"(%address) : (i32) -> !llvm.struct<(i32, i32)>
  nvvm.cp.async.commit ""() : () -> ()
  llvm.return
}

// -----

llvm.func @unknown_form(%address: i32) {
  // expected-error @+1 {{has no form}}
  %word = nvvm.ldmatrix "x1; trap"(%address) : (i32) -> i32
  llvm.return
}

// -----

llvm.func @wrong_operand(%address: i64) {
  // expected-error @+1 {{must have the constraints 'r'}}
  %word = nvvm.ldmatrix "x1"(%address) : (i64) -> i32
  llvm.return
}
