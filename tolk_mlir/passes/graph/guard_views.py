"""Keep every view inside its input, whatever the sizes turn out to be. Later passes take that for granted.

    tolk.slice %x from [3] by [1] : f32[4]       with %x : f32[n]     ->  requires n >= 7
    tolk.reindex %x at [d0*d0 floordiv 3] : ...  and no proof         ->  tolk.gather, which checks each index

The verifier settles the static, linear cases. A position that is linear in the result's coordinates has its
extremes at the corners, so the requirement that it gets refuses exactly the calls that would go outside.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import ONE, ZERO, Index, Monomial, Shape, is_tangled, maximum, minimum
from tolk_mlir.algebra.proofs import Prover
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.artifact.program import Requirement
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import RequirementsAttr
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.tolk.movement import strided
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.passes.graph.editor import Editor, functions_of, shape_of
from tolk_mlir.support import remarks
from tolk_mlir.support.limits import MOST_ELEMENTS


def _extents(shape: Shape) -> list[tuple[str, Index]]:
    return [(tolk.coordinate(axis), extent) for axis, extent in enumerate(shape)]


def _extremes(place: Index, shape: Shape, ranges: Ranges) -> tuple[Index, Index] | None:
    """The least and the greatest value of `place` over `shape`, if it is linear in the coordinates."""
    moving = {name: extent for name, extent in _extents(shape) if name in place.variables}
    low = high = place.substitute(dict.fromkeys(moving, 0))
    for name, extent in moving.items():
        stride = place.stride(name)
        if stride is None or not stride.variables.isdisjoint(moving):
            return None
        rise = stride if ranges.nonnegative(stride) else maximum(stride, 0)
        low, high = low + (stride - rise) * (extent - 1), high + rise * (extent - 1)
    return low, high


def _divisors(value: Index) -> list[Index]:
    return [call.args[1] for call in value.calls() if call.kind in ("floordiv", "mod")]


def _formulas(op: Operation) -> Sequence[Index]:
    """Its expressions in the result's coordinates."""
    if isinstance(op, tolk.IotaOp):
        return [op.value.data]
    return op.position.data if isinstance(op, tolk.ReindexOp) else ()


class _Guard(Editor):
    def __init__(self, function: tolk.FuncOp) -> None:
        super().__init__(function)
        self._ranges = Ranges()
        self._requirements = list(function.requirements.data)
        self._least: dict[tuple[tuple[Monomial, int], ...], int] = {}
        """For the terms of each known fact, the least constant with which they are non-negative."""
        for requirement in self._requirements:
            self._assume(requirement.value)
        for argument in function.block.args:
            for extent in shape_of(argument):
                self._assume(extent)

    def _assume(self, fact: Index) -> None:
        self._least[fact.terms] = min(fact.offset, self._least.get(fact.terms, fact.offset))

    def _holds(self, value: Index) -> bool:
        if value.is_constant:
            return value.offset >= 0
        if self._least.get(value.terms, value.offset + 1) <= value.offset:
            return True
        if self._ranges.nonnegative(value):
            self._assume(value)
            return True
        return False

    def _require(self, values: Iterable[Index], problem: str, unless_empty: Shape = ()) -> None:
        op = self.cursor
        for value in values:
            if self._holds(value) or any(
                self._holds(value - size + 1) for size in unless_empty if size.terms
            ):
                continue
            value = reduce(maximum, (-size for size in unless_empty if not self._holds(size - 1)), value)
            if self._holds(value):
                continue
            name = op.results[0].name_hint
            message = f"{op.name}{f' %{name}' if name else ''} {problem}"
            if value.is_constant:
                raise CauseAt(Phase.TRANSFORM, InvalidInput("bounds", message), location_of(op))
            self._assume(value)
            self._requirements.append(Requirement(value, message))

    def _keep_inside(self, shape: Shape, position: Sequence[Index], within: Shape) -> bool:
        """False if some place is neither linear nor proved to be inside."""
        proved = True
        for axis, (place, extent) in enumerate(zip(position, within, strict=True)):
            if extremes := _extremes(place, shape, self._ranges):
                margins = extremes[0], extent - 1 - extremes[1]
            else:
                margins = ZERO, extent - 1
                proved = proved and self._proves_inside(shape, place, extent)
            self._require(margins, f"goes outside axis {axis}, of size {extent}", shape)
        return proved

    def _proves_inside(self, shape: Shape, place: Index, extent: Index) -> bool:
        names = place.variables.union(extent.variables, *(size.variables for size in shape))
        known = (Index(terms, least) for terms, least in self._least.items())
        prover = Prover(_extents(shape), [extent - 1, *(fact for fact in known if fact.variables <= names)])
        # The bounds of a quotient or a remainder hold only for a positive divisor.
        goals = (*(divisor - 1 for divisor in _divisors(place)), place, extent - 1 - place)
        return not is_tangled([place]) and all(map(prover.proves, goals))

    def _refuse_overflow(self, op: tolk.ReindexOp) -> None:
        symbols = dict.fromkeys(self.function.symbols, ONE)
        ranges = Ranges((name, size.substitute(symbols)) for name, size in _extents(op.tensor.shape))
        for inner in (each for place in op.position.data for call in place.calls() for each in call.args):
            if max(map(abs, ranges.interval(inner.substitute(symbols)))) > 64 * MOST_ELEMENTS:
                self._require([-ONE], f"computes {inner}, which may not fit 64 bits")

    def _gather(self, op: tolk.ReindexOp) -> None:
        # A gather would count a negative index from the end, so those are sent past it.
        indices = [
            self.iota(maximum(place, minimum(-place, 1) * extent), op.tensor.shape)
            for place, extent in zip(op.position.data, op.input_shape, strict=True)
        ]
        self.replace(op, self.make(tolk.GatherOp, [op.input, *indices], op.tensor))
        message = "this view is not proved to stay inside its input, so each index is checked as it runs"
        remarks.emit(GuardViewsPass.name, message, location_of(op))

    def _visit(self, op: Operation) -> None:
        if not isinstance(op, tolk.GraphOp):
            return
        shape = op.tensor.shape
        self._require(shape, "would have a negative dimension")
        for value in (*shape, *op.sizes(), *_formulas(op)):
            for divisor in (each for each in _divisors(value) if each.terms):
                least = (_extremes(divisor, shape, self._ranges) or [ZERO])[0]
                self._require([least], f"would divide by {divisor}, which is negative", shape)
        if isinstance(op, tolk.ReshapeOp) and shape != op.input_shape:
            surplus = tolk.tensor_of(op.input).size - op.tensor.size
            self._require((surplus, -surplus), "would change the number of elements")
        elif isinstance(op, tolk.SliceOp):
            self._keep_slice_inside(shape, op.starts.data, op.steps.data, op.input_shape)
        elif isinstance(op, tolk.InsertOp):
            self._keep_slice_inside(shape_of(op.updates), op.starts.data, op.steps.data, shape)
        elif isinstance(op, tolk.PadOp):
            self._keep_slice_inside(shape_of(op.input), op.before.data, [1] * len(shape), shape)
        elif isinstance(op, tolk.ReindexOp) and ZERO not in shape:
            if any(place.calls() for place in op.position.data):
                self._refuse_overflow(op)
            if not self._keep_inside(shape, op.position.data, op.input_shape):
                self._gather(op)

    def _keep_slice_inside(self, part: Shape, starts: Shape, steps: Sequence[int], whole: Shape) -> None:
        if ZERO not in part and any(size.terms for size in (*part, *starts, *whole)):
            self._keep_inside(part, strided(starts, steps, tolk.coordinates(len(part))), whole)

    def run(self) -> None:
        for op in self.sweep():
            self._visit(op)
        self.function.requirements = RequirementsAttr.new(tuple(self._requirements))


@dataclass(frozen=True)
class GuardViewsPass(ModulePass):
    """Require the sizes that keep each view inside its input, and check at run time what is not proved."""

    name = "tolk-guard-views"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op):
            _Guard(function).run()
