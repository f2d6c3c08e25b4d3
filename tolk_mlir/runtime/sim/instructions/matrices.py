"""`ldmatrix`, `stmatrix` and `mma.sync`.

Every fragment is made of one building block, eight rows of 16 bytes, of which lane `4 * row + j` holds bytes
`4 * j` to `4 * j + 3` of `row` in one register. An operand's registers go down its rows first, then along K;
B is held transposed. Products are summed in f64 and rounded once, where the hardware truncates.
"""

from __future__ import annotations

import numpy as np

from tolk_mlir.runtime.sim import ordering
from tolk_mlir.runtime.sim.decoding import Decoder, Step, effect, listed
from tolk_mlir.runtime.sim.hazards import Refusal
from tolk_mlir.runtime.sim.memory import UNITS
from tolk_mlir.runtime.sim.numbers import TYPES, Array, canonical, wide
from tolk_mlir.runtime.sim.state import Lanes, State
from tolk_mlir.runtime.sim.syntax import Instruction

_MATRIX = r"matrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?(?:\.(shared)(?:::cta)?)?\.b16"


@effect(rf"(ld){_MATRIX}", together=1)
@effect(rf"(st){_MATRIX}", together=1, since=90)
def _move_matrices(
    decoder: Decoder,
    instruction: Instruction,
    direction: str,
    number: str,
    transposed: str | None,
    space: str | None,
) -> Step:
    count, loads = int(number), direction == "ld"
    registers, operand = instruction.operands if loads else instruction.operands[::-1]
    if len(listed(registers)) != count:
        raise Refusal(f"it takes {count} registers")
    address = decoder.address(operand)
    scatter = decoder.targets(registers, "b32") if loads else None
    gather = decoder.sources(registers, "b32")
    # Where each 16-bit element of a warp's registers lies among its rows.
    places: Array = np.arange(count * 64).reshape(count, 8, 8)
    places = (
        (places.swapaxes(1, 2) if transposed else places).reshape(count, 32, 2).swapaxes(0, 1).reshape(-1)
    )

    def step(state: State, lanes: Lanes) -> None:
        lanes.require_whole()
        threads, addresses = (
            item.reshape(-1, 32)[:, : 8 * count].reshape(-1)
            for item in (lanes.threads, lanes.take(address(state)))
        )
        stamps = state.stamps(threads, instruction, ordering.WHOLE_WARP)
        if scatter:
            rows = state.load(space, addresses, threads, 16, stamps)
            scatter(state, lanes, rows.view(np.uint16).reshape(-1, count * 64).take(places, 1))
        else:
            rows = gather(state, lanes).view(np.uint16).reshape(-1, count * 64).take(np.argsort(places), 1)
            state.store(space, addresses, threads, rows.reshape(-1).view(UNITS[16]), stamps)

    return step


def elements(words: Array, name: str) -> Array:
    """The values packed in `words`, as f64."""
    return wide((words.view(np.uint32) & 0xFFFFE000 if name == "tf32" else words).view(TYPES[name]))


def operand_matrix(registers: Array, name: str, rows: int) -> Array:
    """[threads, registers] to [warps, rows, K]."""
    down = rows // 8
    blocks = registers.reshape(-1, 8, 4, registers.shape[1] // down, down).transpose(0, 4, 1, 3, 2)
    return elements(np.ascontiguousarray(blocks), name).reshape(len(blocks), rows, -1)


def accumulate(product: Array, registers: Array | None, name: str, *, saturate: bool = False) -> Array:
    """Add [warps, rows, N] to accumulators, in which a lane has two neighbours from each 8 x 8 block."""
    warps, rows, columns = product.shape
    total = (
        product.reshape(warps, rows // 8, 8, columns // 8, 4, 2)
        .transpose(0, 2, 4, 3, 1, 5)
        .reshape(warps * 32, -1)
    )
    if registers is not None:
        total = total + registers.view(TYPES[name])
    if name == "s32":
        return (np.clip(total, -(2**31), 2**31 - 1) if saturate else total).astype(np.int64).astype(np.int32)
    return canonical(total.astype(TYPES[name]).reshape(-1))


_MMA = r"mma\.sync\.aligned"


@effect(rf"{_MMA}\.m(16)n8k(8|16)\.row\.col()\.(f32|f16)\.(f16)\.(f16)\.\4", together=1)
@effect(rf"{_MMA}\.m(16)n8k(8|16)\.row\.col()\.(f32)\.(bf16)\.(bf16)\.f32", together=1)
@effect(rf"{_MMA}\.m(16)n8k(4|8)\.row\.col()\.(f32)\.(tf32)\.(tf32)\.f32", together=1)
@effect(rf"{_MMA}\.m(16)n8k(32)\.row\.col()\.(f32)\.(e4m3|e5m2)\.(e4m3|e5m2)\.f32", together=1, since=89)
@effect(
    rf"{_MMA}\.m(16|8(?=n8k16))n8k(16|32)\.row\.col(\.satfinite)?\.(s32)\.([su]8)\.([su]8)\.s32", together=1
)
@effect(rf"{_MMA}\.m(8)n8k(4)\.row\.col()\.(f64)\.(f64)\.(f64)\.f64", together=1)
@effect(rf"{_MMA}\.m(16)n8k(4|8|16)\.row\.col()\.(f64)\.(f64)\.(f64)\.f64", together=1, since=90)
def _multiply(
    decoder: Decoder,
    instruction: Instruction,
    m: str,
    k: str,
    saturate: str | None,
    result: str,
    left: str,
    right: str,
) -> Step:
    rows, depth = int(m), int(k) * TYPES[left].itemsize
    sums = rows * 8 * TYPES[result].itemsize
    bits = 64 if result == "f64" else 32
    held = [32 * bits // 8 * len(listed(item)) for item in instruction.operands]
    if held != [sums, rows * depth, 8 * depth, sums]:
        raise Refusal("a fragment has the wrong number of registers")
    scatter = decoder.targets(instruction.operands[0], f"b{bits}")
    a, b, c = (decoder.sources(operand, f"b{bits}") for operand in instruction.operands[1:])

    def step(state: State, lanes: Lanes) -> None:
        lanes.require_whole()
        if state.launch.counters:
            state.launch.counters.tensor_core_instructions += lanes.count // 32
        product = operand_matrix(a(state, lanes), left, rows) @ operand_matrix(b(state, lanes), right, 8).mT
        scatter(state, lanes, accumulate(product, c(state, lanes), result, saturate=bool(saturate)))

    return step
