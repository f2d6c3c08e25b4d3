"""The rule that removes every static extent of 0, but for returned constants and unused arguments."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.index import ONE
from tolk_mlir.algebra.operators import identity
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.dialects.tolk import tensor_of
from tolk_mlir.passes.graph.editor import Editor, shape_of


def is_empty(value: SSAValue) -> bool:
    return 0 in shape_of(value)


def _inflated(value: SSAValue) -> Tensor:
    dtype, shape = tensor_of(value)
    return Tensor(dtype, tuple(ONE if extent == 0 else extent for extent in shape))


def remove_empty(editor: Editor, op: Operation) -> Sequence[SSAValue] | None:
    """What replaces an op that has an empty operand or result."""
    results = [tensor_of(result) for result in op.results]
    if all(map(is_empty, op.results)):
        return None if isinstance(op, tolk.ConstantOp) else [editor.constant(0, each) for each in results]
    match op:
        case tolk.ReduceOp():
            return [editor.constant(identity(op.kind.data, op.tensor.dtype), op.tensor)]
        case tolk.PadOp():
            return [editor.constant(op.scalar, op.tensor)]
        case tolk.ScatterOp() | tolk.InsertOp():
            return [op.base]
        case tolk.ConcatenateOp():
            return editor.copy(op, [part for part in op.operands if not is_empty(part)], *results)
        case tolk.GatherOp():
            # No index is in range, and the call must still say so.
            stand_in = editor.constant(0, _inflated(op.input))
            outside = [editor.iota(extent, shape_of(op.indices[0])) for extent in shape_of(stand_in)]
            return editor.copy(op, [stand_in, *outside[: len(op.indices)]], *results)
        case tolk.OnlineContractOp() if is_empty(op.scores):
            starts = (identity("max", results[0].dtype), 0, 0)
            return [editor.constant(start, each) for start, each in zip(starts, results, strict=True)]
        case tolk.OnlineContractOp():
            values = editor.constant(0, _inflated(op.values))
            maximum, total, _ = editor.copy(op, [op.scores, values], *results[:2], _inflated(op.weighted))
            return [maximum, total, editor.constant(0, results[2])]
    # A sum of no products, or a view that reads nothing.
    return [editor.constant(0, each) for each in results]
