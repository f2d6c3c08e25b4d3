"""Traces a function for one call, and wraps the result as code that serves every call like it."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.frontends.numpy.arrays import Arrays, Group
from tolk_mlir.frontends.numpy.capture import Capture, Node, is_traced
from tolk_mlir.frontends.numpy.numbers import SCALARS, Number
from tolk_mlir.frontends.numpy.objects import attributes, is_array, is_record, remade_tuple
from tolk_mlir.frontends.numpy.recipe import Recipe, same
from tolk_mlir.frontends.numpy.trace import NeedsContents
from tolk_mlir.frontends.numpy.tracer import NumPyTrace, Tracer
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.values import Value, default_dtype, is_weak, lift
from tolk_mlir.outcome import TolkError
from tolk_mlir.support import remarks
from tolk_mlir.support.forks import compiling
from tolk_mlir.support.limits import MOST_NESTING

_DTYPES = {dtype.numpy for dtype in DType}
Dynamic = Mapping[str, Mapping[int, str]]


@dataclass(frozen=True)
class Variant:
    module: ModuleOp
    remarks: Sequence[remarks.Remark]
    gather: Callable[..., Any]
    """From `(args, kwargs)`, the program's inputs and what `rebuild` needs; or MISS."""
    rebuild: Callable[..., Any]
    """From the program's results and those needs, what the function returns."""
    shortcut: Callable[..., Any]
    """Both around `Executable.attempt`, its third argument, to which it leaves the checks of plain arrays."""


class _Overlap(BaseException):
    def __init__(self, groups: list[tuple[list[int], Group]]) -> None:
        self.groups = groups


def scalar_of(array: Any) -> Any:
    return array[()] if type(array) is np.ndarray else array


def remade_record(model: Any, fields: Mapping[str, Any]) -> Any:
    record = copy.copy(model)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def trace_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic: Dynamic,
    history: dict[str, Any],
) -> tuple[Variant, Any]:
    """The variant, and what its `gather` gives for this call. `history` has the numbers of earlier traces."""
    constants: set[str] = set()
    groups: list[tuple[list[int], Group]] = []
    while True:
        try:
            with compiling(), remarks.collect() as found:
                return _Tracing(function, args, kwargs, dynamic).run(history, constants, groups, found)
        except NeedsContents as needed:
            constants, groups = constants | needed.paths, []
        except _Overlap as overlap:
            groups = overlap.groups


class _Tracing:
    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: Dynamic
    ) -> None:
        self.recipe, self.dynamic = Recipe(args, kwargs), dynamic
        symbols = [symbol for axes in dynamic.values() for symbol in axes.values()]
        self.trace = NumPyTrace(getattr(function, "__name__", type(function).__name__), self.recipe, symbols)
        self.capture = Capture(self.recipe, function, _labels(function, len(args)), bool(dynamic))
        self.results: list[SSAValue] = []
        self.returned: dict[int, str] = {}
        self.has_arrays = False

    def run(
        self,
        history: dict[str, Any],
        constants: set[str],
        groups: list[tuple[list[int], Group]],
        found: list[remarks.Remark],
    ) -> tuple[Variant, Any]:
        capture, recipe = self.capture, self.recipe
        with self.trace as trace:
            self._replace_numbers(history)
            arrays, fixed = self._replace_arrays(constants, groups)
            state, result = capture.random_state(), self._call()
            for number, location in trace.peeked:
                trace.origin = location
                number.fixed()
            trace.origin = None
            if capture.random_state() != state:
                remarks.emit(
                    "jit", "the function draws random numbers, so each call compiles again: pass them in"
                )
                recipe.check("False")
            written = [
                source for source in arrays.sources if source.owner.value.ssa is not source.argument.ssa
            ]
            numbers = {number for source in written for number in source.members}
            if (actual := arrays.check_overlaps(numbers)) != groups:
                raise _Overlap(actual)
            for item, node in ((arrays.items[n], node) for n in numbers for node in fixed):
                if type(item) is np.ndarray and np.shares_memory(item, node.item):
                    refuse(
                        "overlap",
                        f"{node.label} is a constant here, but is also written to: pass it as an argument",
                    )
            if trace.layouts_matter:
                arrays.check_layouts()
            body = []
            for node, place, value in list(capture.changes()):
                if node.is_argument or is_traced(value):
                    body.append(f"{place} = {self._python(value)}")
                else:
                    recipe.execute(f"{place} = {recipe.constant(value)}")
            body.append(f"return {self._python(result)}")
            module = trace.finish(self.results, {s.argument.ssa: s.owner.value.ssa for s in written})
        inputs = "".join(f"{python}, " for python in trace.inputs.values())
        needs = "".join(
            f"{name}, " for name in sorted(set(re.findall(r"(?<![\w.'])v\d+\b", "\n".join(body))))
        )
        attempt = [f"results = attempt({inputs})", "if results is None: return MISS", *body]
        variant = Variant(
            module,
            found,
            recipe.function("args, kwargs", [f"return ({inputs}), ({needs})"]),
            recipe.function(f"results, {needs}", body, checked=False),
            recipe.function("args, kwargs, attempt", attempt, trusting=set(trace.inputs.values())),
        )
        return variant, recipe.evaluate(f"({inputs}), ({needs})")

    def _replace_numbers(self, history: dict[str, Any]) -> None:
        for node in self.capture.nodes:
            item, kind = node.item, type(node.item)
            if kind in (int, float) or (isinstance(item, np.generic) and item.dtype.kind in "iufV"):
                # A path that has held two values is marked by holding the history itself.
                varies = not same(history.setdefault(node.path, item), item)
                history[node.path] = history if varies else item
                if (node.is_argument or varies) and not node.pinned:
                    self.recipe.check(f"type({node.variable}) is {self.recipe.constant(kind)}")
                    self.capture.replace(node, Number(self.trace, node.variable, item, node.label, varies))
                    continue
            if isinstance(item, (*SCALARS, complex, str, bytes, type(None), np.dtype)):
                self.recipe.check_value(node.variable, item)

    def _replace_arrays(
        self, constants: set[str], groups: list[tuple[list[int], Group]]
    ) -> tuple[Arrays, list[Node]]:
        nodes, fixed = [], []
        for node in self.capture.nodes:
            if not is_array(node.item):
                continue
            numeric = not isinstance(node.item, np.ndarray) or (
                type(node.item) in (np.ndarray, np.memmap) and node.item.dtype.newbyteorder("=") in _DTYPES
            )
            if node.is_argument or (numeric and not node.pinned and node.path not in constants):
                nodes.append(node)
                if not node.pinned:
                    continue
            fixed.append(node)
            contents = f"np.asarray({node.variable})"
            self.recipe.check(f"same({contents}, {self.recipe.constant(np.array(node.item))})")
            message = (
                f"{node.label} is a constant: each call compares its contents, and a change compiles again"
            )
            remarks.emit("jit", message)
        roots = [*self.capture.args.edges.values(), *self.capture.kwargs.edges.values()]
        symbols = {
            leaf: self.dynamic[root.label]
            for root in roots
            if root.label in self.dynamic
            for leaf in _leaves(root)
        }
        arrays = Arrays(self.trace, nodes, symbols)
        for node, tracer in zip(nodes, arrays.tracers(groups), strict=True):
            self.capture.replace(node, tracer)
        self.has_arrays = bool(nodes)
        return arrays, fixed

    def _call(self) -> Any:
        build = self.capture.build
        try:
            return build(self.capture.function)(*build(self.capture.args), **build(self.capture.kwargs))
        except ValueError as error:
            # NumPy wraps a refusal in an error of its own when it assigns to an element.
            if isinstance(error.__cause__, TolkError):
                raise error.__cause__ from None
            raise

    def _python(self, item: Any, depth: int = 0) -> str:
        """The Python that makes a result."""
        recipe, inner = self.recipe, partial(self._python, depth=depth + 1)
        if depth > MOST_NESTING:
            refuse("limit", f"a result may nest at most {MOST_NESTING} deep, and may not contain itself")
        if type(item) is Number:
            if self.has_arrays or not is_weak(item):
                return item.variable
            return f"{recipe.constant(default_dtype(item.__class__).numpy.type)}({item.variable})"
        if type(item) in (Tracer, Value):
            self.results.append(lift(item).ssa)
            text = f"results[{len(self.results) - 1}]"
            return f"{recipe.constant(scalar_of)}({text})" if getattr(item, "is_scalar", False) else text
        if isinstance(item, np.ndarray):
            return f"{recipe.constant(item.copy())}.copy()"
        if isinstance(item, tuple | list):
            items = "".join(f"{inner(part)}, " for part in item)
            if type(item) in (tuple, list):
                return f"({items})" if type(item) is tuple else f"[{items}]"
            return f"{recipe.constant(remade_tuple)}({recipe.constant(type(item))}, [{items}])"
        if isinstance(item, dict) or is_record(item):
            fields = item if isinstance(item, dict) else attributes(item)
            text = ", ".join(f"{recipe.constant(key)}: {inner(part)}" for key, part in fields.items())
            if type(item) is dict:
                return f"{{{text}}}"
            if isinstance(item, dict):
                empty = copy.copy(item)
                empty.clear()
                return f"{recipe.constant(empty)} | {{{text}}}"
            model = remade_record(item, dict.fromkeys(fields))
            return f"{recipe.constant(remade_record)}({recipe.constant(model)}, {{{text}}})"
        if isinstance(item, Iterator) or is_traced(attributes(item)):
            refuse(
                "result", f"cannot return a {type(item).__name__}: use tuples, lists, dicts or dataclasses"
            )
        return recipe.constant(item)


def _labels(function: Callable[..., Any], count: int) -> list[str]:
    """The name of the parameter that takes each positional argument."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return named + [p.name for p in parameters if p.kind is p.VAR_POSITIONAL] * count


def _leaves(node: Node) -> list[Node]:
    if not node.is_argument or is_array(node.item):
        return [node] * node.is_argument
    return [leaf for child in node.edges.values() for leaf in _leaves(child)]
