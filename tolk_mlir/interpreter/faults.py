"""The error for IR that verifies but has no meaning, such as an access outside a buffer."""

from __future__ import annotations

from xdsl.ir import Operation

from tolk_mlir.dialects.functions import FunctionOp, origins
from tolk_mlir.outcome import CauseAt, InvalidInput, Location, Phase


class Fault(CauseAt):
    def __init__(self, op: Operation, message: str) -> None:
        places = (place for _, place in origins(op.location) if place)
        location = next((Location(p.filename.data, p.line.data, p.column.data) for p in places), None)
        function: Operation | None = op
        while function is not None and not isinstance(function, FunctionOp):
            function = function.parent_op()
        inside = f" in @{function.sym_name.data}" if function else ""
        super().__init__(Phase.LAUNCH, InvalidInput("undefined", f"'{op.name}'{inside} {message}"), location)
