"""The records that describe a machine to the passes, which never ask for a target by name."""

from __future__ import annotations

from dataclasses import dataclass

CACHE_LINE = 64
"""In bytes, on every CPU that we describe."""


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    family: str
    """Which back end serves it: `cpu` or `nvptx`."""
    triple: str
    cpu: str
    features: frozenset[str]
    """LLVM's names for what is present, without the `+`."""
    vector_bytes: int
    """The widest access of one thread."""
    vector_registers: int
    cores: int
    """Cores or multiprocessors. It may steer how outputs are shared out, but never the order of a sum."""
    lanes: int = 1
    """Threads in a warp."""
    l1_bytes: int
    l2_bytes: int
    last_cache_bytes: int
