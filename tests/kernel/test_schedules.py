"""Hand-written schedules give the same results, and illegal ones are refused with their cause."""

import re
from functools import partial

import numpy as np
import pytest
from helpers import check, normal

import tolk_mlir as tk
from tolk_mlir.driver.stages import passes_to, run_passes
from tolk_mlir.driver.text import parse_module, print_module
from tolk_mlir.outcome import IllegalSchedule, InvalidProgram

GRAPH = """
tolk.func @f(%a: f32[m, 37], %b: f32[37, 29]) {
  %sum = tolk.contract %a, %b as (i, k), (k, j) -> (i, j) : f32[m, 29]
  %c = tolk.tanh %sum : f32[m, 29]
  tolk.return %c
}
"""
KERNEL = """
kernel.program @f(%a: f32[m, 37], %b: f32[37, 29]) {
  %c = kernel.alloc : f32[m, 29]
  kernel.launch @product(%a, %b, %c)
  kernel.return %c
}
kernel.func @product(%a: in f32[m, 37], %b: in f32[37, 29], %c: out f32[m, 29])
    axes (i < m, j < 29, k < 37) schedule [ACTIONS] {
  %left = kernel.load %a[37*i + k] : f32<i, k>
  %right = kernel.load %b[29*k + j] : f32<j, k>
  %sum = kernel.contract %left, %right over (k) : f32<i, j>
  %result = kernel.apply tanh %sum : f32<i, j>
  kernel.store %result to %c[29*i + j]
}
"""
TILES = "tile(i, register 3) tile(j, register 2, vector 4)"


@pytest.mark.parametrize(
    "actions",
    [
        "",
        TILES,
        f"{TILES} peel(i, j) parallel(j, i)",
        f"{TILES} block(i, 6) block(j, 16) block(k, 8) order(j, i) peel(j)",
        f"{TILES} block(j, 16) parallel(j) stage(right) stage(left, i, k vector 8) peel(i, j, k)",
        f"{TILES} block(i, 9) block(k, 10) parallel(i) stage(sum, i register 1, j vector 16) stage(right)",
        "tile(k, register 2, vector 8) tile(j, register 4) block(k, 16) peel(k) stream(c)",
        "tile(i, vector 8) tile(k, register 5) prefetch(left, i, 8)",
        f"{TILES} block(j, 16) parallel(j) stage(right) overlap(right, j)",
    ],
)
def test_any_legal_schedule_gives_the_same_result(actions):
    check(KERNEL.replace("ACTIONS", actions), normal(20, 37) / 4, normal(37, 29), against=GRAPH)


@pytest.mark.parametrize(
    ("actions", "name", "message"),
    [
        ("unroll(i)", "verb", "'unroll' is not one of"),
        ("block(i)", "arguments", "wrong number of arguments"),
        ("tile(q, vector 4)", "axis", "'q' is not one of the axes i, j, k"),
        ("order(i, i)", "axis", "names one axis twice"),
        ("block(k, 0)", "size", "'0' is not a number"),
        ("tile(j, wide 4)", "layout", "expected vector, register, lane or warp"),
        ("tile(j, vector 3)", "layout", "not a power of two"),
        ("tile(i, vector 4) tile(j, vector 4)", "layout", "two dimensions of one tile have a vector digit"),
        ("tile(i, register 100) tile(j, register 100)", "layout", "too large"),
        ("tile(j, vector 8) block(j, 12)", "block", "tiles of 8 in blocks of 12"),
        ("parallel(k)", "parallel", "would write the same elements"),
        ("stage(nothing)", "value", "there is no value %nothing"),
        ("stream(left)", "value", "there is no buffer %left"),
    ],
)
def test_an_illegal_schedule_is_refused(actions, name, message):
    with pytest.raises(InvalidProgram, match=message) as caught:
        tk.compile(parse_module(KERNEL.replace("ACTIONS", actions)))
    assert isinstance(caught.value.cause, IllegalSchedule)
    assert caught.value.cause.check == name


def test_a_serial_axis_takes_no_tile():
    text = tk.jit(lambda x: x.cumprod()).lower(normal(9)).text("kernel")
    with pytest.raises(InvalidProgram, match="is serial"):
        tk.compile(parse_module(re.sub(r"schedule \[.*\]", "schedule [tile(i, vector 4)]", text)))


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_the_heuristics_of_every_target_are_right_here(target):
    """A schedule is only a choice, so the host can run one that was made for another machine."""

    def block(q, k, v, w):
        s = np.where(np.tri(70, dtype=bool, like=q), q @ k.T, -np.inf)
        e = np.exp(s - s.max(-1, keepdims=True))
        h = e / e.sum(-1, keepdims=True) @ v @ w
        return (h - h.mean(0)).T

    inputs = [*(normal(70, 20, seed=seed) for seed in range(3)), normal(20, 45)]
    graph = tk.jit(block).lower(*inputs).module
    scheduled = graph.clone()
    run_passes(scheduled, passes_to(scheduled, tk.default_pipeline(target), "kernel"))
    check(scheduled, *inputs, against=graph)


@pytest.mark.parametrize("name", ["right_1_2_3_4_5", "_1", "$right"])
def test_a_chosen_schedule_parses_back_whatever_its_values_are_called(name):
    text = KERNEL.replace(" schedule [ACTIONS]", "").replace("%right", f"%{name}").replace("%a", "%_2")
    scheduled = tk.compile(parse_module(text.replace("29*k + j", "37*j + k"))).text("kernel")
    assert "stage(" in scheduled
    a, b = normal(20, 37) / 4, normal(37, 29)
    result = tk.compile(parse_module(scheduled))(a, b)
    np.testing.assert_allclose(result, np.tanh(a @ b.reshape(29, 37).T), atol=1e-5)


@pytest.mark.parametrize("length", [0, 5, 16385, 70001])
def test_a_split_sum_reads_its_padding_under_a_mask_only_at_the_end(length):
    x = normal(length)
    lowered = check(lambda x: x.sum(), x, dynamic={"x": {0: "n"}})
    loads = re.findall(r"tile.load %x.*", lowered.text("tile"))
    assert sorted("where" in load for load in loads) == [False, True]


def test_packed_weights_are_read_by_vectors_where_they_lie():
    a, b = normal(128, 256), normal(24, 256, 16)
    graph = tk.jit(lambda a, b: np.einsum("ik,pkc->ipc", a, b)).lower(a, b).module
    scheduled = graph.clone()
    run_passes(scheduled, passes_to(scheduled, tk.default_pipeline("x86-64-v3"), "kernel"))
    assert "stage(" not in print_module(scheduled)
    check(scheduled, a, b, against=graph)


@pytest.mark.parametrize("stored", [np.asarray, partial(tk.quantize, format="int4/g32")], ids=["f32", "int4"])
def test_one_kernel_of_three_runs_for_each_number_of_rows(stored):
    """A second run of the update in place would add the product twice."""

    def add_product(total, x, w):
        total += x @ w

    w = stored(normal(512, 520))
    function = tk.jit(add_product, dynamic={"total": {0: "n"}, "x": {0: "n"}})
    for rows in (3, 0, 1, 2, 8, 9, 30):
        x, total = normal(rows, 512), np.ones((rows, 520), np.float32)
        function(total, x, w)
        exact = w if isinstance(w, np.ndarray) else w.dequantize()
        np.testing.assert_allclose(total, 1 + x.astype(np.float64) @ exact, atol=2e-4)
    assert sum(kernel.name.endswith(("_one", "_few")) for kernel in function.lower(total, x, w).kernels) == 2


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "turned"), [(7, 301, 263, 0), (29, 301, 263, 0), (150, 700, 197, 1)]
)
def test_products_in_streams_strips_and_squares(target, rows, depth, columns, turned):
    a, b = normal(*(depth, 2 * rows) if turned else (rows, depth)), normal(depth, columns, seed=1)
    graph = tk.jit(lambda a, b: (a.T if turned else a) @ b).lower(a, b).module
    scheduled = graph.clone()
    run_passes(scheduled, passes_to(scheduled, tk.default_pipeline(target), "kernel"))
    check(scheduled, a, b, against=graph)


def test_the_padding_of_one_buffer_reads_no_part_of_another_that_is_unwritten():
    """The last task has one row of its 64. Its weights are padded, but the maxima that they need are not."""

    def attention(q, k, v):
        scores = q @ k.T
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    inputs = normal(65, 16), normal(40, 16, seed=1), normal(40, 32, seed=2)
    lowered = tk.jit(attention, device="sim:sm_80").lower(*inputs)
    schedule = (
        "tile(i, warp 4, lane 4) tile(j, lane 8 by 4) block(i, 64) block(k, 8) parallel(i) stage(weights)"
    )
    text = re.sub(r"schedule \[.*\]", f"schedule [{schedule} stage(greater)]", lowered.text("kernel"))
    check(text, *inputs, device="sim:sm_80", against=lowered.module)


def test_a_block_that_is_staged_outside_a_loop_does_not_use_its_variable():
    x = normal(40001)
    lowered = tk.jit(lambda x: x.max(), dynamic={"x": {0: "n"}}).lower(x)
    schedule = "tile(j, vector 8) block(i, 4) parallel(i) order(j, i) peel(j) stage(x.1)"
    text = re.sub(r"schedule \[.*\]", f"schedule [{schedule}]", lowered.text("kernel"), count=1)
    check(text, x, against=lowered.module)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("dynamic", [None, {"x": {0: "n", 1: "m"}}], ids=["static", "dynamic"])
@pytest.mark.parametrize(("shape", "axes"), [((9, 32003), 1), ((1001, 40), 0), ((150, 150), (0, 1))])
def test_a_long_sum_keeps_its_small_terms_whatever_its_blocks(shape, axes, dynamic, optimize):
    def softmax(x):
        e = np.exp(x - x.max(axes, keepdims=True))
        return e / e.sum(axes, keepdims=True)

    # Each weight but the first is just under half an ulp of 1.
    x = np.full(shape, -16.7, np.float32)
    x[0, 0] = 0
    with tk.settings.context(NOOPT=not optimize):
        check(softmax, x, dynamic=dynamic)


def peaked(shape, axes):
    """Each sum is 1 and then equal terms, of a size that some length of run would round away."""
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    small = 0.99 * 2.0 ** (-24 - np.arange(np.prod(kept)) % 12)
    x = np.broadcast_to(small.reshape(kept), shape).astype(np.float32, order="C")
    x[tuple(0 if axis in axes else slice(None) for axis in range(len(shape)))] = 1
    return x


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"), [((6001, 70), (0,)), ((40001, 4), (0,)), ((200, 150, 9), (0, 1)), ((2, 70001), (1,))]
)
def test_a_sum_that_is_not_split_keeps_its_bound(shape, axes, symbolic):
    dynamic = {"x": dict(enumerate("abc"[: len(shape)]))} if symbolic else None
    check(lambda x: x / x.sum(axes, keepdims=True), peaked(shape, axes), dynamic=dynamic)


@pytest.mark.parametrize(
    ("schedule", "device"),
    [
        ("tile(j, vector 8) block(i, 2)", "cpu"),
        ("tile(j, vector 8) block(i, 4) peel(i) stage(total)", "cpu"),
        ("tile(j, lane 32)", "sim:sm_80"),
        ("tile(j, lane 32) block(i, 4) stage(total)", "sim:sm_80"),
    ],
)
def test_a_sum_keeps_its_bound_under_any_schedule(schedule, device):
    x = peaked((2503, 12), (0,))
    text = f"""
        kernel.program @f(%x: f32[2503, 12]) {{
          %y = kernel.alloc : f32[12]
          kernel.launch @k(%x, %y)
          kernel.return %y
        }}
        kernel.func @k(%x: in f32[2503, 12], %y: out f32[12]) axes (j < 12, i < 2503) schedule [{schedule}] {{
          %term = kernel.load %x[12*i + j] : f32<i, j>
          %total = kernel.reduce add %term over (i) : f32<j>
          kernel.store %total to %y[j]
        }}"""
    check(text, x, device=device, against=tk.jit(lambda x: x.sum(0)).lower(x).module)
