"""Compiling one candidate. This runs in a worker, so it is given text and gives plain data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from tolk_mlir import settings
from tolk_mlir.algebra.actions import Action
from tolk_mlir.artifact.program import Program
from tolk_mlir.dialects import kernel, tile
from tolk_mlir.driver.backends import backend_of
from tolk_mlir.driver.compilation import NotCached
from tolk_mlir.driver.isolate import isolate
from tolk_mlir.driver.pipeline import Pipeline
from tolk_mlir.driver.stages import run_passes
from tolk_mlir.driver.text import parse_module
from tolk_mlir.outcome import CauseAt, IllegalSchedule, Phase, tag
from tolk_mlir.targets import get_target

Actions = tuple[Action, ...]


@dataclass(frozen=True)
class Trial:
    """What all the candidates for one kernel share."""

    text: str
    """The kernel, alone in a module."""
    pipeline: str
    """From a scheduled kernel to the llvm stage."""
    target: str
    device: str
    size: int
    """Of every symbol."""
    estimate: bool
    tf32: bool

    @property
    def function(self) -> kernel.FuncOp:
        return _function(self.text)


@lru_cache(maxsize=1)
def _function(text: str) -> kernel.FuncOp:
    function = parse_module(text).body.block.last_op
    assert isinstance(function, kernel.FuncOp)
    return function


@dataclass(frozen=True)
class Built:
    program: Program
    uses_tensor_cores: bool


def build(trial: Trial, actions: Actions, most_instructions: int) -> Built:
    if settings.ASSERT_COMPILE.value:
        raise NotCached("ASSERT_COMPILE is on, and a candidate would have been compiled")
    target, module = get_target(trial.target), isolate(trial.function, actions)
    to_tiles, to_llvm = Pipeline(trial.pipeline).split_before("tile-to-llvm")
    run_passes(module, to_tiles)
    uses_cores = any(isinstance(op, tile.DotOp) and op.core.data for op in module.walk())
    run_passes(module, to_llvm)
    count = sum(1 for op in module.walk() if op.name != "llvm.mlir.constant")
    if 0 < most_instructions <= count:
        detail = f"it has {count} instructions, and BEAM_UOPS_MAX is {most_instructions}"
        raise CauseAt(Phase.BACKEND_CODEGEN, IllegalSchedule("instructions", detail))
    with tag(Phase.BACKEND_COMPILE), settings.context(PARALLEL=0):
        return Built(backend_of(target).build_program(module, target), uses_cores)
