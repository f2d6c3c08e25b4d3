"""RNN, GRU and LSTM, written out for the sequence length at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

from tolk_mlir.onnx.known import fixed
from tolk_mlir.onnx.operators.control import steps
from tolk_mlir.onnx.operators.elementwise import ACTIVATIONS
from tolk_mlir.onnx.operators.reductions import real
from tolk_mlir.onnx.operators.registry import choice, converts
from tolk_mlir.onnx.operators.shapes import along, parts_of
from tolk_mlir.ops import elementwise, nn
from tolk_mlir.ops.movement import expand_dims, moveaxis, stack
from tolk_mlir.ops.values import Value, apply, full, lift, materialize, where

Activation = Callable[[Value], Value]
Cell = Callable[[int, Value, Value, Value, list[Value], list[Activation]], list[Value]]
"""Takes the direction, a step's projected input, the recurrent weight and bias, state, and activations."""


def _affine(x: Value, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return alpha * x + beta


def _scaled_tanh(x: Value, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * apply("tanh", beta * x)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name.lower(): function for name, function in ACTIVATIONS.items()},
    "relu": nn.relu,
    "sigmoid": nn.sigmoid,
    "tanh": lambda x: apply("tanh", x),
    "affine": _affine,
    "scaledtanh": _scaled_tanh,
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each function takes the next alpha and beta only if it has such a parameter."""
    found, left = list[Activation](), {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        choice("activations", name.lower(), list(_FUNCTIONS))
        function = _FUNCTIONS[name.lower()]
        taken = {key: left[key].pop(0) for key in left if left[key] and key in signature(function).parameters}
        found.append(partial(function, **taken))
    return found


def _gates(x: Value, count: int, axis: int = -1) -> tuple[Value, ...]:
    return parts_of(x, axis, [x.shape[axis] // count] * count)


def _clipped(x: Value, clip: float | None) -> Value:
    return x if clip is None else elementwise.clip(x, -clip, clip)


def _recur(
    cell: Cell,
    usual: Sequence[str],
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    direction: str,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    hidden_size: int = 0,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Value, ...]:
    choice("direction", direction, ("forward", "reverse", "bidirectional"))
    x, weights, recurrences, biases, lengths = inputs
    wide, sides = (
        moveaxis(real(x), layout, 0),
        [False, True] if direction == "bidirectional" else [direction == "reverse"],
    )
    functions = _activations(activations or [*usual] * len(sides), activation_alpha, activation_beta)
    zeros, outputs, finals = full((wide.shape[1], recurrences.shape[-1]), 0, wide.dtype), [], []
    for side, is_backward in enumerate(sides):
        weight, recurrence = (real(along(item, 0, side)) for item in (weights, recurrences))
        bias = full([weight.shape[0] * 2], 0, wide.dtype) if biases is None else real(along(biases, 0, side))
        input_bias, recurrent_bias = _gates(bias, 2)
        projected = materialize(nn.linear(wide, weight, input_bias))
        state = [zeros if item is None else real(along(item, layout, side)) for item in initial]
        own, rows = functions[side * len(usual) : (side + 1) * len(usual)], {}
        for step in steps(fixed(wide.shape[0]))[:: -1 if is_backward else 1]:
            new = cell(side, along(projected, 0, step), recurrence, recurrent_bias, state, own)
            rows[step] = new[0]
            if lengths is not None:
                is_live = expand_dims(lengths > step, 1)
                new = [where(is_live, a, b) for a, b in zip(new, state, strict=True)]
                rows[step] = where(is_live, new[0], 0.0)
            state = [materialize(item) for item in new]
        outputs.append(stack([rows[step] for step in sorted(rows)]))
        finals.append(state)
    whole = moveaxis(stack(outputs, 1), 2, 0) if layout else stack(outputs, 1)
    return tuple(
        lift(item, x.dtype) for item in (whole, *(stack(f, layout) for f in zip(*finals, strict=True)))
    )


@converts("RNN")
def _rnn(
    x: Value,
    weights: Value,
    recurrences: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    clip: float | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    def cell(
        _: int, row: Value, weight: Value, bias: Value, state: list[Value], f: list[Activation]
    ) -> list[Value]:
        return [f[0](_clipped(row + nn.linear(state[0], weight, bias), clip))]

    return _recur(cell, ["Tanh"], (x, weights, recurrences, biases, lengths), [hidden], **attributes)


@converts("GRU")
def _gru(
    x: Value,
    weights: Value,
    recurrences: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    clip: float | None = None,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    def cell(
        _: int, row: Value, weight: Value, bias: Value, state: list[Value], f: list[Activation]
    ) -> list[Value]:
        given, (old,) = _gates(row, 3), state
        recurred = _gates(nn.linear(old, weight, bias), 3)
        update, reset = (f[0](_clipped(given[gate] + recurred[gate], clip)) for gate in (0, 1))
        if linear_before_reset:
            kept = reset * recurred[2]
        else:
            kept = nn.linear(reset * old, _gates(weight, 3, 0)[2], _gates(bias, 3)[2])
        return [(1 - update) * f[1](_clipped(given[2] + kept, clip)) + update * old]

    return _recur(
        cell, ["Sigmoid", "Tanh"], (x, weights, recurrences, biases, lengths), [hidden], **attributes
    )


@converts("LSTM")
def _lstm(
    x: Value,
    weights: Value,
    recurrences: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    clip: float | None = None,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    def cell(
        side: int, row: Value, weight: Value, bias: Value, state: list[Value], f: list[Activation]
    ) -> list[Value]:
        sums = _gates(row + nn.linear(state[0], weight, bias), 4)

        def gate(number: int, seen: Value) -> Value:
            total = sums[number]
            if peepholes is not None:
                total = total + _gates(real(along(peepholes, 0, side)), 3)[number] * seen
            return f[0](_clipped(total, clip))

        admit = gate(0, state[1])
        keep = 1 - admit if input_forget else gate(2, state[1])
        new = keep * state[1] + admit * f[1](_clipped(sums[3], clip))
        return [gate(1, new) * f[2](new), new]

    inputs = x, weights, recurrences, biases, lengths
    return _recur(cell, ["Sigmoid", "Tanh", "Tanh"], inputs, [hidden, memory], **attributes)
