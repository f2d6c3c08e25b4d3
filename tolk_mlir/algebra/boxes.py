"""Which masked accesses to a matrix a GPU's copy units can make for us.

The copy engine moves a box of a strided tensor, and itself clips it at the tensor's edges. So

    x[4096*b + 64*(128*i + r) + c] where (128*i + r < n)

is the box at (0, 128*i, b) of a tensor with extents (64, n, ...). A dimension that no condition clips starts
at 0, and the third takes whatever is left of the offset.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tolk_mlir.algebra.index import ONE, ZERO, Condition, Index, ceil_div, variables_of
from tolk_mlir.algebra.ranges import Ranges

CHUNK = 16
"""The bytes that addresses and strides must be multiples of."""
LARGEST_BOX = 256
"""Elements along any one dimension."""


class Box(NamedTuple):
    """In elements, and innermost first."""

    corner: tuple[Index, ...]
    extents: tuple[Index, ...]
    strides: tuple[Index, ...]
    """Of all but the innermost dimension."""


def _plainly_nonnegative(value: Index) -> bool:
    return value.offset >= 0 and not value.calls() and all(scale > 0 for _, scale in value.terms)


def box_of(
    offset: Index,
    condition: Condition,
    dims: Mapping[str, int],
    size: Index,
    itemsize: int,
    symbols: frozenset[str],
) -> Box | None:
    """`dims` are the sizes of the column and then the row dimension, and `size` is that of the buffer."""
    column, row = dims
    pitch = offset.stride(row)
    if offset.stride(column) != 1 or pitch is None or pitch == 0:
        return None
    corner, extents = dict.fromkeys(dims, ZERO), {dim: Index.of(length) for dim, length in dims.items()}
    clipped = []
    for part in condition:
        dim, *others = part.variables & dims.keys() or (None,)
        if dim is None or others or dim in clipped or part.stride(dim) != -1:
            return None
        clipped.append(dim)
        fixed = [term for term in part.terms if all(variables_of(atom) <= symbols for atom in term[0])]
        extents[dim] = Index(tuple(fixed), part.offset + 1)
        corner[dim] = extents[dim] - 1 - part - Index.var(dim)
    rest = offset - (corner[row] + Index.var(row)) * pitch - corner[column] - Index.var(column)
    step = rest.divisor or CHUNK // itemsize
    aligned = all(value.divisor * itemsize % CHUNK == 0 for value in (pitch, rest, corner[column]))
    # A quotient or remainder of variables, as a batch that is broadcast leaves, is never negative either.
    forwards = rest.offset >= 0 and all(scale > 0 for _, scale in rest.terms)
    forwards &= all(_plainly_nonnegative(argument) for call in rest.calls() for argument in call.args)
    if not (aligned and forwards and pitch.variables <= symbols):
        return None
    if not all(map(_plainly_nonnegative, (pitch, *corner.values()))):
        return None
    depth = ONE if rest == 0 else ceil_div(size, step)
    return Box((*corner.values(), rest // step), (*extents.values(), depth), (pitch, Index.of(step)))


def moves_whole(offset: Index, condition: Condition, dim: str, count: int) -> bool:
    """Whether each `count` elements along `dim` are adjacent, aligned as a whole, and all masked or none."""
    variable = within = Index.var(dim)
    if offset.stride(dim) is None:
        # Along flattened axes it jumps, but perhaps only between such runs.
        ranges = Ranges()
        within = ranges.declare("#within", count)
        offset = ranges.simplify(offset.substitute({dim: variable * count + within}))
    if offset.stride(str(within)) != 1 or (offset - within).divisor % count:
        return False
    for part in condition:
        stride = part.stride(dim)
        if stride != 0 and (
            stride not in (1, -1) or (part - variable * stride + (stride == -1)).divisor % count
        ):
            return False
    return True
