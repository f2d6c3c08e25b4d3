"""Runs a pipeline on a module, caches what comes out, and hands it to a device."""

from tolk_mlir.driver.default import default_pipeline
from tolk_mlir.driver.devices import gpu_index
from tolk_mlir.driver.lowered import Lowered, compile, compile_module
from tolk_mlir.driver.pipeline import Pipeline

__all__ = ["Lowered", "Pipeline", "compile", "compile_module", "default_pipeline", "gpu_index"]
