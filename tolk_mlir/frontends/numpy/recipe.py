"""The Python that runs before each call of a compiled program, written down while the function is traced.

It finds the arrays, works out the scalars, and checks everything that the trace took for granted:

    v1 = args[0]
    v2 = c3["scale"]
    if not (v2 is c4 or same(v2, c4)): return MISS

Straight-line code makes a warm call cost a few tens of nanoseconds for each thing that the function names. A
user's objects and text enter it only as constants, never as source.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np

from tolk_mlir.algebra.index import Call, Index
from tolk_mlir.support import remarks

MISS = object()
"""What the generated code returns for a call that its program does not serve."""


def same(new: Any, old: Any) -> bool:
    """Equal in type and in bits, where Python's `==` takes 0.0 for -0.0 and 1 for True."""
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(old, np.ndarray | np.generic):
        return (new.dtype, new.shape) == (old.dtype, old.shape) and new.tobytes() == old.tobytes()
    if isinstance(old, tuple | list):
        return len(new) == len(old) and (all(map(is_, new, old)) or all(map(same, new, old)))
    return bool(repr(new) == repr(old) if isinstance(old, float | complex) else new == old)


def python_text(value: Index, symbols: Mapping[str, str]) -> str:
    """An index expression as Python, given the text of each symbol."""

    def atom(name: str) -> str:
        if not isinstance(name, Call):
            return symbols[name]
        left, right = (python_text(part, symbols) for part in name.args)
        if name.kind in ("min", "max"):
            return f"{name.kind}({left}, {right})"
        return f"({left} {'%' if name.kind == 'mod' else '//'} {right} if {right} else 0)"

    terms = ["*".join([str(scale), *map(atom, monomial)]) for monomial, scale in value.terms]
    return f"({' + '.join([*terms, str(value.offset)])})"


class Recipe:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._constants: dict[str, Any] = {"MISS": MISS, "same": same, "np": np}
        self._names: dict[int, str] = {}
        self._values: dict[str, Any] = {"args": args, "kwargs": kwargs}
        self._lines: dict[str, str | None] = {}
        """Each statement, and the array that it checks if the runtime would check as much."""
        self.is_reusable = True

    def constant(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._constants[name] = value
        return name

    def evaluate(self, expression: str) -> Any:
        """Its value in the call being traced."""
        return eval(expression, self._constants, self._values)

    def execute(self, statement: str) -> None:
        exec(statement, self._constants, self._values)

    def bind(self, expression: str, value: Any = MISS) -> str:
        """A variable that holds the expression. `value` saves evaluating it now."""
        name = f"v{len(self._values)}"
        self._values[name] = self.evaluate(expression) if value is MISS else value
        self._lines[f"{name} = {expression}"] = None
        return name

    def check(self, condition: str, array: str | None = None) -> None:
        self._lines[f"if not ({condition}): return MISS"] = array

    def check_value(self, name: str, value: Any) -> None:
        known = self.constant(value)
        self.check(f"{name} is {known} or same({name}, {known})")

    def serve_once(self, deed: str, advice: str = "") -> None:
        """Have no later call pass, because of what the function does."""
        message = f"the function {deed}, so such a call is traced each time"
        remarks.emit("jit", f"{message}: {advice}" if advice else message)
        self.check("False")
        self.is_reusable = False

    def function(
        self, parameters: str, body: Sequence[str], checked: bool = True, trusting: Collection[str] = ()
    ) -> Callable[..., Any]:
        """The checks and then `body`. `trusting` names the arrays that the runtime will check."""
        lines = [f"    {line}" for line, array in self._lines.items() if array not in trusting]
        # Whatever makes a lookup or a scalar's arithmetic fail will fail again, visibly, in a new trace.
        head = ["try:", *lines, "except Exception: return MISS"] if checked else []
        defined: dict[str, Callable[..., Any]] = {}
        exec("\n    ".join([f"def call({parameters}):", *head, *body]), self._constants, defined)
        return defined["call"]
