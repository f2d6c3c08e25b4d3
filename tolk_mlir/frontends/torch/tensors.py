"""Tensors as a program's arrays, and back, without copies.

A program takes and returns dense row-major arrays. A tensor that is dense in another order of its axes is
passed in that order, and one with gaps or repeats as the whole stretch of memory that it spans.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from tolk_mlir.algebra.dtypes import DType

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.numpy.name): dtype for dtype in DType}
_FOREIGN = {ours: dtype.numpy for ours, dtype in DTYPES.items() if dtype.is_foreign}
"""The types that cross to NumPy and back as integers."""
_FROM_FOREIGN = {numpy: dtype for dtype, numpy in _FOREIGN.items()}


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The axes from the outermost in memory to the innermost, or None if there are gaps or repeats."""
    moving = [axis for axis, extent in enumerate(shape) if extent != 1]
    ranked, size = sorted(moving, key=lambda axis: -strides[axis]), 1
    for axis in reversed(ranked):
        if strides[axis] != size and 0 not in shape:
            return None
        size *= shape[axis]
    places = dict(zip(moving, ranked, strict=True))
    return tuple(places.get(axis, axis) for axis in range(len(shape)))


class Layout(NamedTuple):
    """How a tensor is passed. The default is row-major; the runtime copies a tensor that is not as stated."""

    order: tuple[int, ...] | None = None
    span: int | None = None
    strides: tuple[int, ...] = ()
    """Within the span."""

    def pack(self, tensor: torch.Tensor) -> Any:
        tensor = tensor.detach()
        if self.order is not None:
            tensor = tensor.permute(self.order)
        elif self.span is not None:
            tensor = (tensor if tensor.stride() == self.strides else self._restrided(tensor)).as_strided(
                (self.span,), (1,)
            )
        return tensor.resolve_neg() if tensor.is_cuda else to_numpy(tensor)

    def _restrided(self, tensor: torch.Tensor) -> torch.Tensor:
        distinct = tensor[tuple(slice(None if stride else 1) for stride in self.strides)]
        return tensor.new_empty_strided(distinct.shape, self.strides).copy_(distinct)


def to_numpy(tensor: torch.Tensor) -> Any:
    if (foreign := _FOREIGN.get(tensor.dtype)) is not None:
        return (
            tensor.resolve_neg()
            .view(torch.int16 if foreign.itemsize == 2 else torch.int8)
            .numpy()
            .view(foreign)
        )
    return tensor.numpy(force=True)


def to_tensor(array: Any, order: Sequence[int] | None = None) -> torch.Tensor:
    """A result, with its axes in `order`. It is no view, as autograd would restrict writing to that."""
    if not isinstance(array, np.ndarray):
        return array if order is None else array.permute(order).detach()  # type: ignore[no-any-return]
    array = array if order is None else array.transpose(order)
    if array.dtype in _FROM_FOREIGN:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_FROM_FOREIGN[array.dtype])
    return torch.from_numpy(array)


def borrowed(array: Any) -> Any:
    """An array at the same addresses that does not keep them alive."""
    interface = array.__array_interface__ | {"typestr": f"<u{array.itemsize}"}
    del interface["descr"]
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(array.dtype)
