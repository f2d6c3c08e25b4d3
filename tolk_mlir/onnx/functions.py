"""Operators that are defined by a function: those of the model, and those of ONNX's own schemas."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import FunctionProto, NodeProto
from onnx.defs import OpSchema

from tolk_mlir.onnx.operators.registry import Item
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.values import Value


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _type_of(item: Item) -> onnx.TypeProto:
    if isinstance(item, Value):
        shape = [int(extent) if extent.is_constant else str(extent) for extent in item.shape]
        return onnx.helper.make_tensor_type_proto(
            onnx.helper.np_dtype_to_tensor_dtype(item.dtype.numpy), shape
        )
    return onnx.helper.make_sequence_type_proto(_type_of(item[0])) if item else onnx.TypeProto()


def _nearest(available: Sequence[int], opset: int) -> int:
    """A body may be written in a later opset than the operator that it defines."""
    return max((number for number in available if number <= opset), default=min(available))


def body_of(schema: OpSchema, opset: int, node: NodeProto, inputs: Sequence[Item]) -> FunctionProto:
    """`node` has no references among its attributes."""
    if schema.has_function:  # type: ignore[attr-defined]
        number = _nearest(schema.function_opset_versions, opset)  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(number)  # type: ignore[attr-defined]
    else:
        number = _nearest(schema.context_dependent_function_opset_versions, opset)  # type: ignore[attr-defined]
        # The bodies are built by native code, which trusts its node.
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {schema.domain: opset}
        if all(attribute.type != onnx.AttributeProto.GRAPH for attribute in node.attribute):
            onnx.checker.check_node(node, context)
        types = [_type_of(item).SerializeToString() for item in inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            number, node.SerializeToString(), types
        )  # type: ignore[attr-defined]
    function = FunctionProto.FromString(data)
    if not function.node:
        refuse(schema.name, "ONNX does not define it for these inputs and attributes")
    function.attribute_proto.extend(
        onnx.AttributeProto.FromString(a.default_value.SerializeToString())
        for a in schema.attributes.values()
        if a.default_value.name
    )
    return function
