"""Every ufunc on every type and pair of types: NumPy's dtypes, errors and special values."""

import itertools
import warnings

import numpy as np
import pytest
from against_numpy import DTYPES, assert_same, check, interpreted

import tolk_mlir as tk
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.frontends.numpy.ufuncs import UFUNCS

NAMES = [name for name in UFUNCS if isinstance(getattr(np, name, None), np.ufunc)]
UNARY = [name for name in NAMES if getattr(np, name).nin == 1]
BINARY = [name for name in NAMES if getattr(np, name).nin == 2]


def samples(dtype):
    kind = DType.of(dtype)
    if kind.is_float:
        return np.array([0.0, -0.0, 1, -1, 0.5, -2.5, 3, 7.25, np.inf, -np.inf, np.nan]).astype(dtype)
    return np.array([kind.scalar(n) for n in (0, 1, -1, 2, -3, 7, kind.highest, kind.lowest)], dtype)


def agrees_or_raises_alike(function, *args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = function(*args)
        except (TypeError, OverflowError, ValueError) as error:
            with pytest.raises(TypeError if isinstance(error, TypeError) else type(error)):
                interpreted(function)(*args)
            return
        actual = interpreted(function)(*args)
    assert_same(actual, expected)
    return actual, expected


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    for dtype in DTYPES:
        x = samples(dtype)
        # The reciprocal of an integer zero is whatever the machine makes of infinity.
        x = x[x != 0] if name == "reciprocal" and not DType.of(dtype).is_float else x
        found = agrees_or_raises_alike(getattr(np, name), x)
        if found and name != "modf" and found[1].dtype in (np.float32, np.float64):
            zeros = found[1] == 0
            np.testing.assert_array_equal(np.signbit(found[0][zeros]), np.signbit(found[1][zeros]))


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    mixed = [
        ("i1", "u1"),
        ("i8", "u8"),
        ("u8", "i4"),
        ("f2", "i2"),
        ("f4", "i4"),
        ("?", "f4"),
        ("bfloat16", "f2"),
    ]
    for left, right in [*zip(DTYPES, DTYPES, strict=True), *mixed]:
        x, y = samples(np.dtype(left))[:, None], samples(np.dtype(right))
        if name == "power" and not DType.of(right).is_float:
            y = y[(y >= 0) & (y < 100)]
        agrees_or_raises_alike(getattr(np, name), x, y)


@pytest.mark.parametrize("name", ["add", "divide", "less", "not_equal", "maximum", "power", "logical_and"])
@pytest.mark.parametrize("scalar", [True, 2, -1, 300, 2**40, 0.5, np.float64(2), np.int8(3)], ids=repr)
def test_scalars_promote_alike_as_literals_and_as_arguments(name, scalar):
    ufunc = getattr(np, name)
    for dtype in ("?", "u1", "i4", "f2", "bfloat16", "f4"):
        x = samples(np.dtype(dtype))
        agrees_or_raises_alike(lambda x: ufunc(x, scalar), x)
        agrees_or_raises_alike(ufunc, x, scalar)
        if name != "power":
            agrees_or_raises_alike(lambda x: ufunc(scalar, x), x)


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 2.0])
def test_small_powers_avoid_pow(exponent):
    def power(x):
        return x**exponent

    for dtype in DTYPES:
        agrees_or_raises_alike(power, samples(dtype))
    assert "tolk.pow" not in tk.jit(power).lower(samples(np.float32)).text("graph")


@pytest.mark.parametrize(
    "reduction",
    [np.sum, np.prod, np.max, np.min, np.mean, np.var, np.std, np.any, np.all, np.argmax, np.argmin,
     np.cumsum, np.cumprod, np.sort, np.nansum, np.count_nonzero, np.linalg.norm, np.median, np.diff,
     np.round, np.tril],
)  # fmt: skip
def test_reduction_dtypes(reduction):
    for dtype in DTYPES:
        agrees_or_raises_alike(reduction, np.array([[1, 0, 2], [3, 1, 1]]).astype(dtype))


@pytest.mark.parametrize("product", [np.matmul, np.dot, np.inner, np.outer, np.vecdot, np.tensordot])
def test_product_dtypes(product):
    for left, right in [
        *zip(DTYPES, DTYPES, strict=True),
        *itertools.permutations(["?", "i1", "f2", "f4"], 2),
    ]:
        x = np.array([[1, 0], [3, 100]])
        agrees_or_raises_alike(product, x.astype(left), x.astype(right))


def test_casts():
    for source, target in itertools.product(DTYPES, DTYPES):
        agrees_or_raises_alike(lambda x, to: x.astype(to), np.array([0, 1, 2.75, 100]).astype(source), target)


@pytest.mark.parametrize("dtype", ["i1", "u8", "f2", "bfloat16", "f4", "f8"])
def test_composite_ufuncs_compiled(dtype, device):
    def composites(x, y):
        return np.sign(x), np.fmax(x, y), np.signbit(x), np.isfinite(x), np.divmod(x, y), np.heaviside(x, y)

    x = samples(np.dtype(dtype))
    check(composites, x[:, None], x, device=device)
