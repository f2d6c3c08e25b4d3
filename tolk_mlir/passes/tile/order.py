"""Order the arithmetic of each tile function, so that few tiles are live at once.

    %a = neg %x            %b = exp %y
    %b = exp %y     ->     %c = exp %b
    %c = exp %b            %a = neg %x
    %d = add %a, %c        %d = add %a, %c

Only elementwise ops move, and only within an unbroken run of them: where loads, dots, stores and barriers
stand is the schedule's decision. In a run, constants have the first priority. With `by_structure`, each other
op comes just before its first use, and of two operands the one with the deeper expression is computed first,
since the other would have to be held meanwhile. Without it they keep their order.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from tolk_mlir.dialects import tile

_PRIORITIES: dict[type[Operation], int] = {
    tile.ConstantOp: 0,
    **dict.fromkeys((tile.ApplyOp, tile.BroadcastOp, tile.IndexOp, tile.TestOp), 1),
}


def _label(op: Operation) -> str:
    return f"{op.name} {op.operator.data}" if isinstance(op, tile.ApplyOp) else op.name


def _by_structure(run: list[Operation]) -> list[Operation]:
    depths: dict[object, int] = {}
    inputs: dict[Operation, list[Operation]] = {}
    for op in run:
        inputs[op] = [v.owner for v in op.operands if v.owner in depths and isinstance(v.owner, Operation)]
        depths[op] = 1 + max((depths[source] for source in inputs[op]), default=0)
    placed: dict[Operation, None] = {}
    for root in run:
        users = [use.operation for use in root.results[0].uses]
        if users and all(user in depths for user in users):
            continue
        stack = [root]
        while stack:
            if waiting := [source for source in inputs[stack[-1]] if source not in placed]:
                stack.append(min(waiting, key=lambda source: (-depths[source], _label(source))))
            else:
                placed[stack.pop()] = None
    return list(placed)


@dataclass(frozen=True)
class OrderPass(ModulePass):
    name = "tile-order"

    by_structure: bool = True
    """Whether ops of equal priority are ordered by structure, or keep their order."""
    trace: bool = False
    """Prints the position, name, enclosing loops and priority of each op."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tile.FuncOp):
                for block in [region.block for inner in function.walk() for region in inner.regions]:
                    self._order(block)
                if self.trace:
                    _trace(function)

    def _order(self, block: Block) -> None:
        for movable, group in groupby(list(block.ops), lambda op: type(op) in _PRIORITIES):
            run = list(group)
            if not movable or len(run) < 2:
                continue
            ordered = sorted(
                _by_structure(run) if self.by_structure else run, key=lambda op: _PRIORITIES[type(op)]
            )
            if ordered != run:
                following = run[-1].next_op
                for op in ordered:
                    block.detach_op(op)
                    block.add_op(op) if following is None else block.insert_op_before(op, following)


def _trace(function: tile.FuncOp) -> None:
    print(f"// the order of {function.sym_name.data}")
    for position, op in enumerate(function.body.walk()):
        loops, parent = [], op.parent_op()
        while parent is not None:
            loops += [parent.variable.data] if isinstance(parent, tile.ForOp) else []
            parent = parent.parent_op()
        priority = _PRIORITIES.get(type(op), "fixed")
        print(f"// {position:4} {_label(op):24} loops ({', '.join(reversed(loops))}) priority {priority}")
