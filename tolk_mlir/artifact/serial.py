"""A program as JSON, without its constants: whoever stores a program decides where those go.

Reading builds nothing but the records of `artifact.program`, and raises `ValueError` for anything else.
"""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import numpy.typing as npt

from tolk_mlir.algebra.index import Index
from tolk_mlir.artifact import program as records
from tolk_mlir.artifact.program import Program

_TYPES: dict[str, Any] = {
    name: kind
    for name, kind in vars(records).items()
    if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, Enum))
}


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, Index):
        return {"index": value.to_json()}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Enum):
        return {type(value).__name__: value.value}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "constants"]
        return {type(value).__name__: {name: _encode(getattr(value, name)) for name in names}}
    return value


@cache
def _hints(tag: str) -> dict[str, Any]:
    return get_type_hints(_TYPES[tag])


def _fits(value: Any, hint: Any) -> bool:
    if get_origin(hint) is tuple:
        return isinstance(value, tuple) and all(_fits(item, get_args(hint)[0]) for item in value)
    return isinstance(value, hint)


def _decode(data: Any, **extra: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_decode, data))
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag == "index":
        return Index.from_json(content)
    if tag == "bytes":
        return base64.b64decode(content, validate=True)
    if isinstance(content, dict):
        fields = {name: _decode(value) for name, value in content.items()}
        if wrong := [name for name, value in fields.items() if not _fits(value, _hints(tag)[name])]:
            raise ValueError(f"the {wrong[0]} of a {tag} has the wrong type")
        return _TYPES[tag](**fields, **extra)
    return _TYPES[tag](content)


def program_to_json(program: Program) -> Any:
    return _encode(program)


def program_from_json(data: Any, constants: Mapping[str, npt.NDArray[Any]]) -> Program:
    try:
        program = _decode(data, constants=constants)
    except (LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"not a program: {error!r}") from error
    if not isinstance(program, Program):
        raise ValueError("not a program")
    return program
