"""What ONNX's schemas say of an operator at an opset, and the checks of a node against that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto
from onnx.defs import OpSchema

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.onnx.functions import has_body
from tolk_mlir.onnx.model import domain_of, malformed
from tolk_mlir.onnx.operators.packed import CONTRIBUTED
from tolk_mlir.onnx.operators.registry import CONVERTERS, NEWEST_OPSET, Item
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.values import Value

_PASS_ON_NOTHING = ("Identity", "OptionalHasElement")
"""A function may hand these an input that its own node left out."""


class Operator:
    """A node that does not fit it raises `ValueError`."""

    def __init__(self, schema: OpSchema) -> None:
        self.schema, self.inputs, self.attributes = schema, schema.inputs, schema.attributes
        self.is_converted = (schema.domain, schema.name) in CONTRIBUTED or (
            not schema.domain and schema.name in CONVERTERS
        )
        defaults = (attribute.default_value for attribute in self.attributes.values())
        self.defaults = {default.name: default for default in defaults if default.name}
        kinds = {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints}
        self._kinds = [{text[:3] for text in kinds.get(p.type_str, [p.type_str])} for p in self.inputs]

    def check_inputs(self, inputs: Sequence[Item]) -> None:
        if not self.schema.min_input <= len(inputs) <= self.schema.max_input:
            raise ValueError(f"it cannot take {len(inputs)} inputs")
        bound: dict[str, DType] = {}
        for position, item in enumerate(inputs):
            place = min(position, len(self.inputs) - 1)
            parameter = self.inputs[place]
            if item is None:
                is_optional = parameter.option == OpSchema.FormalParameterOption.Optional
                if not is_optional and self.schema.name not in _PASS_ON_NOTHING:
                    raise ValueError(f"its input {parameter.name} is missing")
            elif self._kinds[place].isdisjoint(("opt", "ten" if isinstance(item, Value) else "seq")):
                raise ValueError(
                    f"its input {parameter.name} mistakes a tensor and a sequence for each other"
                )
            elif isinstance(item, Value) and parameter.is_homogeneous:
                # The op library would promote what ONNX forbids to mix.
                dtype = bound.setdefault(parameter.type_str, item.dtype)
                if dtype is not item.dtype:
                    raise ValueError(f"its inputs must have one type, not {dtype} and {item.dtype}")

    def check_attributes(self, attributes: Mapping[str, AttributeProto]) -> None:
        for name, given in attributes.items():
            if name not in self.attributes:
                raise ValueError(f"it has no attribute {name!r} in this opset")
            kind: Any = self.attributes[name].type
            if given.type != int(kind):
                raise ValueError(f"its attribute {name} must be of the kind {kind.name}")
        for name, attribute in self.attributes.items():
            if attribute.required and name not in attributes:
                raise ValueError(f"its attribute {name} is missing")


@lru_cache(1024)
def _operator(domain: str, name: str, opset: int) -> Operator | None:
    # Protobuf gives bytes for a string that is not UTF-8.
    is_valid = isinstance(name, str) and isinstance(domain, str) and 0 < opset < 2**31
    if (domain, name) in CONTRIBUTED:
        return Operator(CONTRIBUTED[domain, name])
    if not is_valid or not onnx.defs.has(name, opset, domain):
        return None
    operator = Operator(onnx.defs.get_schema(name, opset, domain))
    if operator.is_converted and operator.schema.since_version > NEWEST_OPSET:
        operator.is_converted = False
    return operator if operator.is_converted or has_body(operator.schema) else None


def find(node: NodeProto, opsets: Mapping[str, int]) -> Operator:
    domain = domain_of(node.domain)
    if domain not in opsets:
        malformed(f"the model imports no opset for the domain {domain or 'ai.onnx'!r}")
    found = _operator(domain, node.op_type, opsets[domain])
    if found is None:
        where = f"{domain or 'ai.onnx'!r} opset {opsets[domain]}"
        refuse("operator", f"the operator {node.op_type!r} of {where} is not supported")
    return found
