"""Rules that give a matrix product the form in which later passes serve it best."""

from __future__ import annotations

from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels
from tolk_mlir.passes.graph.editor import Editor, dtype_of, inputs_of, operator_of, shape_of, widens
from tolk_mlir.passes.graph.views import Element, resolve, space_of
from tolk_mlir.passes.precision.required import as_contraction


def absorb_casts(editor: Editor, op: tolk.ContractOp) -> SSAValue | None:
    """Factors that were both widened from one type are read in that type: the products are the same."""
    if dtype_of(op.left).is_narrow_float:
        return None
    sources = []
    for operand in op.operands:
        position, ranges = space_of(shape_of(operand))
        sources.append(resolve(Element(operand, position), ranges, widens))
    dtype = dtype_of(sources[0].value)
    if dtype is not dtype_of(sources[1].value) or dtype in (dtype_of(op.left), DType.BOOL):
        return None
    left, right = (
        editor.view(*source, shape_of(old)) for source, old in zip(sources, op.operands, strict=True)
    )
    return editor.contract(left, right, op.labels.data, op.tensor.dtype)


def find_contraction(editor: Editor, op: tolk.ReduceOp) -> SSAValue | None:
    """`(a[:, :, None] * b[None]).sum(1)` is `a @ b`, provided that each factor is reused along some axis."""
    dtype, shape = tolk.tensor_of(op.input)
    # A product of a narrow type is an edge that has to be rounded.
    if op.kind.data != "add" or operator_of(op.input) != "mul" or dtype.is_narrow_float:
        return None
    if not op.input.has_one_use():
        return None
    position, ranges = space_of(shape)
    factors = [resolve(Element(factor, position), ranges) for factor in inputs_of(op.input)]
    names = [tolk.coordinate(axis) for axis in range(len(shape))]
    summed = {names[axis] for axis in op.axes.data if shape[axis] != 1}
    left, right = (factor.variables.intersection(names) for factor in factors)
    if not (summed and summed <= left & right and left - right and right - left):
        return None
    kept = [name for axis, name in enumerate(names) if axis not in op.axes.data]
    # Axes that neither factor varies along are broadcast by the left one.
    labels = Labels(
        tuple(name for name in names if name in left or (name in kept and name not in right)),
        tuple(name for name in names if name in right),
        tuple(kept),
    )

    def compact(factor: Element, own: tuple[str, ...]) -> SSAValue:
        renamed: dict[str, Index] = dict(zip(own, tolk.coordinates(len(own)), strict=True))
        places = [place.substitute(renamed) for place in factor.position]
        return editor.view(factor.value, places, tuple(ranges.extents[name] for name in own))

    editor.location = as_contraction(op, factors[0].value, factors[1].value)
    return editor.contract(compact(factors[0], labels.left), compact(factors[1], labels.right), labels, dtype)
