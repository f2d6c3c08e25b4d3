"""When an op is computed inside the kernels that use it, and when it is written to memory instead.

Either answer gives the same values. Each function returns its objection to inlining, which becomes a remark,
or None.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation

from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.tolk import tensor_of
from tolk_mlir.passes.fusion.decoding import sums_one_group
from tolk_mlir.passes.fusion.groups import Role, Use, count
from tolk_mlir.passes.fusion.survey import Survey, main_result

SMALL_WORK = 1 << 16
"""Operations that take about as long as a launch, or as waking a thread."""
ENOUGH_ROWS = 16
SHORT_REDUCTION = 128
MOST_PIECES = 3
"""Of a concatenation that is inlined, where every element visits every piece."""
DEEPEST = 96
"""Ops from a store to a load. It bounds the size of a kernel, and so the time that LLVM takes."""


def recomputation_objection(op: Operation, uses: Sequence[Use], survey: Survey) -> str | None:
    """For an op that is no reduction, given its distinct uses."""
    cone = survey.cone(op.results[0]) if op not in survey.anchors else None
    cheap = cone is not None and cone.is_cheap
    if isinstance(op, tolk.ConcatenateOp) and len(op.operands) > MOST_PIECES:
        return "it has many pieces"
    if op in survey.decoding and all(use.held is not None for use in uses):
        return None
    if len(uses) > 1 and not cheap:
        return "it is needed in several places"
    size = count(tensor_of(op.results[0]).size)
    for use in uses:
        group = use.group
        evaluations = group.size(use.loops)
        if use.depth > DEEPEST:
            return "the kernel that uses it is large already"
        if evaluations * (cone.operations if cone else 1) <= SMALL_WORK:
            continue
        if use.role is Role.FACTOR:
            once_per_row = isinstance(group.product, tolk.OnlineContractOp) and isinstance(
                op, tolk.ElementwiseOp
            )
            if not _widens(op) and not (once_per_row and cheap):
                return "a matrix product reads it many times"
        elif evaluations > 2 * size and not cheap and not _is_per_row(use):
            return "it would be computed again for each element that it is broadcast to"
    return None


def _widens(op: Operation) -> bool:
    if not isinstance(op, tolk.ELEMENTWISE["cast"]):
        return False
    return tensor_of(op.operands[0]).dtype.bits < op.tensor.dtype.bits


def _is_per_row(use: Use) -> bool:
    """Whether the value is the same throughout the innermost loops, and so is computed outside them."""
    group = use.group
    axes = group.axes_in(use.position)
    if use.condition or any(place.calls() for place in use.position):
        return False
    if use.held is not None:
        return axes <= group.current(use.held)
    innermost = group.axes_in(group.stores[0].position[-1:])
    return axes.isdisjoint(innermost) or any(axes == group.current(row) for row in group.rows)


def reduction_objection(op: Operation, uses: Sequence[Use], survey: Survey) -> str | None:
    """For the reduction `op`, given its distinct uses, or those of the end of its epilogue."""
    if len(uses) > 1:
        return "it is needed in several places"
    use = uses[0]
    group = use.group
    axes, outer = group.axes_in(use.position), group.current(group.outer)
    elements = count(tensor_of(main_result(op)).size)
    if use.condition or use.depth > DEEPEST or group.serial:
        return "it is used under a mask, in a serial loop or deep inside a large kernel"
    if group.size(axes) > elements or any(place.calls() for place in use.position):
        return "its elements would be computed more than once"
    if use.role is Role.FACTOR:
        return "a matrix product reads it many times"
    if use.role is Role.SCORE:
        streams = isinstance(op, tolk.ContractOp) and axes == group.current(use.loops)
        return None if streams else "an online softmax takes only products as its scores"
    if group.product not in (None, op):
        return "the kernel that uses it has a matrix product"
    if op in survey.products:
        alone = use.held is None and axes == outer and not group.rows
        return None if alone else "a matrix product fuses only with elementwise work on its result"

    inner = op.operands[0].owner
    factors = inner.operands if isinstance(inner, tolk.ContractOp) and sums_one_group(inner) else op.operands
    work = max(count(tensor_of(operand).size) for operand in factors)
    if isinstance(op, tolk.ContractOp) and sums_one_group(op):
        return None
    if use.held is not None and not axes <= (held := group.current(use.held)):
        short = work <= max(SMALL_WORK, elements * SHORT_REDUCTION)
        return None if axes > held and short else "it would run inside the loop of another reduction"
    if not axes <= outer:
        return None
    rows = [group.current(row) for row in group.rows]
    if not all(row <= axes or axes <= row for row in rows):
        return "another reduction in the kernel keeps different axes"
    tasks = min(map(group.size, [axes, *rows]))
    work = max(work, *map(group.size, group.nests))
    if tasks < min(ENOUGH_ROWS, group.size(outer)) and work > SMALL_WORK * tasks:
        return "the kernel would have too few rows to run in parallel"
    return None


def arrangement(uses: Sequence[Use]) -> tuple[int, ...] | None:
    """An order of a temporary's dimensions that suits the matrix products that read it, if its own does not.

    Attention gives `[head, query, column]`, and the product after it sums over heads and columns. With those
    two side by side the sum runs along one stretch of memory. The last dimension stays last, so writing costs
    no more.
    """
    orders = set()
    for use in uses:
        group = use.group
        if use.role is not Role.FACTOR or use.held is None or any(place.calls() for place in use.position):
            return None
        summed = [bool(group.axes_in([place]) - group.current(use.held)) for place in use.position]
        is_window = any(len(group.axes_in([place])) > 1 for place in use.position)
        if is_window or not summed or not summed[-1]:
            return None
        orders.add(tuple(sorted(range(len(summed)), key=summed.__getitem__)))
    return orders.pop() if len(orders) == 1 else None
