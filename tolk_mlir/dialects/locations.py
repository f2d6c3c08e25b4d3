"""From an op's location attribute to the plain `Location` that errors and remarks carry."""

from __future__ import annotations

from xdsl.ir import Operation

from tolk_mlir.dialects.functions import origins
from tolk_mlir.support.location import Location


def location_of(op: Operation | None) -> Location | None:
    """The first place in a file that the op, or failing that an op around it, is known to come from."""
    while op is not None:
        for _, place in origins(op.location):
            if place is not None:
                return Location(place.filename.data, place.line.data, place.column.data)
        op = op.parent_op()
    return None
