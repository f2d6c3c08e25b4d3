// RUN: tolk-opt %s --emit llvm --target sm_90a | tolk-opt - | filecheck %s
// RUN: tolk-opt %s --emit asm --target sm_90a | filecheck %s --check-prefix PTX

// CHECK: llvm.func @product
// CHECK: nvvm.mbarrier.init
// CHECK: nvvm.tensor.load
// CHECK: nvvm.wgmma.fence
// CHECK-COUNT-4: nvvm.wgmma "n64.f16.kn"
// CHECK-NEXT: llvm.extractvalue
// CHECK: nvvm.wgmma.wait "0"
// CHECK: nvvm.stmatrix
// CHECK: nvvm.tensor.store

// PTX: .target sm_90a
// PTX-COUNT-3: .param .align 64 .b8
// PTX: .reqntid 256
// PTX: wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
kernel.func @product(%x: in f16[64, 256], %w: in f16[256, 64], %y: out f16[64, 64]) axes (i < 64, j < 64, k < 256) schedule [
  tile(i, warp 4, register 2, lane 8 by 4) tile(j, register 8, lane 4, vector 2) tile(k, register 64) block(k, 64) parallel(i, j)
  stage(left, i register 4 warp 4 lane 4 by 8, k lane 8 vector 8) stage(right, j lane 8 vector 8, k register 4 warp 4 lane 4 by 8)
  mma(wgmma_f16) pipeline(3, tma)
] {
  %left = kernel.load %x[256*i + k] : f16<i, k>
  %right = kernel.load %w[64*k + j] : f16<j, k>
  %sum = kernel.contract %left, %right over (k) : f32<i, j>
  %narrow = kernel.apply cast %sum : f16<i, j>
  kernel.store %narrow to %y[64*i + j]
}
