"""The numerical side of the passes that settings switch on and off."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tolk_mlir as tk
from tolk_mlir import settings
from tolk_mlir.outcome import InvalidProgram


@pytest.mark.parametrize("dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_fast_division_is_exact(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    divisors = [3, 7, 8, 100, high // 2 + 1, high // 2 + 2, high]
    edges = [k * d + off for d in divisors for k in (0, 1, -1, high // d, low // d + 1) for off in (-1, 0, 1)]
    drawn = np.random.default_rng(0).integers(low, high, 2000, dtype, endpoint=True)
    x = np.concatenate([drawn, np.array([low, high, *(e for e in edges if low <= e <= high)], dtype)])

    def divide(x):
        return [result for divisor in divisors for result in (x // divisor, x % divisor)]

    with settings.context(DISABLE_FAST_IDIV=False):
        np.testing.assert_array_equal(tk.jit(divide)(x), divide(x))
        text = tk.jit(divide).lower(x).text("tile")
    assert "apply shr" in text and ("apply floordiv" in text) == dtype.endswith("64")


def test_the_order_changes_no_bit(capsys):
    def mix(x, y):
        return -x + np.sqrt(abs(y) + 1) * (x * y - 3)

    x, y = np.random.default_rng(0).standard_normal((2, 101), np.float32)
    for by_structure in (False, True):
        with settings.context(TUPLE_ORDER=by_structure, DEBUG_LINEARIZE=by_structure):
            np.testing.assert_array_equal(tk.jit(mix)(x, y), mix(x, y))
        assert ("tile.apply sqrt" in capsys.readouterr().out) == by_structure


def attention(q, k, v):
    s = np.where(np.tri(q.shape[0], k.shape[0], dtype=bool, like=q), q @ k.T, -np.inf)
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True) @ v


FILTERS = np.arange(108, dtype=np.float32).reshape(12, 3, 3)
FUNCTIONS = {
    "attention": attention,
    "matmul": lambda q, k, v: q.T @ k + 1,
    "norm": lambda q, k, v: (q - q.mean(-1, keepdims=True)) / q.std(-1, keepdims=True),
    "views": lambda q, k, v: np.pad(np.concatenate([q[::-1], k]).T, 2).reshape(-1)[1::3],
    "scan": lambda q, k, v: np.cumsum(q, 0).sum() + np.roll(k, 3, 1),
    "gather": lambda q, k, v: q[k.argmax(0)],
    "windows": lambda q, k, v: np.einsum("ijab,cab->cij", sliding_window_view(q, (3, 3)), FILTERS),
    "sort": lambda q, k, v: np.sort(q, 0),
}


@pytest.mark.parametrize("dynamic", [None, {name: {0: "n"} for name in "qkv"}], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_what_the_compiler_makes_is_proved_in_bounds(name, dynamic):
    arrays = np.random.default_rng(0).standard_normal((3, 37, 21), np.float32)
    with settings.context(CHECK_OOB=True):
        assert tk.jit(FUNCTIONS[name], dynamic=dynamic).lower(*arrays).kernels


def test_an_unproved_access_is_refused_even_on_a_warm_cache():
    text = (
        tk.jit(lambda x: x + 1)
        .lower(np.ones(4096, np.float32))
        .text("tile")
        .replace("load %x[", "load %x[1 + ")
    )
    tk.compile(text)
    with settings.context(CHECK_OOB=True), pytest.raises(InvalidProgram, match="may be out of bounds"):
        tk.compile(text)


def test_the_runs_of_a_symbolic_sum_are_proved_in_bounds():
    total = tk.jit(lambda x: x[:, 1:].sum(), dynamic={"x": {0: "n", 1: "m"}})
    with settings.context(CHECK_OOB=True, BEAM_STRICT_MODE=True):
        assert total(np.ones((9, 91), np.float32)) == 810
