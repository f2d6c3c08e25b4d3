"""Which ops PyTorch takes apart before we see them: every one that it can, and that we do not lower ourselves.

A few that it has no decomposition for are written here, in terms of other PyTorch ops.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table

from tolk_mlir.frontends.torch.aten import lowering_of
from tolk_mlir.frontends.torch.nodes import aten

Table = dict[Any, Callable[..., Any]]


def _distances(x: torch.Tensor, y: torch.Tensor, p: float, mode: int | None = None) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


def _pairwise_distances(x: torch.Tensor, p: float = 2) -> Any:
    rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[rows] - x[columns], p, -1)


_OWN: Table = {
    aten._cdist_forward.default: _distances,
    aten._pdist_forward.default: _pairwise_distances,
}


@cache
def decompositions() -> Table:
    wanted = {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable and lowering_of(op) is None
    }
    # These write into a new tensor, which a functional graph may not.
    del wanted[aten.complex.default], wanted[aten.polar.default]
    return wanted | _OWN
