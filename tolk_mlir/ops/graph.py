"""The graph under construction: its ops, where each came from, and what it needs of its symbols.

    with Graph("scale"):
        x = ops.argument("x", np.float32, ("n", 64))
        module = ops.finish(x * 2)

Ops that no result depends on are dropped when the graph is finished, and the rest are named then.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from operator import index as as_integer
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NoReturn, Self

import numpy as np
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, NameLoc, StringAttr
from xdsl.ir import Block, Operation, SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.artifact.program import Requirement
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Tensor, TensorType
from tolk_mlir.dialects.syntax import SyntaxOp
from tolk_mlir.outcome import Phase, Unsupported, raise_cause
from tolk_mlir.support.limits import MOST_ELEMENTS, MOST_GRAPH_OPS
from tolk_mlir.support.location import Location, printable

ACTIVE: ContextVar[Graph | None] = ContextVar("graph", default=None)
_LIBRARIES = (f"{Path(__file__).parents[1]}/", f"{Path(np.__file__).parent}/", "<frozen ")


@lru_cache(256)
def _columns(code: CodeType) -> list[int]:
    return [(column or 0) + 1 for _, _, column, _ in code.co_positions()]


def user_location() -> Location:
    """Where the innermost caller that is neither this package nor NumPy stands."""
    frame: FrameType = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and (caller := frame.f_back):
        frame = caller
    return Location(frame.f_code.co_filename, frame.f_lineno, _columns(frame.f_code)[frame.f_lasti // 2])


def refuse(feature: str, detail: str) -> NoReturn:
    graph = ACTIVE.get()
    raise_cause(Phase.IMPORT, Unsupported(feature, detail), (graph and graph.origin) or user_location())


def _within_limits(tensor: Tensor) -> Tensor:
    if excess := tensor.excess():
        refuse("limit", excess)
    return tensor


def identifier(text: str) -> str:
    """`text` as a name that the IR can hold. xDSL would take a trailing `_1` for a suffix of its own."""
    name = re.sub(r"_+(?=[\d_]*$)", "", re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_"))
    return name if name[:1].isalpha() else f"v{name}"


def current() -> Graph:
    graph = ACTIVE.get()
    if graph is None:
        refuse("graph", "tk.ops builds graphs: call it under tk.jit, or inside `with tk.ops.Graph():`")
    return graph


class Graph:
    """A function being built. A front end subclasses it to let its own objects stand for values and sizes."""

    most_ops = MOST_GRAPH_OPS

    def __init__(self, name: str = "main") -> None:
        self.name = identifier(name)
        self.block = Block()
        self.requirements: dict[Index, str] = {}
        self.examples: dict[str, int] = {}
        """The value of each symbol in the call that is being traced, if there is such a call."""
        self.origin: Location | None = None
        """The place that new ops come from; None looks for it on Python's stack."""
        self.prefix = ""
        """Starts the name of each new op, as in `layer0.`."""
        self.depth = 0
        """How many composites are being expanded."""
        self._ops: dict[Operation, tuple[str, Location]] = {}
        self._names: Counter[str] = Counter()
        self._ranges = Ranges()

    def __enter__(self) -> Self:
        self._token = ACTIVE.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        ACTIVE.reset(self._token)

    @contextmanager
    def composite(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def adopt(self, item: Any, dtype: DType | None) -> SSAValue | None:
        """The value that a front end's own object stands for, or None if `item` is no such object."""
        return None

    def present(self, value: Any) -> Any:
        """What a public function returns for a `Value`."""
        return value

    def extent(self, size: Any) -> Index:
        """A size, given as an integer, a symbol's name or an expression."""
        if isinstance(size, Index):
            return size
        return Index.var(size) if isinstance(size, str) else Index.of(as_integer(size))

    def diagonal(self, offset: Any) -> Index:
        """Past every corner all diagonals are alike, and a row's number plus `sys.maxsize` would wrap."""
        is_size = isinstance(offset, Index | str) or getattr(offset, "dynamic", False)
        return self.extent(offset if is_size else max(-MOST_ELEMENTS, min(offset, MOST_ELEMENTS)))

    def unique(self, stem: str, numbered: bool = False) -> str:
        name = f"{stem}{self._names[f'{stem}#']}" if numbered else stem
        while name in self._names:
            self._names[f"{stem}#"] += 1
            name = f"{stem}{self._names[f'{stem}#']}"
        self._names[name] = 1
        return name

    def add_argument(self, name: str, tensor: Tensor) -> SSAValue:
        argument = self.block.insert_arg(TensorType.new(_within_limits(tensor)), len(self.block.args))
        argument.name_hint = self.unique(identifier(name))
        return argument

    def emit(
        self,
        kind: type[SyntaxOp],
        operands: Sequence[SSAValue],
        results: Sequence[Tensor],
        /,
        **properties: Any,
    ) -> Operation:
        if len(self._ops) >= self.most_ops:
            refuse("limit", f"a graph may have at most {self.most_ops:,} ops: compile one step of the loop")
        op = kind.make(operands, [*map(_within_limits, results)], **properties)
        self._ops[op] = self.prefix + op.name.removeprefix("tolk."), self.origin or user_location()
        return op

    def owns(self, value: SSAValue) -> bool:
        return value.owner is self.block or value.owner in self._ops

    def proves(self, value: Index) -> bool:
        """Whether `value >= 0` for all sizes that the graph accepts, as far as can be told."""
        # No size comes near the ends of an i64, which is what `np.clip` compares one with.
        if value.is_constant or abs(value.offset) >= 2**62:
            return value.offset >= 0
        return value in self.requirements or self._ranges.interval(value)[0] >= 0

    def decide(self, value: Index, message: str = "the program was built for other sizes") -> bool:
        """Whether `value >= 0`. If that depends on the sizes, the answer becomes a requirement.

        The examples give the answer. Without them it is yes.
        """
        if self.proves(value):
            return True
        if self.proves(-value - 1):
            return False
        holds = not value.variables <= self.examples.keys() or value.evaluate(self.examples) >= 0
        self.requirements.setdefault(value if holds else -value - 1, message)
        return holds

    def same(self, left: Index, right: Index | int, message: str = "two sizes must be equal") -> bool:
        return left == right or (self.decide(left - right, message) and self.decide(right - left, message))

    def require(self, value: Index, error: Exception) -> None:
        """Raise `error` unless `value >= 0`: now if that can be told, otherwise with its text at the call."""
        if not self.decide(value, str(error)):
            raise error

    def sweep(self, roots: Sequence[SSAValue]) -> list[Operation]:
        """Drop every op that `roots` do not depend on, and return the others in order."""
        needed = {root.owner for root in roots}
        for op in reversed(list(self._ops)):
            if op in needed:
                needed.update(operand.owner for operand in op.operands)
            else:
                op.drop_all_references()
                del self._ops[op]
        return list(self._ops)

    def build(self, results: Sequence[SSAValue], updates: Mapping[SSAValue, SSAValue]) -> ModuleOp:
        places: dict[Location, FileLineColLoc] = {}
        for op in self.sweep([*results, *updates.values()]):
            stem, place = self._ops[op]
            if place not in places:
                places[place] = FileLineColLoc(
                    StringAttr(printable(place.file)), IntAttr(place.line), IntAttr(place.column)
                )
            name = self.unique(stem, numbered=True)
            op.location = NameLoc(StringAttr(name), places[place])
            for result in op.results:
                result.name_hint = identifier(name)
            self.block.add_op(op)
        self.block.add_ops([*map(tolk.UpdateOp.make, updates.items()), tolk.ReturnOp.make(results)])
        bound = {extent.atom for value in self.block.args for extent in tolk.tensor_of(value).shape}
        needs = tuple(Requirement(*item) for item in self.requirements.items() if item[0].variables <= bound)
        return ModuleOp([tolk.FuncOp.make(body=self.block, sym_name=self.name, requirements=needs)])
