"""How well a launch used the memory system, counted as NVIDIA's profiler counts it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tolk_mlir.runtime.sim.numbers import Array


@dataclass
class Counters:
    global_requests: int = 0
    """Global accesses, one for each warp that runs an instruction."""
    sectors: int = 0
    """The 32-byte sectors that those touched. A dense warp needs 4 for 4-byte accesses and 16 for 16-byte
    ones."""
    shared_requests: int = 0
    bank_conflicts: int = 0
    """Passes through shared memory beyond the fewest that accesses of those sizes can take."""
    tensor_core_instructions: int = 0
    """`mma` and `wgmma`, one for each warp."""

    @property
    def sectors_per_request(self) -> float:
        return self.sectors / max(self.global_requests, 1)

    def count_global(self, threads: Array, offsets: Array) -> None:
        self.global_requests += len(np.unique(threads >> 5))
        self.sectors += len(np.unique(threads >> 5 << 40 | offsets >> 5))

    def count_shared(self, threads: Array, offsets: Array, size: int) -> None:
        """A pass serves 128 bytes: a whole warp up to 4 bytes each, half at 8 and a quarter at 16."""
        width = max(size, 4)
        slots = 128 // width
        distinct = np.unique(threads // slots << 40 | offsets // width)
        phases, phase = np.unique(distinct >> 40, return_inverse=True)
        depth = np.bincount(phase * slots + distinct % slots, minlength=len(phases) * slots)
        self.shared_requests += len(np.unique(threads >> 5))
        self.bank_conflicts += int(depth.reshape(-1, slots).max(1).sum()) - len(phases)
