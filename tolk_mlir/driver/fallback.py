"""A heuristic's schedule is only advice: a kernel that cannot be compiled with it gets the plain one."""

from __future__ import annotations

import dataclasses
import warnings
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.driver.isolate import isolate
from tolk_mlir.driver.pipeline import Pipeline
from tolk_mlir.driver.stages import run_passes
from tolk_mlir.outcome import Classified, Ok, Phase, Provenance, protect
from tolk_mlir.support import remarks

SCHEDULE = "kernel-schedule"


def fall_back(module: ModuleOp, pipeline: Pipeline) -> dict[str, str]:
    """The plain schedule, by name, of each kernel that `pipeline` compiles only with that."""
    steps = list(pipeline.split_before(SCHEDULE)[1])
    if not steps or steps[0].name != SCHEDULE:
        return {}
    plain = dataclasses.replace(steps[0].build(), optimize=False)  # type: ignore[call-arg]
    attempt = partial(protect, phase=Phase.TRANSFORM, provenance=Provenance.ADVISORY)
    found = {}
    for function in module.ops:
        if not isinstance(function, kernel.FuncOp) or function.schedule.data is not None:
            continue
        failure = attempt(partial(run_passes, isolate(function), Pipeline(steps)))
        if not isinstance(failure, Classified):
            continue
        alone = isolate(function)
        run_passes(alone, Pipeline([plain]))
        scheduled = alone.body.block.last_op
        assert isinstance(scheduled, kernel.FuncOp)
        if isinstance(attempt(partial(run_passes, alone.clone(), Pipeline(steps))), Ok):
            found[function.sym_name.data] = scheduled.schedule.write()
            message = (
                f"@{function.sym_name.data} gets a plain, slow schedule. The chosen one: {failure.cause}"
            )
            remarks.emit(SCHEDULE, message, location_of(function))
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return found
