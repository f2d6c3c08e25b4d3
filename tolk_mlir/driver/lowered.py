"""A compiled module: its program, the text of each stage, and the means to run it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.artifact.program import Buffer, Kernel
from tolk_mlir.artifact.report import SearchOutcome, SearchReport
from tolk_mlir.driver.compilation import Compilation
from tolk_mlir.driver.default import default_pipeline
from tolk_mlir.driver.devices import gpu_index, target_of
from tolk_mlir.driver.pipeline import PassLike, Pipeline
from tolk_mlir.driver.runnable import Runnable
from tolk_mlir.driver.stages import stage_of, stage_text
from tolk_mlir.driver.text import parse_module, read_file
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, public_errors
from tolk_mlir.passes import PASSES
from tolk_mlir.support.forks import compiling
from tolk_mlir.support.remarks import Remark
from tolk_mlir.support.setting import bound
from tolk_mlir.targets import Target

PipelineLike = Pipeline | str | Iterable[PassLike] | Callable[[Pipeline], Pipeline | None] | None
"""A function edits the default pipeline, which then still follows the device and the settings."""
Source = ModuleOp | str | os.PathLike[str]


class Lowered(Runnable):
    def __init__(
        self, compilation: Compilation, device: str, remarks: Sequence[Remark], asked: PipelineLike = None
    ) -> None:
        program, found = compilation.program()
        super().__init__(program, device)
        self.target, self.pipeline = compilation.target, compilation.pipeline
        self.asked_pipeline = asked.copy() if isinstance(asked, Pipeline) else asked
        """What `pipeline=` was, from which the passes for another target follow."""
        self.is_cached = compilation.is_cached
        self.remarks = (*remarks, *found)
        self._compilation, self._bound = compilation, bound()
        self._texts: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"<Lowered {self.program.name} for {self.device}: {len(self.kernels)} kernels>"

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.program.kernels

    @property
    def reports(self) -> tuple[SearchReport, ...]:
        """What the search did for each kernel."""
        off = (
            SearchReport(each.name, SearchOutcome.DISABLED, "no search was asked for")
            for each in self.kernels
        )
        return tuple(self._compilation.reports or off)

    @property
    def module(self) -> ModuleOp:
        """The module as imported. It is not to be changed."""
        return self._compilation.source

    @public_errors()
    def text(self, stage: str) -> str:
        """`graph`, `kernel`, `tile`, `llvm`, `llvm-ir` or `asm`. The passes run again to make it."""
        if stage not in self._texts:
            self._texts[stage] = stage_text(self.at(stage), stage, self.target)
        return self._texts[stage]

    @public_errors()
    def at(self, stage: str) -> ModuleOp:
        """A fresh module at `stage`."""

        def make() -> ModuleOp:
            with settings.context(self._bound):
                return self._compilation.at(stage)

        # An empty context has the settings of no later `with`, and nobody watching or collecting remarks.
        return Context().run(make)

    @property
    def settled_pipeline(self) -> Pipeline:
        """The passes that give this very program again, with no search."""
        return self._compilation.settled()

    @public_errors()
    def precision(self, pattern: str = "*") -> str:
        """What each node whose name matches computes at, and in which kernel. The passes run again."""
        from tolk_mlir.driver.precision import describe

        return Context().run(describe, self.module, self.settled_pipeline, pattern)

    def __call__(self, *arguments: Any) -> Any:
        """Takes Python numbers and lists too. Returns the one result, or else a tuple of them all."""
        buffers = self.program.buffers
        results = self.run(
            *(
                value if n >= len(buffers) or not _is_untyped(value) else _as_array(value, buffers[n])
                for n, value in enumerate(arguments)
            )
        )
        return results[0] if len(results) == 1 else results


def _is_untyped(value: Any) -> bool:
    return isinstance(value, np.generic) or not (hasattr(value, "dtype") or hasattr(value, "__dlpack__"))


@public_errors()
def _as_array(value: Any, buffer: Buffer) -> Any:
    if isinstance(value, np.generic):
        return np.asarray(value)
    kinds = "biuf" if buffer.dtype.is_float else "biu" if buffer.dtype.is_integer else "b"
    try:
        if np.asarray(value).dtype.kind in kinds or np.size(value) == 0:
            return np.array(value, buffer.dtype.numpy)
    except (ValueError, OverflowError):
        pass
    detail = f"{buffer.name} must be an array of {buffer.dtype.numpy}, which {value!r:.60} does not make"
    raise CauseAt(Phase.PREFLIGHT, InvalidInput("dtype", detail))


def resolve(pipeline: PipelineLike, target: Target, stage: str, device: str | None = None) -> Pipeline:
    """The passes that `pipeline` stands for, for a module at `stage`."""
    if isinstance(pipeline, type):
        detail = f"a pipeline takes passes, not a class: give [{pipeline.__name__}()]"
        raise CauseAt(Phase.IMPORT, InvalidInput("pipeline", detail))
    if pipeline is None or callable(pipeline):
        passes = default_pipeline(target, gpu=(device and gpu_index(device)) or 0, device=device).after(stage)
        edited = pipeline(passes) if pipeline else None
        pipeline = passes if edited is None else edited
    passes = pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline, target.name)
    for step in passes:
        if step.name in PASSES and step.options.get("target", target.name) != target.name:
            wanted = f"{device or 'the program'} needs {target.name}"
            detail = f"{step.name} is set for {step.options['target']}, but {wanted}"
            raise CauseAt(Phase.IMPORT, InvalidInput("pipeline", detail))
    return passes


def prepare(module: ModuleOp, device: str = "cpu", pipeline: PipelineLike = None) -> Compilation:
    target = target_of(device)
    return Compilation(module, target, resolve(pipeline, target, stage_of(module), device), gpu_index(device))


def prepare_for(module: ModuleOp, target: Target, pipeline: PipelineLike = None) -> Compilation:
    """For a target that need not be here."""
    gpu = None if target.family == "cpu" else 0
    return Compilation(module, target, resolve(pipeline, target, stage_of(module)), gpu)


@public_errors()
def compile_module(
    module: ModuleOp,
    device: str = "cpu",
    pipeline: PipelineLike = None,
    *,
    remarks: Sequence[Remark] = (),
    captured: bool = False,
) -> Lowered:
    """The module, at any stage, is kept and must not change. `remarks` are the front end's.

    A module that was `captured` from a running program is searched at JITBEAM's width.
    """
    width = settings.JITBEAM.on_device(gpu_index(device)) if captured else None
    with compiling(), settings.context({} if width is None else {"BEAM": width}):
        return Lowered(prepare(module, device, pipeline), device, remarks, pipeline)


def module_of(source: Source) -> ModuleOp:
    """A module that nobody else holds."""
    if isinstance(source, ModuleOp):
        return source.clone()
    if isinstance(source, str) and "\n" in source:
        return parse_module(source)
    if isinstance(source, str | os.PathLike):
        return parse_module(read_file(Path(source)), os.fspath(source))
    detail = f"expected an xDSL module or a path to IR text, not a {type(source).__name__}"
    detail += "; for a jitted function, call .lower(...) first" * callable(source)
    raise CauseAt(Phase.IMPORT, InvalidInput("source", detail))


@public_errors()
def compile(source: Source, *, device: str = "cpu", pipeline: PipelineLike = None) -> Lowered:
    """A callable from IR at any stage: an xDSL module, a path, or several lines of text."""
    return compile_module(module_of(source), device, pipeline)
