"""Simplifying changes no bit of any result."""

import ml_dtypes
import numpy as np
import pytest
from graph_support import assert_allowed, assert_same_bits, names, traced, transformed
from helpers import normal

from tolk_mlir import interpreter, ops
from tolk_mlir.dialects import tolk
from tolk_mlir.driver.text import parse_module, print_module

DTYPES = [bool, np.int8, np.uint8, np.int32, np.int64, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32]
FLOATS = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 3.0, 2.0**-24, 2.0**15, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 3, 7, 100, 127]
SIDE = 6


def simplified(module, *arrays):
    after = transformed(module, "tolk-simplify")
    for actual, expected in zip(
        interpreter.run(after, *arrays), interpreter.run(module, *arrays), strict=True
    ):
        assert_same_bits(actual, expected)
    return after


def random_graph(random):
    """Mostly constants, masks and iotas, since those are what the rules look for."""

    def pick(items):
        return items[random.integers(len(items))]

    def numbers(dtype, *shape):
        return random.choice(FLOATS if np.dtype(dtype).kind in "fV" else INTEGERS, shape).astype(dtype)

    def leaf(dtype):
        rows, columns = np.indices((SIDE, SIDE))
        low, high = sorted(random.integers(-SIDE, SIDE, 2))
        line = pick([columns - rows, columns - rows, columns + rows, rows, columns])
        return pick(
            [
                lambda: ops.constant(numbers(dtype, SIDE, SIDE)),
                lambda: ops.broadcast_to(ops.constant(numbers(dtype, 1)), (SIDE, SIDE)),
                lambda: ops.broadcast_to(ops.constant(numbers(dtype, 1)), (SIDE, SIDE)),
                lambda: ops.constant(np.where((low <= line) & (line <= high), *numbers(dtype, 2))),
                lambda: ops.constant((rows * low * 9 + columns * high + 3).astype(dtype)),
                lambda: ops.cast(ops.iota((SIDE, SIDE), pick(ops.coordinates(2)) * int(low * 9) + 1), dtype),
            ]
        )()

    arrays = [numbers(pick(DTYPES), SIDE, SIDE) for _ in range(2)]
    with ops.Graph():
        values = [ops.argument(f"x{place}", x.dtype, x.shape) for place, x in enumerate(arrays)]
        values += [leaf(pick(DTYPES)) for _ in range(4)]
        for _ in range(25):
            x = pick(values)
            y = pick([leaf(x.dtype.numpy), pick([each for each in values if each.dtype is x.dtype])])
            x, y = pick([(x, y), (y, x)])
            binary = ["eq", "ne", "lt", "ge", "max", "min"]
            binary += ["div", "add", "sub", "mul"] if x.dtype.is_float else ["and_", "or_", "xor"]
            binary += ["add", "sub", "mul", "floordiv", "mod"] * x.dtype.is_integer
            choices = [
                *[lambda x, y, name=name: getattr(ops, name)(x, y) for name in binary],
                lambda x, y: ops.cast(x, pick(DTYPES[-3:] if x.dtype.is_float else DTYPES)),
                lambda x, y: ops.cast(x, pick(DTYPES[-3:] if x.dtype.is_float else DTYPES)),
                lambda x, y: ops.where(ops.not_(ops.cast(pick(values), bool)), x, y),
                lambda x, y: ops.permute(x, (1, 0)),
                lambda x, y: ops.roll(ops.flip(x, 0), 2, 1),
                lambda x, y: ops.reshape(ops.permute(ops.reshape(x, (4, 9)), (1, 0)), (SIDE, SIDE)),
                lambda x, y: ops.broadcast_to(ops.reduce("add", ops.index(x, slice(1)), 0), (SIDE, SIDE)),
                lambda x, y: ops.pad(ops.index(x, slice(1, None)), [(0, 1), (0, 0)]),
                lambda x, y: ops.gather(x, [ops.constant(np.arange(SIDE)[::-1] - random.integers(2))]),
            ]
            values.append(pick(choices)(x, y))
        return ops.finish(*values), arrays


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_bits(seed):
    module, arrays = random_graph(np.random.default_rng(seed))
    after = simplified(module, *arrays)
    assert sorted(names(transformed(after, "tolk-simplify"))) == sorted(names(after))


def constant(array):
    with ops.Graph():
        return ops.finish(ops.constant(array))


@pytest.mark.parametrize(
    "mask",
    [
        np.tri(70, dtype=bool),
        np.tri(5, 90, 7, np.float16)[None, None],
        np.triu(np.full((70, 33), -np.inf, np.float32), 1),
        np.eye(70, k=-2, dtype=np.int32),
        np.broadcast_to(np.tri(70, dtype=bool) & ~np.tri(70, k=-9, dtype=bool), (3, 70, 70)),
        np.where(np.tri(70), -0.0, 0.0),
        np.arange(100) < 61,
        np.arange(6000, dtype=np.uint16).reshape(20, 300).T,
        np.full((100, 100), np.nan),
    ],
)
def test_structured_constants_leave_memory(mask):
    assert "dense" not in names(simplified(constant(mask)))


@pytest.mark.parametrize("array", [np.tri(90), np.ones((90, 90)), np.arange(8100).reshape(90, 90)])
def test_one_stray_element_keeps_a_constant_dense(array):
    array[41, 70] = 5
    assert "dense" in names(simplified(constant(array)))


def test_a_nan_keeps_its_payload():
    bits = np.full(3, 0x7FC01234, np.uint32)
    text = f'tolk.func @f() {{\n %x = tolk.dense "0x{bits.tobytes().hex()}" : f32[3]\n tolk.return %x\n}}'
    (result,) = interpreter.run(transformed(parse_module(text), "tolk-simplify"))
    np.testing.assert_array_equal(result.view(np.uint32), bits)


@pytest.mark.parametrize(
    ("key", "selects"),
    [
        (lambda: (..., np.tri(9, k=-1, dtype=bool)), True),
        (lambda: (slice(None), *np.triu_indices(9, 2)), True),
        (lambda: (slice(2), *np.triu_indices(9, 2)), False),
        (lambda: (slice(None), [0, 5, 1], [2, 2, -1]), False),
    ],
)
def test_assigning_through_a_band_is_a_select(key, selects):
    def masked(x):
        y = x + 1
        y[key()] = -np.inf
        return y

    x = normal(3, 9, 9)
    assert ("scatter" not in names(simplified(traced(masked, x), x))) == selects


def test_no_large_constant_is_made():
    weights = normal(100, 100)
    with ops.Graph():
        module = ops.finish(ops.permute(ops.constant(weights), (1, 0)) * 3)
    (dense,) = (op for op in simplified(module).walk() if isinstance(op, tolk.DenseOp))
    assert_same_bits(dense.array, weights)


def test_a_product_by_hand_needs_reuse_and_a_wide_type():
    def product(a, b):
        return (a[:, None] * b[None]).sum(-1)

    a, b = normal(5, 7), normal(3, 7, seed=1)
    module = traced(product, a, b, dynamic={"a": {0: "m", 1: "k"}, "b": {1: "k"}})
    after = transformed(module, "tolk-simplify")
    assert "contract" in names(after)
    assert_allowed(module, after, a, b)
    assert_allowed(module, after, a[:0], b)
    for arrays in ([a, b[:1]], [a.astype(np.float16), b.astype(np.float16)]):
        assert "contract" not in names(transformed(traced(product, *arrays), "tolk-simplify"))


EMPTY = """
tolk.func @f(%x: f32[3, 0], %y: f32[3, 2], %none: i64[0], %rows: f32[0, 2]) {
  %product = tolk.reduce mul %x over [1] : f32[3]
  %padded = tolk.pad %x before [0, 1] with 4.0 : f32[3, 2]
  %scattered = tolk.scatter add %rows into %y[%none] : f32[3, 2]
  %sorted, %order = tolk.sort %x : f32[3, 0], i64[3, 0]
  %a, %b, %c = tolk.online_contract %x, %rows as (q, k), (k, d) -> (q, d) : f32[3], f32[3], f32[3, 2]
  %d, %e, %f = tolk.online_contract %y, %rows as (q, k), (d, k) -> (q, d) : f32[3], f32[3], f32[3, 0]
  tolk.update %x = %sorted
  tolk.return %product, %padded, %scattered, %order, %a, %b, %c, %d, %e, %f, %x
}"""


def test_no_op_is_left_with_an_empty_operand():
    arrays = normal(3, 0), normal(3, 2), np.zeros(0, np.int64), normal(0, 2)
    for op in simplified(parse_module(EMPTY), *arrays).walk():
        for operand in op.operands:
            if 0 in tolk.tensor_of(operand).shape:
                assert isinstance(op, tolk.ReturnOp) and isinstance(operand.owner, tolk.ConstantOp)


def test_a_gather_from_nothing_still_raises():
    text = (
        "tolk.func @f(%x: f32[0, 2], %i: i64[3]) {\n %y = tolk.gather %x[%i] : f32[3, 2]\n tolk.return %y\n}"
    )
    with pytest.raises(IndexError):
        interpreter.run(transformed(parse_module(text), "tolk-simplify"), normal(0, 2), np.zeros(3, np.int64))


def test_what_a_rule_makes_keeps_the_name_and_location():
    text = print_module(transformed(traced(lambda x: x / 4, normal(3)), "tolk-simplify"), locations=True)
    (line,) = (line for line in text.splitlines() if "tolk.mul" in line)
    assert "%div0" in line and '"div0"' in line and __file__ in line
