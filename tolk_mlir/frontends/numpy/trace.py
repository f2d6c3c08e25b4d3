"""One tracing of a function: the graph, and the recipe that tells which later calls it serves.

A size is an expression over two kinds of symbol. A dynamic one is a dimension named in `dynamic=`. A
parameter is an integer that the function was given: it reaches the program as the length of an empty array,
and only if some op still needs it, for a parameter that sets a shape is fixed at its value until a second
value has been seen.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.frontends.numpy.recipe import Recipe, python_text
from tolk_mlir.ops.graph import ACTIVE, Graph, identifier, refuse
from tolk_mlir.ops.values import Value
from tolk_mlir.support.limits import MOST_TRACED_OPS
from tolk_mlir.support.location import Location


class Parameter(NamedTuple):
    variable: str
    negative: bool
    """The symbol is the integer's magnitude."""
    varies: bool


class NeedsContents(BaseException):
    """The function reads the elements of arrays that it captured, which must then be constants."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = set(paths)


class Traced:
    """What stands for an array or a number while a function is traced."""

    __slots__ = ("graph",)
    graph: Trace

    def as_value(self, dtype: DType | None) -> Value:
        """Its graph value now. It may have another type than `dtype`, which the caller will cast to."""
        raise NotImplementedError

    def as_size(self) -> Index:
        raise NotImplementedError


class Trace(Graph):
    most_ops = MOST_TRACED_OPS

    def __init__(self, name: str, recipe: Recipe, dynamic: Iterable[str]) -> None:
        super().__init__(name)
        self.recipe = recipe
        self.dynamic = frozenset(dynamic)
        self.symbols: dict[str, str] = {}
        """The Python for each symbol."""
        self.parameters: dict[str, Parameter] = {}
        self.inputs: dict[SSAValue, str] = {}
        """The Python for each argument of the graph."""
        self.required: set[SSAValue] = set()
        """The arguments that stay even if unused: those that the caller passed."""
        self.captured: dict[SSAValue, str] = {}
        """The path of each argument that is an array of the function's closure or globals."""
        self.layouts_matter = False
        """Whether the graph depends on the strides of the arrays, as when a reshape is written to."""
        self.has_swapped = False
        """Whether an array is in the other byte order. The graph has its values, and not its bytes."""
        self.peeked: list[tuple[Any, Location]] = []
        """The numbers whose value was handed out as an index, and where. The end of the trace fixes them."""
        self._fixed: dict[str, int] = {}

    def adopt(self, item: Any, dtype: DType | None) -> SSAValue | None:
        return item.as_value(dtype).ssa if isinstance(item, Traced) else None

    def extent(self, size: Any) -> Index:
        if not isinstance(size, Traced):
            return super().extent(size)
        index = size.as_size()
        return self.fix(
            index, [name for name in self.parameters_in(index) if not self.parameters[name].varies]
        )

    def parameters_in(self, index: Index) -> list[str]:
        return sorted(index.variables & self.parameters.keys())

    def fix(self, index: Index, parameters: Iterable[str]) -> Index:
        """`index` in a program that serves only the present values of these parameters."""
        for name in parameters:
            self._fixed[name] = self.examples[name]
            self.recipe.check(f"{self.symbols[name]} == {self.examples[name]}")
        return index.substitute(self._fixed)

    def add_parameter(self, name: str, variable: str, value: int, varies: bool) -> Index:
        symbol = self.unique(f"{identifier(name)}_value")
        while symbol in self.dynamic:
            symbol = self.unique(symbol)
        self.parameters[symbol] = Parameter(variable, value < 0, varies)
        self.symbols[symbol], self.examples[symbol] = f"abs(int({variable}))", abs(value)
        return -Index.var(symbol) if value < 0 else Index.var(symbol)

    def settled(self, index: Index) -> Index:
        """`index`, once each later call is checked to give its parameters the same signs."""
        for name in self.parameters_in(index):
            variable, negative, _ = self.parameters[name]
            self.recipe.check(f"{variable} {'<' if negative else '>='} 0")
        return index.substitute(self._fixed)

    def add_input(self, name: str, tensor: Tensor, python: str) -> Value:
        argument = self.add_argument(name, tensor)
        self.inputs[argument] = python
        return Value(argument)

    def need_contents(self, values: Iterable[Value], feature: str, detail: str) -> NoReturn:
        """Start again with constants if only captured arrays make these values; otherwise refuse."""
        seen, waiting = set(), [value.ssa for value in values]
        while waiting:
            if (ssa := waiting.pop()) not in seen:
                seen.add(ssa)
                waiting += ssa.owner.operands if isinstance(ssa.owner, Operation) else ()
        sources = {ssa for ssa in seen if isinstance(ssa, BlockArgument)}
        if sources and sources <= self.captured.keys():
            raise NeedsContents(self.captured[source] for source in sources)
        refuse(feature, detail)

    def finish(self, results: list[SSAValue], updates: dict[SSAValue, SSAValue]) -> ModuleOp:
        roots = [*results, *updates.values()]
        used: set[str] = set()
        for op in self.sweep(roots):
            sizes = [extent for result in op.results for extent in tolk.tensor_of(result).shape]
            for size in (*sizes, *(op.sizes() if isinstance(op, tolk.GraphOp) else ())):
                used |= size.variables
        kept = self.required.union(roots, updates)
        for argument in self.block.args:
            if argument not in kept and argument.first_use is None:
                self.block.erase_arg(argument)
                del self.inputs[argument]
        empty = self.recipe.constant(np.dtype(bool))
        shapes = [tolk.tensor_of(argument).shape for argument in self.block.args]
        for name in sorted(used - {extent.atom for shape in shapes for extent in shape}):
            tensor = Tensor(DType.BOOL, (Index.var(name), ZERO))
            self.add_input(
                name.removesuffix("_value"), tensor, f"np.empty(({self.symbols[name]}, 0), {empty})"
            )
        for requirement in self.requirements:
            self.recipe.check(f"{python_text(requirement, self.symbols)} >= 0")
        return self.build(results, updates)


def active() -> Trace:
    trace = ACTIVE.get()
    if not isinstance(trace, Trace):
        refuse("escape", "this value was traced by a call that has ended: return it from the jitted function")
    return trace
