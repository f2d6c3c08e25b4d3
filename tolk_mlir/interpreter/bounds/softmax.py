"""The freedoms of the online rewrite, which may take any `exp(s - max s)` that is summed.

Such weights are formed against a running maximum and rescaled, and are normalised last, so inside a sum each
is rounded at another scale than the plain formula's. That is their `drift`. It counts only in sums: as a
result, a weight is judged like any other value. The scores of weights that are contracted may also be held
in f32 where the graph rounds them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue

from tolk_mlir.dialects import tolk
from tolk_mlir.interpreter.bounds.interval import Interval, roundoff, tiniest
from tolk_mlir.interpreter.scalars import Array

RESCALE_ROUNDINGS = 16


def operator_of(op: object) -> str | None:
    return op.OPERATOR.name if isinstance(op, tolk.ElementwiseOp) else None


def _source(value: SSAValue) -> object:
    """The op that makes `value`, past views and casts."""
    while isinstance(op := value.owner, tolk.ViewOp) or operator_of(op) == "cast":
        assert isinstance(op, Operation)
        value = op.operands[0]
    return op


def makes_weights(op: Operation) -> bool:
    if operator_of(op) != "exp" or operator_of(shift := _source(op.operands[0])) != "sub":
        return False
    assert isinstance(shift, Operation)
    maximum = _source(shift.operands[1])
    return isinstance(maximum, tolk.OnlineContractOp) or (
        isinstance(maximum, tolk.ReduceOp) and maximum.kind.data == "max"
    )


def held_edges(ops: Sequence[Operation]) -> set[object]:
    """The ops that make the scores of an attention group."""
    contracted: set[object] = set()
    held: set[object] = set()
    for op in reversed(ops):
        sources = [operand.owner for operand in op.operands]
        fusible = isinstance(op, tolk.ViewOp | tolk.ElementwiseOp)
        if isinstance(op, tolk.ContractOp) or (fusible and op in contracted):
            contracted.update(sources)
        if isinstance(op, tolk.OnlineContractOp):
            held.add(sources[0])
        elif (fusible and op in held) or (op in contracted and makes_weights(op)):
            held.update(sources)
    return held


def initial_drift(shifted: Interval, weights: Interval) -> Array:
    dtype = weights.dtype
    distance = np.minimum(shifted.magnitude, 1000).astype(np.float64)
    relative = roundoff(dtype) * (2 + 2 * distance) + RESCALE_ROUNDINGS * roundoff(dtype.computed_as)
    return np.where(shifted.high > -np.inf, weights.high * relative + tiniest(dtype), 0)


def carried_drift(name: str, operands: Sequence[Interval], result: Interval) -> Array | None:
    """The drift of an elementwise op's result, if the op is linear in an operand that has any."""
    dtype = result.dtype
    drifts = [np.zeros(()) if x.drift is None else x.drift for x in operands]
    if not dtype.is_float or all(x.drift is None for x in operands):
        return None
    if name == "select":
        return np.maximum(np.where(operands[0].high, drifts[1], 0), np.where(operands[0].low, 0, drifts[2]))
    if name == "cast":
        scaled = drifts[0]
    elif name == "mul":
        scaled = drifts[0] * operands[1].magnitude + drifts[1] * operands[0].magnitude
    elif name == "div":
        scaled = drifts[0] / np.minimum(np.abs(operands[1].low), np.abs(operands[1].high))
    else:
        return None
    rounding = 4 * roundoff(dtype) * result.magnitude.astype(np.float64) + tiniest(dtype)
    return np.where(scaled > 0, scaled + rounding, 0)
