"""Compute a large product of a matrix with its own transpose above the diagonal, and copy the rest.

    x.T @ x,  x = [a b]   ->   [  a.T @ a       a.T @ b ]
                               [ (a.T @ b).T    b.T @ b ]

The two squares on the diagonal are split once more, which leaves five eighths of the work. The pieces go
through memory, so the sum must be long enough to repay that.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import Index, product
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.dialects.tolk.reductions import label_extents
from tolk_mlir.passes.graph.editor import Editor, functions_of, shape_of
from tolk_mlir.passes.graph.views import Element, resolve

_LEVELS = 2
_WHOLE_TILES = 48
"""Register tiles are 16, 24 or 48 columns wide."""


@dataclass(frozen=True)
class MirrorProductsPass(ModulePass):
    """Compute only half of a symmetric matrix product."""

    name = "tolk-mirror-products"

    least: int = 256
    """The fewest rows of the result, and terms of the sum."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op):
            editor = Editor(function)
            for each in editor.sweep():
                if isinstance(each, tolk.ContractOp) and (square := self._square(each, max(self.least, 2))):
                    editor.replace(each, square.mirrored(editor, range(square.size), _LEVELS))

    def _square(self, op: tolk.ContractOp, least: int) -> _Square | None:
        labels = op.labels.data
        rows = [label for label in labels.left if label not in labels.right]
        columns = [label for label in labels.right if label not in labels.left]
        if len(rows) != 1 or len(columns) != 1 or not {*rows, *columns} <= {*labels.result}:
            return None
        (row,), (column,), extents = rows, columns, label_extents(labels, op.left, op.right)
        size, depth = extents[row], product(extents[label] for label in labels.summed)
        if size != extents[column] or not (size.is_constant and depth.is_constant):
            return None
        if min(int(size), int(depth)) < least or 4 * int(depth) < int(size):
            return None
        names = {label: tolk.coordinate(axis) for axis, label in enumerate(labels.left)}
        ranges = Ranges((names[label], extents[label]) for label in labels.left)
        names[column] = names[row]
        left, right = (
            resolve(Element(factor, tuple(ranges.simplify(Index.var(names[label])) for label in own)), ranges)
            for factor, own in zip(op.operands, labels[:2], strict=True)
        )
        return _Square(op, row, column, int(size), least) if left == right else None


@dataclass(frozen=True)
class _Square:
    op: tolk.ContractOp
    row: str
    column: str
    size: int
    least: int

    def mirrored(self, editor: Editor, part: range, levels: int) -> SSAValue:
        if not levels or len(part) < self.least:
            return self._block(editor, part, part)
        half = round(len(part) / 2 / _WHOLE_TILES) * _WHOLE_TILES or len(part) // 2
        first, second = part[:half], part[half:]
        down, across = map(self.op.labels.data.result.index, (self.row, self.column))
        above = self._block(editor, first, second)
        position, shape = list(tolk.coordinates(len(shape_of(above)))), list(shape_of(above))
        for each in (position, shape):
            each[down], each[across] = each[across], each[down]
        below = editor.view(above, position, tuple(shape))
        top = _joined(editor, self.mirrored(editor, first, levels - 1), above, across)
        bottom = _joined(editor, below, self.mirrored(editor, second, levels - 1), across)
        return _joined(editor, top, bottom, down)

    def _block(self, editor: Editor, rows: range, columns: range) -> SSAValue:
        op, labels = self.op, self.op.labels.data
        left = editor.part(op.left, labels.left.index(self.row), rows.start, rows.stop)
        right = editor.part(op.right, labels.right.index(self.column), columns.start, columns.stop)
        return editor.materialize(editor.contract(left, right, labels, op.tensor.dtype))


def _joined(editor: Editor, first: SSAValue, second: SSAValue, axis: int) -> SSAValue:
    dtype, shape = tolk.tensor_of(first)
    whole = (*shape[:axis], shape[axis] + shape_of(second)[axis], *shape[axis + 1 :])
    return editor.make(tolk.ConcatenateOp, [first, second], Tensor(dtype, whole), along=Index.of(axis))
