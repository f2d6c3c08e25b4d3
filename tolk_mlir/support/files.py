"""Writing a user's files whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from uuid import uuid4


def replace_files(contents: Mapping[str, bytes | bytearray]) -> None:
    """All are written before any is replaced. Raises `OSError`, whose `filename` is the one at fault.

    A file keeps its mode and a link stays a link; a device or a pipe is just written.
    """
    partials: dict[str, Path] = {}
    try:
        for path, content in contents.items():
            if not is_plain_file(path):
                with open(path, "wb") as stream:
                    stream.write(content)
                continue
            partials[path] = partial = Path(os.path.realpath(path)).with_name(f".tolk-{uuid4().hex}")
            partial.write_bytes(content)
            if os.path.exists(path):
                shutil.copymode(path, partial)
        for path, partial in partials.items():
            partial.replace(os.path.realpath(path))
    except OSError as error:
        error.filename = path
        raise
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


def is_plain_file(path: str) -> bool:
    """Whether it is one, or would be once written."""
    return os.path.isfile(path) if os.path.exists(path) else bool(os.path.basename(path))
