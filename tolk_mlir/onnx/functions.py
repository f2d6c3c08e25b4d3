"""Operators that are defined by a function: those of the model, and those of ONNX's own schemas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx import FunctionProto, NodeProto

from tolk_mlir.algebra.index import Index
from tolk_mlir.onnx.known import fixed
from tolk_mlir.onnx.operators.registry import Item
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.values import Value


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _type_of(item: Item, size: Callable[[Index], int | str]) -> onnx.TypeProto:
    if isinstance(item, Value):
        code = onnx.helper.np_dtype_to_tensor_dtype(item.dtype.numpy)
        return onnx.helper.make_tensor_type_proto(code, list(map(size, item.shape)))
    return onnx.helper.make_sequence_type_proto(_type_of(item[0], size)) if item else onnx.TypeProto()


def _named(size: Index) -> int | str:
    return int(size) if size.is_constant else str(size)


def _nearest(available: Sequence[int], opset: int) -> int:
    """A body may be written in a later opset than the operator that it defines."""
    return max((number for number in available if number <= opset), default=min(available))


def _built_for(schema: Any, opset: int, node: NodeProto, inputs: Sequence[Item]) -> FunctionProto:
    # The body is built by native code, which trusts its node. The checker would not know a subgraph's scope.
    if not any(attribute.HasField("g") for attribute in node.attribute):
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {schema.domain: opset}
        onnx.checker.check_node(node, context)
    number = _nearest(schema.context_dependent_function_opset_versions, opset)
    for size in (_named, fixed):
        types = [_type_of(item, size).SerializeToString() for item in inputs]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            data = build(number, node.SerializeToString(), types)
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ValueError(error) from None
        function: FunctionProto = FunctionProto.FromString(data)
        if function.node:
            return function
    refuse(schema.name, "ONNX does not define it for these inputs and attributes")


def body_of(schema: Any, opset: int, node: NodeProto, inputs: Sequence[Item]) -> FunctionProto:
    """`schema` is an `OpSchema`, whose stub lacks its functions. No attribute of `node` is a reference."""
    if not schema.has_function:
        return _built_for(schema, opset, node, inputs)
    number = _nearest(schema.function_opset_versions, opset)
    function: FunctionProto = FunctionProto.FromString(schema.get_function_with_opset_version(number))
    return function
