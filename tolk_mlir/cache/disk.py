"""A folder of checksummed entries that many processes may share.

Readers take no lock: an entry is renamed into place whole, and one that fails its checksum is a miss. Writers
take turns, so that the bound on the size holds. Trouble with the disk costs one warning, and never a result.

    programs-<key>    SHA-256 of the name and the payload, then the payload; its mtime is its last use
    tolk.size         never less than the bytes in the entries, so that most writes need not list the folder
    tolk.partial      the entry being written; a killed writer's is overwritten by the next
    tolk.lock

The folder may hold a user's files too, so these names are no plain words.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import stat
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from tolk_mlir import settings
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase

_ENTRY = re.compile(r"([a-z]+)-[0-9a-f]{64}")
_LEDGER, _PARTIAL, _LOCK = "tolk.size", "tolk.partial", "tolk.lock"
_DIGEST_BYTES = 32
_LEDGER_BYTES = 20
_LOCK_SECONDS = 5
_WARNED: set[Path] = set()


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _touch(path: Path) -> None:
    # The file system's own clock ticks too slowly to order uses.
    now = time.time_ns()
    os.utime(path, ns=(now, now))


class Disk:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        """A limit of 0 is no bound."""

    def _warn(self, error: OSError) -> None:
        if self.folder not in _WARNED:
            _WARNED.add(self.folder)
            warnings.warn(f"the cache in {self.folder} cannot be used: {error}", RuntimeWarning, stacklevel=3)

    def _require_private(self) -> None:
        """Entries are code that we run, so nobody else may be able to put one here."""
        status = self.folder.stat()
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or status.st_uid not in (0, os.geteuid()):
            raise PermissionError("other users can write to it")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # The filelock package stops other threads during a fork, which is waiting for their compiles.
        deadline = time.monotonic() + _LOCK_SECONDS
        with open(self.folder / _LOCK, "ab") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise TimeoutError("another process holds its lock") from None
                    time.sleep(0.01)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)

    def get(self, name: str) -> bytes | None:
        try:
            self._require_private()
            content = (self.folder / name).read_bytes()
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                self._warn(error)
            return None
        payload = content[_DIGEST_BYTES:]
        if content[:_DIGEST_BYTES] != _checksum(name, payload):
            return None
        with suppress(OSError):
            _touch(self.folder / name)
        return payload

    def put(self, name: str, payload: bytes) -> None:
        content, partial = _checksum(name, payload) + payload, self.folder / _PARTIAL
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._require_private()
            with self._locked():
                try:
                    partial.unlink(missing_ok=True)
                    if self._reserve(len(content)):
                        partial.write_bytes(content)
                        _touch(partial)
                        partial.replace(self.folder / name)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            self._warn(error)

    def _reserve(self, size: int) -> bool:
        """Evicts until `size` more bytes fit, and counts them. False if they never would."""
        ledger = self.folder / _LEDGER
        room = self.limit - _LEDGER_BYTES if self.limit else float("inf")
        fits = size <= room
        size *= fits
        try:
            used = int(ledger.read_text())
        except (FileNotFoundError, ValueError):
            used = None
        if used is None or used + size > room:
            entries = sorted(self._entries(), key=lambda entry: entry[1].st_mtime_ns, reverse=True)
            used = sum(status.st_size for _, status in entries)
            # Some slack, or a full cache would be listed at every write.
            goal = room * 0.97 if used + size > room else room
            while entries and used + size > goal:
                name, status = entries.pop()
                (self.folder / name).unlink(missing_ok=True)
                used -= status.st_size
        if room >= 0:
            ledger.write_text(str(used + size))
        return fits

    def _entries(self) -> list[tuple[str, os.stat_result]]:
        found = []
        with suppress(FileNotFoundError):
            for entry in os.scandir(self.folder):
                if _ENTRY.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        found.append((entry.name, entry.stat()))
        return found

    def _refusal(self, error: OSError) -> CauseAt:
        return CauseAt(Phase.IMPORT, InvalidInput("cache", f"cannot use the cache in {self.folder}: {error}"))

    def clear(self) -> int:
        """Removes our entries and nothing else, and returns how many there were."""
        if not self.folder.exists():
            return 0
        try:
            with self._locked():
                names = [name for name, _ in self._entries()]
                for name in (*names, _LEDGER, _PARTIAL):
                    (self.folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise self._refusal(error) from None
        return len(names)

    def describe(self) -> str:
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        try:
            entries = self._entries()
        except OSError as error:
            raise self._refusal(error) from None
        for name, status in entries:
            for table in (name.partition("-")[0], "total"):
                counts[table] += 1
                sizes[table] += status.st_size
        lines = [f"folder: {self.folder}", f"limit: {f'{self.limit} bytes' if self.limit else 'none'}"]
        lines += [
            f"{table}: {counts[table]} entries, {sizes[table]} bytes" for table in sorted({*counts, "total"})
        ]
        return "\n".join([*lines, ""])


def open_disk() -> Disk:
    """The cache in `CACHEDB`, or else in the user's cache folder."""
    folder = os.environ.get("CACHEDB") or platformdirs.user_cache_dir("tolk-mlir")
    return Disk(Path(folder), settings.CACHESIZE.value)
