"""The simulator on the compiler's own PTX: taking out a barrier, wait or fence that it needs is reported."""

import dataclasses
import functools

import numpy as np
import pytest
from sim_support import deletions

import tolk_mlir as tk
from tolk_mlir.outcome import CauseAt
from tolk_mlir.runtime import get_device

CASES = {
    "rows": (lambda x: x - x.max(-1, keepdims=True) + x.sum(-1, keepdims=True), [(2, 3000)], np.float32),
    "product": (lambda a, b: a @ b, [(128, 640), (640, 128)], np.float16),
}


@functools.cache
def lowered(name, target):
    function, shapes, dtype = CASES[name]
    random = np.random.default_rng(0)
    arrays = [random.integers(-2, 3, shape).astype(dtype) for shape in shapes]
    return tk.jit(function, device=f"sim:{target}").lower(*arrays).program, arrays, function(*arrays)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(("name", "target"), [("rows", "sm_80"), ("product", "sm_80"), ("product", "sm_90a")])
def test_any_order_of_warps_gives_the_same_result(name, target, seed):
    program, arrays, expected = lowered(name, target)
    np.testing.assert_array_equal(get_device(f"sim:{target}:{seed}").load(program)(*arrays)[0], expected)


@pytest.mark.parametrize(
    ("name", "target", "pattern", "stages"),
    [
        ("rows", "sm_80", r"bar\.sync", {"race"}),
        ("product", "sm_80", r"bar\.sync", {"race"}),
        ("product", "sm_80", r"cp\.async\.wait_group", {"in_flight"}),
        ("product", "sm_80", r"cp\.async\.commit_group", {"in_flight"}),
        ("product", "sm_90a", r"bar\.sync", {"race"}),
        ("product", "sm_90a", r"mbarrier\.try_wait", {"in_flight", "unwritten", "barrier_phase"}),
        ("product", "sm_90a", r"mbarrier\.arrive", {"deadlock"}),
        ("product", "sm_90a", r"wgmma\.wait_group", {"in_flight", "accumulator"}),
        ("product", "sm_90a", r"wgmma\.fence", {"accumulator"}),
    ],
)
def test_deleted_synchronisation_is_reported(name, target, pattern, stages):
    program, arrays, expected = lowered(name, target)
    first, *rest = program.kernels
    found = set()
    for ptx in deletions(first.code.decode(), pattern):
        broken = dataclasses.replace(program, kernels=(dataclasses.replace(first, code=ptx.encode()), *rest))
        try:
            # Where nothing is reported, the result must still be right.
            np.testing.assert_array_equal(get_device(f"sim:{target}").load(broken)(*arrays)[0], expected)
        except CauseAt as error:
            found.add(error.cause.stage)
    assert found & stages
