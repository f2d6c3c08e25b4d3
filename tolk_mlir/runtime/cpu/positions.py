"""Symbols that say where a program reads and writes but size nothing, as `t` does in `cache[t] = v`.

Such a symbol arrives as the length of an empty input. One native call serves every value that the program's
requirements allow, so a position that changes at each call is not planned again.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping

from tolk_mlir.algebra.index import ZERO, Call, Index
from tolk_mlir.artifact.program import Program, Storage


def positions_of(program: Program) -> dict[int, str]:
    """Each position, by the number of the input whose first dimension it is."""
    found: dict[str, int] = {}
    sizes: list[Index] = [program.arena, *(launch.repeat for launch in program.launches)]
    for number, buffer in enumerate(program.buffers):
        name = (
            buffer.shape[0].atom if buffer.storage is Storage.INPUT and buffer.shape[1:] == (ZERO,) else None
        )
        if name is None or isinstance(name, Call) or found.setdefault(name, number) != number:
            sizes += (*buffer.shape, *filter(None, [buffer.offset]))
    for kernel in program.kernels:
        sizes += kernel.tasks, kernel.scratch, kernel.operations, kernel.traffic
    for requirement in program.requirements:
        names = requirement.value.variables & found.keys()
        if len(names) > 1 or any(requirement.value.stride(name) is None for name in names):
            sizes.append(requirement.value)
    sizing = {name for size in sizes for name in size.variables}
    # A kernel that took the input itself would need its address.
    taken = {number for launch in program.launches for number in launch.buffers}
    return {number: name for name, number in found.items() if name not in sizing and number not in taken}


def allowed_values(program: Program, name: str, symbols: Mapping[str, int]) -> range:
    """The values of a position that meet the requirements, while the other symbols stay as they are."""
    least, most = 0, sys.maxsize - 1
    for requirement in program.requirements:
        if name in requirement.value.variables:
            start, following = (requirement.value.evaluate({**symbols, name: value}) for value in (0, 1))
            if (slope := following - start) > 0:
                least = max(least, -(start // slope))
            elif slope < 0:
                most = min(most, start // -slope)
    return range(least, most + 1)
