"""The identity of the code that compiles: our sources, the libraries under them, and a user's passes.

A file on disk stands for the code in memory only if it has not changed since this process began. Where one
has, nothing is stored, or old code's results would be filed under the new code's name.
"""

from __future__ import annotations

import dataclasses
import hashlib
import marshal
import os
import site
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import tolk_mlir
from tolk_mlir.support.files import replace_file
from tolk_mlir.targets import Target

if TYPE_CHECKING:
    from xdsl.passes import ModulePass

_ROOT = os.path.dirname(tolk_mlir.__file__)
_LIBRARIES = ("xdsl", "llvmlite", "numpy", "ml_dtypes")


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def target_identity(target: Target) -> dict[str, object]:
    # A set's order differs from process to process.
    return {name: sorted(map(str, v)) if isinstance(v, frozenset) else v for name, v in vars(target).items()}


def _python_files(folder: str) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".toml")) and entry.is_file():
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
            yield from _python_files(entry.path)


def _digest(files: Iterable[str]) -> str:
    total = hashlib.sha256()
    for file in sorted(files):
        with open(file, "rb", buffering=0) as stream:
            content = stream.read()
        total.update(f"{file.removeprefix(_ROOT)} {len(content)} ".encode(errors="replace") + content)
    return total.hexdigest()


def _unchanged(files: Iterable[str]) -> bool:
    return all(os.stat(file).st_ctime_ns < tolk_mlir.IMPORTED_AT_NS for file in files)


@cache
def _our_files() -> list[str]:
    return list(_python_files(_ROOT))


def sources_are_current() -> bool:
    try:
        return _unchanged(_our_files())
    except OSError:
        return False


def _remembered_digest(files: list[str], note: Path) -> str:
    """Reading our sources would be a third of a cache hit, so their digest is kept while they stand."""
    states = [(state.st_ino, state.st_size, state.st_ctime_ns) for state in map(os.stat, files)]
    stamp = hashlib.sha256(marshal.dumps((files, states), 2)).hexdigest().encode()
    with suppress(OSError):
        content = note.read_bytes()
        if content.startswith(stamp) and len(content) == 2 * len(stamp):
            return content.removeprefix(stamp).decode(errors="replace")
    digest = _digest(files)
    with suppress(OSError):
        if _unchanged(files):
            replace_file(note, stamp + digest.encode())
    return digest


@cache
def compiler_identity() -> str:
    # A library is known by when it was installed: asking for its version takes longer than a cache hit.
    origins = [spec.origin for spec in map(find_spec, _LIBRARIES) if spec and spec.origin]
    installed = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, origins)]
    note = Path(cache_from_source(__file__)).with_name("sources.digest")
    return f"{_remembered_digest(_our_files(), note)} {installed} {sys.version}"


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _files_behind(kind: Callable[..., object]) -> set[str]:
    """What a class might run: its whole package or folder, and every loaded module that was not installed."""
    package = sys.modules[kind.__module__.partition(".")[0]]
    files = {file for folder in getattr(package, "__path__", ()) for file in _python_files(folder)}
    if not files:
        files = {str(package.__file__), *map(str, Path(str(package.__file__)).parent.glob("*.py"))}
    installed = (
        _ROOT + os.sep,
        os.path.dirname(os.__file__),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return files | {
        file
        for file in loaded
        if isinstance(file, str) and os.path.isabs(file) and not file.startswith(installed)
    }


def pass_identity(instance: ModulePass) -> str | None:
    """None where files and options do not tell all that the pass does, so that its results cannot be cached.

    That is so for a class made in a function or at a prompt, and for one that holds more than plain values.
    """
    state = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)} | vars(
        instance
    )
    code = code_identity(type(instance)) if _is_plain(tuple(state.values())) else None
    # An option may name a file that the pass reads, as that of `apply-pdl` does.
    values = (item for value in state.values() for item in (value if isinstance(value, tuple) else (value,)))
    try:
        return (
            code
            and f"{code} {state} {_digest(v for v in values if isinstance(v, str) and os.path.isfile(v))}"
        )
    except OSError:
        return None


def code_identity(kind: Callable[..., object]) -> str | None:
    """That of a class or a function, or None if no unchanged file holds it."""
    if "<locals>" in kind.__qualname__:
        return None
    name = f"{kind.__module__}.{kind.__qualname__}"
    if kind.__module__.partition(".")[0] in ("tolk_mlir", *_LIBRARIES):
        return name
    try:
        files = _files_behind(kind)
        return f"{name} {_digest(files)}" if _unchanged(files) else None
    except (OSError, KeyError, AttributeError):
        return None
