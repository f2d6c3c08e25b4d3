"""ONNX's operators as calls of the op library. Any other is expanded from its schema's function."""

from tolk_mlir.onnx.operators import (
    control,
    elementwise,
    indexing,
    layers,
    quantization,
    recurrent,
    reductions,
    sampling,
    shapes,
    signals,
    windows,
)

__all__ = [
    "control",
    "elementwise",
    "indexing",
    "layers",
    "quantization",
    "recurrent",
    "reductions",
    "sampling",
    "shapes",
    "signals",
    "windows",
]
