"""The meaning of each instruction, a family to a module. Importing this package fills the table in
`decoding`."""

from tolk_mlir.runtime.sim.instructions import (
    accesses,
    barriers,
    bulk,
    conversions,
    floats,
    integers,
    matrices,
    mbarriers,
    warpgroups,
    warps,
)

__all__ = [
    "accesses",
    "barriers",
    "bulk",
    "conversions",
    "floats",
    "integers",
    "matrices",
    "mbarriers",
    "warpgroups",
    "warps",
]
