"""The table of opcodes, and the `Decoder` that turns operands into closures.

Each entry is a regular expression for a whole opcode, so that a modifier which no entry spells out is
refused. `pure` entries give a NumPy function of registers; `effect` entries build a `Step` that may touch
anything.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tolk_mlir.runtime.sim.hazards import Refusal
from tolk_mlir.runtime.sim.numbers import TYPES, UNSIGNED, Array, Type, bits_of
from tolk_mlir.runtime.sim.state import Lanes, State
from tolk_mlir.runtime.sim.syntax import Address, Entry, Instruction, Operand, Register, integer

Step = Callable[[State, Lanes], None]
Source = Callable[[State], Array]
Gate = Callable[[State, Array], Array]
"""Of the threads waiting to start a block, those that may."""

_Builder = TypeVar("_Builder", bound=Callable[..., Any])


class Pure(NamedTuple):
    function: Callable[..., Any]
    result: str
    sources: Sequence[str]
    resizes: bool = False
    """Whether a register may be wider than its type."""


@dataclass(frozen=True)
class Opcode:
    pattern: str
    build: Callable[..., Any]
    pure: bool = False
    together: int = 0
    """How many warps must be in the block as one."""
    before: Callable[..., Gate] | None = None
    after: Gate | None = None
    since: int = 80


_TABLE: list[Opcode] = []


def effect(pattern: str, **traits: Any) -> Callable[[_Builder], _Builder]:
    """Register `build(decoder, instruction, *groups) -> Step`."""

    def register(build: _Builder) -> _Builder:
        _TABLE.append(Opcode(pattern, build, **traits))
        return build

    return register


def pure(pattern: str) -> Callable[[_Builder], _Builder]:
    """Register `build(*groups) -> Pure`."""
    return effect(pattern, pure=True)


@cache
def look_up(opcode: str) -> tuple[Opcode, Any]:
    """The entry for `opcode`, with its `Pure` or else the groups that its pattern matched."""
    for entry in _TABLE:
        if match := re.fullmatch(entry.pattern, opcode):
            return entry, entry.build(*match.groups()) if entry.pure else match.groups()
    raise Refusal(f"the simulator does not know `{opcode}`")


def literal(text: str, dtype: Type) -> Array:
    if text[:2] in ("0f", "0F", "0d", "0D"):
        width = 4 if text[1] in "fF" else 8
        value = np.array([int(text[2:], 16)], f"u{width}").view(f"f{width}")
        return value.view(dtype) if dtype.itemsize == width else value.astype(dtype)
    if "." in text:
        return np.array([float(text)], dtype)
    if dtype.kind == "b":
        return np.array([integer(text) != 0])
    return np.array([integer(text) % (1 << bits_of(dtype))], UNSIGNED[bits_of(dtype)]).view(dtype)


SPECIAL = re.compile(
    r"%(?:(?:n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.[xyz]|laneid|warpid|cluster_n?ctarank|dynamic_smem_size)"
)

# What a register holds before it is written: a NaN in every float format, and no plausible index.
_UNSET = {
    bits: np.array([0x7FFF7FFF7FFF7FFF % (1 << bits)]).astype(dtype) for bits, dtype in UNSIGNED.items()
}


class Decoder:
    """Literals, symbols and special registers get slots too, so that every source is read in the same way."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.initial = [_UNSET[bits] for bits in entry.register_bits]
        self.named: dict[tuple[str, int], int] = {}
        """Slots to fill at each launch, by name and width."""
        self._literals: dict[tuple[str, Type], int] = {}
        self._symbols = {variable.name for variable in (*entry.parameters, *entry.variables)}

    def slot(self, operand: Operand, dtype: Type) -> int | None:
        """Where `operand` is, if it can be read as `dtype` by a view."""
        if isinstance(operand, Register):
            return operand.slot if operand.bits == bits_of(dtype) and not operand.negated else None
        if not isinstance(operand, str):
            return None
        if operand[0] in "-0123456789":
            slot = self._literals.setdefault((operand, dtype), len(self.initial))
            if slot == len(self.initial):
                self.initial.append(literal(operand, dtype))
        elif operand.partition("+")[0] in self._symbols or SPECIAL.fullmatch(operand):
            slot = self.named.setdefault((operand, bits_of(dtype)), len(self.initial))
            if slot == len(self.initial):
                self.initial.append(_UNSET[bits_of(dtype)])
        else:
            raise Refusal(f"{operand} is not declared")
        return slot

    def source(self, operand: Operand, name: str, *, resizes: bool = False) -> Source:
        dtype = TYPES[name]
        if isinstance(operand, list) and len(operand) == 1:
            operand = operand[0]
        if (slot := self.slot(operand, dtype)) is not None:
            return lambda state: state.registers[slot].view(dtype)
        if isinstance(operand, Register) and operand.negated and name == "pred":
            return lambda state: ~state.registers[operand.slot]
        if isinstance(operand, Register) and resizes and operand.bits > bits_of(dtype):
            held, wanted = UNSIGNED[operand.bits], UNSIGNED[bits_of(dtype)]
            return lambda state: state.registers[operand.slot].view(held).astype(wanted).view(dtype)
        raise Refusal(f"an operand is not of type .{name}")

    def sources(
        self, operand: Operand, name: str, *, resizes: bool = False
    ) -> Callable[[State, Lanes], Array]:
        """A vector operand, as an array with a row for each of the lanes."""
        parts = [self.source(item, name, resizes=resizes) for item in listed(operand)]

        def gather(state: State, lanes: Lanes) -> Array:
            values = np.empty((state.size, len(parts)), TYPES[name])
            for column, part in enumerate(parts):
                values[:, column] = part(state)
            return values if lanes.whole else values.take(lanes.threads, 0)

        return gather

    def targets(
        self, operand: Operand, name: str, *, resizes: bool = False
    ) -> Callable[[State, Lanes, Array], None]:
        """The inverse of `sources`."""
        dtype = TYPES[name]
        registers = [
            (column, self.target(item, name, resizes=resizes))
            for column, item in enumerate(listed(operand))
            if item != "_"
        ]

        def scatter(state: State, lanes: Lanes, values: Array) -> None:
            columns = np.ascontiguousarray(values.view(dtype).reshape(lanes.count, -1).T)
            for column, register in registers:
                state.put(register.slot, lanes, extended(columns[column], register.bits))

        return scatter

    def target(self, operand: Operand, name: str, *, resizes: bool = False) -> Register:
        bits = bits_of(TYPES[name])
        if isinstance(operand, Register) and (operand.bits == bits or (resizes and operand.bits > bits)):
            return operand
        raise Refusal(f"the destination is not a register of type .{name}")

    def address(self, operand: Operand) -> Source:
        """The address as int64."""
        if not isinstance(operand, Address):
            raise Refusal("an address is expected")
        offset = operand.offset
        if isinstance(operand.base, Register) and operand.base.bits == 32:
            short, wrapped = self.source(operand.base, "u32"), offset % 2**32
            return lambda state: (short(state) + wrapped).astype(np.int64)
        base = self.source(operand.base, "s64")
        return (lambda state: base(state) + offset) if offset else base

    def pure(self, instruction: Instruction, meaning: Pure, *, private: bool) -> Step:
        """`private` says that no thread outside this block can need the destination's old value."""
        destination, *operands = instruction.operands
        if len(operands) != len(meaning.sources):
            raise Refusal(f"{len(meaning.sources)} sources are expected")
        function = meaning.function
        slot, bits, _ = self.target(destination, meaning.result, resizes=meaning.resizes)
        sources = [
            self.source(operand, name, resizes=meaning.resizes)
            for operand, name in zip(operands, meaning.sources, strict=True)
        ]
        resized = bits != bits_of(TYPES[meaning.result])

        def step(state: State, lanes: Lanes) -> None:
            value = function(*[source(state) for source in sources])
            if resized:
                value = extended(value, bits)
            if not (private or lanes.everyone):
                value = np.where(lanes.mask, value, state.registers[slot].view(value.dtype))
            state.registers[slot] = value

        return step


def listed(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def immediate(operand: Operand) -> int:
    if not isinstance(operand, str):
        raise Refusal("a number is expected")
    return integer(operand)


def extended(value: Array, bits: int) -> Array:
    """`value` in a register that may be wider: signed types extend their sign, and the others zeros."""
    if bits == bits_of(value.dtype):
        return value
    return (value if value.dtype.kind == "i" else value.view(UNSIGNED[value.itemsize * 8])).astype(
        UNSIGNED[bits]
    )
