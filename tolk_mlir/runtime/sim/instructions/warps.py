"""Exchanges between the lanes of a warp: shuffles, votes, reductions and elections. None of them orders
memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tolk_mlir.runtime.sim.decoding import Decoder, Step, effect, listed
from tolk_mlir.runtime.sim.hazards import Hazard, Kind, Refusal
from tolk_mlir.runtime.sim.instructions.integers import PLAIN
from tolk_mlir.runtime.sim.numbers import Array
from tolk_mlir.runtime.sim.state import Lanes, State
from tolk_mlir.runtime.sim.syntax import Instruction, Operand, integer


def _ballot(mask: Array) -> Array:
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(32)


def _whole_warp(members: Operand) -> Callable[[State, Lanes], None]:
    """Refuse a member mask that is not the whole warp, and return the check that the warp is there."""
    if not isinstance(members, str) or integer(members) % 2**32 != 0xFFFFFFFF:
        raise Refusal("the member mask must be the constant for a whole warp")

    def check(state: State, lanes: Lanes) -> None:
        if not lanes.everyone and (state.alive & ~lanes.mask).reshape(-1, 32)[lanes.warps].any():
            raise Hazard(Kind.DIVERGENCE, "a thread in the member mask does not take part")

    return check


@effect(r"shfl\.sync\.(up|down|bfly|idx)\.b32", together=1)
def _shuffle(decoder: Decoder, instruction: Instruction, mode: str) -> Step:
    destination, *operands, members = instruction.operands
    value, distance, bounds = (decoder.source(operand, "s32") for operand in operands)
    targets = [
        decoder.target(item, name) for item, name in zip(listed(destination), ("b32", "pred"), strict=False)
    ]
    check = _whole_warp(members)

    def step(state: State, lanes: Lanes) -> None:
        check(state, lanes)
        lane = lanes.threads & 31
        amount, limits = (
            item if len(item) == 1 else lanes.take(item) for item in (distance(state), bounds(state))
        )
        amount, segment = amount & 31, limits >> 8 & 31
        last = lane & segment | limits & 31 & ~segment
        if mode == "idx":
            other = lane & segment | amount & ~segment
        else:
            other = lane ^ amount if mode == "bfly" else lane + (amount if mode == "down" else -amount)
        valid = other >= last if mode == "up" else other <= last
        origin = lanes.threads + (other - lane) * valid
        if not lanes.whole and not lanes.mask[origin].all():
            raise Hazard(Kind.DIVERGENCE, "a shuffle reads from a thread that has ended")
        values = np.broadcast_to(value(state), state.size).take(origin)
        for target, result in zip(targets, (values, valid), strict=False):
            state.put(target.slot, lanes, result)

    return step


@effect(r"vote\.sync\.(all|any|uni)\.(pred)", together=1)
@effect(r"vote\.sync\.(ballot)\.(b32)", together=1)
def _vote(decoder: Decoder, instruction: Instruction, mode: str, name: str) -> Step:
    destination, operand, members = instruction.operands
    target, source, check = (
        decoder.target(destination, name),
        decoder.source(operand, "pred"),
        _whole_warp(members),
    )

    def step(state: State, lanes: Lanes) -> None:
        check(state, lanes)
        ayes, present = _ballot(lanes.mask & source(state)), _ballot(lanes.mask)
        results = {
            "ballot": ayes,
            "any": ayes != 0,
            "all": ayes == present,
            "uni": (ayes == 0) | (ayes == present),
        }
        state.put(target.slot, lanes, lanes.take(results[mode]))

    return step


@effect(r"redux\.sync\.(add|min|max)\.([su]32)", together=1)
@effect(r"redux\.sync\.(and|or|xor)\.(b32)", together=1)
def _reduce(decoder: Decoder, instruction: Instruction, operation: str, name: str) -> Step:
    destination, operand, members = instruction.operands
    target, source, check = (
        decoder.target(destination, name),
        decoder.source(operand, name),
        _whole_warp(members),
    )

    def step(state: State, lanes: Lanes) -> None:
        check(state, lanes)
        values = lanes.take(source(state))
        _, starts, counts = np.unique(lanes.threads >> 5, return_index=True, return_counts=True)
        totals = PLAIN[operation].reduceat(values, starts, dtype=values.dtype)  # type: ignore[attr-defined]
        state.put(target.slot, lanes, totals.repeat(counts))

    return step


@effect(r"elect\.sync", together=1, since=90)
def _elect(decoder: Decoder, instruction: Instruction) -> Step:
    destination, members = instruction.operands
    number, flag = listed(destination)
    set_number, set_flag, check = (
        decoder.targets(number, "b32"),
        decoder.targets(flag, "pred"),
        _whole_warp(members),
    )

    def step(state: State, lanes: Lanes) -> None:
        check(state, lanes)
        leader = lanes.take(lanes.mask.reshape(-1, 32).argmax(1).repeat(32))
        set_number(state, lanes, leader.astype(np.uint32))
        set_flag(state, lanes, leader == lanes.threads & 31)

    return step
