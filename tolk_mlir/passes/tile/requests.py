"""The actions of a schedule that the tiler leaves for later passes, which it writes on the tile function.

tile.func @product(...) { ... } attributes {tile.requests = #tolk.schedule<[pipeline(4, tma) persist(132)]>}
"""

from __future__ import annotations

from collections.abc import Sequence

from tolk_mlir.algebra.actions import Action, Phrase
from tolk_mlir.dialects import tile
from tolk_mlir.dialects.attributes import ScheduleAttr
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.outcome import CauseAt, IllegalSchedule, Phase

_NAME = "tile.requests"


def set_requests(function: tile.FuncOp, actions: Sequence[Action]) -> None:
    function.attributes.pop(_NAME, None)
    if actions:
        function.attributes[_NAME] = ScheduleAttr.new(tuple(actions))


def take_request(function: tile.FuncOp, verb: str) -> tuple[Phrase, ...] | None:
    """The arguments of the last request with this verb, which is then no longer on the function."""
    attribute = function.attributes.get(_NAME)
    actions = attribute.data or () if isinstance(attribute, ScheduleAttr) else ()
    set_requests(function, [action for action in actions if action.verb != verb])
    return next((action.arguments for action in reversed(actions) if action.verb == verb), None)


def count_in(function: tile.FuncOp, verb: str, arguments: Sequence[Phrase]) -> int:
    """The positive number that a request begins with."""
    match arguments:
        case [(int(count),), *_] if count > 0:
            return count
    cause = IllegalSchedule("size", f"in @{function.sym_name.data}, {verb} needs a positive number")
    raise CauseAt(Phase.TRANSFORM, cause, location_of(function))
