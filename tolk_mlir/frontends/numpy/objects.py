"""Kinds of Python object, and how to read, copy and assign to the things that each holds."""

from __future__ import annotations

import dataclasses
import keyword
import os
import sys
import weakref
from collections import deque
from collections.abc import MappingView, Set
from contextvars import ContextVar
from functools import cached_property, partial, partialmethod
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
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
_HIDDEN: dict[Any, tuple[str, ...]] = {
    BuiltinMethodType | MethodWrapperType: ("{}.__self__",),
    property: ("{}.fget", "{}.fset"),
    cached_property | partialmethod: ("{}.func",),
    set | frozenset | MappingView: ("tuple({})",),
    memoryview: ("{}.tobytes()",),
    weakref.ref: ("{}()",),
    ContextVar: ("{}.get(None)",),
    np.vectorize: ("{}.pyfunc",),
    np.poly1d: ("{}.coeffs",),
}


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


def is_installed(module: ModuleType | None) -> bool:
    return "-packages/" in (getattr(module, "__file__", None) or "")


def is_foreign(item: Any) -> bool:
    """Whether it is a module or a class that the user did not write."""
    if not isinstance(item, type | ModuleType):
        return False
    module = item.__module__ if isinstance(item, type) else item.__name__
    return not is_users(module) or is_installed(sys.modules.get(module))


class Place(NamedTuple):
    """Where an object holds another."""

    kind: str
    """`item`, `items` (all at once), `attribute`, `global` or `cell`; or `import` or `part`, which cannot be
    assigned to."""
    key: Any


def name_of(holder: Any, place: Place) -> str | None:
    """The name by which code refers to it."""
    if place.kind == "cell":
        return str(holder.__code__.co_freevars[place.key])
    return place.key if place.kind in ("global", "attribute") else None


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


def hidden_in(item: Any) -> tuple[str, ...]:
    """Python for what a wrapper holds where no attribute that the function names would lead to it."""
    if isinstance(item, np.ndarray):
        return ("tuple({}.flat)",) if item.dtype.kind == "O" else ("{}.mask",) * hasattr(item, "mask")
    if isinstance(item, BuiltinMethodType) and isinstance(item.__self__, ModuleType | None):
        return ()
    if item is os.getenv:
        return ("{}.__globals__['environ']",)
    if isinstance(item, FunctionType):
        return ("{}.registry",) * (
            item.__globals__.get("__name__") == "functools" and hasattr(item, "registry")
        )
    wraps = isinstance(item, staticmethod | classmethod) or type(item).__module__ == "functools"
    if wraps and not parts_of(item) and hasattr(item, "__wrapped__"):
        return ("{}.__wrapped__",)
    return next((texts for kind, texts in _HIDDEN.items() if isinstance(item, kind)), ())


def is_opaque(item: Any) -> bool:
    """A class or a wrapper, of which no copy can be made that holds other things."""
    return (isinstance(item, type | MappingProxyType) and item is not type) or bool(hidden_in(item))


def parts_of(item: Any) -> tuple[str, ...]:
    """The attributes from which `remade` makes another such callable."""
    if isinstance(item, FunctionType):
        return (ORIGINAL,) if ORIGINAL in vars(item) else ()
    if isinstance(item, MethodType):
        return "__func__", "__self__"
    return ("func", "args", "keywords") if isinstance(item, partial) else ()


def remade(item: Any, parts: list[Any]) -> Any:
    if isinstance(item, tuple):
        return remade_tuple(type(item), parts)
    if isinstance(item, partial):
        return partial(parts[0], *parts[1], **parts[2])
    return MethodType(*parts) if isinstance(item, MethodType) else parts[0]


def remade_tuple(kind: Any, items: list[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def slots_of(item: Any) -> list[str]:
    kinds = type(item).__mro__ if is_users(type(item).__module__) else ()
    return [
        n for kind in kinds for n, v in vars(kind).items() if type(v) is MemberDescriptorType and is_name(n)
    ]


def attributes(item: Any, among: Set[str] | None = None) -> dict[str, Any]:
    """What an object itself holds, in its dict or in slots; only under the names `among`, if given."""
    held = {name: getattr(item, name, ABSENT) for name in slots_of(item)}
    held.update(getattr(item, "__dict__", {}))
    names = held if among is None else sorted(held.keys() & among)
    return {name: held[name] for name in names if held[name] is not ABSENT and str(name)[:2] != "__"}


def assign(holder: Any, place: Place, value: Any) -> None:
    """Without running an object's own `__setattr__`. ABSENT removes what is there."""
    kind, key = place
    if kind == "attribute":
        base: Any = type if isinstance(holder, type) else object
        if base is object and key not in (*slots_of(holder), "__defaults__", "__kwdefaults__"):
            assign(vars(holder), Place("item", key), value)
        elif value is not ABSENT:
            base.__setattr__(holder, key, value)
        elif key in attributes(holder):
            base.__delattr__(holder, key)
    elif kind == "cell":
        cell = holder.__closure__[key]
        cell.cell_contents = value
        if value is ABSENT:
            del cell.cell_contents
    elif kind == "items":
        holder.clear()
        (holder.update if isinstance(holder, dict) else holder.extend)(value)
    elif kind == "global":
        assign(holder.__globals__, Place("item", key), value)
    elif value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value
