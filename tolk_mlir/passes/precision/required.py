"""The pipeline that each node of a graph requires, from its formats alone.

Floats narrower than f32 are computed and summed in f32. A weight is decoded to the activation's precision. An
edge has the format that its values were last rounded to, whatever they have been widened to since.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count

from xdsl.dialects.builtin import LocationAttr, NameLoc
from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.formats import FORMATS
from tolk_mlir.algebra.precision import NONE, PLAIN, STEPS, NodePipeline, common, holds
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.provenance import Demand, Node, demand_of, nodes_of, stating
from tolk_mlir.dialects.tolk import tensor_of

_CAST = tolk.ELEMENTWISE["cast"]
_TRANSPARENT = (tolk.ViewOp, tolk.MaterializeOp)
_LONGEST_DECODE = 16
_COMPUTED = {dtype.value: dtype.computed_as.value for dtype in DType}
_FLOATS = frozenset(dtype.value for dtype in DType if dtype.is_float)
_DIGITS = {"bf16": 8, "f16": 11}
ACTIVATION_FORMAT = "fp8/token"


@cache
def demand(
    op: str,
    kind: str,
    inputs: tuple[str, ...],
    steps: tuple[str, ...],
    outputs: tuple[str, ...],
    stated: bool = False,
) -> Demand:
    """`steps` are the values of the steps of `kind`, which a rule may have `stated`."""
    names = STEPS[kind]
    fields = frozenset(names if stated else ())
    found = demand_of(f"{op} {NodePipeline(inputs, tuple(zip(names, steps, strict=True)), outputs, fields)}")
    assert found is not None
    return found


def elementwise(operator: str, inputs: tuple[str, ...], last: str, result: str) -> Demand:
    """`last` is the dtype of the last operand."""
    if operator == "cast" and (last not in _FLOATS or holds(result, last)):
        last = result
    return demand(operator, "elementwise", inputs, (_COMPUTED[last],), (result,))


def contraction(
    factors: Sequence[str],
    register: str,
    total: str,
    formats: Sequence[str | None] = (None, None),
    gathered: Sequence[bool] = (False, False),
    stated: bool = False,
) -> Demand:
    """`factors` are the precisions of two operands of the dtype `register`, decoded from any `formats`."""
    inputs = (formats[0] or factors[0], formats[1] or factors[1])
    both = common(factors[0], factors[1], register)
    # The weight is the right factor, unless only the left one is stored narrower than it is multiplied.
    narrow = [2 * (each not in PLAIN) + (each != both) if each != ACTIVATION_FORMAT else 0 for each in inputs]
    left_is_weight = narrow[0] > narrow[1]
    side = 0 if left_is_weight or (gathered[0] and not gathered[1] and inputs[0] == inputs[1]) else 1
    scale = NONE if PLAIN.issuperset(inputs) else "f32"
    if inputs[side] not in PLAIN and FORMATS[inputs[side]].digits <= _DIGITS.get(inputs[1 - side], 0):
        # The decoded values are those of the activation's type, in whatever register.
        both = inputs[1 - side]
    steps = (both, f"{inputs[side]}->{both}", f"{both}*{both}", total, scale)
    if gathered[side]:
        return demand("contract", "gathered_contraction", inputs, (inputs[side], *steps), (total,), stated)
    return demand("contract", "contraction", inputs, steps, (total,), stated)


def _dtype(value: SSAValue) -> str:
    return tensor_of(value).dtype._value_


def _is_gathered(value: SSAValue, decoded: bool) -> bool:
    """Whether `value` is picked by a gather. In a decode, first operands lead to the stored codes."""
    for _ in range(_LONGEST_DECODE):
        op = value.owner
        if not isinstance(op, (tolk.ViewOp, tolk.ElementwiseOp if decoded else _CAST)):
            return isinstance(op, tolk.GatherOp) and not isinstance(op.input.owner, tolk.DenseOp)
        value = op.operands[0]
    return False


class Requirements:
    def __init__(self) -> None:
        self._formats: dict[SSAValue, str] = {}

    def format(self, value: SSAValue) -> str:
        """That of the value's dtype, or of the narrower float that it was widened from."""
        passed = []
        while value not in self._formats:
            op = value.owner
            passed.append(value)
            if isinstance(op, _TRANSPARENT) or (
                type(op) is _CAST and holds(_dtype(value), _dtype(op.operands[0]))
            ):
                value = op.operands[0]
            else:
                self._formats[value] = _dtype(value)
        found = self._formats[value]
        for each in passed:
            self._formats[each] = found
        return found

    def of(self, op: Operation) -> Demand:
        """For a graph op that has operands."""
        name, inputs = op.name[5:], tuple(map(self.format, op.operands))
        if isinstance(op, tolk.ElementwiseOp):
            return elementwise(name, inputs, _dtype(op.operands[-1]), _dtype(op.results[0]))
        if isinstance(op, tolk.ContractOp):
            formats = (op.left_format.data, op.right_format.data)
            gathered = [_is_gathered(v, bool(f)) for v, f in zip(op.operands, formats, strict=True)]
            return contraction(inputs, _dtype(op.left), _dtype(op.result), formats, gathered)
        outputs = tuple(map(_dtype, op.results or op.operands[:1]))
        stored, computed = outputs[0], _COMPUTED[outputs[0]]
        if isinstance(op, tolk.OnlineContractOp):
            return self.attention(op.scores, op.values, outputs)
        if isinstance(op, tolk.ReduceOp | tolk.ScanOp):
            return demand(f"{name}.{op.kind.data}", "reduction", inputs, (computed,), outputs)
        if isinstance(op, tolk.SortOp):
            return demand(name, "sort", inputs, (computed,), outputs)
        if isinstance(op, tolk.ScatterOp):
            steps = (stored, NONE if op.kind.data == "set" else computed)
            return demand(f"{name}.{op.kind.data}", "scatter", inputs, steps, outputs)
        return demand(name, name if name in ("gather", "update") else "movement", inputs, (stored,), outputs)

    def of_result(self, value: SSAValue) -> Demand:
        return demand("return", "movement", (self.format(value),), (_dtype(value),), (_dtype(value),))

    def attention(
        self, scores: SSAValue, values: SSAValue, outputs: tuple[str, ...], stated: bool = False
    ) -> Demand:
        inputs = self.format(scores), self.format(values)
        steps = (inputs[1], _dtype(scores), _dtype(values), _dtype(scores))
        return demand("online_contract", "attention", inputs, steps, outputs, stated)


def as_attention(product: tolk.ContractOp, scores: SSAValue, values: SSAValue) -> LocationAttr:
    """The location of a contraction, once the online rule has made it the whole of an attention."""
    outputs = (_dtype(product.result),)
    return _restated(product, Requirements().attention(scores, values, outputs, stated=True))


def as_contraction(total: tolk.ReduceOp, left: SSAValue, right: SSAValue) -> LocationAttr:
    """The location of a sum of products, once a rule has made it a contraction."""
    factors, dtype = list(map(Requirements().format, (left, right))), _dtype(total.result)
    return _restated(total, contraction(factors, dtype, dtype, stated=True))


def state_apart(op: Operation, before: Operation | None) -> None:
    """Make nodes of their own of the elementwise ops that a rule has put between `before` and `op`."""
    nodes, made = nodes_of(op.location), op.prev_op
    for number in count():
        if not nodes or made is None or made is before:
            return
        if isinstance(made, tolk.ElementwiseOp):
            made.location = stating(Node(f"{nodes[0].name}_{number}", Requirements().of(made)), op.location)
        made = made.prev_op


def _restated(op: Operation, stated: Demand) -> LocationAttr:
    nodes = nodes_of(op.location)
    return stating(Node(nodes[0].name, stated), op.location) if nodes else op.location


def with_names(ops: Iterable[Operation]) -> Iterator[tuple[Operation, str]]:
    """A distinct name for each op: that in its location, or else its result's."""
    repeats: dict[str, int] = {}
    for op in ops:
        if type(op.location) is NameLoc:
            stem = op.location.desc.data
        else:
            stem = (op.results[0].name_hint if op.results else None) or op.name.partition(".")[2]
        name = stem
        while name in repeats:
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem]}"
        repeats[name] = 0
        yield op, name
