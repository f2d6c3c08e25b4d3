"""Finds everything that a call can name, so that none of it is frozen unnoticed.

The search starts from the arguments and the function, and follows containers, closures, globals, defaults and
the attributes that some function on the way mentions. Each array found is replaced by a tracer, in copies of
whatever leads to it, so the caller's objects never hold one. Everything else gets a check in the recipe, and
so does a name that is missing. An array that only a class or a wrapper leads to cannot be replaced: it
becomes a constant, and its contents are checked.
"""

from __future__ import annotations

import array
import copy
import io
import operator
import os
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from types import (
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from tolk_mlir.frontends.numpy.bytecode import names_in
from tolk_mlir.frontends.numpy.objects import (
    ABSENT,
    ATOMS,
    ORIGINAL,
    Place,
    assign,
    attributes,
    hidden_in,
    is_array,
    is_foreign,
    is_installed,
    is_name,
    is_opaque,
    is_plain,
    is_record,
    is_users,
    name_of,
    parts_of,
    remade,
    slots_of,
)
from tolk_mlir.frontends.numpy.recipe import Recipe
from tolk_mlir.frontends.numpy.stand_ins import STAND_INS
from tolk_mlir.ops.graph import refuse
from tolk_mlir.support.limits import MOST_NESTING

_CONSTRUCTORS = ("__init__", "__post_init__")
_FOLLOWED = {*STAND_INS, id(os.environ), id(os.getenv)}
"""What matters in the modules of libraries."""
_FEW = 4
"""So many names are looked up faster one by one than as a set."""
_ANY_NAME = frozenset(("vars", "__dict__", "getattr", "setattr", "attrgetter"))
"""Code that mentions one of these may reach an attribute without mentioning it."""
Edge = tuple[Place, str, Any]
"""Where an object holds another, the Python that reads it, and the other."""


@dataclass(eq=False)
class Node:
    item: Any
    variable: str
    path: str
    """How it was first reached, which is the same from one trace to the next."""
    label: str
    is_argument: bool
    depth: int = 0
    edges: dict[Place, Node] = field(default_factory=dict)
    parents: list[Node] = field(default_factory=list)
    pinned: bool = False
    """Whether some code will reach it without passing through a copy."""
    replaced: bool = False
    stand_in: Any = ABSENT


class Capture:
    def __init__(
        self, recipe: Recipe, function: Callable[..., Any], labels: list[str], dynamic: bool
    ) -> None:
        self.recipe, self.nodes = recipe, list[Node]()
        self._shared: dict[Any, Node] = {}
        self._attributes: set[str] = set()
        self._read: set[str] = set()
        self._tallied: set[str] = set()
        self.compares_identities = False
        """Whether some code may ask if two arrays are one object."""
        self._named: set[int] = set()
        """The classes that the function may make instances of."""
        self._copies: dict[int, Any] = {}
        self._labels, self._dynamic = labels, dynamic
        self.args = self._add(recipe.evaluate("args"), "args", "args", "args", True)
        self.kwargs = self._add(recipe.evaluate("kwargs"), "kwargs", "kwargs", "kwargs", True)
        self.function = self._add(function, recipe.constant(function), "function", "function", False)
        known = None
        while known != (known := (len(self.nodes), len(self._attributes), len(self._read), len(self._named))):
            # The list grows meanwhile, and a function found late can name attributes of what was found early.
            for node in self.nodes:
                self._expand(node)
        waiting = [node for node in self.nodes if is_opaque(node.item)]
        waiting += (
            child for node in self.nodes for edge, child in node.edges.items() if edge.kind == "import"
        )
        while waiting:
            if not (node := waiting.pop()).pinned:
                node.pinned = True
                waiting += node.edges.values()
        for node in self.nodes:
            if id(node.item) in STAND_INS:
                self.replace(node, STAND_INS[id(node.item)])
            elif node.is_argument and (isinstance(node.item, list | dict) or is_record(node.item)):
                # In a copy, what the function assigns can be seen, and done again at each call.
                self.replace(node, ABSENT)
        self._share_globals()

    def _add(self, item: Any, variable: str, path: str, label: str, is_argument: bool) -> Node:
        node, recipe = Node(item, variable, path, label, is_argument), self.recipe
        self.nodes.append(node)
        if isinstance(item, ATOMS) or is_array(item):
            return node
        if isinstance(item, operator.attrgetter):
            self._attributes.add("attrgetter")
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
            if not is_argument and not is_record(item) and is_plain(item):
                values = f"list({variable}.values())" if isinstance(item, dict) else f"list({variable})"
                recipe.check(f"same({values}, {recipe.constant(recipe.evaluate(values))})")
        elif isinstance(item, set | bytearray | array.array):
            recipe.check_value(variable, copy.copy(item))
        elif isinstance(item, FunctionType):
            # A lambda written at the call is a new object each time, and a reload gives an old one new code.
            recipe.check(f"{variable}.__code__ is {recipe.constant(item.__code__)}")
            if is_argument:
                recipe.check(f"{variable}.__globals__ is {recipe.constant(item.__globals__)}")
            elif path != "function":
                recipe.check(f"{variable} is {recipe.constant(item)}")
        elif type(item) in (MethodType, partial):
            recipe.check(f"type({variable}) is {recipe.constant(type(item))}")
        elif path != "function":
            recipe.check_value(variable, item)
        return node

    def _expand(self, node: Node) -> None:
        for edge, python, item in self._edges(node):
            if isinstance(item, type) and (edge.kind != "part" or id(node.item) in self._named):
                self._named.add(id(item))
            if edge in node.edges or self.is_tally(name_of(node.item, edge), node, item):
                continue
            variable = self.recipe.bind(python, item)
            # Functions that share a variable must see one stand-in for it.
            place = _place(node.item, edge)
            if (child := self._shared.get(id(item)) or self._shared.get(place)) is not None:
                self.recipe.check(f"{variable} is {child.variable}")
            else:
                name: Any = name_of(node.item, edge) or edge.key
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
                child.depth = node.depth + 1
            node.edges[edge] = self._shared[place] = child
            child.parents.append(node)

    def is_tally(self, name: str | None, holder: Node, item: Any) -> bool:
        """A count of calls, or a log: the function adds to it, but computes nothing from it."""
        if name not in self._tallied or name in self._read or is_record(holder.item):
            return False
        return type(item) is int or is_plain(item)

    def usable(self, holder: Any) -> dict[str, Any]:
        """Those of its attributes that the function may use."""
        return attributes(holder, None if self._is_open(holder) else self._attributes)

    def _is_open(self, holder: Any) -> bool:
        """Whether the function may use attributes that it does not mention."""
        if is_record(holder) or isinstance(holder, Container):
            return True
        # A logger leads to every other in the process.
        is_closed = is_foreign(holder) or type(holder).__module__ == "logging"
        return not (is_closed or self._attributes.isdisjoint(_ANY_NAME))

    def _edges(self, node: Node) -> Iterator[Edge]:
        item, variable = node.item, node.variable
        if isinstance(item, ATOMS) or item is type:
            return
        for text in () if node.edges else hidden_in(item):
            python = text.format(variable)
            yield Place("part", text.format(node.label)), python, self.recipe.evaluate(python)
        if is_array(item):
            return
        if isinstance(item, tuple | list | deque | dict | MappingProxyType):
            if not node.edges and (node.is_argument or not is_plain(item)):
                for key in item if isinstance(item, dict | MappingProxyType) else range(len(item)):
                    text = str(key) if type(key) is int else self.recipe.constant(key)
                    yield Place("item", key), f"{variable}[{text}]", item[key]
        elif isinstance(item, FunctionType) and ORIGINAL not in vars(item) and not hidden_in(item):
            yield from self._function_edges(item, variable)
        if parts := parts_of(item):
            yield from ((Place("part", name), f"{variable}.{name}", getattr(item, name)) for name in parts)
        elif isinstance(item, type):
            yield from self._class_edges(item, variable) if is_users(item.__module__) else ()
        elif isinstance(item, ModuleType):
            names = vars(item).keys() if self._is_open(item) else vars(item).keys() & self._mentioned(node)
            for name in sorted(filter(is_name, names)):
                if is_users(item.__name__) or id(vars(item)[name]) in _FOLLOWED:
                    yield Place("attribute", name), f"{variable}.{name}", vars(item)[name]
        elif not isinstance(item, tuple):
            for name, value in self.usable(item).items():
                if name in self._attributes or not _is_stream(value):
                    text = f".{name}" if is_name(name) else f".__dict__[{self.recipe.constant(name)}]"
                    yield Place("attribute", name), variable + text, value
        if not isinstance(item, type) and is_users(type(item).__module__):
            yield Place("part", "__class__"), f"type({variable})", type(item)

    def check_missing(self) -> None:
        """A name that is defined later may hide a class's attribute or a builtin, or answer `hasattr`.

        Call this after `build`, as the first copy of an object leaves a note in its class.
        """
        read = self._read & self._attributes
        for node in self.nodes:
            self._check_missing(node, read)

    def _check_missing(self, node: Node, read: Set[str]) -> None:
        item, variable, recipe = node.item, node.variable, self.recipe

        def stay_out(names: Set[str], space: Mapping[str, Any], python: str | None = None) -> None:
            missing = frozenset(names).difference(space)
            if len(missing) > _FEW:
                keys = f"{python}.keys()" if python else recipe.constant(space.keys())
                recipe.check(f"{keys}.isdisjoint({recipe.constant(missing)})")
            else:
                for name in sorted(missing):
                    recipe.check(f"{name!r} not in {python or recipe.constant(space)}")

        if isinstance(item, ATOMS) or is_array(item) or parts_of(item) or item is type:
            return
        if isinstance(item, FunctionType):
            if not is_users(item.__globals__.get("__name__")):
                return
            stay_out(names_in(item.__code__).globals, item.__globals__)
            if self._attributes.isdisjoint(("getattr", "hasattr")):
                return
        elif isinstance(item, type | ModuleType):
            if not is_users(item.__module__ if isinstance(item, type) else item.__name__):
                return
        elif not (is_users(type(item).__module__) or is_record(item) or attributes(item)):
            return
        is_open = self._is_open(item)
        for name in slots_of(item):
            if (is_open or name in read) and not hasattr(item, name):
                recipe.check(f"not hasattr({variable}, {name!r})")
        if hasattr(item, "__dict__") and is_open:
            recipe.check(f"len({variable}.__dict__) == {len(vars(item))}")
        elif hasattr(item, "__dict__"):
            stay_out(read, vars(item), None if isinstance(item, type) else f"{variable}.__dict__")

    def _mentioned(self, module: Node) -> set[str]:
        """The attributes of a module that matter. For a large package, only those that its users mention."""
        names: set[str] = set()
        holders = [module]
        for holder in holders:
            if isinstance(holder.item, FunctionType) and is_installed(module.item):
                names |= names_in(holder.item.__code__).attributes
            elif isinstance(holder.item, ModuleType):
                holders += [parent for parent in holder.parents if parent not in holders]
            else:
                return self._attributes
        return names

    def _class_edges(self, kind: type, variable: str) -> Iterator[Edge]:
        usable = self.usable(kind)
        for name, value in list(vars(kind).items()):
            implicit = name.startswith("__") and isinstance(value, FunctionType)
            implicit &= name not in _CONSTRUCTORS or id(kind) in self._named
            if implicit or name in usable:
                yield Place("attribute", name), f"{variable}.__dict__[{name!r}]", value
        for number, base in enumerate(kind.__bases__):
            if is_users(base.__module__):
                yield Place("part", number), f"{variable}.__bases__[{number}]", base

    def _function_edges(self, function: FunctionType, variable: str) -> Iterator[Edge]:
        module, names = function.__globals__.get("__name__"), names_in(function.__code__)
        if is_users(module):
            self._attributes |= names.attributes | set(function.__code__.co_freevars)
            self._read |= names.read
            self._tallied |= names.tallied
            self.compares_identities |= bool(names.identities)
        # A library's function may be a decorator's wrapper, with the user's function in its closure.
        for number, cell in enumerate(
            () if str(module).startswith("tolk_mlir.") else function.__closure__ or ()
        ):
            if cell != CellType():
                yield (
                    Place("cell", number),
                    f"{variable}.__closure__[{number}].cell_contents",
                    cell.cell_contents,
                )
        if not is_users(module):
            return
        space = self.recipe.constant(function.__globals__)
        for name in sorted(names.globals & function.__globals__.keys()):
            yield Place("global", name), f"{space}[{name!r}]", function.__globals__[name]
        for builtin in (type, len) if self._dynamic else (type,):
            if (name := builtin.__name__) in names.globals and name not in function.__globals__:
                yield Place("global", name), name, builtin
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                yield Place("attribute", name), f"{variable}.{name}", getattr(function, name)
        for name in sorted(filter(is_users, names.imports)):
            if name in sys.modules:
                yield (
                    Place("import", name),
                    f"{self.recipe.constant(sys.modules)}[{name!r}]",
                    sys.modules[name],
                )
            else:
                self.recipe.check(f"{name!r} not in {self.recipe.constant(sys.modules)}")

    def random_state(self) -> object:
        """Differs if the function has drawn from a generator or a stream that it names, or a global one."""
        items = [node.item for node in self.nodes]
        if any(map(_is_stream, items)):
            return object()
        modules = {item.__name__ for item in items if isinstance(item, ModuleType)}
        shared = "random" in self._attributes or not modules.isdisjoint(("random", "numpy.random"))
        return pickle.dumps(
            [
                *(item.getstate() for item in items if isinstance(item, random.Random)),
                *(item for item in items if str(type(item).__module__).startswith("numpy.random")),
                shared and (np.random.get_state(), random.getstate()),
            ]
        )

    def exact_types(self) -> dict[str, Node]:
        """What `type(x)` is compared with in the user's functions that cannot be given our own `type`."""
        return {
            name: node
            for node in self.nodes
            if node.pinned and Place("global", "type") in node.edges
            if not is_installed(sys.modules.get(node.item.__module__))
            for name in names_in(node.item.__code__).types
        }

    def replace(self, node: Node, stand_in: Any) -> None:
        """Have the function see `stand_in` for this array or number."""
        node.stand_in, waiting = stand_in, [node]
        while waiting:
            if not (node := waiting.pop()).replaced and not is_opaque(node.item):
                node.replaced = True
                waiting += node.parents

    def _share_globals(self) -> None:
        """Where a function assigns to a global, all the functions of its module must share one copy."""
        functions = [node for node in self.nodes if any(edge.kind == "global" for edge in node.edges)]
        assigned = {id(node.item.__globals__) for node in functions if names_in(node.item.__code__).stored}
        for node in functions:
            if id(space := node.item.__globals__) in assigned and not any(
                f.pinned for f in functions if f.item.__globals__ is space
            ):
                self._copies.setdefault(id(space), dict(space))
                self.replace(node, ABSENT)

    def build(self, node: Node) -> Any:
        """The object as the traced function is to see it."""
        item = node.item
        if node.stand_in is not ABSENT or not node.replaced:
            return item if node.stand_in is ABSENT else node.stand_in
        if node.depth > MOST_NESTING:
            refuse("limit", f"an array or a number lies in objects that nest more than {MOST_NESTING} deep")
        if isinstance(item, tuple) or parts_of(item):
            node.stand_in = remade(
                item, [self.build(child) for edge, child in node.edges.items() if edge.key != "__class__"]
            )
            return node.stand_in
        node.stand_in = clone = self._clone(node)
        for edge, child in node.edges.items():
            if child.replaced and edge.kind != "import":
                assign(clone, edge, self.build(child))
        return clone

    def _clone(self, node: Node) -> Any:
        item = node.item
        if isinstance(item, ModuleType):
            module = ModuleType(item.__name__)
            vars(module).update(vars(item))
            return module
        if not isinstance(item, FunctionType):
            return copy.copy(item)
        space = self._copies.get(id(item.__globals__), item.__globals__)
        if space is item.__globals__ and any(
            e.kind == "global" and child.replaced for e, child in node.edges.items()
        ):
            space = self._copies[id(space)] = dict(space)
        cells = list(item.__closure__ or ())
        for edge, child in node.edges.items():
            if edge.kind == "cell" and child.replaced:
                cells[edge.key] = self._copies.setdefault(id(cells[edge.key]), CellType(None))
        function = FunctionType(item.__code__, space, item.__name__, item.__defaults__, tuple(cells))
        function.__kwdefaults__ = item.__kwdefaults__
        vars(function).update(vars(item))
        return function


def _place(holder: Any, edge: Place) -> tuple[int, Any]:
    if edge.kind == "cell":
        return id(holder.__closure__[edge.key]), None
    return id(holder.__globals__ if edge.kind == "global" else holder), edge


def _is_stream(item: Any) -> bool:
    """Whether it gives something new at each use, by a state that cannot be read."""
    return isinstance(item, Iterator | random.SystemRandom) and not isinstance(item, io.IOBase)
