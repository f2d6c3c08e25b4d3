"""How a node's required pipeline travels with whatever is made from the node: inside its location.

    loc("exp0"("exp bf16 -> [compute f32] -> bf16"("model.py":7:12)))

So it goes through every pass, clone and cache that keeps locations, and is in any text that prints them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

from xdsl.dialects.builtin import ArrayAttr, FusedLoc, LocationAttr, NameLoc, NoneAttr, StringAttr, UnknownLoc
from xdsl.ir import Attribute, Operation, SSAValue

from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.algebra.precision import NONE, STEPS, NodePipeline
from tolk_mlir.dialects.named import ApplyBase, ReduceBase

A = TypeVar("A", bound=Attribute)

_KINDS = {
    **dict.fromkeys(OPERATORS, "elementwise"),
    **dict.fromkeys(("cast", "bitcast"), "cast"),
    "contract": "contraction",
    "online_contract": "attention",
    "reduce": "reduction",
    **{name: name for name in ("scan", "sort", "gather", "scatter", "update")},
}
_ARITHMETIC = ("compute", "accumulate", "compare", "combine")


class Demand:
    """An op, such as `exp` or `reduce.add`, and its required pipeline. Equal texts give the same object."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.op, _, spelling = text.partition(" ")
        self.pipeline = NodePipeline.parse(spelling)
        self.kind = _KINDS.get(self.op.partition(".")[0], "movement")
        """Its row of `STEPS`; a contraction may gather first."""
        self.operator = "add" if self.kind == "contraction" else self.op.rpartition(".")[2]
        self.step = next((step for step in _ARITHMETIC if self.pipeline.fields.get(step, NONE) != NONE), None)
        """The step that is the precision of its arithmetic."""
        self.attribute = StringAttr(text)
        steps = tuple(step for step, _ in self.pipeline.steps)
        if steps not in (STEPS[self.kind], STEPS.get(f"gathered_{self.kind}")):
            raise ValueError(f"{self.op} does not have the steps of {spelling}")


@cache
def demand_of(text: str) -> Demand | None:
    """None for a name that is no demand, as other tools nest names in locations too."""
    try:
        return Demand(text)
    except ValueError:
        return None


class Node(NamedTuple):
    name: str
    demand: Demand


def _unchecked(kind: type[A], **parameters: object) -> A:
    """xDSL would verify the whole nest again at each level, at several times the cost."""
    made = object.__new__(kind)
    vars(made).update(parameters)
    return made


def named(name: str, inner: Attribute) -> NameLoc:
    return _unchecked(NameLoc, desc=_unchecked(StringAttr, data=name), location=inner)


def stating(node: Node, location: Attribute) -> NameLoc:
    """`location`, as that of `node`."""
    while isinstance(location, NameLoc):
        location = location.location
    return named(node.name, _unchecked(NameLoc, desc=node.demand.attribute, location=location))


def parts_of(location: Attribute) -> tuple[Attribute, ...]:
    if isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        return tuple(part for each in location.locations.data for part in parts_of(each))
    return (location,)


def fused(*locations: Attribute) -> FusedLoc:
    parts = {id(part): part for location in locations for part in parts_of(location)}
    return _unchecked(FusedLoc, locations=_unchecked(ArrayAttr, data=(*parts.values(),)), metadata=NoneAttr())


def nodes_of(location: Attribute) -> tuple[Node, ...]:
    """The nodes whose work an op with this location does."""
    if type(location) is NameLoc:
        inner = location.location
        demand = demand_of(inner.desc.data) if type(inner) is NameLoc else None
        return (Node(location.desc.data, demand),) if demand else ()
    if type(location) is FusedLoc:
        return tuple(node for part in parts_of(location) for node in nodes_of(part))
    return ()


def bare(location: LocationAttr) -> LocationAttr:
    """The same names and places, with nothing required."""
    if isinstance(location, FusedLoc):
        return fused(*map(bare, parts_of(location)))  # type: ignore[arg-type]
    if isinstance(location, NameLoc) and isinstance(location.location, NameLoc):
        return named(location.desc.data, location.location.location)
    return location


def share(value: SSAValue, location: LocationAttr) -> None:
    """Record that the arithmetic that makes `value` also stands for an equal op, which had `location`."""
    op = value.owner
    if not isinstance(op, ApplyBase | ReduceBase) or op.location is location:
        return
    # Many nodes may widen one value, and that is none of their work.
    moves = isinstance(op, ApplyBase) and op.operator.data in op.NARROW_OPERATORS
    if not moves and not set(nodes_of(location)).issubset(nodes_of(op.location)):
        op.location = fused(op.location, location)


@contextmanager
def nodes_kept(module: Operation) -> Iterator[None]:
    """Around a pass that may build ops without locations.

    An op that takes the place of one of its own kind, with or without casts after it, is still that node.
    """
    before = [
        (use.operation, use.index, op)
        for op in module.walk()
        if nodes_of(op.location)
        for result in op.results
        for use in result.uses
    ]
    yield
    for user, place, old in before:
        new = user.operands[place].owner if user.parent and place < len(user.operands) else old
        chain: list[Operation] = []
        while isinstance(new, Operation) and isinstance(new.location, UnknownLoc):
            chain.append(new)
            if _kind(new) == _kind(old):
                for op in chain:
                    op.location = old.location
            elif "cast" in _kind(new):
                new = new.operands[0].owner
                continue
            break


def _kind(op: Operation) -> tuple[object, ...]:
    words = (getattr(op.properties.get(name), "data", None) for name in ("operator", "kind"))
    return op.name.partition(".")[2], *words
