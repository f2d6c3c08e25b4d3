"""Holds a traced function to what NumPy itself does with it."""

import copy

import ml_dtypes
import numpy as np

import tolk_mlir as tk
from tolk_mlir import interpreter
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.frontends.numpy.recipe import MISS
from tolk_mlir.frontends.numpy.variant import trace_call

DTYPES = [dtype.numpy for dtype in DType]


def integers(*shape, low=-9, high=10, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def assert_same(actual, expected):
    """Types, dtypes, shapes and integers are equal. Floats are near: the comparator judges the rest."""
    if isinstance(expected, np.ndarray | np.generic):
        assert type(actual) is type(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype.newbyteorder("="), expected.shape)
        if not DType.of(expected.dtype).is_float:
            np.testing.assert_array_equal(actual, expected)
            return
        step = 16 * float(ml_dtypes.finfo(actual.dtype).eps)
        actual, expected = (np.asarray(item, np.float64) for item in (actual, expected))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if expected.ndim else 1
        np.testing.assert_allclose(actual, expected, rtol=step, atol=step * min(scale, 8))
    elif isinstance(expected, dict):
        assert type(actual) is type(expected)
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, tuple | list):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert (type(actual), actual) == (type(expected), expected)


def interpreted(function, dynamic=None):
    """Like `tk.jit`, but the graph is interpreted."""

    variants = []

    def call(*args, **kwargs):
        variant = next((v for v in variants if v.gather(args, kwargs) is not MISS), None)
        if variant is None:
            variant, _ = trace_call(function, args, kwargs, dynamic or {}, {})
            variant.module.verify()
            variants.append(variant)
        inputs, needs = variant.gather(args, kwargs)
        return variant.rebuild(interpreter.run(variant.module, *inputs), *needs)

    return call


def agrees(function, *args, run):
    """`run` returns what `function` does, and leaves its arguments as that does."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    assert_same(run(*ours), expected)
    assert_same(ours, theirs)


def check(function, *args, device="cpu", dynamic=None):
    """The graph means what NumPy does, and so does the compiled function, within the comparator's bounds."""
    agrees(function, *args, run=interpreted(function, dynamic))
    compiled = tk.jit(function, device=device, dynamic=dynamic)
    agrees(function, *args, run=compiled)
    _, (inputs, _) = trace_call(function, args, {}, dynamic or {}, {})
    lowered = compiled.lower(*args)
    verdict = interpreter.check(lowered.module, lowered.run, inputs)
    assert verdict.ok, str(verdict)
