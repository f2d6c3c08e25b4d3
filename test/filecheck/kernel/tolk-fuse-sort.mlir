// RUN: tolk-opt %s -p 'tolk-fuse{sort-networks=true}' | filecheck %s
// RUN: tolk-opt %s -p tolk-fuse | filecheck %s --check-prefix MERGE

// Each row is a lane. After runs of eight are sorted, levels 4 and 5 take two passes each.
tolk.func @rows(%x: f32[16, 24]) {
  %sorted, %order = tolk.sort %x ties any : f32[16, 24], i64[16, 24]
  tolk.return %sorted
}
// CHECK:      %keys = kernel.alloc : i32[1, 32, 16]
// CHECK:      kernel.launch {{.*}}(%keys) repeat 4
// CHECK-NOT:  kernel.serial

// MERGE:      %keys = kernel.alloc : f32[2, 16, 24]
// MERGE:      kernel.launch {{.*}}(%keys) repeat 5
// MERGE:      kernel.serial
