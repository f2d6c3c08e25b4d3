"""Whole programs under the default GPU pipeline, judged by the comparator."""

import re

import numpy as np
import pytest
from gpu_cases import BF16, CORE_PRODUCTS, GENERAL, PLAIN_PRODUCTS, Case, causal, matmul
from helpers import check, normal
from random_cases import random_case

from tolk_mlir import settings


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


@pytest.mark.parametrize("turned", [False, True])
def test_tf32(turned, gpu):
    case = Case((lambda x, w: x @ w.T) if turned else matmul, [(70, 72), (72, 72)])
    with settings.context(ALLOW_TF32=True):
        assert b"tf32" in run(case, gpu).kernels[0].code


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
