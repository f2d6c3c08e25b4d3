"""One GPU's primary context: what each driver status means, poisoning, and a pool of device memory.

Driver calls go inside `with context:`, which makes it current and afterwards puts back the caller's. Their
results go through `context.check`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from tolk_mlir.outcome import (
    BackendRejected,
    CauseAt,
    DeviceMemoryExhausted,
    ExecutionEffect,
    InvalidInput,
    Phase,
    Severity,
)
from tolk_mlir.runtime.cuda import unavailable
from tolk_mlir.support.interning import interned

_HARMLESS = {
    **dict.fromkeys(
        ("LAUNCH_OUT_OF_RESOURCES", "COOPERATIVE_LAUNCH_TOO_LARGE", "INVALID_CLUSTER_SIZE"), Severity.EXPECTED
    ),
    **dict.fromkeys(("INVALID_PTX", "INVALID_SOURCE", "INVALID_IMAGE"), Severity.COMPILER_BUG),
}
_FAULTS = {
    "LAUNCH_TIMEOUT": Severity.EXPECTED,
    **dict.fromkeys(
        (
            *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "INVALID_PC"),
            *("ILLEGAL_INSTRUCTION", "HARDWARE_STACK_ERROR", "ASSERT", "LAUNCH_FAILED", "CONTAINED"),
        ),
        Severity.COMPILER_BUG,
    ),
}
_BROKEN = {
    "NO_DEVICE": "the driver finds no GPU",
    "UNSUPPORTED_PTX_VERSION": "the driver is too old for our PTX; it takes version 575 or later",
    "JIT_COMPILER_NOT_FOUND": "the driver's PTX compiler is not installed",
    "JIT_COMPILATION_DISABLED": "the driver's PTX compiler is disabled",
    "SYSTEM_DRIVER_MISMATCH": "the driver's library and kernel module differ in version",
    "STUB_LIBRARY": "libcuda is only the toolkit's stub",
    "NOT_INITIALIZED": "a process cannot use it after a fork; start workers with spawn",
}
_PREFIX = "CUDA_ERROR_"


class DriverError(RuntimeError):
    """A status that nobody has classified."""


class Block:
    """Device memory, which goes back to the pool when this is dropped.

    It is reused only on the stream that it was taken for, so it may be dropped while work on it is still
    queued.
    """

    __slots__ = ("_home", "address")

    def __init__(self, address: int, home: list[int]) -> None:
        self.address = address
        self._home = home

    def __del__(self) -> None:
        self._home.append(self.address)


class Context:
    def __init__(self, index: int) -> None:
        self.index = index
        self.poison: tuple[Phase, BackendRejected | str] | None = None
        self.garbage: list[Callable[[], Any]] = []
        """Releases left for `collect`: a finaliser may run during a capture, so it calls no driver."""
        self._free: dict[tuple[int, int], list[int]] = defaultdict(list)
        try:
            (status,) = driver.cuInit(0)
        except RuntimeError:
            raise unavailable("no NVIDIA driver (libcuda.so.1) was found") from None
        if status:
            raise unavailable(_BROKEN.get(status.name.removeprefix(_PREFIX), f"cuInit gave {status.name}"))
        if index >= (count := self.check(driver.cuDeviceGetCount())):
            detail = f"there is no cuda:{index}: the driver finds {count} GPU{'s' * (count != 1)}"
            raise CauseAt(Phase.IMPORT, InvalidInput("device", detail))
        self.device = self.check(driver.cuDeviceGet(index))
        self._handle = self.check(driver.cuDevicePrimaryCtxRetain(self.device))

    def __enter__(self) -> None:
        if self.poison:
            raise self._poisoned("failed earlier")
        self.check(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def attribute(self, name: str) -> int:
        member = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.check(driver.cuDeviceGetAttribute(member, self.device)))

    def check(self, result: tuple[Any, ...], phase: Phase = Phase.BACKEND_LINK, doing: str = "") -> Any:
        """The value that a driver call returned, if it succeeded."""
        if result[0]:
            raise self.failure(result[0], phase, doing)
        return result[1] if len(result) > 1 else None

    def failure(self, status: Any, phase: Phase, doing: str) -> Exception:
        name = status.name.removeprefix(_PREFIX)
        detail = f"{status.name} {doing}".strip()
        if name in _BROKEN:
            return unavailable(_BROKEN[name])
        if name == "OUT_OF_MEMORY":
            return DeviceMemoryExhausted("cuda", 0, driver.cuMemGetInfo()[1], detail)
        if name in _HARMLESS or (name == "INVALID_VALUE" and phase is Phase.LAUNCH):
            severity = _HARMLESS.get(name, Severity.EXPECTED)
            return CauseAt(phase, BackendRejected("cuda", status.name, severity, detail))
        if name not in _FAULTS and phase not in (Phase.LAUNCH, Phase.SYNC):
            return DriverError(f"cuda:{self.index}: {detail}")
        cause = BackendRejected("cuda", status.name, _FAULTS[name], detail) if name in _FAULTS else detail
        self.poison = self.poison or (phase, cause)
        return self._poisoned("failed")

    def _poisoned(self, verb: str) -> Exception:
        assert self.poison
        phase, cause = self.poison
        detail = f"cuda:{self.index} {verb} with {cause}; only a new process can use this GPU again"
        if isinstance(cause, str):
            return DriverError(detail)
        error = CauseAt(phase, BackendRejected("cuda", cause.stage, cause.severity, detail))
        error.execution_effect = ExecutionEffect.WRITES_MAY_HAVE_OCCURRED
        return error

    def synchronize(self, stream: int, doing: str = "") -> None:
        self.check(driver.cuStreamSynchronize(stream), Phase.SYNC, doing)

    def allocate(self, size: int, stream: int) -> Block:
        # Eight sizes to each doubling keep the waste under an eighth.
        step = max(512, 1 << max(size.bit_length() - 4, 0))
        rounded = -(-max(size, 1) // step) * step
        home = self._free[stream, rounded]
        try:
            return Block(home.pop(), home)
        except IndexError:
            status, address = driver.cuMemAlloc(rounded)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            self.release_pool()
            status, address = driver.cuMemAlloc(rounded)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise DeviceMemoryExhausted("cuda", size, driver.cuMemGetInfo()[1], f"cuda:{self.index} is full")
        return Block(int(self.check((status, address))), home)

    def collect(self) -> None:
        """Release what dropped programs held."""
        doomed = list(_drain(self.garbage))
        if doomed:
            self.check(driver.cuCtxSynchronize(), Phase.SYNC)
        for release in doomed:
            release()

    def release_pool(self) -> None:
        """Give unused memory back to the driver."""
        self.collect()
        unused = [address for home in list(self._free.values()) for address in _drain(home)]
        self.check(driver.cuCtxSynchronize(), Phase.SYNC)
        for address in unused:
            self.check(driver.cuMemFree(address))


def _drain(items: list[Any]) -> Any:
    """Empty a list that other threads append to and pop from."""
    try:
        while True:
            yield items.pop()
    except IndexError:
        return


get_context = interned(Context)
