"""Editing a graph in place, in one sweep and without a work list.

    for op in editor.sweep():
        if isinstance(op, ScanOp):
            editor.replace(op, editor.apply("neg", op.input))

New ops go before the op being visited, and take its location. Dead ops are removed when the sweep ends.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.index import ZERO, Index, IndexLike, Shape
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels, Tensor
from tolk_mlir.dialects.syntax import SyntaxOp
from tolk_mlir.dialects.tolk import tensor_of


def functions_of(module: ModuleOp) -> list[tolk.FuncOp]:
    return [op for op in module.ops if isinstance(op, tolk.FuncOp)]


def dtype_of(value: SSAValue) -> DType:
    return tensor_of(value).dtype


def shape_of(value: SSAValue) -> Shape:
    return tensor_of(value).shape


def operator_of(value: SSAValue) -> str | None:
    """The name of the elementwise operator that makes `value`, if one does."""
    owner = value.owner
    return owner.OPERATOR.name if isinstance(owner, tolk.ElementwiseOp) else None


def inputs_of(value: SSAValue) -> tuple[SSAValue, ...]:
    owner = value.owner
    return tuple(owner.operands) if isinstance(owner, Operation) else ()


def splat_of(value: SSAValue) -> Scalar | None:
    owner = value.owner
    return owner.scalar if isinstance(owner, tolk.ConstantOp) else None


def widens(source: DType, result: DType) -> bool:
    """Whether `result` is of the same kind as `source`, and holds each of its values."""
    if source.is_float or result.is_float:
        return source is result or (source.is_float and result.is_float and result.bits > source.bits)
    return result.lowest <= source.lowest and source.highest <= result.highest


def replace_uses(old: SSAValue, new: SSAValue) -> None:
    """Unlike xDSL's own method, this never renames an argument, whose name users see."""
    if old is not new:
        for use in tuple(old.uses):
            use.operation.operands[use.index] = new
        if new.name_hint is None and not isinstance(new, BlockArgument):
            new.name_hint = old.name_hint


def remove_dead(function: tolk.FuncOp) -> None:
    block = function.block
    for op in list(block.ops)[::-1]:
        is_pure = op.name.startswith("tolk.") and not tolk.is_index_check(op)
        if is_pure and op.results and all(result.first_use is None for result in op.results):
            block.erase_op(op)


class Editor:
    def __init__(self, function: tolk.FuncOp) -> None:
        self.function = function
        self.cursor: Operation = function
        self.location = function.location

    def sweep(self) -> Iterator[Operation]:
        for op in list(self.function.block.ops):
            self.cursor, self.location = op, op.location
            yield op
        remove_dead(self.function)

    def replace(self, op: Operation, *values: SSAValue) -> None:
        for old, new in zip(op.results, values, strict=True):
            replace_uses(old, new)

    def insert(self, op: Operation) -> Sequence[SSAValue]:
        self.function.block.insert_op_before(op, self.cursor)
        return op.results

    def make(
        self, kind: type[SyntaxOp], operands: Sequence[SSAValue], result: Tensor, /, **properties: Any
    ) -> SSAValue:
        return self.insert(kind.make(operands, [result], self.location, **properties))[0]

    def copy(self, op: Operation, operands: Sequence[SSAValue], *results: Tensor) -> Sequence[SSAValue]:
        """An op with the properties of `op`, and other operands and result types."""
        assert isinstance(op, SyntaxOp)
        properties: dict[str, Any] = op.properties
        plain = {name: attribute.data for name, attribute in properties.items()}
        return self.insert(op.make(operands, results, self.location, **plain))

    def constant(self, value: Scalar, tensor: Tensor) -> SSAValue:
        return self.make(tolk.ConstantOp, (), tensor, value=tensor.dtype.scalar(value))

    def iota(self, value: Index, shape: Shape) -> SSAValue:
        return self.make(tolk.IotaOp, (), Tensor(DType.I64, shape), value=value)

    def apply(self, name: str, *operands: SSAValue | Scalar, dtype: DType | None = None) -> SSAValue:
        """An elementwise op. A number takes the type of the last operand that is a value."""
        like = next(tensor_of(operand) for operand in reversed(operands) if isinstance(operand, SSAValue))
        values = [each if isinstance(each, SSAValue) else self.constant(each, like) for each in operands]
        kind = tolk.ELEMENTWISE[name]
        dtype = dtype or (DType.BOOL if kind.OPERATOR.compares else like.dtype)
        return self.make(kind, values, Tensor(dtype, like.shape))

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        return value if dtype_of(value) is dtype else self.apply("cast", value, dtype=dtype)

    def view(self, value: SSAValue, position: Sequence[Index], shape: Shape) -> SSAValue:
        """The tensor whose element `d0, d1, ...` is that of `value` at `position`."""
        if shape == shape_of(value) and all(
            place == own or extent == 1
            for place, own, extent in zip(position, tolk.coordinates(len(shape)), shape, strict=True)
        ):
            return value
        return self.make(tolk.ReindexOp, [value], Tensor(dtype_of(value), shape), position=tuple(position))

    def part(self, value: SSAValue, axis: int, start: IndexLike, end: IndexLike) -> SSAValue:
        shape, position = list(shape_of(value)), list(tolk.coordinates(len(shape_of(value))))
        shape[axis], position[axis] = Index.of(end) - start, position[axis] + start
        return self.view(value, position, tuple(shape))

    def reshape(self, value: SSAValue, shape: Shape) -> SSAValue:
        if shape == shape_of(value):
            return value
        return self.make(tolk.ReshapeOp, [value], Tensor(dtype_of(value), shape))

    def materialize(self, value: SSAValue) -> SSAValue:
        return self.make(tolk.MaterializeOp, [value], tensor_of(value))

    def reduce(self, kind: str, value: SSAValue, axes: Sequence[int]) -> SSAValue:
        dtype, shape = tensor_of(value)
        result = Tensor(dtype, tuple(extent for axis, extent in enumerate(shape) if axis not in axes))
        return self.make(tolk.ReduceOp, [value], result, kind=kind, axes=tuple(axes))

    def contract(self, left: SSAValue, right: SSAValue, labels: Labels, dtype: DType) -> SSAValue:
        """In place of a contraction, it keeps the formats of that one's factors."""
        old: dict[str, Any] = self.cursor.properties
        formats = {name: old[name].data for name in ("left_format", "right_format") if name in old}
        extents = dict(zip(labels.left + labels.right, shape_of(left) + shape_of(right), strict=True))
        result = Tensor(dtype, tuple(extents[label] for label in labels.result))
        return self.make(tolk.ContractOp, [left, right], result, labels=labels, **formats)

    def split_axis(
        self, value: SSAValue, axis: int, count: IndexLike, length: IndexLike, fill: Scalar
    ) -> SSAValue:
        """`value` with `axis` as `count` runs of `length`, the end padded with `fill` if they overshoot."""
        dtype, shape = tensor_of(value)
        count, length = Index.of(count), Index.of(length)
        head, tail = shape[:axis], shape[axis + 1 :]
        if count * length != shape[axis]:
            padded = Tensor(dtype, (*head, count * length, *tail))
            value = self.make(
                tolk.PadOp, [value], padded, before=(ZERO,) * len(shape), value=dtype.scalar(fill)
            )
        places = tolk.coordinates(len(shape) + 1)
        position = (*places[:axis], places[axis] * length + places[axis + 1], *places[axis + 2 :])
        return self.view(value, position, (*head, count, length, *tail))
