"""Recognise the operand of a contraction as the weights of a softmax along the summed axis.

The operand's general element is followed back through views and casts, with its position written in the
operand's own coordinates. A maximum or a sum belongs to the softmax if the elements that it combines, as the
summed coordinate runs, resolve to the very scores or weights of that row. So no shape, layout or name is
matched.
"""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.index import product, row_major
from tolk_mlir.dialects import tolk
from tolk_mlir.passes.graph.editor import dtype_of, inputs_of, operator_of, shape_of, splat_of, widens
from tolk_mlir.passes.graph.views import Element, resolve, space_of

_MOST_STEPS = 4


class Declined(Exception):
    """The operand is close to a softmax, but cannot be computed in one pass. The message says why."""


class Guard(NamedTuple):
    """Whole rows of the weights are replaced by zero, where `condition` equals `zero_if`."""

    condition: Element
    zero_if: bool


class Division(NamedTuple):
    """The weights are divided by their sum."""

    total: Element
    adjustment: tuple[str, Scalar] | None
    """What keeps the divisor from zero: `add` or `max`, and a small number."""


class Softmax(NamedTuple):
    scores: Element
    maximum: Element
    totals: list[Element]
    """The reductions that sum the weights, wherever they are used."""
    steps: list[Guard | Division]
    """What is done to whole rows between the exponential and the contraction, in order."""
    dtypes: frozenset[DType]
    """Every type that the weights or their sums pass through, from the subtraction on."""


def _between_floats(source: DType, result: DType) -> bool:
    return source.is_float and result.is_float


def _is_maximum(value: SSAValue) -> bool:
    return isinstance(value.owner, tolk.ReduceOp) and value.owner.kind.data == "max"


class Matcher:
    def __init__(self, operand: SSAValue, axis: int) -> None:
        self._operand = operand
        self._position, self.ranges = space_of(shape_of(operand))
        self._key = tolk.coordinate(axis)
        self._axis = axis
        self._inner: list[SSAValue] = []
        self._dtypes: set[DType] = set()
        """The types of the casts that have been looked through, at either end."""
        self._row_dtypes: set[DType] = set()
        """Those of them that a sum, or another value for a whole row, has had."""

    def match(self, only_axis: bool) -> Softmax | None:
        """None if the operand is nothing like a softmax. Raises `Declined` if it nearly is one."""
        steps: list[Guard | Division] = []
        problem = None
        element = self._enter(Element(self._operand, self._position))
        for _ in range(_MOST_STEPS):
            name = operator_of(element.value)
            if name == "select" and (zeroed := self._zero_arm(element)):
                condition = resolve(element.operand(0), self.ranges)
                steps.append(Guard(condition, zeroed == 1))
                if self._key in condition.variables:
                    problem = "the weights are masked after the exponential; mask the scores"
                following = 3 - zeroed
            elif name == "div":
                steps.append(self._division(element.operand(1)))
                following = 0
            elif name == "mul":
                following = int(self._key not in self._through(element.operand(0)).variables)
                if divisor := self._inverted(element.operand(1 - following)):
                    steps.append(self._division(divisor))
                else:
                    problem = "the weights are multiplied by something other than the reciprocal of their sum"
            else:
                break
            element = self._enter(element.operand(following))
        if operator_of(element.value) != "exp":
            return None
        shifted = self._enter(element.operand(0))
        if operator_of(shifted.value) != "sub":
            if any(self._subtracts_maximum(operand) for operand in self._near(shifted)):
                raise Declined(
                    "the scores change after their maximum is subtracted; scale and mask them first"
                )
            return None
        maximum = resolve(shifted.operand(1), self.ranges, widens)
        if not _is_maximum(maximum.value):
            near = [operand.value.owner for operand in self._near(maximum)]
            if any(isinstance(owner, tolk.ReduceOp) for owner in near):
                raise Declined("what is subtracted from the scores is not simply their maximum")
            return None
        if not only_axis:
            raise Declined("the contraction sums over more than one axis; reshape them into one")
        scores = resolve(shifted.operand(0), self.ranges, widens)
        combined = self._combined(maximum, "max")
        if combined is None or resolve(combined, self.ranges, widens) != scores:
            raise Declined("the maximum is not that of the same scores along the summed axis")
        if problem:
            raise Declined(problem)
        divisors = [step.total for step in steps if isinstance(step, Division)]
        if not all(self._is_total(divisor, element) for divisor in divisors):
            raise Declined("the weights are divided by something other than their sum along the summed axis")
        totals = self._totals(maximum, element, divisors)
        if any(dtype.bits == 8 for dtype in self._row_dtypes):
            raise Declined("the sum of the weights is rounded to 8 bits")
        dtypes = frozenset((*self._dtypes, *map(dtype_of, self._inner)))
        return Softmax(scores, maximum, totals, steps[::-1], dtypes)

    def _through(self, element: Element) -> Element:
        passed: list[SSAValue] = []
        found = resolve(element, self.ranges, _between_floats, passed)
        dtypes = set(map(dtype_of, (*passed, found.value)))
        self._dtypes |= dtypes
        if self._key not in found.variables:
            self._row_dtypes |= dtypes
        return found

    def _near(self, element: Element) -> list[Element]:
        if not operator_of(element.value):
            return []
        return [self._through(element.operand(i)) for i in range(len(inputs_of(element.value)))]

    def _subtracts_maximum(self, element: Element) -> bool:
        return operator_of(element.value) == "sub" and _is_maximum(self._near(element)[1].value)

    def _enter(self, element: Element) -> Element:
        found = resolve(element, self.ranges, _between_floats, self._inner)
        self._inner.append(found.value)
        return found

    def _zero_arm(self, element: Element) -> int | None:
        return next((arm for arm in (1, 2) if splat_of(self._through(element.operand(arm)).value) == 0), None)

    def _inverted(self, element: Element) -> Element | None:
        """`x`, if the element is `1 / x`."""
        element = self._through(element)
        name = operator_of(element.value)
        if name == "div" and splat_of(self._through(element.operand(0)).value) == 1:
            return element.operand(1)
        if name == "pow" and splat_of(self._through(element.operand(1)).value) == -1:
            return element.operand(0)
        return None

    def _combined(self, element: Element, kind: str) -> Element | None:
        """If the element is a reduction along the summed axis, its term at our position."""
        op = element.value.owner
        if not isinstance(op, tolk.ReduceOp) or op.kind.data != kind or self._key in element.variables:
            return None
        shape, axes = shape_of(op.input), op.axes.data
        extents = [shape[axis] for axis in axes]
        if product(extents) != self.ranges.extents[self._key]:
            return None
        kept, reduced = iter(element.position), iter(self.ranges.unravel(self._position[self._axis], extents))
        return Element(op.input, tuple(next(reduced if axis in axes else kept) for axis in range(len(shape))))

    def _division(self, divisor: Element) -> Division:
        element, adjustment = self._through(divisor), None
        if (name := operator_of(element.value)) in ("add", "max"):
            sides = [self._through(element.operand(side)) for side in (0, 1)]
            for term, other in (sides, sides[::-1]):
                if (number := splat_of(other.value)) is not None and 0 <= number <= 1:
                    element, adjustment = term, (name, number)
        return Division(element, adjustment)

    def _is_total(self, element: Element, weights: Element) -> bool:
        combined = self._combined(element, "add")
        return combined is not None and self._through(combined) == weights

    def _totals(self, maximum: Element, weights: Element, known: list[Element]) -> list[Element]:
        """The sums of the weights. Declines if anything else reads a value that is to vanish."""
        inner, totals, readers = set(self._inner), list(known), 0
        pending = list(inner)
        while pending:
            for use in pending.pop().uses:
                user = use.operation
                if user.results and (user.results[0] in inner or any(t.value.owner is user for t in known)):
                    continue
                if isinstance(user, tolk.ViewOp) or user.name == "tolk.cast":
                    pending.append(user.results[0])
                elif total := self._as_total(user, maximum, weights):
                    totals.append(total)
                else:
                    readers += 1
        # The contraction itself is one.
        if readers > 1:
            raise Declined("the weights have another use")
        return totals

    def _as_total(self, op: Operation, maximum: Element, weights: Element) -> Element | None:
        """Where in the result of `op` our row's sum is. Two orders of its rows are tried."""
        if not isinstance(op, tolk.ReduceOp):
            return None
        shape, axis = shape_of(self._operand), self._axis
        rows = (shape[:axis] + shape[axis + 1 :], self._position[:axis] + self._position[axis + 1 :])
        for extents, position in ((shape_of(maximum.value), maximum.position), rows):
            if product(extents) == op.tensor.size:
                offset = self.ranges.simplify(row_major(extents, position))
                for places in (position, self.ranges.unravel(offset, op.tensor.shape)):
                    element = Element(op.result, places)
                    if (places is not position or extents == op.tensor.shape) and self._is_total(
                        element, weights
                    ):
                        return element
        return None
