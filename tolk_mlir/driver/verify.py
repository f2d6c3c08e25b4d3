"""Verification that says where: each failure is a `CauseAt` at the location of the op at fault.

It also refuses a use before its definition, or outside its region, which xDSL's own verifier accepts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from tolk_mlir import settings
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.tolk import GraphOp
from tolk_mlir.driver.text import print_module
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.support import debug


class _Invalid(Exception):
    def __init__(self, op: Operation, message: str) -> None:
        self.op, self.message = op, message


def verify(module: ModuleOp, after: str | None = None) -> None:
    """`after` names the pass that made the module, if it is not the input."""
    try:
        _verify(module, set(), set())
    except _Invalid as invalid:
        if settings.DBGTV.value:
            debug.show("the program that fails verification", print_module(module, generic=True))
        detail = f"'{invalid.op.name}' op {invalid.message}" + (f" (after {after})" if after else "")
        phase = Phase.TRANSFORM if after else Phase.IMPORT
        raise CauseAt(phase, InvalidInput("verify", detail), location_of(invalid.op)) from None


def _verify(op: Operation, visible: set[SSAValue], passed: set[Hashable]) -> None:
    if not visible.issuperset(op.operands):
        position = next(position for position, value in enumerate(op.operands) if value not in visible)
        raise _Invalid(op, f"operand #{position} is not defined before this use")
    for region in op.regions:
        # Among several blocks the order of the text means nothing; LLVM checks dominance there.
        defined: list[SSAValue] = [value for block in region.blocks for value in block.args]
        if len(region.blocks) > 1:
            defined += [value for block in region.blocks for inner in block.ops for value in inner.results]
        visible.update(defined)
        for block in region.blocks:
            if not block.ops:
                _check(op, block.verify)
            for inner in block.ops:
                _verify(inner, visible, passed)
                visible.update(inner.results)
                defined += inner.results
        visible.difference_update(defined)
    if isinstance(op, GraphOp) and not (op.regions or op.successors or op.attributes or op.next_op is None):
        # Only its types and properties count, and a model has the same ones in each layer.
        key = type(op), op.operand_types, op.result_types, *op.properties.items()
        with suppress(TypeError):  # The generic syntax can give it an attribute that does not hash.
            if key in passed:
                return
            passed.add(key)
    _check(op, lambda: op.verify(verify_nested_ops=False))


def _check(op: Operation, verifier: Callable[[], None]) -> None:
    try:
        verifier()
    except Exception as error:
        # The generic syntax can build an op so malformed that its verifier fails in some other way.
        raise _Invalid(
            op, " ".join(str(error).split()) or f"is malformed ({type(error).__name__})"
        ) from error
