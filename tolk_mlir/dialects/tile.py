"""The tile dialect: loops over statically shaped values.

    tile.func @double(%x: in f32[1000], %y: out f32[1000]) grid (g < 16) dims (t = [register 4, vector 16]) {
      %in = tile.load %x[64*g + t] where (64*g + t < 1000) : f32<t>
      %out = tile.apply add %in, %in : f32<t>
      tile.store %out to %y[64*g + t] where (64*g + t < 1000)
    }

The body runs once for each point of the grid, in any order: as a task on a CPU, as a workgroup on a GPU.
Tasks are numbered with the last grid variable fastest. Ops run in the order written. Each dimension has a
layout (`algebra.layout`), which gives its size and matters to nothing but the lowering. See `dialects.named`
for the ops shared with the kernel dialect.
"""

from __future__ import annotations

from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, region_def, result_def, traits_def
from xdsl.traits import HasParent, MemoryAllocEffect, Pure, RecursiveMemoryEffect

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.algebra.layout import Layout, layout_fault, layout_size, thread_count
from tolk_mlir.dialects import named, staging
from tolk_mlir.dialects.attributes import BufferType, ExtentsAttr, IndexAttr, LayoutsAttr, NamedType, WordAttr
from tolk_mlir.dialects.functions import require_product, require_reduction
from tolk_mlir.dialects.named import axes_of, buffer_of, named_of
from tolk_mlir.dialects.syntax import require


@irdl_op_definition
class FuncOp(named.KernelBase):
    """What a task does at one point of the `grid`. `dims` gives each dimension its layout."""

    name = "tile.func"
    SYNTAX = "@ arguments {grid $grid} {dims $dims} {operations $operations} body"
    grid = prop_def(ExtentsAttr)
    dims = prop_def(LayoutsAttr)
    operations = prop_def(IndexAttr)
    """How much arithmetic one launch does, if that is known."""

    @property
    def layouts(self) -> dict[str, Layout]:
        return dict(self.dims.data)

    @property
    def threads(self) -> int:
        return thread_count(self.layouts.values())

    @property
    def axis_names(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.dims.data)

    def own_variables(self) -> list[tuple[str, Index]]:
        return [*self.grid.data, *((name, Index.of(layout_size(layout))) for name, layout in self.dims.data)]

    def verify_(self) -> None:
        super().verify_()
        for name, layout in self.dims.data:
            fault = layout_fault([layout])
            require(fault is None, f"in the layout of {name}, {fault}")


@irdl_op_definition
class AllocOp(named.NamedOp):
    """Memory of the task's own, at first undefined: per-thread scratch on a CPU, shared memory on a GPU."""

    name = "tile.alloc"
    SYNTAX = ": types"
    RESULT_TYPE = BufferType
    result = result_def(BufferType)
    traits = traits_def(HasParent(FuncOp), MemoryAllocEffect())

    def expressions(self) -> tuple[Index, ...]:
        return buffer_of(self.result).shape

    def verify_(self) -> None:
        require(buffer_of(self.result).access == "scratch", "only scratch can be allocated")
        own = [name for name, _ in self.function().own_variables()]
        require(
            buffer_of(self.result).size.variables.isdisjoint(own), "the size must be the same in every task"
        )


@irdl_op_definition
class ForOp(named.LoopBase):
    """`tile.for k from 0 to n`, by ones; `k` is never negative. One of at most one trip is an `if`."""

    name = "tile.for"
    SYNTAX = "$variable from $start to $stop {carrying carried} body {: types}"
    variable = prop_def(WordAttr)
    start = prop_def(IndexAttr)
    stop = prop_def(IndexAttr)
    traits = traits_def(RecursiveMemoryEffect())

    def expressions(self) -> tuple[Index, ...]:
        return self.start.data, self.stop.data

    def declares(self) -> tuple[str, ...]:
        return (self.variable.data,)

    def verify_(self) -> None:
        super().verify_()
        varying = (self.start.data.variables | self.stop.data.variables) & self.function().axis_names
        require(not varying, "a loop's bounds cannot vary along a dimension")


@irdl_op_definition
class EachOp(named.NamedOp):
    """`tile.each s of %mask` runs in order for each point `s` of the mask's one dimension where that holds.

    It is for a GPU, where that dimension lies in the lanes and registers of each warp.
    """

    name = "tile.each"
    SYNTAX = "$variable of % body"
    variable = prop_def(WordAttr)
    mask = operand_def(NamedType)
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    def declares(self) -> tuple[str, ...]:
        return (self.variable.data,)

    def verify_(self) -> None:
        dtype, dims = named_of(self.mask)
        require(dtype is DType.BOOL and len(dims) == 1, "the mask must be a bool with one dimension")
        last = self.body.block.last_op
        require(isinstance(last, YieldOp) and not last.operands, "the body must end by yielding nothing")


@irdl_op_definition
class YieldOp(named.YieldBase):
    name = "tile.yield"


@irdl_op_definition
class ConstantOp(named.ConstantBase):
    name = "tile.constant"


@irdl_op_definition
class IndexOp(named.IndexBase):
    name = "tile.index"


@irdl_op_definition
class TestOp(named.TestBase):
    name = "tile.test"


@irdl_op_definition
class ApplyOp(named.ApplyBase):
    name = "tile.apply"


@irdl_op_definition
class BroadcastOp(named.BroadcastBase):
    name = "tile.broadcast"


@irdl_op_definition
class PositionOp(named.PositionBase):
    name = "tile.position"


@irdl_op_definition
class LoadOp(named.LoadBase):
    """With `hint streaming`, what a GPU loads in whole vectors is the first to leave its caches."""

    name = "tile.load"
    SYNTAX = named.LoadBase.SYNTAX.replace(" :", " {hint $hint} :")
    hint = prop_def(WordAttr)

    def verify_(self) -> None:
        super().verify_()
        require(self.hint.data in (None, "streaming"), "there is no such hint")


@irdl_op_definition
class StoreOp(named.StoreBase):
    """With `hint streaming`, whole vectors that are provably aligned go around the caches.

    A tensor core's accumulators may be `regrouped` among lanes into wider vectors, or `boxed` for the copy
    engine.
    """

    name = "tile.store"
    SYNTAX = named.StoreBase.SYNTAX + " {hint $hint}"
    hint = prop_def(WordAttr)

    def verify_(self) -> None:
        super().verify_()
        require(self.hint.data in (None, "streaming", "regrouped", "boxed"), "there is no such hint")


@irdl_op_definition
class PrefetchOp(named.NamedOp):
    """Asks for the cache lines of these elements, which may lie outside the buffer. It changes no result."""

    name = "tile.prefetch"
    SYNTAX = "% [ $offset ]"
    buffer = operand_def(BufferType)
    offset = prop_def(IndexAttr)

    def expressions(self) -> tuple[Index, ...]:
        return (self.offset.data,)


@irdl_op_definition
class ReduceOp(named.ReduceBase):
    """Every thread that holds part of the operand receives the result."""

    name = "tile.reduce"


@irdl_op_definition
class ScanOp(named.NamedOp):
    """The inclusive running combination along `dim`, in any order, and that of all the elements."""

    name = "tile.scan"
    SYNTAX = "$kind % along $dim : types"
    kind = prop_def(WordAttr)
    input = operand_def(NamedType)
    dim = prop_def(WordAttr)
    running = result_def(NamedType)
    total = result_def(NamedType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        dtype, dims = named_of(self.input)
        require_reduction(self.kind.data, dtype)
        require(not dtype.is_narrow_float, f"{dtype} must be scanned as f32")
        require(self.dim.data in dims, f"the operand lacks {self.dim.data}")
        self.require_result(dtype, dims)
        require(
            named_of(self.total) == (dtype, dims - {self.dim.data}), "the total must lack only that dimension"
        )


@irdl_op_definition
class DotOp(named.ValueBase):
    """`addend + left * right` in the addend's dtype, summed along the dimensions that the addend lacks.

    Plain arithmetic, with FMA, sums only along dimensions that lie in registers; a tensor `core` sums across
    lanes.
    """

    name = "tile.dot"
    SYNTAX = "% , % plus % {on $core} : types"
    left = operand_def(NamedType)
    right = operand_def(NamedType)
    addend = operand_def(NamedType)
    core = prop_def(WordAttr)
    traits = traits_def(Pure())

    @property
    def summed(self) -> frozenset[str]:
        return axes_of(self.operands) - self.named.axes

    def verify_(self) -> None:
        addend = named_of(self.addend)
        require_product(named_of(self.left).dtype, named_of(self.right).dtype, addend.dtype)
        self.require_result(*addend)


@irdl_op_definition
class BarrierOp(named.NamedOp):
    """Orders the memory accesses of a workgroup's threads."""

    name = "tile.barrier"
    SYNTAX = ""


Tile = Dialect(
    "tile",
    [
        *(FuncOp, AllocOp, ForOp, EachOp, YieldOp, ConstantOp, IndexOp, TestOp, ApplyOp, BroadcastOp),
        *(PositionOp, LoadOp, StoreOp, PrefetchOp, ReduceOp, ScanOp, DotOp, BarrierOp),
        *staging.OPS,
    ],
)
