"""Write each node's required pipeline into its location, before any pass has changed the node.

    %y = tolk.exp %x : bf16[n]   ->   ... loc("y"("exp bf16 -> [compute f32] -> bf16"("in.mlir":3:8)))

What is already stated is kept. A module that joins the pipeline as kernels, without its locations, is its own
requirement: each of its ops is a node.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, NameLoc
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.precision import holds
from tolk_mlir.dialects import kernel, tolk
from tolk_mlir.dialects.functions import EntryOp
from tolk_mlir.dialects.named import named_of
from tolk_mlir.dialects.provenance import Demand, Node, fused, named, nodes_of, stating
from tolk_mlir.passes.precision.required import Requirements, contraction, demand, elementwise, with_names

STATED = "precision stated"
"""Names the location of an entry function whose nodes, results included, carry their requirements."""

# These leave no op of their own in a kernel.
_DISSOLVING = (tolk.ViewOp, tolk.MaterializeOp)


def is_stated(function: Operation) -> bool:
    return isinstance(function.location, NameLoc) and function.location.desc.data == STATED


@dataclass(frozen=True)
class StateGraphPass(ModulePass):
    """Record the precision that each node requires."""

    name = "tolk-state-precision"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, tolk.FuncOp) and not is_stated(function):
                _state(function)


def _state(function: tolk.FuncOp) -> None:
    requirements = Requirements()
    for op, name in with_names(function.block.ops):
        if not op.operands or isinstance(op, _DISSOLVING) or not op.name.startswith("tolk."):
            continue
        if isinstance(op, tolk.ReturnOp):
            results = (Node(f"result{n}", requirements.of_result(v)) for n, v in enumerate(op.operands))
            op.location = fused(*(stating(node, op.location) for node in results))
        else:
            op.location = stating(Node(name, requirements.of(op)), op.location)
    function.location = named(STATED, function.location)


@dataclass(frozen=True)
class StateKernelsPass(ModulePass):
    """Record the precision of each op of kernels that came without a graph."""

    name = "kernel-state-precision"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(isinstance(each, EntryOp) and is_stated(each) for each in op.ops):
            return
        for function in op.ops:
            if isinstance(function, kernel.FuncOp):
                for each, name in with_names(function.body.walk()):
                    if not nodes_of(each.location) and (found := _demand(each)):
                        each.location = stating(Node(name, found), each.location)


def _dtype(value: SSAValue) -> str:
    return named_of(value).dtype.value


def _format(value: SSAValue) -> str:
    while isinstance(op := value.owner, kernel.ApplyOp) and op.operator.data == "cast":
        if not holds(_dtype(value), _dtype(op.operands[0])):
            break
        value = op.operands[0]
    return _dtype(value)


def _demand(op: Operation) -> Demand | None:
    if not isinstance(op, kernel.ApplyOp | kernel.ReduceOp | kernel.ContractOp):
        return None
    inputs, result = tuple(map(_format, op.operands)), _dtype(op.result)
    if isinstance(op, kernel.ApplyOp):
        return elementwise(op.operator.data, inputs, _dtype(op.operands[-1]), result)
    if isinstance(op, kernel.ReduceOp):
        return demand(f"reduce.{op.kind.data}", "reduction", inputs, (result,), (result,))
    return contraction(inputs, _dtype(op.left), result)
