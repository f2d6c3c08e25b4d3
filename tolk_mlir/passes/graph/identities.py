"""Rules that drop an op, or swap it for a cheaper one, with the same bits in every element.

So `x * 1` goes, while `x * 0` and, for floats, `x + 0` stay: they would change NaN and `-0.0`.
"""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.operators import REDUCTIONS, identity
from tolk_mlir.dialects import tolk
from tolk_mlir.passes.graph.editor import Editor, dtype_of, inputs_of, operator_of, shape_of, splat_of, widens

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}


def neutral(kind: str, dtype: DType) -> Scalar:
    """The number that changes nothing when combined with: the identity, but `-0.0` for a sum of floats."""
    return -0.0 if kind == "add" and dtype.is_float else identity(kind, dtype)


def _is(value: SSAValue, number: Scalar) -> bool:
    found = splat_of(value)
    return found is not None and found == number and math.copysign(1, found) == math.copysign(1, number)


def simplify_view(editor: Editor, op: tolk.ViewOp) -> SSAValue | None:
    shape, inner = op.tensor.shape, op.input.owner
    if isinstance(op, tolk.PermuteOp):
        order = op.order.data
        if isinstance(inner, tolk.PermuteOp):
            order = tuple(inner.order.data[axis] for axis in order)
            return editor.make(tolk.PermuteOp, [inner.input], op.tensor, order=order)
        return op.input if list(order) == sorted(order) else None
    if isinstance(op, tolk.ReshapeOp | tolk.BroadcastOp):
        if type(inner) is type(op):
            return editor.copy(op, inputs_of(op.input), op.tensor)[0]
        return op.input if shape == op.input_shape else None
    if isinstance(op, tolk.SliceOp):
        whole = all(start == 0 for start in op.starts.data) and all(step == 1 for step in op.steps.data)
    else:
        whole = isinstance(op, tolk.ReindexOp) and op.position.data == tolk.coordinates(len(shape))
    return op.input if whole and shape == op.input_shape else None


def simplify_pad(editor: Editor, op: tolk.PadOp) -> SSAValue | None:
    if op.tensor.shape == shape_of(op.input):
        return op.input
    return editor.constant(op.scalar, op.tensor) if _is(op.input, op.scalar) else None


def simplify_concatenate(editor: Editor, op: tolk.ConcatenateOp) -> SSAValue | None:
    return op.operands[0] if len(op.operands) == 1 else None


def simplify_insert(editor: Editor, op: tolk.InsertOp) -> SSAValue | None:
    covers = shape_of(op.updates) == op.tensor.shape and all(step == 1 for step in op.steps.data)
    return op.updates if covers else None


def simplify_reduce(editor: Editor, op: tolk.ReduceOp) -> SSAValue | None:
    if any(shape_of(op.input)[axis] != 1 for axis in op.axes.data):
        return None
    value = editor.reshape(op.input, op.tensor.shape)
    # A sum starts from 0.0, which takes the sign off a lone -0.0.
    return editor.apply("add", value, 0.0) if op.kind.data == "add" else value


def simplify_elementwise(editor: Editor, op: tolk.ElementwiseOp) -> SSAValue | None:
    name, dtype, first, last = op.OPERATOR.name, op.tensor.dtype, op.operands[0], op.operands[-1]
    if name in ("cast", "bitcast") and dtype_of(first) is dtype:
        return first
    if name == "cast" and operator_of(first) == "cast":
        (source,) = inputs_of(first)
        return editor.cast(source, dtype) if widens(dtype_of(source), dtype_of(first)) else None
    if name == "select":
        return _simplify_select(editor, *op.operands)
    if name in ("not", "neg") and operator_of(first) == name:
        return inputs_of(first)[0]
    if name == "not" and (opposite := _OPPOSITES.get(operator_of(first) or "")):
        sides = inputs_of(first)
        return None if dtype_of(sides[0]).is_float else editor.apply(opposite, *sides)
    if name in REDUCTIONS and _is(first, neutral(name, dtype)):
        return last
    if op.OPERATOR.arity != 2 or (number := splat_of(last)) is None:
        return None
    if (name in REDUCTIONS and _is(last, neutral(name, dtype))) or (name == "sub" and _is(last, 0)):
        return first
    if name in ("eq", "ne") and dtype_of(first) is DType.BOOL:
        return first if number == (name == "eq") else editor.apply("not", first)
    if name == "pow" and number == 2:
        return editor.apply("mul", first, first)
    if name == "div" and abs(math.frexp(number)[0]) == 0.5:
        inverse = 1 / number
        exact = math.isfinite(inverse) and dtype.scalar(inverse) == inverse
        return editor.apply("mul", first, inverse) if exact else None
    return None


def _simplify_select(editor: Editor, condition: SSAValue, yes: SSAValue, no: SSAValue) -> SSAValue | None:
    if yes is no or splat_of(condition) is not None:
        return yes if splat_of(condition) else no
    if operator_of(condition) == "not":
        return editor.apply("select", inputs_of(condition)[0], no, yes)
    if dtype_of(yes) is DType.BOOL and splat_of(yes) is not None and splat_of(no) is not None:
        return condition if splat_of(yes) else editor.apply("not", condition)
    return None
