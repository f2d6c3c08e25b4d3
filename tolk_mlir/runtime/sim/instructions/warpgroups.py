"""`wgmma`, the asynchronous matrix product of four warps, and `setmaxnreg`.

The product is computed at once. Until it has been waited for, its operands in shared memory may not be
written, nor its registers used by anything but another `wgmma`. A `mov` only passes that condition on: LLVM
copies accumulators between statements of inline assembly, and ptxas removes the copies.

A descriptor names an operand made of *core matrices*, 8 rows of 16 bytes. With W the swizzle's width in bytes
and `leading` and `stride` the descriptor's two offsets, the chunk that holds row `i` of M or N and byte `b`
of K is at

    K-major, no swizzle    i // 8 * stride + i % 8 * 16 + b // 16 * leading
    K-major, swizzled      i // 8 * stride + i % 8 * W + b

and when transposed, the chunk that holds row `k` of K and byte `b` of M or N is at

    no swizzle             k // 8 * leading + k % 8 * 16 + b // 16 * stride
    swizzled               k // 8 * stride + k % 8 * W + b // W * leading + b % W
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from tolk_mlir.runtime.sim import ordering
from tolk_mlir.runtime.sim.decoding import Decoder, Step, effect, immediate, listed
from tolk_mlir.runtime.sim.hazards import Hazard, Kind, Refusal
from tolk_mlir.runtime.sim.instructions.accesses import Groups
from tolk_mlir.runtime.sim.instructions.bulk import swizzled
from tolk_mlir.runtime.sim.instructions.matrices import accumulate, elements, operand_matrix
from tolk_mlir.runtime.sim.numbers import TYPES, Array
from tolk_mlir.runtime.sim.state import Lanes, State
from tolk_mlir.runtime.sim.syntax import Instruction, Register, registers_of

_WRITTEN_UNTIL, _READ_UNTIL, _CHANGED_IN = range(3)


class _Products(Groups):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        warps = state.size // 32
        self.fences = np.zeros(warps, np.int64)
        self.status = np.zeros((len(state.registers), 3, warps), np.int32)
        """For each register and warp: how many groups must retire before wgmma has written it and has read
        it, and how many fences there had been when something else changed it."""


@lru_cache(64)
def _chunks(layout: int, rows: int, transposed: bool) -> tuple[Array, int]:
    """The offsets of an operand's chunks before the swizzle, and the swizzle's width, from a descriptor."""
    leading, stride = (layout >> 16 & 0x3FFF) << 4, (layout >> 32 & 0x3FFF) << 4
    width = (0, 128, 64, 32)[layout >> 62]
    if layout >> 49 & 7:
        raise Hazard(Kind.ILLEGAL, "the simulator does not know descriptors with a base offset")
    row, byte = (
        np.arange(16 if transposed else rows)[:, None],
        np.arange(0, 2 * rows if transposed else 32, 16),
    )
    if width:
        offsets = row // 8 * stride + row % 8 * width + byte // width * leading + byte % width
    else:
        down, across = (leading, stride) if transposed else (stride, leading)
        offsets = row // 8 * down + row % 8 * 16 + byte // 16 * across
    return offsets.reshape(-1), width


def _shared_operand(
    state: State,
    lanes: Lanes,
    instruction: Instruction,
    descriptors: Array,
    rows: int,
    name: str,
    transposed: bool,
) -> Array:
    """[warpgroups, rows, K]."""
    descriptors = descriptors.reshape(-1, 128)
    if (descriptors != descriptors[:, :1]).any():
        raise Hazard(Kind.DIVERGENCE, "the threads of a warpgroup have different descriptors")
    addresses = []
    for descriptor in descriptors[:, 0].tolist():
        relative, width = _chunks(descriptor & ~0xFFFF, rows, transposed)
        addresses.append(swizzled(relative + ((descriptor & 0x3FFF) << 4), width))
    leaders = lanes.threads[::128]
    offsets = state.shared_offsets(np.concatenate(addresses), leaders.repeat(2 * rows), 16)
    stamps = state.stamps(leaders, instruction, ordering.WARPGROUP)
    state.shared.check_readable(state.order, offsets, 16, stamps.repeat(2 * rows), proxy=True)
    hold = state.shared.hold(offsets.reshape(len(leaders), -1), stamps)
    state.part(_Products).add(leaders, partial(state.shared.let_go, state.order, hold))
    values = elements(state.shared.units(16)[offsets >> 4], name)
    return values.reshape(len(leaders), 16, rows).mT if transposed else values.reshape(len(leaders), rows, -1)


_PRODUCT = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)"


@effect(rf"{_PRODUCT}k16()\.(f32|f16)\.(f16)\.(f16)", together=4, since=90)
@effect(rf"{_PRODUCT}k16()\.(f32)\.(bf16)\.(bf16)", together=4, since=90)
@effect(rf"{_PRODUCT}k8()\.(f32)\.(tf32)\.(tf32)", together=4, since=90)
@effect(rf"{_PRODUCT}k32()\.(f32|f16)\.(e4m3|e5m2)\.(e4m3|e5m2)", together=4, since=90)
@effect(rf"{_PRODUCT}k32(\.satfinite)?\.(s32)\.([su]8)\.([su]8)", together=4, since=90)
def _multiply(
    decoder: Decoder,
    instruction: Instruction,
    n: str,
    saturate: str | None,
    result: str,
    left: str,
    right: str,
) -> Step:
    columns = int(n)
    sums, a, b, keep, *options = instruction.operands
    in_registers = isinstance(a, list)
    scales, flips = [immediate(item) for item in options[:2]], [immediate(item) for item in options[2:]]
    if (
        columns not in range(8, 257, 8)
        or len(listed(sums)) * 8 != columns * TYPES[result].itemsize
        or len(listed(a)) != (4 if in_registers else 1)
        or len(scales) != (0 if result == "s32" else 2)
        or len(flips) != (2 - in_registers if TYPES[left].itemsize == 2 else 0)
        or not set(scales) <= {1, -1}
    ):
        raise Refusal("its operands do not suit its shape and types")
    flip_a, flip_b = map(bool, [0, 0, *flips][-2:])
    sign = int(np.prod(scales))
    gather, scatter = decoder.sources(sums, "b32"), decoder.targets(sums, "b32")
    source_a, source_b = decoder.sources(a, "b32" if in_registers else "u64"), decoder.sources(b, "u64")
    keeps = decoder.source(keep, "pred")
    written, read = (
        [register.slot for register in registers_of(item)] for item in (sums, a if in_registers else [])
    )

    def step(state: State, lanes: Lanes) -> None:
        lanes.require_whole(4)
        if state.launch.counters:
            state.launch.counters.tensor_core_instructions += lanes.count // 32
        products, warps = state.part(_Products), lanes.warps
        status = products.status[written + read][:, :, warps]
        if (status[:, _CHANGED_IN] >= products.fences[warps]).any():
            raise Hazard(Kind.ACCUMULATOR, "it needs a wgmma.fence after its registers were last written")
        if (status[len(written) :, _WRITTEN_UNTIL] > products.retired[warps * 32]).any():
            raise Hazard(Kind.ACCUMULATOR, "its A operand is the result of a wgmma that may be in flight")
        for slots, field in ((written, _WRITTEN_UNTIL), (read, _READ_UNTIL)):
            products.status[np.array(slots, int)[:, None], field, warps] = products.committed[warps * 32] + 1
        if in_registers:
            matrix_a = operand_matrix(source_a(state, lanes), left, 16).reshape(len(warps) // 4, 64, -1)
        else:
            matrix_a = _shared_operand(state, lanes, instruction, source_a(state, lanes), 64, left, flip_a)
        matrix_b = _shared_operand(state, lanes, instruction, source_b(state, lanes), columns, right, flip_b)
        product = (sign * matrix_a @ matrix_b.mT).reshape(-1, 16, columns)
        old = gather(state, lanes) * lanes.take(keeps(state))[:, None]
        scatter(state, lanes, accumulate(product, old, result, saturate=bool(saturate)))

    return step


@effect(r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned", together=4, since=90)
def _synchronise(decoder: Decoder, instruction: Instruction, action: str) -> Step:
    keep = immediate(instruction.operands[0]) if action == "wait_group" else 0

    def step(state: State, lanes: Lanes) -> None:
        lanes.require_whole(4)
        products = state.part(_Products)
        if action == "fence":
            products.fences[lanes.warps] += 1
        elif action == "commit_group":
            products.commit(lanes)
        else:
            products.wait(lanes, keep)

    return step


@effect(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", together=4, since=90)
def _set_register_limit(decoder: Decoder, instruction: Instruction) -> Step:
    if immediate(instruction.operands[0]) not in range(24, 257, 8):
        raise Refusal("the count must be a multiple of 8 from 24 to 256")
    return lambda state, lanes: lanes.require_whole(4)


def _plain_move(instruction: Instruction) -> tuple[int, int] | None:
    match instruction.operands:
        case [Register(slot=target), Register(slot=origin)] if instruction.opcode.startswith("mov."):
            return target, origin
    return None


def accumulator_watch(code: Sequence[Instruction]) -> Callable[[Instruction, Step], Step]:
    """A wrapper for steps, which checks those that touch a register that a wgmma may be using."""
    pending = [
        register.slot
        for instruction in code
        if instruction.opcode.startswith("wgmma.mma")
        for operand in instruction.operands
        if isinstance(operand, list)
        for register in registers_of(operand)
    ]
    if not pending:
        return lambda instruction, step: step
    linked, watched = defaultdict(list), set()
    for target, origin in filter(None, map(_plain_move, code)):
        linked[target].append(origin)
        linked[origin].append(target)
    while pending:
        if (slot := pending.pop()) not in watched:
            watched.add(slot)
            pending += linked[slot]

    def watch(instruction: Instruction, step: Step) -> Step:
        touched = [
            register.slot for register in registers_of(instruction.operands) if register.slot in watched
        ]
        if not touched or instruction.opcode.startswith("wgmma"):
            return step
        move, first = _plain_move(instruction), instruction.operands[0]
        changed = [register.slot for register in registers_of(first) if register.slot in watched]
        # A constant is free to be made earlier, and ptxas does so.
        constant = instruction.opcode.startswith("mov.") and isinstance(instruction.operands[1], str)

        def checked(state: State, lanes: Lanes) -> None:
            products, warps = state.part(_Products), lanes.warps
            status, retired = products.status, products.retired[warps * 32]
            if move or constant:
                status[changed[0]][:, warps] = status[move[1]][:, warps] if move else 0
            else:
                for slots, field in ((touched, _WRITTEN_UNTIL), (changed, _READ_UNTIL)):
                    if any((status[slot, field, warps] > retired).any() for slot in slots):
                        raise Hazard(Kind.ACCUMULATOR, "it uses a register of a wgmma that may be in flight")
                for slot in changed:
                    status[slot, _CHANGED_IN, warps] = products.fences[warps]
            step(state, lanes)

        return checked

    return watch
