"""What the simulator raises: `Refusal` for PTX that it will not run, and `Hazard` for PTX that misbehaves."""

from __future__ import annotations

from enum import Enum


class Refusal(Exception):
    """The text is malformed, or holds an opcode, modifier or directive that the simulator does not know."""


class Kind(Enum):
    RACE = "race"
    UNWRITTEN = "unwritten"
    IN_FLIGHT = "in_flight"
    OUT_OF_BOUNDS = "out_of_bounds"
    MISALIGNED = "misaligned"
    READ_ONLY = "read_only"
    DEADLOCK = "deadlock"
    DIVERGENCE = "divergence"
    PROXY_FENCE = "proxy_fence"
    ACCUMULATOR = "accumulator"
    BARRIER_PHASE = "barrier_phase"
    ILLEGAL = "illegal"


class Hazard(Exception):
    """`place` names the kernel and instruction, once the exception has left the launch."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail
        self.place = ""

    def __str__(self) -> str:
        return f"{self.place}: {self.detail}" if self.place else self.detail
