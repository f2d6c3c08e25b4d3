"""Read off a tile function what each node does, from the types of the ops that carry the node's location.

Each float value is followed from its buffer, through scratch, loops and exact casts, to the arithmetic that
uses it. So it is known what the value was last rounded to, and by whom:

    %e = tile.apply exp %wide : f32<t>     exp0's compute is f32
    %r = tile.apply cast %e : bf16<t>      a rounding, which exp0's output asks for
    %w = tile.apply cast %r : f32<t>       still bf16
    %s = tile.apply add %w, %y : f32<t>    add0's in[0] is bf16; without %r it would be f32

A value that is narrower than its edge only because its source is, with no rounding, is a value of the edge's
format too, and is observed as that. Integers are exact, so of them only a node's own operator is read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.algebra.precision import NONE, PLAIN, common, holds
from tolk_mlir.dialects import staging, tile
from tolk_mlir.dialects.named import buffer_of, named_of
from tolk_mlir.dialects.provenance import Demand, Node, nodes_of
from tolk_mlir.passes.precision.required import contraction
from tolk_mlir.targets.gpu import TENSOR_CORES, TensorCore

_IN_STAGES = ("contraction", "reduction", "scan", "scatter", "attention")
"""The kinds of node that may keep partial results in memory."""


class Held(NamedTuple):
    """What is known of a float value. Constants, and floats made from bits, have no such record."""

    precision: str
    makers: tuple[Node, ...] = ()
    rounded: bool = False
    unasked: bool = False
    """Whether the rounding was none that its node requires."""
    stored: bool = False
    """Whether it comes from an earlier launch."""


@dataclass
class Observation:
    """One node in one kernel."""

    op: Operation
    """The first that does its work."""
    fields: dict[tuple[str, str], None] = field(default_factory=dict)
    """Each field that could be read, with each value that was."""
    core: TensorCore | None = None


Observations = dict[Node, Observation]


def _joined(first: Held | None, second: Held | None, register: str) -> Held | None:
    if first is None or second is None or first == second:
        return first or second
    if first.unasked or second.unasked:
        return first if first.unasked else second
    makers = tuple(dict.fromkeys(first.makers + second.makers))
    return Held(
        common(first.precision, second.precision, register), makers, stored=first.stored or second.stored
    )


def deviates(value: Held, edge: str) -> bool:
    return value.precision != edge and (value.unasked or not holds(edge, value.precision))


class Observer:
    """Observes one launch of `function`, whose buffers hold `given`."""

    def __init__(self, function: tile.FuncOp, given: Sequence[Held | None]) -> None:
        self.nodes: Observations = {}
        self.written: dict[int, Held | None] = {}
        """What it leaves in each buffer that it stores floats to."""
        self.culprits: list[tuple[Node, str]] = []
        """The nodes that handed on something other than their output's format, and what."""
        self._held: dict[SSAValue, Held | None] = dict(zip(function.block.args, given, strict=True))
        self._places: dict[SSAValue, int] = {argument: argument.index for argument in function.block.args}
        self._located: dict[int, tuple[Node, ...]] = {}
        self._block(function.block)

    def _block(self, block: Block) -> None:
        held = self._held
        for op in block.ops:
            kind = type(op)
            if kind is tile.ApplyOp:
                self._apply(op, op.properties["operator"].data)
            elif kind is tile.LoadOp or kind is tile.BroadcastOp:
                held[op.results[0]] = held.get(op.operands[0])
            elif kind is tile.StoreOp or kind is staging.CopyOp:
                self._store(op)
            elif "kind" in op.properties:
                self._apply(op, op.properties["kind"].data)
            elif type(op) is tile.DotOp:
                self._dot(op)
            elif type(op) is tile.ForOp:
                self._loop(op)
            elif op.regions:
                self._block(op.regions[0].block)

    def _nodes(self, op: Operation) -> tuple[Node, ...]:
        if (nodes := self._located.get(id(op.location))) is None:
            nodes = self._located[id(op.location)] = nodes_of(op.location)
            for node in nodes:
                self.nodes.setdefault(node, Observation(op))
        return nodes

    def _see(self, node: Node, name: str, value: str) -> None:
        self.nodes[node].fields[name, value] = None

    def _store(self, op: Operation) -> None:
        self._nodes(op)
        value, buffer = self._held.get(op.operands[0]), op.operands[1]
        dtype = buffer_of(buffer).dtype
        if not dtype.is_float:
            return
        if (place := self._places.get(buffer)) is None:
            self._held[buffer] = _joined(self._held.get(buffer), value, dtype.value)
        else:
            value = value and value._replace(rounded=False, stored=True)
            self.written[place] = _joined(self.written.get(place), value, dtype.value)

    def _loop(self, op: tile.ForOp) -> None:
        held, block = self._held, op.block
        held.update(zip(block.args, map(held.get, op.operands), strict=True))
        self._block(block)
        for result, initial, yielded in zip(op.results, op.operands, op.yielded, strict=True):
            value = held.get(yielded)
            held[result] = _joined(held.get(initial), value, named_of(result).dtype.value)
            for node in value.makers if value and value.rounded else ():
                if value and node.demand.step == "accumulate":
                    self._see(node, "accumulate", value.precision)

    def _apply(self, op: Operation, operator: str) -> None:
        held, operands, result = self._held, op.operands, op.results[0]
        nodes, dtype = self._nodes(op), named_of(operands[-1]).dtype
        if operator == "cast":
            self._cast(op, nodes)
        elif not dtype.is_float:
            for node in nodes:
                if node.demand.step and operator == _integer_operator(node.demand):
                    self._see(node, node.demand.step, dtype.value)
        elif operator == "select":
            held[result] = _joined(held.get(operands[1]), held.get(operands[2]), dtype.value)
        else:
            precision = dtype.value
            for node in nodes:
                demand = node.demand
                if operator != "bitcast" and demand.step:
                    self._see(node, _step_of(node, operator), precision)
                in_order = operator == demand.op and len(operands) == len(demand.pipeline.inputs)
                for place, operand in enumerate(operands):
                    if value := held.get(operand):
                        self._read(node, value, place if in_order else None)
            if operator != "bitcast" and named_of(result).dtype is dtype:
                held.update(dict.fromkeys(op.results, Held(precision, nodes)))

    def _cast(self, op: Operation, nodes: tuple[Node, ...]) -> None:
        source, target = named_of(op.operands[0]).dtype, named_of(op.results[0]).dtype
        value, precision = self._held.get(op.operands[0]), target.value
        if source.is_float and target.is_float and (value is None or holds(precision, value.precision)):
            if value and value.unasked and not value.makers:
                # An op without a location may well round as its node did. The node that widens it knows.
                expected = any(value.precision in node.demand.pipeline.inputs for node in nodes)
                value = value._replace(unasked=not expected)
            self._held[op.results[0]] = value
            return
        for node in nodes if value else ():
            if value and (node.demand.kind == "cast" or value.unasked):
                self._read(node, value, 0 if node.demand.kind == "cast" else None)
        if target.is_float:
            # Where its type is emulated, a node may come back to its own precision at any step.
            own = (node.demand.pipeline.fields.get(node.demand.step or "") for node in nodes)
            rounded = source.is_float and precision not in own
            asked = any(_rounds_to(node, precision) for node in nodes)
            self._held[op.results[0]] = Held(precision, nodes, rounded, rounded and not asked)

    def _is_own(self, node: Node, value: Held) -> bool:
        if value.stored:
            # Equal kernels are written once, so across launches a name may be that of another instance.
            return node.demand.kind in _IN_STAGES and any(m.demand is node.demand for m in value.makers)
        return node in value.makers

    def _read(self, node: Node, value: Held, place: int | None) -> None:
        """Arithmetic of `node` takes `value`: its input at `place`, or at any, or a result of its own."""
        demand = node.demand
        if self._is_own(node, value):
            if demand.step and (value.unasked or (value.rounded and demand.step == "accumulate")):
                self._see(node, demand.step, value.precision)
            return
        edges = [_edge(node, at) for at in (range(len(demand.pipeline.inputs)) if place is None else [place])]
        if all(deviates(value, edge) for edge in edges):
            self._see(node, f"in[{place or 0}]", value.precision)
            self.culprits += ((maker, value.precision) for maker in value.makers)

    def _dot(self, op: tile.DotOp) -> None:
        register, total = named_of(op.left).dtype.value, op.named.dtype
        core, located = TENSOR_CORES.get(op.core.data), self._nodes(op)
        nodes = [node for node in located if node.demand.kind in ("contraction", "attention")]
        factors = [self._held.get(op.left), self._held.get(op.right)]
        for node in located:
            if node.demand.step:
                self._see(node, node.demand.step, total.value)
        if not nodes:
            # Its types are all that is asked of it, but the policy and the manifest still apply.
            node = Node(op.result.name_hint or "dot", contraction((register,) * 2, register, total.value))
            self.nodes.setdefault(node, Observation(op))
            nodes, factors = [node], [None, None]
        for node in nodes:
            self.nodes[node].core = core or self.nodes[node].core
            rounding = core.spelling if core and core.rounds_factors else None
            (self._attend if node.demand.kind == "attention" else self._multiply)(node, factors, rounding)
            if (addend := self._held.get(op.addend)) and self._is_own(node, addend):
                self._read(node, addend, None)
        if total.is_float:
            self._held[op.result] = Held(total.value, located)

    def _multiply(self, node: Node, factors: Sequence[Held | None], rounding: str | None) -> None:
        fields = node.demand.pipeline.fields
        act, stored = fields["act"], fields["weight"].partition("->")[0]
        # A decode is exact, so its last type says nothing of its values. Its own nodes are checked apart.
        inputs = node.demand.pipeline.inputs
        factors = [
            v if v and (v.unasked or f in PLAIN) else None for v, f in zip(factors, inputs, strict=True)
        ]
        seen = [value.precision if value and deviates(value, act) else act for value in factors]
        for place, value in enumerate(factors):
            if value and (value.stored or node not in value.makers):
                self._read(node, value._replace(stored=False) if value.stored else value, place)
        if fields["in[1]"] != stored:
            seen.reverse()
        self._see(node, "act", seen[0])
        self._see(node, "weight", f"{stored}->{seen[1]}")
        self._see(node, "mma", f"{rounding or seen[0]}*{rounding or seen[1]}")

    def _attend(self, node: Node, factors: Sequence[Held | None], rounding: str | None) -> None:
        fields = node.demand.pipeline.fields
        for name, value, fixed in zip(("softmax", "cache"), factors, (rounding, None), strict=True):
            wrong = value is not None and deviates(value, fields[name])
            self._see(node, name, fixed or (value.precision if value and wrong else fields[name]))


@cache
def _integer_operator(demand: Demand) -> str | None:
    """What tells the node's own integer arithmetic from that on indices and masks, if anything does."""
    if demand.kind in ("scatter", "sort") or demand.operator not in OPERATORS:
        return None
    is_float = DType(demand.pipeline.outputs[0]).is_float
    return None if is_float or OPERATORS[demand.operator].compares else demand.operator


def _edge(node: Node, place: int) -> str:
    """The precision of an input's values. Those of a quantised one have been decoded."""
    pipeline = node.demand.pipeline
    return pipeline.inputs[place] if pipeline.inputs[place] in PLAIN else pipeline.fields["act"]


def _step_of(node: Node, operator: str) -> str:
    demand = node.demand
    if demand.kind == "attention" and operator in ("max", "sub", "exp", "eq"):
        return "scores"
    if operator == "mul" and demand.pipeline.fields.get("scale", NONE) != NONE:
        return "scale"
    assert demand.step is not None
    return demand.step


def _rounds_to(node: Node, precision: str) -> bool:
    pipeline = node.demand.pipeline
    return precision in pipeline.outputs or precision == pipeline.fields.get("softmax")
