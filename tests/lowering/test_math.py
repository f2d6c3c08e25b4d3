"""The math functions are within 4 ulp, have NumPy's special cases, and are exact where that is expected."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
from math_support import (
    EXACT,
    FLOATS,
    INEXACT,
    RUNNABLE,
    any_bits,
    compiled,
    llvm_text,
    numpy_result,
    reference,
    same_bits,
    samples,
    specials,
    ulp_errors,
)

import tolk_mlir as tk
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.lowering.arithmetic import is_plain
from tolk_mlir.lowering.codegen import emit_assembly
from tolk_mlir.lowering.math.coefficients import PI
from tolk_mlir.runtime.sim import kernel, machine
from tolk_mlir.runtime.sim.memory import Memory
from tolk_mlir.targets import get_target

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_target = pytest.mark.parametrize("target", RUNNABLE)
INTEGERS = [dtype for dtype in DType if dtype.is_integer]


def assert_right(name, operands, *results):
    expected = (numpy_result if name in EXACT else reference)(name, *operands)
    for result in results:
        wrong = ~same_bits(result, expected) if name in EXACT else ulp_errors(result, expected) > 4
        assert not wrong.any(), ([x[wrong][:4] for x in operands], result[wrong][:4], expected[wrong][:4])


def few_samples(name, dtype, count):
    """Fewer where the reference is mpmath's."""
    return samples(name, dtype, min(count, 200) if name.startswith("erf") and dtype is DType.F64 else count)


def simulated(name, dtype, operands, hardware):
    gpu = get_target("sm_80")
    (decoded,) = kernel.load(emit_assembly(llvm_text(name, dtype, gpu, 2, hardware=hardware), gpu)).values()
    count = len(operands[0])
    arrays = [np.resize(x, -(-count // 2048) * 2048).reshape(-1, 2048) for x in (operands[0], *operands)]
    for rows in zip(*arrays, strict=True):
        memory = Memory()
        addresses = [memory.map(f"array {position}", row) for position, row in enumerate(rows)]
        machine.launch(decoded, memory, [0, *addresses], 1, 1024, 0)
    return arrays[0].ravel()[:count]


def test_every_float_operator_is_covered():
    taken = (name for name, operator in OPERATORS.items() if DType.F32 in operator.accepts)
    assert {name for name in taken if not is_plain(name, DType.F32)} == {*INEXACT, *EXACT, "cast", "bitcast"}


@each_float
@pytest.mark.parametrize("name", INEXACT + EXACT)
def test_whole_range(name, dtype):
    operands = few_samples(name, dtype, 4000)
    assert_right(name, operands, *(compiled(name, dtype, target)(*operands) for target in RUNNABLE))


@each_float
@pytest.mark.parametrize("name", INEXACT + EXACT)
def test_whole_range_on_a_simulated_gpu(name, dtype):
    operands = few_samples(name, dtype, 160)
    assert_right(name, operands, simulated(name, dtype, operands, hardware=True))


@pytest.mark.parametrize("name", ["exp", "exp2", "tanh", "erf"])
def test_a_gpu_approximates_only_when_allowed(name):
    gpu, operands = get_target("sm_80"), samples(name, DType.F32, 160)
    assert ".approx" in emit_assembly(llvm_text(name, DType.F32, gpu, 1), gpu)
    assert ".approx" not in emit_assembly(llvm_text(name, DType.F32, gpu, 1, hardware=False), gpu)
    assert_right(name, operands, simulated(name, DType.F32, operands, hardware=False))


@each_float
@pytest.mark.parametrize("name", INEXACT + EXACT)
def test_arm_needs_no_library(name, dtype):
    arm = get_target("aarch64")
    assembly = emit_assembly(llvm_text(name, dtype, arm, 16 // dtype.itemsize), arm)
    assert all(callee.startswith("tolk_math_") for callee in re.findall(r"\bbl\s+(\S+)", assembly))
    assert "apply:" in assembly


@each_float
@pytest.mark.parametrize("name", ["exp", "log", "erf", "sin", "pow", "mod"])
@pytest.mark.parametrize("target", ["host", RUNNABLE[0]])
def test_the_number_of_lanes_changes_no_bit(target, name, dtype):
    operands = samples(name, dtype, 200)
    expected = compiled(name, dtype, target)(*operands)
    for lanes in (1, 3, 20):
        assert same_bits(compiled(name, dtype, target, lanes)(*operands), expected).all()


def nearest_to_quadrants(dtype):
    """For each exponent, the float nearest a multiple of pi / 2 that a continued fraction finds."""
    info = np.finfo(dtype.numpy)
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        turns = Fraction(2) ** exponent * 2 / PI
        yield math.ldexp(turns.limit_denominator(2 << info.nmant).denominator, exponent)


@each_float
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_that_nearly_cancel(name, dtype):
    multiples = np.arange(1, 45000, dtype=np.longdouble) * np.arccos(np.longdouble(0))
    x = np.concatenate([list(nearest_to_quadrants(dtype)), multiples]).astype(dtype.numpy)
    assert_right(name, [x], *(compiled(name, dtype, target)(x) for target in RUNNABLE))


@each_target
@each_float
def test_exact_values(target, dtype):
    def check(name, expected, *operands):
        result = compiled(name, dtype, target)(*operands)
        np.testing.assert_array_equal(result, np.asarray(expected, dtype.numpy), err_msg=name)

    info, pi = np.finfo(dtype.numpy), math.pi
    for name in ("exp", "cos", "cosh", "erfc"):
        check(name, [1, 1], [0.0, -0.0])
    for name in ("tanh", "erf"):
        check(name, [1, -1, 1, -1], [20, -20, np.inf, -info.max])
    check("exp", [0, 0, 0, np.inf], [-1e4, -1e30, -info.max, 1e30])
    check("expm1", [-1, -1], [-40, -np.inf])
    check("erfc", [2, 0], [-np.inf, np.inf])
    check("sin", [1, -1], [pi / 2, -pi / 2])
    check("cos", [-1], [pi])
    check("asin", [pi / 2, -pi / 2], [1, -1])
    check("acos", [0, pi / 2, pi], [1, 0, -1])
    check("atan", [pi / 4, pi / 2], [1, np.inf])
    check("atan2", [pi, -pi, 3 * pi / 4], [0.0, -0.0, np.inf], [-1, -0.0, -np.inf])
    check("hypot", [5, 13, 7], [3, -5, 0], [4, 12, -7])
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    check("exp2", np.ldexp(1.0, exponents), exponents)
    check("log2", exponents, np.ldexp(1.0, exponents))
    check("pow", np.ldexp(1.0, exponents), np.full(len(exponents), 2), exponents)
    check("log10", range(-37, 39), [float(f"1e{power}") for power in range(-37, 39)])
    roots = np.arange(-255, 256) / 8
    check("cbrt", roots, roots**3)
    check("pow", abs(roots), roots**2, np.full(len(roots), 0.5))
    powers = [(x**y, x, y) for x in range(-200, 200) for y in range(54) if abs(x**y) <= 2 << info.nmant]
    check("pow", *zip(*powers, strict=True))
    x = any_bits(np.random.default_rng(0), dtype, 4000)
    check("pow", x, x, np.ones(len(x)))


@each_target
@each_float
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_never_beyond_one(target, dtype, name):
    assert abs(compiled(name, dtype, target)(np.linspace(-7, 7, 140001) * np.pi)).max() == 1


@each_float
@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0, 3.0, 4.0, -1.0, 0.5, -0.5, 2.5])
def test_constant_exponents(dtype, exponent):
    (x,) = samples("exp", dtype, 1000)
    assert_right("pow", [x, np.full_like(x, exponent)], compiled("pow", dtype, constant=exponent)(x))


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)
def test_every_narrow_float(dtype):
    """A second operand takes every value too, in another order."""
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    pair = x, np.random.default_rng(0).permutation(x)
    each = tk.jit(lambda *pair: [getattr(tk.ops, name)(*pair[: OPERATORS[name].arity]) for name in INEXACT])
    for name, result in zip(INEXACT, each(*pair), strict=True):
        with np.errstate(invalid="ignore"):
            exact = reference(name, *(x.astype(np.float32) for x in pair[: OPERATORS[name].arity]))
        assert result.dtype == x.dtype and ulp_errors(result, exact).max() < 0.501, name


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)
def test_nextafter_of_narrow_floats(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    for goal in specials(DType.F16).astype(dtype.numpy):
        y = np.full_like(x, goal)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(
                compiled("nextafter", dtype)(x, y).astype(np.float32), np.nextafter(x, y).astype(np.float32)
            )


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    def wrapped_power(base, exponent):
        whole = exponent >= 0 or abs(base) == 1
        return dtype.scalar(pow(base, abs(exponent), 1 << dtype.bits)) if whole else 0

    rng = np.random.default_rng(0)
    edges = np.array([*map(dtype.scalar, range(-3, 7)), dtype.lowest, dtype.highest], dtype.numpy)
    x = np.concatenate([np.repeat(edges, len(edges)), any_bits(rng, dtype, 500) * 6])
    y = np.concatenate([np.tile(edges, len(edges)), any_bits(rng, dtype, 500)])
    for lanes in (1, 4):
        np.testing.assert_array_equal(compiled("gcd", dtype, lanes=lanes)(x, y), np.gcd(x, y))
        powers = compiled("pow", dtype, lanes=lanes)(x, y)
        assert powers.tolist() == list(map(wrapped_power, x.tolist(), y.tolist()))
    for exponent in (0, 11):
        np.testing.assert_array_equal(compiled("pow", dtype, constant=exponent)(x), x**exponent)


@each_float
@pytest.mark.parametrize("name", ["exp", "exp2", "log", "tanh"])
def test_registers_that_go_through_together_keep_their_own_results(name, dtype):
    x = samples(name, dtype, 500)[0]
    x = np.resize(np.random.default_rng(0).permutation(x), (len(x) // 28, 28))
    shape = f"{dtype}[{len(x)}, 28]"

    def run(schedule):
        return tk.compile(f"""
            kernel.program @f(%x: {shape}) {{
              %y = kernel.alloc : {shape}
              kernel.launch @k(%x, %y)
              kernel.return %y
            }}
            kernel.func @k(%x: in {shape}, %y: out {shape}) axes (i < {len(x)}, j < 28)
                schedule [{schedule}] {{
              %0 = kernel.load %x[28*i + j] : {dtype}<i, j>
              %1 = kernel.apply {name} %0 : {dtype}<i, j>
              kernel.store %1 to %y[28*i + j]
            }}""").run(x)[0]

    together = run("tile(j, register 7, vector 4)")
    assert_right(name, [x], together)
    assert same_bits(together, run("")).all()
