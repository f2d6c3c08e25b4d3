"""The tensor memory accelerator: copies of a box between global and shared memory, and the proxy fence.

A load moves its bytes at once, stamped so that only those who have waited on its mbarrier may touch them. A
store holds its source until `cp.async.bulk.wait_group`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tolk_mlir.runtime.sim import memory, ordering
from tolk_mlir.runtime.sim.decoding import Decoder, Step, effect, immediate, look_up
from tolk_mlir.runtime.sim.hazards import Hazard, Kind, Refusal
from tolk_mlir.runtime.sim.instructions import mbarriers
from tolk_mlir.runtime.sim.instructions.accesses import Groups, no_effect
from tolk_mlir.runtime.sim.memory import UNITS, Region
from tolk_mlir.runtime.sim.numbers import Array
from tolk_mlir.runtime.sim.state import RANK_SHIFT, Lanes, State
from tolk_mlir.runtime.sim.syntax import Address, Instruction, Operand
from tolk_mlir.runtime.sim.tensor_maps import TensorMap


def swizzled(addresses: Array, width: int) -> Array:
    """The 16-byte chunks of each `width` bytes trade places by the number of their 128-byte line."""
    moved: Array = addresses ^ (addresses >> 7 & max(width // 16 - 1, 0)) << 4
    return moved


class _Box:
    """One thread's box, as chunks of 16 bytes in the order that they have in shared memory before the
    swizzle."""

    def __init__(self, state: State, thread: Array, map_address: int, corner: list[int]) -> None:
        if map_address % 64:
            raise Hazard(Kind.MISALIGNED, "a tensor map must be aligned to 64 bytes")
        if map_address >> memory.WINDOW_BITS in (memory.LOCAL_WINDOW, memory.SHARED_WINDOW):
            raise Hazard(Kind.ILLEGAL, "a tensor map must be a grid constant, or in global memory")
        readers = thread.repeat(8)
        data = state.load(None, map_address + 16 * np.arange(8), readers, 16, state.agent[readers])
        self.map = described = TensorMap.decode(data.tobytes())
        if len(corner) != len(described.box):
            raise Hazard(Kind.ILLEGAL, f"the tensor map has {len(described.box)} dimensions")
        if corner[0] * described.itemsize % 16:
            raise Hazard(Kind.MISALIGNED, f"a box cannot start at element {corner[0]} of a row")
        self.corner = corner
        self.region, start = state.launch.memory.find(described.address)
        column = corner[0] * described.itemsize + np.arange(0, described.box[0] * described.itemsize, 16)
        offsets = start + column
        inside = np.clip(described.extents[0] * described.itemsize - column, 0, 16) * (column >= 0)
        for first, length, extent, stride in zip(
            corner[1:], described.box[1:], described.extents[1:], described.strides, strict=True
        ):
            position = np.arange(first, first + length)[:, None]
            offsets = (position * stride + offsets).reshape(-1)
            inside = (((position >= 0) & (position < extent)) * inside).reshape(-1)
        self.offsets, self.inside = offsets, inside
        self.bytes = math.prod(described.box) * described.itemsize

    def in_shared(self, state: State, thread: Array, address: int) -> Array:
        if address % 128:
            raise Hazard(Kind.MISALIGNED, "a box in shared memory must be aligned to 128 bytes")
        addresses = swizzled(address + np.arange(0, self.bytes, 16), self.map.swizzle)
        return state.shared_offsets(addresses, thread.repeat(len(addresses)), 16)

    def in_global(self) -> Iterator[tuple[int, Array, Array]]:
        """What lies inside the tensor: a unit's size, the units' offsets, and their places in the box."""
        whole, size = np.flatnonzero(self.inside == 16), self.map.itemsize
        cut = np.flatnonzero(self.inside % 16)
        chunk, element = np.nonzero(np.arange(0, 16, size) < self.inside[cut, None])
        for unit, offsets, places in (
            (16, self.offsets[whole], whole),
            (size, self.offsets[cut[chunk]] + element * size, cut[chunk] * (16 // size) + element),
        ):
            if len(offsets):
                memory.check_range(self.region.name, offsets, unit, 0, len(self.region.data))
                yield unit, offsets, places


def _boxes(decoder: Decoder, operand: Operand, rank: str) -> Callable[[State, Lanes], Iterator[_Box]]:
    if not isinstance(operand, Address) or len(operand.coordinates) != int(rank):
        raise Refusal(f"a tensor map and {rank} coordinates are expected")
    address, corners = decoder.address(operand), decoder.sources(operand.coordinates, "s32")

    def boxes(state: State, lanes: Lanes) -> Iterator[_Box]:
        for thread, at, corner in zip(
            lanes.threads, lanes.take(address(state)), corners(state, lanes), strict=True
        ):
            yield _Box(state, np.array([thread]), int(at), corner.tolist())

    return boxes


_TENSOR = r"cp\.async\.bulk\.tensor\.([1-5])d"


@effect(
    rf"{_TENSOR}\.shared::(?:cluster|cta)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes(\.multicast::cluster)?",
    since=90,
)
def _load(decoder: Decoder, instruction: Instruction, rank: str, multicast: str | None) -> Step:
    target, tensor, signal, receivers = instruction.operands + ["0"] * (not multicast)
    destination, barrier_address = decoder.address(target), decoder.address(signal)
    boxes, mask = _boxes(decoder, tensor, rank), decoder.source(receivers, "u16")

    def step(state: State, lanes: Lanes) -> None:
        operands = np.stack([lanes.take(source(state)) for source in (destination, barrier_address, mask)], 1)
        for thread, box, (address, signal, ranks) in zip(
            lanes.threads[:, None], boxes(state, lanes), operands.tolist(), strict=True
        ):
            stamp, values = state.stamps(thread, instruction), np.zeros(box.bytes // 16, UNITS[16])
            for size, offsets, places in box.in_global():
                values.view(UNITS[size])[places] = box.region.read(
                    state.order, offsets, size, stamp.repeat(len(offsets))
                )
            if box.map.rounds:
                singles = values.view(np.float32)
                singles.view(np.uint32)[:] = look_up("cvt.rn.tf32.f32")[1].function(singles).view(np.uint32)
            stamps, own = stamp.repeat(len(values)), (1 << RANK_SHIFT) - 1
            for tag in [bit + 1 << RANK_SHIFT for bit in range(16) if ranks >> bit & 1] if multicast else [0]:
                to, at = (item & own | tag if multicast else item for item in (address, signal))
                ((barrier, _),) = mbarriers.used(state, np.array([at]), thread)
                left = ordering.with_lane(barrier.agent(stamps), ordering.WHOLE_WARP)
                state.shared.write(state.order, box.in_shared(state, thread, to), values, stamps, left)
                barrier.update(state, 0, -box.bytes)

    return step


class _StoreReads(Groups):
    """Stores that may still be reading shared memory."""


class _StoreWrites(Groups):
    """Stores that may still be writing global memory."""


@effect(rf"{_TENSOR}\.global\.shared::cta(?:\.tile)?\.bulk_group", since=90)
def _store(decoder: Decoder, instruction: Instruction, rank: str) -> Step:
    tensor, origin = instruction.operands
    boxes, source = _boxes(decoder, tensor, rank), decoder.address(origin)

    def finish_write(
        state: State, region: Region, offsets: Array, size: int, thread: Array, _: Array
    ) -> None:
        region.restamp(offsets, size, state.stamps(thread, instruction))

    def step(state: State, lanes: Lanes) -> None:
        addresses = lanes.take(source(state)).tolist()
        for thread, box, address in zip(lanes.threads[:, None], boxes(state, lanes), addresses, strict=True):
            if min(box.corner) < 0:
                raise Hazard(Kind.ILLEGAL, f"a stored box cannot start at {box.corner}")
            held, stamp = box.in_shared(state, thread, address), state.stamps(thread, instruction)
            needed = held[box.inside > 0]
            if len(needed):
                state.shared.check_readable(state.order, needed, 16, stamp.repeat(len(needed)), proxy=True)
            hold = state.shared.hold(held[None], stamp)
            state.part(_StoreReads).add(thread, partial(state.shared.let_go, state.order, hold))
            values = state.shared.units(16)[held >> 4]
            for size, offsets, places in box.in_global():
                stamps, part = stamp.repeat(len(offsets)), values.view(UNITS[size])[places]
                box.region.write(state.order, offsets, part, stamps, stamps | ordering.IN_FLIGHT)
                state.part(_StoreWrites).add(
                    thread, partial(finish_write, state, box.region, offsets, size, thread)
                )

    return step


@effect(r"cp\.async\.bulk\.commit_group", since=90)
def _commit(decoder: Decoder, instruction: Instruction) -> Step:
    def step(state: State, lanes: Lanes) -> None:
        state.part(_StoreReads).commit(lanes)
        state.part(_StoreWrites).commit(lanes)

    return step


@effect(r"cp\.async\.bulk\.wait_group(\.read)?", since=90)
def _wait(decoder: Decoder, instruction: Instruction, reads_only: str | None) -> Step:
    keep = immediate(instruction.operands[0])

    def step(state: State, lanes: Lanes) -> None:
        state.part(_StoreReads).wait(lanes, keep)
        if not reads_only:
            state.part(_StoreWrites).wait(lanes, keep)

    return step


def threads_ended(state: State) -> None:
    for work in state.parts[_StoreReads].pending if _StoreReads in state.parts else ():
        if not state.alive.reshape(state.workgroups, -1)[state.workgroup[work.threads]].any():
            raise Hazard(
                Kind.IN_FLIGHT, "a workgroup ends while a bulk store may be reading its shared memory"
            )


@effect(r"fence\.proxy\.async(?:\.global|\.shared::cta|\.shared::cluster)?", since=90)
def _fence(decoder: Decoder, instruction: Instruction) -> Step:
    if instruction.opcode.endswith("global"):
        return no_effect(decoder, instruction)
    return lambda state, lanes: state.order.fence_proxy(lanes.warps)


effect(r"fence\.mbarrier_init\.release\.cluster|prefetch(?:\.param|\.const)?\.tensormap", since=90)(no_effect)
# Launches never overlap here.
effect(r"griddepcontrol\.(?:wait|launch_dependents)", since=90)(no_effect)
