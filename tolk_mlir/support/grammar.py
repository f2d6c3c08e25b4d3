"""The kinds of value that a setting can hold: how each is read from text, checked and written.

Python's `int` and `float` accept more than we do (digits and spaces of any script), so text is matched first.
"""

from __future__ import annotations

import numbers
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_SPACE = r"[ \t\n\v\f\r]*"
_DIGITS = r"[0-9](?:_?[0-9])*"
_INTEGER = re.compile(rf"{_SPACE}[+-]?{_DIGITS}{_SPACE}")
_DECIMAL = rf"(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?{_DIGITS})?"
_NUMBER = re.compile(rf"{_SPACE}[+-]?(?:{_DECIMAL}|inf|infinity|nan){_SPACE}", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Kind(Generic[T]):
    form: str
    """What is accepted, for an error message."""
    read: Callable[[str], T]
    """Raises `ValueError`."""
    check: Callable[[Any], T]
    """Normalises a value. Raises `TypeError` or `ValueError`."""
    write: Callable[[T], str]
    """Equal text means equal values."""


def _require(condition: object, error: type[Exception] = ValueError) -> None:
    if not condition:
        raise error


def _read_integer(text: str) -> int:
    _require(_INTEGER.fullmatch(text))
    return _check_integer(int(text))


def _check_integer(value: Any) -> int:
    _require(not isinstance(value, bool), TypeError)
    _require(-(2**63) <= operator.index(value) < 2**63)
    return operator.index(value)


def integer(minimum: int | None = None, maximum: int | None = None) -> Kind[int]:
    def check(value: Any) -> int:
        number = _check_integer(value)
        _require((minimum is None or number >= minimum) and (maximum is None or number <= maximum))
        return number

    form = "a decimal integer of at most 64 bits"
    form += "" if minimum is None else f", at least {minimum}"
    form += "" if maximum is None else f", at most {maximum}"
    return Kind(form, lambda text: check(_read_integer(text)), check, str)


def _check_switch(value: Any) -> bool:
    _require(isinstance(value, int) and value in (0, 1), TypeError)
    return bool(value)


def _write_switch(value: bool) -> str:
    return "true" if value else "false"


def _read_number(text: str) -> float:
    _require(_NUMBER.fullmatch(text))
    return float(text)


def _check_number(value: Any) -> float:
    _require(isinstance(value, numbers.Real) and not isinstance(value, bool), TypeError)
    return float(value)


def string(choices: Sequence[str] | None = None) -> Kind[str]:
    def check(value: Any) -> str:
        _require(isinstance(value, str), TypeError)
        _require(choices is None or value in choices)
        return str(value)

    return Kind("a string" if choices is None else "one of " + ", ".join(choices), check, check, str)


def strings(choices: Sequence[str] | None = None) -> Kind[tuple[str, ...]]:
    item = string(choices)

    def check(value: Any) -> tuple[str, ...]:
        _require(isinstance(value, str | tuple | list), TypeError)
        text = value if isinstance(value, str) else ",".join(value)
        return tuple(item.check(word.strip()) for word in text.split(",") if word.strip())

    return Kind(f"a comma-separated list, each item {item.form}", check, check, ",".join)


SWITCH = Kind(
    "a switch (0 is off and any other decimal integer on; in Python, a bool)",
    lambda text: _read_integer(text) != 0,
    _check_switch,
    _write_switch,
)
PRESENCE = Kind("a bool", lambda text: text not in ("", "0"), _check_switch, _write_switch)
NUMBER = Kind("a decimal number, inf or nan", _read_number, _check_number, float.hex)
OPTIONAL_INTEGER: Kind[int | None] = Kind(
    "a decimal integer of at most 64 bits (in Python, also None)",
    _read_integer,
    lambda value: None if value is None else _check_integer(value),
    lambda value: "" if value is None else str(value),
)
