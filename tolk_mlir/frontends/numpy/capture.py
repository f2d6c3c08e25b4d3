"""Finds everything that a call can name, so that none of it is frozen unnoticed.

The search starts from the arguments and the function, and follows containers, closures, globals, defaults and the
attributes that some function on the way mentions. Each array found is replaced by a tracer, in copies of whatever
leads to it, so the caller's objects never hold one. Everything else gets a check in the recipe. An array that only
a class leads to cannot be replaced: it becomes a constant, and its contents are checked.
"""

from __future__ import annotations

import copy
import dataclasses
import dis
import keyword
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from tolk_mlir.frontends.numpy.recipe import Recipe

ORIGINAL = "_tolk_function"
"""The attribute of a jitted function that holds the function it was made from."""
_LIBRARIES = sys.stdlib_module_names | {"numpy", "ml_dtypes", "tolk_mlir"}
_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype)
_TALLIES = (
    ["LOAD_CONST", "+="],
    ["LOAD_CONST", "COPY", "COPY", "BINARY_SUBSCR", "LOAD_CONST", "+="],
    ["append"],
)
"""What follows the load of a name in `calls += 1`, `calls[0] += 1` and `calls.append(...)`."""
_ABSENT = object()


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    read: frozenset[str]
    """Those of either kind, and of the closure, that are used for more than keeping a tally."""


@lru_cache(1024)
def names_in(code: CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    words = [
        step.argrepr
        if step.opname == "BINARY_OP"
        else step.argval
        if step.argval == "append"
        else step.opname
        for step in steps
    ]
    strings = {item for item in code.co_consts if isinstance(item, str)}
    found = Names(
        frozenset(
            step.argval for step in steps if step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME"
        ),
        frozenset(code.co_names) | strings,
        frozenset(
            step.argval
            for n, step in enumerate(steps, 1)
            if step.opname.startswith("LOAD_")
            and step.opname != "LOAD_CLOSURE"
            and isinstance(step.argval, str)
            if not any(words[n : n + len(tally)] == tally for tally in _TALLIES)
        ),
    )
    inner = [names_in(item) for item in code.co_consts if isinstance(item, CodeType)]
    return Names(*(frozenset().union(*parts) for parts in zip(found, *inner, strict=True)))


def is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray) or (
        hasattr(type(item), "__dlpack__") and not isinstance(item, np.generic)
    )


def is_record(item: Any) -> bool:
    return type(item) is SimpleNamespace or (dataclasses.is_dataclass(item) and not isinstance(item, type))


def _is_users(module: Any) -> bool:
    """A user's file may share the name of a standard module, but not its place."""
    if not isinstance(module, str) or module.partition(".")[0] not in _LIBRARIES:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    standard = module.partition(".")[0] in sys.stdlib_module_names
    return bool(standard and file and not file.startswith(sys.base_prefix))


class Edge(NamedTuple):
    kind: str
    """`item`, `attribute`, `global`, `cell`, or `part` for one that cannot be assigned to."""
    key: Any
    python: str
    """The expression for the target, which for the first four kinds can be assigned to."""


@dataclass(eq=False)
class Node:
    item: Any
    variable: str
    path: str
    """How it was first reached, which is the same from one trace to the next."""
    label: str
    is_argument: bool
    edges: dict[Edge, Node] = field(default_factory=dict)
    parents: list[Node] = field(default_factory=list)
    pinned: bool = False
    """Whether some code will reach it without passing through a copy."""
    replaced: bool = False
    stand_in: Any = _ABSENT


class Capture:
    def __init__(self, recipe: Recipe, function: Callable[..., Any], labels: list[str]) -> None:
        self.recipe, self.nodes = recipe, list[Node]()
        self._shared: dict[int, Node] = {}
        self._attributes: set[str] = set()
        self._read: set[str] = set()
        self._copies: dict[int, Any] = {}
        self._labels = labels
        self.args = self._add(recipe.evaluate("args"), "args", "args", "args", True)
        self.kwargs = self._add(recipe.evaluate("kwargs"), "kwargs", "kwargs", "kwargs", True)
        self.function = self._add(function, recipe.constant(function), "function", "function", False)
        known = None
        while known != (known := (len(self.nodes), len(self._attributes), len(self._read))):
            # The list grows meanwhile, and a function found late can name attributes of what was found early.
            for node in self.nodes:
                self._expand(node)
        waiting = [node for node in self.nodes if isinstance(node.item, type) or _is_opaque(node.item)]
        while waiting:
            if not (node := waiting.pop()).pinned:
                node.pinned = True
                waiting += node.edges.values()

    def _add(self, item: Any, variable: str, path: str, label: str, is_argument: bool) -> Node:
        node, recipe = Node(item, variable, path, label, is_argument), self.recipe
        self.nodes.append(node)
        if isinstance(item, _ATOMS) or is_array(item):
            return node
        if not isinstance(item, tuple):
            self._shared[id(item)] = node
        if isinstance(item, tuple | list | deque | dict) or is_record(item):
            if variable not in ("args", "kwargs"):
                recipe.check(f"type({variable}) is {recipe.constant(type(item))}")
            if isinstance(item, dict):
                recipe.check(
                    f"same(list({variable}), {recipe.constant(list(item))})" if item else f"not {variable}"
                )
            elif not is_record(item):
                recipe.check(f"len({variable}) == {len(item)}")
            if not is_argument and not is_record(item) and _is_plain(item):
                values = f"list({variable}.values())" if isinstance(item, dict) else f"list({variable})"
                recipe.check(f"same({values}, {recipe.constant(recipe.evaluate(values))})")
        elif isinstance(item, set | bytearray):
            recipe.check_value(variable, copy.copy(item))
        elif isinstance(item, np.random.Generator | np.random.RandomState):
            # Drawing from it changes it, so that each call is traced anew and draws again.
            state = f"repr({variable}.__reduce__()[1:]), repr(getattr({variable}, 'bit_generator', {variable}).__getstate__())"
            recipe.check(f"({state}) == {recipe.constant(recipe.evaluate(state))}")
        elif is_argument and isinstance(item, FunctionType):
            # A lambda written at the call is a new object each time.
            recipe.check(f"{variable}.__code__ is {recipe.constant(item.__code__)}")
            recipe.check(f"{variable}.__globals__ is {recipe.constant(item.__globals__)}")
        elif type(item) in (MethodType, partial):
            recipe.check(f"type({variable}) is {recipe.constant(type(item))}")
        elif path != "function":
            recipe.check_value(variable, item)
        return node

    def _expand(self, node: Node) -> None:
        for edge, item in self._edges(node):
            if edge in node.edges or self._is_tally(edge, node, item):
                continue
            variable = self.recipe.bind(edge.python, item)
            if id(item) in self._shared:
                child = self._shared[id(item)]
                self.recipe.check(f"{variable} is {child.variable}")
            else:
                name = node.item.__code__.co_freevars[edge.key] if edge.kind == "cell" else edge.key
                if node is self.args:
                    label = self._labels[name] if name < len(self._labels) else f"arg{name}"
                else:
                    label = (
                        f"{node.label}.{name}"
                        if edge.kind == "item" and node is not self.kwargs
                        else str(name)
                    )
                in_tree = isinstance(node.item, tuple | list | dict) or is_record(node.item)
                path = f"{node.path}/{edge.kind} {edge.key!r}"
                child = self._add(
                    item, variable, path, label, node.is_argument and in_tree and edge.kind != "part"
                )
            node.edges[edge] = child
            child.parents.append(node)

    def _is_tally(self, edge: Edge, node: Node, item: Any) -> bool:
        """A count of calls, or a log: the function changes it, but computes nothing from it."""
        name = node.item.__code__.co_freevars[edge.key] if edge.kind == "cell" else edge.key
        if edge.kind not in ("cell", "global", "attribute") or name in self._read or is_record(node.item):
            return False
        return name in self._attributes and (isinstance(item, int) or _is_plain(item))

    def _edges(self, node: Node) -> Iterator[tuple[Edge, Any]]:
        item, variable = node.item, node.variable
        if isinstance(item, _ATOMS) or is_array(item):
            return
        if isinstance(item, tuple | list | deque | dict):
            if not node.edges and (node.is_argument or not _is_plain(item)):
                for key in item if isinstance(item, dict) else range(len(item)):
                    text = key if type(key) is int else self.recipe.constant(key)
                    yield Edge("item", key, f"{variable}[{text}]"), item[key]
        elif isinstance(item, FunctionType) and ORIGINAL not in vars(item):
            if not node.edges and _is_users(item.__globals__.get("__name__")):
                yield from self._function_edges(item, variable)
        elif parts := _parts(item):
            yield from ((Edge("part", name, f"{variable}.{name}"), getattr(item, name)) for name in parts)
        elif isinstance(item, type | ModuleType):
            if _is_users(item.__module__ if isinstance(item, type) else item.__name__):
                for name, value in list(vars(item).items()):
                    special = (
                        isinstance(item, type) and name.startswith("__") and isinstance(value, FunctionType)
                    )
                    if special or (name in self._attributes and _is_name(name)):
                        yield Edge("attribute", name, f"{variable}.__dict__[{name!r}]"), value
                for number, base in enumerate(item.__bases__ if isinstance(item, type) else ()):
                    if _is_users(base.__module__):
                        yield Edge("part", number, f"{variable}.__bases__[{number}]"), base
        else:
            everything = is_record(item) or not self._attributes.isdisjoint(("vars", "__dict__", "getattr"))
            for name, value in attributes(item).items():
                if everything or name in self._attributes:
                    yield Edge("attribute", name, f"{variable}.{name}"), value
        if not isinstance(item, type) and _is_users(type(item).__module__):
            yield Edge("part", "__class__", f"type({variable})"), type(item)

    def _function_edges(self, function: FunctionType, variable: str) -> Iterator[tuple[Edge, Any]]:
        names, space = names_in(function.__code__), self.recipe.constant(function.__globals__)
        self._attributes |= names.attributes | set(function.__code__.co_freevars)
        self._read |= names.read
        for name in sorted(names.globals & function.__globals__.keys()):
            yield Edge("global", name, f"{space}[{name!r}]"), function.__globals__[name]
        for number, cell in enumerate(function.__closure__ or ()):
            if cell != CellType():
                yield (
                    Edge("cell", number, f"{variable}.__closure__[{number}].cell_contents"),
                    cell.cell_contents,
                )
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                yield Edge("attribute", name, f"{variable}.{name}"), getattr(function, name)

    def replace(self, node: Node, stand_in: Any) -> None:
        """Have the function see `stand_in` for this array or number."""
        node.stand_in, waiting = stand_in, [node]
        while waiting:
            if not (node := waiting.pop()).replaced:
                node.replaced = True
                waiting += node.parents

    def build(self, node: Node) -> Any:
        """The object as the traced function is to see it."""
        item = node.item
        if node.stand_in is not _ABSENT or not node.replaced:
            return item if node.stand_in is _ABSENT else node.stand_in
        if isinstance(item, tuple) or _parts(item):
            node.stand_in = _remade(
                item, [self.build(child) for edge, child in node.edges.items() if edge.key != "__class__"]
            )
            return node.stand_in
        node.stand_in = clone = self._clone(node)
        for edge, child in node.edges.items():
            if child.replaced:
                _assign(clone, edge, self.build(child))
        return clone

    def _clone(self, node: Node) -> Any:
        item = node.item
        if isinstance(item, ModuleType):
            module = ModuleType(item.__name__)
            vars(module).update(vars(item))
            return module
        if not isinstance(item, FunctionType):
            return copy.copy(item)
        space = item.__globals__
        if any(edge.kind == "global" and child.replaced for edge, child in node.edges.items()):
            space = self._copies.setdefault(id(space), dict(space))
        cells = list(item.__closure__ or ())
        for edge, child in node.edges.items():
            if edge.kind == "cell" and child.replaced:
                cells[edge.key] = self._copies.setdefault(id(cells[edge.key]), CellType(None))
        function = FunctionType(item.__code__, space, item.__name__, item.__defaults__, tuple(cells))
        function.__kwdefaults__ = item.__kwdefaults__
        vars(function).update(vars(item))
        return function

    def changes(self) -> Iterator[tuple[Node, str, Any]]:
        """What the function stored in the copies: each as the copied node, the place as Python, and the value."""
        for node in self.nodes:
            if (
                node.stand_in is _ABSENT
                or node is self.kwargs
                or not node.edges
                or isinstance(node.item, tuple)
            ):
                continue
            old, new, variable = node.item, node.stand_in, node.variable
            seen = {(e.kind, e.key): self.build(child) for e, child in node.edges.items()}
            if isinstance(old, list) and len(new) != len(old):
                yield node, f"{variable}[:]", list(new)
                continue
            for edge in self._places(node):
                before = seen[edge.kind, edge.key] if (edge.kind, edge.key) in seen else _fetch(old, edge)
                if (after := _fetch(new, edge)) is not before and after is not _ABSENT:
                    yield node, edge.python, after

    def _places(self, node: Node) -> Iterator[Edge]:
        """Everywhere in a copy that the function may have assigned to."""
        new, variable = node.stand_in, node.variable
        if isinstance(new, FunctionType) and ORIGINAL not in vars(node.item):
            yield from (edge for edge in node.edges if edge.kind == "cell")
            if new.__globals__ is not node.item.__globals__:
                for name in names_in(new.__code__).globals:
                    yield Edge("global", name, f"{variable}.__globals__[{name!r}]")
        elif isinstance(new, list | deque | dict):
            for key in new if isinstance(new, dict) else range(len(new)):
                yield Edge("item", key, f"{variable}[{self.recipe.constant(key)}]")
        elif not _parts(node.item):
            yield from (Edge("attribute", name, f"{variable}.{name}") for name in attributes(new))


def _is_name(name: Any) -> bool:
    return (
        isinstance(name, str)
        and name.isidentifier()
        and not name.startswith("__")
        and not keyword.iskeyword(name)
    )


def _is_plain(item: Any) -> bool:
    """A container of nothing but numbers and text, or tuples of them."""
    if not isinstance(item, tuple | list | deque | dict):
        return False
    values = item.values() if isinstance(item, dict) else item
    return all(isinstance(value, _ATOMS) or (type(value) is tuple and _is_plain(value)) for value in values)


def _is_opaque(item: Any) -> bool:
    """A wrapper that cannot be made again around another function."""
    return _parts(item) == ("__wrapped__",)


def _parts(item: Any) -> tuple[str, ...]:
    if isinstance(item, FunctionType):
        return (ORIGINAL,) if ORIGINAL in vars(item) else ()
    if isinstance(item, MethodType):
        return "__func__", "__self__"
    if isinstance(item, partial):
        return "func", "args", "keywords"
    if isinstance(item, property):
        return ("fget",)
    wraps = isinstance(item, staticmethod | classmethod) or type(item).__module__ == "functools"
    return ("__wrapped__",) if wraps and hasattr(item, "__wrapped__") else ()


def _remade(item: Any, parts: list[Any]) -> Any:
    if isinstance(item, tuple):
        return remade_tuple(type(item), parts)
    if isinstance(item, partial):
        return partial(parts[0], *parts[1], **parts[2])
    return MethodType(*parts) if isinstance(item, MethodType) else parts[0]


def remade_tuple(kind: Any, items: list[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def attributes(item: Any) -> dict[str, Any]:
    """What an instance itself holds, in its dict or in slots."""
    slots = (
        n for kind in type(item).__mro__ for n, v in vars(kind).items() if type(v) is MemberDescriptorType
    )
    held = {name: getattr(item, name, _ABSENT) for name in slots if _is_users(type(item).__module__)}
    held |= getattr(item, "__dict__", {})
    return {name: value for name, value in held.items() if value is not _ABSENT and _is_name(name)}


def _fetch(owner: Any, edge: Edge) -> Any:
    if edge.kind == "cell":
        return owner.__closure__[edge.key].cell_contents
    if edge.kind == "attribute":
        return getattr(owner, edge.key, _ABSENT)
    holder = owner.__globals__ if edge.kind == "global" else owner
    return holder.get(edge.key, _ABSENT) if isinstance(holder, dict) else holder[edge.key]


def _assign(owner: Any, edge: Edge, value: Any) -> None:
    if edge.kind == "cell":
        owner.__closure__[edge.key].cell_contents = value
    elif edge.kind == "attribute":
        object.__setattr__(owner, edge.key, value)
    else:
        (owner.__globals__ if edge.kind == "global" else owner)[edge.key] = value
