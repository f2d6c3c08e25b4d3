"""Random index expressions, conditions and layouts give the values and loads that NumPy computes."""

import random

import numpy as np
import pytest
from tile_harness import RUNNABLE, load, module_text

import tolk_mlir as tk
from tests.fuzz.guard_pages import fenced
from tolk_mlir.algebra.index import Index, bit_length, maximum, minimum

N = 11


def expression(rng, depth):
    terms = [
        Index.var(name) * rng.choice([1, 1, 1, -1, 2, 3, 16, 40]) for name in "gijkn" if rng.random() < 0.6
    ]
    total = sum(terms, Index.of(rng.randint(-9, 9)))
    if rng.random() < 0.2:
        total += Index.var("n") * Index.var(rng.choice("gij"))
    if depth and rng.random() < 0.5:
        inner = expression(rng, depth - 1)
        divisor = rng.choice([2, 3, 8, 16, Index.var("n"), Index.var("g")])
        calls = [
            inner // divisor,
            inner % divisor,
            minimum(inner, 7),
            maximum(inner, divisor),
            bit_length(inner),
        ]
        total += rng.choice(calls) * rng.choice([1, -1, 5])
    return total


def check(seed):
    rng = random.Random(seed)
    rows, registers, lanes = rng.choice([1, 2, 3, 4, 5]), rng.choice([1, 2]), rng.choice([1, 2, 4, 8, 16])
    dtype, numpy_type = rng.choice(
        [("f32", np.float32), ("u8", np.uint8), ("i16", np.int16), ("i64", np.int64)]
    )
    columns = registers * lanes
    at = dict(zip("gkij", np.indices((3, 2, rows, columns)), strict=True), n=N)
    at["k"] = at["k"] + 1
    offset, condition = expression(rng, 2), [expression(rng, 1) for _ in range(rng.randint(0, 2))]
    active = np.ones_like(at["g"], bool)
    for part in condition:
        active &= part.evaluate(at) >= 0
    offsets = offset.evaluate(at) + 0 * at["g"]
    first = int(offsets[active].min()) if active.any() else 0
    offset, offsets = offset - first, offsets - first
    x = (np.arange(offsets[active].max(initial=0) + 1) % 251 + 1).astype(numpy_type)

    def typed(name, *parts):
        dims = [dim for dim in "ij" if any(dim in part.variables for part in parts)]
        return name + f"<{', '.join(dims)}>" * bool(dims)

    where = f"where ({', '.join(f'{part} >= 0' for part in condition)})" * bool(condition)
    access, dense = f"[{offset}] {where}", f"[{rows * columns}*(2*g + k - 1) + {columns}*i + j]"
    distinct = len(set(offsets[active])) == active.sum()
    inputs = {"x": f"in {dtype}[{x.size}]", "size": "in u8[n]", "z": f"inout {dtype}[{x.size}]"}
    text = module_text(
        {**inputs, "y": f"out {dtype}{list(active.shape)}", "w": f"out i64{list(active.shape)}"},
        f"grid (g < 3) dims (i = [register {rows}], j = [register {registers}, vector {lanes}])",
        f"""tile.for k from 1 to 3 {{
          %v = tile.load %x{access} : {typed(dtype, offset, *condition)}
          tile.store %v to %y{dense}
          %index = tile.index {offset} : {typed("i64", offset)}
          tile.store %index to %w{dense}
          {f"tile.store %v to %z{access}" * int(distinct)}
          tile.yield
        }}""",
    )
    run = load(text, rng.choice(RUNNABLE), merge_accesses=rng.random() < 0.9)
    for at_end in (True, False):
        z, expected = fenced(np.zeros_like(x), at_end), np.zeros_like(x)
        y, w = run(fenced(x, at_end), np.zeros(N, np.uint8), z)
        np.testing.assert_array_equal(w, offsets, text)
        np.testing.assert_array_equal(y, np.where(active, x[np.where(active, offsets, 0)], 0), text)
        expected[offsets[active & distinct]] = x[offsets[active & distinct]]
        np.testing.assert_array_equal(z, expected, text)


@pytest.mark.parametrize("seed", range(40))
def test_random_access(seed):
    check(seed)


@pytest.mark.parametrize("lanes", [1, 4])
def test_what_is_compared_or_divided_may_pass_64_bits(lanes):
    n, j, most = Index.var("n"), Index.var("j"), 2**63 - 1
    value = (n + j + most - 1) // most + (j - most * n) % 1001 + minimum(2**62 * j + n, 20)
    test = (most - 4) * n - 2**62 * j * j - 2**62 * j - 1
    text = module_text(
        {"size": "in u8[n]", "y": "out i64[4]", "z": "out bool[4]"},
        f"dims (j = [register {4 // lanes}, vector {lanes}])",
        f"""%value = tile.index {value} : i64<j>
        %test = tile.test ({test} >= 0) : bool<j>
        tile.store %value to %y[j]
        tile.store %test to %z[j]""",
    )
    run = load(text)
    for size in (0, 2, 5):
        y, z = run(np.zeros(size, np.uint8))
        points = [{"n": size, "j": lane} for lane in range(4)]
        assert y.tolist() == [value.evaluate(point) for point in points]
        assert z.tolist() == [test.evaluate(point) >= 0 for point in points]


@pytest.mark.parametrize(
    "function", [lambda x: x[:, :: -(2**63)] + 1, lambda x: np.roll(x, 2**64 + 2, 1)], ids=["step", "roll"]
)
def test_huge_constants_beside_a_symbolic_size(function):
    x = np.arange(35, dtype=np.float32).reshape(5, 7)
    np.testing.assert_array_equal(tk.jit(function, dynamic={"x": {1: "n"}})(x), function(x))
