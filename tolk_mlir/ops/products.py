"""Sums of products: `einsum` by labels, and `matmul`.

Narrow floats are multiplied and summed in f32, and an operand is never broadcast along a label that it lacks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, Index, product
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels
from tolk_mlir.ops.graph import current
from tolk_mlir.ops.movement import permute, reindex, reshape, squeeze
from tolk_mlir.ops.reductions import reduce
from tolk_mlir.ops.values import (
    DTypeLike,
    Operand,
    Value,
    broadcast_shapes,
    conform,
    dtype_of,
    emit,
    lift,
    promoted,
)

_TYPICAL_SIZE = 256
"""Stands for a symbol when the order of a chain of products is chosen."""


class _Term(NamedTuple):
    value: Value
    labels: tuple[str, ...]


def contract(
    operands: Sequence[Operand],
    labels: Sequence[Sequence[str]],
    result: Sequence[str],
    dtype: DTypeLike = None,
) -> Value:
    """An einsum with a name for each axis. `dtype` is the result's; by default it is the operands'."""
    values = [lift(operand) for operand in operands]
    common = promoted(values)
    extents: dict[str, Index] = {}
    for value, names in zip(values, labels, strict=True):
        for name, extent in zip(names, value.shape, strict=True):
            (extents[name],) = broadcast_shapes((extents.get(name, ONE),), (extent,))
    if len(set(result)) < len(result) or not extents.keys() >= set(result):
        raise ValueError("each output subscript must appear once, and in some input")
    terms = [_plain(lift(v, common), tuple(names), extents) for v, names in zip(values, labels, strict=True)]
    while True:
        uses = Counter([*result, *(name for term in terms for name in term.labels)])
        terms = [_summed(term, uses) for term in terms]
        if len(terms) == 1:
            break
        first, second = min(combinations(terms, 2), key=lambda pair: _cost(pair, extents))
        terms = [term for term in terms if term is not first and term is not second]
        kept = dict.fromkeys([*result, *(name for term in terms for name in term.labels)])
        terms.append(_multiplied(first, second, list(kept), extents))
    value, names = terms[0]
    is_view = len(values) == 1 and extents.keys() == set(result)
    if not is_view and not isinstance(value.ssa.owner, tolk.ContractOp | tolk.ReduceOp):
        value = reduce("add", value, ())
    value = permute(value, [names.index(name) for name in result if name in names])
    return lift(
        reshape(value, [extents[name] for name in result]), common if dtype is None else dtype_of(dtype)
    )


def _plain(value: Value, names: tuple[str, ...], extents: dict[str, Index]) -> _Term:
    """Without axes of size 1, and with the diagonal taken of repeated labels."""
    graph = current()
    fits = [n != 1 and graph.same(n, extents[name]) for name, n in zip(names, value.shape, strict=True)]
    if {name for name, fit in zip(names, fits, strict=True) if fit} & {
        name for name, fit in zip(names, fits, strict=True) if not fit
    }:
        raise ValueError("the dimensions of a repeated subscript don't match")
    value = squeeze(value, [axis for axis, fit in enumerate(fits) if not fit])
    names = tuple(name for name, fit in zip(names, fits, strict=True) if fit)
    value, distinct = conform(value, tuple(extents[name] for name in names)), tuple(dict.fromkeys(names))
    if distinct != names:
        places = dict(zip(distinct, tolk.coordinates(len(distinct)), strict=True))
        value = reindex(value, [extents[name] for name in distinct], [places[name] for name in names])
    return _Term(value, distinct)


def _summed(term: _Term, uses: Counter[str]) -> _Term:
    lone = [axis for axis, name in enumerate(term.labels) if uses[name] == 1]
    if not lone:
        return term
    total = reduce("add", lift(term.value, term.value.dtype.computed_as), lone)
    return _Term(total, tuple(name for name in term.labels if uses[name] > 1))


def _cost(pair: tuple[_Term, _Term], extents: dict[str, Index]) -> tuple[bool, int]:
    left, right = (set(term.labels) for term in pair)
    work = product(extents[name] for name in left | right)
    return left.isdisjoint(right), work.evaluate(dict.fromkeys(work.variables, _TYPICAL_SIZE))


def _multiplied(left: _Term, right: _Term, kept: Sequence[str], extents: dict[str, Index]) -> _Term:
    names = tuple(name for name in kept if name in left.labels or name in right.labels)
    dtype = promoted([left.value, right.value])
    if set(names) >= set(left.labels):
        a, b = (_spread(term, names, dtype.computed_as) for term in (left, right))
        return _Term(a & b if dtype is DType.BOOL else a * b, names)
    # A count of true pairs, as a float, can saturate but never wraps to zero.
    factors = DType.F32 if dtype is DType.BOOL else dtype
    total = emit(
        tolk.ContractOp,
        [lift(left.value, factors), lift(right.value, factors)],
        factors.computed_as,
        tuple(extents[name] for name in names),
        labels=Labels(left.labels, right.labels, names),
    )
    return _Term(lift(total, dtype.computed_as), names)


def _spread(term: _Term, names: Sequence[str], dtype: DType) -> Value:
    extents = dict(zip(term.labels, term.value.shape, strict=True))
    ordered = permute(lift(term.value, dtype), [term.labels.index(name) for name in names if name in extents])
    return reshape(ordered, [extents.get(name, ONE) for name in names])


def batch_labels(count: int) -> list[str]:
    """Labels for leading axes that broadcast: they are counted from the last."""
    return [f"b{place}" for place in reversed(range(count))]


def einsum(subscripts: str, *operands: Operand, dtype: DTypeLike = None) -> Value:
    values = [lift(operand) for operand in operands]
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(inputs.split(",")) != len(values):
        raise ValueError(f"{subscripts!r} does not describe {len(values)} operands")

    def expand(text: str, rank: int) -> list[str]:
        head, dots, tail = text.partition("...")
        if not all(letter.isascii() and letter.isalpha() for letter in head + tail):
            raise ValueError(f"invalid subscripts {text!r}: they must be letters, and one ellipsis at most")
        return [*head, *batch_labels(rank - len(head + tail) if dots else 0), *tail]

    labels = [expand(text, value.ndim) for text, value in zip(inputs.split(","), values, strict=True)]
    for names, value in zip(labels, values, strict=True):
        if len(names) != value.ndim:
            raise ValueError(
                f"{subscripts!r} has {len(names)} subscripts for an operand of shape {value.shape}"
            )
    batch = max(sum(len(name) > 1 for name in names) for names in labels)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    if batch and "..." not in output:
        raise ValueError("the output needs '...' to hold the dimensions that the inputs' ellipses stand for")
    return contract(values, labels, expand(output, batch + len(output) - 3), dtype)


def require_aligned(left: Index, right: Index) -> None:
    message = f"mismatch in a contracted dimension: size {right} is different from {left}"
    if not current().same(left, right, message):
        raise ValueError(message)


def matmul(x: Operand, y: Operand, dtype: DTypeLike = None) -> Value:
    left, right = lift(x), lift(y)
    if not left.ndim or not right.ndim:
        raise ValueError("matmul: an input operand does not have enough dimensions")
    require_aligned(left.shape[-1], right.shape[-min(right.ndim, 2)])
    rows, columns = ["m"] * (left.ndim > 1), ["n"] * (right.ndim > 1)
    labels = [*batch_labels(left.ndim - 2), *rows, "k"], [*batch_labels(right.ndim - 2), "k", *columns]
    return contract(
        [left, right], labels, batch_labels(max(left.ndim, right.ndim) - 2) + rows + columns, dtype
    )
