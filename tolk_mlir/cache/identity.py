"""The identity of the code that compiles: our sources, the libraries under them, and the loaded plugins.

A file on disk stands for the code in memory only if it has not changed since `tolk_mlir` was imported. Where
one has, nothing is stored, or old code's results would be filed under the new code's name.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import cache_from_source, find_spec
from pathlib import Path

import tolk_mlir
from tolk_mlir.support.files import replace_files
from tolk_mlir.targets import Target

_ROOT = os.path.dirname(tolk_mlir.__file__)
_LIBRARIES = ("xdsl", "llvmlite", "numpy", "ml_dtypes")

PLUGIN_TEXTS: dict[str, str] = {}
"""By module name, the text of each file that `plugins.load` has run, as it may have patched the compiler."""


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
            replace_files({str(note): stamp + digest.encode()})
    return digest


@cache
def _installation() -> str:
    # A library is known by when it was installed: asking for its version takes longer than a cache hit.
    origins = [spec.origin for spec in map(find_spec, _LIBRARIES) if spec and spec.origin]
    installed = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, origins)]
    note = Path(cache_from_source(__file__)).with_name("sources.digest")
    return f"{_remembered_digest(_our_files(), note)} {installed} {sys.version}"


def compiler_identity() -> str:
    return digest_of(_installation(), PLUGIN_TEXTS)
