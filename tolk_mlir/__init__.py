"""A tensor compiler on xDSL.

Every name is imported on first use, so that running a saved program needs neither xDSL nor the compiler.
"""

from __future__ import annotations

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tolk_mlir.support.forks import compiling

if TYPE_CHECKING:
    from tolk_mlir import ops, outcome, plugins, settings
    from tolk_mlir.driver import compile, default_pipeline
    from tolk_mlir.driver.export import export
    from tolk_mlir.frontends.numpy import jit, nn
    from tolk_mlir.frontends.numpy.quantized import quantize
    from tolk_mlir.runtime.saved import load

__all__ = [
    "compile",
    "default_pipeline",
    "export",
    "jit",
    "load",
    "nn",
    "ops",
    "outcome",
    "plugins",
    "precision",
    "quantize",
    "settings",
]

IMPORTED_AT_NS = time.time_ns() - 10_000_000
"""A source file changed since then may not be the code that runs. Files' clocks lag by a tick."""

_MODULES = {
    "precision": "precision",
    "nn": "frontends.numpy.nn",
    "onnx": "onnx",
    "ops": "ops",
    "outcome": "outcome",
    "plugins": "plugins",
    "settings": "settings",
}
_FUNCTIONS = {
    "compile": "driver.lowered",
    "default_pipeline": "driver.default",
    "export": "driver.export",
    "jit": "frontends.numpy",
    "quantize": "frontends.numpy.quantized",
    "load": "runtime.saved",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES and name not in _FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with compiling():
        module = import_module(f"{__name__}.{_MODULES.get(name) or _FUNCTIONS[name]}")
    globals()[name] = module if name in _MODULES else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
