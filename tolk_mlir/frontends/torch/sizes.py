"""PyTorch's symbolic numbers, which are SymPy expressions, as index expressions.

A symbol of ours is never negative, so a negative integer is the negation of one. Whatever the index algebra
cannot express, such as a size that is rounded from a float, is fixed at its value in the call that is
imported.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache, reduce
from types import CodeType
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from tolk_mlir.algebra.index import ZERO, Index, maximum, minimum, product

if TYPE_CHECKING:
    from tolk_mlir.ops.graph import Graph

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Numbers = Mapping[sympy.Symbol, Any]
"""The value of each symbol in one call."""


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


@lru_cache(1024)
def _python(expression: sympy.Basic) -> CodeType:
    return compile(PythonPrinter().doprint(expression), "<size>", "eval")


def evaluate(expression: Any, numbers: Numbers) -> Any:
    if not isinstance(expression, sympy.Basic):
        return expression
    if expression in numbers:
        return numbers[expression]
    values = {symbol: numbers[symbol] for symbol in expression.free_symbols}
    if float in map(type, values.values()):
        # SymPy has no -0.0, and refuses to compare NaN.
        names = {"math": math, "torch": torch} | {symbol.name: value for symbol, value in values.items()}
        return eval(_python(expression), names)
    # The `item()` of a bool is a symbol that is 0 or 1.
    value = expression.xreplace({symbol: sympy.Integer(int(value)) for symbol, value in values.items()})
    return bool(value) if value.is_Boolean else int(value) if expression.is_integer else float(value)


class Sizes:
    def __init__(self, graph: Graph, numbers: Numbers) -> None:
        self.graph, self.numbers = graph, numbers
        self.signs: dict[sympy.Symbol, int] = {}
        """The symbols that the graph uses, each with the sign that it must have."""
        self.fixed: dict[sympy.Basic, Any] = {}

    def example(self, number: Any) -> Any:
        return evaluate(expression_of(number), self.numbers)

    def index(self, number: Any) -> Index:
        return Index.of(number) if isinstance(number, int) else self.index_of(expression_of(number))

    def shape(self, numbers: Any) -> tuple[Index, ...]:
        return tuple(map(self.index, numbers))

    def fix(self, expression: sympy.Basic) -> Any:
        """The value in this call, which every call of the graph must then share."""
        return self.fixed.setdefault(expression, evaluate(expression, self.numbers))

    def index_of(self, term: Any) -> Index:
        if term.is_Integer:
            return Index.of(int(term))
        if term.is_Symbol and term.is_integer:
            self.signs[term] = -1 if self.numbers[term] < 0 else 1
            self.graph.examples[term.name] = abs(self.numbers[term])
            return Index.var(term.name) * self.signs[term]
        if all(argument.is_integer for argument in term.args):
            parts = map(self.index_of, term.args)
            if term.is_Add:
                return sum(parts, ZERO)
            if term.is_Mul:
                return product(parts)
            if isinstance(term, functions.Max | functions.Min | sympy.Max | sympy.Min):
                return reduce(maximum if isinstance(term, functions.Max | sympy.Max) else minimum, parts)
            if (term.is_Pow or isinstance(term, functions.PowByNatural)) and term.args[1] in range(9):
                return product([next(parts)] * int(term.args[1]))
            if isinstance(term, functions.FloorDiv | functions.Mod | functions.PythonMod | sympy.Mod):
                value, divisor = parts
                if self.graph.decide(divisor - 1):
                    return value // divisor if isinstance(term, functions.FloorDiv) else value % divisor
        return Index.of(self.fix(term))

    def require(self, condition: Any, message: str) -> None:
        """A comparison of sizes, which held in tracing, must hold in every call."""
        relation = expression_of(condition)
        if isinstance(relation, sympy.core.relational.Relational):
            gap = self.index_of(relation.lhs) - self.index_of(relation.rhs)
            if relation.rel_op not in (">", "<="):
                self.graph.decide(gap, message)
            if relation.rel_op not in (">=", "<"):
                self.graph.decide(gap - 1, message)
        elif isinstance(relation, sympy.Basic):
            self.fix(relation)

    def admits(self, numbers: Numbers) -> bool:
        """Whether the graph is right for another call."""
        sizes = {symbol.name: numbers[symbol] * sign for symbol, sign in self.signs.items()}
        return (
            all(size >= 0 for size in sizes.values())
            and all(evaluate(expression, numbers) == value for expression, value in self.fixed.items())
            and all(need.evaluate(sizes) >= 0 for need in self.graph.requirements)
        )
