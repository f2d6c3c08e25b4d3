"""What each node of a program computes at, and the check that it does.

    low = tk.jit(f).lower(x)
    tk.precision.required(low)      # {"exp0": NodePipeline, ...}, from the graph alone
    tk.precision.check_plan(low)    # a row for each node, or PipelineError

A source is a `Lowered`, a module, or the path of IR text.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.algebra.precision import NodePipeline, differences
from tolk_mlir.driver import Lowered, default_pipeline
from tolk_mlir.driver.lowered import Source, module_of
from tolk_mlir.driver.pipeline import Pipeline
from tolk_mlir.driver.precision import NodeRow, checked_rows, graph_nodes, with_manifests
from tolk_mlir.outcome import public_errors
from tolk_mlir.passes.precision.check import Mismatch, PipelineError

__all__ = ["Mismatch", "NodePipeline", "NodeRow", "PipelineError", "check_plan", "differences", "required"]


def _module(source: Lowered | Source) -> ModuleOp:
    return source.module if isinstance(source, Lowered) else module_of(source)


@public_errors()
def required(source: Lowered | Source) -> dict[str, NodePipeline]:
    """For each node of a graph, by its name, what its formats require, before any rule or policy."""
    return {node.name: node.demand.pipeline for node in graph_nodes(_module(source)).values()}


@public_errors()
def check_plan(
    source: Lowered | Source,
    *,
    target: str = "host",
    pipeline: Pipeline | None = None,
    manifests: Sequence[str | os.PathLike[str]] = (),
) -> list[NodeRow]:
    """A row for each node, in the order of execution. Raises `PipelineError`, with every mismatch.

    The passes are `pipeline`, or else those that a `Lowered` was made with, or else the default for `target`.
    """
    if pipeline is None:
        pipeline = source.settled_pipeline if isinstance(source, Lowered) else default_pipeline(target)
    return checked_rows(_module(source), with_manifests(pipeline, manifests))
