"""Each kind of synchronisation that we emit is needed: without it, the simulator reports a hazard."""

import re
from dataclasses import replace

import pytest
from gpu_cases import BF16, CORE_PRODUCTS, GENERAL, Case, matmul

import tolk_mlir as tk
from tolk_mlir.outcome import BackendRejected, CauseAt
from tolk_mlir.runtime import get_device

LONG = Case(matmul, [(64, 960), (960, 64)], BF16)


@pytest.mark.parametrize(
    ("device", "case", "instruction"),
    [
        ("sim:sm_80", GENERAL["softmax"], r"bar\.sync"),
        ("sim:sm_80", GENERAL["row scan"], r"bar\.sync"),
        ("sim:sm_80", CORE_PRODUCTS["odd"], r"bar\.sync"),
        ("sim:sm_80", LONG, r"bar\.sync"),
        ("sim:sm_80", LONG, r"cp\.async\.wait_group"),
        ("sim:sm_80", LONG, r"cp\.async\.commit_group"),
        ("sim:sm_90a", CORE_PRODUCTS["odd"], r"fence\.proxy\.async"),
        ("sim:sm_90a", LONG, r"wgmma\.wait_group"),
        ("sim:sm_90a", LONG, r"wgmma\.fence"),
        ("sim:sm_90a", LONG, r"mbarrier\.try_wait[^;]*;\s*@!done bra"),
        ("sim:sm_90a", LONG, r"@%p\d+ mbarrier\.arrive"),
        ("sim:sm_90a", LONG, r"bar\.sync"),
        ("sim:sm_90a", CORE_PRODUCTS["attention"], r"fence\.proxy\.async"),
        ("sim:sm_90a", CORE_PRODUCTS["attention"], r"cp\.async\.bulk\.wait_group"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deleting_it_is_caught(device, case, instruction):
    arrays = case.arrays()
    lowered = tk.jit(case.function, device=device).lower(*arrays)
    lowered.run(*arrays)
    (kernel,) = lowered.kernels
    code, deleted = re.subn(rf"{instruction}[^;]*;", "", kernel.code.decode())
    assert deleted
    broken = get_device(device).load(replace(lowered.program, kernels=(replace(kernel, code=code.encode()),)))
    with pytest.raises(CauseAt) as caught:
        broken(*arrays)
    assert isinstance(caught.value.cause, BackendRejected)
    assert caught.value.cause.backend == "sim"
