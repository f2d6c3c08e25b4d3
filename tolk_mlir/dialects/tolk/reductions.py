"""Ops whose every result depends on a whole axis of the input."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.parser import AttrParser
from xdsl.traits import Pure

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.formats import FORMATS
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects.attributes import (
    IntegersAttr,
    Labels,
    LabelsAttr,
    Tensor,
    TensorType,
    TextAttr,
    WordAttr,
)
from tolk_mlir.dialects.functions import require_product, require_reduction, tensor_of
from tolk_mlir.dialects.syntax import SyntaxOp, require
from tolk_mlir.dialects.tolk.base import GraphOp


@irdl_op_definition
class ReduceOp(GraphOp):
    """`tolk.reduce max %x over [1]` drops the axes. Over no elements it gives the operator's identity."""

    name = "tolk.reduce"
    SYNTAX = "$kind % over $axes : types"
    kind = prop_def(WordAttr)
    input = operand_def(TensorType)
    axes = prop_def(IntegersAttr)

    def verify_(self) -> None:
        dtype, shape = tensor_of(self.input)
        require_reduction(self.kind.data, dtype)
        axes = self.axes.data
        require(list(axes) == sorted(set(axes) & set(range(len(shape)))), "expected distinct axes, in order")
        self.require_result(dtype, tuple(extent for axis, extent in enumerate(shape) if axis not in axes))


def label_extents(labels: Labels, left: SSAValue, right: SSAValue) -> dict[str, Index]:
    """The extent of each label. Fails verification if they do not describe the operands."""
    extents: dict[str, Index] = {}
    for names, tensor in ((labels.left, tensor_of(left)), (labels.right, tensor_of(right))):
        require(
            len(set(names)) == len(names) == len(tensor.shape), f"{tensor} needs a distinct label per axis"
        )
        for name, extent in zip(names, tensor.shape, strict=True):
            require(extents.setdefault(name, extent) == extent, f"'{name}' is {extents[name]} and {extent}")
    require(len(set(labels.result)) == len(labels.result), "the result repeats a label")
    for name in (*extents, *labels.result):
        require(sum(name in names for names in labels) >= 2, f"'{name}' appears only once")
    return extents


@irdl_attr_definition
class FormatAttr(TextAttr[str]):
    name = "tolk.format"
    DEFAULT = None

    @classmethod
    def read(cls, parser: AttrParser) -> str:
        name = parser.parse_str_literal()
        if name not in FORMATS:
            parser.raise_error(f"expected one of the formats {', '.join(FORMATS)}")
        return name

    def write(self) -> str:
        return f'"{self.data}"'


@irdl_op_definition
class ContractOp(GraphOp):
    """`tolk.contract %a, %b as (m, k), (k, n) -> (m, n)`. Products are formed and summed in the result's
    dtype.

    `right "int4/g32"` says that the ops which make that factor decode this format. It changes no value.
    """

    name = "tolk.contract"
    SYNTAX = "% , % as $labels {left $left_format} {right $right_format} : types"
    left_format = prop_def(FormatAttr)
    right_format = prop_def(FormatAttr)
    left = operand_def(TensorType)
    right = operand_def(TensorType)
    labels = prop_def(LabelsAttr)

    def verify_(self) -> None:
        extents = label_extents(self.labels.data, self.left, self.right)
        require_product(tensor_of(self.left).dtype, tensor_of(self.right).dtype, self.tensor.dtype)
        self.require_result(self.tensor.dtype, tuple(extents[name] for name in self.labels.data.result))


@irdl_op_definition
class OnlineContractOp(SyntaxOp):
    """The three reductions of a softmax and its product with `values`, over one label, to be made in one
    pass.

    With `weights = exp(scores - maximum)`, `total` is their sum and `weighted` their contraction with
    `values`, for which they are rounded to the dtype of `values`. `maximum` and `total` have the labels of
    `scores` but the summed one, and all three have its dtype.
    """

    name = "tolk.online_contract"
    SYNTAX = "% , % as $labels : types"
    scores = operand_def(TensorType)
    values = operand_def(TensorType)
    labels = prop_def(LabelsAttr)
    maximum = result_def(TensorType)
    total = result_def(TensorType)
    weighted = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        labels = self.labels.data
        extents = label_extents(labels, self.scores, self.values)
        require(len(labels.summed) == 1, "exactly one label must be summed")
        dtype, values = tensor_of(self.scores).dtype, tensor_of(self.values).dtype
        require(dtype.is_float, f"scores cannot be {dtype}")
        require_product(values, values, dtype)
        rows = Tensor(dtype, tuple(extents[name] for name in labels.left if name in labels.result))
        expected = [rows, rows, Tensor(dtype, tuple(extents[name] for name in labels.result))]
        require(
            list(map(tensor_of, self.results)) == expected, f"the results are {', '.join(map(str, expected))}"
        )


@irdl_op_definition
class ScanOp(GraphOp):
    """The running reduction along the last axis, each element included."""

    name = "tolk.scan"
    SYNTAX = "$kind % : types"
    kind = prop_def(WordAttr)
    input = operand_def(TensorType)

    def verify_(self) -> None:
        dtype, shape = tensor_of(self.input)
        require(shape, "a scalar has no axis to scan")
        require_reduction(self.kind.data, dtype)
        self.require_result(dtype, shape)


@irdl_op_definition
class SortOp(SyntaxOp):
    """A stable, ascending sort along the last axis, with NaN last: the values, and where each came from.

    With `ties any`, the zeros among the values may come in any order of their signs.
    """

    name = "tolk.sort"
    SYNTAX = "% {ties $ties} : types"
    ties = prop_def(WordAttr)
    input = operand_def(TensorType)
    values = result_def(TensorType)
    positions = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        tensor = tensor_of(self.input)
        require(tensor.shape, "a scalar has no axis to sort")
        require(self.ties.data in (None, "any"), "ties can only be any")
        expected = [tensor, Tensor(DType.I64, tensor.shape)]
        require(
            list(map(tensor_of, self.results)) == expected, f"the results are {expected[0]}, {expected[1]}"
        )
