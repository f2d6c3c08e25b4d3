"""Builds one kernel's body: infers types, merges equal ops, and folds index comparisons into tests."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.index import NEVER, Condition, Index
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import Buffer, BufferType, Named, ScalarAttr
from tolk_mlir.dialects.named import NamedOp, axes_of, buffer_of, named_of
from tolk_mlir.dialects.provenance import nodes_of, share

_COMPARISONS: dict[str, Callable[[Index], Condition]] = {
    "ge": lambda difference: (difference,),
    "gt": lambda difference: (difference - 1,),
    "le": lambda difference: (-difference,),
    "lt": lambda difference: (-difference - 1,),
    "eq": lambda difference: (difference, -difference),
}


def symbol_names(module: ModuleOp) -> set[str]:
    return {name.data for op in module.ops if isinstance(name := op.properties.get("sym_name"), StringAttr)}


def distinct_name(base: str, taken: set[str]) -> str:
    """A name like `base` that a schedule can refer to. It is added to `taken`."""
    base = re.sub(r"\W", "_", base, flags=re.ASCII)
    name = next(name for name in (f"{base}.{n}" if n else base for n in count()) if name not in taken)
    taken.add(name)
    return name


class KernelBuilder:
    def __init__(self, symbols: frozenset[str]) -> None:
        self.block = self.body = Block()
        self.ranges = Ranges()
        self.location: LocationAttr = UNKNOWN_LOC
        self.hint = "value"
        """What the next values are called."""
        self.signature: list[object] = []
        """Equal for two kernels that differ only in names and places, and require the same precision."""
        self.sources: dict[int, LocationAttr] = {}
        """The locations of the nodes that it has been asked to compute."""
        self._axes: dict[str, Index] = {}
        self._positions: dict[str, SSAValue] = {}
        self._numbers: dict[SSAValue, int] = {}
        self._made: dict[object, SSAValue] = {}
        self._names: set[str] = set()
        self._symbols = symbols

    def _fresh(self, letters: str) -> str:
        names: Iterator[str] = (f"{letter}{n or ''}" for n in count() for letter in letters)
        return next(name for name in names if name not in self._symbols and name not in self.ranges.extents)

    def axis(self, extent: Index) -> Index:
        name = self._fresh("ijklmuvw")
        self._axes[name] = extent
        return self.ranges.declare(name, extent)

    def _define(self, value: SSAValue, name: str) -> SSAValue:
        value.name_hint = distinct_name(name, self._names)
        self._numbers[value] = len(self._numbers)
        return value

    def parameter(self, name: str, buffer: Buffer) -> SSAValue:
        self.signature.append(buffer)
        return self._define(self.body.insert_arg(BufferType.new(buffer), len(self.body.args)), name)

    def finish(self, name: str) -> kernel.FuncOp:
        for op in list(self.body.walk(reverse=True, region_first=True)):
            needed = isinstance(op, kernel.PositionOp | kernel.SerialOp) or not op.results
            if not needed and not any(result.uses for result in op.results):
                assert op.parent is not None
                op.parent.erase_op(op)
        axes = tuple(self._axes.items())
        self.signature.append(axes)
        return kernel.FuncOp.make(location=self.location, body=self.body, sym_name=name, axes=axes)

    def _add(
        self, kind: type[NamedOp], operands: Sequence[SSAValue], result: Named | None, /, **fields: Any
    ) -> Any:
        key = (kind, tuple(self._numbers[operand] for operand in operands), result, *fields.values())
        if id(self.location) not in self.sources:
            self.sources[id(self.location)] = self.location
            self.signature += (node.demand for node in nodes_of(self.location))
        if key in self._made:
            share(self._made[key], self.location)
        else:
            op = kind.make(operands, [result] if result else [], self.location, **fields)
            self.block.add_op(op)
            self.signature.append(key)
            if result is None:
                return None
            self._made[key] = self._define(op.results[0], self.hint)
        return self._made[key]

    def _using(self, values: Iterable[Index]) -> tuple[list[SSAValue], frozenset[str]]:
        """The positions that `values` name, and the axes along which they vary."""
        names = frozenset().union(*(value.variables for value in values))
        using = [self._positions[name] for name in sorted(names) if name in self._positions]
        return using, axes_of(using) | names.intersection(self._axes)

    def constant(self, value: Scalar, dtype: DType) -> SSAValue:
        text = ScalarAttr.new(dtype.scalar(value)).data
        made: SSAValue = self._add(kernel.ConstantOp, (), Named(dtype, frozenset()), value=text)
        return made

    def index(self, value: Index) -> SSAValue:
        value = self.ranges.simplify(value)
        if value.is_constant:
            return self.constant(int(value), DType.I64)
        using, axes = self._using([value])
        made: SSAValue = self._add(kernel.IndexOp, using, Named(DType.I64, axes), value=value)
        return made

    def test(self, condition: Iterable[Index]) -> SSAValue:
        condition = self.ranges.condition(condition)
        if condition in ((), NEVER):
            return self.constant(not condition, DType.BOOL)
        using, axes = self._using(condition)
        made: SSAValue = self._add(kernel.TestOp, using, Named(DType.BOOL, axes), condition=condition)
        return made

    def apply(self, operator: str, *operands: SSAValue, dtype: DType | None = None) -> SSAValue:
        folded = self._fold(operator, operands, dtype)
        if folded is not None:
            return folded
        dtype = DType.BOOL if OPERATORS[operator].compares else dtype or named_of(operands[-1]).dtype
        made: SSAValue = self._add(
            kernel.ApplyOp, operands, Named(dtype, axes_of(operands)), operator=operator
        )
        return made

    def _fold(self, operator: str, operands: Sequence[SSAValue], dtype: DType | None) -> SSAValue | None:
        owners = [operand.owner for operand in operands]
        conditions = [owner.condition.data for owner in owners if isinstance(owner, kernel.TestOp)]
        if operator == "cast" and named_of(operands[0]).dtype is dtype:
            return operands[0]
        if operator == "select":
            if isinstance(owners[0], kernel.ConstantOp):
                return operands[1] if owners[0].scalar else operands[2]
            zero = isinstance(owners[2], kernel.ConstantOp) and owners[2].value.data in ("0", "0.0", "false")
            if zero and isinstance(owners[0], kernel.TestOp) and isinstance(owners[1], kernel.LoadOp):
                return operands[1] if set(conditions[0]) <= set(owners[1].condition.data) else None
        if operator in _COMPARISONS:
            left, right = (self._expression(owner) for owner in owners)
            if left is not None and right is not None:
                return self.test(_COMPARISONS[operator](left - right))
        if operator == "and" and len(conditions) == 2:
            return self.test(conditions[0] + conditions[1])
        if operator == "not" and len(conditions) == 1 and len(conditions[0]) == 1:
            return self.test([-conditions[0][0] - 1])
        return None

    def _expression(self, op: object) -> Index | None:
        """The index expression that an integer value equals, if it is one, and far from overflowing."""
        value = None
        if isinstance(op, kernel.IndexOp):
            value = op.value.data
        elif isinstance(op, kernel.ConstantOp) and op.named.dtype.is_integer:
            value = Index.of(int(op.scalar))
        elif isinstance(op, kernel.ApplyOp) and op.operator.data == "cast" and op.named.dtype.is_integer:
            value = self._expression(op.operands[0].owner)
            if value is not None:
                low, high = self.ranges.interval(value)
                value = value if op.named.dtype.lowest <= low and high <= op.named.dtype.highest else None
        if value is None or any(
            abs(n) >= 2**31 for n in (value.offset, *(scale for _, scale in value.terms))
        ):
            return None
        return value

    def broadcast(self, value: SSAValue, axes: frozenset[str]) -> SSAValue:
        dtype, own = named_of(value)
        made: SSAValue = (
            value if axes <= own else self._add(kernel.BroadcastOp, [value], Named(dtype, own | axes))
        )
        return made

    def position(self, value: SSAValue, extent: Index, condition: Iterable[Index] = ()) -> Index:
        """`value` as an index variable, which is `extent` itself where `value` is out of range."""
        condition = self.ranges.condition(condition)
        key = (kernel.PositionOp, value, extent, condition)
        if key not in self._made:
            name = self._fresh("pq")
            self.ranges.declare(name, extent + 1)
            using, axes = self._using(condition)
            result = Named(DType.I64, axes | named_of(value).axes)
            fields = {"variable": name, "extent": extent, "condition": condition}
            self._positions[name] = self._made[key] = self._add(
                kernel.PositionOp, [value, *using], result, **fields
            )
        owner = self._made[key].owner
        assert isinstance(owner, kernel.PositionOp)
        return Index.var(owner.variable.data)

    def checks_indices_along(self, axis: str) -> bool:
        """Whether some position so far varies along `axis`, and is not proved to be in range."""
        for position in self._positions.values():
            op = position.owner
            assert isinstance(op, kernel.PositionOp)
            if axis in named_of(position).axes:
                value, extent = self._expression(op.operands[0].owner), op.extent.data
                if value is None or not self.ranges.inside(value + extent, extent * 2):
                    return True
        return False

    def load(self, buffer: SSAValue, offset: Index, condition: Iterable[Index] = ()) -> SSAValue:
        dtype = buffer_of(buffer).dtype
        offset, condition = self.ranges.simplify(offset), self.ranges.condition(condition)
        if condition == NEVER:
            return self.constant(0, dtype)
        using, axes = self._using((offset, *condition))
        hint, self.hint = self.hint, buffer.name_hint or self.hint
        fields = {"offset": offset, "condition": condition}
        made: SSAValue = self._add(kernel.LoadOp, [buffer, *using], Named(dtype, axes), **fields)
        self.hint = hint
        return made

    def store(
        self, value: SSAValue, buffer: SSAValue, offset: Index, condition: Iterable[Index] = ()
    ) -> None:
        offset, condition = self.ranges.simplify(offset), self.ranges.condition(condition)
        using, _ = self._using((offset, *condition))
        self._add(kernel.StoreOp, [value, buffer, *using], None, offset=offset, condition=condition)

    def reduce(self, kind: str, value: SSAValue, axes: Sequence[str]) -> SSAValue:
        dtype, own = named_of(value)
        made: SSAValue = self._add(
            kernel.ReduceOp, [value], Named(dtype, own - set(axes)), kind=kind, axes=tuple(axes)
        )
        return made

    def contract(self, operands: Sequence[SSAValue], axes: Sequence[str], dtype: DType) -> SSAValue:
        """`operands` are two factors, and perhaps an addend."""
        result = Named(dtype, axes_of(operands) - set(axes))
        made: SSAValue = self._add(kernel.ContractOp, operands, result, axes=tuple(axes))
        return made

    def loop(
        self,
        kind: type[kernel.AxisLoopOp],
        axis: str,
        initial: dict[str, SSAValue],
        step: Callable[..., Sequence[SSAValue]],
        condition: Condition = (),
    ) -> Sequence[SSAValue]:
        """A loop whose body is `step(*state)`. `initial` names the state, and gives its first values."""
        outside, made, location = self.block, dict(self._made), self.location
        self.block = body = Block(arg_types=[value.type for value in initial.values()])
        self.signature.append((kind, axis, condition, *(self._numbers[value] for value in initial.values())))
        state = [self._define(argument, name) for argument, name in zip(body.args, initial, strict=True)]
        self._add(kernel.YieldOp, step(*state), None)
        self.block, self._made = outside, made
        types = [named_of(value) for value in state]
        op: Operation = kind.make(
            list(initial.values()), types, location, body, axis=axis, condition=condition
        )
        outside.add_op(op)
        return [self._define(result, name) for result, name in zip(op.results, initial, strict=True)]
