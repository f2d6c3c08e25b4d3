"""The comparator accepts each freedom of docs/numerics.md, and refuses planted faults."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tolk_mlir import interpreter, ops
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.interpreter import scalars
from tolk_mlir.interpreter.bounds import elementwise, sums
from tolk_mlir.interpreter.bounds.interval import hull

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
f16, f32, f64, bf16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16
INF, NAN = np.inf, np.nan


def normal(*shape, dtype=f32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def graph(build, arrays):
    with ops.Graph():
        return ops.finish(build(*(ops.argument("x", x.dtype, x.shape) for x in arrays)))


def nudged(x, ulps):
    return (x.view(f"i{x.itemsize}") + ulps).view(x.dtype)


def attention_graph(q, k, v):
    s = ops.where(ops.triangle(q.shape[0], k.shape[1]), ops.matmul(q, k) * 0.3, -INF)
    e = ops.exp(s - ops.amax(s, -1, keepdims=True))
    return ops.matmul(e / ops.sum(e, -1, keepdims=True), v)


def flash(q, k, v, offset=0, rescale=True):
    """One query at a time, in blocks of 16 keys, with the masked ones skipped."""
    scores, rows = q.astype(f32) @ k.astype(f32) * f32(q.dtype.type(0.3)), []
    for row, seen in zip(scores, range(1 + offset, len(q) + 1 + offset), strict=True):
        top, total, weighted = f32(-INF), f32(0), f32(0)
        for start in range(0, min(seen, len(v)), 16):
            block = slice(start, min(start + 16, seen))
            old, top = top, max(top, row[block].max())
            weights, scale = np.exp(row[block] - top), np.exp(old - top)
            total = total * (scale if rescale else f32(1)) + weights.sum()
            weighted = weighted * scale + weights.astype(v.dtype).astype(f32) @ v[block].astype(f32)
        rows.append(weighted * (1 / total))
    return np.array(rows).astype(q.dtype)


def heads(dtype):
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate([(70, 8), (8, 70), (70, 8)])]


def with_masked_nan(q, k, v):
    v[-1, 0] = NAN
    return [q, k, v]


def tf32(x):
    return ((x.view(np.int32) + 0x1000) & ~0x1FFF).view(f32)


def serial_sum(x):
    return x.cumsum(-1)[..., -1]


X, Y = normal(33, 257), normal(257, 19, seed=1)
SPECIAL = f32([[INF, 1, 2], [INF, -INF, 0], [NAN, 1, 1], [3e38, 3e38, -3e38]])

# The graph, its arguments, a right program, and a wrong one.
CASES = {
    "tail of a sum": (lambda x: ops.sum(x, 1), [X], serial_sum, lambda x: x[:, :-1].sum(1)),
    "tail of a product": (ops.matmul, [X, Y], np.matmul, lambda x, y: x[:, :-1] @ y[:-1]),
    "f16 accumulator": (
        lambda x: ops.sum(x, 1),
        [X.astype(f16)],
        lambda x: serial_sum(x.astype(f32)).astype(f16),
        serial_sum,
    ),
    "f32 in place of f64": (ops.matmul, [f64(X), f64(Y)], np.matmul, lambda x, y: f64(f32(x) @ f32(y))),
    "unblocked long sum": (ops.sum, [np.full(10**6, 0.1, f32)], np.sum, serial_sum),
    "tf32 unasked": (ops.matmul, [X, Y], np.matmul, lambda x, y: tf32(x) @ tf32(y)),
    "dropped rounding": (
        lambda x: x * x + x,
        [X.astype(bf16)],
        lambda x: x * x + x,
        lambda x: (f32(x) * f32(x) + f32(x)).astype(bf16),
    ),
    "fma": (lambda x: x * x + x, [X], lambda x: x * x + x, lambda x: f32(f64(x) * x + x)),
    "reciprocal": (lambda x: x / 3, [X], lambda x: x / 3, lambda x: x * f32(1 / 3)),
    "division by a sum": (
        lambda x: x / ops.sum(x, 1, keepdims=True),
        [np.rint(9 * X) + 20],
        lambda x: x * (1 / x.sum(1, keepdims=True)),
        lambda x: nudged(x / x.sum(1, keepdims=True), 3),
    ),
    "math ulps": (
        ops.exp,
        [X],
        lambda x: nudged(f32(np.exp(f64(x))), 3),
        lambda x: nudged(f32(np.exp(f64(x))), 5),
    ),
    "f64 math ulps": (ops.sin, [f64(X)], lambda x: nudged(np.sin(x), 2), lambda x: nudged(np.sin(x), 6)),
    "sign of zero": (lambda x: x * 0, [f32([4, -4])], lambda x: x * 0, np.zeros_like),
    "lost nan": (lambda x: ops.amax(x, 1), [SPECIAL], lambda x: x.max(1), lambda x: np.fmax.reduce(x, 1)),
    "infinite sums": (
        lambda x: ops.sum(x, 1),
        [SPECIAL],
        lambda x: x.sum(1),
        lambda x: np.nan_to_num(x).sum(1),
    ),
    "integers": (
        lambda x: x + 1,
        [np.int64([2**60])],
        lambda x: x + 1,
        lambda x: np.int64(f64(x) + 1),
    ),
    "argmax of sums": (
        lambda x, y: ops.argmax(ops.matmul(x, y), 1),
        [X, Y],
        lambda x, y: (x @ y).argmax(1),
        lambda x, y: (x @ y).argmax(1) + 1,
    ),
    "a threshold within the error": (
        lambda x: ops.where(ops.sum(x, 1) > 1, 5, 7),
        [f32([[0.3, 0.7], [0.3, 0.8]])],
        lambda x: np.full(2, 5, np.int32),
        lambda x: np.full(2, 7, np.int32),
    ),
    "unstable sort": (
        lambda x: ops.sort(x)[1],
        [f32([1, 1, 0])],
        lambda x: np.int64([2, 0, 1]),
        lambda x: np.int64([2, 1, 0]),
    ),
    "dtype": (lambda x: x + x, [X], lambda x: x + x, lambda x: f64(x + x)),
    "clobbered argument": (lambda x: x + x, [X], lambda x: x + x, lambda x: np.add(x, x, out=x)),
    "index error": (
        lambda x, i: ops.gather(x, [i]),
        [X, np.int64([33])],
        lambda x, i: x[i],
        lambda x, i: x[i % 33],
    ),
    "mask": (attention_graph, heads(f32), flash, lambda *xs: flash(*xs, offset=1)),
    "f16 mask": (attention_graph, heads(f16), flash, lambda *xs: flash(*xs, offset=1)),
    "bf16 rescaling": (attention_graph, heads(bf16), flash, lambda *xs: flash(*xs, rescale=False)),
    "masked nan": (
        attention_graph,
        with_masked_nan(*heads(f32)),
        flash,
        lambda q, k, v: flash(q, k, np.nan_to_num(v)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_planted_fault(name):
    build, arrays, right, wrong = CASES[name]
    module = graph(build, arrays)
    expectation = interpreter.expect(module, arrays)
    for program in (right, lambda *xs: interpreter.run(module, *xs)):
        verdict = expectation.check(program)
        assert verdict.ok, verdict
    assert not expectation.check(wrong).ok


def test_tf32_is_allowed_when_asked_for():
    expectation = interpreter.expect(graph(ops.matmul, [X, Y]), [X, Y], tf32=True)
    assert expectation.check(lambda x, y: tf32(x) @ tf32(y)).ok
    assert not expectation.check(lambda x, y: f32(x.astype(bf16)) @ f32(y.astype(bf16)) + f32(0.2)).ok


def test_report_names_the_worst_element():
    x = f32([[1, 2], [3, 4]])
    verdict = interpreter.check(graph(lambda x: x + x, [x]), lambda x: f32([[2, 5], [9, 8]]), [x])
    assert str(verdict) == "result 0: 2 of 4 elements are wrong; the worst, at [1, 0], is 9.0, not 6.0"


def test_bounds_too_wide_to_tell_are_reported():
    x = np.full((2, 1000), 1e6, f32) * f32([[0.3], [0.7]])
    verdict = interpreter.check(graph(lambda x: ops.sin(ops.sum(x, 1)), [x]), lambda x: f32([0, 0]), [x])
    assert verdict.ok and verdict.vague == 2


@pytest.mark.parametrize("dtype", [DType.F32, DType.I8, DType.U8, DType.I64, DType.BOOL])
def test_an_operator_on_intervals_holds_its_value_on_any_points_in_them(dtype):
    random = np.random.default_rng(0)
    if dtype.is_float:
        pool = [0.0, -0.0, 1, -1, 2, -3, INF, -INF, NAN, 1e-40, 3e38, *random.normal(0, 3, 20)]
    else:
        pool = [dtype.scalar(n) for n in (dtype.lowest, dtype.highest, 100, 2**55, *range(-4, 9))]
    for operator in OPERATORS.values():
        results = [DType.BOOL if operator.compares else dtype]
        results = {"cast": [DType.BOOL, DType.F64, DType.U8], "bitcast": []}.get(operator.name, results)
        for result in results if dtype in operator.accepts else ():
            points = [random.choice(np.array(pool, dtype.numpy), (3, 2000)) for _ in range(operator.arity)]
            if operator.name == "select":
                points[0] = random.random((3, 2000)) < 0.2
            with np.errstate(all="ignore"):
                found = elementwise.apply(operator.name, [hull(DType.of(x.dtype), x) for x in points], result)
                for point in itertools.product(*points):
                    assert found.contains(scalars.apply(operator.name, point, result)).all(), operator.name


@pytest.mark.parametrize(
    ("large", "result", "allowed"), [(3e30, NAN, True), (3e30, INF, True), (3, NAN, False)]
)
def test_a_product_that_is_multiplied_out_may_keep_a_term_that_would_overflow(large, result, allowed):
    a, b = np.array([[[-large], [INF]]] * 2, f32), np.array([[[large, large], [1, 1]]], f32)
    module = graph(lambda a, b: ops.sum(a * b, 1), [a, b])
    assert interpreter.check(module, lambda *_: [np.full((2, 2), result, f32)], [a, b]).ok == allowed


@pytest.mark.parametrize("kind", ["max", "min"])
def test_an_extreme_of_intervals_holds_that_of_any_points_in_them(kind):
    pool = np.array([0.0, -0.0, 1, -1, INF, -INF, NAN], f32)
    ends = np.random.default_rng(0).choice(pool, (2, 2000, 3))
    x = hull(DType.F32, ends)
    found = sums.combine(kind, x, lambda kind, x: scalars.reduce(kind, x, [1]))
    for inner, order in itertools.product(pool, itertools.permutations(range(3))):
        point = np.where(x.contains(np.full((2000, 3), inner)), inner, ends[0])
        assert found.contains(scalars.reduce(kind, point[:, order], [1])).all()
