"""Load into registers a block ahead of the dots, as `preload` asks.

    for k { a = load(k); ...; dot }   ->   for k carrying (a = load(0)) { ...; next = load(k + 1); dot }

This is for what no asynchronous copy can take, as it is decoded or gathered. The last trip loads its own
block again, which needs no branch. A load that a tensor core takes as it is stays where it was.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tolk_mlir.algebra.index import Condition, Index, minimum
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.passes.tile.requests import take_request


@dataclass(frozen=True)
class PreloadPass(ModulePass):
    """Start each trip's loads during the dots of the trip before."""

    name = "tile-preload"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp) and take_request(function, "preload") is not None:
                for loop in [each for each in function.body.walk() if isinstance(each, tile.ForOp)]:
                    _rotate(loop)


def _can_go_early(op: tile.LoadOp) -> bool:
    users = (use.operation for use in op.result.uses)
    on_core = any(isinstance(user, tile.DotOp) and user.core.data for user in users)
    return buffer_of(op.buffer).access == "in" and not op.using and not on_core


def _has_dot(op: Operation) -> bool:
    return any(isinstance(inner, tile.DotOp) for inner in op.walk())


def _rotate(loop: tile.ForOp) -> None:
    block, name, start, stop = loop.block, loop.variable.data, loop.start.data, loop.stop.data
    dot = next(filter(_has_dot, block.ops), None)
    loads = [op for op in block.ops if isinstance(op, tile.LoadOp) and _can_go_early(op)]
    if dot is None or not loads or not loop.results:
        return

    def at(load: tile.LoadOp, number: Index, guard: Condition = ()) -> tile.LoadOp:
        offset, *condition = (value.substitute({name: number}) for value in load.expressions())
        return tile.LoadOp.make(
            [load.buffer], [load.named], load.location, offset=offset, condition=(*condition, *guard)
        )

    first = [at(load, start, Ranges().condition([stop - 1 - start])) for load in loads]
    following = [at(load, minimum(Index.var(name) + 1, stop - 1)) for load in loads]
    Rewriter.insert_op(first, InsertPoint.before(loop))
    Rewriter.insert_op(following, InsertPoint.before(dot))
    assert block.last_op is not None
    block.last_op.operands = [*loop.yielded, *(load.result for load in following)]
    for load in loads:
        Rewriter.replace_op(load, [], [block.insert_arg(load.result.type, len(block.args))])
    initial = [*loop.operands, *(load.result for load in first)]
    body = loop.body.detach_block(block)
    rotated = tile.ForOp.make(
        initial, list(map(named_of, initial)), loop.location, body, variable=name, start=start, stop=stop
    )
    Rewriter.replace_op(loop, rotated, rotated.results[: len(loop.results)])
