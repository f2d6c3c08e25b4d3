"""Following an element back through views, to learn what it is without matching shapes.

An element is a value and a position in it, written in the coordinates `d0, d1, ...` of some other tensor.
Two that resolve to the same value and position are equal, however each was reshaped and transposed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index, Shape, is_tangled
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects import tolk
from tolk_mlir.passes.graph.editor import dtype_of, inputs_of, operator_of

LONGEST_CHAIN = 24
"""Chains are followed only so far, which keeps a pass linear when many ops share a long one."""


class Element(NamedTuple):
    value: SSAValue
    position: tuple[Index, ...]

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(name for place in self.position for name in place.variables)

    def operand(self, index: int) -> Element:
        """What an elementwise op reads to make this element."""
        return Element(inputs_of(self.value)[index], self.position)


def space_of(shape: Shape) -> tuple[tuple[Index, ...], Ranges]:
    """The position of a general element of `shape`, and the ranges of its coordinates."""
    ranges = Ranges((tolk.coordinate(axis), extent) for axis, extent in enumerate(shape))
    places = zip(tolk.coordinates(len(shape)), shape, strict=True)
    return tuple(ZERO if extent == 1 else place for place, extent in places), ranges


def resolve(
    element: Element,
    ranges: Ranges,
    through_cast: Callable[[DType, DType], bool] | None = None,
    passed: list[SSAValue] | None = None,
) -> Element:
    """Look through views, and the casts that `through_cast` accepts. Their results are added to `passed`."""
    value, position = element
    for _ in range(LONGEST_CHAIN):
        owner = value.owner
        if isinstance(owner, tolk.ViewOp) and not is_tangled(position):
            position = tuple(map(ranges.simplify, owner.source(position, ranges)))
        elif operator_of(value) != "cast" or not (
            through_cast and through_cast(dtype_of(inputs_of(value)[0]), dtype_of(value))
        ):
            break
        if passed is not None:
            passed.append(value)
        value = inputs_of(value)[0]
    return Element(value, position)
