"""Change which workgroup takes which task, and when, as `group`, `reverse`, `balance` and `persist` ask.

    grid (i < 32, j < 16) { ... }   ->   grid (worker < 132) {
                                           for turn from 0 to (643 - worker) floordiv 132 {
                                             for i from f(132*turn + worker) to f(132*turn + worker) + 1 {
                                               for j from g(132*turn + worker) to g(132*turn + worker) + 1 {
                                               ... }

A loop of one trip only gives its variable a value, so the body stays as it is.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import ZERO, Index, ceil_div, minimum, product
from tolk_mlir.dialects import staging, tile
from tolk_mlir.dialects.attributes import ExtentsAttr
from tolk_mlir.dialects.named import NamedOp
from tolk_mlir.passes.tile.requests import count_in, take_request


@dataclass(frozen=True)
class ArrangeTasksPass(ModulePass):
    """Reorder the tasks of a grid, and let workgroups take several."""

    name = "tile-arrange-tasks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp):
                _arrange(function)


def fresh_name(function: tile.FuncOp, base: str, also: Iterable[str] = ()) -> str:
    taken = {*also, *function.symbols(), *(name for name, _ in function.own_variables())}
    taken.update(name for op in function.body.walk() if isinstance(op, NamedOp) for name in op.declares())
    return next(name for name in (f"{base}{number or ''}" for number in count()) if name not in taken)


def loop_around(
    ops: Iterable[Operation], variable: str, start: Index, stop: Index, like: Operation
) -> tile.ForOp:
    """A loop that carries nothing, with the location of `like`."""
    body = Block([*ops, tile.YieldOp.make((), (), like.location)])
    return tile.ForOp.make((), (), like.location, body, variable=variable, start=start, stop=stop)


def _arrange(function: tile.FuncOp) -> None:
    requests = [take_request(function, verb) for verb in ("group", "persist", "reverse", "balance")]
    (grouped, persistent, backwards, balanced), grid = requests, dict(function.grid.data)
    if not grid or requests == [None] * len(requests):
        return
    *outer, last = grid
    extent = grid[last]
    if balanced is not None:
        grid[last] = ceil_div(extent, 2)
    worker, turn, end = (fresh_name(function, name) for name in ("worker", "turn", "end"))
    number, workers = Index.var(worker), (tasks := product(grid.values()))
    if persistent is not None:
        most = count_in(function, "persist", persistent)
        number, workers = Index.var(turn) * most + number, minimum(tasks, most)

    size = 1 if grouped is None else count_in(function, "group", grouped)
    size = size if outer and grid[outer[-1]] % size == 0 else 1
    # `size` neighbours along the last axis but one go first, then the last axis, then all the rest.
    within, number = number % size, number // size
    position = {}
    for name in reversed(grid):
        in_groups = bool(outer) and name == outer[-1]
        length = grid[name] // size if in_groups else grid[name]
        position[name] = number % length * size + within if in_groups else number % length
        number //= length

    near, far = position[last], extent - 1 - position[last]
    if balanced is not None:
        position[last] = far + Index.var(end) * (near - far)
    elif backwards is not None:
        position[last] = far
    loops = [(name, value, value + 1) for name, value in position.items()]
    if balanced is not None:
        loops.append((end, ZERO, Index.of(2) if extent % 2 == 0 else minimum(far - near + 1, 2)))
    if persistent is not None:
        loops.append((turn, ZERO, ceil_div(tasks - Index.var(worker), most)))

    ops = [op for op in function.block.ops if not isinstance(op, tile.AllocOp | staging.MatrixBase)]
    for op in ops:
        op.detach()
    for bounds in loops:
        ops = [loop_around(ops, *bounds, function)]
    function.block.add_ops(ops)
    function.grid = ExtentsAttr.new(((worker, workers),))
