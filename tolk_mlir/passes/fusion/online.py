"""The one-pass form of a softmax and its product with some values.

The state is the greatest score so far, and the two sums of `exp(score - greatest)`. When a block brings a
greater score, both sums are scaled down to match before the block's own terms are added:

    greater = max(greatest, max(scores))
    decay = exp(greatest - greater)
    total = total * decay + sum(exp(scores - greater))
    weighted = weighted * decay + exp(scores - greater) @ values

A block whose scores are all `-inf` changes nothing, so those that an index condition masks out are skipped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from tolk_mlir.algebra.index import Condition
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.named import axes_of, named_of
from tolk_mlir.passes.fusion.builder import KernelBuilder


def online_contract(
    build: KernelBuilder, scores: SSAValue, values: SSAValue, axis: str
) -> Sequence[SSAValue]:
    """The maximum, the total and the weighted sum along `axis`."""
    dtype = named_of(scores).dtype
    build.hint = "initial"
    lowest, zero = build.constant(-math.inf, dtype), build.constant(0, dtype)
    rows = named_of(scores).axes - {axis}

    def step(greatest: SSAValue, total: SSAValue, weighted: SSAValue) -> Sequence[SSAValue]:
        build.hint = "greater"
        greater = build.apply("max", greatest, build.reduce("max", scores, [axis]))
        # Until a row has met a score above -inf, subtracting its maximum would make NaN of every weight.
        shift = build.apply("select", build.apply("eq", greater, lowest), zero, greater)
        build.hint = "decay"
        decay = build.apply("exp", build.apply("sub", greatest, shift))
        build.hint = "shifted"
        shifted = build.apply("sub", scores, shift)
        build.hint = "weights"
        weights = build.apply("exp", shifted)
        rounded = build.apply("cast", weights, dtype=named_of(values).dtype)
        build.hint = "sums"
        total = build.apply("add", build.apply("mul", total, decay), build.reduce("add", weights, [axis]))
        return (
            greater,
            total,
            build.contract([rounded, values, build.apply("mul", weighted, decay)], [axis], dtype),
        )

    initial = {
        "greatest": build.broadcast(lowest, rows),
        "total": build.broadcast(zero, rows),
        "weighted": build.broadcast(zero, axes_of((scores, values)) - {axis}),
    }
    # An index out of range must be noticed under the mask too.
    needed = () if build.checks_indices_along(axis) else _unmasked(scores)
    greatest, total, weighted = build.loop(kernel.FoldOp, axis, initial, step, needed)
    # The plain formula gives NaN for a row that is masked throughout. This is NaN there, and zero elsewhere.
    build.hint = "final"
    poison = build.apply("sub", greatest, greatest)
    if not build.ranges.nonnegative(last := build.ranges.extents[axis] - 1):
        # With no scores at all the maximum is -inf too, but the sums are zero.
        poison = build.apply("select", build.test([last]), poison, zero)
    return greatest, build.apply("add", total, poison), build.apply("add", weighted, poison)


def _is_constant(value: SSAValue, low: float, high: float) -> bool:
    op = value.owner
    while isinstance(op, kernel.ApplyOp) and op.operator.data == "cast" and low == high:
        op = op.operands[0].owner
    return isinstance(op, kernel.ConstantOp) and low <= op.scalar <= high


def _implied(test: SSAValue, holds: bool) -> Condition:
    """An index condition that follows from `test` being true, or false."""
    op = test.owner
    if isinstance(op, kernel.TestOp) and not op.using:
        condition = op.condition.data
        return condition if holds else (-condition[0] - 1,) if len(condition) == 1 else ()
    if isinstance(op, kernel.ApplyOp) and op.operator.data == "not":
        return _implied(op.operands[0], not holds)
    if isinstance(op, kernel.ApplyOp) and op.operator.data == ("and" if holds else "or"):
        return _implied(op.operands[0], holds) + _implied(op.operands[1], holds)
    return ()


def _unmasked(score: SSAValue, depth: int = 8) -> Condition:
    """An index condition outside which `score` is masked with `-inf`."""
    op = score.owner
    if not isinstance(op, kernel.ApplyOp) or not named_of(score).dtype.is_float or not depth:
        return ()
    operator, operands = op.operator.data, list(op.operands)
    found: Condition = ()
    sources: list[SSAValue] = []
    if operator == "select":
        for holds, kept, other in ((True, operands[1], operands[2]), (False, operands[2], operands[1])):
            if _is_constant(other, -math.inf, -math.inf):
                found, sources = _implied(operands[0], holds), [kept]
    elif operator in ("add", "sub", "cast"):
        sources = operands if operator == "add" else operands[:1]
    elif operator in ("mul", "div") and _is_constant(operands[1], 1e-30, 1e30):
        sources = operands[:1]
    return tuple(dict.fromkeys(found + sum((_unmasked(source, depth - 1) for source in sources), ())))
