"""Each cause, resource and uncontainable stage that our back ends can give comes from something really
failing.

The causes that only a search gives are in `test_search`, and the CUDA statuses in the tests of that device.
"""

import dataclasses

import numpy as np
import pytest

import tolk_mlir as tk
from tolk_mlir.lowering.codegen import emit_object
from tolk_mlir.outcome import Classified, Fatal, Phase, Provenance, Resource, Severity, key_of_cause, protect
from tolk_mlir.runtime import get_device
from tolk_mlir.targets import get_target

COPY = """
kernel.program @f(%x: f32[4096, 4096]) {
  %y = kernel.alloc : f32[4096, 4096]
  kernel.launch @copy(%x, %y)
  kernel.return %y
}
kernel.func @copy(%x: in f32[4096, 4096], %y: out f32[4096, 4096])
    axes (i < 4096, j < 4096) schedule [ACTIONS] {
  %value = kernel.load %x[4096*i + j] : f32<i, j>
  kernel.store %value to %y[4096*i + j]
}
"""


def scheduled(actions, device="sim:sm_80"):
    return lambda: tk.compile(COPY.replace("ACTIONS", actions), device=device)


def load_with_an_undefined_symbol():
    program = tk.jit(np.negative).lower(np.ones(3, np.float32)).program
    (kernel,) = program.kernels
    text = f"declare void @nowhere()\ndefine void @{kernel.name}() {{\n call void @nowhere()\n ret void\n}}"
    kernel = dataclasses.replace(kernel, code=emit_object(text, get_target("host")))
    get_device("cpu").load(dataclasses.replace(program, kernels=(kernel,)))


def outer_product_beyond_memory():
    x = np.ones(1 << 15, np.float32)
    tk.jit(lambda x: x[:, None, None] * x[:, None] * x)(x)


CONTAINED = [
    (lambda: tk.compile("tolk.func\n"), Phase.IMPORT, ("InvalidInput",)),
    (lambda: tk.jit(np.linalg.inv)(np.eye(2)), Phase.IMPORT, ("Unsupported",)),
    (scheduled("parallel(k)", "cpu"), Phase.TRANSFORM, ("IllegalSchedule", "axis")),
    (
        scheduled("tile(j, warp 64, lane 32) parallel(i, j)"),
        Phase.HARDWARE_LIMITS,
        ("ResourceExceeded", Resource.WORKGROUP_THREADS),
    ),
    (
        scheduled("tile(j, lane 32) block(i, 64) parallel(i) stage(value)"),
        Phase.HARDWARE_LIMITS,
        ("ResourceExceeded", Resource.WORKGROUP_MEMORY),
    ),
    (
        scheduled("tile(i, register 1024) tile(j, lane 8, vector 256) parallel(i, j)"),
        Phase.HARDWARE_LIMITS,
        ("ResourceExceeded", Resource.THREAD_SCRATCH),
    ),
    (
        lambda: emit_object("define void @f() {}", get_target("host")),
        Phase.BACKEND_COMPILE,
        ("BackendRejected", "llvm", "verify", Severity.COMPILER_BUG),
    ),
    (lambda: scheduled("", "cpu")()(np.ones(3, np.float32)), Phase.PREFLIGHT, ("InvalidInput",)),
    (outer_product_beyond_memory, None, ("ResourceExceeded", Resource.DEVICE_MEMORY)),
]


@pytest.mark.parametrize(("failing", "phase", "key"), CONTAINED)
def test_a_real_failure_has_its_phase_and_cause(failing, phase, key):
    failure = protect(failing, phase=Phase.LAUNCH, provenance=Provenance.USER_SCHEDULE, strict=True)
    assert isinstance(failure, Classified), failure
    assert key_of_cause(failure.cause)[: len(key)] == key
    assert phase in (None, failure.phase)


def test_a_refusal_by_the_loader_is_never_one_candidates_fault():
    failure = protect(load_with_an_undefined_symbol, phase=Phase.LAUNCH, provenance=Provenance.CANDIDATE)
    assert isinstance(failure, Fatal)
    assert (failure.phase, failure.cause.stage) == (Phase.BACKEND_LINK, "dlopen")
