"""`jit`: keeps the variants of a function, and finds or makes the one that serves a call."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

from tolk_mlir import settings
from tolk_mlir.driver import Lowered, compile_module, gpu_index
from tolk_mlir.frontends.numpy.objects import ORIGINAL, is_array
from tolk_mlir.frontends.numpy.recipe import MISS
from tolk_mlir.frontends.numpy.variant import Dynamic, Variant, trace_call
from tolk_mlir.ops.graph import ACTIVE
from tolk_mlir.outcome import InvalidInput, Phase, public_errors, raise_cause
from tolk_mlir.support import debug
from tolk_mlir.support.setting import scope_token

if TYPE_CHECKING:
    from tolk_mlir.driver.lowered import PipelineLike

KEPT_VARIANTS = 64
"""For one set of shapes and settings. Beyond it the oldest goes, and is traced again if it is needed."""


class _Variants:
    """Threads share it without a lock: lists are replaced whole, and at worst a variant is made twice."""

    def __init__(
        self, function: Callable[..., Any], device: str, pipeline: PipelineLike, dynamic: Dynamic
    ) -> None:
        self.function, self.device, self.pipeline, self.dynamic = function, device, pipeline, dynamic
        self.known: dict[Any, list[tuple[Variant, Lowered]]] = {}
        self.history: dict[str, Any] = {}

    def find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], permute: bool = True
    ) -> tuple[Variant, Lowered, Any]:
        shapes = (
            ()
            if self.dynamic
            else tuple(arg.shape for arg in args if is_array(arg) and hasattr(arg, "shape"))
        )
        gpu = gpu_index(self.device)
        # Equal shapings are one object, which is never freed.
        key = id(settings.shaping(gpu)), settings.DISALLOW_BROADCAST.value, shapes
        for variant, lowered in self.known.get(key, ()):
            if variant.permutes in (None, permute) and (gathered := variant.gather(args, kwargs)) is not MISS:
                return variant, lowered, gathered
        with public_errors():
            variant, gathered = trace_call(self.function, args, kwargs, self.dynamic, self.history, permute)
        lowered = compile_module(
            variant.module, self.device, self.pipeline, remarks=variant.remarks, captured=True
        )
        self.known[key] = [(variant, lowered), *self.known.get(key, ())][:KEPT_VARIANTS]
        return variant, lowered, gathered


def _checked(function: Callable[..., Any], dynamic: Any) -> Dynamic:
    def reject(detail: str) -> None:
        raise_cause(Phase.IMPORT, InvalidInput("dynamic", detail))

    if not isinstance(dynamic, Mapping) or not all(isinstance(axes, Mapping) for axes in dynamic.values()):
        reject('dynamic= maps parameters to their axes and symbols, as in {"x": {0: "n"}}')
    for name, axes in dynamic.items():
        parameters = inspect.signature(function).parameters
        if name not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            reject(f"dynamic= names {name!r}, but the parameters are {', '.join(parameters)}")
        for axis, symbol in axes.items():
            if (
                type(axis) is not int
                or not re.fullmatch(r"[A-Za-z_]\w*", str(symbol), re.ASCII)
                or type(symbol) is not str
            ):
                reject(f"dynamic= needs an integer axis and an ASCII identifier, not {axis!r}: {symbol!r}")
            if re.fullmatch(r"d\d+|round|min|max|bits|mod|floordiv", symbol):
                reject(f"{symbol!r} is reserved, and cannot name a size")
    return {name: dict(axes) for name, axes in dynamic.items()}


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    device: str = "cpu",
    pipeline: PipelineLike = None,
    dynamic: Dynamic | None = None,
) -> Any:
    """`fn`, compiled for `device` when it is first called with arguments of each shape and type.

    `dynamic={"x": {0: "n"}}` makes axis 0 of the parameter `x` the symbol `n`, so that one program serves
    every size. The result's `lower(*args, **kwargs)` compiles for a call without running it.
    """
    if fn is None:
        return partial(jit, device=device, pipeline=pipeline, dynamic=dynamic)
    if not callable(fn):
        raise TypeError(f"jit takes a function, not a {type(fn).__name__}")
    variants = _Variants(fn, device, pipeline, _checked(fn, dynamic or {}))
    latest: tuple[Any, Any, Any] = None, None, None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        scope, shortcut, attempt = latest
        if scope is scope_token() and (result := shortcut(args, kwargs, attempt)) is not MISS:
            return result
        if ACTIVE.get() is not None:
            return fn(*args, **kwargs)
        variant, lowered, (inputs, needs) = variants.find(args, kwargs)
        if settings.DEBUG.value < debug.RUNS:
            latest = scope_token(), variant.shortcut, lowered.load().attempt
        return variant.rebuild(lowered.run(*inputs), *needs)

    def lower(*args: Any, **kwargs: Any) -> Lowered:
        # Whoever runs or exports this passes arrays as they are indexed, whatever the layout of these.
        return variants.find(args, kwargs, permute=False)[1]

    update_wrapper(call, fn, updated=())
    vars(call).update({"lower": lower, ORIGINAL: fn})
    return call
