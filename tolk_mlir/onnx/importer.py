"""A model as a `tolk` graph.

Each op is named after its node, and its location is the model's file with the node's number as the line.
What is not implemented is `Unsupported`, and a model that contradicts itself is `InvalidInput`; both name the
node.
"""

from __future__ import annotations

import dataclasses
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.onnx import functions, schemas
from tolk_mlir.onnx.model import ELEMENT_TYPES, Array, Model, domain_of, in_order, malformed, versions
from tolk_mlir.onnx.operators.packed import FOUR_BITS, four_bit_values
from tolk_mlir.onnx.operators.registry import (
    CONVERTERS,
    Body,
    Importing,
    Item,
    Node,
    element_type,
)
from tolk_mlir.ops.graph import identifier, refuse
from tolk_mlir.ops.values import Value, argument, constant, finish
from tolk_mlir.outcome import InvalidInput, Location, Phase, TolkError, raise_cause
from tolk_mlir.support.forks import compiling

TYPICAL_SIZE = 64
"""Stands for a size that nobody has given, when an operator must choose by it."""
DEEPEST_NESTING = 32
MOST_NODES = 200_000
"""After functions are expanded and loops unrolled, which can make a small file arbitrarily large."""

_RESERVED = re.compile(r"d\d+|round|floordiv|mod|min|max|bits")


class Imported(NamedTuple):
    module: ModuleOp
    inputs: list[str]
    """The model's name for each of the graph's arguments."""
    specialised: dict[str, Array]
    """The inputs that must have these values."""


class _Scope(NamedTuple):
    values: MutableMapping[str, Any]
    """An initializer stays an array until it is used."""
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]
    """Those of the function that is being expanded."""
    depth: int = 0


def _input_type(info: ValueInfoProto) -> DType:
    if not info.type.HasField("tensor_type"):
        refuse("sequence", f"the input {info.name!r} is not a tensor, and only tensors can be inputs")
    return element_type(info.type.tensor_type.elem_type)


def _describe(node: NodeProto) -> str:
    kind = node.op_type if str(node.op_type).isidentifier() else repr(node.op_type)
    return f"{kind} node {node.name or next(iter(node.output), '')!r}"


class _Importer(Importing):
    def __init__(self, model: Model) -> None:
        super().__init__(model.title)
        self.model, self.count = model, 0
        self.origin = Location(model.name, 0)
        self._symbols: dict[str, str] = {}

    def symbol(self, label: str, example: int | None, sizes: Mapping[str, int]) -> Index:
        """Exporters reuse labels such as `?` for sizes that differ, and each of those gets its own symbol."""
        name = self._symbols.get(label)
        if name is None or example not in (None, self.examples[name]):
            stem = identifier(label)
            name = self.unique(f"size_{stem}" if _RESERVED.fullmatch(stem) else stem)
            self._symbols.setdefault(label, name)
            self.examples[name] = sizes.get(name, TYPICAL_SIZE) if example is None else example
        return Index.var(name)

    def declare(self, info: ValueInfoProto, given: Array | None, sizes: Mapping[str, int]) -> Value:
        name, tensor = str(info.name), info.type.tensor_type
        dtype, dimensions = _input_type(info), list(tensor.shape.dim)
        if not tensor.HasField("shape"):
            if given is None:
                refuse(
                    "rank", f"the model does not say how many dimensions {name!r} has, so it must be given"
                )
            dimensions = [onnx.TensorShapeProto.Dimension()] * given.ndim
        declared = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dimensions]
        if given is not None and (
            given.dtype.newbyteorder("=") != dtype.numpy
            or given.ndim != len(declared)
            or any(n not in (None, m) for n, m in zip(declared, given.shape, strict=True))
        ):
            wanted = [
                d.dim_param or "?" if n is None else n for d, n in zip(dimensions, declared, strict=True)
            ]
            detail = f"the input {name!r} must be {dtype.numpy}{wanted}, not {given.dtype}{list(given.shape)}"
            raise_cause(Phase.PREFLIGHT, InvalidInput("input", detail))
        shape = [
            self.symbol(
                str(d.dim_param) or f"{name}.size{axis}", None if given is None else given.shape[axis], sizes
            )
            if extent is None
            else extent
            for axis, (d, extent) in enumerate(zip(dimensions, declared, strict=True))
        ]
        value = argument(name, dtype, shape)
        self.knowledge.inputs[value.ssa] = name, given
        return value

    def look_up(self, name: str, scope: _Scope, decodes: bool = False) -> Item:
        if not name:
            return None
        if name not in scope.values:
            malformed(f"{name!r} is used before any node or input defines it")
        item = scope.values[name]
        if isinstance(item, np.ndarray):
            outer, self.prefix = self.prefix, _prefix(name)
            if decodes and item.dtype in FOUR_BITS:
                item = four_bit_values(item)
            else:
                item = scope.values[name] = constant(item, copy=False)
            self.prefix = outer
        return item

    def run_nodes(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        if scope.depth > DEEPEST_NESTING:
            refuse("nesting", f"functions and subgraphs nest more than {DEEPEST_NESTING} deep")
        outer = self.prefix, self.node
        for number, node in in_order(nodes, scope.values):
            self.count += 1
            if self.count > MOST_NODES:
                refuse("size", f"with functions and loops written out, there are over {MOST_NODES} nodes")
            if not scope.depth:
                self.origin, self.prefix = (
                    Location(self.model.name, number),
                    _prefix(node.name or node.op_type),
                )
            try:
                self.run_node(node, scope)
            except TolkError as error:
                if scope.depth:
                    raise
                cause: Any = error.cause
                named = dataclasses.replace(cause, detail=f"{_describe(node)}: {cause}")
                raise type(error)(error.phase, named, self.origin) from error.__cause__
            except (
                ValueError,
                TypeError,
                IndexError,
                ArithmeticError,
                onnx.checker.ValidationError,
            ) as error:
                if scope.depth:
                    raise
                raise_cause(Phase.IMPORT, InvalidInput("model", f"{_describe(node)}: {error}"), self.origin)
        self.prefix, self.node = outer

    def run_node(self, node: NodeProto, scope: _Scope) -> None:
        inputs = [self.look_up(name, scope, node.op_type == "DequantizeLinear") for name in node.input]
        attributes = {
            item.name: scope.attributes[item.ref_attr_name] if item.ref_attr_name else item
            for item in node.attribute
            if not item.ref_attr_name or item.ref_attr_name in scope.attributes
        }
        results: Sequence[Item]
        if function := self.model.functions.get((domain_of(node.domain), node.op_type, node.overload)):
            results = self.expand(function, inputs, attributes, scope)
        else:
            results = self.apply(node, inputs, attributes, scope)
        if any(node.output[len(results) :]):
            refuse("output", f"only {len(results)} of its outputs can be computed")
        scope.values.update(zip(node.output, results, strict=False))

    def apply(
        self, node: NodeProto, inputs: list[Item], attributes: dict[str, AttributeProto], scope: _Scope
    ) -> Sequence[Item]:
        operator = schemas.find(node, scope.opsets)
        schema = operator.schema
        operator.check_inputs(inputs)
        # The first opsets carried this hint for a memory planner.
        attributes.pop("consumed_inputs", None)
        operator.check_attributes(attributes)
        filled = operator.defaults | attributes
        if not operator.is_converted:
            resolved = NodeProto(
                op_type=node.op_type, domain=schema.domain, input=node.input, output=node.output
            )
            for name, attribute in attributes.items():
                resolved.attribute.append(attribute)
                resolved.attribute[-1].name = name
            body = functions.body_of(schema, scope.opsets[schema.domain], resolved, inputs)
            return self.expand(body, inputs, filled, scope)
        options = {name: self.attribute(item, scope) for name, item in filled.items()}
        self.node = Node(schema.since_version, node.output)
        results = CONVERTERS[schema.name](*inputs, **options)
        return results if isinstance(results, tuple) else (results,)

    def attribute(self, attribute: AttributeProto, scope: _Scope) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return Body(partial(self.run_subgraph, attribute.g, scope))
            case AttributeProto.TENSOR:
                return self.model.array(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.model.dense_array(attribute.sparse_tensor)
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in attribute.strings]
        return onnx.helper.get_attribute_value(attribute)

    def expand(
        self, function: FunctionProto, inputs: list[Item], given: dict[str, AttributeProto], outer: _Scope
    ) -> list[Item]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        attributes = {default.name: default for default in function.attribute_proto} | given
        opsets = {**outer.opsets, **versions(function.opset_import)}
        scope = _Scope(values, opsets, attributes, outer.depth + 1)
        self.run_nodes(function.node, scope)
        return [values.get(name) for name in function.output]

    def run_subgraph(self, graph: GraphProto, outer: _Scope, inputs: Sequence[Item]) -> list[Item]:
        if len(inputs) != len(graph.input):
            raise ValueError(f"its subgraph takes {len(graph.input)} inputs, not {len(inputs)}")
        values: dict[str, Any] = self.model.initializers_of(graph)
        values.update(zip((item.name for item in graph.input), inputs, strict=True))
        scope = outer._replace(values=ChainMap(values, outer.values), depth=outer.depth + 1)
        self.run_nodes(graph.node, scope)
        return [self.look_up(item.name, scope) for item in graph.output]

    def output(self, info: ValueInfoProto, scope: _Scope) -> Value:
        value = self.look_up(info.name, scope)
        if not isinstance(value, Value):
            refuse("sequence", f"the output {info.name!r} is not a tensor; sequences cannot be outputs")
        declared = ELEMENT_TYPES.get(info.type.tensor_type.elem_type, value.dtype)
        if declared is not value.dtype:
            malformed(f"the output {info.name!r} is declared as {declared}, but computed as {value.dtype}")
        return value


def _prefix(name: str) -> str:
    """`/encoder/layer.0/Add` as `encoder.layer.0.Add.`, with nothing that a terminal would act on."""
    return re.sub(r"[^A-Za-z0-9_]+", ".", str(name)[-200:] + ".").lstrip(".")


def check_supported(model: Model) -> None:
    """Refuses the inputs' types and the main graph's operators that no call could make acceptable."""
    with _Importer(model) as graph:
        for item in model.graph.input:
            _input_type(item)
        for number, node in enumerate(model.graph.node, 1):
            graph.origin = Location(model.name, number)
            if (domain_of(node.domain), node.op_type, node.overload) not in model.functions:
                schemas.find(node, model.opsets)


def import_model(model: Model, given: Mapping[str, Array], sizes: Mapping[str, int]) -> Imported:
    """`given` has examples of any of the inputs, and `sizes` of any other symbols."""
    with compiling(), _Importer(model) as graph, graph.composite():
        scope = _Scope(dict(model.initializers), model.opsets, {})
        inputs = [
            item for item in model.graph.input if item.name in given or item.name not in model.initializers
        ]
        for item in inputs:
            scope.values[item.name] = graph.declare(item, given.get(item.name), sizes)
        graph.run_nodes(model.graph.node, scope)
        module = finish(*(graph.output(item, scope) for item in model.graph.output))
    return Imported(module, [item.name for item in inputs], graph.knowledge.specialised)
