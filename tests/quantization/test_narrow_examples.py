"""The examples give the right answers, and keep nothing wide in memory."""

import math
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import tolk_mlir as tk


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py")))


def largest_temporary(lowered):
    shapes = re.findall(r"kernel\.alloc.* : \w+\[([\d, ]+)\]", lowered.text("kernel"))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def test_mixture_of_experts(device):
    moe = example("mixture_of_experts")
    given, compiled = moe.arguments(tokens=2), tk.jit(moe.layer, device=device)
    np.testing.assert_allclose(compiled(*given), moe.reference(*given), atol=1e-5)
    assert largest_temporary(compiled.lower(*given)) < moe.WIDTH * moe.HIDDEN // 8


def test_narrow_cache(device):
    cache = example("narrow_cache")
    compiled = tk.jit(cache.step, device=device)
    (results, keys, values), (expected, *stored) = cache.decode(compiled, 4), cache.decode(cache.step, 4)
    np.testing.assert_allclose(results, expected, atol=1e-5)
    assert (keys.tobytes(), values.tobytes()) == tuple(each.tobytes() for each in stored)
    assert largest_temporary(compiled.lower(*results[:3], keys, values, 3)) < keys.size // 8
