"""The `cuda` device, on cuda-bindings. This module and `dlpack` can be imported without it."""

from __future__ import annotations

from importlib import import_module

from tolk_mlir.outcome import STAGE_TOOLCHAIN, BackendRejected, CauseAt, InvalidInput, Phase, Severity
from tolk_mlir.runtime.device import Device


def unavailable(reason: str) -> CauseAt:
    cause = BackendRejected("cuda", STAGE_TOOLCHAIN, Severity.CONFIGURATION, f"CUDA is unavailable: {reason}")
    return CauseAt(Phase.BACKEND_COMPILE, cause)


def open_device(argument: str) -> Device:
    """`argument` is a GPU's index, or empty for the first."""
    if argument and not argument.isdecimal():
        detail = f"cuda:{argument} is no device: name a GPU by its index, as in cuda:0"
        raise CauseAt(Phase.IMPORT, InvalidInput("device", detail))
    try:
        import_module("cuda.bindings.driver")
    except ImportError:
        raise unavailable("cuda-bindings is missing; install tolk-mlir[cuda]") from None
    device: Device = import_module("tolk_mlir.runtime.cuda.device").CudaDevice(int(argument or 0))
    return device
