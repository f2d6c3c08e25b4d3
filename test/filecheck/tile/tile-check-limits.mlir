// RUN: tolk-opt %s -p tile-check-limits --target sm_90a | filecheck %s
// RUN: not tolk-opt %s -p tile-check-limits --target sm_89 2>&1 | filecheck %s --check-prefix SMALLER

// CHECK: tile.func @roomy
// SMALLER: @roomy needs 131072 of workgroup memory, and sm_89 allows 101376
tile.func @roomy() dims (t = [warp 32, lane 32]) {
  %ring = tile.matrix : scratch f16[512, 128]
}
