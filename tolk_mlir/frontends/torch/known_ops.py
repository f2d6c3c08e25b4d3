"""Which ATen ops we lower. Tracing must know that even where the cache spares us importing the lowerings."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch

from tolk_mlir import settings
from tolk_mlir.cache.identity import compiler_identity, digest_of
from tolk_mlir.cache.table import TORCH
from tolk_mlir.support.forks import compiling

Lowering = Callable[..., Any]
LOWERINGS: dict[str, Lowering] = {}
"""Filled as the package `aten` is imported."""
SHIPPED: dict[str, Lowering] = {}
"""`LOWERINGS` as that import left it."""


def names_of(target: object) -> tuple[str, ...]:
    """Those under which the op may have a lowering, the most exact first."""
    return (str(target), str(target.overloadpacket)) if isinstance(target, torch._ops.OpOverload) else ()


@cache
def _shipped_names() -> frozenset[str]:
    key, on_disk = digest_of("lowerings", compiler_identity()), settings.CCACHE.value
    if not (payload := TORCH.get(key, on_disk=on_disk)):
        with compiling():
            import_module(f"{__package__}.aten")
        TORCH.put(key, payload := " ".join(SHIPPED).encode(), on_disk=on_disk)
    return frozenset(payload.decode().split())


def is_lowered(target: object) -> bool:
    return any(name in _shipped_names() or name in LOWERINGS for name in names_of(target))
