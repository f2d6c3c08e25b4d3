"""Traces a function for one call, and wraps the result as code that serves every call like it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.frontends.numpy.arrays import Arrays, Group, Source
from tolk_mlir.frontends.numpy.capture import Capture, Node
from tolk_mlir.frontends.numpy.changes import Change, Snapshot
from tolk_mlir.frontends.numpy.numbers import Number
from tolk_mlir.frontends.numpy.objects import (
    ATOMS,
    is_array,
)
from tolk_mlir.frontends.numpy.recipe import MISS, Recipe, same
from tolk_mlir.frontends.numpy.results import Results
from tolk_mlir.frontends.numpy.trace import NeedsContents
from tolk_mlir.frontends.numpy.tracer import NumPyTrace, Tracer
from tolk_mlir.ops.graph import refuse
from tolk_mlir.outcome import TolkError
from tolk_mlir.support import remarks
from tolk_mlir.support.forks import compiling

_DTYPES = {dtype.numpy for dtype in DType}
_NUMBERS = _DTYPES - {np.dtype(bool)}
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
    permutes: bool | None
    """Whether it takes a transposed array as its base. None if it has no such array."""


class _Overlap(BaseException):
    def __init__(self, groups: list[tuple[list[int], Group]]) -> None:
        self.groups = groups


def trace_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic: Dynamic,
    history: dict[str, Any],
    permute: bool = True,
) -> tuple[Variant, Any]:
    """The variant, and what its `gather` gives for this call. `history` has the numbers of earlier traces."""
    constants: set[str] = set()
    groups: list[tuple[list[int], Group]] = []
    while True:
        try:
            with compiling(), remarks.collect() as found:
                return _Tracing(function, args, kwargs, dynamic, permute).run(
                    history, constants, groups, found
                )
        except NeedsContents as needed:
            constants, groups = constants | needed.paths, []
        except _Overlap as overlap:
            groups = overlap.groups


class _Tracing:
    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dynamic: Dynamic,
        permute: bool,
    ) -> None:
        self.recipe, self.dynamic, self.permute = Recipe(args, kwargs), dynamic, permute
        symbols = [symbol for axes in dynamic.values() for symbol in axes.values()]
        self.trace = NumPyTrace(getattr(function, "__name__", type(function).__name__), self.recipe, symbols)
        self.capture = Capture(self.recipe, function, _labels(function, len(args)), bool(dynamic))
        self.call = args, kwargs

    def run(
        self,
        history: dict[str, Any],
        constants: set[str],
        groups: list[tuple[list[int], Group]],
        found: list[remarks.Remark],
    ) -> tuple[Variant, Any]:
        capture, recipe = self.capture, self.recipe
        with self.trace as trace, ExitStack() as undoing:
            self._replace_numbers(history)
            arrays, fixed = self._replace_arrays(constants, groups)
            function, args, kwargs = map(capture.build, (capture.function, capture.args, capture.kwargs))
            capture.check_missing()
            state, snapshot = capture.random_state(), Snapshot(capture)
            undoing.callback(snapshot.undo)
            result = _call(function, args, kwargs)
            for number, location in trace.peeked:
                trace.origin = location
                number.fixed()
            trace.origin = None
            if capture.random_state() != state:
                recipe.serve_once("draws random numbers, or reads an iterator", "pass the values in")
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
            changes = list(snapshot.to_repeat())
            results = Results(trace, capture, _lasting(arrays, written, changes), bool(arrays.nodes))
            body = [*map(results.store, changes), f"return {results.python(result)}"]
            module = trace.finish(results.values, {s.argument.ssa: s.owner.value.ssa for s in written})
            undoing.pop_all()
        inputs = "".join(f"{python}, " for python in trace.inputs.values())
        needs = "".join(
            f"{name}, " for name in sorted(set(re.findall(r"(?<![\w.'])v\d+\b", "\n".join(body))))
        )
        attempt = [f"results = attempt({inputs})", "if results is None: return MISS", *body]
        gathering = partial(recipe.function, "args, kwargs", [f"return ({inputs}), ({needs})"])
        gather = gathering()
        if recipe.is_reusable and gather(*self.call) is MISS:
            recipe.serve_once("changes what it reads, in a way that cannot be repeated")
            gather = gathering()
        variant = Variant(
            module,
            found,
            gather,
            recipe.function(f"results, {needs}", body, checked=False),
            recipe.function("args, kwargs, attempt", attempt, trusting=set(trace.inputs.values())),
            self.permute if arrays.any_transposed else None,
        )
        return variant, recipe.evaluate(f"({inputs}), ({needs})")

    def _replace_numbers(self, history: dict[str, Any]) -> None:
        exact = self.capture.exact_types()
        if "ndarray" in exact:
            name = exact["ndarray"].item.__qualname__
            refuse(
                "type", f"{name} compares type(x) with ndarray, which a traced array is not: use isinstance"
            )
        for node in self.capture.nodes:
            item, kind = node.item, type(node.item)
            if not isinstance(item, ATOMS):
                continue
            # A path that has held two values is marked by holding the history itself.
            varies = not same(history.setdefault(node.path, item), item)
            history[node.path] = history if varies else item
            is_number = kind in (int, float) or (isinstance(item, np.generic) and item.dtype in _NUMBERS)
            is_number &= exact.keys().isdisjoint(("int", "float", kind.__name__))
            if is_number and (node.is_argument or varies) and not node.pinned:
                self.recipe.check(f"type({node.variable}) is {self.recipe.constant(kind)}")
                self.capture.replace(node, Number(self.trace, node.variable, item, node.label, varies))
                continue
            if isinstance(item, np.void):
                # A record is a view of its array.
                self.recipe.check(f"same({node.variable}, {self.recipe.constant(item.copy())})")
            else:
                self.recipe.check_value(node.variable, item)
            if varies and not node.pinned:
                # The function may be what changes it, and an assignment to a copy can be repeated.
                self.capture.replace(node, item)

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
        arrays = Arrays(self.trace, nodes, symbols, self.permute)
        tracers = arrays.tracers(groups)
        if self.capture.compares_identities and len(nodes) > 1:
            firsts = _firsts(*(node.item for node in nodes))
            listed = ", ".join(node.variable for node in nodes)
            self.recipe.check(f"{self.recipe.constant(_firsts)}({listed}) == {firsts}")
            tracers = [tracers[first] for first in firsts]
        for node, tracer in zip(nodes, tracers, strict=True):
            self.capture.replace(node, tracer)
        return arrays, fixed


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except ValueError as error:
        # NumPy wraps a refusal in an error of its own when it assigns to an element.
        if isinstance(error.__cause__, TolkError):
            raise error.__cause__ from None
        raise


def _lasting(arrays: Arrays, written: Sequence[Source], changes: Sequence[Change]) -> list[Tracer]:
    """The arrays that the function writes, and those that it captures and leaves in their place."""
    dropped = {id(change.before.chain()[0]) for change in changes if type(change.before) is Tracer}
    held = [source.owner for source in arrays.sources if source.argument.ssa in arrays.trace.captured]
    return [source.owner for source in written] + [owner for owner in held if id(owner) not in dropped]


def _firsts(*items: Any) -> list[int]:
    """For each, the position of the first that is the same object."""
    found: dict[int, int] = {}
    return [found.setdefault(id(item), number) for number, item in enumerate(items)]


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
