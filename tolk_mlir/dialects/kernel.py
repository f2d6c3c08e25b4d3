"""The kernel dialect: a launch plan over buffers, and for each launch a function over named axes.

    kernel.func @softmax(%x: in f32[n, 64], %y: out f32[n, 64]) axes (i < n, j < 64) {
      %row = kernel.load %x[64*i + j] : f32<i, j>
      %top = kernel.reduce max %row over (j) : f32<i>
      %shifted = kernel.apply sub %row, %top : f32<i, j>
      %weight = kernel.apply exp %shifted : f32<i, j>
      %total = kernel.reduce add %weight over (j) : f32<i>
      %share = kernel.apply div %weight, %total : f32<i, j>
      kernel.store %share to %y[64*i + j]
    }

A function says what is computed, and has no loops to speak of; its schedule says where, and how often. See
`dialects.named` for the ops that it shares with the tile dialect. No point of a kernel may read what another
point writes, except in an earlier step of a `kernel.serial`. The plan (`kernel.program`) stays as it is while
later stages replace the functions that it launches.
"""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Dialect, Operation
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import HasParent, IsTerminator, Pure, RecursiveMemoryEffect

from tolk_mlir.algebra.index import Index
from tolk_mlir.artifact.program import ROUND
from tolk_mlir.dialects import named
from tolk_mlir.dialects.attributes import (
    ConditionAttr,
    ExtentsAttr,
    IndexAttr,
    NamedType,
    NamesAttr,
    ScheduleAttr,
    TensorType,
    WordAttr,
)
from tolk_mlir.dialects.functions import DenseBase, EntryOp, require_product, require_symbols, tensor_of
from tolk_mlir.dialects.named import axes_of, buffer_of, named_of
from tolk_mlir.dialects.syntax import SyntaxOp, require


@irdl_op_definition
class ProgramOp(EntryOp):
    """Launches, in order. An argument passed as an `out` or `inout` buffer is updated for the caller."""

    name = "kernel.program"

    def sizes_in(self, op: Operation) -> Iterable[Index]:
        value = (
            op.offset.data
            if isinstance(op, AllocOp)
            else op.repeat.data
            if isinstance(op, LaunchOp)
            else None
        )
        return () if value is None else (value,)

    def verify_(self) -> None:
        super().verify_()
        require(isinstance(self.block.last_op, ReturnOp), "a program must end with kernel.return")
        module = self.parent_block()
        names = {op.properties.get("sym_name"): op for op in module.ops} if module else {}
        symbols, launched = self.symbols, set[Operation]()
        for op in self.block.ops:
            require(
                isinstance(op, AllocOp | DenseOp | LaunchOp | ReturnOp), f"{op.name} cannot be in a program"
            )
            if isinstance(op, LaunchOp):
                require(names.get(op.kernel, self) is not self, f"there is no kernel @{op.kernel.data}")
                if isinstance(function := names[op.kernel], named.KernelBase):
                    op.require_fits(function)
                    if function not in launched:
                        require_symbols(map(Index.var, function.symbols()), symbols | {ROUND})
                    launched.add(function)


@irdl_op_definition
class AllocOp(SyntaxOp):
    """A result if it is returned, and otherwise a temporary, to which planning gives a byte `offset`."""

    name = "kernel.alloc"
    SYNTAX = "{at $offset} : types"
    offset = prop_def(IndexAttr)
    result = result_def(TensorType)


@irdl_op_definition
class DenseOp(DenseBase):
    """A constant buffer, given by its bytes."""

    name = "kernel.dense"


@irdl_op_definition
class LaunchOp(SyntaxOp):
    """Each buffer has its parameter's dtype and size. With `repeat`, the size `round` counts the runs."""

    name = "kernel.launch"
    SYNTAX = "@kernel ( %* ) {repeat $repeat}"
    kernel = prop_def(StringAttr)
    buffers = var_operand_def(TensorType)
    repeat = prop_def(IndexAttr)

    def require_fits(self, function: named.KernelBase) -> None:
        name, parameters = self.kernel.data, function.block.args
        require(len(parameters) == len(self.operands), f"@{name} takes {len(parameters)} buffers")
        for operand, parameter in zip(self.operands, parameters, strict=True):
            tensor, buffer = tensor_of(operand), buffer_of(parameter)
            same_size = tensor.size == buffer.size or (tensor.size - buffer.size).calls()
            if tensor.dtype is not buffer.dtype or not same_size:
                require(False, f"@{name} takes {buffer}, not {tensor}")
            if buffer.access != "in":
                require(not isinstance(operand.owner, DenseOp), f"@{name} writes to a constant")
                require(self.operands.count(operand) == 1, f"@{name} is given a buffer that it writes twice")


@irdl_op_definition
class ReturnOp(SyntaxOp):
    """The program's results, each an allocation of its own."""

    name = "kernel.return"
    SYNTAX = "%*"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator(), HasParent(ProgramOp))

    def verify_(self) -> None:
        fresh = all(isinstance(v.owner, AllocOp) and v.owner.offset.data is None for v in self.operands)
        require(
            fresh and len(set(self.operands)) == len(self.operands), "each result needs its own allocation"
        )


@irdl_op_definition
class FuncOp(named.KernelBase):
    """An axis is ranged over by a store, or bound by a reduction, or both, as `j` is above."""

    name = "kernel.func"
    SYNTAX = "@ arguments axes $axes {schedule $schedule} body"
    axes = prop_def(ExtentsAttr)
    schedule = prop_def(ScheduleAttr)

    @property
    def axis_names(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.axes.data)

    def own_variables(self) -> list[tuple[str, Index]]:
        return list(self.axes.data)


@irdl_op_definition
class ConstantOp(named.ConstantBase):
    name = "kernel.constant"


@irdl_op_definition
class IndexOp(named.IndexBase):
    name = "kernel.index"


@irdl_op_definition
class TestOp(named.TestBase):
    name = "kernel.test"


@irdl_op_definition
class ApplyOp(named.ApplyBase):
    name = "kernel.apply"


@irdl_op_definition
class BroadcastOp(named.BroadcastBase):
    name = "kernel.broadcast"


@irdl_op_definition
class PositionOp(named.PositionBase):
    name = "kernel.position"


@irdl_op_definition
class LoadOp(named.LoadBase):
    name = "kernel.load"


@irdl_op_definition
class StoreOp(named.StoreBase):
    name = "kernel.store"


@irdl_op_definition
class ReduceOp(named.ReduceBase):
    name = "kernel.reduce"


@irdl_op_definition
class ContractOp(named.ValueBase):
    """`addend` plus the sum of products along `axes`, all in the result's dtype and free to use FMA."""

    name = "kernel.contract"
    SYNTAX = "% , % over $axes {plus %} : types"
    left = operand_def(NamedType)
    right = operand_def(NamedType)
    addend = opt_operand_def(NamedType)
    axes = prop_def(NamesAttr)
    traits = traits_def(Pure())

    def mentioned_axes(self) -> frozenset[str]:
        return frozenset(self.axes.data)

    def verify_(self) -> None:
        dtype, summed = self.named.dtype, self.mentioned_axes()
        require_product(named_of(self.left).dtype, named_of(self.right).dtype, dtype)
        require(len(summed) == len(self.axes.data), "an axis is named twice")
        if self.addend is not None:
            addend = named_of(self.addend)
            require(addend.dtype is dtype and summed.isdisjoint(addend.axes), f"{addend} cannot be added")
        self.require_result(dtype, axes_of(self.operands) - summed)


class AxisLoopOp(named.LoopBase):
    """A loop along `axis`. The carried values lack that axis; other values, inside or outside, may have it.

    Steps that lie wholly outside `condition` may be skipped, so there the body must leave the state
    unchanged. The condition names only axes and symbols.
    """

    SYNTAX = "$axis {where $condition} {carrying carried} body {: types}"
    axis = prop_def(WordAttr)
    condition = prop_def(ConditionAttr)
    traits = traits_def(RecursiveMemoryEffect())

    def expressions(self) -> tuple[Index, ...]:
        return self.condition.data

    def mentioned_axes(self) -> frozenset[str]:
        return frozenset((self.axis.data,))

    def verify_(self) -> None:
        super().verify_()
        require(self.axis.data not in axes_of(self.results), f"the state cannot vary along {self.axis.data}")


@irdl_op_definition
class FoldOp(AxisLoopOp):
    """A reduction with a tuple of state, which takes its axis a block at a time, as in an online softmax.

    The body is the combiner. In it, a reduction over the fold's axis covers only the current block, whose
    size is the schedule's choice and must not matter, rounding aside. The next value of a state may depend
    only on itself and on earlier states. The body stores nothing.
    """

    name = "kernel.fold"

    def verify_(self) -> None:
        super().verify_()
        reads: dict[object, int] = {argument: argument.index for argument in self.block.args}
        for op in self.block.ops:
            require(not isinstance(op, StoreOp | AxisLoopOp), f"{op.name} cannot be inside a fold")
            last = max((reads.get(operand, -1) for operand in op.operands), default=-1)
            reads.update(dict.fromkeys(op.results, last))
        for index, value in enumerate(self.yielded):
            require(reads.get(value, -1) <= index, f"state {index} depends on a later one")


@irdl_op_definition
class SerialOp(AxisLoopOp):
    """Takes its axis one point at a time, in order, as scans, scatters and searches do.

    The body may store, and a load in it sees the stores of earlier steps.
    """

    name = "kernel.serial"

    def stepped_axes(self) -> frozenset[str]:
        return self.mentioned_axes()

    def verify_(self) -> None:
        super().verify_()
        require(
            len({named_of(result).axes for result in self.results}) < 2, "the states differ in their axes"
        )
        for op in self.block.ops:
            require(not isinstance(op, AxisLoopOp), f"{op.name} cannot be inside a serial loop")


@irdl_op_definition
class YieldOp(named.YieldBase):
    name = "kernel.yield"


Kernel = Dialect(
    "kernel",
    [
        *(ProgramOp, AllocOp, DenseOp, LaunchOp, ReturnOp, FuncOp, ConstantOp, IndexOp, TestOp, ApplyOp),
        *(BroadcastOp, PositionOp, LoadOp, StoreOp, ReduceOp, ContractOp, FoldOp, SerialOp, YieldOp),
    ],
)
