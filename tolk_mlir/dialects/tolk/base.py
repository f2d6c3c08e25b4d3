"""The base of the graph ops that have one result."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from xdsl.irdl import result_def, traits_def
from xdsl.traits import Pure

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index, Shape
from tolk_mlir.dialects.attributes import Tensor, TensorType
from tolk_mlir.dialects.functions import tensor_of
from tolk_mlir.dialects.syntax import SyntaxOp, require


def coordinate(axis: int) -> str:
    """The name of a result's coordinate in an index expression."""
    return f"d{axis}"


@cache
def coordinates(rank: int) -> tuple[Index, ...]:
    return tuple(Index.var(coordinate(axis)) for axis in range(rank))


class GraphOp(SyntaxOp):
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @property
    def tensor(self) -> Tensor:
        return tensor_of(self.results[0])

    def sizes(self) -> Iterable[Index]:
        """Expressions that between them name every symbol in its properties."""
        return ()

    def symbols_in(self, values: Iterable[Index]) -> list[Index]:
        """What `values` name besides the result's coordinates."""
        own = {coordinate(axis) for axis in range(len(self.tensor.shape))}
        return [Index.var(name) for value in values for name in value.variables - own]

    def at(self, value: Index, position: Iterable[Index]) -> Index:
        """`value`, an expression in the result's coordinates, at `position`."""
        return value.substitute({coordinate(axis): place for axis, place in enumerate(position)})

    def require_result(self, dtype: DType, shape: Shape) -> None:
        expected = Tensor(dtype, shape)
        if self.tensor != expected:
            require(False, f"the result is {expected}, not {self.tensor}")
