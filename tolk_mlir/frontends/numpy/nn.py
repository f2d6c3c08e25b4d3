"""`tk.nn`: the functions of `ops.nn` for traced arrays. Called on ordinary arrays, each compiles itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from tolk_mlir.frontends.numpy.wrapper import jit
from tolk_mlir.ops import nn, public

__all__ = nn.__all__


def _standalone(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = jit(public(function))

    # A plain function of this package is one that a trace need not look into.
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    return call


_FUNCTIONS = {name: _standalone(getattr(nn, name)) for name in __all__}


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _FUNCTIONS:
        raise AttributeError(f"tk.nn has no function {name!r}")
    return _FUNCTIONS[name]


def __dir__() -> list[str]:
    return __all__
