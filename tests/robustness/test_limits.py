"""Each limit of docs/limits.md has a clear refusal, and large programs cost in proportion."""

import resource
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import tolk_mlir as tk
from tolk_mlir.driver.text import parse_module, print_module
from tolk_mlir.outcome import InvalidProgram, ResourceExceeded, UserError
from tolk_mlir.support import limits

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def little_memory():
    """A refusal must come before the process has grown by 512 MiB."""
    old = resource.getrlimit(resource.RLIMIT_AS)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (512 << 20), old[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, old)


def nested(item, depth):
    return reduce(lambda inner, _: [inner], range(depth), item)


def divided(depth):
    return reduce(lambda inner, _: f"({inner} + n) floordiv 3 + d0", range(depth), "d0")


def iota(value, shape="4"):
    return f"tolk.func @f(%x: f32[n]) {{\n%y = tolk.iota {value} : i64[{shape}]\ntolk.return %y\n}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (iota("0", ", ".join("1" * 65)), "at most 64 dimensions"),
        (iota("0", f"{2**28}, {2**28 + 1}"), r"at most 2\*\*56 elements"),
        (iota(divided(65)), "nest more than 64 deep"),
        (iota("(" * 500 + "1" + ")" * 500), "nest at most 64 deep"),
        (iota("*".join(f"(n{axis} + 1)" for axis in range(40))), "terms|too large"),
        (iota(f"{2**62}*n*4"), "too large"),
        ("builtin.module {\n" * 100 + "}" * 100, "regions may nest at most 64 deep"),
    ],
    ids=["rank", "elements", "divisions", "parentheses", "terms", "coefficient", "regions"],
)
def test_text_past_a_limit(text, message, little_memory):
    with pytest.raises(InvalidProgram, match=message) as caught:
        tk.compile(text)
    assert caught.value.location


def test_the_deepest_index_expression_parses_back():
    module = parse_module(iota(divided(limits.MOST_NESTING)))
    assert parse_module(print_module(module)).is_structurally_equivalent(module)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: x[(None,) * 64], X, "at most 64 dimensions"),
        (lambda x: np.broadcast_to(x, (2**40, 2**40, 4)).sum(), X, r"at most 2\*\*56 elements"),
        (lambda x: nested(x, 300), X, "a result may nest at most 64 deep"),
        (lambda x: 1, nested(X, 2000), "nest more than 64 deep"),
    ],
    ids=["rank", "elements", "result", "argument"],
)
def test_a_function_past_a_limit(function, argument, message, little_memory):
    with pytest.raises(InvalidProgram, match=message) as caught:
        tk.jit(function)(argument)
    assert caught.value.location.file == __file__


def test_an_endless_loop_ends(monkeypatch):
    def endless(x):
        while True:
            x = x + x

    monkeypatch.setattr("tolk_mlir.frontends.numpy.trace.Trace.most_ops", 500)
    with pytest.raises(InvalidProgram, match="at most 500 ops"):
        tk.jit(endless)(X)


def test_a_launch_that_repeats_without_end(little_memory):
    text = tk.jit(lambda x: x + 1).lower(X).text("kernel")
    launch = next(line for line in text.splitlines() if "kernel.launch" in line)
    with pytest.raises(InvalidProgram, match="may repeat at most"):
        tk.compile(text.replace(launch, f"{launch} repeat {2**50}"))(X)


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda x: np.broadcast_to(x, (2**24, 2**24, 4)) + 1, X),
        (lambda x: np.sort(np.broadcast_to(x[0], 2**48))[0], X),
        (lambda x: x[0, 0], np.broadcast_to(X[0], (2**24, 2**24))),
    ],
    ids=["result", "temporary", "copy"],
)
def test_memory_that_cannot_be_had(function, argument):
    with pytest.raises(UserError) as caught:
        tk.jit(function)(argument)
    assert isinstance(caught.value.cause, ResourceExceeded) and caught.value.cause.requested >= 2**50


def test_a_result_that_only_the_cap_forbids(little_memory):
    spread = tk.jit(lambda x: np.broadcast_to(x, (2**28, 4)) + 1)
    with pytest.raises(UserError) as caught:
        spread(X)
    assert isinstance(caught.value.cause, ResourceExceeded)


def test_more_elements_than_32_bits_count(tmp_path):
    """The file is sparse, so only the pages that are touched cost anything."""

    def touch(x, rows, at):
        x[-1, 8:11] += 1
        x[rows, 9] = 5
        x[at, 20] = 6
        return x[49999, 7], x[::-9973].astype(np.int32).sum(1), x.T[7:11, rows]

    x, twin = (np.memmap(tmp_path / name, np.int8, "w+", shape=(90000, 50000)) for name in "xy")
    rows, x[49999, 7], twin[49999, 7] = np.array([3, 49999, 89998]), 9, 9
    for got, expected in zip(
        tk.jit(touch)(np.asarray(x), rows, 88000), touch(twin, rows, 88000), strict=True
    ):
        assert np.array_equal(got, expected)
    for row in (*rows, 88000, 89999):
        assert np.array_equal(x[row], twin[row]) and x[row].any()


def shuffled(x, count):
    return reduce(lambda x, _: x.reshape(6, 35).T.reshape(10, 21).T, range(count), x)


def test_reshapes_that_never_simplify(device):
    x = np.arange(210)
    assert np.array_equal(tk.jit(shuffled, device=device)(x, 8), shuffled(x, 8))


def test_a_symbolic_axis_is_sliced_many_times():
    shorten = tk.jit(lambda x: reduce(lambda x, _: x[1:], range(100), x), dynamic={"x": {0: "n"}})
    assert [shorten(np.arange(size)).tolist() for size in (102, 50)] == [[100, 101], []]


def updated(x, count):
    for row in range(count):
        x[row + 1] = x[row] * 2


GROWING = {
    "chain": lambda x, count: reduce(lambda x, step: x * x + step, range(4 * count), x),
    "outputs": lambda x, count: [x * step for step in range(2, count + 2)],
    "updates": updated,
    "pieces": lambda x, count: np.concatenate([x[step] * step for step in range(2, count + 2)]),
}


@pytest.mark.parametrize("name", GROWING)
def test_the_work_of_compiling_is_linear(name):
    """Counts Python's calls, which, unlike time, are the same on every run."""

    def calls(count):
        total = 0

        def tally(frame, event, argument):
            nonlocal total
            total += 1

        with tk.settings.context(CACHELEVEL=0, PARALLEL=0):
            sys.settrace(tally)
            try:
                tk.jit(lambda x: GROWING[name](x, count)).lower(np.ones((64, 4), np.float32))
            finally:
                sys.settrace(None)
        return total

    calls(5)
    assert calls(40) <= 12 * calls(4)
