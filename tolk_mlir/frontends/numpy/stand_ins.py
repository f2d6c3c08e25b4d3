"""Functions that cannot hand a call over to a tracer, and what the traced function sees in their place.

Each does just what the original does, unless it is given something traced.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, GenericAlias
from typing import Any

import numpy as np

from tolk_mlir.frontends.numpy.dispatch import call_function, traced_in
from tolk_mlir.frontends.numpy.numbers import Number, compute, is_scalar
from tolk_mlir.frontends.numpy.trace import Traced
from tolk_mlir.frontends.numpy.tracer import Tracer


def _conversion(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    found = [
        item
        for item in traced_in(args[:1])
        if type(item) is Tracer or item.dynamic or item.__class__ is float
    ]
    return (
        function(*args, **kwargs) if "like" in kwargs or not found else call_function(function, args, kwargs)
    )


def _on_numbers(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not kwargs and all(map(is_scalar, args)) and Number in map(type, args):
        return compute(function, *args)
    return function(*args, **kwargs)


def _length(item: Any) -> Any:
    return item.shape[0] if type(item) is Tracer and item.ndim else len(item)


def _product(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and type(args[0]) in (tuple, list) and Number in map(type, args[0]):
        return np.int64(1) * math.prod(args[0]) if all(map(is_scalar, args[0])) else np.prod(*args)
    return np.prod(*args, **kwargs)


class _Typing(type):
    """Makes `_Type` answer as `type` does, in a call, in `isinstance` and in an annotation."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return args[0].__class__ if len(args) == 1 and isinstance(args[0], Traced) else type(*args, **kwargs)

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, type)

    def __getitem__(cls, item: Any) -> Any:
        return GenericAlias(type, item)


class _Type(type, metaclass=_Typing):
    pass


STAND_INS: dict[int, Callable[..., Any]] = {
    **{id(f): partial(_conversion, f) for f in (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)},
    **{
        id(f): partial(_on_numbers, f)
        for f in vars(math).values()
        if type(f) is BuiltinFunctionType and f not in (math.frexp, math.modf)
    },
    id(len): _length,
    id(type): _Type,
    id(np.prod): _product,
}
"""By the identity of the original, as what a function names need not be hashable."""
