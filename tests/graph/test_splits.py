"""Long reductions and scans in two stages."""

import numpy as np
import pytest
from graph_support import assert_allowed, names, traced, transformed
from helpers import check, normal

import tolk_mlir as tk
from tolk_mlir import interpreter, settings
from tolk_mlir.dialects import tolk

REDUCTIONS = [
    (lambda x: x.sum(), (1009,)),
    (lambda x: x.max(), (7, 11, 13)),
    (lambda x: x.min((0, 2)), (5, 3, 127)),
    (lambda x: x.sum(0), (257, 5)),
    (lambda x: x.T.sum(1), (256, 5)),
    (lambda x: x.sum((0, 1)), (3, 101, 2)),
    (lambda x: (x | 1).prod(), (331,)),
    (lambda x: (x > -90).all(), (331,)),
    (lambda x: x @ x, (997,)),
    (lambda x: x.T @ x, (211, 3)),
    (lambda x: x[:, 0] @ x, (211, 3)),
    (lambda x: x @ x[0], (3, 211)),
    (lambda x: np.einsum("abi,abj->ij", x, x), (3, 67, 2)),
]


def integers(*shape):
    return np.random.default_rng(0).integers(-99, 0, shape)


def stages(module):
    return sum(name in ("reduce", "contract") for name in names(module))


@pytest.mark.parametrize("target", ["host", "sm_80"])
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("function", "shape"), REDUCTIONS)
def test_each_element_is_taken_once(function, shape, symbolic, target):
    axis = int(np.argmax(shape))
    before = traced(function, integers(*shape), dynamic={"x": {axis: "n"}} if symbolic else None)
    after = transformed(before, f"tolk-split-reductions{{target={target} threshold=16}}")
    assert stages(after) > stages(before)
    for length in (shape[axis], 1, 9, 5000) if symbolic else (shape[axis],):
        x = integers(*shape[:axis], length, *shape[axis + 1 :])
        np.testing.assert_array_equal(interpreter.run(after, x)[0], function(x))


def first_stage(function, shape, options):
    module = transformed(traced(function, np.zeros(shape, np.float32)), f"tolk-split-reductions{{{options}}}")
    return next(int(op.tensor.size) for op in module.walk() if isinstance(op, tolk.ReduceOp))


def test_a_gpu_gets_more_pieces_within_the_limit():
    assert first_stage(lambda x: x.sum(), 2**24, "target=x86-64-v3") == 128
    assert first_stage(lambda x: x.sum(), 2**24, "target=sm_90a") == 1024
    assert first_stage(lambda x: x.sum(0), (4096, 4096), "target=sm_90a") == 32 * 4096
    assert 4096 < first_stage(lambda x: x.sum(0), (4096, 4096), "target=sm_90a size=14") <= 2**14
    assert first_stage(lambda x: x.sum(1), (4096, 4096), "target=sm_90a") == 4096


@pytest.mark.parametrize(
    ("values", "kernels"),
    [
        ({}, 2),
        ({"SPLIT_REDUCEOP": False}, 1),
        ({"REDUCEOP_SPLIT_THRESHOLD": 200004}, 1),
        ({"REDUCEOP_SPLIT_SIZE": 0}, 1),
    ],
)
def test_the_settings_act(values, kernels):
    with settings.context(**values):
        assert len(check(lambda x: x.sum(), normal(200003)).kernels) == kernels


def test_one_program_sums_every_length():
    total = tk.jit(lambda x: x.sum(), dynamic={"x": {0: "n"}})
    for length in (5, 0, 1, 16385, 3000017):
        assert total(integers(length)) == integers(length).sum()


def test_partial_sums_of_a_narrow_type_are_not_rounded():
    x = np.repeat(np.float16([4, -4]), 2**16)
    assert tk.jit(lambda x: x.sum())(x) == 0


@pytest.mark.parametrize("function", [lambda x: x.cumsum(-1), lambda x: np.maximum.accumulate(x, -1)])
@pytest.mark.parametrize("dtype", [np.int64, np.float16, np.float32])
def test_blocked_scans(function, dtype):
    before = traced(function, normal(2, 5, dtype=dtype), dynamic={"x": {1: "n"}})
    after = transformed(before, "tolk-split-scans{target=sm_80}")
    assert names(after).count("scan") > 1
    for length in (0, 1, 2048, 2049, 6200):
        assert_allowed(before, after, (normal(2, length) * 9).astype(dtype))


def test_a_long_running_sum_never_falls():
    result = tk.jit(lambda x: x.cumsum())(np.abs(normal(300007)) ** 9)
    assert (np.diff(result) >= 0).all()
    np.testing.assert_array_equal(tk.jit(lambda x: x.cumsum())(integers(300007)), integers(300007).cumsum())


def decode(s, v):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(("keys", "split"), [(2048, True), (2063, False)])
def test_few_queries_share_out_their_keys(keys, split, device):
    s, v = normal(2, 5, keys) * 9, normal(2, keys, 16, seed=1)
    s[0, 0, 5:] = s[0, 1] = s[0, 2, :-1] = -np.inf
    s[0, 3, 700], s[0, 4, 9] = np.nan, np.inf
    lowered = check(decode, s, v, device=device)
    assert (len(lowered.kernels) > 1) == split and "kernel.fold" in lowered.text("kernel")


def test_one_program_multiplies_every_length():
    gram = tk.jit(lambda x: x.T @ x, dynamic={"x": {0: "n"}})
    for length in (5, 0, 1, 16385, 50021):
        x = integers(length, 3)
        np.testing.assert_array_equal(gram(x), x.T @ x)


@pytest.mark.parametrize("kind", [np.add, np.maximum])
def test_a_histogram_fills_several_copies_on_a_cpu(kind):
    def histogram(counts, bins, weights):
        kind.at(counts, bins, weights)

    bins, weights = integers(70001) % 37 - 5, integers(70001) + 50
    counts, expected = integers(37), integers(37)
    assert "reduce" in tk.jit(histogram).lower(counts, bins, weights).text("kernel")
    tk.jit(histogram)(counts, bins, weights)
    histogram(expected, bins, weights)
    np.testing.assert_array_equal(counts, expected)
