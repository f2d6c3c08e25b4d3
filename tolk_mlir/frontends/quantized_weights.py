"""Store the weight matrices of a graph's products in a narrow format.

    main(x, w) = x @ w.T    ->    encode(w) = codes, scales        main(x, codes, scales) = x @ decoded

Each matrix has a small program of its own that encodes it, so those of one shape compile once. A weight that
is also used in another way, as a tied embedding is, stays as it is for that use. Convolutions are left alone.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp, NameLoc, StringAttr
from xdsl.ir import BlockArgument, Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.formats import FEW_ROWS, FORMATS, Format
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.dialects.syntax import SyntaxOp
from tolk_mlir.dialects.tolk.reductions import label_extents
from tolk_mlir.ops.encoding import PANEL_WIDTHS, Stored, encode
from tolk_mlir.ops.graph import Graph, identifier
from tolk_mlir.ops.movement import moveaxis, permute
from tolk_mlir.ops.quantized import stored_matmul
from tolk_mlir.ops.values import Value, argument, emit, finish
from tolk_mlir.passes.graph.editor import Editor, functions_of, operator_of
from tolk_mlir.targets.description import CACHE_LINE


class Encoded(NamedTuple):
    programs: list[tuple[ModuleOp, int]]
    """Each takes one of `sources`. The graph takes their results, in order, after its other arguments."""
    sources: list[int]
    """The places of the weights among the arguments that the graph had."""
    dropped: list[int]
    """Those that it no longer takes."""


class _Splice(Graph):
    """Lets the op library build in a finished function, before the op that an editor is visiting."""

    def __init__(self, editor: Editor) -> None:
        super().__init__()
        self.editor, self.block = editor, editor.function.block

    def owns(self, value: SSAValue) -> bool:
        return True

    def emit(
        self,
        kind: type[SyntaxOp],
        operands: Sequence[SSAValue],
        results: Sequence[Tensor],
        /,
        **properties: Any,
    ) -> Operation:
        location = self.editor.location
        op = kind.make(operands, results, location, **properties)
        if isinstance(location, NameLoc) and "right_format" not in properties:
            name = self.unique(f"{location.desc.data}.{op.name.removeprefix('tolk.')}", numbered=True)
            op.location = NameLoc(StringAttr(name), location.location)
        self.editor.insert(op)
        return op


def _made_from(value: SSAValue) -> tuple[SSAValue, tuple[Operation, ...]]:
    """What `value` is a view or a cast of, and the ops from that to it."""
    chain: tuple[Operation, ...] = ()
    while isinstance(value.owner, tolk.ViewOp) or operator_of(value) == "cast":
        assert isinstance(value.owner, Operation)
        chain, value = (value.owner, *chain), value.owner.operands[0]
    return value, chain


def _encoder(
    weight: SSAValue, chain: Sequence[Any], summed: int, form: Format, on_cpu: bool
) -> tuple[ModuleOp, Stored]:
    with Graph("encode") as graph, graph.composite():
        matrix = argument("weight", *tolk.tensor_of(weight))
        for op in chain:
            matrix = emit(
                type(op), [matrix], *op.tensor, **{name: each.data for name, each in op.properties.items()}
            )
        # With a cache line to a row, a CPU has the registers to read several panels at once.
        widest = CACHE_LINE // 2 if on_cpu and form.element in ("bf16", "f16") else PANEL_WIDTHS[0]
        stored = encode(moveaxis(matrix, summed, 0), form, widest)
        return finish(stored.codes, *stored.scales), stored


def _weight_side(op: Operation, weights: Collection[SSAValue]) -> int | None:
    if not isinstance(op, tolk.ContractOp) or not op.tensor.dtype.is_float or len(op.labels.data.summed) != 1:
        return None
    for side in (1, 0):
        own, others = op.labels.data[side], op.labels.data[1 - side]
        source, chain = _made_from(op.operands[side])
        sizes = [
            size
            for each in chain
            if isinstance(each, tolk.GraphOp)
            for size in (*each.tensor.shape, *each.sizes())
        ]
        is_matrix = len(own) == 2 and len(set(own) - set(others)) == 1
        is_fixed = all(size.is_constant for size in sizes) and tolk.tensor_of(op.operands[side]).size != 0
        if source in weights and is_matrix and is_fixed:
            return side
    return None


def _own_format(op: tolk.ContractOp, side: int) -> Format | None:
    """A 16-bit weight that few rows read is read faster in panels, and its own type changes no value."""
    weight, chain = _made_from(op.operands[side])
    (dtype, _), other = tolk.tensor_of(weight), tolk.tensor_of(op.operands[1 - side])
    rows = other.size // label_extents(op.labels.data, op.left, op.right)[op.labels.data.summed[0]]
    few = rows.is_constant and 0 < int(rows) <= FEW_ROWS
    unchanged = all(isinstance(each, tolk.ViewOp) for each in chain)
    return FORMATS[dtype.value] if few and unchanged and dtype in (DType.BF16, DType.F16) else None


def quantize_weights(
    module: ModuleOp, weights: Collection[int], wanted: Format | None, on_cpu: bool
) -> Encoded:
    """Changes `module`. `weights` are the places of the arguments that may be encoded.

    With no format `wanted`, no value changes.
    """
    (function,) = functions_of(module)
    editor, given = Editor(function), {function.block.args[place] for place in weights}
    programs: list[tuple[ModuleOp, int]] = []
    sources: dict[BlockArgument, int] = {}
    known: dict[object, Stored] = {}
    splice = _Splice(editor)
    for op in editor.sweep():
        if (side := _weight_side(op, given)) is None:
            continue
        assert isinstance(op, tolk.ContractOp)
        if (form := wanted or _own_format(op, side)) is None:
            continue
        labels, (weight, chain) = op.labels.data, _made_from(op.operands[side])
        assert isinstance(weight, BlockArgument)
        (summed,), own, others = labels.summed, labels[side], labels[1 - side]
        key = (
            weight,
            own.index(summed),
            *((each.name, *each.properties.values(), *each.result_types) for each in chain),
        )
        if key not in known:
            encoder, stored = _encoder(weight, chain, own.index(summed), form, on_cpu)
            programs.append((encoder, sources.setdefault(weight, len(sources))))
            codes, *scales = (
                Value(
                    splice.add_argument(
                        identifier(f"{weight.name_hint}_{part}"), Tensor(each.dtype, each.shape)
                    )
                )
                for part, each in [("codes", stored.codes), *(("scales", scale) for scale in stored.scales)]
            )
            known[key] = stored._replace(codes=codes, scales=tuple(scales))
        with splice, splice.composite():
            x = moveaxis(Value(op.operands[1 - side]), others.index(summed), -1)
            names = [label for label in (*others, *own) if label != summed]
            total = permute(
                stored_matmul(x, known[key], op.tensor.dtype), list(map(names.index, labels.result))
            )
        editor.replace(op, total.ssa)
    unused = [weight for weight in sources if weight.first_use is None]
    encoded = Encoded(programs, [weight.index for weight in sources], [weight.index for weight in unused])
    for weight in unused:
        function.block.erase_arg(weight)
    return encoded
