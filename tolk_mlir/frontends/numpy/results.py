"""The Python that makes what a call returns and stores, from the program's results."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from tolk_mlir.frontends.numpy.capture import Capture
from tolk_mlir.frontends.numpy.changes import Change
from tolk_mlir.frontends.numpy.dispatch import traced_in
from tolk_mlir.frontends.numpy.numbers import Number
from tolk_mlir.frontends.numpy.objects import (
    ABSENT,
    ATOMS,
    assign,
    attributes,
    is_record,
    is_users,
    remade_tuple,
)
from tolk_mlir.frontends.numpy.trace import Trace, Traced
from tolk_mlir.frontends.numpy.tracer import Tracer
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.values import Value, default_dtype, is_weak, lift
from tolk_mlir.support.limits import MOST_NESTING


def scalar_of(array: Any) -> Any:
    return array[()] if type(array) is np.ndarray else array


def remade_record(model: Any, fields: Mapping[str, Any]) -> Any:
    record = copy.copy(model)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _may_change(item: Any) -> bool:
    """Whether two calls must not share this object."""
    is_own = is_users(type(item).__module__) and not isinstance(item, (Enum, type, *ATOMS))
    return is_own or isinstance(item, set | bytearray)


class Results:
    def __init__(self, trace: Trace, capture: Capture, lasting: Iterable[Tracer], has_arrays: bool) -> None:
        """`lasting` has the arrays that may change after a view of them is stored, which is a copy."""
        self._trace, self._lasting, self._has_arrays = trace, set(map(id, lasting)), has_arrays
        self.values: list[SSAValue] = []
        """What the program must return."""
        self._known = {
            id(each): node.variable
            for node in capture.nodes
            if not isinstance(node.item, ATOMS) and node not in (capture.args, capture.kwargs)
            for each in (node.item, node.stand_in)
            if each is not ABSENT
        }
        """The Python for each object that the function was given, and for each traced one that it stored."""

    def store(self, change: Change) -> str:
        constant, value = self._trace.recipe.constant, self.python(change.after, is_stored=True)
        return f"{constant(assign)}({change.node.variable}, {constant(change.place)}, {value})"

    def python(self, item: Any, depth: int = 0, is_stored: bool = False) -> str:
        """The Python that makes a result, which is fresh, or a stored value, which keeps its identity."""
        recipe, inner = self._trace.recipe, partial(self.python, depth=depth + 1, is_stored=is_stored)
        is_data = isinstance(item, np.ndarray | tuple | list | dict | Traced) or is_record(item)
        if id(item) in self._known and (is_stored or not is_data):
            return self._known[id(item)]
        if depth > MOST_NESTING:
            refuse("limit", f"a result may nest at most {MOST_NESTING} deep, and may not contain itself")
        if type(item) is Number:
            if item.graph is not self._trace:
                return recipe.constant(item.escaped())
            if self._has_arrays or is_stored or not is_weak(item):
                return item.variable
            return f"{recipe.constant(default_dtype(item.__class__).numpy.type)}({item.variable})"
        if type(item) in (Tracer, Value):
            self.values.append(lift(item).ssa)
            text = f"results[{len(self.values) - 1}]"
            if getattr(item, "is_scalar", False):
                return f"{recipe.constant(scalar_of)}({text})"
            if is_stored:
                if type(item) is Tracer and id(item.chain()[0]) in self._lasting:
                    refuse("view", "a view of an array that may change cannot be stored: store a .copy()")
                self._known[id(item)] = text
            return text
        if isinstance(item, np.ndarray):
            return f"{recipe.constant(item.copy())}.copy()"
        if type(item) is deque:
            return f"{recipe.constant(deque)}({inner(list(item))}, {item.maxlen})"
        if isinstance(item, tuple | list):
            items = "".join(f"{inner(part)}, " for part in item)
            if type(item) in (tuple, list):
                return f"({items})" if type(item) is tuple else f"[{items}]"
            return f"{recipe.constant(remade_tuple)}({recipe.constant(type(item))}, [{items}])"
        if isinstance(item, dict) or is_record(item):
            fields = item if isinstance(item, dict) else attributes(item)
            keys = (recipe.constant(key.fixed() if type(key) is Number else key) for key in fields)
            text = ", ".join(map("{}: {}".format, keys, map(inner, fields.values())))
            if type(item) is dict:
                return f"{{{text}}}"
            if isinstance(item, dict):
                empty = copy.copy(item)
                empty.clear()
                return f"{recipe.constant(empty)} | {{{text}}}"
            model = remade_record(item, dict.fromkeys(fields))
            return f"{recipe.constant(remade_record)}({recipe.constant(model)}, {{{text}}})"
        if isinstance(item, Iterator) or (
            not isinstance(item, type | ModuleType) and traced_in(attributes(item))
        ):
            refuse(
                "result", f"cannot return a {type(item).__name__}: use tuples, lists, dicts or dataclasses"
            )
        if _may_change(item):
            recipe.serve_once(f"makes a {type(item).__name__}", "use tuples, lists, dicts or dataclasses")
        return recipe.constant(item)
