"""Share a scatter's steps among tasks by where they write, as `share` asks.

    for k { p = position(index[k]); y[p] += u[k] }
    ->  grid (owner < 64)  for block { mine = position(index[256*block + s]) mod 64 == owner
                                       each step of mine { k = 256*block + step; p = ...; y[p] += u[k] } }

Steps that write one element have one owner, which takes them in order, so the bits are those of the plain
loop. Every task reads all the indices, but a warp sifts 32 at a time.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index, ceil_div
from tolk_mlir.algebra.layout import WARP_LANES, Digit, Level
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.attributes import ConditionAttr, ExtentsAttr, IndexAttr, LayoutsAttr, Named
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.named import NamedOp, axes_of, buffer_of
from tolk_mlir.outcome import CauseAt, IllegalSchedule, Phase
from tolk_mlir.passes.tile.arrange_tasks import fresh_name, loop_around
from tolk_mlir.passes.tile.requests import count_in, take_request

_SIFTED = (Digit(Level.REGISTER, 16), Digit(Level.LANE, WARP_LANES))


@dataclass(frozen=True)
class ShareScattersPass(ModulePass):
    """Give each task those steps of a scatter that write to its part of the result."""

    name = "tile-share-scatters"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp) and (request := take_request(function, "share")) is not None:
                _share(function, count_in(function, "share", request))


def _steps(store: tile.StoreOp) -> tile.ForOp | None:
    """The loop that finds all the store's run-time indices, if it is a plain scatter's."""
    loop, positions = store.parent_op(), store.positions()
    if not isinstance(loop, tile.ForOp) or loop.results or loop.start.data != 0:
        return None
    reads = (op for op in loop.walk() if isinstance(op, tile.LoadOp) and buffer_of(op.buffer).access != "in")
    alone = all(op.buffer is store.buffer and op.offset == store.offset for op in reads)
    found_here = [position for position in positions if position.parent is loop.block]
    return loop if alone and found_here and not axes_of(store.using) else None


def _cone(loop: tile.ForOp, values: list[SSAValue]) -> list[NamedOp]:
    needed, found = set(values), []
    for op in reversed(list(loop.block.ops)):
        if isinstance(op, NamedOp) and needed.intersection(op.results):
            found.append(op)
            needed.update(op.operands)
    return found[::-1]


def _share(function: tile.FuncOp, owners: int) -> None:
    stores = [op for op in function.body.walk() if isinstance(op, tile.StoreOp)]
    loop = _steps(stores[0]) if len(stores) == 1 else None
    cone = _cone(loop, list(stores[0].using)) if loop else []
    if loop is None or any(op.regions or axes_of(op.results) for op in cone):
        detail = (
            f"in @{function.sym_name.data}, share needs a scatter whose threads all have the same indices"
        )
        raise CauseAt(Phase.TRANSFORM, IllegalSchedule("share", detail), location_of(function))
    owner, block, dim, step = (fresh_name(function, name) for name in ("owner", "sifting", "sifted", "step"))
    size, name, count = _SIFTED[0].size * WARP_LANES, loop.variable.data, loop.stop.data
    number = Index.var(block) * size + Index.var(dim)
    inside = Ranges({block: ceil_div(count, size), dim: Index.of(size)}).condition([count - 1 - number])

    copies: dict[SSAValue, SSAValue] = {}
    ops: list[Operation] = []
    for op in cone:
        operands, fields = [copies.get(operand, operand) for operand in op.operands], {}
        varies = dim in axes_of(operands) or any(name in value.variables for value in op.expressions())
        properties: dict[str, Any] = op.properties
        for key, attribute in properties.items():
            fields[key] = attribute.data
            if isinstance(attribute, IndexAttr):
                fields[key] = attribute.data.substitute({name: number})
            elif isinstance(attribute, ConditionAttr) and varies:
                fields[key] = (*(part.substitute({name: number}) for part in attribute.data), *inside)
        ops.append(
            op.make(operands, [Named(op.named.dtype, frozenset([dim] * varies))], op.location, **fields)
        )
        copies[op.results[0]] = ops[-1].results[0]

    place, using = ZERO, [copies.get(value, value) for value in stores[0].using]
    for position in stores[0].positions():
        # An odd scale keeps every index in the remainder.
        place = place * 33 + Index.var(position.variable.data)
    gap = place % owners - Index.var(owner)
    mask = Named(DType.BOOL, frozenset([dim]))
    mine = tile.TestOp.make(using, [mask], loop.location, condition=(gap, -gap, *inside))
    body = [loop.block.detach_op(op) for op in list(loop.block.ops)[:-1]]
    chosen = Index.var(block) * size + Index.var(step)
    steps = Block(
        [loop_around(body, name, chosen, chosen + 1, loop), tile.YieldOp.make((), (), loop.location)]
    )
    each = tile.EachOp.make([mine.result], (), loop.location, steps, variable=step)
    Rewriter.replace_op(loop, loop_around([*ops, mine, each], block, ZERO, ceil_div(count, size), loop))
    function.grid = ExtentsAttr.new((*function.grid.data, (owner, Index.of(owners))))
    function.dims = LayoutsAttr.new((*function.dims.data, (dim, _SIFTED)))
