"""Running passes on a module, with the verification that SPEC asks for, and the text of each stage."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import DiagnosticException

from tolk_mlir import settings
from tolk_mlir.dialects.functions import EntryOp
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.provenance import nodes_kept
from tolk_mlir.driver.backends import backend_of
from tolk_mlir.driver.pipeline import IR_STAGES, STAGES, Pipeline, Step
from tolk_mlir.driver.text import new_context, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.driver.watching import watchers, watching
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, tag
from tolk_mlir.passes import PASSES
from tolk_mlir.support.forks import compiling
from tolk_mlir.targets import Target

_FAILED = "_tolk_step"
_FOLLOWING: ContextVar[Sequence[Step]] = ContextVar("following", default=())


def following_passes() -> Sequence[Step]:
    """For the pass that is running, those that will run after it."""
    return _FOLLOWING.get()


def stage_of(module: ModuleOp) -> str:
    """The latest stage whose ops the module holds."""
    dialects = {name.partition(".")[0] for name in {op.name for op in module.walk()}}
    return next((stage for stage in reversed(IR_STAGES) if stage in dialects), "graph")


def run_passes(
    module: ModuleOp,
    pipeline: Pipeline,
    *,
    context: Context | None = None,
    at_stage_end: Callable[[ModuleOp], None] | None = None,
    complete: bool = True,
) -> None:
    """Runs every pass on a valid `module`, in place. Unless `complete`, the last one ends no stage."""
    level = settings.SPEC.value
    context = context or new_context(plugins=not pipeline.is_self_contained)
    with compiling(), tag(Phase.TRANSFORM):
        steps = list(pipeline)
        for place, ends_stage in enumerate([*pipeline.conversions()[1:], complete][: len(steps)]):
            step = steps[place]
            for watcher in watchers():
                watcher.before(step, module)
            try:
                seconds = _apply(step, steps[place + 1 :], context, module)
                # LLVM verifies what tile-to-llvm makes, far faster. Our passes trust their input, so what a
                # foreign pass hands them is checked at once.
                due = step.name not in PASSES or (ends_stage and step.name != "tile-to-llvm")
                if level >= 2 or (level == 1 and due):
                    verify(module, after=step.name)
            except Exception as error:
                vars(error)[_FAILED] = step
                for watcher in watchers():
                    watcher.failed(step, module)
                raise
            for watcher in watchers():
                watcher.after(step, module, seconds)
            if ends_stage and at_stage_end:
                at_stage_end(module)


def _apply(step: Step, following: Sequence[Step], context: Context, module: ModuleOp) -> float:
    """The seconds that it takes."""
    instance = step.build()
    start, token = time.perf_counter(), _FOLLOWING.set(following)
    try:
        with watching(alone=True), nullcontext() if step.name in PASSES else nodes_kept(module):
            instance.apply(context, module)
    except DiagnosticException as error:
        raise CauseAt(Phase.TRANSFORM, InvalidInput("pass", f"{step.name}: {error}")) from error
    finally:
        _FOLLOWING.reset(token)
    return time.perf_counter() - start


def failed_pass(error: BaseException) -> Step | None:
    """The pass that raised `error`, or whose output drew it from the verifier."""
    seen: BaseException | None = error
    while seen is not None and _FAILED not in vars(seen):
        seen = seen.__context__
    return None if seen is None else vars(seen)[_FAILED]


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
