"""The graph dialect: whole tensors as pure values.

    tolk.func @center(%x: f32[n, 64]) {
      %sum = tolk.reduce add %x over [1] : f32[n]
      %column = tolk.reshape %sum : f32[n, 1]
      %wide = tolk.broadcast %column : f32[n, 64]
      %y = tolk.sub %x, %wide : f32[n, 64]
      tolk.return %y
    }

Nothing is implicit: the operands of an elementwise op have one shape and one dtype. In an index expression
`d0`, `d1`, ... are the coordinates of the result's element, so no symbol may have such a name.
"""

from xdsl.ir import Dialect

from tolk_mlir.dialects.attributes import ATTRIBUTES
from tolk_mlir.dialects.functions import tensor_of
from tolk_mlir.dialects.tolk.base import GraphOp, coordinate, coordinates
from tolk_mlir.dialects.tolk.elementwise import ELEMENTWISE, ConstantOp, DenseOp, ElementwiseOp, IotaOp
from tolk_mlir.dialects.tolk.function import FuncOp, ReturnOp, UpdateOp
from tolk_mlir.dialects.tolk.movement import (
    BroadcastOp,
    ConcatenateOp,
    GatherOp,
    InsertOp,
    MaterializeOp,
    PadOp,
    PermuteOp,
    ReindexOp,
    ReshapeOp,
    ScatterOp,
    SliceOp,
    ViewOp,
    is_index_check,
)
from tolk_mlir.dialects.tolk.reductions import (
    ContractOp,
    FormatAttr,
    OnlineContractOp,
    ReduceOp,
    ScanOp,
    SortOp,
)

__all__ = [
    "ELEMENTWISE",
    "BroadcastOp",
    "ConcatenateOp",
    "ConstantOp",
    "ContractOp",
    "DenseOp",
    "ElementwiseOp",
    "FuncOp",
    "GatherOp",
    "GraphOp",
    "InsertOp",
    "IotaOp",
    "MaterializeOp",
    "OnlineContractOp",
    "PadOp",
    "PermuteOp",
    "ReduceOp",
    "ReindexOp",
    "ReshapeOp",
    "ReturnOp",
    "ScanOp",
    "ScatterOp",
    "SliceOp",
    "SortOp",
    "Tolk",
    "UpdateOp",
    "ViewOp",
    "coordinate",
    "coordinates",
    "is_index_check",
    "tensor_of",
]

Tolk = Dialect(
    "tolk",
    [
        *(FuncOp, ReturnOp, UpdateOp, ConstantOp, DenseOp, IotaOp),
        *ELEMENTWISE.values(),
        *(ReshapeOp, PermuteOp, BroadcastOp, SliceOp, ReindexOp, PadOp, ConcatenateOp, MaterializeOp),
        *(GatherOp, ScatterOp, InsertOp, ReduceOp, ContractOp, OnlineContractOp, ScanOp, SortOp),
    ],
    [*ATTRIBUTES, FormatAttr],
)
