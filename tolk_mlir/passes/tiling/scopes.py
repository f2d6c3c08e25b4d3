"""The body of a tile function while it is being written.

A loop joins the block around it only when it is finished. So an op that is added to an outer scope while a
loop is open lands *before* that loop. Each op is added to the innermost scope that anything it depends on
belongs to, and that is all there is to hoisting.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, SSAValue

from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.index import Condition, Index, IndexLike
from tolk_mlir.algebra.layout import Layout, Level, layout_fault, layout_size
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.attributes import Buffer, Named, ScalarAttr
from tolk_mlir.dialects.named import NamedOp, axes_of, buffer_of, named_of
from tolk_mlir.dialects.provenance import share
from tolk_mlir.passes.schedule.actions import MOST_REGISTERS, refuse
from tolk_mlir.passes.schedule.outline import Outline

State = Sequence[SSAValue]


@dataclass(eq=False)
class Scope:
    block: Block
    depth: int
    opened: int
    closed: int | None = None
    """With `opened`, ticks of a clock that orders the making of scopes."""
    made: dict[object, SSAValue] = field(default_factory=dict)


def innermost(scopes: Iterable[Scope]) -> Scope:
    """Of scopes that nest."""
    return max(scopes, key=lambda scope: scope.depth)


class Writer:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.root = Scope(Block(arg_types=outline.function.block.arg_types), 0, 0)
        self.ranges = Ranges()
        self.dims: dict[str, Layout] = {}
        self.location: LocationAttr = outline.function.location
        self._dim_of: dict[tuple[str, Layout], str] = {}
        self._taken = set(outline.function.symbols())
        self._clock = count(1)
        self._checked: set[frozenset[str]] = set()

    def variable(self, base: str, extent: IndexLike) -> Index:
        name = next(name for name in (f"{base}{n or ''}" for n in count()) if name not in self._taken)
        self._taken.add(name)
        return self.ranges.declare(name, extent)

    def dim(self, axis: str, layout: Layout) -> str:
        if (axis, layout) not in self._dim_of:
            self._dim_of[axis, layout] = name = str(self.variable(axis, layout_size(layout)))
            self.dims[name] = layout
        return self._dim_of[axis, layout]

    def allocate(self, dtype: DType, size: Index, name: str | None) -> SSAValue:
        op = tile.AllocOp.make((), [Buffer("scratch", dtype, (size,))], self.location)
        op.result.name_hint = name
        after = [each for each in self.root.block.ops if not isinstance(each, tile.AllocOp)][:1]
        self.root.block.insert_op_before(op, after[0]) if after else self.root.block.add_op(op)
        return op.result

    def loop(
        self,
        scope: Scope,
        name: str,
        bounds: tuple[Index, Index],
        state: State,
        body: Callable[[Index, Scope, State], State],
    ) -> State:
        """Run `body(number, scope, state)` for each number within `bounds`; a single trip needs no loop."""
        start, stop = map(self.ranges.simplify, bounds)
        if self.ranges.nonnegative(start - stop):
            return state
        if stop - start == 1:
            return body(start, scope, state)
        number, location = self.variable(name, stop), self.location
        inner = Scope(Block(arg_types=[value.type for value in state]), scope.depth + 1, next(self._clock))
        inner.block.add_op(tile.YieldOp.make(body(number, inner, inner.block.args), (), location))
        inner.closed = next(self._clock)
        types = [named_of(value) for value in state]
        op = tile.ForOp.make(
            state, types, location, inner.block, variable=str(number), start=start, stop=stop
        )
        scope.block.add_op(op)
        return op.results

    def effect(
        self, scope: Scope, kind: type[NamedOp], operands: Sequence[SSAValue] = (), **fields: Any
    ) -> None:
        op = kind.make(operands, (), self.location, **fields)
        self._check(self.dims_in(op.expressions(), operands))
        scope.block.add_op(op)

    def value(
        self, scope: Scope, kind: type[NamedOp], operands: Sequence[SSAValue], result: Named, /, **fields: Any
    ) -> SSAValue:
        key = (kind, *operands, result, *fields.values())
        if key not in scope.made or kind is tile.LoadOp:
            if fields.get("core") is None and kind is not tile.LoadOp:
                self._check(result.axes)
            op = kind.make(operands, [result], self.location, **fields)
            scope.block.add_op(op)
            scope.made[key] = op.results[0]
        else:
            share(scope.made[key], self.location)
        return scope.made[key]

    def _check(self, dims: frozenset[str]) -> None:
        if dims not in self._checked:
            self._checked.add(dims)
            layouts = [self.dims[dim] for dim in sorted(dims)]
            if fault := layout_fault(layouts):
                refuse(self.outline, "layout", f"in a tile over {', '.join(sorted(dims))}, {fault}")
            digits = tuple(digit for layout in layouts for digit in layout)
            if max(layout_size(digits, Level.REGISTER), layout_size(digits, Level.VECTOR)) > MOST_REGISTERS:
                refuse(self.outline, "layout", f"a tile over {', '.join(sorted(dims))} is too large")

    def dims_in(self, values: Iterable[Index], operands: Iterable[SSAValue] = ()) -> frozenset[str]:
        names = frozenset().union(*(value.variables for value in values))
        return axes_of(operands) | names.intersection(self.dims)

    def constant(self, value: Scalar, dtype: DType) -> SSAValue:
        return self.value(
            self.root, tile.ConstantOp, (), Named(dtype, frozenset()), value=ScalarAttr.new(value).data
        )

    def test(self, scope: Scope, condition: Condition, using: Sequence[SSAValue] = ()) -> SSAValue:
        if not condition:
            return self.constant(True, DType.BOOL)
        result = Named(DType.BOOL, self.dims_in(condition, using))
        return self.value(scope, tile.TestOp, using, result, condition=condition)

    def apply(self, scope: Scope, operator: str, operands: Sequence[SSAValue], dtype: DType) -> SSAValue:
        return self.value(scope, tile.ApplyOp, operands, Named(dtype, axes_of(operands)), operator=operator)

    def broadcast(self, scope: Scope, value: SSAValue, dims: frozenset[str]) -> SSAValue:
        dtype, own = named_of(value)
        return (
            value if dims <= own else self.value(scope, tile.BroadcastOp, [value], Named(dtype, own | dims))
        )

    def reduce(self, scope: Scope, kind: str, value: SSAValue, dims: frozenset[str]) -> SSAValue:
        dtype, own = named_of(value)
        if not dims:
            return value
        return self.value(
            scope, tile.ReduceOp, [value], Named(dtype, own - dims), kind=kind, axes=tuple(sorted(dims))
        )

    def load(
        self,
        scope: Scope,
        buffer: SSAValue,
        offset: Index,
        condition: Condition = (),
        using: Sequence[SSAValue] = (),
        hint: str | None = None,
    ) -> SSAValue:
        result = Named(buffer_of(buffer).dtype, self.dims_in((offset, *condition), using))
        fields = {"offset": offset, "condition": condition, "hint": hint}
        return self.value(scope, tile.LoadOp, [buffer, *using], result, **fields)
