"""Builds a graph from the nodes of a functional ATen graph.

    importer = Importer(graph, numbers)
    importer.argument(placeholder), importer.lower(node), ..., importer.finish(results)

Besides the tensors, the graph takes an argument for each of `feeds`, in the order of their making.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index, Shape, product
from tolk_mlir.dialects import tolk
from tolk_mlir.frontends.torch import nodes
from tolk_mlir.frontends.torch.aten import Result, lowering_of
from tolk_mlir.frontends.torch.aten.registry import Storage, dtype_of
from tolk_mlir.frontends.torch.nodes import example_of, first_operand
from tolk_mlir.frontends.torch.segment import Feed
from tolk_mlir.frontends.torch.sizes import Numbers, Sizes, evaluate, expression_of
from tolk_mlir.frontends.torch.tensors import Layout, dense_order, to_numpy
from tolk_mlir.ops import values
from tolk_mlir.ops.graph import Graph, refuse
from tolk_mlir.ops.movement import flatten, inverse, permute, reindex
from tolk_mlir.ops.values import Value, conform, lift
from tolk_mlir.outcome import CauseAt, TolkError, Unsupported

_DESCRIPTIVE = {"dtype", "layout", "device", "pin_memory", "memory_format", "requires_grad", "non_blocking"}
_STEPS = {"stride", "step", "padding", "dilation", "groups", "kernel_size"}
"""Integers that shape a kernel, so that each value of them needs a program of its own."""


class Importer:
    def __init__(self, graph: Graph, numbers: Numbers, *, standalone: bool = False) -> None:
        """A `standalone` graph takes row-major arguments, and computes its own numbers."""
        self._standalone = standalone
        self.graph, self.sizes = graph, Sizes(graph, numbers)
        self.feeds: list[Feed] = []
        self.values: dict[Node, Any] = {}
        self._arguments: dict[Node, tuple[Value, Layout]] = {}
        self._updates: dict[Value, Value] = {}
        self._scalars: dict[Any, Value] = {}
        self._bound: set[str | None] = set()

    def layout(self, node: Node, *, may_span: bool = False) -> Layout:
        example = example_of(node)
        shape, strides = ([*map(self.sizes.example, each)] for each in (example.shape, example.stride()))
        order = dense_order(shape, strides)
        if order is None and may_span and all(type(n) is int for n in (*example.shape, *example.stride())):
            span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
            return Layout(None, span, tuple(strides))
        return Layout(None if order == tuple(range(len(shape))) else order)

    def argument(self, node: Node, name: str, *, written: bool = False) -> Layout:
        example = example_of(node)
        layout = Layout() if self._standalone else self.layout(node, may_span=not written)
        dtype, shape = dtype_of(example.dtype), self.sizes.shape(example.shape)
        if layout.span is not None:
            given = values.argument(name, dtype, layout.span)
            place = sum(map(operator.mul, tolk.coordinates(len(shape)), layout.strides), ZERO)
            self.values[node] = reindex(given, shape, [place])
        else:
            order = layout.order or range(len(shape))
            given = values.argument(name, dtype, [shape[axis] for axis in order])
            self.values[node] = permute(given, inverse(order))
        self._arguments[node] = given, layout
        self._bound.update(extent.atom for extent in given.shape)
        return layout

    def constant(self, node: Node, tensor: torch.Tensor) -> None:
        dtype_of(tensor.dtype)
        self.values[node] = values.constant(to_numpy(tensor.detach().cpu()), copy=False)

    def value(self, node: Node) -> Any:
        """Views and constants are lowered when they are first needed."""
        if node not in self.values:
            if node.op == "get_attr":
                self.constant(node, example_of(node))
            else:
                self.lower(node)
        return self.values[node]

    def lower(self, node: Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.value(first_operand(node))[node.args[1]]
            return
        if objection := nodes.objection(node):
            raise objection
        schema = node.target._schema.arguments  # type: ignore[union-attr]
        arguments = [self._operand(node, item, slot) for item, slot in zip(node.args, schema, strict=False)]
        options = {
            slot.name: self._operand(node, node.kwargs[slot.name], slot)
            for slot in schema
            if slot.name in node.kwargs and slot.name not in _DESCRIPTIVE
        }
        module = nodes.module_of(node)
        self.graph.origin, self.graph.prefix = nodes.location_of(node), module and f"{module}."
        try:
            with self.graph.composite():
                self.values[node] = (self._update if nodes.is_update(node) else self._apply)(
                    node, arguments, options
                )
        except TolkError as error:
            if not isinstance(error.cause, Unsupported):
                raise
            raise nodes.refusal(node, f"is not supported here: {error.cause}", error.cause.feature) from None

    def _update(self, node: Node, arguments: Sequence[Any], options: dict[str, Any]) -> Value:
        return self.update(first_operand(node), arguments[1])

    def update(self, argument: Node, contents: Value) -> Value:
        given, layout = self._arguments[argument]
        new = values.fit(contents, given.dtype, self.values[argument].shape)
        self._updates[given] = permute(new, layout.order) if layout.order else new
        return new

    def _apply(self, node: Node, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        example, lowering = example_of(node), lowering_of(node.target)
        assert lowering is not None
        many = not isinstance(example, torch.Tensor)
        results = [
            each if isinstance(each, torch.Tensor) else None for each in (example if many else [example])
        ]
        tensors = [each for each in results if each is not None]
        stand_ins = [tensors[0] if each is None else each for each in results]
        dtypes = [dtype_of(each.dtype) for each in stand_ins]
        shapes = [self.sizes.shape(each.shape) for each in stand_ins]
        out = Result(node, dtypes, shapes, self._new_seed, partial(self._storage, node))
        made = lowering(out, *arguments, **options)
        fitted = [
            None if each is None else self._fitted(node, value, dtype, shape)
            for each, value, dtype, shape in zip(
                results, made if many else [made], dtypes, shapes, strict=False
            )
        ]
        return fitted if many else fitted[0]

    def _fitted(self, node: Node, value: Value, dtype: DType, shape: Shape) -> Value:
        agrees = value.ndim == len(shape) and all(map(self.graph.same, value.shape, shape))
        assert agrees, f"{node.target} was lowered to the shape {value.shape}, and PyTorch expects {shape}"
        return lift(conform(value, shape), dtype)

    def _operand(self, node: Node, item: Any, slot: torch.Argument) -> Any:
        is_step = slot.name in _STEPS and "int" in str(slot.type) and "strided" not in str(node.target)
        kind = "fixed" if is_step else str(slot.type)
        return map_arg(
            item, lambda each: self._number(each, kind) if nodes.is_number(each) else self.value(each)
        )

    def _number(self, node: Node, kind: str) -> Any:
        """A size is an `Index`. Any other number that varies is an argument, so as to compile once."""
        example, expression = example_of(node), expression_of(example_of(node))
        if expression is example or not expression.free_symbols:
            return self.sizes.example(example)
        if "int" in kind:
            size = self.sizes.index(example)
            return int(size) if size.is_constant else size
        computable = isinstance(example, torch.SymInt) or not self._standalone
        if not computable or ("Tensor" not in kind and "number" not in kind):
            return self.sizes.fix(expression)
        if expression not in self._scalars:
            dtype = {torch.SymInt: DType.I64, torch.SymFloat: DType.F64}.get(type(example), DType.BOOL)
            is_size = expression.is_Symbol and expression.name in self._bound
            if dtype is DType.I64 and (is_size or self._standalone):
                return self.sizes.index(example)
            self.feeds.append(lambda numbers: np.array(evaluate(expression, numbers), dtype.numpy))
            self._scalars[expression] = values.argument(node.name, dtype, ())
        return self._scalars[expression]

    def _new_seed(self) -> Value:
        self.feeds.append(None)
        return values.argument("seed", DType.I64, ())

    def _storage(self, node: Node) -> Storage:
        operand = base = first_operand(node)
        while base not in self._arguments and nodes.is_view(base):
            base = first_operand(base)
        example, own = example_of(base), example_of(operand)
        given, layout = self._arguments.get(base) or (None, self.layout(base))
        if own.dtype is not example.dtype:
            refuse("op", "its operand is a view of another dtype")
        if given is None or layout.span is None:
            order = layout.order or range(example.ndim)
            given, strides = permute(self.value(base), order), self.sizes.shape(example.stride())
            for place, axis in enumerate(order):
                dense = given.shape[place] == 1 or self.graph.same(
                    strides[axis], product(given.shape[place + 1 :])
                )
                if not dense and ZERO not in given.shape:
                    refuse("op", "its operand has gaps in memory")
        first, offset = (self.sizes.index(tensor.storage_offset()) for tensor in (example, own))
        return Storage(flatten(given), first, offset, self.sizes.shape(own.stride()))

    def finish(self, results: Sequence[Value]) -> ModuleOp:
        for symbol, sign in self.sizes.signs.items():
            if symbol.name not in self._bound:
                # Only an argument's shape binds a symbol, so an array without elements carries it.
                self.feeds.append(partial(_carrier, symbol, sign))
                values.argument(f"size_{symbol.name}", DType.BOOL, (Index.var(symbol.name), 0))
        return values.finish(*results, updates=self._updates)


def trial(node: Node, numbers: Numbers) -> CauseAt | None:
    """Why the op refuses these arguments, if it does."""
    with Graph() as graph:
        importer = Importer(graph, numbers)
        try:
            for each in node.all_input_nodes:
                if not nodes.is_number(each):
                    importer.argument(each, each.name)
            importer.lower(node)
        except CauseAt as refusal:
            return refusal
    return None


def _carrier(symbol: Any, sign: int, numbers: Numbers) -> Any:
    return np.empty((numbers[symbol] * sign, 0), bool)
