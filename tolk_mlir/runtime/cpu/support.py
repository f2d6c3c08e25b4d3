"""Loads a support object (`artifact.support`), and introduces it to Python and NumPy."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from ctypes import c_char, c_char_p, c_int, c_uint8, c_void_p, py_object
from importlib import import_module
from typing import Any

import numpy as np

from tolk_mlir.artifact.support import ALLOCATOR, CALL, FORGET_THREADS, Call
from tolk_mlir.runtime.cpu.loader import load_object
from tolk_mlir.support.interning import interned

KEPT_BYTES = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8, 2 << 30)
"""The most memory that is kept for reuse after the arrays in it are released."""

_METH_FASTCALL = 0x80
_NUMPY_FUNCTIONS = {Call.EMPTY: 184, Call.SET_HANDLER: 304}
"""Their places in the table of NumPy's C API."""


class _Method(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 127),
        ("version", c_uint8),
        ("context", c_void_p),
        ("functions", c_void_p * 4),
    )


def _python(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_function = _python("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
_new_capsule = _python("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
_open_capsule = _python("PyCapsule_GetPointer", ctypes.POINTER(c_void_p), py_object, c_char_p)
_keep_forever = _python("Py_IncRef", None, py_object)


class Support:
    def __init__(self, code: bytes) -> None:
        self._library = library = load_object(code, [CALL, FORGET_THREADS, *ALLOCATOR])
        self._method = _Method(b"call", library[CALL], _METH_FASTCALL, None)
        self._handler = _Handler(
            b"tolk_mlir", 1, KEPT_BYTES, (c_void_p * 4)(*(library[name] for name in ALLOCATOR))
        )
        self._capsule_name = b"mem_handler"
        self._capsule = _new_capsule(ctypes.addressof(self._handler), self._capsule_name, None)
        api = _open_capsule(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
        self.fields: dict[Call, int] = {
            Call.ARRAY_TYPE: id(np.ndarray),
            Call.HANDLER: id(self._capsule),
            Call.KEPT_BYTES: KEPT_BYTES,
            **{field: api[place] for field, place in _NUMPY_FUNCTIONS.items()},
        }
        """The fields that every `Call` shares."""
        os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library[FORGET_THREADS]))
        # Workers run this code, and arrays are freed by it, until the process ends.
        _keep_forever(self)

    def function(self, record: np.ndarray[Any, Any]) -> Callable[..., tuple[Any, ...] | None]:
        """The native function that makes the `Call` in `record`."""
        function: Callable[..., Any] = _new_function(ctypes.addressof(self._method), record, None)
        return function


load_support = interned(Support)
