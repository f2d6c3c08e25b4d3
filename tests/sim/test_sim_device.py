"""The sim device on programs written by hand."""

import gpu_programs as programs
import numpy as np
import pytest
from ml_dtypes import bfloat16

from tolk_mlir.outcome import CauseAt, DeviceMemoryExhausted, Phase, Unsupported
from tolk_mlir.runtime import get_device

X, Y = (np.arange(40) % 7).astype(bfloat16), (np.arange(40) % 5).astype(bfloat16)


@pytest.mark.parametrize("name", ["sim", "sim:sm_80:5"])
@pytest.mark.parametrize("index", [slice(None), slice(None, None, -3), slice(0)])
def test_a_plan_with_temporaries_constants_and_repeats(name, index):
    (result,) = get_device(name).load(programs.chain())(X[index], Y[index])
    np.testing.assert_array_equal(result, (X + 5 * Y + 1).astype(bfloat16)[index], strict=True)


def test_updates_and_index_errors():
    device, x = get_device("sim:sm_80"), X.copy()
    device.load(programs.add_twice_in_place())(x[::2], Y[::2])
    np.testing.assert_array_equal(x, np.where(np.arange(40) % 2, X, X + Y + Y))
    with pytest.raises(IndexError):
        device.load(programs.gather())(*np.int32([[1, 2], [0, -1]]))


def test_counters_come_a_launch_at_a_time():
    counters = get_device("sim:sm_80").load(programs.chain()).count(X[:32], Y[:32])
    assert [(item.global_requests, item.sectors) for item in counters] == [(3, 6), (3, 6), (9, 18), (3, 6)]


@pytest.mark.parametrize(
    ("body", "stage", "message"),
    [
        ("st.global.b16 [%a], 0;", "read_only", "kernel binary, line .* x0"),
        ("ld.global.b16 %h0, [%c];", "unwritten", "offset 0 of x2"),
        ("setp.eq.u64 %p, %i, 39; @%p ret;" + programs.ADD, "unwritten", "offset 78 of the result x2"),
    ],
)
def test_hazards_name_the_buffer(body, stage, message):
    with pytest.raises(CauseAt, match=message) as caught:
        get_device("sim:sm_80").load(programs.binary(body))(X, Y)
    assert (caught.value.phase, caught.value.cause.stage) == (Phase.LAUNCH, stage)


def test_arrays_too_large_to_hold():
    huge = np.broadcast_to(X[0], 1 << 59)
    with pytest.raises(DeviceMemoryExhausted):
        get_device("sim:sm_80").load(programs.binary())(huge, huge)


def test_refusals():
    with pytest.raises(CauseAt, match="frobnicate") as caught:
        get_device("sim:sm_80").load(programs.binary("frobnicate;"))
    assert isinstance(caught.value.cause, Unsupported)
    with pytest.raises(CauseAt, match="compiled for sm_90a"):
        get_device("sim:sm_80").load(programs.copy_by_tensor_map())
    for name in ("sim:host", "sim:sm_80:", "sim:sm_80:x"):
        with pytest.raises(CauseAt, match="is no device"):
            get_device(name)
