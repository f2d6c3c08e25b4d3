"""Scan a long axis in blocks, so that there are enough rows to run in parallel.

    scan(x[n])  ->  local = scan(x[n / 64, 64]);  before = scan(local[:, -1]), shifted by one;  before + local

The total of a block is the last element of its own scan, so a running sum of non-negative numbers never falls
from one block to the next while `before` is scanned in one piece.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import ONE, ZERO, Index, ceil_div, product
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.passes.graph.editor import Editor, functions_of
from tolk_mlir.passes.graph.identities import neutral
from tolk_mlir.targets import get_target


class _Blocking(NamedTuple):
    enough: int
    """Rows at which a scan is left alone."""
    shortest: int
    block: int
    symbolic_levels: int
    """How many times an axis of unknown length is blocked."""


_BLOCKINGS = {
    "cpu": _Blocking(enough=4, shortest=1 << 16, block=2048, symbolic_levels=0),
    "nvptx": _Blocking(enough=128, shortest=1 << 14, block=2048, symbolic_levels=1),
}


def _worth_blocking(tensor: Tensor, blocking: _Blocking, level: int) -> bool:
    rows, length = product(tensor.shape[:-1]), tensor.shape[-1]
    if not rows.is_constant or not 0 < int(rows) < blocking.enough:
        return False
    return int(length) >= blocking.shortest if length.is_constant else level < blocking.symbolic_levels


def _block(length: Index, usual: int) -> Index:
    """A block near the usual size that divides the length, if there is one, so that nothing is masked."""
    exact = [size for size in range(usual // 2, 2 * usual + 1) if length.divisor % size == 0]
    return Index.of(min(exact, key=lambda size: abs(size - usual), default=usual))


def _scan(editor: Editor, kind: str, value: SSAValue, blocking: _Blocking, level: int) -> SSAValue:
    tensor = tolk.tensor_of(value)
    if not _worth_blocking(tensor, blocking, level):
        return editor.make(tolk.ScanOp, [value], tensor, kind=kind)
    dtype, (*rows, length) = tensor
    fill, block = neutral(kind, dtype), _block(length, blocking.block)
    count = ceil_div(length, block)
    blocks = editor.split_axis(value, len(rows), count, block, fill)
    local = editor.make(tolk.ScanOp, [blocks], tolk.tensor_of(blocks), kind=kind)
    *row, place = tolk.coordinates(len(tensor.shape))
    totals = editor.view(local, [*row, place, block - 1], (*rows, count))
    running = _scan(editor, kind, totals, blocking, level + 1)
    shifted = Tensor(dtype, (*rows, count + 1))
    before = editor.make(tolk.PadOp, [running], shifted, before=(*[ZERO] * len(rows), ONE), value=fill)
    whole = (*rows, count, block)
    combined = editor.apply(kind, editor.view(before, [*row, place], whole), local)
    return editor.view(combined, [*row, place // block, place % block], tensor.shape)


@dataclass(frozen=True)
class SplitScansPass(ModulePass):
    name = "tolk-split-scans"

    target: str = "host"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        blocking = _BLOCKINGS[get_target(self.target).family]
        for function in functions_of(op):
            editor = Editor(function)
            for scan in editor.sweep():
                if not isinstance(scan, tolk.ScanOp) or not _worth_blocking(scan.tensor, blocking, 0):
                    continue
                kind, dtype = scan.kind.data, scan.tensor.dtype
                # A block's product can overflow where the running product is 0.
                if kind != "mul" or not dtype.is_float:
                    result = _scan(editor, kind, editor.cast(scan.input, dtype.computed_as), blocking, 0)
                    editor.replace(scan, editor.cast(result, dtype))
