"""Writing a user's file whole or not at all."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from uuid import uuid4


def replace_file(path: str | os.PathLike[str], content: bytes | bytearray) -> None:
    """A file keeps its mode and a link stays a link; a device or a pipe is just written. Raises `OSError`."""
    file = Path(path)
    if file.exists() and not file.is_file():
        file.write_bytes(content)
        return
    file = file.resolve()
    partial = file.with_name(f".tolk-{uuid4().hex}")
    try:
        partial.write_bytes(content)
        if file.exists():
            shutil.copymode(file, partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
