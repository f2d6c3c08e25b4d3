"""The table of the NumPy functions that can be traced, and the way a call reaches one of them.

A handler takes NumPy's own arguments, but for `out`, which is dealt with here. The graph values that it
returns become new arrays, and NumPy scalars if they have no dimensions.
"""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

import numpy as np

from tolk_mlir.frontends.numpy.trace import Traced, active
from tolk_mlir.ops.graph import refuse, user_location
from tolk_mlir.ops.values import Value

Handler = TypeVar("Handler", bound=Callable[..., Any])

FUNCTIONS: dict[Any, tuple[Callable[..., Any], inspect.Signature]] = {}
"""By NumPy's function, or by the name of a ufunc's method."""
_ELEMENTWISE = ("__call__", np.where, np.clip)
_DATA_DEPENDENT = ("nonzero", "flatnonzero", "argwhere", "unique", "compress", "extract", "trim_zeros")


def implements(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        FUNCTIONS.update(dict.fromkeys(functions, (handler, inspect.signature(handler))))
        return handler

    return register


def traced_in(items: Any) -> list[Any]:
    """The traced arrays and numbers in nested tuples, lists and dicts."""
    if isinstance(items, Traced):
        return [items]
    found = []
    if isinstance(items, (tuple, list, dict, deque)):
        for item in items.values() if isinstance(items, dict) else items:
            found += traced_in(item)
    return found


def unsupported(name: str, operands: Any, hint: str = "") -> NoReturn:
    if name.rpartition(".")[2] in _DATA_DEPENDENT:
        hint = "its result has a data-dependent shape, so keep the shape and mask with np.where"
    detail = f"{name} is not supported under tk.jit: {hint or 'call it outside the jitted function'}"
    active().need_contents([item.as_value(None) for item in traced_in(operands)], name, detail)


@lru_cache(1024)
def _place_of_out(key: Any, count: int, *words: str) -> int | str | None:
    """Raises `TypeError` unless the handler takes so many arguments, and these keywords."""
    bound = FUNCTIONS[key][1].bind(*range(count), **{word: word for word in words})
    return bound.arguments.get("out")


def _call(key: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    trace = active()
    if key not in FUNCTIONS:
        unsupported(name, (args, kwargs))
    while key in (np.zeros, np.empty, np.tri) and trace.peeked and trace.peeked[-1][1] == user_location():
        number, _ = trace.peeked.pop()
        # From NumPy 2.5, np.tri hands over the integer that it read in place of its first argument.
        args = (number, *args[1:]) if key is np.tri else args
    handler, signature = FUNCTIONS[key]
    given = {word: item for word, item in kwargs.items() if item is not np._NoValue}
    out = None if "out" in signature.parameters else given.pop("out", None)
    try:
        place = _place_of_out(key, len(args), *given)
    except TypeError as error:
        unsupported(f"this call of {name}", (args, kwargs), str(error))
    if not isinstance(key, str) and place is not None:
        out = given[place] if isinstance(place, str) else args[place]
    with nullcontext() if key in _ELEMENTWISE else trace.composite():
        result = handler(*args, **given)
    ordered = all(getattr(item, "ordered", True) for item in traced_in((args, given)))

    def present(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(present, item))
        if type(item) is not Value:
            return item
        array = trace.present(item)
        array.ordered = ordered
        return array

    result = present(result)
    return result if out is None else store(name, out, result)


def store(name: str, out: Any, result: Any) -> Any:
    require_traced(name, out)
    if out.shape != result.shape:
        raise ValueError(f"{name}: out has shape {out.shape}, but the result has {result.shape}")
    out[...] = result
    return out


def require_traced(name: str, out: Any) -> None:
    if not isinstance(out, Traced):
        refuse("write", f"{name} cannot put a traced value in an ordinary array: make that array with like=")


def call_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _call(
        function, f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}", args, kwargs
    )


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    name = f"np.{ufunc.__name__}" + f".{method}" * (method != "__call__")
    return _call(method, name, (ufunc, *inputs), options)
