"""Estimates of what one launch of a tile function does, as expressions over its symbols."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from tolk_mlir.algebra.index import ONE, ZERO, Index, maximum, minimum, product
from tolk_mlir.algebra.layout import layout_size
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.named import NamedOp, buffer_of


def estimate_work(function: tile.FuncOp) -> tuple[Index, Index]:
    """Arithmetic operations, and bytes moved. An element that is accessed again counts only once."""
    sizes = {dim: layout_size(layout) for dim, layout in function.dims.data}
    accessed: dict[SSAValue, Index] = dict.fromkeys(function.block.args, ZERO)

    def visit(block: Block, runs: Index, extents: dict[str, Index]) -> Index:
        operations = 0
        inner = ZERO
        for op in block.ops:
            if isinstance(op, tile.ForOp):
                trips = Ranges(extents).bound(op.stop.data - op.start.data, upper=True)
                times = ONE if trips is None else maximum(trips, 0)
                inner += visit(op.block, runs * times, {**extents, op.variable.data: op.stop.data})
            elif isinstance(op, tile.ApplyOp | tile.DotOp | tile.ReduceOp):
                each = OPERATORS[op.operator.data].cost if isinstance(op, tile.ApplyOp) else 1
                operations += elements(op) * (2 if isinstance(op, tile.DotOp) else each)
            else:
                for buffer in accessed.keys() & op.operands:
                    assert isinstance(op, NamedOp)
                    accessed[buffer] += runs * elements(op)
        return runs * operations + inner

    def elements(op: NamedOp) -> int:
        return int(product(sizes[dim] for dim in op.varies_along()))

    grid = dict(function.grid.data)
    counted = visit(function.block, product(grid.values()), grid)
    traffic = ZERO
    for argument, count in accessed.items():
        buffer = buffer_of(argument)
        traffic += minimum(count, buffer.size) * buffer.dtype.itemsize
    return counted if function.operations.data is None else function.operations.data, traffic
