"""What the tools write. A file is replaced whole or not at all, and never by a slip of the command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.driver.text import print_module, write_files
from tolk_mlir.driver.weights import WeightsFile, free_name
from tolk_mlir.support.files import is_plain_file
from tolk_mlir.tools.source import refuse


def require_apart(outputs: Mapping[str, str | None], inputs: Iterable[str | None]) -> None:
    """Refuses an output, given by its option, that would replace an input or another output."""
    taken = {os.path.realpath(path): "an input" for path in inputs if path and path != "-"}
    for option, path in outputs.items():
        if path and path != "-" and is_plain_file(path):
            if (place := os.path.realpath(path)) in taken:
                raise refuse(f"{option} would replace {path}, which is {taken[place]}")
            taken[place] = f"the output of {option}"


def write_output(path: str, content: bytes) -> None:
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
    else:
        write_files({path: content})


def make_folder(path: str) -> str:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise refuse(f"cannot make the folder {path}: {error.strerror}") from None
    return path


def weights_beside(path: str) -> WeightsFile:
    """For text that goes to `path`. It has no name unless that is a plain file."""
    file = Path(path)
    is_file = path != "-" and is_plain_file(path) and not file.is_symlink()
    return WeightsFile(free_name(file.parent, file.name, replaced=file.name) if is_file else "")


def write_text(path: str, text: str, weights: WeightsFile) -> None:
    content = text.encode(errors="replace")
    if weights.name and weights.arrays:
        write_files({str(Path(path).with_name(weights.name)): weights.content(), path: content})
    else:
        write_output(path, content)


def write_module(path: str, module: ModuleOp, heading: str = "", **printing: bool) -> None:
    weights = weights_beside(path)
    with weights.aside(module) if weights.name else nullcontext():
        write_text(path, heading + print_module(module, **printing), weights)
