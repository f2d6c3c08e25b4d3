"""The op library under every front end, and the way to build a graph by hand.

    with ops.Graph("center"):
        x = ops.argument("x", np.float32, ("n", 64))
        module = ops.finish(x - ops.mean(x, -1, keepdims=True))
    tk.compile(module)(np.ones((3, 64), np.float32))

Under `tk.jit` these functions take and return traced arrays. Every scalar operator of `algebra.operators` is
here by its name: `ops.exp`, `ops.add`, `ops.lt`, and `ops.and_`, `ops.or_` and `ops.not_`. A front end
imports from the submodules, whose functions always return a `Value`.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.dialects.tolk import coordinates
from tolk_mlir.ops import elementwise, indexing, movement, products, reductions, values
from tolk_mlir.ops.graph import Graph, current
from tolk_mlir.ops.values import Value, argument, finish

__all__ = ["Graph", "Value", "argument", "coordinates", "finish"]


def public(function: Callable[..., Any], composite: bool = True) -> Callable[..., Any]:
    """`function`, returning whatever stands for a value in the front end that calls it.

    DISALLOW_BROADCAST does not look inside a composite.
    """

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        graph = current()
        with graph.composite() if composite else nullcontext():
            result = function(*arguments, **options)
        return tuple(map(graph.present, result)) if isinstance(result, tuple) else graph.present(result)

    return call


_COMPOSITES = {
    values: "constant full iota cast bitcast broadcast_to materialize",
    elementwise: "isnan isinf isfinite signbit sign rsqrt logaddexp",
    movement: "reshape flatten expand_dims squeeze permute moveaxis strided_slice flip reindex window "
    "diagonal roll repeat tile pad concatenate stack triangle",
    indexing: "index updated gather take_along_axis",
    reductions: "reduce mean variance logsumexp argmax argmin scan sort topk",
    products: "contract einsum matmul",
}
_FUNCTIONS = {
    **{
        name + "_" * keyword.iskeyword(name): public(partial(values.apply, name), composite=False)
        for name in OPERATORS
    },
    **{f.__name__: public(f, composite=False) for f in (values.where, elementwise.power, elementwise.clip)},
    **{
        name: public(getattr(module, name)) for module, names in _COMPOSITES.items() for name in names.split()
    },
    "sum": public(partial(reductions.reduce, "add")),
    "prod": public(partial(reductions.reduce, "mul")),
    "amax": public(partial(reductions.reduce, "max")),
    "amin": public(partial(reductions.reduce, "min")),
}
__all__ += _FUNCTIONS


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _FUNCTIONS[name]


def __dir__() -> list[str]:
    return __all__
