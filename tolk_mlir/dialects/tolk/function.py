"""The graph's function, its results, and its writes to arguments."""

from __future__ import annotations

import re
from collections.abc import Iterable

from xdsl.ir import BlockArgument, Operation
from xdsl.irdl import irdl_op_definition, operand_def, traits_def, var_operand_def
from xdsl.traits import HasParent, IsTerminator

from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects.attributes import TensorType
from tolk_mlir.dialects.functions import EntryOp, tensor_of
from tolk_mlir.dialects.syntax import SyntaxOp, require
from tolk_mlir.dialects.tolk.base import GraphOp
from tolk_mlir.support.limits import MOST_GRAPH_OPS


@irdl_op_definition
class FuncOp(EntryOp):
    name = "tolk.func"

    def sizes_in(self, op: Operation) -> Iterable[Index]:
        return op.sizes() if isinstance(op, GraphOp) else ()

    def verify_(self) -> None:
        super().verify_()
        require(isinstance(self.block.last_op, ReturnOp), "a function must end with tolk.return")
        require(len(self.block.ops) <= MOST_GRAPH_OPS, f"a graph may have at most {MOST_GRAPH_OPS:,} ops")
        for symbol in self.symbols:
            require(
                not re.fullmatch(r"d\d+|round", symbol), f"'{symbol}' is reserved, and cannot name a size"
            )
        updated = [op.argument for op in self.block.ops if isinstance(op, UpdateOp)]
        require(len(set(updated)) == len(updated), "an argument may be updated only once")


@irdl_op_definition
class ReturnOp(SyntaxOp):
    """The function's results."""

    name = "tolk.return"
    SYNTAX = "%*"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator(), HasParent(FuncOp))


@irdl_op_definition
class UpdateOp(SyntaxOp):
    """`tolk.update %x = %new`: the caller's array ends up holding `%new`. Uses of `%x` still see the old
    value.
    """

    name = "tolk.update"
    SYNTAX = "% = %"
    argument = operand_def(TensorType)
    value = operand_def(TensorType)
    traits = traits_def(HasParent(FuncOp))

    def verify_(self) -> None:
        require(isinstance(self.argument, BlockArgument), "only an argument can be updated")
        old, new = tensor_of(self.argument), tensor_of(self.value)
        require(old == new, f"an argument of type {old} cannot hold a {new}")
