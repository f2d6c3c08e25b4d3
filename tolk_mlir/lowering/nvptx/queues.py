"""How the producer and the other warps of a workgroup keep in step.

Each slot of a queue has two barriers. `full` completes when the producer's copy has landed, and `empty` when
every warp that reads the slot has released it, in both workgroups if the queue is shared. Each thread keeps
its own cursor, and a barrier is waited on by the parity of the lap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tolk_mlir.algebra.layout import WARP_LANES
from tolk_mlir.dialects.staging import CLUSTER, PRODUCER_THREADS
from tolk_mlir.lowering.backend import unsupported
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.nvptx.instructions import emit
from tolk_mlir.lowering.types import I32

if TYPE_CHECKING:
    from tolk_mlir.lowering.nvptx.backend import NvptxBackend

BARRIER_BYTES = 8
_WARPGROUP = 128
_PRODUCER_REGISTERS = 40
_MOST_REGISTERS = 240
_EVERYONE, _FIRST_TURN = 1, 2
"""The numbers of named barriers. That of `tile.barrier` is 0."""


class Queue:
    def __init__(self, backend: NvptxBackend, depth: int, shared: bool, barriers: Value) -> None:
        b = self.b = backend.b
        self.backend, self.depth, self.shared = backend, depth, shared
        self.full, self.empty = barriers, barriers + depth * BARRIER_BYTES
        self._next, self._lap = b.alloca(I32), b.alloca(I32)
        for cell in (self._next, self._lap):
            b.store(b.const(I32, 0), cell)
        self._received: Value | None = None

    @property
    def received(self) -> Value:
        """The slot that was received last."""
        if self._received is None or not self._received.scope.open:
            raise unsupported("queue", "a queue is used where no tile.receive of it comes before")
        return self._received

    def initialize(self) -> None:
        readers = self.backend.workers // WARP_LANES * (CLUSTER if self.shared else 1)
        for first, count in ((self.full, 1), (self.empty, readers)):
            for slot in range(self.depth):
                emit(self.b, "mbarrier.init", "", first + slot * BARRIER_BYTES, count)

    def reserve(self, size: int) -> tuple[Value, Value]:
        """Wait for room. Returns the slot, and the barrier that a copy of `size` bytes is to complete."""
        # A fresh barrier counts as having completed the lap before the first.
        slot = self._advance(self.empty, 1)
        full = self.full + slot * BARRIER_BYTES
        emit(self.b, "mbarrier.expect", "", full, size)
        return slot, full

    def receive(self) -> None:
        self._received = self._advance(self.full, 0)

    def release(self) -> None:
        b, lane = self.b, self.backend.thread & WARP_LANES - 1
        barrier = self.empty + self.received * BARRIER_BYTES
        emit(b, "bar.warp")
        if self.shared:
            (remote,) = emit(b, "mapa", "", barrier, lane & CLUSTER - 1)
            emit(b, "mbarrier.arrive.cluster", "", lane < CLUSTER, remote)
        else:
            emit(b, "mbarrier.arrive", "", b.eq(lane, 0), barrier)

    def _advance(self, barriers: Value, laps_behind: int) -> Value:
        b = self.b
        slot, parity = b.load(I32, self._next), b.load(I32, self._lap)
        emit(b, "mbarrier.wait", "", barriers + slot * BARRIER_BYTES, parity ^ laps_behind)
        wraps = b.eq(slot, self.depth - 1)
        b.store(b.select(wraps, 0, slot + 1), self._next)
        b.store(parity ^ b.convert("zext", wraps, I32), self._lap)
        return slot


def split_roles(backend: NvptxBackend, queues: Sequence[Queue], produce: Callable[[], None]) -> None:
    """Set the barriers up, and send the extra warpgroup off to `produce`, for good."""
    b = backend.b
    if backend.workers % _WARPGROUP:
        raise unsupported("producer", "a function with a producer needs whole warpgroups")
    is_producer = b.eq(backend.thread, backend.workers)
    with b.when(is_producer):
        for queue in queues:
            queue.initialize()
    emit(b, "fence.proxy")
    if backend.clustered:
        emit(b, "mbarrier.fence")
        emit(b, "bar.cluster")
    else:
        emit(b, "bar", "sync", _EVERYONE, backend.threads)

    # Every thread starts with an equal share of the registers. The producer hands most of its share on.
    share = backend.target.workgroup_registers // backend.threads // 8 * 8
    spare = (share - _PRODUCER_REGISTERS) * PRODUCER_THREADS
    raised = min(_MOST_REGISTERS, share + spare // backend.workers // 8 * 8)
    with b.when(backend.warp_number >= backend.workers // WARP_LANES):
        if raised > share:
            emit(b, "setmaxnreg", f"dec.{_PRODUCER_REGISTERS}")
        with b.when(is_producer):
            produce()
        b.ret()
    if raised > share:
        emit(b, "setmaxnreg", f"inc.{raised}")


class Turns:
    """A named barrier for each warpgroup, at which it meets the one before it."""

    def __init__(self, backend: NvptxBackend) -> None:
        self.b, self.group, self.count = backend.b, backend.warp_number >> 2, backend.workers // _WARPGROUP
        if backend.workers % _WARPGROUP or self.count < 2:
            raise unsupported("turns", "it takes two or more whole warpgroups to take turns")
        with self.b.when(self.b.eq(self.group, self.count - 1)):
            self.pass_on()

    def take(self) -> None:
        emit(self.b, "bar", "sync", self.group + _FIRST_TURN, 2 * _WARPGROUP)

    def pass_on(self) -> None:
        following = self.b.select(self.b.eq(self.group, self.count - 1), 0, self.group + 1)
        emit(self.b, "bar", "arrive", following + _FIRST_TURN, 2 * _WARPGROUP)

    def finish(self) -> None:
        with self.b.when(self.b.eq(self.group, 0)):
            self.take()
