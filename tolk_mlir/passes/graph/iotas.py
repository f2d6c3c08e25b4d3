"""Rules that keep integer arithmetic on coordinates in the index algebra, where masks and bounds are proved.

    (iota d0) * 2 + (iota d1)  ->  iota 2*d0 + d1

An iota of a narrower type is a cast of an `i64` one. Nothing is folded that could wrap in its own type.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index, Shape, maximum, minimum
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.passes.graph.editor import Editor, dtype_of, inputs_of, operator_of, shape_of, splat_of
from tolk_mlir.passes.graph.views import space_of

_LARGEST_SIZE = 2**48
"""No symbol exceeds the address space."""
_LARGEST_VALUE = 2**62
_LONGEST_TEXT = 200
"""Repeated squaring or division would otherwise grow an expression exponentially."""

_ARITHMETIC: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": minimum,
    "max": maximum,
    "cast": lambda value: value,
}
_MARGINS: dict[str, Callable[[Index, Index], Index]] = {
    "lt": lambda left, right: right - left - 1,
    "le": lambda left, right: right - left,
    "gt": lambda left, right: left - right - 1,
    "ge": lambda left, right: left - right,
}
"""What is non-negative just when the comparison holds."""


def _fits(value: Index, tensor: Tensor) -> bool:
    _, ranges = space_of(tensor.shape)
    for symbol in value.variables.union(*(extent.variables for extent in tensor.shape)):
        ranges.extents.setdefault(symbol, Index.of(_LARGEST_SIZE))
    low, high = ranges.interval(value)
    return max(tensor.dtype.lowest, -_LARGEST_VALUE) <= low and high <= min(
        tensor.dtype.highest, _LARGEST_VALUE
    )


def index_of(value: SSAValue) -> Index | None:
    """The expression that an integer tensor equals, if it is a splat or an iota."""
    if not dtype_of(value).is_integer:
        return None
    if (number := splat_of(value)) is not None:
        return Index.of(int(number)) if abs(number) <= _LARGEST_VALUE else None
    source = inputs_of(value)[0].owner if operator_of(value) == "cast" else value.owner
    if isinstance(source, tolk.IotaOp) and _fits(source.value.data, tolk.tensor_of(value)):
        return source.value.data
    return None


def _build(editor: Editor, value: Index, tensor: Tensor) -> SSAValue | None:
    if len(str(value)) > _LONGEST_TEXT or not _fits(value, tensor):
        return None
    return editor.cast(editor.iota(value, tensor.shape), tensor.dtype)


def normalise(editor: Editor, op: tolk.IotaOp) -> SSAValue | None:
    position, ranges = space_of(op.tensor.shape)
    value = ranges.simplify(op.at(op.value.data, position))
    if value.is_constant:
        return editor.constant(value.offset, op.tensor)
    return None if value == op.value.data else editor.iota(value, op.tensor.shape)


def fold_view(editor: Editor, op: tolk.ViewOp) -> SSAValue | None:
    if (value := index_of(op.input)) is None:
        return None
    return _build(editor, op.at(value, op.source(*space_of(op.tensor.shape))), op.tensor)


def fold_elementwise(editor: Editor, op: tolk.ElementwiseOp) -> SSAValue | None:
    name, values = op.OPERATOR.name, []
    if name not in _ARITHMETIC and not op.OPERATOR.compares:
        return None
    for operand in op.operands:
        if (value := index_of(operand)) is None:
            return None
        values.append(value)
    if op.OPERATOR.compares:
        return _compare(editor, op, *values)
    if name == "cast" and not (op.tensor.dtype.is_integer and operator_of(op.operands[0]) == "cast"):
        return None
    if name in ("floordiv", "mod"):
        _, ranges = space_of(op.tensor.shape)
        if not (ranges.nonnegative(values[0]) and values[1].is_constant and values[1].offset > 0):
            return None
    return _build(editor, _ARITHMETIC[name](*values), op.tensor)


def _compare(editor: Editor, op: tolk.ElementwiseOp, left: Index, right: Index) -> SSAValue | None:
    name, shape = op.OPERATOR.name, op.tensor.shape
    if name in _MARGINS:
        _, ranges = space_of(shape)
        margin = _MARGINS[name](left, right)
        if (holds := ranges.nonnegative(margin)) or ranges.nonnegative(-margin - 1):
            return editor.constant(holds, op.tensor)
    if dtype_of(op.operands[0]) is DType.I64:
        return None
    return editor.apply(name, editor.iota(left, shape), editor.iota(right, shape))


def fold_gather(editor: Editor, op: tolk.GatherOp) -> SSAValue | None:
    """A gather whose indices are iotas, proved to be in range, is a view."""
    picked: Shape = shape_of(op.indices[0])
    _, ranges = space_of(picked)
    position = []
    for index, extent in zip(op.indices, shape_of(op.input), strict=False):
        place = index_of(index)
        if place is None or not ranges.inside(place, extent):
            return None
        position.append(place)
    position += tolk.coordinates(len(op.tensor.shape))[len(picked) :]
    return editor.view(op.input, position, op.tensor.shape)
