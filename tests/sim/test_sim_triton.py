"""The simulator against an oracle that shares nothing with it: PTX that Triton compiles."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from sim_support import deletions, run
from triton.backends.compiler import GPUTarget

from tolk_mlir.runtime.sim.counters import Counters
from tolk_mlir.runtime.sim.hazards import Hazard, Kind
from tolk_mlir.runtime.sim.tensor_maps import TensorMap

DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp64": np.float64,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "i8": np.int8,
}


@functools.cache
def compiled(function, types, capability, warps=4, stages=3, **constants):
    types = re.findall(r"tensordesc<[^>]*>|[^,\s]+", types)
    signature = dict(zip(function.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(types) if name[0] == "*"}
    return triton.compile(
        triton.compiler.ASTSource(function, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": warps, "num_stages": stages},
    )


def launch(kernel, arguments, grid, ptx=None, **options):
    threads, shared = 32 * kernel.metadata.num_warps, kernel.metadata.shared
    run(ptx or kernel.asm["ptx"], [*arguments, 0, 0], grid, threads, shared, **options)


def small_integers(shape, name, seed):
    """Products and sums of these are exact, so that any misplaced element shows."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(DTYPES[name])


@triton.jit
def row_statistics(x, softmax, running, largest, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    inside, start = at < columns, tl.program_id(0) * columns
    row = tl.load(x + start + at, inside, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(softmax + start + at, weights / tl.sum(weights), inside)
    tl.store(running + start + at, tl.cumsum(tl.where(inside, row, 0).to(tl.int32)), inside)
    tl.store(largest + tl.program_id(0), tl.argmax(row, 0))


@pytest.mark.parametrize("seed", [None, 1])
def test_reductions_scans_and_shuffles(seed):
    kernel = compiled(row_statistics, "*fp32,*fp32,*i32,*i32,i32", 80, BLOCK=512)
    x = np.random.default_rng(0).normal(0, 4, (5, 411)).astype(np.float32)
    softmax, running, largest = np.zeros_like(x), np.zeros(x.shape, np.int32), np.zeros(5, np.int32)
    launch(kernel, [x, softmax, running, largest, 411], 5, seed=seed)
    weights = np.exp(x.astype(float) - x.max(1, keepdims=True))
    np.testing.assert_allclose(softmax, weights / weights.sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_array_equal(running, x.astype(np.int32).cumsum(1))
    np.testing.assert_array_equal(largest, x.argmax(1))


@triton.jit
def transpose(x, y, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(y + at, tl.trans(tl.load(x + at)))


@pytest.mark.parametrize("name", ["i8", "fp16", "fp32"])
def test_transposition_through_shared_memory(name):
    x = small_integers((64, 64), name, 0)
    y = np.zeros_like(x)
    launch(compiled(transpose, f"*{name},*{name}", 90, N=64), [x, y], 1)
    np.testing.assert_array_equal(y, x.T)


@triton.jit
def product(a, b, c, K: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr, FLIPS: tl.constexpr):
    m, n, k = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, N), tl.arange(0, STEP)
    total = tl.zeros((64, N), c.dtype.element_ty)
    for start in range(0, K, STEP):
        if FLIPS & 1:
            left = tl.load(a + m[:, None] + (start + k)[None, :] * 128)
        else:
            left = tl.load(a + m[:, None] * K + (start + k)[None, :])
        if FLIPS & 2:
            right = tl.load(b + (start + k)[:, None] + n[None, :] * K)
        else:
            right = tl.load(b + (start + k)[:, None] * N + n[None, :])
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + m[:, None] * N + n[None, :], total)


def multiply(name, capability, step, columns, flips):
    """The kernel, and a function that runs and checks it."""
    depth, total = 5 * step, {"i8": "i32", "fp64": "fp64"}.get(name, "fp32")
    kernel = compiled(
        product, f"*{name},*{name},*{total}", capability, K=depth, N=columns, STEP=step, FLIPS=flips
    )
    a, b = small_integers((128, depth), name, 1), small_integers((depth, columns), name, 2)

    def check(**options):
        c = np.zeros((128, columns), np.int32 if name == "i8" else DTYPES[total])
        launch(kernel, [a.T.copy() if flips & 1 else a, b.T.copy() if flips & 2 else b, c], 2, **options)
        np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))

    return kernel, check


@pytest.mark.parametrize(
    ("name", "capability", "step", "columns", "flips", "forms"),
    [
        ("fp16", 80, 32, 32, 0, ["m16n8k16.row.col.f32.f16", "x4.shared", ".trans", "cp.async.cg"]),
        ("bf16", 80, 32, 32, 3, ["m16n8k16.row.col.f32.bf16", ".trans"]),
        ("fp32", 80, 16, 32, 2, ["m16n8k8.row.col.f32.tf32"]),
        ("fp64", 80, 16, 32, 0, ["m8n8k4.row.col.f64"]),
        ("fp64", 90, 16, 32, 2, ["m16n8k16.row.col.f64"]),
        ("i8", 80, 64, 32, 2, ["m16n8k32.row.col.satfinite.s32.s8"]),
        ("fp8e4nv", 89, 64, 32, 2, ["m16n8k32.row.col.f32.e4m3"]),
        # A row of 16, 32 or 64 such elements gets a swizzle of 32, 64 or 128 bytes.
        ("fp16", 90, 16, 16, 0, ["m64n16k16.f32.f16"]),
        ("bf16", 90, 32, 32, 1, ["m64n32k16.f32.bf16"]),
        ("fp16", 90, 64, 128, 0, ["m64n128k16.f32.f16"]),
        ("bf16", 90, 32, 64, 2, ["m64n64k16.f32.bf16"]),
        ("fp32", 90, 32, 32, 2, ["m64n32k8.f32.tf32"]),
        ("i8", 90, 64, 32, 2, ["m64n32k32.s32.s8"]),
        ("fp8e4nv", 90, 128, 32, 2, ["m64n32k32.f32.e4m3"]),
    ],
)
def test_pipelined_products(name, capability, step, columns, flips, forms):
    kernel, check = multiply(name, capability, step, columns, flips)
    ptx = kernel.asm["ptx"]
    assert all(form in ptx for form in forms)
    if capability == 90:
        # Triton has no proxy fence between cp.async and wgmma, where the simulator asks for one.
        ptx = re.sub(r"cp\.async\.wait_group[^;]*;", r"\g<0> fence.proxy.async;", ptx)
    check(ptx=ptx)


def test_a_swizzled_pipeline_has_no_bank_conflicts_in_any_order():
    counters = Counters()
    multiply("fp16", 80, 32, 32, 0)[1](seed=3, counters=counters)
    assert counters.bank_conflicts == 0 < counters.shared_requests
    assert counters.tensor_core_instructions == 128 * 32 * 160 // (16 * 8 * 16)


@triton.jit
def attend(q, k, v, out):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    scores = tl.dot(tl.load(q + at), tl.trans(tl.load(k + at)))
    tl.store(out + at, tl.dot(tl.maximum(scores, 0).to(v.dtype.element_ty), tl.load(v + at)))


@pytest.mark.parametrize("name", ["fp16", "fp32"])
def test_a_product_that_takes_the_last_one_from_registers(name):
    kernel = compiled(attend, f"*{name}," * 3 + "*fp32", 90)
    assert re.search(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", kernel.asm["ptx"])
    q, k, v = (small_integers((64, 64), name, seed) for seed in range(3))
    out = np.zeros((64, 64), np.float32)
    launch(kernel, [q, k, v, out], 1)
    np.testing.assert_array_equal(out, np.maximum(q.astype(float) @ k.T, 0) @ v)


def described(kernel, position, array):
    """The arguments that Triton makes of a tensor descriptor."""
    meta = kernel.metadata.tensordesc_meta[position]

    def arguments(memory):
        address, swizzle = memory.map(f"tensor {position}", array), (0, 32, 64, 128)[meta["swizzle"]]
        box = meta["block_size"][::-1]
        encoded = TensorMap(address, array.itemsize, array.shape[::-1], array.strides[-2::-1], box, swizzle)
        return [encoded.encode(), *array.shape, *(stride // array.itemsize for stride in array.strides)]

    return arguments


@triton.jit
def box_in_and_out(source, plain, target, WIDTH: tl.constexpr):
    at = plain + tl.arange(0, 32)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(at, source.load([8, 8]))
    target.store([8, 8], tl.load(at + 32 * WIDTH))


@pytest.mark.parametrize("width", [16, 32, 64])
def test_tensor_copies_against_threads_that_compute_the_swizzle_themselves(width):
    box = f"tensordesc<fp16[32, {width}]>"
    kernel = compiled(box_in_and_out, f"{box},*fp16,{box}", 90, WIDTH=width)
    assert kernel.metadata.tensordesc_meta[0]["swizzle"] == width.bit_length() - 4
    source, plain = small_integers((30, width + 8), "fp16", 0), small_integers((2, 32, width), "fp16", 1)
    target = np.zeros_like(source)
    launch(kernel, [described(kernel, 0, source), plain, described(kernel, 1, target)], 1)
    np.testing.assert_array_equal(plain[0], np.pad(source[8:, 8:], ((0, 10), (0, 0))))
    np.testing.assert_array_equal(target, np.pad(plain[1, :22], ((8, 0), (8, 0))))


@triton.jit
def tensor_product(a, b, c, depth):
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 64):
        total = tl.dot(a.load([tl.program_id(0) * 64, start]), b.load([start, 0]), total)
    c.store([tl.program_id(0) * 64, 0], total.to(tl.float16))


def multiply_boxes():
    kernel = compiled(tensor_product, "tensordesc<fp16[64, 64]>," * 3 + "i32", 90)
    a, b = small_integers((100, 328), "fp16", 1), small_integers((328, 56), "fp16", 2)

    def check(**options):
        c = np.zeros((100, 56), np.float16)
        launch(kernel, [*(described(kernel, *item) for item in enumerate((a, b, c))), 328], 2, **options)
        np.testing.assert_array_equal(c, a.astype(float) @ b)

    return kernel, check


@pytest.mark.parametrize("seed", [None, 1])
def test_a_ring_of_tensor_copies_on_ragged_shapes(seed):
    kernel, check = multiply_boxes()
    assert all(form in kernel.asm["ptx"] for form in ("stmatrix", "elect", "mbarrier.try_wait", "wgmma"))
    check(seed=seed)


@pytest.mark.parametrize(
    ("hopper", "pattern", "kind"),
    [
        (False, r"bar\.sync", Kind.RACE),
        (False, r"cp\.async\.wait_group", Kind.IN_FLIGHT),
        (False, r"cp\.async\.commit_group", Kind.IN_FLIGHT),
        (True, r"fence\.proxy\.async", Kind.PROXY_FENCE),
        (True, r"wgmma\.wait_group", Kind.IN_FLIGHT),
        (True, r"wgmma\.fence", Kind.ACCUMULATOR),
        (True, r"mbarrier\.arrive\.expect_tx", Kind.DEADLOCK),
        (True, r"cp\.async\.bulk\.wait_group", Kind.IN_FLIGHT),
    ],
)
def test_deleted_synchronisation_is_reported(hopper, pattern, kind):
    kernel, check = multiply_boxes() if hopper else multiply("fp16", 80, 32, 32, 0)
    found = []
    for ptx in deletions(kernel.asm["ptx"], pattern):
        try:
            check(ptx=ptx)  # Where nothing is reported, the result must still be right.
        except Hazard as hazard:
            found.append(hazard.kind)
    assert kind in found
