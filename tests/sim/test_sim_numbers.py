"""Rounding in the simulator, against exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tolk_mlir.runtime.sim import kernel  # noqa: F401 (it fills the table of opcodes)
from tolk_mlir.runtime.sim.decoding import look_up
from tolk_mlir.runtime.sim.numbers import TYPES

FORMATS = {"f16": (11, 15), "bf16": (8, 127), "f32": (24, 127), "f64": (53, 1023)}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def exactly_rounded(value, name, mode):
    digits, top = FORMATS[name]
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    quantum = Fraction(2) ** (max(exponent, 1 - top) - digits + 1)
    result = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](
        value / quantum
    ) * quantum
    greatest = (2**digits - 1) * Fraction(2) ** (top - digits + 1)
    if abs(result) <= greatest:
        return float(result)
    outward = mode in ("rn", "rp" if value > 0 else "rm")
    return (math.inf if outward else float(greatest)) * (1 if value > 0 else -1)


def awkward(name, seed, count=600):
    """Values with few bits set, whose sums and products fall on or beside ties, at middling and extreme
    sizes."""
    random = np.random.default_rng(seed)
    if name not in FORMATS:
        return (np.uint64(1) << random.integers(0, 64, (count, 4), np.uint64)).sum(1).astype(TYPES[name])
    digits, top = FORMATS[name]
    places = random.choice([1, digits // 2, digits // 2 + 1, digits - 1, *range(digits)], (count, 2))
    fraction = 1 + (random.choice([-1, 0, 1], (count, 2)) * 0.5**places).sum(1) / 2
    scale = random.choice([0, 0, 0, -digits, digits, -2 * digits, top - 1, -top, -top // 2, top // 2], count)
    values = np.ldexp(fraction * random.choice([-1, 1], count), scale + random.integers(-2, 2, count))
    return np.where(
        np.isfinite(values.astype(TYPES[name])) & (values.astype(TYPES[name]) != 0), values, 3
    ).astype(TYPES[name])


EXACT = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
    "cvt": lambda a: a,
}


@pytest.mark.parametrize(
    "opcode",
    [
        *(f"{operation}.rn.{name}" for operation in ("add", "mul", "fma") for name in FORMATS),
        *(f"{operation}.{mode}.f32" for operation in ("sub", "div", "fma") for mode in ("rz", "rm", "rp")),
        *(
            f"cvt.{mode}.{pair}"
            for mode in ("rn", "rz", "rp")
            for pair in (
                "f16.f32",
                "bf16.f32",
                "f16.f64",
                "bf16.f64",
                "f32.f64",
                "f32.s64",
                "bf16.u64",
                "f16.s32",
            )
        ),
    ],
)
def test_one_rounding(opcode):
    operation, mode, name = opcode.split(".")[:3]
    meaning = look_up(opcode)[1]
    operands = [awkward(source, seed) for seed, source in enumerate(meaning.sources)]
    columns = [(item if item.dtype.kind in "iu" else item.astype(float)).tolist() for item in operands]
    expected = [
        exactly_rounded(EXACT[operation](*map(Fraction, row)), name, mode)
        for row in zip(*columns, strict=True)
    ]
    np.testing.assert_array_equal(meaning.function(*operands).astype(float), expected)


def test_the_fused_product_is_not_rounded_twice():
    a, b, c = np.float32([[1 + 2**-12], [1 + 2**-12], [2**-70]])
    assert np.float32(float(a[0]) * float(b[0]) + float(c[0])) == 1 + 2**-11
    assert look_up("fma.rn.f32")[1].function(a, b, c)[0] == 1 + 2**-11 + 2**-23


NAN, INF, NEGATIVE_ZERO = 0x7FFFFFFF, 0x7F800000, 0x80000000


@pytest.mark.parametrize(
    ("opcode", "operands", "bits"),
    [
        ("sub.rn.f32", [math.inf, math.inf], NAN),
        ("sub.rm.f32", [1, 1], NEGATIVE_ZERO),
        ("min.f32", [0.0, -0.0], NEGATIVE_ZERO),
        ("max.f32", [-0.0, 0.0], 0),
        ("max.f32", [math.nan, math.inf], INF),
        ("max.NaN.f32", [math.nan, math.inf], NAN),
        ("fma.rn.f64", [1e308, 10, -math.inf], 0xFFF0 << 48),
        ("fma.rn.f64", [-0.0, 1, -0.0], 1 << 63),
        ("ex2.approx.ftz.f32", [-130], 0),
        ("ex2.approx.f32", [-149], 1),
        ("cvt.rz.f32.f64", [math.nan], 0x7FC00000),
        ("cvt.rn.f16.f64", [math.nan], 0x7E00),
        ("cvt.rp.f16.f64", [math.nan], 0x7E00),
        ("cvt.rzi.s32.f32", [math.nan], 0),
        ("cvt.rzi.s32.f64", [math.nan], 1 << 31),
        ("cvt.rzi.s64.f32", [1e30], 2**63 - 1),
        ("cvt.rni.u8.f32", [-3], 0),
        ("cvt.rna.tf32.f32", [1 + 2**-11], 0x3F802000),
        ("cvt.rn.f16x2.f32", [1, 2], 0x3C004000),
        ("cvt.rn.satfinite.e4m3x2.f32", [1e9, -1], 0x7EB8),
        ("cvt.sat.f32.f32", [math.nan], 0),
        ("div.s32", [7, 0], 0xFFFFFFFF),
        ("shr.s32", [-5, 200], 0xFFFFFFFF),
        ("shl.b32", [1, 32], 0),
        ("bfe.s32", [0x0F00, 8, 4], 0xFFFFFFFF),
        ("bfe.u32", [0xF0000000, 30, 8], 3),
        ("bfi.b32", [0xFF, 0x12345678, 8, 4], 0x12345F78),
        ("prmt.b32", [0x00008001, 0x04030201, 0x7910], 0x04FF8001),
        ("lop3.b32", [0xF0, 0xCC, 0xAA, 0x6A], 0x6A),
    ],
)
def test_corners(opcode, operands, bits):
    meaning = look_up(opcode)[1]
    arrays = [np.array([value], TYPES[name]) for value, name in zip(operands, meaning.sources, strict=True)]
    assert int.from_bytes(meaning.function(*arrays).tobytes(), "little") == bits
