"""A kernel in the making: its axes, and the graph values that it needs at positions over those axes.

Axes are provisional while a group grows. A reduction starts with axes of its own, which are *unified* with
others when that lets two loops share a value, as the three loops of a softmax share `x[i, j]`. An axis is
*split* when a reshape would otherwise leave `i floordiv 64` and `i mod 64` in an offset. Both are recorded as
substitutions, and `Group.settle` applies them to an expression made earlier.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.index import ZERO, Call, Condition, Index, Shape, estimate, product, row_major
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects.tolk import tensor_of

Position = tuple[Index, ...]
Axes = frozenset[str]


def count(size: Index) -> int:
    """A symbolic size is taken to be large: wrongly thinking it small would cost far more."""
    return estimate(size, symbol=1 << 20)


class Role(Enum):
    PLAIN = auto()
    FACTOR = auto()
    """Feeds a matrix product, which reads each element many times."""
    SCORE = auto()
    """Feeds an online softmax, which computes each element once, a block at a time."""


@dataclass(eq=False)
class Use:
    """A group's need for `value` at `position`, wherever `condition` holds."""

    group: Group
    value: SSAValue
    position: Position
    condition: Condition
    loops: Axes
    """The axes that are being looped over at the place of use."""
    held: Axes | None = None
    """Those of them that the innermost enclosing reduction keeps, if there is one."""
    role: Role = Role.PLAIN
    depth: int = 0
    node: Node | None = None
    """What computes the value in this group. Without one it is loaded."""


@dataclass(eq=False)
class Node:
    """One op, computed inside a group."""

    op: Operation
    position: Position
    inputs: list[Use] = field(default_factory=list)
    summed: Axes = frozenset()
    tests: list[Condition] = field(default_factory=list)
    """For a pad or a concatenation, where each input applies."""


@dataclass(eq=False)
class Pick:
    """An index that is read at run time, and stands in positions as a variable."""

    use: Use
    extent: Index
    op: Operation


@dataclass(eq=False)
class Store:
    use: Use
    into: SSAValue
    position: Position
    condition: Condition = ()


@dataclass(eq=False)
class Group:
    root: Operation
    order: int
    """The root's place in the graph. Groups run in this order."""
    arrangements: Mapping[SSAValue, tuple[int, ...]]
    """For the values that are not stored in row-major order, their dimensions from the outermost."""
    ranges: Ranges = field(default_factory=Ranges)
    outer: Axes = frozenset()
    """The axes of the root's result."""
    serial: str | None = None
    """The axis that a scan or scatter steps along."""
    stores: list[Store] = field(default_factory=list)
    loads: list[Use] = field(default_factory=list)
    picks: dict[str, Pick] = field(default_factory=dict)
    frontier: set[SSAValue] = field(default_factory=set)
    """The values that it would load if nothing more were inlined."""
    product: Operation | None = None
    """The matrix product that it holds, or keeps room for. Such a group takes no other reduction."""
    rows: list[Axes] = field(default_factory=list)
    """The outer axes that each reduction keeps. They nest, so that one loop order computes each just once."""
    nests: list[Axes] = field(default_factory=list)
    """Sets of axes that are looped over together, and so cannot be unified."""
    summed: set[str] = field(default_factory=set)
    _whole: set[str] = field(default_factory=set)
    _aliases: dict[str, Index] = field(default_factory=dict)

    def variable(self, extent: Index) -> str:
        # No symbol can have such a name, and these sort in the order of their making.
        name = f"#{len(self.ranges.extents):04}"
        self.ranges.declare(name, extent)
        return name

    def axis(self, extent: Index) -> Index:
        return ZERO if extent == 1 else Index.var(self.variable(extent))

    def axes(self, shape: Shape) -> Position:
        return tuple(map(self.axis, shape))

    def whole_axis(self, extent: Index) -> str:
        """An axis that is never split or unified, because a loop names it."""
        name = self.variable(extent)
        self._whole.add(name)
        return name

    def axes_in(self, values: Iterable[Index]) -> Axes:
        names = (name for value in values for name in value.substitute(self._aliases).variables)
        return frozenset(name for name in names if name in self.ranges.extents and name not in self.picks)

    def current(self, axes: Iterable[str]) -> Axes:
        """What `axes` have become."""
        return self.axes_in(map(Index.var, axes)) if self._aliases else frozenset(axes)

    def extent(self, axes: Iterable[str]) -> Index:
        return product(self.ranges.extents[axis] for axis in self.current(axes))

    def size(self, axes: Iterable[str]) -> int:
        return count(self.extent(axes))

    def settle(self, value: Index) -> Index:
        return self.ranges.simplify(value.substitute(self._aliases))

    def offset(self, value: SSAValue, position: Position) -> Index:
        """Of an element in the value's buffer."""
        shape = tensor_of(value).shape
        order = self.arrangements.get(value, range(len(shape)))
        return self.settle(row_major([shape[each] for each in order], [position[each] for each in order]))

    def settle_use(self, use: Use) -> None:
        use.position = tuple(map(self.settle, use.position))
        if use.condition:
            use.condition = self.ranges.condition(map(self.settle, use.condition))

    def _replace(self, axis: str, value: Index) -> None:
        self._aliases = {name: old.substitute({axis: value}) for name, old in self._aliases.items()}
        self._aliases[axis] = value

    def split_for(self, values: Iterable[Index]) -> None:
        """Split axes until none can be split to take a division out of `values`."""
        values = [value for value in values if value.calls()]
        while any(self._split(call) for value in values for call in self.settle(value).calls()):
            pass

    def _split(self, call: Call) -> bool:
        if call.kind not in ("floordiv", "mod"):
            return False
        numerator, divisor = call.args
        for axis in sorted(self.axes_in([numerator]) - self._whole):
            stride = numerator.stride(axis)
            if stride is None or stride == 0:
                continue
            if divisor.is_constant and stride.is_constant:
                inner = divisor // math.gcd(int(divisor), int(stride))
                if numerator.offset % int(divisor) and int(stride) > 0:
                    continue
            else:
                # A flip makes a stride negative, which an extent must never be.
                stride = -stride if self.ranges.nonnegative(-stride) else stride
                inner, rest = divisor.divide_terms(stride)
                if (
                    rest != 0
                    or self.axes_in([inner])
                    or not any(map(self.ranges.nonnegative, (stride, inner)))
                ):
                    continue
            outer, rest = self.ranges.extents[axis].divide_terms(inner)
            if rest == 0 and outer != 1 and inner != 1:
                self._replace(axis, self.axis(outer) * inner + self.axis(inner))
                return True
        return False

    def unify(self, first: Use, second: Use) -> bool:
        """Rename axes so that two settled uses become one, if that can be done."""
        mine, theirs = self._in_order(first.position), self._in_order(second.position)
        if self.product is not None or len(mine) != len(theirs):
            return False
        pairs = [(a, b) for a, b in zip(mine, theirs, strict=True) if a != b]
        renaming = {b: Index.var(a) for a, b in pairs}
        renamed = tuple(value.substitute(renaming) for value in (*second.position, *second.condition))
        if not pairs or renamed != (*first.position, *first.condition):
            return False
        nests = [self.current(nest) for nest in self.nests]
        named = [axis for pair in pairs for axis in pair]
        if len(set(named)) < len(named) or not self._whole.isdisjoint(named):
            return False
        for a, b in pairs:
            if self.ranges.extents[a] != self.ranges.extents[b] or any({a, b} <= nest for nest in nests):
                return False
        for pair in pairs:
            self._replace(max(pair), Index.var(min(pair)))
        return True

    def _in_order(self, position: Position) -> list[str]:
        return list(dict.fromkeys(axis for place in position for axis in sorted(self.axes_in([place]))))
