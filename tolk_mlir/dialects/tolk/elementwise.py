"""Constants, and an op for each scalar operator: `tolk.add`, `tolk.exp`, `tolk.select`, `tolk.cast`, ..."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

from xdsl.irdl import irdl_op_definition, prop_def, var_operand_def

from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.index import Index
from tolk_mlir.algebra.operators import OPERATORS, Operator
from tolk_mlir.dialects.attributes import IndexAttr, ScalarAttr, TensorType
from tolk_mlir.dialects.functions import DenseBase, require_scalar, tensor_of
from tolk_mlir.dialects.syntax import require
from tolk_mlir.dialects.tolk.base import GraphOp


@irdl_op_definition
class ConstantOp(GraphOp):
    """A tensor with one value throughout: `tolk.constant -inf : f32[n, 4]`."""

    name = "tolk.constant"
    SYNTAX = "$value : types"
    value = prop_def(ScalarAttr)

    @property
    def scalar(self) -> Scalar:
        return self.tensor.dtype.scalar(self.value.number)

    def verify_(self) -> None:
        require_scalar(self.value, self.tensor.dtype)


@irdl_op_definition
class DenseOp(DenseBase):
    """A tensor given by its bytes: `tolk.dense "0x0102" : i8[2]`."""

    name = "tolk.dense"


@irdl_op_definition
class IotaOp(GraphOp):
    """Each element is an index expression of its coordinates and the symbols: `tolk.iota n - d0 : i64[n]`."""

    name = "tolk.iota"
    SYNTAX = "$value : types"
    value = prop_def(IndexAttr)

    def sizes(self) -> Iterable[Index]:
        return self.symbols_in([self.value.data])

    def verify_(self) -> None:
        self.require_result(DType.I64, self.tensor.shape)


class ElementwiseOp(GraphOp):
    OPERATOR: ClassVar[Operator]
    SYNTAX = "%* : types"
    inputs = var_operand_def(TensorType)

    def verify_(self) -> None:
        inputs = [tensor_of(operand) for operand in self.operands]
        result = self.tensor
        misuse = self.OPERATOR.misuse([tensor.dtype for tensor in inputs], result.dtype)
        require(misuse is None, misuse or "")
        for tensor in inputs:
            if tensor.shape != result.shape:
                require(False, f"the operand {tensor} and the result {result} differ in shape")


ELEMENTWISE: dict[str, type[ElementwiseOp]] = {
    name: irdl_op_definition(
        type(f"{name.capitalize()}Op", (ElementwiseOp,), {"name": f"tolk.{name}", "OPERATOR": operator})
    )
    for name, operator in OPERATORS.items()
}
"""The op class of each operator, by the operator's name."""
