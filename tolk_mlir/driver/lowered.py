"""A compiled module: its program, the text of each stage, and the means to run it."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence
from contextvars import Context
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.artifact.program import Buffer, Kernel, Storage
from tolk_mlir.driver.compilation import Compilation
from tolk_mlir.driver.default import default_pipeline
from tolk_mlir.driver.devices import gpu_index, target_of
from tolk_mlir.driver.pipeline import PassLike, Pipeline
from tolk_mlir.driver.report import Timing, timings
from tolk_mlir.driver.stages import stage_text
from tolk_mlir.driver.text import parse_module, read_file
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, public_error, public_errors
from tolk_mlir.passes import PASSES
from tolk_mlir.runtime import Executable, get_device
from tolk_mlir.support import debug
from tolk_mlir.support.garbage import collector_paused
from tolk_mlir.support.remarks import Remark
from tolk_mlir.support.setting import bound

PipelineLike = Pipeline | str | Iterable[PassLike] | None


class Lowered:
    def __init__(self, compilation: Compilation, device: str, remarks: Sequence[Remark]) -> None:
        self.device, self.target, self.pipeline = device, compilation.target, compilation.pipeline
        self.program, found = compilation.program()
        self.remarks = (*remarks, *found)
        self._compilation, self._bound = compilation, bound()
        self._texts: dict[str, str] = {}
        self._executable: Executable | None = None

    def __repr__(self) -> str:
        return f"<Lowered {self.program.name} for {self.device}: {len(self.kernels)} kernels>"

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.program.kernels

    @property
    def module(self) -> ModuleOp:
        """The module as imported. It is not to be changed."""
        return self._compilation.source

    @public_errors()
    def text(self, stage: str) -> str:
        """`graph`, `kernel`, `tile`, `llvm`, `llvm-ir` or `asm`. The passes run again to make it."""

        def make() -> str:
            with settings.context(self._bound):
                return stage_text(self._compilation.at(stage), stage, self.target)

        if stage not in self._texts:
            # An empty context has the settings of no later `with`, and nobody collecting remarks.
            self._texts[stage] = Context().run(make)
        return self._texts[stage]

    def load(self) -> Executable:
        if self._executable is None:
            with public_errors():
                self._executable = get_device(self.device).load(self.program)
        return self._executable

    def run(self, *arrays: Any) -> tuple[Any, ...]:
        """The results, given an array for each input."""
        try:
            if settings.DEBUG.value >= debug.RUNS:
                for row in self.profile(*arrays):
                    debug.show("{:<32} {:>12} {:>16} {:>12}".format(*row.cells()))
            return self.load()(*arrays)
        except CauseAt as error:
            raise public_error(error) from None

    def with_updates_copied(self, arrays: Sequence[Any]) -> list[Any]:
        """Arguments for a trial run, which leaves `arrays` as they are."""
        updated = {n for n, buffer in enumerate(self.program.buffers) if buffer.storage is Storage.UPDATED}
        return [copy.deepcopy(array) if n in updated else array for n, array in enumerate(arrays)]

    @public_errors()
    def profile(self, *arrays: Any) -> list[Timing]:
        """Times each launch once, and updates no argument."""
        copies = self.with_updates_copied(arrays)
        return timings(self.program, copies, self.load().profile(*copies))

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


def prepare(module: ModuleOp, device: str = "cpu", pipeline: PipelineLike = None) -> Compilation:
    target, gpu = target_of(device), gpu_index(device)
    if pipeline is None:
        return Compilation(module, target, default_pipeline(target, gpu=gpu or 0), gpu)
    passes = pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline, target.name)
    for step in passes:
        if step.name in PASSES and step.options.get("target", target.name) != target.name:
            detail = f"{step.name} is set for {step.options['target']}, but {device} needs {target.name}"
            raise CauseAt(Phase.IMPORT, InvalidInput("pipeline", detail))
    return Compilation(module, target, passes, gpu)


@public_errors()
def compile_module(
    module: ModuleOp, device: str = "cpu", pipeline: PipelineLike = None, *, remarks: Sequence[Remark] = ()
) -> Lowered:
    """The module, at any stage, is kept and must not change. `remarks` are the front end's."""
    with collector_paused():
        return Lowered(prepare(module, device, pipeline), device, remarks)


@public_errors()
def compile(
    source: ModuleOp | str | os.PathLike[str], *, device: str = "cpu", pipeline: PipelineLike = None
) -> Lowered:
    """A callable from IR at any stage: an xDSL module, a path, or several lines of text."""
    if isinstance(source, ModuleOp):
        module = source.clone()
    elif isinstance(source, str) and "\n" in source:
        module = parse_module(source)
    elif isinstance(source, str | os.PathLike):
        module = parse_module(read_file(Path(source)), os.fspath(source))
    else:
        detail = f"compile takes an xDSL module or a path to IR text, not a {type(source).__name__}"
        raise CauseAt(Phase.IMPORT, InvalidInput("source", detail))
    return compile_module(module, device, pipeline)
