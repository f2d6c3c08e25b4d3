"""The cuda device. Tests that take `gpu` run on the stand-in driver, and on a real GPU where there is one."""

import dataclasses
import functools
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import gpu_programs as programs
import numpy as np
import pytest
from ml_dtypes import bfloat16
from stand_in_driver import REAL_DRIVER, StandInDriver

import tolk_mlir as tk
from tolk_mlir.driver import devices, runnable
from tolk_mlir.frontends.numpy import quantized
from tolk_mlir.outcome import (
    CauseAt,
    DeviceMemoryExhausted,
    ExecutionEffect,
    Fatal,
    InvalidProgram,
    Phase,
    Provenance,
    Resource,
    Severity,
    protect,
)
from tolk_mlir.runtime import get_device
from tolk_mlir.runtime.cuda import context, dlpack, launches, open_device
from tolk_mlir.runtime.cuda import device as device_module
from tolk_mlir.runtime.cuda.arrays import DeviceArray

X, Y = (np.arange(40) % 7).astype(bfloat16), (np.arange(40) % 5).astype(bfloat16)


@pytest.fixture
def stand_in(monkeypatch):
    driver = StandInDriver()
    driver.install(monkeypatch)
    monkeypatch.setattr(device_module, "get_context", context.Context)
    yield driver
    assert not driver.contexts, "the caller's context was not put back"


@pytest.fixture(params=["stand_in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "stand_in":
        request.getfixturevalue("stand_in")
        return open_device("")
    try:
        return get_device("cuda")
    except CauseAt as error:
        pytest.skip(str(error))


class Foreign:
    """Another library's view of device memory, known only by DLPack."""

    def __init__(self, array, index=slice(None), writeable=True):
        outline = array.view.outline()[index]
        changes = {"address": outline.ctypes.data, "shape": outline.shape, "strides": outline.strides}
        self.view = dataclasses.replace(array.view, **changes, writeable=writeable)
        self.shape, self.dtype = outline.shape, f"its own {array.dtype}"

    def __dlpack_device__(self):
        return dlpack.CUDA, self.view.device

    def __dlpack__(self, stream=None, max_version=None):
        return self.view.export(max_version)


@pytest.mark.parametrize("name", ["int4/g32", "mxfp4/g32"])
def test_a_weight_is_quantised_where_it_lies(name, gpu, monkeypatch):
    monkeypatch.setattr(runnable, "get_device", lambda device: get_device("cpu") if device == "cpu" else gpu)
    monkeypatch.setattr(devices, "get_device", runnable.get_device)
    monkeypatch.setattr(quantized, "_compiled", functools.cache(quantized._compiled.__wrapped__))
    w = (np.arange(32 * 16, dtype=np.float32).reshape(32, 16) % 13) - 6
    there, here = tk.quantize(gpu.put(w), name), tk.quantize(w, name)
    same(there.dequantize().numpy(), here.dequantize())
    same((w[:1, :2].repeat(16, 1) @ there).numpy(), w[:1, :2].repeat(16, 1) @ here)
    w[3, 3] = np.nan
    with pytest.raises(InvalidProgram, match="cannot hold NaN"):
        tk.quantize(gpu.put(w), name)


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_numpy_arrays_of_any_layout_and_size(gpu):
    add = gpu.load(programs.binary())
    for index in (slice(None), slice(None, None, -3), slice(1, 2), slice(0)):
        same(add(X[index], Y[index])[0], (X + Y)[index])
    swapped = np.arange(5, dtype=">i4")
    same(gpu.load(programs.gather())(swapped, swapped[::-1])[0], np.arange(5, dtype=np.int32)[::-1])


def test_device_arrays_stay_on_the_device_and_are_never_overwritten(gpu):
    add, x = gpu.load(programs.binary()), gpu.put(X)
    (first,) = add(x, Y)
    (second,) = add(first, Foreign(x))
    assert isinstance(first, DeviceArray)
    same(first.numpy(), X + Y)
    same(second.numpy(), X + Y + X)


@pytest.mark.parametrize("index", [slice(1, None), slice(None, None, 2), slice(None, None, -1), slice(0)])
def test_strided_and_misaligned_device_arrays(gpu, index):
    x, y = gpu.put(X), gpu.put(Y)
    same(gpu.load(programs.binary())(Foreign(x, index), Foreign(y, index))[0].numpy(), (X + Y)[index])
    gpu.load(programs.add_twice_in_place())(Foreign(x, index), Foreign(y, index))
    expected = X.copy()
    expected[index] += Y[index] + Y[index]
    same(x.numpy(), expected)


def test_updates_reach_the_caller_unless_they_overlap(gpu):
    update, host, device = gpu.load(programs.add_twice_in_place()), X.copy(), gpu.put(X)
    update(host, X)
    update(device, gpu.put(X))
    for array in (host, device):
        with pytest.raises(CauseAt, match="shares memory"):
            update(array, array)
    same(host, X + X + X)
    same(device.numpy(), X + X + X)
    with pytest.raises(CauseAt, match="writeable"):
        update(Foreign(device, writeable=False), Y)


def test_an_index_out_of_range_raises_and_the_next_call_works(gpu):
    gather, x = gpu.load(programs.gather()), np.arange(4, dtype=np.int32)
    with pytest.raises(IndexError):
        gather(x, x + 1)
    same(gather(x, x)[0], x)


def test_graphs_follow_new_values_addresses_and_sizes(gpu):
    chain = gpu.load(programs.chain())
    kept = []
    for turn in range(8):
        x, y = np.roll(X, turn)[turn // 6 :], Y[turn // 6 :]
        kept += [gpu.put(x)] * (turn == 4)
        same(chain(x, y)[0], (x + 5 * y + 1).astype(bfloat16))


def test_calls_from_many_threads(gpu):
    chain = gpu.load(programs.chain())
    with ThreadPoolExecutor(4) as pool:
        for turn, (result,) in enumerate(pool.map(lambda turn: chain(np.roll(X, turn), Y), range(12))):
            same(result, (np.roll(X, turn) + 5 * Y + 1).astype(bfloat16))


def test_shared_memory_over_48_kilobytes(gpu):
    body = "st.shared.b32 [tile+90000], 1;" + programs.ADD
    same(gpu.load(programs.binary(body, scratch=90004))(X, Y)[0], X + Y)
    with pytest.raises(CauseAt) as caught:
        gpu.load(programs.binary(body, scratch=1 << 18))(X, Y)
    assert caught.value.cause.resource is Resource.WORKGROUP_MEMORY


def test_tensor_maps_follow_their_buffer(gpu):
    if not gpu.target.copy_engine:
        pytest.skip("needs sm_90a")
    arrays = [np.arange(32, dtype=np.int32) + start for start in (0, 100)]
    fetch = gpu.load(programs.copy_by_tensor_map())
    for array, on_device in zip(arrays, [gpu.put(array) for array in arrays], strict=True):
        same(fetch(on_device)[0].numpy(), array)
        same(get_device("sim:sm_90a").load(fetch.program)(array)[0], array)


def test_times_come_a_launch_at_a_time(gpu):
    chain = gpu.load(programs.chain())
    times = chain.profile(X, Y)
    assert len(times) == 4 and min(times) > 0 and chain.benchmark(X, Y, repeats=2) > 0


def test_harmless_refusals_leave_the_device_usable(gpu):
    with pytest.raises(CauseAt, match=r"(?s)INVALID_PTX.*frobnicate") as caught:
        gpu.load(programs.binary("frobnicate.b32 %r0;"))
    assert caught.value.cause.severity is Severity.COMPILER_BUG
    with pytest.raises(CauseAt, match="INVALID_VALUE") as caught:
        gpu.load(programs.binary(threads=2048))(X, Y)
    assert (caught.value.phase, caught.value.cause.severity) == (Phase.LAUNCH, Severity.EXPECTED)
    add = gpu.load(programs.binary())
    for bad in (X.astype(np.float32), X[1:], [1.0], gpu.put(X.astype(np.int16))):
        with pytest.raises(CauseAt) as caught:
            add(bad, Y)
        assert caught.value.phase is Phase.PREFLIGHT
    same(add(X, Y)[0], X + Y)


@pytest.fixture
def tensor_of(gpu, request, monkeypatch):
    """Makes CUDA tensors; on the stand-in, CPU tensors that pass for them."""
    torch = pytest.importorskip("torch")
    if "stand_in" not in request.node.callspec.id:
        return lambda array: torch.from_numpy(array.astype(np.float32)).bfloat16().cuda()
    memory, empty, windows = request.getfixturevalue("stand_in").memory, torch.empty, {}

    class OnGpu(torch.Tensor):
        is_cuda = True

        def __dlpack_device__(self):
            return dlpack.CUDA, 0

        def get_device(self):
            return 0

        def data_ptr(self):
            storage = self.untyped_storage()
            if storage.data_ptr() not in windows:
                windows[storage.data_ptr()] = memory.map(
                    "a tensor", empty(0, dtype=torch.uint8).set_(storage).numpy()
                )
            return windows[storage.data_ptr()] + self.storage_offset() * self.element_size()

    monkeypatch.setattr(
        torch, "empty", lambda shape, dtype, device: empty(shape, dtype=dtype).as_subclass(OnGpu)
    )
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 7, raising=False)
    return lambda array: torch.from_numpy(array.astype(np.float32)).bfloat16().as_subclass(OnGpu)


@pytest.mark.parametrize("index", [slice(None), slice(1, None), slice(None, None, 2)])
def test_torch_tensors_in_and_out(gpu, tensor_of, index):
    x, y = tensor_of(X), tensor_of(Y)
    assert dlpack.describe(x) == (X.dtype, X.shape)
    (result,) = gpu.load(programs.chain())(x[index], y[index])
    assert result.is_cuda and result.equal((x + 5 * y + 1)[index])
    expected = x.clone()
    expected[index] += 2 * y[index]
    gpu.load(programs.add_twice_in_place())(x[index], y[index])
    assert x.equal(expected)


@pytest.mark.parametrize("gpu", ["stand_in"], indirect=True)
def test_a_call_on_tensors_only_launches_on_their_stream(gpu, tensor_of, stand_in):
    add, x = gpu.load(programs.binary()), tensor_of(X)
    stand_in.calls.clear()
    add(x, x)
    assert stand_in.calls == ["cuCtxPushCurrent", "cuLaunchKernelEx", "cuCtxPopCurrent"]
    assert stand_in.launched_on == [7]


@pytest.mark.parametrize("gpu", [pytest.param("real", marks=pytest.mark.gpu)], indirect=True)
def test_torch_streams_graphs_and_dlpack(gpu, tensor_of):
    import torch

    chain, x, y = gpu.load(programs.chain()), tensor_of(X), tensor_of(Y)
    assert torch.from_dlpack(gpu.put(X)).equal(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert chain(x + 1, y)[0].equal(x + 5 * y + 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (result,) = chain(x, y)
    x += 1
    graph.replay()
    assert result.equal(x + 5 * y + 1)


def test_a_warm_call_is_one_graph_launch_and_allocates_nothing(stand_in):
    gpu = open_device("")
    chain, x = gpu.load(programs.chain()), gpu.put(X)
    for _ in range(6):
        stand_in.calls.clear()
        chain(x, x)
    assert stand_in.calls == ["cuCtxPushCurrent", "cuStreamIsCapturing", "cuGraphLaunch", "cuCtxPopCurrent"]
    assert chain.profile(x, x) == (0.001, 0.001, 0.003, 0.001)
    assert chain.benchmark(x, x, repeats=3) == pytest.approx(0.006)


def test_everything_is_given_back(stand_in, monkeypatch):
    monkeypatch.setattr(launches, "GRAPHS", 2)
    gpu, free = open_device(""), stand_in.free
    chain = gpu.load(programs.chain())
    arrays = [gpu.put(X) for _ in range(4)]
    for x in arrays:
        for _ in range(4):
            chain(x, x)
    assert "cuGraphExecDestroy" in stand_in.calls
    del chain, arrays, x
    gc.collect()
    gpu.release_memory()
    assert stand_in.free == free
    assert all(
        isinstance(left, dict) for left in stand_in.objects.values()
    )  # Functions go with their module.


def test_a_capsule_keeps_its_memory(stand_in):
    class Owner:
        pass

    view = dataclasses.replace(open_device("").put(X).view, owner=Owner())
    capsule, owner = view.export(), weakref.ref(view.owner)
    tensor = dlpack.tensor_in(capsule)
    assert (tensor.data, tensor.device_type, tensor.code, tensor.bits) == (view.address, 2, 4, 16)
    del view
    assert owner()
    del capsule
    assert not owner()


def test_a_full_device_first_empties_the_pool(stand_in):
    gpu = open_device("")
    stand_in.free = 5000
    gpu.put(np.zeros(4096, np.uint8))
    held = gpu.put(np.zeros(2048, np.uint8))
    with pytest.raises(DeviceMemoryExhausted) as caught:
        gpu.put(np.zeros(4000, np.uint8))
    assert (caught.value.requested, caught.value.free) == (4000, 5000 - held.shape[0])


def test_a_fault_poisons_its_own_gpu_only(stand_in):
    first, second = open_device("0"), open_device("1")
    add, faulty = first.load(programs.binary()), first.load(programs.binary("st.global.b32 [%c+65536], 0;"))
    failure = protect(lambda: faulty(X, Y), phase=Phase.LAUNCH, provenance=Provenance.CANDIDATE)
    assert (failure.phase, failure.cause.stage) == (Phase.SYNC, "CUDA_ERROR_ILLEGAL_ADDRESS")
    assert failure.execution_effect is ExecutionEffect.WRITES_MAY_HAVE_OCCURRED
    with pytest.raises(CauseAt, match=r"earlier with CUDA_ERROR_ILLEGAL_ADDRESS.*new process"):
        add(X, Y)
    stand_in.fault = type(stand_in.fault)(0)
    same(second.load(programs.binary())(X, Y)[0], X + Y)


@pytest.mark.parametrize(
    ("status", "severity", "poisons"),
    [
        ("LAUNCH_OUT_OF_RESOURCES", Severity.EXPECTED, False),
        ("INVALID_CLUSTER_SIZE", Severity.EXPECTED, False),
        ("LAUNCH_TIMEOUT", Severity.EXPECTED, True),
        ("ILLEGAL_INSTRUCTION", Severity.COMPILER_BUG, True),
        ("ECC_UNCORRECTABLE", None, True),
    ],
)
def test_statuses_at_launch(stand_in, status, severity, poisons):
    gpu = open_device("")
    add = gpu.load(programs.binary())
    stand_in.failures["cuLaunchKernelEx"] = status
    failure = protect(lambda: add(X, Y), phase=Phase.LAUNCH, provenance=Provenance.CANDIDATE)
    assert isinstance(failure, Fatal) if severity is None else failure.cause.severity is severity
    assert bool(gpu.context.poison) == poisons


@pytest.mark.parametrize(
    ("call", "status"), [("cuInit", "NO_DEVICE"), ("cuModuleLoadDataEx", "UNSUPPORTED_PTX_VERSION")]
)
def test_a_broken_installation_ends_a_search(stand_in, call, status):
    stand_in.failures[call] = status
    failure = protect(
        lambda: open_device("").load(programs.binary()), phase=Phase.LAUNCH, provenance=Provenance.CANDIDATE
    )
    assert isinstance(failure, Fatal) and failure.cause.stage == "toolchain"


def test_gpus_by_index(stand_in):
    with pytest.raises(CauseAt, match="on cuda:1, and the program on cuda:0"):
        open_device("0").load(programs.binary())(open_device("1").put(X), Y)
    for argument, message in (("2", "finds 2 GPUs"), ("-1", "by its index")):
        with pytest.raises(CauseAt, match=message):
            open_device(argument)


@pytest.mark.parametrize(
    ("capability", "target"),
    [((8, 6), "sm_80"), ((8, 9), "sm_89"), ((9, 0), "sm_90a"), ((10, 0), "sm_80"), ((12, 0), "sm_89")],
)
def test_each_gpu_gets_a_target_that_it_runs(stand_in, capability, target):
    stand_in.capability = capability
    assert open_device("").target.name == target


@pytest.mark.skipif(REAL_DRIVER, reason="there is a driver")
@pytest.mark.parametrize(
    ("setup", "message"), [("", "no NVIDIA driver"), ("sys.modules['cuda'] = None", "tolk-mlir[cuda]")]
)
def test_what_is_missing_is_said_in_one_line(setup, message):
    script = f"""import sys
{setup}
from tolk_mlir.runtime import CauseAt, get_device
try: get_device("cuda")
except CauseAt as error: print(error)"""
    (line,) = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert message in line


@pytest.fixture
def jit(gpu, monkeypatch):
    monkeypatch.setattr("tolk_mlir.runtime.cuda.open_device", lambda argument: gpu)
    get_device.cache_clear()
    yield lambda function: tk.jit(function, device="cuda")
    get_device.cache_clear()


def test_compiled_programs(gpu, jit, tensor_of):
    x = (np.arange(256 * 256).reshape(256, 256) % 3 == 0).astype(bfloat16)
    square, expected = (
        jit(lambda x, scale: (x @ x * scale).astype(bfloat16)),
        (x.astype(float) @ x * 2).astype(bfloat16),
    )
    same(square(x, 2), expected)
    same(square(gpu.put(x), 2).numpy(), expected)
    same(square(Foreign(gpu.put(x)), 2).numpy(), expected)
    bare = Foreign(gpu.put(x))
    del bare.shape, bare.dtype
    same(square(bare, 2).numpy(), expected)
    assert square(tensor_of(x), 2).equal(tensor_of(expected))
    with pytest.raises(IndexError):
        jit(lambda x, at: x[at])(x, np.array([256]))


def test_compiled_updates_of_device_arrays(gpu, jit, tensor_of):
    @jit
    def store(cache, row):
        cache[8:16] += row[:8]

    expected, array, tensor = X.copy(), gpu.put(X), tensor_of(X)
    store.__wrapped__(expected, Y)
    store(array, gpu.put(Y))
    store(tensor, tensor_of(Y))
    same(array.numpy(), expected)
    assert tensor.equal(tensor_of(expected))


@pytest.mark.parametrize("gpu", ["stand_in"], indirect=True)
def test_only_a_program_that_can_fail_reads_the_error_word(gpu, jit, stand_in):
    x, at = gpu.put(X), gpu.put(np.arange(3))
    for function, waits in ((lambda x, at: x[:3] + at, False), (lambda x, at: x[at], True)):
        compiled = jit(function)
        compiled(x, at)
        stand_in.calls.clear()
        compiled(x, at)
        assert ("cuStreamSynchronize" in stand_in.calls) == waits


@pytest.mark.gpu
def test_a_tensor_is_quantised_on_its_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    w = torch.randn(64, 48)
    exact = tk.quantize(w.cuda(), "int4/g32").dequantize()
    assert exact.is_cuda
    same(exact.cpu().numpy(), tk.quantize(w.numpy(), "int4/g32").dequantize())
