"""Whether a program computes what its reference does, for `--bisect` and `--compare`.

The comparator decides wherever it can. Its bounds are for the worst case, and through many layers they grow
until they allow anything. Where they have, and for a reference past the graph stage, results are wrong if
they *drift* from the interpreter's by more than half of the digits of the program's narrowest float.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import interpreter
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.driver.stages import stage_of
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.tools.inputs import Array

Function = Callable[..., Sequence[Array]]


class Outcome(NamedTuple):
    results: Sequence[Array]
    arguments: Sequence[Array]
    """As the call left them."""

    @staticmethod
    def of(function: Function, arguments: Sequence[Array]) -> Outcome:
        copies = [argument.copy() for argument in arguments]
        return Outcome(function(*copies), copies)

    @property
    def arrays(self) -> list[Array]:
        return [*self.results, *self.arguments]


class Finding(NamedTuple):
    problem: str | None
    drift: float


def drift(actual: Sequence[Array], wanted: Sequence[Array]) -> float:
    """The largest difference, over the largest value of its array. For integers, the share that differ."""
    if [(x.dtype, x.size) for x in actual] != [(x.dtype, x.size) for x in wanted]:
        return np.inf
    return max(map(_drift, actual, wanted), default=0.0)


def _drift(actual: Array, wanted: Array) -> float:
    actual, wanted = actual.reshape(-1), wanted.reshape(-1)
    if not DType.of(wanted.dtype).is_float:
        return float((actual != wanted).sum() / max(wanted.size, 1))
    with np.errstate(all="ignore"):
        new, old = actual.astype(np.float64), wanted.astype(np.float64)
        differs = (new != old) & ~(np.isnan(new) & np.isnan(old))
        if not differs.any():
            return 0.0
        ratio = np.abs(new - old)[differs].max() / np.abs(old[np.isfinite(old)]).max(initial=0)
    return np.inf if np.isnan(ratio) else float(ratio)


def _tolerance(module: ModuleOp, tf32: bool) -> float:
    types: set[Any] = {value.type for op in module.walk() for value in (*op.operands, *op.results)}
    dtypes = {getattr(getattr(type_, "data", None), "dtype", None) for type_ in types} | {tf32 and DType.F16}
    floats = [dtype for dtype in dtypes if isinstance(dtype, DType) and dtype.is_float]
    finfo: Any = ml_dtypes.finfo
    return max((float(finfo(dtype.numpy).eps) ** 0.5 for dtype in floats), default=0.0)


class Judge:
    def __init__(self, reference: ModuleOp, arguments: Sequence[Array], tf32: bool) -> None:
        self.arguments = [
            argument.astype(argument.dtype.newbyteorder("="), copy=False) for argument in arguments
        ]
        self.tolerance = _tolerance(reference, tf32)
        try:
            self.wanted = Outcome.of(partial(interpreter.run, reference), self.arguments)
        except IndexError as error:
            raise CauseAt(Phase.SYNC, InvalidInput("index", str(error))) from None
        is_graph = stage_of(reference) == "graph"
        self.expectation = interpreter.expect(reference, self.arguments, tf32=tf32) if is_graph else None

    def judge(self, outcome: Outcome) -> Finding:
        moved = drift(outcome.arrays, self.wanted.arrays)
        if self.expectation:
            verdict = self.expectation.judge(*outcome)
            if not (verdict.ok and verdict.vague):
                return Finding(None if verdict.ok else str(verdict), moved)
        if moved <= self.tolerance:
            return Finding(None, moved)
        reason = (
            "the error bounds are too wide to tell"
            if self.expectation
            else "there is no graph to give bounds"
        )
        return Finding(f"they drift by {moved:.1e}, where {self.tolerance:.1e} is allowed ({reason})", moved)
