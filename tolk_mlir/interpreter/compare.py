"""The comparator: whether a program's results are ones that its graph allows (see docs/numerics.md).

    verdict = check(module, compiled, [x, y])
    if not verdict.ok:
        print(verdict)

`expect` does the costly half once, for judging many programs on the same inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.artifact.arguments import refuse
from tolk_mlir.dialects import tolk
from tolk_mlir.interpreter import graph
from tolk_mlir.interpreter.bounds.graph import Evaluation
from tolk_mlir.interpreter.bounds.interval import Interval
from tolk_mlir.interpreter.call import bind, entry_of
from tolk_mlir.interpreter.scalars import Array


@dataclass(frozen=True)
class Verdict:
    mismatches: tuple[str, ...]
    """A line for each array that is wrong."""
    elements: int = 0
    vague: int = 0
    """How many elements have bounds so wide that they test little: wider than their array's typical value."""

    @property
    def ok(self) -> bool:
        return not self.mismatches

    def __str__(self) -> str:
        note = f", though the bounds on {self.vague} of them are too wide to tell much" if self.vague else ""
        return "\n".join(self.mismatches) or f"all {self.elements} elements are within bounds{note}"


@dataclass(frozen=True)
class Expectation:
    arguments: Sequence[Array]
    names: Sequence[str]
    results: Sequence[Interval] | None
    """None if the call must raise `IndexError`."""
    afterwards: Sequence[Interval]
    """What each argument holds after the call."""
    may_raise: bool

    def judge(self, results: Any, arguments: Sequence[Array] | None = None) -> Verdict:
        """`results` is an array or a sequence of them. `arguments`, if given, are as the call left them."""
        results = list(results) if isinstance(results, tuple | list) else [] if results is None else [results]
        if self.results is None:
            return Verdict(("an index is out of range, but no IndexError was raised",))
        if len(results) != len(self.results):
            return Verdict((f"there are {len(results)} results, not {len(self.results)}",))
        names = [f"result {index}" for index in range(len(results))]
        pairs = list(zip(names, results, self.results, strict=True))
        if arguments is not None:
            pairs += zip((f"argument {name}" for name in self.names), arguments, self.afterwards, strict=True)
        with np.errstate(all="ignore"):
            lines = [(name, _mismatch(np.asarray(actual), wanted)) for name, actual, wanted in pairs]
            updated = [x for x, old in zip(self.afterwards, self.arguments, strict=True) if not _is(x, old)]
            judged = [*self.results, *(updated if arguments is not None else ())]
            return Verdict(
                tuple(f"{name}: {line}" for name, line in lines if line),
                sum(x.low.size for x in judged),
                sum(map(_count_vague, judged)),
            )

    def check(self, function: Callable[..., Any]) -> Verdict:
        """Call `function` on copies of the arguments, and judge what it does."""
        arguments = [argument.copy() for argument in self.arguments]
        try:
            results = function(*arguments)
        except IndexError as error:
            return Verdict(() if self.may_raise else (f"every index is in range, but it raised {error!r}",))
        return self.judge(results, arguments)


def expect(module: ModuleOp, arrays: Sequence[Any], *, tf32: bool = False) -> Expectation:
    """What a graph-stage module allows for these arguments. `tf32` is as for ALLOW_TF32."""
    function = entry_of(module)
    if not isinstance(function, tolk.FuncOp):
        raise refuse("stage", "results can be checked only against a module at the graph stage")
    arguments, symbols = bind(function, arrays)
    evaluation = Evaluation(function, symbols, tf32)
    with np.errstate(all="ignore"):
        inputs = list(map(Interval.exactly, arguments))
        try:
            results, updates = graph.walk(function, inputs, evaluation.step)
        except IndexError:
            return Expectation(arguments, function.argument_names, None, inputs, may_raise=True)
    afterwards = [updates.get(position, old) for position, old in enumerate(inputs)]
    return Expectation(arguments, function.argument_names, results, afterwards, evaluation.may_raise)


def check(
    module: ModuleOp, function: Callable[..., Any], arrays: Sequence[Any], *, tf32: bool = False
) -> Verdict:
    """Judge `function`, which takes and returns arrays as the module does. `arrays` are left as they are."""
    return expect(module, arrays, tf32=tf32).check(function)


def _is(x: Interval, array: Array) -> bool:
    return x.is_exact and bool(x.contains(array).all())


def _mismatch(actual: Array, wanted: Interval) -> str | None:
    if (actual.dtype.newbyteorder("="), actual.shape) != (wanted.dtype.numpy, wanted.low.shape):
        return f"it is {actual.dtype} {actual.shape}, not {wanted.dtype.numpy} {wanted.low.shape}"
    wrong = ~wanted.contains(actual)
    if not wrong.any():
        return None
    value, low, high = (x.astype(np.float64) for x in (actual, wanted.low, wanted.high))
    distance = np.where(wrong, np.nan_to_num(np.maximum(low - value, value - high), nan=np.inf), -np.inf)
    worst = tuple(map(int, np.unravel_index(distance.argmax(), actual.shape)))
    allowed = str(wanted.low[worst])
    if wanted.uncertain[worst]:
        allowed = f"{allowed} to {wanted.high[worst]!s}" + " or nan" * bool(wanted.nan[worst])
    found = actual.astype(wanted.low.dtype)[worst]
    count = f"{wrong.sum()} of {wrong.size} elements are wrong"
    return f"{count}; the worst, at {list(worst)}, is {found!s}, not {allowed}"


def _count_vague(x: Interval) -> int:
    low, high = x.low.astype(np.float64), x.high.astype(np.float64)
    middles = np.abs(low + high)[np.isfinite(low + high)] / 2
    typical = middles.mean() if middles.size and x.dtype.is_float else 0
    return int((high - low > typical).sum())
