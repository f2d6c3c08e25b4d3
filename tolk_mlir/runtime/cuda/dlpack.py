"""Read and make DLPack capsules for arrays on a GPU. This needs no driver.

`describe(x)` gives the dtype and shape of any such array.
"""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase

CUDA = 2
"""DLPack's number for the kind of device."""
LEGACY_STREAM = 1
"""DLPack's number for the default stream."""

_FOREIGN = {DType.BF16: 4, DType.E4M3: 10, DType.E5M2: 12}
_CODES = {
    dtype: (_FOREIGN.get(dtype) or {"i": 0, "u": 1, "f": 2, "b": 6}[dtype.numpy.kind], dtype.bits, 1)
    for dtype in DType
}
_DTYPES = {code: dtype.numpy for dtype, code in _CODES.items()}
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_FLAGS_OFFSET, _READ_ONLY = 24, 1

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """`DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def tensor_in(capsule: object) -> Tensor:
    name = _name_of(capsule)
    return Tensor.from_address(_pointer_of(capsule, name) + _TENSOR_OFFSETS[name])


@dataclass(slots=True)
class View:
    """An array on a GPU, which lives as long as `owner`."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In bytes, or None for a dense row-major array."""
    device: int
    owner: Any
    writeable: bool = True

    def outline(self) -> np.ndarray[Any, Any]:
        """A NumPy array of unsigned integers at the same addresses. It answers for layout, and must not be
        read."""
        interface = {
            "version": 3,
            "data": (self.address or 256, not self.writeable),
            "typestr": f"<u{self.dtype.itemsize}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(_Outline)

    def export(self, max_version: tuple[int, int] | None = None) -> object:
        # NumPy's capsule brings a deleter written in C, which is safe to call from any thread and at exit.
        capsule = self.outline().__dlpack__(max_version=max_version)
        tensor = tensor_in(capsule)
        tensor.device_type, tensor.device_id = CUDA, self.device
        tensor.code = _CODES[DType.of(self.dtype)][0]
        return capsule


class _Outline(np.ndarray[Any, Any]):
    def __repr__(self) -> str:
        return f"<device memory of shape {self.shape}>"

    __str__ = __repr__


def _refuse(check: str, detail: str) -> CauseAt:
    return CauseAt(Phase.PREFLIGHT, InvalidInput(check, detail))


def view_of(array: Any, stream: int) -> View:
    """`stream` is DLPack's number for the stream that must wait for `array`, or -1 for none."""
    if not hasattr(array, "__dlpack_device__") or array.__dlpack_device__()[0] != CUDA:
        raise _refuse("device", f"this {type(array).__name__} is neither a NumPy array nor on a CUDA device")
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # The protocol's way to meet a producer from before version 1.
        capsule = array.__dlpack__(stream=stream)
    tensor, name = tensor_in(capsule), _name_of(capsule)
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise _refuse("dtype", f"DLPack's type {tensor.code} of {tensor.bits} bits is not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = (
        tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    # Only a versioned capsule can say that its array may be written.
    writeable = name != b"dltensor" and not (
        ctypes.c_uint64.from_address(_pointer_of(capsule, name) + _FLAGS_OFFSET).value & _READ_ONLY
    )
    view = View(tensor.data + tensor.byte_offset, dtype, shape, strides, tensor.device_id, capsule, writeable)
    if strides is not None and view.outline().flags.c_contiguous:
        view.strides = None
    return view


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@cache
def dtype_from_torch(dtype: object) -> np.dtype[Any]:
    for candidate in DType:
        if str(dtype) == f"torch.{candidate.numpy.name}":
            return candidate.numpy
    raise _refuse("dtype", f"{dtype} is not supported")


def describe(array: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The NumPy dtype and the shape of an array on a GPU. Raises `CauseAt` for a dtype that we lack."""
    if is_torch_tensor(array):
        return dtype_from_torch(array.dtype), tuple(array.shape)
    described = array if isinstance(getattr(array, "dtype", None), np.dtype) else view_of(array, -1)
    return described.dtype, tuple(described.shape)
