"""Moving elements between the lanes of vectors, in steps that each map to one or two instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tolk_mlir.lowering.builder import Builder, Value

_BLOCK_BITS = 128
"""x86 interleaves cheaply only within blocks of this size."""


def concatenate(b: Builder, parts: Sequence[Value]) -> Value:
    """One vector of equally long `parts`, whose number is a power of two."""
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.lanes)
        parts = [b.shuffle(low, high, lanes) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def side_by_side(
    b: Builder, function: Callable[[Value], Value], values: Sequence[Value], most: int
) -> list[Value]:
    """`function`, which works lane by lane, of each value. Up to `most` vectors go through it as one."""
    pending = [value for value in dict.fromkeys(values) if value.type.lanes > 1]
    results: dict[Value, Value] = {}
    while pending:
        count = 1 << min(len(pending), most).bit_length() - 1
        parts, pending = pending[:count], pending[count:]
        whole, lanes = function(concatenate(b, parts)), parts[0].type.lanes
        results |= {
            part: b.shuffle(whole, None, range(i * lanes, (i + 1) * lanes)) for i, part in enumerate(parts)
        }
    return [results[value] if value in results else function(value) for value in values]


def pick(b: Builder, sources: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """The vector of the given `(source, lane)` pairs, from sources of one type."""
    used = sorted({source for source, _ in picks})
    if len(used) <= 2:
        first, second = sources[used[0]], sources[used[-1]]
        lanes = [lane + first.type.lanes * (source != used[0]) for source, lane in picks]
        return b.shuffle(first, second if len(used) == 2 else None, lanes)
    halves = used[: len(used) // 2], used[len(used) // 2 :]
    filled = [[p if p[0] in half else (half[0], 0) for p in picks] for half in halves]
    blend = [lane + len(picks) * (source in halves[1]) for lane, (source, _) in enumerate(picks)]
    return b.shuffle(pick(b, sources, filled[0]), pick(b, sources, filled[1]), blend)


def transpose(b: Builder, vectors: Sequence[Value]) -> list[Value]:
    """Transpose the squares that `vectors`, a power of two of them, form side by side. It is its own inverse.

    a0 a1 a2 a3        a0 b0 a2 b2
    b0 b1 b2 b3   ->   a1 b1 a3 b3
    """
    count, lanes = len(vectors), vectors[0].type.lanes
    side = min(count, max(_BLOCK_BITS // vectors[0].type.bits, 1))
    low = [i - i % side + i % side // 2 + i % 2 * lanes for i in range(lanes)]
    high = [lane + side // 2 for lane in low]
    result: list[Value] = []
    for start in range(0, count, side):
        square = vectors[start : start + side]
        for _ in range(side.bit_length() - 1):
            pairs = zip(square[: side // 2], square[side // 2 :], strict=True)
            square = [b.shuffle(first, second, mask) for first, second in pairs for mask in (low, high)]
        result += square
    while side < count:
        low = [i - side + lanes if i & side else i for i in range(lanes)]
        high = [lane + side for lane in low]
        result = [
            b.shuffle(result[i & ~side], result[i | side], high if i & side else low) for i in range(count)
        ]
        side *= 2
    return result


def tree(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Combine neighbours, and then their results, until one is left."""
    while len(values) > 1:
        pairs = [combine(left, right) for left, right in zip(values[::2], values[1::2], strict=False)]
        values = [*pairs, *values[2 * len(pairs) :]]
    return values[0]


def across_lanes(
    b: Builder, vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1
) -> Value:
    """Combine the halves of a vector until a scalar is left, or so many lanes."""
    while vector.type.lanes > lanes:
        half = vector.type.lanes // 2
        vector = combine(b.shuffle(vector, None, range(half)), b.shuffle(vector, None, range(half, 2 * half)))
    return vector
