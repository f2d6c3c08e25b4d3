"""The table of operators, and what a converter may ask about the node that it is converting.

A converter takes the node's inputs by position (None for one left out) and its attributes by name, with the
schema's defaults filled in. An attribute that a later opset made an input keeps its name, so one parameter
takes both: `integers` and `sizes` read either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import TensorProto

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index, Shape
from tolk_mlir.dialects import tolk
from tolk_mlir.onnx.known import Knowledge, as_numbers, as_sizes
from tolk_mlir.onnx.model import ELEMENT_TYPES, Array
from tolk_mlir.ops.graph import Graph, current, refuse
from tolk_mlir.ops.values import Value

NEWEST_OPSET = 29
"""An operator that has changed since this opset may mean something else, and is refused."""

Converter = TypeVar("Converter", bound=Callable[..., Any])
Known = Value | Sequence[int] | Sequence[float] | int | float
"""An attribute, or an input whose value is needed at import."""
Item = Any
"""What a name stands for: a `Value`, a list of them for a sequence, or None."""

CONVERTERS: dict[str, Callable[..., Any]] = {}


class Node(NamedTuple):
    version: int
    """The opset in which the operator last changed."""
    outputs: Sequence[str]
    """One that is not wanted has no name."""


@dataclass
class Body:
    """A subgraph. Calling it adds its nodes to the graph."""

    call: Callable[[Sequence[Item]], list[Item]]


class Importing(Graph):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.knowledge = Knowledge()
        self.node = Node(NEWEST_OPSET, ())


def converts(name: str) -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        CONVERTERS[name] = function
        return function

    return register


def importing() -> Importing:
    graph = current()
    assert isinstance(graph, Importing)
    return graph


def version() -> int:
    return importing().node.version


def is_wanted(output: int) -> bool:
    return any(importing().node.outputs[output : output + 1])


def element_type(code: int) -> DType:
    if code not in ELEMENT_TYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        refuse("dtype", f"the element type {name} is not supported")
    return ELEMENT_TYPES[code]


def known(item: Known) -> Array:
    if not isinstance(item, Value):
        return np.asarray(item)
    if item.size == 0:
        return np.zeros(0, item.dtype.numpy)
    return importing().knowledge.of(item.ssa)


def sizes(item: Known) -> Shape:
    """The elements, which may be symbolic."""
    return tuple(as_sizes(known(item)).flat)


def size(item: Known) -> Index:
    (only,) = sizes(item)
    return only


def integers(item: Known) -> list[int]:
    return [int(number) for number in as_numbers(known(item), DType.I64).flat]


def integer(item: Known) -> int:
    (only,) = integers(item)
    return only


def floats(item: Known) -> list[float]:
    return [float(number) for number in as_numbers(known(item), DType.I64).flat]


def literal(value: Value) -> float | None:
    """The one number that fills a constant."""
    source = value.ssa.owner
    return source.scalar if isinstance(source, tolk.ConstantOp) else None


def choice(attribute: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        refuse(
            attribute, f"{attribute}={value!r} is not supported; use one of {', '.join(map(str, allowed))}"
        )
