"""Multiply 16-bit activations by a stored weight in 16 bits, which a tensor core takes, and not in f32.

    contract(cast(x: bf16): f32, codes: f32)   ->   contract(x, cast(codes): bf16)

No product changes. Where the weight has more digits than bf16 holds, it becomes the sum of two parts that
each fit, and the contraction sums over those too. Both parts have the weight's sign, and neither is zero
unless the weight is, so that an infinite activation gives what it did.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.formats import DIGITS, FORMATS
from tolk_mlir.algebra.index import Index, product
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels, Tensor
from tolk_mlir.dialects.tolk.reductions import label_extents
from tolk_mlir.passes.fusion.decoding import sums_one_group
from tolk_mlir.passes.graph.editor import Editor, dtype_of, functions_of, inputs_of, operator_of, shape_of
from tolk_mlir.passes.precision.required import state_apart


@dataclass(frozen=True)
class NarrowFactorsPass(ModulePass):
    """Give a product with a stored weight the 16-bit type of its activations."""

    name = "tolk-narrow-factors"

    least_rows: int = 2
    """With fewer, plain arithmetic keeps up with memory."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op):
            editor = Editor(function)
            for each in editor.sweep():
                if isinstance(each, tolk.ContractOp) and each.right_format.data in FORMATS:
                    self._narrow(editor, each)

    def _narrow(self, editor: Editor, op: tolk.ContractOp) -> None:
        form, labels, before = FORMATS[op.right_format.data], op.labels.data, op.prev_op
        extents = label_extents(labels, op.left, op.right)
        rows = product(extents[label] for label in labels.left if label not in labels.right)
        if dtype_of(op.left) is not DType.F32 or (rows.is_constant and int(rows) < self.least_rows):
            return
        if (left := _before_widening(editor, op.left)) is None:
            return
        dtype, right = dtype_of(left), op.right
        # Codes alone fit either type, unless they are of the other one.
        bare = sums_one_group(op) or not form.is_grouped
        if bare and form.element in (dtype.value, "int4", "e2m1", "i8", "e4m3", "e5m2"):
            right = editor.cast(right, dtype)
        elif dtype is DType.BF16 and form.digits <= 2 * DIGITS[dtype] and form.is_grouped:
            part = next(name for n in range(len(extents) + 1) if (name := f"part{n or ''}") not in extents)
            left, right = _twice(editor, left), _parts(editor, right)
            labels = Labels((part, *labels.left), (part, *labels.right), labels.result)
        else:
            return
        state_apart(op, before)
        editor.replace(op, editor.contract(left, right, labels, op.tensor.dtype))


def _before_widening(editor: Editor, value: SSAValue) -> SSAValue | None:
    """`value` in the 16-bit type that it was widened from, if it was."""
    op = value.owner
    if operator_of(value) == "cast":
        (source,) = inputs_of(value)
        return source if dtype_of(source) in DIGITS else None
    if isinstance(op, tolk.ReshapeOp | tolk.MaterializeOp | tolk.ViewOp):
        narrow = _before_widening(editor, op.input)
        return narrow and editor.copy(op, [narrow], Tensor(dtype_of(narrow), shape_of(value)))[0]
    return None


def _twice(editor: Editor, value: SSAValue) -> SSAValue:
    shape = (Index.of(2), *shape_of(value))
    return editor.view(value, tolk.coordinates(len(shape))[1:], shape)


def _parts(editor: Editor, value: SSAValue) -> SSAValue:
    """Along a new first axis, the next bf16 towards zero and the rest."""
    bits = editor.apply("bitcast", value, dtype=DType.I32)
    below = editor.apply(
        "bitcast", editor.apply("and", editor.apply("sub", bits, 1), -1 << 16), dtype=DType.F32
    )
    high = editor.apply("select", editor.apply("eq", value, 0.0), value, below)
    parts = [
        _twice(editor, editor.cast(each, DType.BF16)) for each in (high, editor.apply("sub", value, high))
    ]
    number = editor.iota(tolk.coordinates(1)[0], shape_of(parts[0]))
    return editor.apply("select", editor.apply("eq", number, 0), *parts)
