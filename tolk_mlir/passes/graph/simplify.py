"""Remove repeated and dead ops, and apply the rules in `RULES`. None of them is fast-math.

One sweep is enough: an op is visited after its operands, and whatever a rule builds is visited as it is
built. A rule takes the editor and an op, and returns the value that replaces the op, or None.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.dialects import tolk
from tolk_mlir.passes.graph import constants, contractions, identities, iotas
from tolk_mlir.passes.graph.editor import Editor, functions_of, inputs_of
from tolk_mlir.passes.graph.empty import is_empty, remove_empty
from tolk_mlir.passes.graph.guard_indices import guard_dropped

Rule = Callable[[Editor, Any], SSAValue | None]

RULES: list[tuple[type[Operation], Rule]] = [
    (tolk.DenseOp, constants.recognise),
    (tolk.IotaOp, iotas.normalise),
    (tolk.ViewOp, identities.simplify_view),
    (tolk.ViewOp, constants.fold_view),
    (tolk.ViewOp, iotas.fold_view),
    (tolk.PadOp, identities.simplify_pad),
    (tolk.ConcatenateOp, identities.simplify_concatenate),
    (tolk.InsertOp, identities.simplify_insert),
    (tolk.ScatterOp, constants.fold_scatter),
    (tolk.GatherOp, iotas.fold_gather),
    (tolk.ElementwiseOp, constants.fold_elementwise),
    (tolk.ElementwiseOp, constants.fold_choice),
    (tolk.ElementwiseOp, identities.simplify_elementwise),
    (tolk.ElementwiseOp, iotas.fold_elementwise),
    (tolk.ReduceOp, identities.simplify_reduce),
    (tolk.ReduceOp, contractions.find_contraction),
    (tolk.ContractOp, contractions.absorb_casts),
]


@cache
def _rules_for(kind: type) -> list[Rule]:
    return [rule for base, rule in RULES if issubclass(kind, base)]


def _key(op: Operation) -> Hashable:
    """What two ops share just when they compute the same."""
    types = tuple(map(tolk.tensor_of, op.results))
    if isinstance(op, tolk.DenseOp) and op.array.size > constants.LARGEST_FOLDED:
        # Weights are too large to read for this.
        return op.contents.data.bytes.ctypes.data, types
    properties: dict[str, Any] = op.properties
    return op.name, tuple(op.operands), types, tuple(attribute.data for attribute in properties.values())


class _Simplifier(Editor):
    def __init__(self, function: tolk.FuncOp) -> None:
        super().__init__(function)
        self._seen: dict[Hashable, Sequence[SSAValue]] = {}
        self._dropped: list[SSAValue] = []

    def insert(self, op: Operation) -> Sequence[SSAValue]:
        super().insert(op)
        return self._visit(op)

    def _visit(self, op: Operation) -> Sequence[SSAValue]:
        key = _key(op)
        found = self._seen.get(key)
        if found is None:
            found = self._seen[key] = self._rewrite(op) or op.results
        if found[0] is not op.results[0]:
            # Erased at once, so that it does not count among the uses of its operands.
            self.replace(op, *found)
            if op is not self.cursor:
                self.function.block.erase_op(op)
        return found

    def _rewrite(self, op: Operation) -> Sequence[SSAValue] | None:
        if any(map(is_empty, (*op.operands, *op.results))):
            return remove_empty(self, op)
        for rule in _rules_for(type(op)):
            if (value := rule(self, op)) is not None:
                if value in op.operands:
                    self._dropped += (each for each in op.operands if each is not value and inputs_of(each))
                return [value]
        return None

    def run(self) -> None:
        for op in self.sweep():
            if isinstance(op, tolk.UpdateOp):
                redundant = op.value is op.argument or is_empty(op.value)
            elif isinstance(op, tolk.ReturnOp):
                redundant = False
                op.operands = [self.constant(0, tolk.tensor_of(v)) if is_empty(v) else v for v in op.operands]
                if self._dropped:
                    guard_dropped(self.function, self._dropped)
            else:
                redundant = op.name.startswith("tolk.") and self._visit(op)[0] is not op.results[0]
            if redundant:
                self.function.block.erase_op(op)


@dataclass(frozen=True)
class SimplifyPass(ModulePass):
    name = "tolk-simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op):
            _Simplifier(function).run()
