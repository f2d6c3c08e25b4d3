// RUN: tolk-opt %s --target x86-64-v4 -p tile-to-llvm | tolk-opt - --target x86-64-v4 --emit llvm | filecheck %s

kernel.program @main(%x: f32[n], %a: f32[4, 4]) {
  %y = kernel.alloc : f32[n]
  %z = kernel.alloc : f32[n]
  %b = kernel.alloc : f32[4, 4]
  kernel.launch @double(%x, %y)
  kernel.launch @double_again(%y, %z)
  kernel.launch @transpose(%a, %b)
  kernel.return %z, %b
}

// The plan stays, and launches one function for two that are the same.
// CHECK:      kernel.target = "x86-64-v4"
// CHECK:      kernel.launch @double(%x, %y)
// CHECK-NEXT: kernel.launch @double(%y, %z)

tile.func @double(%x: in f32[n], %y: out f32[n]) grid (g < (n + 15) floordiv 16) dims (t = [register 2, vector 8]) {
  %in = tile.load %x[16*g + t] where (16*g + t < n) : f32<t>
  %out = tile.apply add %in, %in : f32<t>
  tile.store %out to %y[16*g + t] where (16*g + t < n)
}

tile.func @double_again(%p: in f32[n], %q: out f32[n]) grid (g < (n + 15) floordiv 16) dims (t = [register 2, vector 8]) {
  %in = tile.load %p[16*g + t] where (16*g + t < n) : f32<t>
  %out = tile.apply add %in, %in : f32<t>
  tile.store %out to %q[16*g + t] where (16*g + t < n)
}

// Each op becomes one for each register, and the load and the store share their masks.
// CHECK-LABEL: llvm.func @double(
// CHECK-SAME:  kernel.sizes = #tolk.names<(n)>
// CHECK:       %[[MASK0:.*]] = llvm.icmp "sge" {{.*}} : vector<8xi32>
// CHECK-NEXT:  %[[MASK1:.*]] = llvm.icmp "sge" {{.*}} : vector<8xi32>
// CHECK:       %[[IN0:.*]] = llvm.call_intrinsic "llvm.masked.load"(%{{.*}}, %[[MASK0]],
// CHECK-NEXT:  %[[IN1:.*]] = llvm.call_intrinsic "llvm.masked.load"(%{{.*}}, %[[MASK1]],
// CHECK-NEXT:  %[[OUT0:.*]] = llvm.fadd %[[IN0]], %[[IN0]] : vector<8xf32>
// CHECK-NEXT:  %[[OUT1:.*]] = llvm.fadd %[[IN1]], %[[IN1]] : vector<8xf32>
// CHECK-NOT:   llvm.icmp
// CHECK:       "llvm.masked.store"(%[[OUT0]], %{{.*}}, %[[MASK0]])
// CHECK-NEXT:  "llvm.masked.store"(%[[OUT1]], %{{.*}}, %[[MASK1]])
// CHECK-NOT:   @double_again

tile.func @transpose(%a: in f32[4, 4], %b: out f32[4, 4]) dims (i = [register 4], j = [vector 4]) {
  %v = tile.load %a[4*i + j] where (j < 4) : f32<i, j>
  tile.store %v to %b[8*j + i] where (j < 2) hint streaming
}

// A condition that always holds costs nothing. The store is contiguous along i, so the tile is transposed, and
// the rows that its condition rules out are dropped.
// CHECK-LABEL:   llvm.func @transpose(
// CHECK-COUNT-4: llvm.load {{.*}} -> vector<4xf32>
// CHECK-COUNT-8: llvm.shufflevector
// CHECK-COUNT-2: llvm.store {{.*}}nontemporal
// CHECK-NOT:     llvm.store
// CHECK:         "llvm.x86.sse.sfence"
