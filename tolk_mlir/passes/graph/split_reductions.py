"""Split a long reduction in two, so that its first half can run in parallel.

    sum(x[1048576])  ->  sum(sum(x[64, 16384], axis=1))

A contraction is split likewise, into a batch of contractions and a sum, and so is attention with few queries.
The pass applies where the outputs alone give too few tasks, and each output combines at least `threshold`
elements. A column sum counts the neighbouring columns that are read together as one output. The figures are
fixed for a family of targets, and never depend on the number of cores: they decide the order of a sum, and so
its bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import ZERO, Index, Shape, ceil_div, minimum, product, row_major
from tolk_mlir.algebra.operators import identity
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Labels, Tensor
from tolk_mlir.dialects.tolk.reductions import label_extents
from tolk_mlir.passes.fusion.decoding import sums_one_group
from tolk_mlir.passes.graph.editor import Editor, functions_of, inputs_of, operator_of, shape_of
from tolk_mlir.passes.graph.views import LONGEST_CHAIN, Element, resolve, space_of
from tolk_mlir.targets import get_target


class _Appetite(NamedTuple):
    enough: int
    """Tasks at which a kernel is left alone."""
    tasks: int
    """Tasks to aim for."""
    band: int
    """Neighbouring columns that one task sums."""
    together: int
    """Neighbouring columns that count as one output."""
    rows: int
    """The fewest rows in a band: each band costs a row of writes and reads."""
    fused_enough: int
    fused_band: int
    """`enough` and `band`, for a reduction that splitting would part from its users."""
    tile: int
    """The side of the square of a matrix product that one task computes."""
    sparse: int
    """A product's summed axis counts once for each time that its result fits in this many elements."""


_APPETITES = {
    "cpu": _Appetite(
        enough=32,
        tasks=128,
        band=4096,
        together=16,
        rows=256,
        fused_enough=8,
        fused_band=64,
        tile=64,
        sparse=1 << 19,
    ),
    "nvptx": _Appetite(
        enough=256,
        tasks=1024,
        band=128,
        together=128,
        rows=64,
        fused_enough=64,
        fused_band=32,
        tile=128,
        sparse=1 << 21,
    ),
}
_TASK_ELEMENTS = 16384
_FEW_QUERIES, _TASK_KEYS = 16, 256
_ALIGNED = 64
"""A run of this many elements is whole vectors on every target."""


class _Cut(NamedTuple):
    """The reduced axes before `place` are left to the second stage; that one becomes `runs` of `length`."""

    place: int
    runs: Index
    length: Index


def _cut(extents: Shape, wanted: int, most: int, least_run: int) -> _Cut | None:
    """Cut a reduction over `extents` into about `wanted` pieces, and at most `most`."""
    for place, extent in enumerate(extents):
        if not extent.is_constant:
            inner = product(extents[place + 1 :])
            count = minimum(ceil_div(extent * inner, least_run), wanted)
            count = minimum(count, extent) if inner != 1 else count
            return _Cut(place, count, ceil_div(extent, count))
        size = int(extent)
        if size >= wanted or place == len(extents) - 1:
            wanted = min(wanted, size)
            nearest = sorted(
                range(-(-wanted // 2), min(2 * wanted, most) + 1), key=lambda n: abs(math.log(n / wanted))
            )
            exact = [n for n in nearest if size % n == 0 and (n > 1 or place)]
            aligned = [n for n in exact if size // n % _ALIGNED == 0]
            if exact:
                length = size // (aligned or exact)[0]
            else:
                length = -(-size // wanted)
                length += -length % _ALIGNED if length > 4 * _ALIGNED else 0
            return _Cut(place, Index.of(-(-size // length)), Index.of(length))
        wanted, most = wanted // size, most // size
    return None


def _batched(
    editor: Editor, operands: Sequence[SSAValue], labels: Labels, cut: _Cut
) -> tuple[list[SSAValue], Labels]:
    """A contraction's operands and labels once it is cut. What is left to sum leads the result."""
    label, taken = labels.summed[cut.place], labels.left + labels.right
    piece = next(name for n in range(len(taken) + 1) if (name := f"piece{n or ''}") not in taken)
    pieces, lists = [], []
    for operand, names in zip(operands, labels[:2], strict=True):
        axis = names.index(label)
        pieces.append(editor.split_axis(operand, axis, cut.runs, cut.length, 0))
        lists.append((*names[:axis], piece, *names[axis:]))
    return pieces, Labels(lists[0], lists[1], (*labels.summed[: cut.place], piece, *labels.result))


def _column_axis(value: SSAValue) -> int | None:
    """The axis of `value` that runs along memory, as far as its views and first operands tell."""
    position, ranges = space_of(shape_of(value))
    element = resolve(Element(value, position), ranges)
    for _ in range(LONGEST_CHAIN):
        if not operator_of(element.value):
            break
        operands = [resolve(element.operand(i), ranges) for i in range(len(inputs_of(element.value)))]
        loaded = [
            each for each in operands if not isinstance(each.value.owner, tolk.ConstantOp | tolk.IotaOp)
        ]
        element = max(loaded or operands, key=lambda each: len(each.variables))
    offset = ranges.simplify(row_major(shape_of(element.value), element.position))
    axes = [axis for axis, place in enumerate(position) if place != 0]
    return next(
        (axis for axis in axes if offset.stride(tolk.coordinate(axis)) == 1), axes[-1] if axes else None
    )


def _is_broadcast_back(result: SSAValue, length: Index) -> bool:
    """Whether `result` is soon spread over the `length` elements that it came from, as in a norm."""
    whole, pending = tolk.tensor_of(result).size * length, [result]
    for _ in range(LONGEST_CHAIN):
        if not pending:
            break
        value = pending.pop(0)
        if tolk.tensor_of(value).size == whole:
            return True
        users = (use.operation for use in value.uses)
        pending += (op.result for op in users if isinstance(op, tolk.ViewOp | tolk.ElementwiseOp))
    return False


@dataclass(frozen=True)
class SplitReductionsPass(ModulePass):
    name = "tolk-split-reductions"

    target: str = "host"
    threshold: int = 32768
    """The least number of elements that each output combines."""
    size: int = 22
    """The first stage writes at most `2**size` elements."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        appetite = _APPETITES[get_target(self.target).family]
        for function in functions_of(op):
            editor = Editor(function)
            for each in editor.sweep():
                if isinstance(each, tolk.ReduceOp) and each.tensor.size.is_constant:
                    self._split_reduce(editor, each, appetite)
                elif isinstance(each, tolk.ContractOp) and each.tensor.size.is_constant:
                    self._split_contract(editor, each, appetite)
                elif (
                    isinstance(each, tolk.OnlineContractOp) and tolk.tensor_of(each.weighted).size.is_constant
                ):
                    self._split_online(editor, each, appetite)

    @property
    def _largest(self) -> int:
        return 1 << min(max(self.size, 0), 63)

    def _plan(
        self, op: tolk.GraphOp, extents: Shape, tasks: int, columns: int, appetite: _Appetite
    ) -> _Cut | None:
        """How to cut `op`, which has `tasks` tasks that each read rows of `columns` neighbouring elements."""
        length, outputs = product(extents), int(op.tensor.size)
        if not 0 < tasks < appetite.enough or not outputs:
            return None
        # A threshold below the usual one asks for smaller pieces too.
        elements = max(min(_TASK_ELEMENTS, self.threshold // 2), 1)
        least_run = max(elements // columns, min(appetite.rows, elements))
        most = min(self._largest // outputs, 2 * appetite.tasks)
        wanted = min(-(-appetite.tasks // tasks), most)
        if length.is_constant:
            if int(length) * min(columns, appetite.together) < self.threshold:
                return None
            wanted = min(wanted, int(length) // least_run)
        if _is_broadcast_back(op.result, length):
            # Whole, this fuses with its users and reads memory once, which is worth some parallelism.
            # A symbolic length may well be small.
            narrow_tasks = outputs // min(columns, appetite.fused_band)
            if narrow_tasks >= appetite.fused_enough or not length.is_constant:
                return None
        return _cut(extents, wanted, most, least_run) if wanted > 1 else None

    def _split_reduce(self, editor: Editor, op: tolk.ReduceOp, appetite: _Appetite) -> None:
        kind, axes, dtype, shape = op.kind.data, op.axes.data, op.tensor.dtype, shape_of(op.input)
        extents = tuple(shape[axis] for axis in axes)
        # Partial products can reach both 0 and infinity where the whole product does neither.
        if (kind == "mul" and dtype.is_float) or self._is_short(extents, appetite):
            return
        along = _column_axis(op.input)
        columns = 1 if along is None or along in axes else max(min(int(shape[along]), appetite.band), 1)
        cut = self._plan(op, extents, -(-int(op.tensor.size) // columns), columns, appetite)
        if cut is None:
            return
        wide, axis = dtype.computed_as, axes[cut.place]
        pieces = editor.split_axis(
            editor.cast(op.input, wide), axis, cut.runs, cut.length, identity(kind, wide)
        )
        partial = editor.reduce(kind, pieces, [later + 1 for later in axes[cut.place :]])
        editor.replace(
            op, editor.cast(editor.reduce(kind, editor.materialize(partial), axes[: cut.place + 1]), dtype)
        )

    def _is_short(self, extents: Shape, appetite: _Appetite) -> bool:
        length = product(extents)
        return length.is_constant and int(length) * appetite.together < self.threshold

    def _split_contract(self, editor: Editor, op: tolk.ContractOp, appetite: _Appetite) -> None:
        labels = op.labels.data
        sides = [(op.left, labels.left), (op.right, labels.right)]
        extents = label_extents(labels, op.left, op.right)
        summed = tuple(extents[label] for label in labels.summed)
        if self._is_short(summed, appetite) or not int(op.tensor.size):
            return
        if isinstance(op.left.owner, tolk.ContractOp) and sums_one_group(op.left.owner):
            return
        rows = int(product(extents[label] for label in labels.left if label not in labels.right))
        width = int(product(extents[label] for label in labels.right if label not in labels.left))
        tasks, columns = int(op.tensor.size), 1
        if rows > 1 and width > 1:
            tasks = tasks // (rows * width) * -(-rows // appetite.tile) * -(-width // appetite.tile)
            if tasks > 1 and not product(summed).is_constant:
                return
            if min(rows, width) > _FEW_QUERIES:
                columns = max(min(appetite.sparse // int(op.tensor.size), appetite.fused_band), 1)
        else:
            matrix, names = sides[width > 1]
            along = _column_axis(matrix)
            if along is not None and names[along] in labels.result:
                columns = min(int(extents[names[along]]), appetite.band)
                tasks = -(-tasks // columns)
        cut = self._plan(op, summed, tasks, columns, appetite)
        if cut is None:
            return
        label, dtype = labels.summed[cut.place], op.tensor.dtype
        factors, rest = list(op.operands), None
        if rows > 1 and width > 1 and cut.runs * cut.length != extents[label]:
            # A matrix product would read padded factors from copies, so the remainder is multiplied apart.
            cut = cut._replace(length=extents[label] // cut.runs)
            end = cut.runs * cut.length
            factors = [editor.part(each, names.index(label), ZERO, end) for each, names in sides]
            tails = [editor.part(each, names.index(label), end, extents[label]) for each, names in sides]
            rest = None if end == extents[label] else editor.contract(tails[0], tails[1], labels, dtype)
        operands, batched = _batched(editor, factors, labels, cut)
        partial = editor.materialize(editor.contract(operands[0], operands[1], batched, dtype))
        total = editor.reduce("add", partial, range(cut.place + 1))
        editor.replace(op, total if rest is None else editor.apply("add", total, editor.materialize(rest)))

    def _split_online(self, editor: Editor, op: tolk.OnlineContractOp, appetite: _Appetite) -> None:
        """Attention of a few queries, as in decoding: a softmax for each run of keys, and then a merge."""
        labels, (dtype, shape) = op.labels.data, tolk.tensor_of(op.weighted)
        extents = label_extents(labels, op.scores, op.values)
        keys, outputs = extents[labels.summed[0]], int(product(shape))
        queries = int(product(extents[label] for label in labels.left if label not in labels.right))
        width = int(product(extents[label] for label in labels.right if label not in labels.left))
        if (
            not outputs
            or queries > _FEW_QUERIES
            or (tasks := outputs // (queries * width)) >= appetite.fused_enough
        ):
            return
        most = min(self._largest // outputs, appetite.tasks // tasks)
        if not keys.is_constant or int(keys) * width < self.threshold:
            return
        wanted = min(most, int(keys) // _TASK_KEYS)
        cut = _cut((keys,), wanted, most, _TASK_KEYS) if wanted > 1 else None
        # Padding would copy the values, which costs more than the split saves.
        if cut is None or cut.runs * cut.length != keys:
            return
        operands, batched = _batched(editor, op.operands, labels, cut)
        rows = [label for label in labels.left if label in labels.result]
        own_rows = [label for label in batched.left if label in batched.result]
        extents[batched.result[0]] = cut.runs

        def spread(value: SSAValue, names: Sequence[str], wider: Sequence[str]) -> SSAValue:
            places = dict(zip(wider, tolk.coordinates(len(wider)), strict=True))
            return editor.view(
                value, [places[name] for name in names], tuple(extents[name] for name in wider)
            )

        types = [
            Tensor(dtype, tuple(extents[n] for n in names)) for names in (own_rows, own_rows, batched.result)
        ]
        runs = editor.insert(tolk.OnlineContractOp.make(operands, types, op.location, labels=batched))
        maxima, totals, products = map(editor.materialize, runs)
        maximum = editor.reduce("max", maxima, [own_rows.index(batched.result[0])])
        scale = editor.apply("exp", editor.apply("sub", maxima, spread(maximum, rows, own_rows)))
        # A run that is masked throughout has sums of NaN. Its scale is 0, or NaN if every run is masked.
        masked = editor.apply("eq", maxima, -math.inf)

        def merged(sums: SSAValue, names: Sequence[str]) -> SSAValue:
            kept = editor.apply("select", spread(masked, own_rows, names), 0.0, sums)
            scaled = editor.apply("mul", kept, spread(scale, own_rows, names))
            return editor.reduce("add", scaled, [names.index(batched.result[0])])

        editor.replace(op, maximum, merged(totals, own_rows), merged(products, batched.result))
