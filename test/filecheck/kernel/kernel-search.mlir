// On the simulator the search counts accesses, so what it finds is the same on every machine.
// RUN: tolk-opt %s --target sm_80 --set PARALLEL=0 --set CACHELEVEL=0 -p 'kernel-search{device="sim:sm_80" width=1},kernel-schedule{optimize=false}' | filecheck %s
// RUN: tolk-opt %s -p 'kernel-set-schedules{schedules="copy [block(i, 8) parallel(i)]"}' | filecheck %s --check-prefix=SET

// From one thread for each element, it gets to whole warps.
kernel.func @copy(%x: in f32[2048], %y: out f32[2048]) axes (i < 2048) {
  %value = kernel.load %x[i] : f32<i>
  kernel.store %value to %y[i]
}
// CHECK: @copy({{.*}}) axes (i < 2048) schedule [tile(i, {{.*}}lane
// SET:   @copy({{.*}}) axes (i < 2048) schedule [block(i, 8) parallel(i)] {
