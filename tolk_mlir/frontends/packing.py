"""Lay out the weights of matrix products, and what flows between them, as a CPU's kernels read them best.

    w[n, k]  ->  w[panel, k, column]        where the columns are one tile of accumulators wide

The product then makes its columns last. For a convolution those are the channels, which stay last through the
elementwise ops and reductions that follow, up to the next product. All this pays only if the weights are
rearranged once for many calls.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.index import Index, Shape, estimate, product
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels, Tensor
from tolk_mlir.dialects.tolk.reductions import label_extents
from tolk_mlir.passes.graph.editor import Editor, shape_of
from tolk_mlir.passes.graph.views import space_of
from tolk_mlir.targets import Target

ROWS_IN_TILE = 6
FEWEST_ROWS = 4
"""With fewer, a product is bound by memory however its weights lie, and packing would only double them."""


def pack_products(function: tolk.FuncOp, weights: Container[SSAValue], target: Target) -> None:
    editor = Editor(function)
    innermost: dict[SSAValue, int] = {}
    for op in editor.sweep():
        sides = [side for side, operand in enumerate(op.operands) if operand in weights]
        if isinstance(op, tolk.ContractOp):
            found = _pack(editor, op, sides[0], target) if len(sides) == 1 else None
        else:
            axis = next((innermost[operand] for operand in op.operands if operand in innermost), None)
            found = None if axis is None else _follow(editor, op, axis)
        if found:
            value, axis = found
            editor.replace(op, value)
            if product(shape_of(value)[axis + 1 :]) != 1:
                innermost[value] = axis


def _moved(editor: Editor, value: SSAValue, source: int, destination: int) -> SSAValue:
    dtype, shape = tolk.tensor_of(value)
    order = [axis for axis in range(len(shape)) if axis != source]
    order.insert(destination, source)
    moved = Tensor(dtype, tuple(shape[axis] for axis in order))
    return value if source == destination else editor.make(tolk.PermuteOp, [value], moved, order=tuple(order))


def _joins_heads(value: SSAValue) -> bool:
    """Whether the last axis joins several that a transpose has brought together. What computes them can
    store them so at no cost, and the product then sums along one run of memory."""
    op = value.owner
    if not isinstance(op, tolk.ReshapeOp) or not isinstance(op.input.owner, tolk.PermuteOp):
        return False
    return shape_of(op.input)[-1] not in (1, shape_of(value)[-1])


def _pack(editor: Editor, op: tolk.ContractOp, side: int, target: Target) -> tuple[SSAValue, int] | None:
    """The product from packed weights, and which of its axes lies last in memory."""
    labels, weight, other = op.labels.data, op.operands[side], op.operands[1 - side]
    own, others, extents = labels[side], labels[1 - side], label_extents(labels, op.left, op.right)
    columns = [label for label in labels.result if label not in others]
    rows = estimate(product(extents[label] for label in others if label not in own))
    if not columns or rows < FEWEST_ROWS:
        return None
    column, lanes = columns[-1], target.vector_bytes // op.tensor.dtype.itemsize
    widths = range(target.vector_registers // (ROWS_IN_TILE + 1) * lanes, lanes, -lanes)
    # A ragged last panel would need a second pass over the result, to cut it off.
    width = next((width for width in widths if extents[column] % width == 0), None)
    if width is None:
        return None
    panel, axis = f"{column}_panel", labels.result.index(column)
    whole = [extents[label] for label in labels.result if label != column] + [extents[column]]
    extents |= {panel: extents[column] // width, column: Index.of(width)}
    summed = sorted(labels.summed, key=lambda label: (estimate(extents[label]), own.index(label)))
    order = (*(label for label in own if label != column and label not in summed), panel, *summed, column)
    places = dict(zip(order, tolk.coordinates(len(order)), strict=True))
    position = [places[panel] * width + places[label] if label == column else places[label] for label in own]
    packed = editor.materialize(editor.view(weight, position, tuple(extents[label] for label in order)))
    result = (*(label for label in labels.result if label != column), panel, column)
    other = editor.materialize(other) if _joins_heads(other) else other
    total = editor.contract(other, packed, Labels(others, order, result), op.tensor.dtype)
    total.name_hint = op.result.name_hint
    return _moved(editor, editor.reshape(total, tuple(whole)), len(whole) - 1, axis), axis


def _follow(editor: Editor, op: Operation, axis: int) -> tuple[SSAValue, int] | None:
    """The op's result, computed with an operand's `axis` last, and which axis of the result that is."""
    if isinstance(op, tolk.ViewOp):
        position, ranges = space_of(op.tensor.shape)
        place = op.source(position, ranges)[axis]
        return (op.result, position.index(place)) if place.atom and place in position else None
    if not isinstance(op, tolk.ElementwiseOp | tolk.PadOp | tolk.ReduceOp):
        return None
    last = len(shape_of(op.operands[0])) - 1
    operands: Sequence[SSAValue] = [_moved(editor, operand, axis, last) for operand in op.operands]

    def turned(items: Shape) -> Shape:
        return (*items[:axis], *items[axis + 1 :], items[axis])

    if isinstance(op, tolk.ElementwiseOp):
        (result,) = editor.copy(op, operands, Tensor(op.tensor.dtype, turned(op.tensor.shape)))
    elif isinstance(op, tolk.PadOp):
        padded = Tensor(op.tensor.dtype, turned(op.tensor.shape))
        result = editor.make(tolk.PadOp, operands, padded, before=turned(op.before.data), value=op.scalar)
    elif axis in op.axes.data:
        return None
    else:
        result = editor.reduce(op.kind.data, operands[0], [each - (each > axis) for each in op.axes.data])
        axis -= sum(each < axis for each in op.axes.data)
    result.name_hint = op.result.name_hint
    return _moved(editor, result, len(op.tensor.shape) - 1, axis), axis
