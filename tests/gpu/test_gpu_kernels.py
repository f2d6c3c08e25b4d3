"""Whole programs under the default GPU pipeline, judged by the comparator."""

import re

import numpy as np
import pytest
from gpu_cases import BF16, CORE_PRODUCTS, GENERAL, PLAIN_PRODUCTS, Case, causal, matmul
from helpers import check, normal
from random_cases import random_case

import tolk_mlir as tk
from tolk_mlir import interpreter, settings
from tolk_mlir.driver.pipeline import Step
from tolk_mlir.driver.text import parse_module


def run(case, device):
    return check(case.function, *case.arrays(), device=device, dynamic=case.dynamic)


@pytest.mark.parametrize("name", [*GENERAL, *PLAIN_PRODUCTS])
def test_kernels_without_tensor_cores(name, gpu):
    lowered = run({**GENERAL, **PLAIN_PRODUCTS}[name], gpu)
    assert not any(b"mma" in kernel.code for kernel in lowered.kernels)


@pytest.mark.parametrize("name", CORE_PRODUCTS)
def test_kernels_on_tensor_cores(name, any_gpu):
    lowered = run(CORE_PRODUCTS[name], any_gpu)
    assert any(b"mma" in kernel.code for kernel in lowered.kernels)


@pytest.mark.parametrize(
    "case",
    [
        Case(matmul, [(70, 72), (72, 72)]),
        Case(lambda x, w: x @ w.T, [(70, 72), (72, 72)]),
        Case(causal, [(1, 2, 150, 64)] * 3),
        Case(lambda q, k, v: causal(q, k.swapaxes(-1, -2), v), [(1, 70, 40), (1, 40, 72), (1, 72, 128)]),
    ],
    ids=["product", "turned", "attention", "turned keys"],
)
def test_tf32(case, any_gpu):
    with settings.context(ALLOW_TF32=True):
        assert b"tf32" in run(case, any_gpu).kernels[0].code


@pytest.mark.parametrize("blocks", range(1, 9))
def test_every_count_of_blocks_up_to_the_depth_and_beyond(blocks, any_gpu):
    run(Case(matmul, [(72, 64 * blocks - 8), (64 * blocks - 8, 72)], BF16), any_gpu)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(matmul, [(3000, 328), (328, 2504)], BF16),
        Case(matmul, [(2048, 512), (512, 4096)], np.float16),
        Case(matmul, [(1500, 300), (300, 1700)]),
        Case(causal, [(4, 8, 700, 64)] * 3, BF16),
        Case(causal, [(4, 8, 512, 128)] * 3, BF16),
    ],
    ids=["ragged", "whole", "f32", "head 64", "head 128"],
)
def test_grids_that_fill_a_real_gpu(case, cuda):
    run(case, cuda)


@pytest.mark.parametrize("seed", range(24))
def test_random_sizes_and_settings(seed, any_gpu):
    case, chosen = random_case(seed)
    with settings.context(**chosen):
        run(case, any_gpu)


def test_a_long_scatter_goes_into_copies_in_parallel(gpu):
    bins = (np.arange(5000) ** 2 % 37 - 5).astype(np.int64)

    def histogram(counts, bins, weights):
        counts = counts.copy()
        np.add.at(counts, bins, weights)
        return counts

    arrays = normal(40), bins, normal(5000)
    lowered = check(histogram, *arrays, device=gpu)
    assert re.search(r"f32\[7\d, 40\]", lowered.text("kernel"))
    with pytest.raises(IndexError):
        lowered(arrays[0], bins + 9, arrays[2])


def assign(table, indices, updates):
    table[indices] = updates


def add_at_pairs(table, indices, updates):
    np.add.at(table, (indices % 7, indices % 5), updates)


@pytest.mark.parametrize(
    ("function", "table", "steps", "dynamic"),
    [
        (assign, (9, 40), 600, None),
        (assign, (30,), 50, {"indices": {0: "n"}, "updates": {0: "n"}}),
        (np.add.at, (12, 3, 132), 70, None),
        (add_at_pairs, (7, 5, 2), 40, None),
    ],
    ids=["rows", "symbolic", "adding", "two indices"],
)
def test_tasks_share_a_scatter_and_keep_its_order(function, table, steps, dynamic, gpu):
    indices = np.random.default_rng(0).integers(-table[0], table[0], steps)
    updates = normal(steps, *table[2 if function is add_at_pairs else 1 :])
    expected, found = normal(*table), normal(*table)
    function(expected, indices, updates)
    compiled = tk.jit(
        lambda table, indices, updates: function(table, indices, updates), device=gpu, dynamic=dynamic
    )
    lowered = compiled.lower(found, indices, updates)
    assert "tile.each" in lowered.text("tile")
    again = [found.copy(), indices, updates]
    compiled(found, indices, updates)
    interpreter.run(parse_module(lowered.text("tile")), *again)
    np.testing.assert_array_equal([found, again[0]], [expected] * 2)
    if function is not add_at_pairs:
        indices[-1] = table[0]
        with pytest.raises(IndexError):
            compiled(found, indices, updates)


@pytest.mark.parametrize(
    ("shapes", "stride", "groups", "dtype"),
    [
        ([(2, 64, 12, 11), (72, 64, 3, 3)], 1, 1, np.float16),
        ([(1, 48, 41, 41), (80, 24, 5, 5)], 2, 2, BF16),
        ([(1, 36, 30, 30), (64, 36, 3, 3)], 1, 1, np.float32),
    ],
    ids=["plain", "strided groups", "tf32"],
)
def test_a_convolution_is_copied_with_its_channels_last(shapes, stride, groups, dtype, any_gpu):
    def edit(pipeline):
        pipeline.replace(
            "tolk-arrange-windows", Step("tolk-arrange-windows", allow_tf32=True, least_products=0)
        )

    case = Case(lambda x, w: tk.nn.conv2d(x, w, None, stride, 1, 1, groups), shapes, dtype)
    with settings.context(ALLOW_TF32=True):
        lowered = check(case.function, *case.arrays(), device=any_gpu, pipeline=edit)
    (product,) = (kernel.code for kernel in lowered.kernels if b"mma" in kernel.code)
    assert b"cp.async.cg" in product and b"ld.global" not in product


@pytest.mark.parametrize(
    "case",
    [
        Case(causal, [(1, 1, 40, 512)] * 3, BF16),
        Case(causal, [(1, 1, 40, 24)] * 3, BF16, {name: {3: "head"} for name in "qkv"}),
        Case(causal, [(1, 1, 40, 256)] * 3, np.float64),
        Case(
            lambda s, v: tk.nn.softmax(s.astype(np.float32), -1).astype(BF16) @ v,
            [(70, 200), (200, 64)],
            BF16,
        ),
        Case(matmul, [(64, 0), (0, 64)], BF16),
        Case(matmul, [(0, 64), (64, 64)], BF16, {"x": {0: "n"}}),
    ],
    ids=["large head", "symbolic head", "doubles", "given scores", "no sum", "no rows"],
)
def test_what_the_special_schedules_do_not_expect(case, any_gpu):
    run(case, any_gpu)


@pytest.mark.gpu
def test_offsets_beyond_32_bits(cuda):
    x = np.zeros((2**20 + 128, 4096), np.int8)
    x[-1] = np.arange(4096) % 5
    w = np.ones((64, 4096), np.int8)
    both = tk.jit(lambda x, w: (x.max(0), x.sum(1), np.matmul(x, w.T, dtype=np.int32)), device=cuda)
    tops, sums, products = both(x, w)
    np.testing.assert_array_equal(tops, x[-1])
    np.testing.assert_array_equal(sums, products[:, 63])
    assert (np.flatnonzero(sums).tolist(), sums[-1]) == ([len(x) - 1], x[-1].sum())
