"""The ops that PyTorch takes apart for us: all that it can, but for those that we lower ourselves.

A few that it has no decomposition for are written here, in terms of other PyTorch ops.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from tolk_mlir.frontends.torch.known_ops import is_lowered
from tolk_mlir.frontends.torch.nodes import aten

Table = dict[Any, Callable[..., Any]]


def _length(difference: torch.Tensor, p: float) -> Any:
    """Points with no coordinates are 0 apart, though they have no greatest coordinate."""
    # For an empty tensor, PyTorch's decomposition of the inf norm refuses an axis counted from the end.
    return torch.linalg.vector_norm(difference, p if difference.shape[-1] else 1, difference.ndim - 1)


def _distances(x: torch.Tensor, y: torch.Tensor, p: float, mode: int | None = None) -> Any:
    return _length(x.unsqueeze(-2) - y.unsqueeze(-3), p)


def _pairwise_distances(x: torch.Tensor, p: float = 2) -> Any:
    rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return _length(x[rows] - x[columns], p)


def _for_each(function: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
    """The `_foreach` ops of optimizers: a list has an entry for each call, and the rest serve all."""
    count = max(len(argument) for argument in arguments if isinstance(argument, list | tuple))
    columns = (each if isinstance(each, list | tuple) else [each] * count for each in arguments)
    return [function(*row, **options) for row in zip(*columns, strict=True)]


_UNARY = (
    "abs ceil cos erf exp expm1 floor log log1p log2 neg reciprocal round rsqrt sigmoid sign sin sqrt tanh"
)
_EACH: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in f"{_UNARY} add sub mul div pow lerp clamp_min clamp_max".split()
    },
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "max": torch.max,
    "zero": torch.zeros_like,
    "copy": aten.copy,
}
_OWN: Table = {
    **{
        op: partial(_for_each, function)
        for name, function in _EACH.items()
        for packet in [getattr(aten, f"_foreach_{name}")]
        for op in (getattr(packet, overload) for overload in packet.overloads())
        if not op._schema.is_mutable and not (name.startswith("addc") and op._overloadname == "Tensor")
    },
    aten._cdist_forward.default: _distances,
    aten._pdist_forward.default: _pairwise_distances,
}


@cache
def decompositions() -> Table:
    wanted = {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable and not is_lowered(op)
    }
    # These write into a new tensor, which a functional graph may not.
    del wanted[aten.complex.default], wanted[aten.polar.default]
    return wanted | _OWN
