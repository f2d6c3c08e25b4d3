"""A program in one file, constants and all.

The file is an uncompressed zip archive, so every part has a checksum. `program.json` holds the format's
version and the program (`artifact.serial`), and `constants/N` the bytes of buffer `N`. It holds machine code:
load only a file that you would run as a program.
"""

from __future__ import annotations

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from tolk_mlir.artifact.program import Program, Storage
from tolk_mlir.artifact.serial import program_from_json, program_to_json
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, Unsupported

FORMAT_VERSION = 1
"""It goes up with any change to the records or the kernel ABI of `artifact.program`, or to
`artifact.support`.
"""

_HEAD = "program.json"


def pack(program: Program) -> bytes:
    """The same program always gives the same bytes."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        head = {"version": FORMAT_VERSION, "program": program_to_json(program)}
        archive.writestr(zipfile.ZipInfo(_HEAD), json.dumps(head))
        for number, buffer in enumerate(program.buffers):
            if buffer.storage is Storage.CONSTANT:
                archive.writestr(
                    zipfile.ZipInfo(f"constants/{number}"), program.constants[buffer.name].tobytes()
                )
    return stream.getvalue()


def read_program(path: Path | io.BytesIO) -> Program:
    """Raises `CauseAt` for a file that is missing, damaged, or of another version."""
    try:
        with zipfile.ZipFile(path) as archive:
            head = json.loads(archive.read(_HEAD))
            if head["version"] != FORMAT_VERSION:
                detail = f"{path} has format version {head['version']}, not {FORMAT_VERSION}: export it again"
                raise CauseAt(Phase.IMPORT, Unsupported("format_version", detail))
            constants: dict[str, Any] = {}
            program = program_from_json(head["program"], constants)
            for number, buffer in enumerate(program.buffers):
                if buffer.storage is Storage.CONSTANT:
                    flat = np.frombuffer(archive.read(f"constants/{number}"), buffer.dtype.numpy)
                    constants[buffer.name] = flat.reshape([int(extent) for extent in buffer.shape])
            return program
    except OSError as error:
        detail = f"cannot read {path}: {error.strerror}"
    except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, TypeError, ValueError) as error:
        detail = f"{path} is not a saved program, or is damaged: {error}"
    raise CauseAt(Phase.IMPORT, InvalidInput("file", detail))
