"""A graph that verifies either stays inside its arrays or is refused."""

import numpy as np
import pytest

import tolk_mlir as tk
from tolk_mlir.outcome import InvalidProgram


def compiled(body, device="cpu"):
    return tk.compile(f"tolk.func @f(%x: i64[n]) {{\n{body}\ntolk.return %y\n}}", device=device)


@pytest.mark.parametrize(
    ("body", "good", "expected", "bad"),
    [
        ("%y = tolk.slice %x from [3] by [2] : i64[2]", 6, [3, 5], 5),
        ("%y = tolk.slice %x from [n - 1] by [-2] : i64[2]", 3, [2, 0], 2),
        ("%y = tolk.slice %x from [1] by [1] : i64[n]", 0, [], 1),
        ("%y = tolk.reindex %x at [d0*n - 3*d0] : i64[3]", 5, [0, 2, 4], 6),
        ("%y = tolk.reindex %x at [d0*n - 3*d0] : i64[3]", 3, [0, 0, 0], 2),
        ("%y = tolk.reindex %x at [d0 mod n] : i64[3]", 2, [0, 1, 0], 0),
        ("%y = tolk.reindex %x at [d0*d0] : i64[3]", 5, [0, 1, 4], 4),
        ("%y = tolk.reindex %x at [(d0 + n - 3) floordiv 2] : i64[2]", 4, [0, 1], 2),
        ("%y = tolk.reshape %x : i64[(n + 1) floordiv 2, 2]", 2, [[0, 1]], 3),
        ("%y = tolk.pad %x before [1] with 7 : i64[4]", 2, [7, 0, 1, 7], 4),
        (
            "%c = tolk.constant 7 : i64[2]\n%y = tolk.insert %c into %x from [1] by [1] : i64[n]",
            3,
            [0, 7, 7],
            2,
        ),
        ("%c = tolk.constant 7 : i64[n - 2]\n%y = tolk.reduce add %c over [0] : i64[]", 4, 14, 1),
        ("%y = tolk.iota d0 floordiv (n - 2) : i64[3]", 4, [0, 0, 1], 1),
        ("%i = tolk.iota d0 mod n : i64[3]\n%y = tolk.gather %x[%i] : i64[3]", 2, [0, 1, 0], 0),
    ],
)
def test_a_call_that_would_go_outside_is_refused(device, body, good, expected, bad):
    function = compiled(body, device)
    assert function(np.arange(good)).tolist() == expected
    with pytest.raises((InvalidProgram, IndexError), match=r"\(n = |out of bounds"):
        function(np.arange(bad))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = tolk.reindex %x at [d0*m] : i64[2]", "no argument has a dimension named 'm'"),
        ("%y = tolk.reindex %x at [(2305843009213693953*d0) mod n] : i64[9]", "may not fit 64 bits"),
    ],
)
def test_a_view_that_no_size_makes_right_is_refused_at_once(body, message):
    with pytest.raises(InvalidProgram, match=message) as caught:
        compiled(body)
    assert caught.value.location


def test_one_plan_serves_every_position_and_no_other():
    @tk.jit
    def put(cache, at, row):
        cache[at] = row

    cache, row = np.zeros((300, 4), np.float32), np.ones(4, np.float32)
    for at in (7, *range(300)):
        put(cache, at, row * at)
    assert np.array_equal(cache, np.outer(np.arange(300), row))
    executable, arrays = put.lower(cache, 0, row).load(), (cache, row)
    assert len(executable._calls) == 1
    assert executable.attempt(*arrays, np.empty((299, 0), bool)) == ()
    assert executable.attempt(*arrays, np.empty((300, 0), bool)) is None
    with pytest.raises(IndexError):
        put(cache, 300, row)
