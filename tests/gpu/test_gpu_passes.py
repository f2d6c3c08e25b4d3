"""The GPU's settings, remarks and limits, and its stages as text."""

import re

import numpy as np
import pytest
from gpu_cases import BF16, CORE_PRODUCTS, GENERAL, PLAIN_PRODUCTS, Case, matmul
from helpers import check, normal

import tolk_mlir as tk
from tolk_mlir import interpreter, settings
from tolk_mlir.driver.text import parse_module
from tolk_mlir.outcome import IllegalSchedule, InvalidProgram, Phase, Resource, Unsupported, UserError


def run(case, device="sim:sm_80", **chosen):
    with settings.context(**chosen):
        return check(case.function, *case.arrays(), device=device, dynamic=case.dynamic)


def rescheduled(case, schedule, device="sim:sm_80"):
    text = tk.jit(case.function, device=device).lower(*case.arrays()).text("kernel")
    return tk.compile(parse_module(re.sub(r"schedule \[.*\]", schedule, text)), device=device)


@pytest.mark.parametrize(
    ("case", "chosen", "reason"),
    [
        (CORE_PRODUCTS["bf16"], {"TC": 0}, "TC is 0"),
        (CORE_PRODUCTS["bf16"], {"TC_SELECT": 0}, "none that may be used on sm_80 multiplies bf16"),
        (CORE_PRODUCTS["f16 ragged"], {"TC_OPT": 1}, "TC_OPT forbids padding"),
        (PLAIN_PRODUCTS["f32"], {}, "ALLOW_TF32 is off"),
        (PLAIN_PRODUCTS["i16"], {}, "multiplies i16 into i16"),
        (GENERAL["matrix vector"], {}, "no product of two matrices"),
        (PLAIN_PRODUCTS["f32 attention"], {}, "ALLOW_TF32 is off"),
    ],
)
def test_a_contraction_without_a_tensor_core_says_why(case, chosen, reason):
    lowered = run(case, **chosen)
    assert b"mma" not in lowered.kernels[0].code
    assert any("no tensor core" in remark.message and reason in remark.message for remark in lowered.remarks)


def test_tiles_for_tensor_cores_with_plain_arithmetic():
    lowered = run(CORE_PRODUCTS["bf16"], TC=2)
    assert "lane 8 by 4" in lowered.text("kernel")
    assert b"mma" not in lowered.kernels[0].code


def test_selecting_a_row_of_the_table():
    assert b"wgmma" in run(CORE_PRODUCTS["bf16"], "sim:sm_90a").kernels[0].code
    assert b"\tmma.sync" in run(CORE_PRODUCTS["bf16"], "sim:sm_90a", TC_SELECT=6).kernels[0].code


@pytest.mark.parametrize("name", ["f16 ragged", "both turned", "i8"])
def test_factors_straight_from_global_memory(name):
    (kernel,) = run(CORE_PRODUCTS[name], "sim:sm_90a", STAGE=False).kernels
    assert b"mma.sync" in kernel.code
    assert kernel.scratch == 0


def test_a_least_number_of_workgroups():
    def tasks(least):
        with settings.context(TC_MIN_GLOBALS=least):
            arrays = [np.empty((2048, 2048), BF16)] * 2
            return int(tk.jit(matmul, device="sim:sm_80").lower(*arrays).kernels[0].tasks)

    assert tasks(0) < 1000 <= tasks(1000)


def test_the_matrix_vector_layout():
    assert b"shfl" in run(GENERAL["matrix vector"]).kernels[0].code
    assert b"shfl" not in run(GENERAL["matrix vector"], MV=False).kernels[0].code


def test_polynomials_in_place_of_the_hardware():
    assert b"ex2" in run(CORE_PRODUCTS["attention"]).kernels[0].code
    assert b"ex2" not in run(CORE_PRODUCTS["attention"], TRANSCENDENTAL=2).kernels[0].code


def test_without_heuristics_the_outputs_still_form_the_grid():
    (kernel,) = run(GENERAL["short softmax"], NOOPT=True).kernels
    assert (kernel.tasks, kernel.threads) == (300, 1)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(np.negative, (64, 256)), (lambda x: x.sum(1), (64, 1024)), (lambda x: x.T.copy(), (128, 128))],
)
def test_accesses_are_whole_sectors_of_16_byte_vectors(function, shape):
    x = normal(*shape)
    lowered = tk.jit(function, device="sim:sm_80").lower(x)
    (counters,) = lowered.load().count(x)
    results = function(x)
    assert 32 * counters.sectors <= x.nbytes + max(results.nbytes, 32 * len(results))
    assert b".v4." in lowered.kernels[0].code or b".v2.b64" in lowered.kernels[0].code


@pytest.mark.parametrize("device", ["sim:sm_80", "sim:sm_90a"])
@pytest.mark.parametrize("name", ["f16 ragged", "causal"])
def test_every_stage_reads_back(name, device):
    case = CORE_PRODUCTS[name]
    lowered, arrays = run(case, device), case.arrays()
    for stage in ("kernel", "tile", "llvm"):
        again = tk.compile(parse_module(lowered.text(stage)), device=device)
        assert again.kernels[0].tensor_maps == lowered.kernels[0].tensor_maps
        np.testing.assert_array_equal(again(*arrays), lowered(*arrays))
    tiles = parse_module(lowered.text("tile"))
    verdict = interpreter.check(lowered.module, lambda *given: interpreter.run(tiles, *given), arrays)
    assert verdict.ok, str(verdict)


WIDE = Case(lambda x: x * 2, [(1 << 16,)], np.float64)
DEEP = Case(lambda x, y: x[:, None] * y, [(1024,), (1024,)], np.float64)


@pytest.mark.parametrize(
    ("case", "schedule", "resource", "requested", "limit"),
    [
        (WIDE, "tile(i, warp 64, lane 32)", Resource.WORKGROUP_THREADS, 2048, 1024),
        (WIDE, "tile(i, lane 32) stage(x.1)", Resource.WORKGROUP_MEMORY, 8 << 16, 163 << 10),
        (DEEP, "tile(i, register 1024) tile(j, vector 128)", Resource.THREAD_SCRATCH, 1 << 20, 512 << 10),
    ],
)
def test_limits(case, schedule, resource, requested, limit):
    with pytest.raises(UserError) as caught:
        rescheduled(case, f"schedule [{schedule}]")
    cause = caught.value.cause
    assert caught.value.phase is Phase.HARDWARE_LIMITS
    assert (cause.resource, cause.requested, cause.limit) == (resource, requested, limit)


@pytest.mark.parametrize(
    ("schedule", "cause", "message"),
    [
        ("mma(wgmma_bf16)", Unsupported, "sm_80 has no tensor core wgmma_bf16"),
        ("tile(i, lane 32) tile(j, vector 2) mma(mma_bf16)", Unsupported, "one dimension of rows"),
        ("pipeline(99)", IllegalSchedule, "at most 8 blocks"),
        ("alternate()", IllegalSchedule, "two warpgroups"),
    ],
)
def test_schedules_that_a_gpu_refuses(schedule, cause, message):
    with pytest.raises(InvalidProgram, match=message) as caught:
        rescheduled(CORE_PRODUCTS["bf16"], f"schedule [{schedule}]")
    assert isinstance(caught.value.cause, cause)


def test_the_copy_engine_is_refused_where_there_is_none():
    case = CORE_PRODUCTS["bf16"]
    text = run(case).text("kernel").replace("pipeline(2)", "pipeline(2, tma)")
    with pytest.raises(InvalidProgram, match="sm_80 has no nvvm"):
        tk.compile(parse_module(text), device="sim:sm_80")
    check(text, *case.arrays(), device="sim:sm_90a", against=run(case).module)


def test_a_fill_by_threads_keeps_the_barrier_that_it_shares_with_a_pipelined_one():
    case = Case(lambda x, w: matmul(x.astype(np.float16), w), [(64, 256), (256, 64)], np.int8)
    lowered = check(case.function, case.arrays()[0], normal(256, 64, dtype=np.float16), device="sim:sm_80:1")
    assert b"cp.async" in lowered.kernels[-1].code
    assert b"st.shared" in lowered.kernels[-1].code


def test_what_is_no_box_goes_by_cp_async():
    case = CORE_PRODUCTS["even"]
    text = re.sub(r"pipeline\(\d\)", "pipeline(3, tma)", run(case, "sim:sm_90a").text("kernel"))
    lowered = check(text, *case.arrays(), device="sim:sm_90a", against=run(case).module)
    assert any("does without the copy engine" in remark.message for remark in lowered.remarks)
    assert b"cp.async.ca" in lowered.kernels[0].code


def test_a_kernel_that_is_launched_early_waits_before_any_access():
    early, plain = (
        run(GENERAL["pointwise"], device).kernels[0].code for device in ("sim:sm_90a", "sim:sm_80")
    )
    assert early.index(b"griddepcontrol.wait") < early.index(b"ld.global")
    # Such a load may pass the wait.
    assert b".nc" not in early
    assert b".nc" in plain and b"griddepcontrol" not in plain
