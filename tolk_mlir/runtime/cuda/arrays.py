"""Bring a call's arguments to the GPU, dense and aligned, and give its results the form that its caller uses.

any torch tensor        torch's current stream and allocator; results are tensors
else any DLPack array   the default stream; results are `DeviceArray`s
NumPy arrays alone      the default stream; results are NumPy arrays
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
from cuda.bindings import driver

from tolk_mlir.outcome import CauseAt, DeviceMemoryExhausted, InvalidInput, Phase
from tolk_mlir.runtime.binding import Binder
from tolk_mlir.runtime.cuda import dlpack
from tolk_mlir.runtime.cuda.context import Block, Context
from tolk_mlir.runtime.cuda.dlpack import View

ALIGNMENT = 16
_ON_HOST = (np.ndarray, np.generic)
Array = npt.NDArray[Any]


def copy_in(context: Context, address: int, array: Array, stream: int) -> None:
    if array.size:
        context.check(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream), Phase.SYNC)


def upload(context: Context, array: Array, stream: int) -> Block:
    dense = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    block = context.allocate(dense.nbytes, stream)
    copy_in(context, block.address, dense, stream)
    return block


def download(
    context: Context, address: int, shape: Sequence[int], dtype: npt.DTypeLike, stream: int
) -> Array:
    array = np.empty(shape, dtype)
    if array.size:
        context.check(driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream), Phase.SYNC)
    context.synchronize(stream)
    return array


class DeviceArray:
    """A dense array on a GPU. `from_dlpack` takes it without a copy, and `numpy()` fetches it."""

    def __init__(self, context: Context, block: Block, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.context = context
        self.shape = shape
        self.dtype = dtype
        self.view = View(block.address, dtype, shape, None, context.index, block)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device=cuda:{self.context.index})"

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def numpy(self) -> Array:
        with self.context:
            return download(self.context, self.view.address, self.shape, self.dtype, 0)

    def copy(self) -> DeviceArray:
        size = math.prod(self.shape) * self.dtype.itemsize
        with self.context:
            block = self.context.allocate(size, 0)
            self.context.check(
                driver.cuMemcpyDtoDAsync(block.address, self.view.address, size, 0), Phase.SYNC
            )
        return DeviceArray(self.context, block, self.shape, self.dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.context.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported only on its own GPU; numpy() fetches it")
        source = self.copy() if copy else self
        if stream not in (None, -1, dlpack.LEGACY_STREAM):
            with self.context:
                self.context.synchronize(0)
        return source.view.export(max_version)


def _tensor_view(tensor: Any) -> View:
    dtype = dlpack.dtype_from_torch(tensor.dtype)
    strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
    return View(tensor.data_ptr(), dtype, tensor.shape, strides, tensor.get_device(), tensor)


class Call:
    """One call's arrays. Use it inside `with context:`, and keep it until all its work is queued."""

    def __init__(self, context: Context, binder: Binder, arrays: Sequence[Any]) -> None:
        self.context = context
        self.stream = 0
        self._torch: Any = None
        self._on_device = self._must_wait = False
        self._held: list[Any] = []
        self._write_backs: list[Callable[[], Any]] = []
        views = [self._view(array) for array in arrays]
        self.plan = binder.bind(views)
        if self._torch:
            # The public `current_stream` builds an object, which takes longer than a launch.
            self.stream = self._torch._C._cuda_getCurrentRawStream(context.index)
            if self._on_device and self.stream:
                context.synchronize(0)
                self._must_wait = True
        if binder.updated:
            _check_updates(binder, views)
        self.addresses = [
            view.address
            if type(view) is View and view.strides is None and not view.address % ALIGNMENT
            else self._stage(view, at in binder.updated)
            for at, view in enumerate(views)
        ]

    def _view(self, array: Any) -> View | Array:
        if isinstance(array, _ON_HOST):
            return np.asarray(array)
        if dlpack.is_torch_tensor(array) and array.is_cuda:
            self._torch, view = (
                sys.modules["torch"],
                _tensor_view(array.resolve_neg() if array.is_neg() else array),
            )
        elif isinstance(array, DeviceArray):
            self._on_device, view = True, array.view
        else:
            # Its owner may reuse the memory on another stream as soon as we return.
            self._on_device = self._must_wait = True
            view = dlpack.view_of(array, dlpack.LEGACY_STREAM)
        if view.device != self.context.index:
            detail = f"an argument is on cuda:{view.device}, and the program on cuda:{self.context.index}"
            raise CauseAt(Phase.PREFLIGHT, InvalidInput("device", detail))
        self._held.append(view)
        return view

    def _stage(self, view: View | Array, updated: bool) -> int:
        """The address of a dense and aligned copy."""
        if isinstance(view, View) and dlpack.is_torch_tensor(view.owner):
            tensor = view.owner.detach()
            self._held.append(copy := tensor.clone(memory_format=self._torch.contiguous_format))
            if updated:
                self._write_backs.append(partial(tensor.copy_, copy))
            return int(copy.data_ptr())
        host = self._fetch(view)[0] if isinstance(view, View) else view
        # The driver takes pageable memory at once, but the caller's may be pinned. A scalar is cheaper to
        # copy than to wait for.
        self._must_wait |= host.size > 1
        self._held.append(block := upload(self.context, host if host.size > 1 else host.copy(), self.stream))
        if updated:
            self._write_backs.append(partial(self._write_back, view, block))
        return block.address

    def _fetch(self, view: View) -> tuple[Array, int, Array]:
        """A strided array on the host, and the start and contents of the bytes that it spans."""
        outline = view.outline()
        low, high = np.lib.array_utils.byte_bounds(outline) if outline.size else (view.address,) * 2
        span = download(self.context, low, (high - low,), np.uint8, self.stream)
        return np.ndarray(view.shape, view.dtype, span, view.address - low, outline.strides), low, span

    def _write_back(self, view: View | Array, block: Block) -> None:
        values = download(self.context, block.address, view.shape, view.dtype.newbyteorder("="), self.stream)
        if isinstance(view, View):
            host, low, span = self._fetch(view)
            host[...] = values
            copy_in(self.context, low, span, self.stream)
        else:
            view[...] = values

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> tuple[int, Any]:
        """The address of fresh memory, and its owner, for `result`."""
        if torch := self._torch:
            try:
                tensor = torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device=self.context.index)
            except torch.OutOfMemoryError as error:
                raise DeviceMemoryExhausted("cuda", size, driver.cuMemGetInfo()[1], str(error)) from None
            return tensor.data_ptr(), tensor
        block = self.context.allocate(size, self.stream)
        return block.address, DeviceArray(self.context, block, shape, dtype)

    def finish(self, owners: Sequence[Any]) -> tuple[Any, ...]:
        """Complete the updates, and return the results."""
        for write_back in self._write_backs:
            write_back()
        if self._must_wait:
            self.context.synchronize(self.stream)
        return tuple(owners) if self._torch or self._on_device else tuple(owner.numpy() for owner in owners)


class _TorchDtypes(dict[np.dtype[Any], Any]):
    def __missing__(self, dtype: np.dtype[Any]) -> Any:
        return self.setdefault(dtype, getattr(sys.modules["torch"], dtype.name))


_TORCH_DTYPES = _TorchDtypes()


def _check_updates(binder: Binder, views: Sequence[View | Array]) -> None:
    # Outlines are slow to make, so ranges of addresses come first: nearly always they settle it.
    spans = {at: _span(view) for at, view in enumerate(views) if isinstance(view, View)}
    met = any(
        other != at and low < spans[at][1] and spans[at][0] < high
        for at in binder.updated
        if at in spans
        for other, (low, high) in spans.items()
    )
    written = [views[at] for at in binder.updated]
    if met or not all(isinstance(view, View) and view.writeable for view in written):
        binder.check_updates([view.outline() if isinstance(view, View) else view for view in views])


def _span(view: View) -> tuple[int, int]:
    if view.strides is None:
        return view.address, view.address + math.prod(view.shape) * view.dtype.itemsize
    return np.lib.array_utils.byte_bounds(view.outline())
