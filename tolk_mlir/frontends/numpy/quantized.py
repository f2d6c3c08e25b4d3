"""`quantize`, and the record of arrays that it gives. Inside `jit` both work on traced arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from operator import index as as_integer
from typing import Any

import numpy as np

from tolk_mlir.algebra.formats import FORMATS, Format
from tolk_mlir.frontends.numpy.arrays import HOST
from tolk_mlir.frontends.numpy.objects import is_array
from tolk_mlir.frontends.numpy.tracer import traced
from tolk_mlir.frontends.numpy.wrapper import jit
from tolk_mlir.ops.encoding import Stored, decode, encode
from tolk_mlir.ops.graph import ACTIVE, current
from tolk_mlir.ops.quantized import stored_matmul
from tolk_mlir.ops.values import Value
from tolk_mlir.outcome import InvalidInput, Phase, public_errors, raise_cause
from tolk_mlir.runtime.cuda.dlpack import CUDA


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A matrix, or a batch of them, in a narrow format. Use it in `x @ w`; `w[i]` picks from a batch."""

    format: str
    codes: Any
    scales: tuple[Any, ...]
    depth: int
    columns: int

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[Any, ...]:
        if FORMATS[self.format].extent == "token":
            return tuple(self.codes.shape)
        return (*self.codes.shape[:-3], self.depth, self.columns)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.codes, *self.scales))

    def __repr__(self) -> str:
        return f"<Quantized {self.format}{list(self.shape)}>"

    def dequantize(self) -> Any:
        """The exact values, as float32."""
        return _where(self.codes, _dequantize)(self)

    def map(self, function: Any) -> Quantized:
        """With `function` applied to each of its arrays, such as one that copies them to a GPU."""
        return replace(self, codes=function(self.codes), scales=tuple(map(function, self.scales)))

    def __getitem__(self, key: Any) -> Quantized:
        keys = key if isinstance(key, tuple) else (key,)
        taken = sum(map(_axes_taken, keys))
        if any(each is ... for each in keys) or taken > self.ndim - (1 if self.format == "fp8/token" else 2):
            raise IndexError(f"only the leading axes of {self!r}, which count its matrices, can be indexed")
        return self.map(lambda array: array[key])

    def __matmul__(self, other: Any) -> Any:
        return _where(self.codes, _matmul)(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _where(self.codes, _matmul)(other, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError(f"{self!r} is no array: use it in `x @ w`, or call .dequantize()")


def _axes_taken(key: Any) -> int:
    array = np.asarray(key) if isinstance(key, list) else key
    return int(array.ndim if getattr(array, "dtype", None) == np.bool_ else key is not None)


def format_named(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        detail = f"there is no format {name!r}; the formats are {', '.join(FORMATS)}"
        raise_cause(Phase.IMPORT, InvalidInput("format", detail))
    return FORMATS[name]


def _value(item: Any) -> Value:
    return item if type(item) is Value else traced(item).value


def _stored(item: Quantized) -> Stored:
    sizes = as_integer(item.depth), as_integer(item.columns)
    return Stored(format_named(item.format), _value(item.codes), tuple(map(_value, item.scales)), *sizes)


@cache
def _compiled(function: Callable[..., Any], device: str) -> Any:
    return jit(function, device=device)


def _where(array: Any, function: Callable[..., Any]) -> Any:
    """`function`, compiled for the device that `array` is on. Inside `jit` it is traced like the rest."""
    if ACTIVE.get() is not None:
        return function
    kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (HOST, 0)
    return _compiled(function, f"cuda:{index}" if kind == CUDA else "cpu")


def _dequantize(weight: Quantized) -> Any:
    with current().composite():
        return current().present(decode(_stored(weight)))


def _matmul(x: Any, weight: Any) -> Any:
    left, right = (_stored(item) if isinstance(item, Quantized) else _value(item) for item in (x, weight))
    with current().composite():
        return current().present(stored_matmul(left, right))


def _quantize(matrix: Any, name: str) -> Quantized:
    graph, value = current(), _value(matrix)
    rank = 1 if FORMATS[name].extent == "token" else 2
    if value.ndim < rank or not all(extent.is_constant and int(extent) for extent in value.shape[-rank:]):
        detail = (
            f"{name} needs {rank} last axes of fixed, positive size, but the shape is {list(value.shape)}"
        )
        raise_cause(Phase.IMPORT, InvalidInput("shape", detail))
    with graph.composite():
        stored = encode(value, FORMATS[name])
    scales = tuple(map(graph.present, stored.scales))
    return Quantized(name, graph.present(stored.codes), scales, stored.depth, stored.columns)


def _is_finite(scales: Any) -> Any:
    # An exponent that is stored as a byte has its greatest value for NaN.
    return (scales != 0xFF if scales.dtype == np.uint8 else np.isfinite(scales)).all()


@public_errors()
def quantize(w: Any, format: str) -> Quantized:
    """`w[..., depth, columns]` in a format of `algebra.formats`, with its groups along `depth`.

    `fp8/token` is for activations, and has a scale for each vector along the last axis.
    """
    name = format_named(format).name
    if ACTIVE.get() is not None:
        return _quantize(w, name)
    made: Quantized = _where(w, _quantize)(w if is_array(w) else np.asarray(w), name)
    checks = (
        _is_finite if isinstance(each, np.ndarray) else _where(each, _is_finite) for each in made.scales
    )
    if not all(check(each) for check, each in zip(checks, made.scales, strict=True)):
        detail = f"{name} cannot hold NaN, infinity, or numbers beyond float32's range"
        raise_cause(Phase.IMPORT, InvalidInput("values", detail))
    return made
