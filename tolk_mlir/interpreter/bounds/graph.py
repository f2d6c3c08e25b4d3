"""Each graph op on intervals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from xdsl.ir import Operation

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels
from tolk_mlir.interpreter import graph, scalars
from tolk_mlir.interpreter.bounds import elementwise, softmax, sums
from tolk_mlir.interpreter.bounds.interval import Interval
from tolk_mlir.interpreter.scalars import Array

TF32_ROUNDOFF = 2.0**-11


class Evaluation:
    """One run of a function. Raises `IndexError` for an index that is out of range whatever the rounding."""

    def __init__(self, function: tolk.FuncOp, symbols: graph.Symbols, tf32: bool) -> None:
        self.symbols = symbols
        self.tf32 = tf32
        self.held = softmax.held_edges(graph.live_ops(function))
        self.may_raise = False
        """Whether rounding may put an index out of range."""

    def step(self, op: Operation, operands: list[Interval]) -> list[Interval]:
        from_sum = any(x.from_sum for x in operands)
        return [
            replace(found, from_sum=True) if from_sum and not found.from_sum else found
            for found in self._results(op, operands)
        ]

    def _results(self, op: Operation, operands: list[Interval]) -> Sequence[Interval]:
        match op:
            case tolk.ConstantOp() | tolk.DenseOp() | tolk.IotaOp():
                return [Interval.exactly(graph.evaluate(op, [], self.symbols)[0])]
            case tolk.ElementwiseOp():
                return [self._elementwise(op, operands)]
            case tolk.ReduceOp():
                found = sums.combine(op.kind.data, operands[0], _along(op.axes.data), blocked=True)
                return [found.rounded(op.tensor.dtype)]
            case tolk.ScanOp():
                return [sums.combine(op.kind.data, operands[0], graph.scan).rounded(op.tensor.dtype)]
            case tolk.ContractOp():
                return [self._contract(operands[0], operands[1], op.labels.data, op.tensor.dtype)]
            case tolk.OnlineContractOp():
                return self._online_contract(op, *operands)
            case tolk.SortOp():
                values, positions = _sort(operands[0])
                return [values.or_either_zero() if op.ties.data else values, positions]
            case tolk.GatherOp():
                return [self._gather(op, operands[0], operands[1:])]
            case tolk.ScatterOp():
                return [self._scatter(op, operands[0], operands[1], operands[2:])]
        assert isinstance(op, tolk.GraphOp)
        return [self._move(op, operands)]

    def _elementwise(self, op: tolk.ElementwiseOp, operands: list[Interval]) -> Interval:
        name = op.OPERATOR.name
        contracted = name == "mul" and op.tensor.dtype.is_float and _is_multiplied_out(op)
        if contracted and self.tf32 and op.tensor.dtype is DType.F32:
            operands = list(map(_as_tf32, operands))
        unrounded = elementwise.apply(name, operands, op.tensor.dtype)
        found = unrounded.rounded(op.tensor.dtype)
        if op in self.held and found.dtype.is_narrow_float:
            found = found.including(True, unrounded.low, unrounded.high)
        if op in self.held and name == "add" and found.dtype.is_float:
            # A position that a bias of -inf masks may be skipped, whatever its score.
            found = found.including(
                (operands[0].high == -np.inf) | (operands[1].high == -np.inf), -np.inf, -np.inf
            )
        if contracted:
            # FMA does not round a product, so one that would overflow may still cancel.
            finite = np.isfinite(operands[0].magnitude) & np.isfinite(operands[1].magnitude)
            largest = np.finfo(found.low.dtype).max
            found = found.including(finite & (found.low == np.inf), largest, largest)
            found = found.including(finite & (found.high == -np.inf), -largest, -largest)
        if name == "eq" and (axes := _searched_axes(op)) is not None:
            alone = (found.high.sum(axes, keepdims=True) == 1) & ~operands[1].nan
            found = replace(found, low=found.low | (found.high & alone))
        if softmax.makes_weights(op):
            return replace(found, drift=softmax.initial_drift(operands[0], found))
        return replace(found, drift=softmax.carried_drift(name, operands, found))

    def _move(
        self, op: tolk.GraphOp, operands: Sequence[Interval], indices: Sequence[Array] = ()
    ) -> Interval:
        def moved(part: Callable[[Interval], Any], fill: Any = None) -> Array:
            return graph.move(op, [*map(part, operands), *indices], self.symbols, fill)

        low = moved(lambda x: x.low)
        high = low if all(x.low is x.high for x in operands) else moved(lambda x: x.high)
        nan = moved(lambda x: x.nan, isinstance(op, tolk.PadOp) and math.isnan(op.scalar))
        drifts = isinstance(op, tolk.ViewOp) and operands[0].drift is not None
        return Interval(op.tensor.dtype, low, high, nan, drift=moved(lambda x: x.drift) if drifts else None)

    def _contract(self, left: Interval, right: Interval, labels: Labels, total: DType) -> Interval:
        def form(a: Array, b: Array) -> Array:
            return scalars.contract(a, b, labels)

        if not total.is_float:
            return sums.sum_integer_products(form, left, right, total)
        if self.tf32 and left.dtype is DType.F32:
            left, right = map(_as_tf32, (left, right))
        count = math.prod(left.low.shape[labels.left.index(label)] for label in labels.summed)
        return sums.sum_products(form, left, right, count, count, total)

    def _online_contract(
        self, op: tolk.OnlineContractOp, scores: Interval, values: Interval
    ) -> list[Interval]:
        dtype, axis = scores.dtype, graph.summed_axis(op)
        maximum = sums.combine("max", scores, _along([axis]))
        ends = (maximum.low, maximum.high, maximum.nan)
        low, high, nan = (np.broadcast_to(np.expand_dims(end, axis), scores.nan.shape) for end in ends)
        shifted = elementwise.apply("sub", [scores, Interval(dtype, low, high, nan)], dtype)
        weights = elementwise.apply("exp", [shifted], dtype)
        weights = replace(weights, drift=softmax.initial_drift(shifted, weights))
        narrow = weights.rounded(values.dtype)
        narrow = replace(narrow, drift=softmax.carried_drift("cast", [weights], narrow))
        total = sums.combine("add", weights, _along([axis]))
        return [maximum, total, self._contract(narrow, values, op.labels.data, dtype)]

    def _indices(self, indices: Sequence[Interval], shape: Sequence[int]) -> tuple[list[Array], Array]:
        """One choice of each index, in range if that is possible, and where there are other choices."""
        chosen = []
        for index, extent in zip(indices, shape, strict=False):
            self.may_raise |= bool((index.low < -extent).any() or (index.high >= extent).any())
            chosen.append(np.asarray(np.clip(0, index.low, index.high)))
        return chosen, reduce(np.logical_or, (index.uncertain for index in indices))

    def _gather(self, op: tolk.GatherOp, x: Interval, indices: list[Interval]) -> Interval:
        chosen, uncertain = self._indices(indices, x.low.shape)
        found = self._move(op, [x], chosen)
        if not uncertain.any():
            return found
        axes = tuple(range(len(indices)))
        where = uncertain.reshape(uncertain.shape + (1,) * (x.low.ndim - len(axes)))
        found = found.including(
            where, np.fmin.reduce(x.low, axes), np.fmax.reduce(x.high, axes), x.nan.any(axes)
        )
        return found.or_either_zero(where)

    def _scatter(
        self, op: tolk.ScatterOp, updates: Interval, base: Interval, indices: list[Interval]
    ) -> Interval:
        chosen, uncertain = self._indices(indices, base.low.shape)
        if op.kind.data == "set":
            return self._move(op, [updates, base], chosen).or_anything(uncertain.any())

        def fold(kind: str, flat: Array) -> Array:
            first, second = np.split(flat, [updates.low.size])
            return graph.scatter(kind, first, second.reshape(base.low.shape), chosen)

        pairs = ((updates.low, base.low), (updates.high, base.high), (updates.nan, base.nan))
        low, high, nan = (np.concatenate(pair, axis=None) for pair in pairs)
        found = sums.combine(op.kind.data, Interval(base.dtype, low, high, nan), fold)
        return found.rounded(base.dtype).or_anything(uncertain.any())


def _along(axes: Sequence[int]) -> sums.Fold:
    return lambda kind, x: scalars.reduce(kind, x, axes)


def _is_multiplied_out(op: tolk.ElementwiseOp) -> bool:
    """Whether `op` multiplies two views, and is only summed, as in `(a[:, :, None] * b).sum(1)`."""
    user = op.result.get_user_of_unique_use()
    while isinstance(user, tolk.ViewOp):
        user = user.result.get_user_of_unique_use()
    views = all(isinstance(factor.owner, tolk.ViewOp) for factor in op.operands)
    summed = isinstance(user, tolk.ReduceOp) and user.kind.data == "add"
    return views and summed and not op.tensor.dtype.is_narrow_float


def _searched_axes(op: Operation) -> tuple[int, ...] | None:
    """The axes, if `op` compares `x` with `x.max(axes, keepdims=True)` or the minimum, as an argmax does.

    Some element equals the extreme, so where only one can, it does.
    """
    x, other = op.operands
    if isinstance(other.owner, tolk.BroadcastOp):
        other = other.owner.input
    kept = tolk.tensor_of(other).shape
    source = other.owner.input.owner if isinstance(other.owner, tolk.ReshapeOp) else other.owner
    if not (isinstance(source, tolk.ReduceOp) and source.input is x and source.kind.data in ("max", "min")):
        return None
    aligned = tuple(1 if axis in source.axes.data else n for axis, n in enumerate(tolk.tensor_of(x).shape))
    return source.axes.data if (1,) * (len(aligned) - len(kept)) + kept == aligned else None


def _as_tf32(x: Interval) -> Interval:
    def moved(end: Array, direction: int) -> Array:
        step = np.maximum(np.abs(end) * TF32_ROUNDOFF, np.finfo(np.float32).tiny * TF32_ROUNDOFF)
        return np.where(np.isfinite(end) & (end != 0), end + direction * step, end)

    return replace(x, low=moved(x.low, -1), high=moved(x.high, 1))


def _sort(x: Interval) -> list[Interval]:
    """Sorting is monotonic, with NaN greatest. A position is known where no neighbour overlaps."""
    top = np.where(x.nan, np.nan, x.high) if x.dtype.is_float else x.high
    order = np.argsort(x.low, axis=-1, kind="stable")
    positions = Interval.exactly(order)
    low, tops = np.take_along_axis(x.low, order, -1), np.take_along_axis(top, order, -1)
    if x.is_exact:
        return [replace(Interval.exactly(low), dtype=x.dtype), positions]
    high = np.take_along_axis(top, np.argsort(top, axis=-1, kind="stable"), -1)
    nan = high != high
    if x.dtype.is_float:
        high = np.where(nan & (low == low), np.inf, high)
    rows = x.uncertain.any(-1, keepdims=True)
    meets_next = ~(np.maximum.accumulate(tops, -1)[..., :-1] < low[..., 1:])
    edge = np.zeros((*low.shape[:-1], 1), bool)
    crowded = np.concatenate([edge, meets_next], -1) | np.concatenate([meets_next, edge], -1)
    values = Interval(x.dtype, low, high, nan).or_either_zero(rows)
    return [values, positions.including(rows & crowded, 0, low.shape[-1] - 1)]
