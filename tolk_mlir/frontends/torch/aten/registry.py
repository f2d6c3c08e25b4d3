"""The table of lowerings, and what they are told.

    @lowers("relu")
    def _relu(out, x): return nn.relu(x)

A lowering takes a `Result`, and then the op's own arguments, with a `Value` for each tensor and an `Index`
for each symbolic size. Keywords that only describe the result, such as `dtype`, are left out. What it returns
is cast to the dtype that PyTorch inferred, and checked against the shape.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index, Shape
from tolk_mlir.frontends.torch.known_ops import LOWERINGS, Lowering, names_of
from tolk_mlir.frontends.torch.tensors import DTYPES
from tolk_mlir.ops.graph import current, refuse
from tolk_mlir.ops.values import Value

__all__ = ["Lowering", "Result", "Storage", "axes_in", "dtype_of", "lowering_of", "lowers", "wrapped"]

_Function = TypeVar("_Function", bound=Lowering)


class Storage(NamedTuple):
    elements: Value
    """Along one axis, in the order of their addresses."""
    first: Index
    """The `storage_offset` of the first of them."""
    offset: Index
    strides: Shape
    """This and `offset` are the tensor's own."""


@dataclass
class Result:
    node: torch.fx.Node
    dtypes: list[DType]
    shapes: list[Shape]
    """This and `dtypes` have an entry for each tensor that the op returns."""
    new_seed: Callable[[], Value]
    storage: Callable[[], Storage]
    """That of the first operand."""

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]

    @property
    def wide(self) -> DType:
        """The type to compute in."""
        return self.dtype.computed_as

    @property
    def shape(self) -> Shape:
        return self.shapes[0]


def lowers(names: str) -> Callable[[_Function], _Function]:
    """Each name is that of an op in `aten` or `prims`, with an overload if it is meant for that one alone."""

    def register(function: _Function) -> _Function:
        LOWERINGS.update(
            {name if name.startswith("prims.") else f"aten.{name}": function for name in names.split()}
        )
        return function

    return register


def lowering_of(target: object) -> Lowering | None:
    return next((LOWERINGS[name] for name in names_of(target) if name in LOWERINGS), None)


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        refuse("dtype", f"{dtype} is not supported")
    return DTYPES[dtype]


def wrapped(position: Index | int, extent: Index) -> Index:
    """A position that may count from the end."""
    return Index.of(position) if current().decide(Index.of(position)) else extent + position


def axes_in(x: Value, dim: Any) -> tuple[int, ...]:
    """The axes that `dim` names. None and [] name all, and a scalar may be said to have one."""
    if dim is None or not x.ndim or dim in ([], ()):
        return tuple(range(x.ndim))
    return tuple(axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim))
