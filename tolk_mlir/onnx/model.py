"""A model as read from its file: nodes, declared types, and initializers as arrays.

External data is opened by onnx itself, which refuses absolute paths, links, and any way out of the model's
folder. A model that is given in memory has no folder, and so reads no file at all.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import onnx
from google.protobuf.message import DecodeError
from onnx import (
    AttributeProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    numpy_helper,
)

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.outcome import InvalidInput, Phase, raise_cause

Array = npt.NDArray[Any]
ModelLike = ModelProto | bytes | str | os.PathLike[str]

ELEMENT_TYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType
}


def malformed(detail: str) -> NoReturn:
    raise_cause(Phase.IMPORT, InvalidInput("model", detail))


def versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _names_read(node: NodeProto) -> Iterator[str]:
    """With what its subgraphs read from outside them."""
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH):
        own = {item.name for item in graph.input} | {item.name for item in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [item.name for item in graph.output] + [n for inner in graph.node for n in _names_read(inner)]
        yield from (name for name in read if name not in own)


def in_order(nodes: Sequence[NodeProto], defined: Container[str]) -> Iterator[tuple[int, NodeProto]]:
    """The nodes, numbered from 1, each after those that it reads. `defined` must grow as they are used.

    The standard asks for this order, but onnxruntime does not, and its float16 converter breaks it.
    """
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    seen: set[int] = set()
    waiting = [(number, False) for number in reversed(range(len(nodes)))]
    while waiting:
        number, is_ready = waiting.pop()
        if is_ready:
            yield number + 1, nodes[number]
        elif number not in seen:
            seen.add(number)
            waiting.append((number, True))
            needed = (name for name in _names_read(nodes[number]) if name in makers and name not in defined)
            waiting += ((makers[name], False) for name in needed)


class Model:
    """It shares nothing with the message that it is made from, and holds each weight once."""

    def __init__(self, source: ModelLike) -> None:
        path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.name = str(path or "<model>")
        self._folder = path and str(path.absolute().parent)
        message = self._read(path or source)
        if not message.HasField("graph"):
            malformed(f"{self.name} is not an ONNX model: it has no graph")
        graph = message.graph
        self.graph = onnx.GraphProto(node=graph.node, input=graph.input, output=graph.output)
        self.title = path.stem if path else str(graph.name or "main")
        self.opsets = versions(message.opset_import)
        self.functions = {(domain_of(f.domain), f.name, f.overload): copy.copy(f) for f in message.functions}
        self.initializers = self.initializers_of(graph)

    def _read(self, source: ModelLike) -> ModelProto:
        if isinstance(source, ModelProto):
            return source
        try:
            return onnx.load_model_from_string(source.read_bytes() if isinstance(source, Path) else source)  # type: ignore[arg-type]
        except OSError as error:
            malformed(f"cannot read {self.name}: {error.strerror}")
        except DecodeError:
            malformed(f"{self.name} is not an ONNX model, or it is cut short")

    @property
    def input_names(self) -> list[str]:
        """The inputs that a call must give. It may also replace an initializer that is listed as an input."""
        return [item.name for item in self.graph.input if item.name not in self.initializers]

    def initializers_of(self, graph: onnx.GraphProto) -> dict[str, Array]:
        sparse = {tensor.values.name: self.dense_array(tensor) for tensor in graph.sparse_initializer}
        return {tensor.name: self.array(tensor) for tensor in graph.initializer} | sparse

    def array(self, tensor: TensorProto) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL and not self._folder:
            malformed(f"the data of {tensor.name!r} is in another file: give the model's path instead")
        try:
            if any(extent < 0 for extent in tensor.dims):
                raise ValueError("a dimension is negative")
            return numpy_helper.to_array(tensor, self._folder or "")
        except (
            onnx.checker.ValidationError,
            OSError,
            RuntimeError,
            ValueError,
            TypeError,
            KeyError,
        ) as error:
            malformed(f"cannot read the tensor {tensor.name!r}: {error}")

    def dense_array(self, tensor: SparseTensorProto) -> Array:
        values, places = self.array(tensor.values), self.array(tensor.indices)
        try:
            dense = np.zeros(tensor.dims, values.dtype)
            (dense.reshape(-1) if places.ndim == 1 else dense)[tuple(np.atleast_2d(places.T))] = values
        except (ValueError, IndexError) as error:
            malformed(f"cannot read the sparse tensor {tensor.values.name!r}: {error}")
        return dense
