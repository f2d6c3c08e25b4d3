"""Running passes on a module, with the verification that SPEC asks for, and the text of each stage."""

from __future__ import annotations

import time
from collections.abc import Callable

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import DiagnosticException

from tolk_mlir import settings
from tolk_mlir.dialects.functions import EntryOp
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.driver.backends import backend_of
from tolk_mlir.driver.pipeline import IR_STAGES, STAGES, Pipeline
from tolk_mlir.driver.text import new_context, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, tag
from tolk_mlir.passes import PASSES
from tolk_mlir.support.garbage import collector_paused
from tolk_mlir.targets import Target

AfterPass = Callable[[str, float, ModuleOp], None]
"""Takes the name of a pass, the seconds that it took, and the module."""


def stage_of(module: ModuleOp) -> str:
    """The latest stage whose ops the module holds."""
    dialects = {name.partition(".")[0] for name in {op.name for op in module.walk()}}
    return next((stage for stage in reversed(IR_STAGES) if stage in dialects), "graph")


def run_passes(
    module: ModuleOp,
    pipeline: Pipeline,
    *,
    context: Context | None = None,
    after_pass: AfterPass | None = None,
    at_stage_end: Callable[[ModuleOp], None] | None = None,
    complete: bool = True,
) -> None:
    """Runs every pass on a valid `module`, in place. Unless `complete`, the last one ends no stage."""
    level = settings.SPEC.value
    context = context or new_context(plugins=bool(pipeline.instances()))
    with collector_paused(), tag(Phase.TRANSFORM):
        for step, ends_stage in zip(pipeline, [*pipeline.conversions()[1:], complete], strict=False):
            instance = step.build()
            start = time.perf_counter()
            try:
                instance.apply(context, module)
            except DiagnosticException as error:
                raise CauseAt(Phase.TRANSFORM, InvalidInput("pass", f"{step.name}: {error}")) from error
            if after_pass:
                after_pass(step.name, time.perf_counter() - start, module)
            # LLVM verifies what tile-to-llvm makes, far faster. Our passes trust their input, so what a
            # foreign pass hands them is checked at once.
            due = step.name not in PASSES or (ends_stage and step.name != "tile-to-llvm")
            if level >= 2 or (level == 1 and due):
                verify(module, after=step.name)
            if ends_stage and at_stage_end:
                at_stage_end(module)


def entry_of(module: ModuleOp) -> EntryOp:
    """The function that users call. Raises `CauseAt` unless there is just one."""
    entries = [op for op in module.ops if isinstance(op, EntryOp)]
    if len(entries) != 1:
        detail = f"a program needs one tolk.func or kernel.program, but the module has {len(entries)}"
        raise CauseAt(
            Phase.IMPORT, InvalidInput("entry", detail), location_of(entries[1]) if entries else None
        )
    return entries[0]


def require_lowered(module: ModuleOp) -> None:
    for op in module.ops:
        if op.name != "kernel.program" and op.dialect_name() != "llvm":
            detail = f"the pipeline leaves {op.name}, from which no code can be made"
            raise CauseAt(Phase.TRANSFORM, InvalidInput("pipeline", detail), location_of(op))


def passes_to(module: ModuleOp, pipeline: Pipeline, stage: str) -> Pipeline:
    """The part of `pipeline` that takes `module` from where it stands to `stage`."""
    start = stage_of(module)
    if stage not in STAGES:
        detail = f"there is no stage {stage!r}; the stages are {', '.join(STAGES)}"
        raise CauseAt(Phase.IMPORT, InvalidInput("stage", detail))
    if STAGES.index(stage) < STAGES.index(start):
        detail = f"the input is at the {start} stage, which comes after {stage}"
        raise CauseAt(Phase.IMPORT, InvalidInput("stage", detail))
    return pipeline.after(start).until(stage)


def stage_text(module: ModuleOp, stage: str, target: Target, **printing: bool) -> str:
    """The text of a module that has been advanced to `stage`."""
    if stage in IR_STAGES:
        return print_module(module, **printing)
    require_lowered(module)
    backend = backend_of(target)
    return (backend.llvm_ir if stage == "llvm-ir" else backend.assembly)(module, target)
