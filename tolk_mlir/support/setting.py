"""The mechanism of settings: declaring one, binding it for a while, and the key that the caches use.

`tolk_mlir.settings` is its public face. A value is the first that is set of

    the host    context, X, X_ALL, default
    GPU d       context, X_DEV_<d>, X_DEV, X_ALL, X, default

where the suffixed forms exist only for a setting declared with `device_scoped=True`.
"""

from __future__ import annotations

import os
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from enum import Enum
from typing import Any, Generic, NotRequired, TypedDict, TypeVar, Unpack

from tolk_mlir.support import grammar
from tolk_mlir.support.forks import hold_during_fork

T = TypeVar("T")
Shaping = tuple[tuple[str, str], ...]
Bindings = Mapping[Any, object]
"""From settings, or their names, to values."""

_SUFFIX = re.compile(r"_ALL|_DEV|_DEV_(.*)", re.DOTALL)


class SettingError(ValueError):
    """A setting is malformed, unknown or declared twice."""


class SettingTypeError(SettingError, TypeError):
    """A setting was given a Python value of the wrong type."""


class Reach(Enum):
    OUTPUT = "output"
    """Changing it alone can change what a successful compilation makes."""
    PROCESS = "process"
    """It changes only what is printed, checked, kept or done in parallel."""


class Options(TypedDict):
    reach: Reach
    help: NotRequired[str]
    device_scoped: NotRequired[bool]
    shared_name: NotRequired[bool]
    """Other tools use this variable too, so text that we cannot read is ignored with a warning."""


class Setting(Generic[T]):
    """Making one declares it, and reads its variables."""

    def __init__(self, key: str, default: T, kind: grammar.Kind[T], **options: Unpack[Options]) -> None:
        self.key, self.kind = key, kind
        self.reach = Reach(options["reach"])
        self.help = options.get("help", "")
        self.device_scoped = options.get("device_scoped", False)
        self.default = self.check(default)
        with _LOCK:
            _check_name(key)
            self.variables = dict(self._read_variables(options.get("shared_name", False)))
            """The text and value of each variable that is set, by its suffix."""
            self.unbound = self.resolve(None, {})[0]
            """The host's value outside any context."""
            _DECLARED[key] = self
            _forget_shapings()

    def __repr__(self) -> str:
        return f"<setting {self.key}={self.value!r}>"

    def __bool__(self) -> bool:
        raise TypeError(f"a setting has no truth value: write {self.key}.value")

    @property
    def value(self) -> T:
        """The value for the host."""
        # A jitted call reads DEBUG, so this is kept short.
        return _current_scope().bound.get(self.key, self.unbound)  # type: ignore[no-any-return]

    def on_device(self, device: int | None) -> T:
        """The value for that GPU, or for the host if `device` is None."""
        return self.resolve(device)[0]

    def resolve(self, device: int | None, bound: Mapping[str, Any] | None = None) -> tuple[T, str]:
        """The value, and where it came from: `context`, a variable's name or `default`."""
        suffixes = ("", "_ALL") if device is None else (*_device_suffixes(device), "")
        bound = _SCOPE.get().bound if bound is None else bound
        if self.key in bound:
            return bound[self.key], "context"
        for suffix in suffixes:
            if suffix in self.variables:
                return self.variables[suffix][1], self.key + suffix
        return self.default, "default"

    def read(self, text: str, variable: str | None = None) -> T:
        try:
            return self.kind.read(text)
        except ValueError:
            raise SettingError(f"{variable or self.key}={text!r}: expected {self.kind.form}") from None

    def check(self, value: object) -> T:
        try:
            return self.kind.check(value)
        except (TypeError, ValueError, OverflowError) as error:
            refusal = SettingTypeError if isinstance(error, TypeError) else SettingError
            raise refusal(f"{self.key}={value!r}: expected {self.kind.form}") from None

    def _read_variables(self, shared_name: bool) -> Iterator[tuple[str, tuple[str, T]]]:
        for variable in [name for name in os.environ if name.startswith(self.key)]:
            suffix, text = variable.removeprefix(self.key), os.environ[variable]
            if suffix:
                if not (match := _SUFFIX.fullmatch(suffix)):
                    continue
                if not self.device_scoped:
                    _ignore(f"{variable}: {self.key} has no device scopes")
                    continue
                if match[1] is not None:
                    if not re.fullmatch("[0-9]+", match[1]):
                        _ignore(f"{variable}: a device's id must be decimal digits")
                        continue
                    suffix = "_DEV_" + (match[1].lstrip("0") or "0")
            try:
                yield suffix, (text, self.read(text, variable))
            except SettingError as error:
                if suffix or not shared_name:
                    raise
                _ignore(str(error))


def _ignore(reason: str) -> None:
    warnings.warn(f"ignoring {reason}", RuntimeWarning, stacklevel=2)


def _device_suffixes(device: int) -> tuple[str, ...]:
    if device < 0:
        raise ValueError(f"devices are counted from 0, got {device}")
    return f"_DEV_{device}", "_DEV", "_ALL"


def _check_name(key: str) -> None:
    if key in _REDECLARABLE.get():
        return
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", key):
        raise SettingError(f"{key!r} cannot name an environment variable")
    if key in _DECLARED:
        raise SettingError(f"the setting {key} is declared twice")
    for other in _DECLARED:
        short, long = sorted((key, other), key=len)
        if long.startswith(short) and _SUFFIX.fullmatch(long, len(short)):
            raise SettingError(f"{long} cannot be a setting, as it is a device form of the setting {short}")


def boolean(key: str, default: bool, **options: Unpack[Options]) -> Setting[bool]:
    return Setting(key, default, grammar.SWITCH, **options)


def integer(
    key: str,
    default: int,
    *,
    minimum: int | None = None,
    maximum: int | None = None,
    **options: Unpack[Options],
) -> Setting[int]:
    return Setting(key, default, grammar.integer(minimum, maximum), **options)


def optional_integer(key: str, default: int | None = None, **options: Unpack[Options]) -> Setting[int | None]:
    return Setting(key, default, grammar.OPTIONAL_INTEGER, **options)


def number(key: str, default: float, **options: Unpack[Options]) -> Setting[float]:
    return Setting(key, default, grammar.NUMBER, **options)


def string(
    key: str, default: str, *, choices: Sequence[str] | None = None, **options: Unpack[Options]
) -> Setting[str]:
    return Setting(key, default, grammar.string(choices), **options)


def strings(
    key: str,
    default: tuple[str, ...] = (),
    *,
    choices: Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Setting[tuple[str, ...]]:
    return Setting(key, default, grammar.strings(choices), **options)


class _Scope:
    """What the enclosing contexts bind, and the shaping that follows for each device asked about."""

    __slots__ = ("__weakref__", "bound", "shapings")

    def __init__(self, bound: dict[str, Any]) -> None:
        self.bound = bound
        self.shapings: dict[int | None, Shaping] = {}


_LOCK = threading.RLock()
hold_during_fork(_LOCK)
_DECLARED: dict[str, Setting[Any]] = {}
_INTERNED: dict[Shaping, Shaping] = {}
_SCOPES_WITH_SHAPINGS: weakref.WeakSet[_Scope] = weakref.WeakSet()
_OUTERMOST = _Scope({})
_SCOPE = ContextVar("settings", default=_OUTERMOST)
_REDECLARABLE: ContextVar[Collection[str]] = ContextVar("redeclarable", default=())
_current_scope = _SCOPE.get
scope_token: Callable[[], object] = _current_scope
"""While this returns the same object, every setting has the same value."""


def _forget_shapings() -> None:
    for scope in _SCOPES_WITH_SHAPINGS:
        scope.shapings.clear()


def declared() -> tuple[Setting[Any], ...]:
    """Every setting, a plugin's too, sorted by name."""
    return tuple(_DECLARED[key] for key in sorted(_DECLARED))


@contextmanager
def redeclaring(keys: Collection[str]) -> Iterator[None]:
    """Inside, these settings may be declared anew, as by a plugin that has been edited."""
    token = _REDECLARABLE.set(keys)
    try:
        yield
    finally:
        _REDECLARABLE.reset(token)


def lookup(key: str) -> Setting[Any]:
    if key not in _DECLARED:
        import difflib

        close = difflib.get_close_matches(str(key).upper(), _DECLARED, n=1)
        raise SettingError(f"there is no setting {key}" + (f"; did you mean {close[0]}?" if close else ""))
    return _DECLARED[key]


def _bind(mappings: Sequence[Bindings]) -> dict[str, Any]:
    bound = dict(_SCOPE.get().bound)
    for mapping in mappings:
        for key, value in mapping.items():
            setting = key if isinstance(key, Setting) else lookup(key)
            bound[setting.key] = setting.check(value)
    return bound


@contextmanager
def context(*mappings: Bindings, **values: object) -> Iterator[None]:
    """Binds settings in this thread or task, for every device. A later binding wins."""
    token = _SCOPE.set(_Scope(_bind((*mappings, values))))
    try:
        yield
    finally:
        _SCOPE.reset(token)


def _shaping(bound: Mapping[str, Any], device: int | None) -> Shaping:
    shaped = tuple(
        (setting.key, setting.kind.write(setting.resolve(device, bound)[0]))
        for setting in declared()
        if setting.reach is Reach.OUTPUT
    )
    return _INTERNED.setdefault(shaped, shaped)


def shaping(device: int | None = None) -> Shaping:
    """The name and text of every Output setting. Equal results are one object, so compare them with `is`."""
    try:
        return _current_scope().shapings[device]
    except KeyError:
        pass
    scope = _current_scope()
    with _LOCK:
        _SCOPES_WITH_SHAPINGS.add(scope)
        return scope.shapings.setdefault(device, _shaping(scope.bound, device))


def shaping_under(*mappings: Bindings, device: int | None = None, **values: object) -> Shaping:
    """What `shaping` would return inside such a context."""
    return _shaping(_bind((*mappings, values)), device)


def device_scoped() -> tuple[str, ...]:
    return tuple(setting.key for setting in declared() if setting.device_scoped)


def device_env(name: str, device: int) -> str | None:
    """OpenMP's answer: the text of the first that was set of `NAME_DEV_<d>`, `NAME_DEV` and `NAME_ALL`."""
    variables = lookup(name).variables
    return next((variables[suffix][0] for suffix in _device_suffixes(device) if suffix in variables), None)


class Thread(threading.Thread):
    """A thread that starts with the settings in force where it was made."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # Wrapping the bound method serves a subclass's own `run` too.
        run, inherited = self.run, copy_context()
        self.run = lambda: inherited.run(run)  # type: ignore[method-assign]


def bound() -> Bindings:
    """What the enclosing contexts bind."""
    return _SCOPE.get().bound


Snapshot = tuple[dict[str, Any], dict[str, dict[str, tuple[str, Any]]]]


def snapshot() -> Snapshot:
    """The values in force, for all devices, as plain data that another process can `adopt`."""
    return dict(_SCOPE.get().bound), {setting.key: dict(setting.variables) for setting in declared()}


def adopt(values: Snapshot) -> None:
    """Makes a worker process take its creator's values, whatever its own environment says."""
    bound, variables = values
    with _LOCK:
        for key in variables.keys() & _DECLARED.keys():
            setting = _DECLARED[key]
            setting.variables = variables[key]
            setting.unbound = setting.resolve(None, {})[0]
        _forget_shapings()
    _SCOPE.set(_Scope(bound))
