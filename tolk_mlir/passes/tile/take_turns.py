"""Let warpgroups take turns at the arithmetic between two dots, as `alternate` asks.

    dot; softmax; dot   ->   dot; take_turn; softmax; pass_turn; dot

Left alone, they wait for the same blocks and so move in step: the tensor cores then idle through every
softmax. With `alternate(early)` a turn ends with the last exponential, which pays where the dots are short.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tolk_mlir.dialects import staging, tile
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.outcome import CauseAt, IllegalSchedule, Phase
from tolk_mlir.passes.tile.requests import take_request


@dataclass(frozen=True)
class TakeTurnsPass(ModulePass):
    """Keep warpgroups out of step, so that one multiplies while another does its softmax."""

    name = "tile-take-turns"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if (
                isinstance(function, tile.FuncOp)
                and (request := take_request(function, "alternate")) is not None
            ):
                _alternate(function, ("early",) in request)


def _alternate(function: tile.FuncOp, early: bool) -> None:
    ops = list(function.body.walk())
    # A warpgroup that waits for all the others during its turn would wait for ever.
    if function.threads < 256 or any(isinstance(op, tile.BarrierOp) for op in ops):
        detail = f"in @{function.sym_name.data}, alternate needs two warpgroups that meet at no barrier"
        raise CauseAt(Phase.TRANSFORM, IllegalSchedule("alternate", detail), location_of(function))
    dots = [op for op in ops if isinstance(op, tile.DotOp)]
    for first, second in pairwise(dots):
        computed = any(isinstance(factor.owner, tile.ApplyOp) for factor in second.operands[:2])
        if computed and first.parent is second.parent:
            between = ops[ops.index(first) : ops.index(second)]
            powers = [op for op in between if isinstance(op, tile.ApplyOp) and op.operator.data == "exp"]
            end = InsertPoint.after(powers[-1]) if early and powers else InsertPoint.before(second)
            Rewriter.insert_op(staging.TakeTurnOp.make((), (), first.location), InsertPoint.after(first))
            Rewriter.insert_op(staging.PassTurnOp.make((), (), second.location), end)
