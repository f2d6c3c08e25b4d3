"""A kernel as a graph again, so that the comparator can say how far two schedules' results may differ.

Each named value becomes a tensor over its axes, in the order that the kernel declares them. A serial loop
that is not a scan has no graph, and needs none: no schedule changes the order of its steps.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index, IndexLike
from tolk_mlir.dialects import kernel, tolk
from tolk_mlir.dialects.attributes import Labels, Tensor, TensorType
from tolk_mlir.dialects.named import NamedOp, buffer_of, named_of
from tolk_mlir.dialects.syntax import SyntaxOp
from tolk_mlir.dialects.tolk import tensor_of
from tolk_mlir.passes.schedule.outline import Outline


def as_graph(outline: Outline, sizes: Mapping[str, int]) -> ModuleOp:
    """It takes the kernel's buffers, flat, and returns what those that are written hold afterwards."""
    return _Raiser(outline, sizes).module()


class _Raiser:
    def __init__(self, outline: Outline, sizes: Mapping[str, int]) -> None:
        self.outline, self.sizes = outline, sizes
        parameters = outline.function.block.args
        flat = (
            Tensor(buffer_of(each).dtype, (buffer_of(each).size.substitute(sizes),)) for each in parameters
        )
        self.block = Block(arg_types=map(TensorType.new, flat))
        self.values: dict[SSAValue, SSAValue] = dict(zip(parameters, self.block.args, strict=True))
        self.written: dict[SSAValue, SSAValue] = {
            each: self.values[each] for each in parameters if buffer_of(each).access != "in"
        }

    def module(self) -> ModuleOp:
        for op in self.outline.function.block.ops:
            assert isinstance(op, NamedOp)
            self.values.update(zip(op.results, self._raise(op), strict=True))
        self.block.add_op(tolk.ReturnOp.make(list(self.written.values())))
        return ModuleOp([tolk.FuncOp.make(body=self.block, sym_name="reference")])

    def _shape(self, axes: Iterable[str]) -> tuple[Index, ...]:
        return tuple(self.outline.extents[axis].substitute(self.sizes) for axis in axes)

    def _add(
        self, kind: type[SyntaxOp], operands: Sequence[SSAValue], result: Tensor, /, **fields: Any
    ) -> SSAValue:
        op = kind.make(operands, [result], **fields)
        self.block.add_op(op)
        return op.results[0]

    def _apply(self, operator: str, *operands: SSAValue, dtype: DType | None = None) -> SSAValue:
        last = tensor_of(operands[-1])
        return self._add(tolk.ELEMENTWISE[operator], operands, Tensor(dtype or last.dtype, last.shape))

    def _constant(self, value: Any, dtype: DType, axes: Sequence[str]) -> SSAValue:
        return self._add(tolk.ConstantOp, (), Tensor(dtype, self._shape(axes)), value=dtype.scalar(value))

    def _over(self, value: SSAValue, axes: Sequence[str]) -> SSAValue:
        dtype, own = named_of(value)
        position = tuple(tolk.coordinates(len(axes))[axes.index(axis)] for axis in self.outline.in_order(own))
        return self._add(
            tolk.ReindexOp, [self.values[value]], Tensor(dtype, self._shape(axes)), position=position
        )

    def _index(self, op: NamedOp, value: Index, axes: Sequence[str]) -> SSAValue:
        """An index is linear in the positions that it uses, which are read at run time."""
        names: dict[str, IndexLike] = {
            **self.sizes,
            **dict(zip(axes, tolk.coordinates(len(axes)), strict=True)),
        }
        positions = {position.variable.data: position.result for position in op.positions()}

        def iota(value: Index) -> SSAValue:
            return self._add(
                tolk.IotaOp, (), Tensor(DType.I64, self._shape(axes)), value=value.substitute(names)
            )

        total = iota(value.substitute(dict.fromkeys(positions, 0)))
        for name in sorted(value.variables.intersection(positions)):
            if (stride := value.stride(name)) is None:
                raise NotImplementedError(f"{value} is not linear in {name}")
            total = self._apply(
                "add", total, self._apply("mul", iota(stride), self._over(positions[name], axes))
            )
        return total

    def _test(self, op: NamedOp, condition: Iterable[Index], axes: Sequence[str]) -> SSAValue:
        holds, zero = self._constant(True, DType.BOOL, axes), self._constant(0, DType.I64, axes)
        for part in condition:
            holds = self._apply(
                "and", holds, self._apply("ge", self._index(op, part, axes), zero, dtype=DType.BOOL)
            )
        return holds

    def _access(self, op: kernel.LoadOp | kernel.StoreOp, buffer: SSAValue) -> tuple[SSAValue, SSAValue]:
        """The buffer with a zero at its end, and offsets that lead there wherever the condition fails."""
        axes, (dtype, (size,)) = self.outline.in_order(self.outline.axes(op)), tensor_of(buffer)
        padded = self._add(
            tolk.PadOp, [buffer], Tensor(dtype, (size + 1,)), before=(Index.of(0),), value=dtype.scalar(0)
        )
        offset, spare = self._index(op, op.offset.data, axes), self._constant(int(size), DType.I64, axes)
        return padded, self._apply("select", self._test(op, op.condition.data, axes), offset, spare)

    def _contract(
        self,
        kind: type[SyntaxOp],
        factors: Sequence[SSAValue],
        summed: frozenset[str],
        results: Sequence[SSAValue],
    ) -> Sequence[SSAValue]:
        left, right = (tuple(self.outline.in_order(named_of(factor).axes | summed)) for factor in factors)
        labels = Labels(left, right, tuple(self.outline.in_order({*left, *right} - summed)))
        operands = [self._over(factor, axes) for factor, axes in zip(factors, (left, right), strict=True)]
        types = [
            Tensor(dtype, self._shape(self.outline.in_order(axes))) for dtype, axes in map(named_of, results)
        ]
        op = kind.make(operands, types, labels=labels)
        self.block.add_op(op)
        return op.results

    def _scan(self, loop: kernel.SerialOp, step: kernel.ApplyOp) -> None:
        own, axis = self.outline.in_order(step.named.axes), loop.axis.data
        if axis not in own or loop.results[0].uses:
            raise NotImplementedError("only what a scan stores has a graph")
        axes = sorted(own, key=lambda each: each == axis)
        taken = self._over(step.operands[1], axes)
        scanned = self._add(tolk.ScanOp, [taken], tensor_of(taken), kind=step.operator.data)
        running = self._apply(step.operator.data, self._over(loop.initial[0], axes), scanned)
        position = tuple(tolk.coordinates(len(own))[own.index(each)] for each in axes)
        result = Tensor(step.named.dtype, self._shape(own))
        self.values[step.result] = self._add(tolk.ReindexOp, [running], result, position=position)
        for op in loop.block.ops:
            if isinstance(op, kernel.StoreOp):
                self._raise(op)

    def _raise(self, op: NamedOp) -> Sequence[SSAValue]:
        axes = self.outline.in_order(self.outline.axes(op))
        match op:
            case kernel.ConstantOp():
                return [self._constant(op.scalar, op.named.dtype, axes)]
            case kernel.IndexOp():
                return [self._index(op, op.value.data, axes)]
            case kernel.TestOp():
                return [self._test(op, op.condition.data, axes)]
            case kernel.BroadcastOp() | kernel.PositionOp():
                # The search gives a kernel only indices that are in range.
                return [self._over(op.input, axes)]
            case kernel.ApplyOp():
                operands = [self._over(operand, axes) for operand in op.operands]
                return [self._apply(op.operator.data, *operands, dtype=op.named.dtype)]
            case kernel.LoadOp():
                result = Tensor(op.named.dtype, self._shape(axes))
                return [self._add(tolk.GatherOp, self._access(op, self.values[op.buffer]), result)]
            case kernel.StoreOp():
                before = tensor_of(self.written[op.buffer])
                padded, offsets = self._access(op, self.written[op.buffer])
                after = self._add(
                    tolk.ScatterOp,
                    [self._over(op.value, axes), padded, offsets],
                    tensor_of(padded),
                    kind="set",
                )
                self.written[op.buffer] = self._add(
                    tolk.SliceOp, [after], before, starts=(Index.of(0),), steps=(1,)
                )
                return []
            case kernel.ReduceOp():
                result = Tensor(op.named.dtype, self._shape(self.outline.in_order(op.named.axes)))
                places = tuple(sorted(map(axes.index, op.axes.data)))
                return [
                    self._add(
                        tolk.ReduceOp, [self._over(op.input, axes)], result, kind=op.kind.data, axes=places
                    )
                ]
            case kernel.ContractOp() if op.addend is None:
                return self._contract(tolk.ContractOp, op.operands, op.mentioned_axes(), op.results)
            case kernel.SerialOp() if step := self.outline.scan_step(op):
                self._scan(op, step)
                return op.results
            case kernel.FoldOp():
                # The fuser's one fold. For any other this is wrong, as the default schedule will show.
                inside = [
                    each for each in op.block.ops if isinstance(each, kernel.ReduceOp | kernel.ContractOp)
                ]
                if len(op.results) == len(inside) == 3 and isinstance(inside[-1], kernel.ContractOp):
                    factors = [inside[0].operands[0], inside[-1].right]
                    return self._contract(tolk.OnlineContractOp, factors, op.mentioned_axes(), op.results)
        raise NotImplementedError(f"this {op.name} has no graph")
