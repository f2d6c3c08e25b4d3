"""Every plain operator and cast, for every dtype, gives NumPy's bits on special values."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from tile_harness import RUNNABLE, load, lower, module_text

import tolk_mlir as tk
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.operators import OPERATORS, REDUCTIONS
from tolk_mlir.lowering import arithmetic, cpu
from tolk_mlir.targets import get_target

NUMPY_NAMES = {
    **{
        "eq": "equal",
        "ne": "not_equal",
        "lt": "less",
        "le": "less_equal",
        "gt": "greater",
        "ge": "greater_equal",
    },
    **{"max": "maximum", "min": "minimum", "sub": "subtract", "mul": "multiply", "div": "divide"},
    **{"neg": "negative", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "invert"},
    **{"shl": "left_shift", "shr": "right_shift", "popcount": "bitwise_count", "floordiv": "floor_divide"},
}
WIDE = [dtype for dtype in DType if not dtype.is_narrow_float]
SHAPES = [*((target, 8) for target in RUNNABLE), (RUNNABLE[-1], 1)]


def special(dtype):
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        half = 1 << dtype.bits - 1
        values = [
            0,
            1,
            -1,
            2,
            -3,
            7,
            dtype.bits - 1,
            dtype.bits,
            100,
            -100,
            half - 1,
            half,
            half + 1,
            half // 3,
        ]
        return np.array([dtype.scalar(value) for value in values], dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [0, 0.3, 0.5, 1, 1.5, 2.5, 100.75, 2.0**info.nmant - 0.5, 2.0**info.nmant + 1, np.inf, np.nan]
    values = np.array([*sizes, info.max, info.tiny, info.smallest_subnormal], np.float64)
    return np.concatenate([values, -values]).astype(dtype.numpy)


def elementwise(dtype, results, lanes):
    """A kernel with an output for each `(operator, operands, dtype)`."""
    at = f"[{lanes}*g + t]"
    body = [f"%{name} = tile.load %{name}s{at} : {dtype}<t>" for name in "ab"]
    buffers = {"as": f"in {dtype}[n]", "bs": f"in {dtype}[n]"}
    for number, (name, operands, result) in enumerate(results):
        buffers[f"y{number}"] = f"out {result}[n]"
        body += [
            f"%r{number} = tile.apply {name} {operands} : {result}<t>",
            f"tile.store %r{number} to %y{number}{at}",
        ]
    return module_text(buffers, f"grid (g < n floordiv {lanes}) dims (t = [vector {lanes}])", "\n".join(body))


def operators_of(dtype):
    return [
        (name, "%a, %b"[: 4 * operator.arity - 2], DType.BOOL if operator.compares else dtype)
        for name, operator in OPERATORS.items()
        if dtype in operator.accepts and operator.arity < 3 and arithmetic.is_plain(name, dtype)
    ]


def padded(values):
    return np.resize(values, -(-len(values) // 8) * 8)


def assert_same(actual, expected, label):
    if DType.of(actual.dtype).is_float:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]), label)
    np.testing.assert_array_equal(actual, expected, label)


@pytest.mark.parametrize("target, lanes", SHAPES)
@pytest.mark.parametrize("dtype", WIDE, ids=str)
@np.errstate(all="ignore")
def test_operators(dtype, target, lanes):
    a, b = (padded(grid.ravel()) for grid in np.meshgrid(special(dtype), special(dtype)))
    wanted = operators_of(dtype)
    for (name, *_), actual in zip(wanted, load(elementwise(dtype, wanted, lanes), target)(a, b), strict=True):
        operands = [a.view(f"u{a.itemsize}")] if name == "popcount" else (a, b)[: OPERATORS[name].arity]
        expected = getattr(np, NUMPY_NAMES.get(name, name))(*operands)
        # Which of two zeros NumPy's maximum gives depends on the machine.
        told_apart = (a != 0) | (b != 0) | (name not in ("max", "min"))
        assert_same(actual[told_apart], expected[told_apart], name)


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80"])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_every_bit_of_a_shift_count_matters(dtype, device):
    counts = np.array([0, 1, 63, 64, 2**32, 2**32 + 3, -(2**40), -1]).astype(dtype)
    values = np.full(8, -77).astype(dtype)
    left, right = tk.jit(lambda a, b: (a << b, a >> b), device=device)(values, counts)
    np.testing.assert_array_equal(left, values << counts)
    np.testing.assert_array_equal(right, values >> counts)


def rounded(value, dtype):
    """The exact `value`, rounded once to nearest or even."""
    if value == 0 or not math.isfinite(value):
        return float(value)
    info, size = ml_dtypes.finfo(dtype.numpy), abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = round(size / step) * step
    return math.copysign(math.inf if result > float(info.max) else float(result), value)


def near_ties(dtype):
    """Values on and just beside the midpoints of narrower floats, which rounding twice gets wrong."""
    if dtype.is_integer:
        tops = [
            (top, bits)
            for top in (12, 25, 30, 54, 62, 63)
            for bits in (8, 11, 24)
            if bits <= top < dtype.bits
        ]
        ties = [(1 << top) + (odd << top - bits) for top, bits in tops for odd in (1, 3)]
        return np.array(
            [dtype.scalar(s * (tie + d)) for tie in ties for d in (-1, 0, 1) for s in (1, -1)], dtype.numpy
        )
    if dtype.bits == 8:
        return np.arange(256, dtype=np.uint8).view(dtype.numpy) if dtype.is_float else special(dtype)
    if dtype.bits < 32:
        return (
            np.arange(0, 1 << 16, 97, dtype=np.uint16).view(dtype.numpy) if dtype.is_float else special(dtype)
        )
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 65520, 2.0**-25, 3 * 2.0**-25, 2.0**-14, 2.0**-134]
    ties = np.array([*ties, 255, 2.0**31, 3e9, 2.0**63, 1e19, 2.0**128 - 2.0**119], dtype.numpy)
    return np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), -ties])


@pytest.mark.parametrize("target, lanes", SHAPES)
@pytest.mark.parametrize("dtype", DType, ids=str)
@np.errstate(all="ignore")
def test_casts(dtype, target, lanes):
    a = padded(np.concatenate([special(dtype), near_ties(dtype)]))
    exact = (a.astype(np.float64) if dtype.is_float else a).tolist()
    results = load(elementwise(dtype, [("cast", "%a", to) for to in DType], lanes), target)(a, a)
    for to, actual in zip(DType, results, strict=True):
        if to.is_float:
            assert_same(actual, np.array([rounded(value, to) for value in exact]).astype(to.numpy), str(to))
        elif to.is_integer and dtype.is_float:
            defined = [math.isfinite(value) and to.lowest <= int(value) <= to.highest for value in exact]
            assert actual[defined].tolist() == [int(v) for v, ok in zip(exact, defined, strict=True) if ok], (
                to
            )
        else:
            assert_same(actual, a.astype(to.numpy), str(to))


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_aarch64_needs_no_library_call(dtype):
    wanted = [("cast", "%a", to) for to in DType] + (operators_of(dtype) if dtype in WIDE else [])
    assembly = cpu.assembly(lower(elementwise(dtype, wanted, 4), "aarch64"), get_target("aarch64"))
    assert "\tret" in assembly and "\tbl\t" not in assembly


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.I8, DType.U64, DType.F32], ids=str)
def test_reductions(dtype):
    kinds = [kind for kind in REDUCTIONS if dtype in OPERATORS[kind].accepts]
    body, buffers = [f"%v = tile.load %x[24*i + j] : {dtype}<i, j>"], {"x": f"in {dtype}[3, 24]"}
    for kind in kinds:
        for over, kept, size in (("j", "i", 3), ("i", "j", 24)):
            buffers[kind + over] = f"out {dtype}[{size}]"
            body.append(f"%r{kind}{over} = tile.reduce {kind} %v over ({over}) : {dtype}<{kept}>")
            body.append(f"tile.store %r{kind}{over} to %{kind}{over}[{kept}]")
    run = load(module_text(buffers, "dims (i = [register 3], j = [register 3, vector 8])", "\n".join(body)))
    x = np.random.default_rng(0).choice([1, 2, -1], (3, 24)).astype(dtype.numpy)
    x[1, 13] = np.nan if dtype.is_float else 0
    results = iter(run(x))
    for kind in kinds:
        for axis in (1, 0):
            assert_same(
                next(results), getattr(np, NUMPY_NAMES.get(kind, kind)).reduce(x, axis, x.dtype), kind
            )


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    "factor, total", [(DType.F32, DType.F32), (DType.BF16, DType.F32), (DType.I8, DType.I32)]
)
def test_dot_in_loops(factor, total, target):
    text = module_text(
        {"a": f"in {factor}[6, n]", "b": f"in {factor}[n, 32]", "c": f"out {total}[6, 32]"},
        "grid (p < 2, q < 2) dims (i = [register 3], j = [register 2, vector 8], k = [register 2])",
        f"""%zero = tile.constant 0 : {total}
        %start = tile.broadcast %zero : {total}<i, j>
        %sum = tile.for s from 0 to (n + 1) floordiv 2 carrying (%acc = %start) {{
          %l = tile.load %a[3*n*p + n*i + 2*s + k] where (2*s + k < n) : {factor}<i, k>
          %r = tile.load %b[64*s + 32*k + 16*q + j] where (2*s + k < n) : {factor}<j, k>
          %next = tile.dot %l, %r plus %acc : {total}<i, j>
          tile.yield %next
        }} : {total}<i, j>
        tile.store %sum to %c[96*p + 32*i + 16*q + j]""",
    )
    run, rng = load(text, target), np.random.default_rng(0)
    for n in (0, 1, 8, 13):
        a, b = rng.integers(-100, 100, (6, n)), rng.integers(-100, 100, (n, 32))
        np.testing.assert_array_equal(run(a.astype(factor.numpy), b.astype(factor.numpy))[0], a @ b)


@pytest.mark.parametrize("lanes", [1, 4, 16])
def test_aarch64_selects_where_a_maximum_would_keep_a_signalling_nan(lanes):
    text = module_text(
        {"x": "in f32[16]", "y": "out f32[16]"},
        f"dims (t = [vector {lanes}])",
        """%x.1 = tile.load %x[t] : f32<t>
        %one = tile.constant 1.0 : f32
        %above = tile.apply gt %x.1, %one : bool<t>
        %kept = tile.apply select %above, %x.1, %one : f32<t>
        tile.store %kept to %y[t]""",
    )
    assembly = cpu.assembly(lower(text, "aarch64"), get_target("aarch64"))
    assert "fcm" in assembly
    assert "fmaxnm" not in assembly
