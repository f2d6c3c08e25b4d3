"""Copy the factors of a convolution with their channels last, so that its sum runs along memory.

        y[o, h, w] = sum x[c, h + r, w + s] * f[o, c, r, s]
    ->  y[o, h, w] = sum x'[h + r, w + s, c] * f'[o, r, s, c]

A window's elements are then whole, aligned pieces that an asynchronous copy can take. Otherwise each is
gathered alone, and once for every window that it lies in. Padding makes a copy anyway, which this one joins.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.boxes import CHUNK
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, estimate, product
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels
from tolk_mlir.dialects.tolk.reductions import label_extents
from tolk_mlir.passes.graph.editor import Editor, dtype_of, functions_of, shape_of
from tolk_mlir.passes.graph.views import Element, resolve, space_of

_LEAST_USES = 32
"""Of each element of either factor, by the other's own axes. With fewer, a copy costs more than it saves."""


@dataclass(frozen=True)
class ArrangeWindowsPass(ModulePass):
    """Lay the factors of a convolution on tensor cores out with their channels last."""

    name = "tolk-arrange-windows"

    allow_tf32: bool = False
    """Whether f32 products are on tensor cores too."""
    least_products: int = 1 << 24
    """A smaller convolution takes about as long as the further launches would."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op):
            editor = Editor(function)
            for each in editor.sweep():
                if isinstance(each, tolk.ContractOp) and self._is_worth_it(each):
                    _arrange(editor, each, 0) or _arrange(editor, each, 1)

    def _is_worth_it(self, op: tolk.ContractOp) -> bool:
        labels, dtype = op.labels.data, dtype_of(op.left)
        extents = label_extents(labels, op.left, op.right)
        own = (set(labels.left) - set(labels.right), set(labels.right) - set(labels.left))
        return (
            (dtype.itemsize < 4 or (dtype is DType.F32 and self.allow_tf32))
            and len(labels.summed) > 1
            and all(estimate(product(extents[label] for label in side)) >= _LEAST_USES for side in own)
            and estimate(product(extents.values())) >= self.least_products
        )


def _permuted(editor: Editor, value: SSAValue, order: Sequence[int]) -> SSAValue:
    shape, places = shape_of(value), tolk.coordinates(len(order))
    position = [places[order.index(axis)] for axis in range(len(order))]
    return editor.view(value, position, tuple(shape[axis] for axis in order))


def _arrange(editor: Editor, op: tolk.ContractOp, side: int) -> bool:
    """Returns whether that side is a window over channels."""
    labels, factors = op.labels.data, list(op.operands)
    shape = shape_of(factors[side])
    position, ranges = space_of(shape)
    source, at = resolve(Element(factors[side], position), ranges)
    places = dict(zip(labels[side], position, strict=True))
    sliding = {
        name
        for place, extent in zip(at, shape_of(source), strict=True)
        if estimate(product(ranges.extents.get(each, ONE) for each in place.variables)) > estimate(extent)
        for name in place.variables
    }
    taps = [label for label in labels.summed if places[label].variables & sliding]
    channels = [label for label in labels.summed if places[label] != 0 and label not in taps]
    if not taps or len(channels) != 1:
        return False
    # In a grouped convolution, the group is part of the channel's number.
    holding = [axis for axis, place in enumerate(at) if place.variables & places[channels[0]].variables]
    if len(holding) != 1 or shape[labels[side].index(channels[0])] * dtype_of(source).itemsize % CHUNK != 0:
        return False
    order = sorted(range(len(at)), key=holding.__contains__)
    copy = editor.materialize(_permuted(editor, source, order))
    factors[side] = editor.view(copy, [at[axis] for axis in order], shape)

    rank = [*taps, *channels]
    names = [
        sorted(each, key=lambda label: rank.index(label) if label in rank else -1) for each in labels[:2]
    ]
    for place, (old, new) in enumerate(zip(labels[:2], names, strict=True)):
        factors[place] = _permuted(editor, factors[place], [*map(old.index, new)])
    factors[1 - side] = editor.materialize(factors[1 - side])
    arranged = Labels(tuple(names[0]), tuple(names[1]), labels.result)
    editor.replace(op, editor.contract(factors[0], factors[1], arranged, op.tensor.dtype))
    return True
