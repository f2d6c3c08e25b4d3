"""Running graph passes, and judging the graph that they leave by the interpreter."""

import numpy as np

from tolk_mlir import interpreter
from tolk_mlir.driver.pipeline import Pipeline
from tolk_mlir.driver.stages import run_passes
from tolk_mlir.driver.verify import verify
from tolk_mlir.frontends.numpy.variant import trace_call


def traced(function, *arrays, dynamic=None):
    return trace_call(function, arrays, {}, dynamic or {}, {})[0].module


def transformed(module, passes):
    result = module.clone()
    run_passes(result, Pipeline(passes))
    verify(result)
    return result


def names(module):
    return [op.name.removeprefix("tolk.") for op in module.walk()]


def assert_allowed(before, after, *arrays):
    verdict = interpreter.check(before, lambda *given: interpreter.run(after, *given), arrays)
    assert verdict.ok, str(verdict)


def assert_same_bits(actual, expected):
    """But for which NaN it is."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        same = (actual.view(bits) == expected.view(bits)) | ((actual != actual) & (expected != expected))
    assert same.all(), f"{actual[~same]} is not {expected[~same]}"
