"""What a traced function stores in the objects that it names, so that every later call can store it too.

The function mostly sees copies of those objects. Where it puts a traced value in one of the caller's own,
that is taken back. Its other changes to the caller's own stand, and the recipe's checks notice them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tolk_mlir.frontends.numpy.bytecode import names_in
from tolk_mlir.frontends.numpy.capture import Capture, Node
from tolk_mlir.frontends.numpy.dispatch import traced_in
from tolk_mlir.frontends.numpy.objects import (
    ABSENT,
    ATOMS,
    Place,
    assign,
    is_array,
    is_foreign,
    name_of,
    parts_of,
)
from tolk_mlir.frontends.numpy.stand_ins import STAND_INS

_ITEMS = Place("items", None)


class Change(NamedTuple):
    node: Node
    holder: Any
    place: Place
    before: Any
    after: Any
    """This and `before` may be ABSENT."""

    def undo(self) -> None:
        assign(self.holder, self.place, self.before)


def _is_holder(item: Any) -> bool:
    is_fixed = isinstance(item, (tuple, *ATOMS)) or parts_of(item) or id(item) in STAND_INS
    return not (is_fixed or is_array(item) or is_foreign(item))


def _items(holder: Any) -> Any:
    return dict(holder.items()) if isinstance(holder, dict) else list(holder)


def _keys(items: Any) -> Any:
    return list(items) if isinstance(items, dict) else range(len(items))


class Snapshot:
    """Made just before the function runs."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._held = [
            (node, holder, self._contents(holder))
            for node in capture.nodes
            if node is not capture.kwargs and _is_holder(node.item)
            for holder in (node.item, node.stand_in)
            if holder is not ABSENT
        ]

    def _contents(self, holder: Any) -> dict[Place, Any]:
        found = {Place("attribute", name): value for name, value in self._capture.usable(holder).items()}
        if isinstance(holder, list | deque | dict):
            found[_ITEMS] = _items(holder)
        elif isinstance(holder, FunctionType):
            for number, cell in enumerate(holder.__closure__ or ()):
                if cell != CellType():
                    found[Place("cell", number)] = cell.cell_contents
            for name in sorted(names_in(holder.__code__).stored & holder.__globals__.keys()):
                found[Place("global", name)] = holder.__globals__[name]
        return found

    def _changes(self) -> Iterator[Change]:
        for node, holder, old in self._held:
            new = self._contents(holder)
            if _ITEMS in old and _keys(old[_ITEMS]) == _keys(new[_ITEMS]):
                old = dict(old)
                for contents in (old, new):
                    items = contents.pop(_ITEMS)
                    contents.update((Place("item", key), items[key]) for key in _keys(items))
            for place in old | new:
                if (before := old.get(place, ABSENT)) is not (after := new.get(place, ABSENT)):
                    yield Change(node, holder, place, before, after)

    def undo(self) -> None:
        """For a trace that is given up."""
        for change in list(self._changes()):
            # An import would not be made again.
            if not isinstance(change.after, ModuleType):
                change.undo()

    def to_repeat(self) -> Iterator[Change]:
        """The changes that each call must make, this one included. A tally is brought up to date here."""
        for change in list(self._changes()):
            node, holder, place, _, after = change
            if holder is node.item:
                if not traced_in(after):
                    continue
                change.undo()
            if self._capture.is_tally(name_of(holder, place), node, after):
                assign(node.item, place, after)
            else:
                yield change
