"""A fold over blocks of scores, as attention is.

With many rows, the vectors run along the rows (the queries). Each row's maximum and sum then stay in their
own element, with no reduction across a vector; keys and values are broadcast from where they lie; and only
the queries are packed.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import named_of
from tolk_mlir.passes.schedule.cpu.common import CpuDraft
from tolk_mlir.passes.schedule.draft import digits
from tolk_mlir.passes.schedule.outline import Reduction

HEIGHT = 4
SMALL_BLOCK, BLOCK = 32, 128
"""Of keys. Where blocks are skipped, small ones waste less along the edge of the mask."""
TILES_IN_TASK, MANY_ROWS = 4, 1024
"""Where keys and values outgrow L2, so many tiles of rows share each trip through them."""


def block_operands(fold: kernel.FoldOp) -> list[SSAValue]:
    """What the reductions over a block take, and is worth keeping: the scores and the weights."""
    operands = (op.operands[0] for op in fold.block.ops if isinstance(op, Reduction))
    return [value for value in operands if isinstance(value.owner, kernel.ApplyOp | Reduction)]


def plan_attention(draft: CpuDraft) -> bool:
    outline = draft.outline
    fold = outline.loops[0] if len(outline.loops) == 1 else None
    if not isinstance(fold, kernel.FoldOp):
        return False
    products = [op for op in outline.reductions if isinstance(op, kernel.ContractOp)]
    weighted = next((op for op in products if op.parent_op() is fold), None)
    if weighted is None:
        return False
    rows, columns = outline.own_axes(weighted)
    row = max((axis for axis in reversed(outline.independent) if axis in rows), key=draft.size, default=None)
    lanes, key = draft.lanes(weighted.named.dtype), fold.axis.data
    if row is None or 2 * draft.size(row) < lanes:
        return _plan_few_rows(draft, fold, weighted, row)
    vectors = draft.target.vector_registers // (2 * HEIGHT)
    draft.tiles = {row: draft.vectors(row, lanes, vectors), key: digits(min(HEIGHT, draft.size(key)))}
    if columns:
        column = outline.in_order(columns)[-1]
        draft.tiles[column] = digits(min(HEIGHT, draft.size(column)))
    row_bytes = max(outline.size(columns), 1) * weighted.named.dtype.itemsize
    # Each tile of columns goes down the block's values, which must stay in L1 for the next.
    draft.blocks[key] = min(max(draft.target.l1_bytes // 2 // row_bytes // 16 * 16, SMALL_BLOCK), BLOCK)
    if draft.size(key) * row_bytes >= draft.target.l2_bytes and draft.size(row) >= MANY_ROWS:
        draft.blocks[row] = TILES_IN_TASK * draft.tile(row)
    elif fold.condition.data:
        draft.blocks[key] = max(SMALL_BLOCK, vectors * lanes)
    draft.parallel = [*(axis for axis in outline.independent if axis != row), row]
    draft.staged |= {value: {} for value in block_operands(fold)}
    for factor in (factor for op in products for factor in (op.left, op.right) if factor not in draft.staged):
        axes = named_of(factor).axes
        if row in axes and key not in axes:
            draft.stage_copy(factor, row)
        elif row not in axes and isinstance(factor.owner, kernel.ApplyOp) and draft.options.stage:
            draft.stage_copy(factor)
    return True


def _plan_few_rows(
    draft: CpuDraft, fold: kernel.FoldOp, weighted: kernel.ContractOp, row: str | None
) -> bool:
    """Too few rows to fill a vector, as in decoding: keys and values are read by vectors, once for all the
    rows.
    """
    outline, key, lanes = draft.outline, fold.axis.data, draft.lanes(weighted.named.dtype)
    products = [op for op in outline.reductions if isinstance(op, kernel.ContractOp)]
    heads = {}
    for op in products:
        loads = outline.loads_under(op.right) + ([] if op is weighted else outline.loads_under(op.left))
        own = op.named.axes.difference(outline.independent) if op is weighted else op.mentioned_axes()
        dense = (axis for axis in sorted(own) if all(load.stride(axis) in (0, 1) for load in loads))
        heads[op] = next(dense, None)
    if None in heads.values():
        return False
    height = min(HEIGHT, draft.size(row)) if row else 1
    width = (draft.target.vector_registers - 1) // (height + 1)
    draft.tiles = {key: digits(min(HEIGHT, width))} | ({row: digits(height)} if row else {})
    for op, head in heads.items():
        draft.tiles[str(head)] = draft.vectors(
            str(head), lanes, 1 << width.bit_length() - 1 if op is weighted else 1
        )
    draft.blocks[key] = BLOCK
    draft.parallel = list(outline.independent)
    for value in block_operands(fold):
        draft.staged[value] = {key: digits(vector=lanes)} if value.owner.parent_op() is fold else {}
    return True
