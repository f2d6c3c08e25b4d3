"""Turns a functional ATen graph into a function: as few programs as it can, and what must run between them.

PyTorch itself runs only what computes nothing: views among the results, which must alias as they do in eager
mode, `item()`, assertions, and the control of `cond` and `while_loop`. With `fallback` it also runs the ops
that we lack. Each node goes to the earliest stage that it can; a stage is such steps, and then one program.
"""

from __future__ import annotations

import operator
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_arg

from tolk_mlir.frontends.torch import nodes
from tolk_mlir.frontends.torch.calls import Caller, Tensors
from tolk_mlir.frontends.torch.nodes import aten, example_of, first_operand
from tolk_mlir.frontends.torch.segment import Options, Segment
from tolk_mlir.frontends.torch.sizes import SYMBOLIC, evaluate, expression_of
from tolk_mlir.frontends.torch.stored import graph_digest
from tolk_mlir.outcome import CauseAt, Phase, Unsupported
from tolk_mlir.support.forks import compiling

Step = Callable[[Tensors, dict[Any, Any]], None]
_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset, aten.sym_is_contiguous)
SETTLED = (aten._assert_tensor_metadata, aten.sym_constrain_range, aten.sym_constrain_range_for_size)
"""Ops that were checked in tracing, or only inform it."""
_ON_HOST = (aten._assert_async, aten._assert_scalar, aten._local_scalar_dense)
_CONTROL = ("cond", "while_loop")


def is_derived(node: Node) -> bool:
    """Whether this is a number that follows from the symbols."""
    reads = getattr(node.target, "overloadpacket", None) not in _QUERIES and any(
        not nodes.is_number(each) for each in node.all_input_nodes
    )
    return node.op == "call_function" and nodes.is_number(node) and not reads


def _computes_nothing(node: Node) -> bool:
    """Whether PyTorch runs the op even without `fallback`."""
    packet = getattr(node.target, "overloadpacket", None)
    slices_by_data = nodes.is_view(node) and nodes.has_new_size(node)
    return packet in _ON_HOST or str(node.target) in _CONTROL or slices_by_data


def symbols_in(node: Node) -> Iterator[tuple[Any, Callable[[Any], Any], Any]]:
    """Each symbol that can be read off the node's value, the function that reads it, and its example."""
    example = example_of(node)
    readers: list[Callable[[Any], Any]] = [lambda value: value] * isinstance(example, SYMBOLIC)
    if isinstance(example, torch.Tensor) and example._has_symbolic_sizes_strides:
        readers += [
            operator.methodcaller(name, a) for name in ("size", "stride") for a in range(example.ndim)
        ]
        readers.append(operator.methodcaller("storage_offset"))
    for read in readers:
        expression = expression_of(read(example))
        if isinstance(expression, sympy.Eq) and expression.rhs == 1:
            expression = expression.lhs
        if isinstance(expression, sympy.Symbol):
            yield expression, read, read(example)


class Partition:
    """Takes a list of inputs, which it empties, as AOTAutograd's boxed convention has it."""

    def __init__(
        self,
        module: GraphModule,
        name: str,
        options: Options,
        weights: Collection[int] = (),
        frozen: bool = False,
    ) -> None:
        self._boxed_call = True
        self._module, self._name, self._options = module, name, options
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._outputs = module.graph.output_node().args[0]
        self._digest = cache(partial(graph_digest, module.graph))
        self._stages: dict[Node, int] = {}
        self._eager: dict[Node, None] = dict.fromkeys(self._inputs)
        self._segments: dict[int, Segment] = {}
        self._steps: dict[int, list[Step]] = defaultdict(list)
        self._provided = set(self._inputs)
        self._known: set[Any] = set()
        self._written = {first_operand(node) for node in module.graph.nodes if nodes.is_update(node)}
        self._weights = frozenset(self._inputs[place] for place in weights) - self._written
        self._frozen, self._hints = frozen, hints_of(self._inputs)
        self._assign()
        self._connect()
        for stage, segment in self._segments.items():
            self._steps[stage].append(Caller(segment))
        self._plan: list[Step] = [step for stage in sorted(self._steps) for step in self._steps[stage]]

    def __call__(self, arguments: list[Any]) -> Any:
        tensors, numbers = dict(zip(self._inputs, arguments, strict=True)), dict[Any, Any]()
        arguments.clear()
        for step in self._plan:
            step(tensors, numbers)
        return map_arg(self._outputs, tensors.__getitem__)

    def _assign(self) -> None:
        refused: list[CauseAt] = []
        updates = []
        for node in self._module.graph.nodes:
            packet = getattr(node.target, "overloadpacket", None)
            if node.op != "call_function" or packet in SETTLED:
                continue
            if node.target is operator.getitem:
                eager = first_operand(node) in self._eager
            elif is_derived(node):
                eager = False
            elif _computes_nothing(node):
                eager = True
            elif eager := bool(objection := self._objection(node)):
                refused += filter(None, [objection])
            waits = eager and any(map(self._is_compiled, node.all_input_nodes))
            stage = max(
                (
                    self._stages.get(each, 0) + (waits and self._is_compiled(each))
                    for each in node.all_input_nodes
                ),
                default=0,
            )
            self._stages[node] = stage
            if eager:
                self._eager[node] = None
            if nodes.is_update(node):
                updates.append(node)
            elif not (eager or nodes.is_view(node) or is_derived(node)):
                self._segment(stage).body.append(node)
        last = max((stage for node, stage in self._stages.items() if node.users), default=0)
        for node in updates:
            self._stages[node] = last + (node in self._eager)
            if node not in self._eager:
                self._segment(last).body.append(node)
        self._report(refused)

    def _objection(self, node: Node) -> CauseAt | None:
        """An op may also refuse its arguments. Only a fallback has to know that this early."""
        found = nodes.objection(node)
        if found or not self._options.fallback or nodes.is_update(node) or nodes.is_view(node):
            return found
        if (
            not free_symbols([example_of(each) for each in (node, *node.all_input_nodes)])
            <= self._hints.keys()
        ):
            return None
        with compiling():
            from tolk_mlir.frontends.torch.importer import trial

        return trial(node, self._hints)

    def _report(self, refused: Sequence[CauseAt]) -> None:
        lines = list(dict.fromkeys(map(str, refused)))
        if refused and self._options.fallback:
            warnings.warn("\n  ".join(["tolk leaves these ops to PyTorch:", *lines]), stacklevel=2)
        elif refused:
            first = refused[0]
            assert isinstance(first.cause, Unsupported)
            advice = 'options={"fallback": True} lets PyTorch run such ops'
            detail = "\n".join([str(first.cause), *lines[1:], advice])
            raise CauseAt(Phase.IMPORT, Unsupported(first.cause.feature, detail), first.location)

    def _segment(self, stage: int) -> Segment:
        if stage not in self._segments:
            name = f"{self._name}{stage or ''}"
            self._segments[stage] = Segment(
                name, self._options, self._digest, weights=self._weights, frozen=self._frozen
            )
        return self._segments[stage]

    def _source(self, node: Node) -> Node:
        """What the node is a view of, as far as views can be compiled."""
        while node not in self._eager and nodes.is_view(node):
            node = first_operand(node)
        return node

    def _is_compiled(self, node: Node) -> bool:
        source = self._source(node)
        return source not in self._eager and source.op != "get_attr" and not is_derived(source)

    def _connect(self) -> None:
        for node in self._eager:
            stage = self._stages.get(node, 0)
            if node.op != "placeholder":
                self._run_eagerly(node, stage)
            readers = [(symbol, read) for symbol, read, _ in symbols_in(node) if symbol not in self._known]
            self._known.update(symbol for symbol, _ in readers)
            if readers:
                self._steps[stage].append(partial(_read_symbols, node, readers))
        for stage, segment in self._segments.items():
            inputs: dict[Node, None] = {}
            for node in segment.body:
                self._find_inputs(node, stage, inputs)
            segment.inputs = list(inputs)
            for node in inputs:
                self._provide(node, stage)
        outputs = self._module.graph.output_node().all_input_nodes
        sharers = Counter(map(self._source, outputs))
        end = max(self._stages.values(), default=0) + 1
        for node in outputs:
            source = self._source(node)
            alone = sharers[source] == 1 and self._is_compiled(source) and not nodes.is_update(source)
            if alone and source not in self._provided and _is_part(node, source):
                self._export(node, self._stages[source])
            self._provide(node, end)

    def _find_inputs(self, node: Node, stage: int, found: dict[Node, None]) -> None:
        for each in node.all_input_nodes:
            source = self._source(each)
            is_tensor = source.op != "get_attr" and not nodes.is_number(source)
            if is_tensor and (source in self._eager or self._stages[source] != stage):
                found[source] = None

    def _export(self, node: Node, stage: int) -> None:
        self._provided.add(node)
        self._segments[stage].results.append(node)

    def _provide(self, node: Node, stage: int) -> None:
        """See to it that the node's value is among the tensors when `stage` runs."""
        if node in self._provided:
            return
        if node.op == "get_attr":
            self._steps[0].append(partial(_store, node, self._attribute(node)))
        elif is_derived(node):
            self._steps[stage].append(partial(_compute, node, expression_of(example_of(node))))
            return
        elif nodes.is_update(node):
            self._steps[0].append(lambda tensors, _: tensors.update({node: tensors[first_operand(node)]}))
        elif nodes.is_view(node):
            self._run_eagerly(node, self._stages[node] + self._is_compiled(node))
        else:
            self._export(node, self._stages[node])
        self._provided.add(node)

    def _attribute(self, node: Node) -> Any:
        value = example_of(node)
        if isinstance(value, GraphModule) and all(str(user.target) in _CONTROL for user in node.users):
            branch = Partition(value, f"{self._name}_{node.name}", self._options)
            return lambda *arguments: branch([*arguments])
        return value

    def _run_eagerly(self, node: Node, stage: int) -> None:
        for each in node.all_input_nodes:
            self._provide(each, stage)
        self._provided.add(node)
        self._steps[stage].append(partial(_call, node))


def hints_of(inputs: Sequence[Node]) -> dict[Any, Any]:
    """The values that the symbols had in tracing."""
    examples = [example for node in inputs for example in symbols_in(node)]
    return {symbol: example.node.hint for symbol, _, example in examples if example.node.hint is not None}


def _is_part(view: Node, base: Node) -> bool:
    """Whether the view plainly has fewer elements, so that the rest need not be computed."""
    sizes = [sympy.sympify(expression_of(example_of(node).numel())) for node in (view, base)]
    return bool((sizes[1] - sizes[0]).is_positive)


def _read_symbols(node: Node, readers: Sequence[Any], tensors: Tensors, numbers: dict[Any, Any]) -> None:
    for symbol, read in readers:
        numbers[symbol] = read(tensors[node])


def _store(node: Node, value: Any, tensors: Tensors, numbers: dict[Any, Any]) -> None:
    tensors[node] = value


def _compute(node: Node, expression: Any, tensors: Tensors, numbers: dict[Any, Any]) -> None:
    tensors[node] = evaluate(expression, numbers)


def _call(node: Node, tensors: Tensors, numbers: dict[Any, Any]) -> None:
    arguments, options = map_arg((node.args, node.kwargs), tensors.__getitem__)
    tensors[node] = node.target(*arguments, **options)  # type: ignore[operator]
