"""Rules that find structure in dense constants, and that fold what is computed from constants alone.

A fold is exact, and makes no array of more than `LARGEST_FOLDED` elements. Math functions are left to run
time, because NumPy's last bit for them differs from machine to machine.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import numpy.typing as npt
from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Blob, Tensor
from tolk_mlir.interpreter.scalars import apply
from tolk_mlir.passes.graph.editor import Editor, dtype_of, inputs_of, operator_of, shape_of, splat_of
from tolk_mlir.passes.graph.iotas import index_of
from tolk_mlir.passes.graph.views import Element, resolve, space_of

Array = npt.NDArray[Any]

LARGEST_FOLDED = 4096
SMALLEST_MASK, LARGEST_MASK = 16, 2**26
_SAMPLE = 64
_EXACT = frozenset(
    "cast bitcast select eq ne lt le gt ge max min add sub mul neg abs floordiv mod fmod and or xor not "  # noqa: SIM905
    "shl shr popcount gcd div copysign nextafter floor ceil trunc rint sqrt".split()
)


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _scalar(element: Array, dtype: DType) -> Scalar | None:
    """The one element as a number, unless it is a NaN whose payload the text of a splat would lose."""
    element = element.reshape(())
    number = dtype.scalar(element)
    if isinstance(number, float) and math.isnan(number):
        plain = np.array(math.copysign(math.nan, number)).astype(dtype.numpy)
        return number if _bits(plain) == _bits(element) else None
    return number


def _dense(editor: Editor, array: Array, tensor: Tensor) -> SSAValue:
    return editor.make(tolk.DenseOp, (), tensor, contents=Blob(array))


def recognise(editor: Editor, op: tolk.DenseOp) -> SSAValue | None:
    """A dense constant as a splat, an iota or a band mask, if it is one."""
    array, tensor = op.array, tolk.tensor_of(op.result)
    bits = _bits(array)
    # Weights are told from all of these by a few elements, so they are never read through.
    variety = len(set(bits.reshape(-1)[:: max(bits.size // _SAMPLE - 1, 1)].tolist()))
    if variety == 1 and (bits == bits.flat[0]).all():
        number = _scalar(array.reshape(-1)[:1], tensor.dtype)
        return None if number is None else editor.constant(number, tensor)
    if tensor.dtype.is_integer and (sequence := _affine(array)) is not None:
        return editor.cast(editor.iota(sequence, tensor.shape), tensor.dtype)
    return _band(editor, array, tensor) if variety <= 2 and array.size >= SMALLEST_MASK else None


def _affine(array: Array) -> Index | None:
    first = int(array.flat[0])
    origin = (0,) * array.ndim
    steps = [
        int(array[(*origin[:axis], 1, *origin[axis + 1 :])]) - first if extent > 1 else 0
        for axis, extent in enumerate(array.shape)
    ]
    spans = [step * (extent - 1) for step, extent in zip(steps, array.shape, strict=True)]
    if first + sum(spans) != int(array.flat[-1]) or abs(first) + sum(map(abs, spans)) >= 2**62:
        return None
    places = tolk.coordinates(array.ndim)
    value = sum((place * step for place, step in zip(places, steps, strict=True)), Index.of(first))
    return value if (_evaluate(value, array.shape) == array).all() else None


def _evaluate(value: Index, shape: Sequence[int]) -> Array:
    grid = np.indices(shape, np.int64, sparse=True)
    return np.broadcast_to(value.evaluate({tolk.coordinate(a): g for a, g in enumerate(grid)}), shape)


def _band(editor: Editor, array: Array, tensor: Tensor) -> SSAValue | None:
    """A constant that has one value on a run of diagonals, or of one axis, and another everywhere else."""
    bits, varying = _bits(array), []
    for axis in range(array.ndim):
        first = bits[(slice(None),) * axis + (slice(1),)]
        if (bits == first).all():
            bits = first
        else:
            varying.append(tolk.coordinates(array.ndim)[axis])
    bits = bits.squeeze()
    if bits.ndim == 1:
        line, place = bits, varying[0]
    elif bits.ndim == 2 and (bits[1:, 1:] == bits[:-1, :-1]).all():
        # Counted from the bottom left corner.
        line, place = np.concatenate([bits[:0:-1, 0], bits[0]]), varying[1] - varying[0] + (len(bits) - 1)
    else:
        return None
    edges = (np.flatnonzero(line[1:] != line[:-1]) + 1).tolist()
    if len(edges) > 2 or (len(edges) == 2 and line[0] != line[-1]):
        return None
    outside, inside = (_scalar(line[at].view(array.dtype), tensor.dtype) for at in (0, edges[0]))
    if outside is None or inside is None:
        return None

    def compare(name: str, edge: int) -> SSAValue:
        left = varying[-1]
        sides = (editor.iota(side, tensor.shape) for side in (left, left - place + edge))
        return editor.apply(name, *sides)

    if len(edges) == 1 and not inside > outside:
        # As is usual for a mask, the condition holds at the greater value: true, 1, or 0 beside -inf.
        tests, inside, outside = [compare("le", edges[0] - 1)], outside, inside
    else:
        tests = [compare("ge", edges[0]), *(compare("le", edge - 1) for edge in edges[1:])]
    condition = reduce(lambda both, test: editor.apply("and", both, test), tests)
    return editor.apply("select", condition, editor.constant(inside, tensor), outside)


def fold_scatter(editor: Editor, op: tolk.ScatterOp) -> SSAValue | None:
    """`x[..., mask] = number`, which arrives as a list of places, is a select if they make up a band."""
    number, shape, picked = splat_of(op.updates), op.tensor.shape, shape_of(op.indices[0])
    if op.kind.data != "set" or number is None:
        return None
    position, ranges = space_of(picked)
    listed: dict[int, Element] = {}
    whole: list[str] = []
    for axis, index in enumerate(op.indices):
        element, place = resolve(Element(index, position), ranges), index_of(index)
        if isinstance(element.value.owner, tolk.DenseOp) and shape[axis].is_constant:
            listed[axis] = element
        elif place is not None and place.atom in ranges.extents and ranges.extents[place.atom] == shape[axis]:
            whole.append(str(place))
        elif place != 0 or shape[axis] != 1:
            return None
    free = {name: extent for name, extent in ranges.extents.items() if name not in whole}
    extents = [int(shape[axis]) if axis in listed else 1 for axis in range(len(shape))]
    if not listed or len(set(whole)) < len(whole) or math.prod(extents) > LARGEST_MASK:
        return None
    if not all(e.is_constant for e in free.values()) or any(
        e.variables - free.keys() for e in listed.values()
    ):
        return None
    grid = dict(zip(free, np.indices([int(extent) for extent in free.values()], sparse=True), strict=True))
    places: list[Any] = [0] * len(shape)
    for axis, (value, at) in listed.items():
        assert isinstance(value.owner, tolk.DenseOp)
        places[axis] = value.owner.array[tuple(place.evaluate(grid) for place in at)]
        if not -extents[axis] <= places[axis].min() <= places[axis].max() < extents[axis]:
            return None
    mask = np.zeros(extents, bool)
    mask[tuple(places)] = True
    condition = _band(editor, mask, Tensor(DType.BOOL, shape))
    return None if condition is None else editor.apply("select", condition, number, op.base)


def _known(value: SSAValue) -> Array | None:
    owner = value.owner
    if isinstance(owner, tolk.ConstantOp):
        return np.array([owner.scalar], owner.tensor.dtype.numpy)
    if isinstance(owner, tolk.DenseOp) and owner.array.size <= LARGEST_FOLDED:
        return owner.array.reshape(-1)
    return None


def _compute(op: tolk.ElementwiseOp, arrays: Sequence[Array]) -> Array | None:
    name, dtype = op.OPERATOR.name, op.tensor.dtype
    if name not in _EXACT:
        return None
    if name == "cast" and dtype.is_integer and dtype_of(op.operands[0]).is_float:
        # What a float that is out of range becomes is the machine's business.
        wide = arrays[0].astype(np.float64)
        if not ((wide >= dtype.lowest) & (wide < dtype.highest)).all():
            return None
    with np.errstate(all="ignore"):
        return apply(name, np.broadcast_arrays(*arrays), dtype)


def fold_elementwise(editor: Editor, op: tolk.ElementwiseOp) -> SSAValue | None:
    arrays = []
    for operand in op.operands:
        if (array := _known(operand)) is None:
            return None
        arrays.append(array)
    result = _compute(op, arrays)
    if result is None:
        return None
    if result.size > 1:
        return _dense(editor, result, op.tensor)
    number = _scalar(result, op.tensor.dtype)
    return None if number is None else editor.constant(number, op.tensor)


def choice_of(value: SSAValue) -> tuple[SSAValue, Scalar, Scalar] | None:
    """The condition and the two numbers, if `value` is one number or another by some condition."""
    name, inputs = operator_of(value), inputs_of(value)
    if name == "cast" and dtype_of(inputs[0]) is DType.BOOL:
        return inputs[0], 1, 0
    if name == "select" and (yes := splat_of(inputs[1])) is not None:
        return None if (no := splat_of(inputs[2])) is None else (inputs[0], yes, no)
    return None


def fold_choice(editor: Editor, op: tolk.ElementwiseOp) -> SSAValue | None:
    """Arithmetic on a mask is done on its two values: `(1 - mask) * -1e9` is still a select on `mask`."""
    varying = [operand for operand in op.operands if splat_of(operand) is None]
    if len(varying) != 1 or (choice := choice_of(varying[0])) is None:
        return None
    pairs = [choice[1:] if each is varying[0] else [splat_of(each)] * 2 for each in op.operands]
    result = _compute(op, [np.array(p, dtype_of(o).numpy) for p, o in zip(pairs, op.operands, strict=True)])
    if result is None:
        return None
    yes, no = _scalar(result[:1], op.tensor.dtype), _scalar(result[1:], op.tensor.dtype)
    if yes is None or no is None:
        return None
    return editor.apply("select", choice[0], editor.constant(yes, op.tensor), no)


def fold_view(editor: Editor, op: tolk.ViewOp) -> SSAValue | None:
    if (number := splat_of(op.input)) is not None:
        return editor.constant(number, op.tensor)
    if choice := choice_of(op.input):
        (condition,) = editor.copy(op, [choice[0]], Tensor(DType.BOOL, op.tensor.shape))
        if operator_of(op.input) == "cast":
            return editor.cast(condition, op.tensor.dtype)
        return editor.apply("select", condition, editor.constant(choice[1], op.tensor), choice[2])
    source = op.input.owner
    if not isinstance(source, tolk.DenseOp) or not op.tensor.size.is_constant:
        return None
    if not int(op.tensor.size) <= source.array.size <= LARGEST_FOLDED:
        return None
    if not all(size.is_constant for size in op.sizes()):
        return None
    shape = [int(extent) for extent in op.tensor.shape]
    places = tuple(_evaluate(place, shape) for place in op.source(*space_of(op.tensor.shape)))
    if any(p.min() < 0 or p.max() >= extent for p, extent in zip(places, source.array.shape, strict=True)):
        return None
    return _dense(editor, source.array[places], op.tensor)
