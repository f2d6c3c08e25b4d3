"""ATen's ops in terms of the op library. Whatever is not here must decompose into what is."""

from tolk_mlir.frontends.torch.aten import (
    attention,
    creation,
    indexing,
    layers,
    pointwise,
    pooling,
    reductions,
    views,
)
from tolk_mlir.frontends.torch.aten.registry import Result, lowering_of
from tolk_mlir.frontends.torch.known_ops import LOWERINGS, SHIPPED

SHIPPED.update(LOWERINGS)

__all__ = [
    "Result",
    "attention",
    "creation",
    "indexing",
    "layers",
    "lowering_of",
    "pointwise",
    "pooling",
    "reductions",
    "views",
]
