"""Kinds of Python object, and how to read, copy and assign to the things that each holds."""

from __future__ import annotations

import dataclasses
import keyword
import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import (
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

ORIGINAL = "_tolk_function"
"""The attribute of a jitted function that holds the function it was made from."""
_LIBRARIES = sys.stdlib_module_names | {"numpy", "ml_dtypes", "tolk_mlir"}
ATOMS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype)
ABSENT = object()


def is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray) or (
        hasattr(type(item), "__dlpack__") and not isinstance(item, np.generic)
    )


def is_record(item: Any) -> bool:
    return type(item) is SimpleNamespace or (dataclasses.is_dataclass(item) and not isinstance(item, type))


def is_users(module: Any) -> bool:
    """A user's file may share the name of a standard module, but not its place."""
    if not isinstance(module, str) or module.partition(".")[0] not in _LIBRARIES:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    standard = module.partition(".")[0] in sys.stdlib_module_names
    return bool(standard and file and not file.startswith(sys.base_prefix))


def is_installed(module: ModuleType) -> bool:
    return "-packages/" in (getattr(module, "__file__", None) or "")


class Edge(NamedTuple):
    kind: str
    """`item`, `attribute`, `global`, `cell`, or `import` or `part` for one that cannot be assigned to."""
    key: Any
    python: str
    """The expression for the target, which for the first four kinds can be assigned to."""


def is_name(name: Any) -> bool:
    return (
        isinstance(name, str)
        and name.isidentifier()
        and not name.startswith("__")
        and not keyword.iskeyword(name)
    )


def is_plain(item: Any) -> bool:
    """A container of nothing but numbers and text, or tuples of them."""
    if not isinstance(item, tuple | list | deque | dict):
        return False
    values = item.values() if isinstance(item, dict) else item
    return all(isinstance(value, ATOMS) or (type(value) is tuple and is_plain(value)) for value in values)


def is_opaque(item: Any) -> bool:
    """A class or a wrapper, of which no copy can be made that holds other things."""
    return isinstance(item, type | MappingProxyType) or parts_of(item) == ("__wrapped__",)


def parts_of(item: Any) -> tuple[str, ...]:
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


def remade(item: Any, parts: list[Any]) -> Any:
    if isinstance(item, tuple):
        return remade_tuple(type(item), parts)
    if isinstance(item, partial):
        return partial(parts[0], *parts[1], **parts[2])
    return MethodType(*parts) if isinstance(item, MethodType) else parts[0]


def remade_tuple(kind: Any, items: list[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def attributes(item: Any, among: Iterable[str] | None = None) -> dict[str, Any]:
    """What an instance itself holds, in its dict or in slots; only under the names `among`, if given."""
    slots = (
        n for kind in type(item).__mro__ for n, v in vars(kind).items() if type(v) is MemberDescriptorType
    )
    held = {name: getattr(item, name, ABSENT) for name in slots if is_users(type(item).__module__)}
    held |= getattr(item, "__dict__", {})
    names = held if among is None else held.keys() & among
    return {name: held[name] for name in names if held[name] is not ABSENT and is_name(name)}


def fetch(owner: Any, edge: Edge) -> Any:
    if edge.kind == "cell":
        return owner.__closure__[edge.key].cell_contents
    if edge.kind == "attribute":
        return getattr(owner, edge.key, ABSENT)
    holder = owner.__globals__ if edge.kind == "global" else owner
    return holder.get(edge.key, ABSENT) if isinstance(holder, dict) else holder[edge.key]


def assign(owner: Any, edge: Edge, value: Any) -> None:
    if edge.kind == "cell":
        owner.__closure__[edge.key].cell_contents = value
    elif edge.kind == "attribute":
        object.__setattr__(owner, edge.key, value)
    else:
        (owner.__globals__ if edge.kind == "global" else owner)[edge.key] = value
