"""Runs a pipeline on a module, caches what comes out, and hands it to a device.

The names are imported on first use, so that `devices`, `runnable` and `watching` come without the compiler.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tolk_mlir.driver.devices import gpu_index

if TYPE_CHECKING:
    from tolk_mlir.driver.default import default_pipeline
    from tolk_mlir.driver.lowered import Lowered, compile, compile_module
    from tolk_mlir.driver.pipeline import Pipeline

__all__ = ["Lowered", "Pipeline", "compile", "compile_module", "default_pipeline", "gpu_index"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.lowered"), name)
