"""The simulator against a real GPU, bit for bit, on each exact scalar instruction."""

from itertools import product

import gpu_programs as programs
import numpy as np
import pytest
from test_sim_numbers import FORMATS, awkward

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.artifact.program import Buffer, Storage
from tolk_mlir.outcome import CauseAt
from tolk_mlir.runtime import get_device
from tolk_mlir.runtime.sim.decoding import look_up
from tolk_mlir.runtime.sim.numbers import TYPES, bits_of

COUNT = 512
PATTERNS = """
    add|sub|mul|div|fma|sqrt|rcp . rn|rz|rm|rp . f32
    add|mul|div|fma|sqrt . rn . f64
    add|mul|fma . rn . f16|f16x2
    fma . rn . bf16|bf16x2
    min|max|min.NaN|max.NaN . f32|f16|bf16x2
    setp . lt|ne|neu|geu|nan . f32|f64|f16
    cvt . rn|rz|rm|rp . f16.f32|f32.f64|f16.f64|f32.s64|f32.u32|f16.s32
    cvt . rn.bf16.f32|rz.bf16.f32|rn.bf16x2.f32|rn.f16x2.f32|f32.f16|f64.f32|sat.f32.f32|rn.f64.u64
    cvt . rni|rzi|rmi . s32|u32|s64|u64|s16|u8 . f32|f64
    cvt . rni|rzi|rpi . f32.f32|f64.f64|f16.f16
    cvt . s32.s8|u64.s16|u16.u32|sat.u8.s32|sat.s16.u64
    mul.hi|mad.lo|min|shr . s16|u32|s32|u64|s64
    mul.wide|mad.wide . s16|u32|s32
    bfe . s32|u32
    shf . l|r . wrap|clamp . b32
    shl|popc|clz|brev . b32|b64
    prmt|bfi|bmsk.wrap|bmsk.clamp . b32
    szext . wrap|clamp . s32|u32
    dp4a . s32|u32 . s32|u32
"""
OPCODES = [
    ".".join(parts)
    for line in PATTERNS.strip().splitlines()
    for parts in product(*(choices.strip().split("|") for choices in line.split(" . ")))
]


def operand(name, seed):
    random, dtype = np.random.default_rng(seed), TYPES[name]
    values = np.frombuffer(random.bytes(COUNT * dtype.itemsize), dtype).copy()
    if name in FORMATS:
        values[:256] = awkward(name, seed, 256)
        values[:64] = random.choice([0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -2.5, 300], 64)
    else:
        values[seed * 64 :][:256] = random.integers(0, 70, 256)
    return values.view(f"u{dtype.itemsize}")


def every_opcode():
    """A program with a row of results for each opcode, and its argument."""
    get_device("sim:sm_80")
    lines, rows = ["mad.lo.u64 %a, %i, 8, %a; mad.lo.u64 %c, %i, 8, %c;"], []
    for at, opcode in enumerate(OPCODES):
        meaning = look_up(opcode)[1]
        widths = [bits_of(TYPES[name]) for name in (meaning.result, *meaning.sources)]
        lines.append("{")
        lines += [
            f".reg .{'pred' if bits == 1 else f'b{max(bits, 16)}'} v{k};" for k, bits in enumerate(widths)
        ]
        for k, name in enumerate(meaning.sources, 1):
            lines.append(f"ld.global.b{max(widths[k], 16)} v{k}, [%a+{8 * COUNT * len(rows)}];")
            rows.append(operand(name, k).astype(np.uint64))
        lines.append(f"{opcode} {', '.join(f'v{k}' for k in range(len(widths)))};")
        lines.append("selp.u64 %d, 1, 0, v0;" if widths[0] == 1 else f"cvt.u64.u{widths[0]} %d, v0;")
        lines.append(f"st.global.b64 [%c+{8 * COUNT * at}], %d; }}")
    buffers = [
        Buffer("operands", DType.U64, (Index.of(len(rows)), programs.N), Storage.INPUT),
        Buffer("results", DType.U64, (Index.of(len(OPCODES)), programs.N), Storage.OUTPUT),
    ]
    return programs.program(
        buffers, (programs.kernel("every", "\n".join(lines)),), [((0, 0, 1), 1)]
    ), np.stack(rows)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_exact_instruction():
    try:
        gpu = get_device("cuda")
    except CauseAt as error:
        pytest.skip(str(error))
    program, operands = every_opcode()
    simulated, real = (device.load(program)(operands)[0] for device in (get_device("sim:sm_80"), gpu))
    wrong, row = [], 0
    for opcode, ours, theirs in zip(OPCODES, simulated, real, strict=True):
        meaning = look_up(opcode)[1]
        differs, first, row = ours != theirs, row, row + len(meaning.sources)
        if meaning.result == "f64":  # PTX does not say which NaN.
            differs &= ~(np.isnan(ours.view(float)) & np.isnan(theirs.view(float)))
        for at in np.flatnonzero(differs)[:1]:
            given = " ".join(f"{value:x}" for value in operands[first:row, at])
            wrong.append(
                f"{opcode} {given}: simulated {ours[at]:x}, real {theirs[at]:x} ({differs.sum()} differ)"
            )
    assert not wrong, "\n".join(wrong)
