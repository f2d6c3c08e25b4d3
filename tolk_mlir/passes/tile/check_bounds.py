"""Prove that every access of a tile function lies inside its buffer, or refuse the program.

A proof may use the extents of the grid and of the dimensions, the bounds of the enclosing loops, the access's
own condition, the range of a run-time index, and the program's requirements. The pass changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import Condition, Index
from tolk_mlir.algebra.proofs import Prover
from tolk_mlir.dialects import kernel, tile
from tolk_mlir.dialects.functions import tensor_of
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.named import NamedOp, buffer_of
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase

Extents = list[tuple[str, Index]]


def _accesses(op: NamedOp) -> Iterable[tuple[SSAValue, Index, Condition]]:
    if isinstance(op, tile.LoadOp | tile.StoreOp):
        return [(op.buffer, op.offset.data, op.condition.data)]
    return op.accesses() if hasattr(op, "accesses") else ()


def _check(block: Block, outer: Extents, dimensions: Extents, facts: Condition) -> None:
    for op in block.ops:
        assert isinstance(op, NamedOp)
        if isinstance(op, tile.ForOp):
            name, start, stop = op.variable.data, op.start.data, op.stop.data
            _check(
                op.block,
                [*outer, (name, stop)],
                dimensions,
                (*facts, Index.var(name) - start, stop - 1 - start),
            )
            continue
        for region in op.regions:
            _check(region.block, outer, dimensions, facts)
        for buffer, offset, condition in _accesses(op):
            positions = [(source.variable.data, source.extent.data + 1) for source in op.positions()]
            prover = Prover([*outer, *dimensions, *positions], (*condition, *facts))
            size = buffer_of(buffer).size
            for goal, claim in ((offset, f"{offset} >= 0"), (size - 1 - offset, f"{offset} < {size}")):
                # An access whose condition never holds is in bounds too.
                if not prover.proves(goal) and not any(prover.proves(-part - 1) for part in condition):
                    name = op.function().sym_name.data
                    detail = f"{op.name} in @{name} may be out of bounds: cannot prove {claim}"
                    raise CauseAt(Phase.TRANSFORM, InvalidInput("bounds", detail), location_of(op))


@dataclass(frozen=True)
class CheckBoundsPass(ModulePass):
    name = "tile-check-bounds"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        facts: dict[Index, None] = {}
        for program in op.ops:
            if isinstance(program, kernel.ProgramOp):
                facts |= dict.fromkeys(requirement.value for requirement in program.requirements.data)
                # A call is refused if it would make a buffer with a negative dimension.
                tensors = [
                    *program.block.args,
                    *(result for inner in program.block.ops for result in inner.results),
                ]
                facts |= dict.fromkeys(extent for tensor in tensors for extent in tensor_of(tensor).shape)
        for function in op.ops:
            if isinstance(function, tile.FuncOp):
                variables, rank = function.own_variables(), len(function.grid.data)
                _check(function.block, variables[:rank], variables[rank:], tuple(facts))
