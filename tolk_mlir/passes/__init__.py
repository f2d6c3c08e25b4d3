"""Dialect-to-dialect passes, a folder for each stage, and the table that finds them by name.

A pass is imported when it first runs. xDSL's own passes, and those of its `xdsl.universe` plugins, are found
too.
"""

from __future__ import annotations

import difflib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from xdsl.passes import ModulePass
from xdsl.universe import Universe

from tolk_mlir.outcome import CauseAt, InvalidInput, Phase

# Each line is  "pass-name": "module.under.tolk_mlir:Class".
PASSES: dict[str, str] = {
    # Graph.
    "tolk-state-precision": "passes.precision.state:StateGraphPass",
    "tolk-guard-views": "passes.graph.guard_views:GuardViewsPass",
    "tolk-guard-indices": "passes.graph.guard_indices:GuardIndicesPass",
    "tolk-simplify": "passes.graph.simplify:SimplifyPass",
    "tolk-online-softmax": "passes.graph.online_softmax:OnlineSoftmaxPass",
    "tolk-narrow-factors": "passes.graph.narrow_factors:NarrowFactorsPass",
    "tolk-arrange-windows": "passes.graph.arrange_windows:ArrangeWindowsPass",
    "tolk-mirror-products": "passes.graph.mirror_products:MirrorProductsPass",
    "tolk-split-reductions": "passes.graph.split_reductions:SplitReductionsPass",
    "tolk-split-scatters": "passes.graph.split_scatters:SplitScattersPass",
    "tolk-split-scans": "passes.graph.split_scans:SplitScansPass",
    "tolk-legalize-dtypes": "passes.graph.legalize_dtypes:LegalizeDTypesPass",
    # Kernel.
    "tolk-fuse": "passes.fusion.fuse:FusePass",
    "kernel-state-precision": "passes.precision.state:StateKernelsPass",
    "kernel-merge-axes": "passes.kernel.merge_axes:MergeAxesPass",
    "kernel-share-reciprocals": "passes.kernel.share_reciprocals:ShareReciprocalsPass",
    "kernel-widen-factors": "passes.kernel.widen_factors:WidenFactorsPass",
    "kernel-flatten-products": "passes.kernel.flatten_products:FlattenProductsPass",
    "kernel-split-few-rows": "passes.kernel.split_few_rows:SplitFewRowsPass",
    "kernel-plan-memory": "passes.kernel.plan_memory:PlanMemoryPass",
    "kernel-set-schedules": "passes.kernel.set_schedules:SetSchedulesPass",
    "kernel-search": "search.search:SearchPass",
    "kernel-schedule": "passes.schedule.choose:SchedulePass",
    # Tile.
    "kernel-to-tile": "passes.tiling.to_tile:KernelToTilePass",
    "tile-arrange-tasks": "passes.tile.arrange_tasks:ArrangeTasksPass",
    "tile-guard-updates": "passes.tile.guard_updates:GuardUpdatesPass",
    "tile-share-matrices": "passes.tile.share_matrices:ShareMatricesPass",
    "tile-pipeline": "passes.tile.pipeline:PipelinePass",
    "tile-preload": "passes.tile.preload:PreloadPass",
    "tile-share-scatters": "passes.tile.share_scatters:ShareScattersPass",
    "tile-drop-barriers": "passes.tile.drop_barriers:DropBarriersPass",
    "tile-take-turns": "passes.tile.take_turns:TakeTurnsPass",
    "tile-check-limits": "passes.tile.check_limits:CheckLimitsPass",
    "tile-fast-division": "passes.tile.fast_division:FastDivisionPass",
    "tile-order": "passes.tile.order:OrderPass",
    "tile-check-bounds": "passes.tile.check_bounds:CheckBoundsPass",
    "tile-check-precision": "passes.precision.check:CheckPrecisionPass",
    # Lowering.
    "tile-to-llvm": "lowering.tile_to_llvm:TileToLLVMPass",
}

ADDED_VERBS: dict[str, Callable[..., Any]] = {}
"""The schedule actions of plugins."""


@cache
def multiverse() -> Universe:
    return Universe.get_multiverse()


def other_passes() -> dict[str, Callable[[], type[ModulePass]]]:
    return multiverse().all_passes


def get_pass(name: str) -> type[ModulePass]:
    if name in PASSES:
        found: type[ModulePass] = pkgutil.resolve_name(f"tolk_mlir.{PASSES[name]}")
        return found
    if name in other_passes():
        return other_passes()[name]()
    close = difflib.get_close_matches(name, [*PASSES, *other_passes()], n=1)
    hint = f"did you mean {close[0]}?" if close else "tolk-opt --list-passes shows them all"
    raise CauseAt(Phase.IMPORT, InvalidInput("pipeline", f"there is no pass {name!r}; {hint}"))
