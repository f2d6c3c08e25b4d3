"""The three interpreters, on hand-written IR, against NumPy."""

import math

import numpy as np
import pytest

from tolk_mlir import interpreter
from tolk_mlir.driver.text import parse_module
from tolk_mlir.outcome import CauseAt

X = np.random.default_rng(0).standard_normal((7, 7)).astype(np.float32)


def run(text, *arrays):
    module = parse_module(text)
    module.verify()
    return interpreter.run(module, *arrays)


def one_kernel(function, result="f32[n, n]", launch=""):
    return f"""
    kernel.program @main(%x: f32[n, n]) {{
      %y = kernel.alloc : {result}
      kernel.launch @k(%x, %y) {launch}
      kernel.return %y
    }}
    {function.replace("@k", f"@k(%x: in f32[n, n], %y: out {result})")}"""


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("slice %x from [n - 1, 1] by [-1, 2] : f32[n, 3]", X[::-1, 1::2]),
        ("reindex %x at [d0, (d0 + 1) mod n] : f32[n]", np.roll(X, -1, 1).diagonal()),
        ("pad %x before [1, 0] with 2.0 : f32[n + 1, n + 2]", np.pad(X, [(1, 0), (0, 2)], constant_values=2)),
        ("contract %x, %x as (k, a), (b, k) -> (b, a) : f32[n, n]", X @ X),
        ("reduce max %x over [0] : f32[n]", X.max(0)),
        ("scan add %x : f32[n, n]", X.cumsum(1)),
        ("iota n - d0 : i64[n]", 7 - np.arange(7)),
        ("erf %x : f32[n, n]", np.vectorize(math.erf)(X)),
    ],
)
def test_graph_op(op, expected):
    (y,) = run(f"tolk.func @f(%x: f32[n, n]) {{ %y = tolk.{op} \n tolk.return %y }}", X)
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6)


SCATTER = """
tolk.func @f(%x: i32[n], %i: i64[3], %v: i32[3]) requires (n >= 2 else "too short") {
  %new = tolk.scatter add %v into %x[%i] : i32[n]
  tolk.update %x = %new
  tolk.return %x
}"""


def test_update_leaves_the_old_value_to_other_uses():
    x = np.int32([1, 2])
    (old,) = run(SCATTER, x, np.int64([0, -1, 0]), np.int32([10, 20, 30]))
    assert (old.tolist(), x.tolist()) == ([1, 2], [41, 22])


def test_refusals():
    with pytest.raises(IndexError):
        run(SCATTER, np.int32([1, 2]), np.int64([0, 2, 0]), np.int32([1, 2, 3]))
    with pytest.raises(CauseAt, match="too short"):
        run(SCATTER, np.int32([1]), np.int64([0, 0, 0]), np.int32([1, 2, 3]))


FOLD = """kernel.func @k axes (i < n, j < n) {
  %row = kernel.load %x[n*i + j] where (j <= i) : f32<i, j>
  %zero = kernel.constant 0.0 : f32
  %start = kernel.broadcast %zero : f32<i>
  %total = kernel.fold j where (SKIP) carrying (%sum = %start) {
    %next = kernel.contract %row, %row over (j) plus %sum : f32<i>
    kernel.yield %next
  } : f32<i>
  kernel.store %total to %y[i]
}"""


def test_fold_honours_its_condition():
    right, wrong = (run(one_kernel(FOLD.replace("SKIP", c), "f32[n]"), X)[0] for c in ("j <= i", "j < i"))
    np.testing.assert_allclose(right, (np.tril(X) ** 2).sum(1), rtol=1e-6)
    assert wrong[0] == 0


def test_serial_takes_one_point_at_a_time():
    scan = """kernel.func @k axes (i < n, j < n) {
      %row = kernel.load %x[n*i + j] : f32<i, j>
      %zero = kernel.constant 0.0 : f32
      %start = kernel.broadcast %zero : f32<i>
      %total = kernel.serial j carrying (%sum = %start) {
        %one = kernel.reduce add %row over (j) : f32<i>
        %next = kernel.apply add %one, %sum : f32<i>
        kernel.store %next to %y[n*i + j]
        kernel.yield %next
      } : f32<i>
    }"""
    np.testing.assert_array_equal(run(one_kernel(scan), X)[0], X.cumsum(1))


SQUARE = """tile.func @k grid (g < n) dims (t = [vector 8]) {
  %zero = tile.constant 0.0 : f32
  %start = tile.broadcast %zero : f32<t>
  %sum = tile.for k from 0 to n carrying (%partial = %start) {
    %a = tile.load %x[n*g + k] : f32
    %b = tile.load %x[n*k + t] where (t < n) : f32<t>
    %next = tile.dot %a, %b plus %partial : f32<t>
    tile.yield %next
  } : f32<t>
  tile.store %sum to %y[n*g + t] where (t <= n - 1)
}"""


def test_tile_function():
    np.testing.assert_allclose(run(one_kernel(SQUARE), X)[0], X @ X, atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("where (t < n)", "", "touches element 49"),
        ("t <= n - 1", "t <= n - 2", "never writes element 6"),
        ("%y[n*g + t]", "%y[t]", "another task"),
        ("%y[n*g + t]", "%y[g]", "different values"),
    ],
)
def test_faults(old, new, message):
    with pytest.raises(interpreter.Fault, match=message):
        run(one_kernel(SQUARE.replace(old, new)), X)


def test_a_wrong_memory_plan_shows():
    text = """
    kernel.program @main(%x: f32[7]) {
      %a = kernel.alloc at 0 : f32[7]
      %b = kernel.alloc at SECOND : f32[7]
      %y = kernel.alloc : f32[7]
      kernel.launch @add(%x, %x, %a)
      kernel.launch @add(%x, %x, %b) repeat 2
      kernel.launch @add(%a, %x, %b)
      kernel.launch @add(%a, %b, %y)
      kernel.return %y
    }
    kernel.func @add(%a: in f32[7], %b: in f32[7], %y: out f32[7]) axes (i < 7) {
      %left = kernel.load %a[i] : f32<i>
      %right = kernel.load %b[i] : f32<i>
      %sum = kernel.apply add %left, %right : f32<i>
      kernel.store %sum to %y[i]
    }"""
    np.testing.assert_allclose(run(text.replace("SECOND", "64"), X[0])[0], 5 * X[0], rtol=1e-6)
    with pytest.raises(interpreter.Fault, match="overlaps"):
        run(text.replace("SECOND", "0"), X[0])
