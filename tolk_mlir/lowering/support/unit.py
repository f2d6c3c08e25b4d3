"""What the parts of the support object share: a module to define functions in, and records of words."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import llvm
from xdsl.ir import Operation

from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.types import I1, I32, I64, PTR, Type
from tolk_mlir.targets.description import Target

_CLOCK_MONOTONIC = 1


class Procedure(Builder):
    """A builder for code that is mostly records and calls."""

    def get(self, record: Value, field: int | Value, type_: Type = I64) -> Value:
        return self.load(type_, self.offset(record, field, I64))

    def put(self, record: Value, field: int | Value, value: Value | int) -> None:
        self.store(self.word(value), self.offset(record, field, I64))

    def word(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.const(I64, value)

    def invoke(self, callee: str | Value, result: Type, *arguments: Value | int) -> Value:
        """Numbers are passed as 64-bit words, which serves for narrower integers and null pointers too."""
        return self.call(callee, [result], *map(self.word, arguments))[0]

    def do(self, callee: str | Value, *arguments: Value | int) -> None:
        self.call(callee, [], *map(self.word, arguments))

    def each(self, count: Value, body: Callable[[Value], None]) -> None:
        self.loop(0, count, body)

    def address(self, pointer: Value) -> Value:
        return self.convert("ptrtoint", pointer, I64)

    def is_null(self, pointer: Value) -> Value:
        return self.eq(self.address(pointer), 0)

    def now(self) -> Value:
        """Nanoseconds."""
        time = self.alloca(I64, 2)
        self.invoke("clock_gettime", I32, _CLOCK_MONOTONIC, time)
        return self.get(time, 0) * 10**9 + self.get(time, 1)

    @property
    def true(self) -> Value:
        return self.const(I1, True)

    def null(self) -> Value:
        return self.const(PTR, 0)


class Unit:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: list[llvm.FuncOp] = []
        self.symbols: dict[str, Operation] = {}

    @contextmanager
    def define(
        self, name: str, parameters: Sequence[Type], result: Type | None = None, *, exported: bool = False
    ) -> Iterator[Procedure]:
        """A name that begins with `tolk_` is always exported."""
        b = Procedure(name, parameters, result, target=self.target)
        yield b
        exported = exported or name.startswith("tolk_")
        self.functions.append(b.finish(linkage="external" if exported else "internal"))
        self.symbols.update(b.globals)
