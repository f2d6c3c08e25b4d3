"""Which kernels compute each op of a graph."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr
from xdsl.ir import Operation

from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.functions import origins
from tolk_mlir.driver.pipeline import Pipeline, Step
from tolk_mlir.driver.stages import entry_of, run_passes
from tolk_mlir.driver.watching import watching
from tolk_mlir.support import remarks

FUSE = "tolk-fuse"


def homes(graph: ModuleOp, following: Iterable[Step]) -> dict[Operation, list[str]]:
    """The kernels' names, in the order of their launches. `following` are the passes that the graph has
    ahead.

    A copy is fused in which each op has a line of its own, as ops may share a location, or have none.
    """
    ops, copy, steps = list(entry_of(graph).block.ops), graph.clone(), []
    for number, op in enumerate(entry_of(copy).block.ops):
        op.location = FileLineColLoc(StringAttr(""), IntAttr(number), IntAttr(0))
    for step in following:
        steps.append(Step(FUSE, **{**step.options, "list_nodes": True}) if step.name == FUSE else step)
        if step.name == FUSE:
            with watching(alone=True), remarks.collect(alone=True):
                run_passes(copy, Pipeline(steps), complete=False)
            break
    found: dict[Operation, dict[str, None]] = {op: {} for op in ops}
    for launch in entry_of(copy).block.ops:
        if isinstance(launch, kernel.LaunchOp):
            for _, place in origins(launch.location):
                if place and not place.filename.data:
                    found[ops[place.line.data]][launch.kernel.data] = None
    # A view leaves nothing behind: it dissolves into what reads it.
    for op in reversed(ops):
        readers = (use.operation for value in op.results for use in value.uses)
        found[op] = found[op] or {
            name: None for reader in readers for name in list(found.get(reader, ()))[:1]
        }
    return {op: list(names) for op, names in found.items()}
