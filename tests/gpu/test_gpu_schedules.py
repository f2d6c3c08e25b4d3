"""The schedules that large problems get, on small ones: as if the GPU had few cores."""

from dataclasses import replace

import numpy as np
import pytest
from gpu_cases import BF16, CORE_PRODUCTS, E4M3, E5M2, LENGTHS, ROWS, Case, attention, causal, matmul
from helpers import check, normal

import tolk_mlir as tk
from tolk_mlir import settings, targets
from tolk_mlir.algebra.dtypes import DType


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    for name in ("sm_80", "sm_90a"):
        monkeypatch.setitem(targets._DESCRIBED, name, replace(targets.get_target(name), cores=2))
    with settings.context(CACHELEVEL=0, SCACHE=0):
        yield


def run(case, device, *expected):
    lowered = check(case.function, *case.arrays(), device=device, dynamic=case.dynamic)
    text = lowered.text("kernel") + lowered.text("tile")
    assert [part for part in expected if part not in text] == []
    return lowered


@pytest.fixture(params=["sim:sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request):
    device = request.getfixturevalue("cuda") if request.param == "cuda" else request.param
    if targets.get_target("sm_90a").name != run(CORE_PRODUCTS["short sum"], device).target.name:
        pytest.skip("the GPU is no Hopper")
    return device


@pytest.mark.parametrize(
    "case",
    [
        Case(matmul, [(512, 136), (136, 512)], BF16),
        Case(matmul, [(500, 328), (328, 488)], np.float16),
        Case(lambda x, w: matmul(x, w.T), [(256, 128), (1024, 128)], BF16),
        Case(matmul, [(300, 72), (72, 512)], BF16, ROWS),
    ],
    ids=["whole", "ragged", "turned", "symbolic"],
)
def test_persistent_clusters(case, hopper):
    run(case, hopper, "persist(2)", *["among 2"] * (not case.dynamic), "hint boxed", "tile.producer")


def test_an_odd_number_of_blocks_gets_no_cluster(hopper):
    assert "among" not in run(Case(matmul, [(384, 64), (64, 768)], BF16), hopper, "group(3)").text("tile")


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case(causal, [(1, 2, 512, 64)] * 3, BF16), "balance()"),
        (Case(causal, [(1, 2, 600, 128)] * 3, np.float16), "balance()"),
        (Case(causal, [(1, 2, 300, 64)] * 3, BF16, LENGTHS), "balance()"),
        (Case(attention, [(1, 2, 256, 256), *[(1, 2, 200, 256)] * 2], BF16), "persist(2)"),
        (Case(attention, [(1, 2, 256, 256), *[(1, 2, 40, 256)] * 2], BF16), "persist(2)"),
    ],
    ids=["even", "odd", "symbolic", "wide", "one block"],
)
def test_attention_in_turns(case, expected, hopper):
    run(case, hopper, expected, "tile.take_turn")


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("depth", [48, 4096])
def test_fp8_cores_within_their_own_bound(dtype, depth, hopper):
    x, w = np.abs(normal(136, depth, dtype=dtype)), np.abs(normal(256, depth, dtype=dtype, seed=1))
    names = [core.name for core in targets.get_target("sm_90a").tensor_cores]
    product = tk.jit(lambda x, w: np.matmul(x, w.T, dtype=np.float32), device=hopper)
    with settings.context(TC_SELECT=names.index(f"wgmma_{DType.of(dtype)}"), SPLIT_REDUCEOP=False):
        assert f"f32.{DType.of(dtype)}" in product.lower(x, w).text("asm")
        result = product(x, w)
    # Every product is positive, so truncation adds up, and would grow with the depth if sums stayed short.
    np.testing.assert_allclose(result, x.astype(float) @ w.astype(float).T, rtol=2**-8)


@pytest.mark.parametrize("blocks", [1, 2, 5, 8])
@pytest.mark.parametrize("turned", [False, True])
def test_tf32_is_rounded_by_the_copy_engine(blocks, turned, hopper):
    depth = 32 * blocks - 4
    shapes = [(132, depth), (136, depth) if turned else (depth, 136)]
    with settings.context(ALLOW_TF32=True):
        lowered = run(Case(lambda x, w: x @ (w.T if turned else w), shapes), hopper, "on wgmma_tf32")
    assert [each.rounds for each in lowered.kernels[0].tensor_maps] == [True, True]


@pytest.mark.parametrize("depth", [64, 63], ids=["by the engine", "by threads"])
def test_tf32_factors_are_rounded_and_not_cut_short(depth, hopper):
    x = normal(72, depth)
    x[:3, 0] = np.inf, -np.inf, np.nan
    # A tie may go either way.
    x.view(np.uint32)[3:] |= 1
    one = np.eye(72, depth, dtype=np.float32)
    names = [core.name for core in targets.get_target("sm_90a").tensor_cores]
    with settings.context(ALLOW_TF32=True, TC_SELECT=names.index("wgmma_tf32")):
        product = tk.jit(lambda x, w: x @ w.T, device=hopper)
        left, right = product(x, one), product(one, x).T
        assert bool(product.lower(x, one).kernels[0].tensor_maps) == (depth == 64)
    nearest = (x.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32)
    for result in (left, right):
        np.testing.assert_array_equal(result[3:, :depth], nearest[3:])
        np.testing.assert_array_equal(result[:3, 0], x[:3, 0])


def test_large_blocks_of_mma_have_no_bank_conflicts():
    for case in (
        Case(matmul, [(256, 256), (256, 256)], BF16),
        Case(lambda x, w: matmul(x.T, w.T), [(256, 256)] * 2, BF16),
    ):
        lowered = run(case, "sim:sm_80", "tile.wait", "hint regrouped")
        (counters,) = lowered.load().count(*case.arrays())
        assert counters.tensor_core_instructions == 256**3 // (16 * 8 * 16)
        assert counters.bank_conflicts == 0
        assert counters.sectors_per_request == 16


def test_inputs_that_are_read_once_leave_the_cache_first(hopper, monkeypatch):
    monkeypatch.setitem(targets._DESCRIBED, "sm_90a", replace(targets.get_target("sm_90a"), l2_bytes=1 << 16))
    lowered = run(Case(lambda x, y, row: x * y + row, [(15, 512), (15, 512), (512,)]), hopper, "stream(x)")
    assert "stream(row)" not in lowered.text("kernel")
    assert b"ld.global.cs" in lowered.kernels[0].code
    run(Case(matmul, [(4, 256), (256, 1024)]), hopper)


@pytest.mark.parametrize(
    ("shape", "expected"), [((1, 2, 520, 24), "group(2)"), ((1, 2, 130, 64), "reverse()")]
)
def test_attention_by_fma(shape, expected, hopper):
    run(Case(causal, [shape] * 3), hopper, expected)


def test_large_blocks_of_fma():
    run(Case(matmul, [(250, 40), (40, 260)]), "sim:sm_80", "tile.matrix")
    run(Case(lambda x, w: x.T @ w.T, [(40, 256), (256, 40)]), "sim:sm_80", "tile.matrix")
