"""Narrow and emulated types are computed in wider ones, with NumPy's results."""

import ml_dtypes
import numpy as np
import pytest
from graph_support import assert_allowed, assert_same_bits, traced, transformed
from helpers import check, normal

import tolk_mlir as tk
from tolk_mlir import interpreter, ops, settings
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.dialects import tolk

NARROW = [np.float16, ml_dtypes.bfloat16]
PASS = "tolk-legalize-dtypes"


def every(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def computed_types(module):
    ops_ = (op for op in module.walk() if isinstance(op, tolk.ElementwiseOp))
    return {
        tolk.tensor_of(op.operands[0]).dtype
        for op in ops_
        if op.OPERATOR.name not in ("cast", "bitcast", "select")
    }


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F32, DType.I8, DType.U16, DType.I32])
def test_every_operator_in_a_wider_type(dtype):
    random = np.random.default_rng(0)
    x, y = random.integers(0, 256, (2, 400 * dtype.itemsize), np.uint8).view(dtype.numpy)
    y[:100] = random.integers(-9, 40, 100).astype(dtype.numpy)
    with ops.Graph():
        pair = [ops.argument(name, dtype.numpy, x.shape) for name in "xy"]
        used = [
            o
            for o in OPERATORS.values()
            if dtype in o.accepts and o.name not in ("cast", "bitcast", "select")
        ]
        before = ops.finish(*(ops.values.apply(o.name, *pair[: o.arity]) for o in used))
    after = transformed(before, PASS if dtype.is_narrow_float else f"{PASS}{{emulated={dtype}}}")
    assert dtype not in computed_types(after)
    assert_allowed(before, after, x, y)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("target", [0.0, -0.0, np.inf, -1.0, np.nan])
def test_nextafter_steps_in_the_narrow_type(dtype, target):
    x, y = every(dtype), np.full(2**16, target, dtype)
    (result,) = interpreter.run(transformed(traced(lambda x, y: np.nextafter(x, y), x, y), PASS), x, y)
    with np.errstate(all="ignore"):
        assert_same_bits(result, np.nextafter(x, y))


@pytest.mark.parametrize("dtype", NARROW)
def test_emulated_conversions_are_exact(dtype):
    with np.errstate(all="ignore"):
        wide = every(dtype).astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), wide * 3])
        near = np.append(near, np.float32([65519.996, 65520, 3.4e38]))
        expected = wide, near.astype(dtype)
    with settings.context(EMULATED_DTYPES=(np.dtype(dtype).name,)):
        convert = tk.jit(lambda x, y: (x.astype(np.float32), y.astype(dtype)))
        assert "apply shl" in convert.lower(every(dtype), near).text("kernel")
        for actual, wanted in zip(convert(every(dtype), near), expected, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("emulated", [(), ("f16",), ("f16", "f32")])
def test_a_fused_edge_is_rounded_and_a_sum_is_not(emulated):
    with settings.context(EMULATED_DTYPES=emulated):
        assert tk.jit(lambda x: x + 1 - x)(np.float16([2048]))[0] == 0
        assert tk.jit(lambda x: x.sum())(np.ones(4096, np.float16)) == 4096
        check(lambda a, b: np.exp(a) @ b, normal(9, 20, dtype=np.float16), normal(20, 5, dtype=np.float16))


@pytest.mark.parametrize(("name", "message"), [("int64", "no wider type"), ("float9", "cannot emulate")])
def test_what_cannot_be_emulated_is_refused(name, message):
    with settings.context(EMULATED_DTYPES=(name,)), pytest.raises(Exception, match=message):
        tk.jit(lambda x: x * x)(np.arange(3))
