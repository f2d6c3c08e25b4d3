"""Large constants in a safetensors file beside the IR, so that the text stays small enough to edit.

    %w = tolk.dense "encoder.weight" in "m.mlir.safetensors" : f32[384, 384]

The file's name has no folder in it: text cannot make us read anywhere but beside it.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import safetensors
import safetensors.numpy
from xdsl.dialects.builtin import ModuleOp, StringAttr

from tolk_mlir.dialects.attributes import Blob, BlobAttr, Stored
from tolk_mlir.dialects.functions import DenseBase, origins, tensor_of
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase

LARGEST_INLINE_BYTES = 1024
_OURS = {"generator": "tolk-mlir"}


def _refuse(detail: str, op: DenseBase) -> CauseAt:
    return CauseAt(Phase.IMPORT, InvalidInput("weights", detail), location_of(op))


def _read(folder: Path, name: str, op: DenseBase) -> dict[str, dict[str, Any]]:
    if not name:
        raise _refuse("this constant was left out when the text was printed: write it to a file with -o", op)
    path = folder / name
    try:
        if path.name != name or path.resolve().parent != folder.resolve():
            raise _refuse(f"the weights must be in a file beside the text, and {name!r} is not", op)
        if not path.is_file():
            raise _refuse(f"there is no file {str(path)!r} with the weights", op)
        # As plain bytes, since the library's NumPy loader lacks the floats of 8 bits.
        return dict(safetensors.deserialize(path.read_bytes()))
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise _refuse(f"cannot read the weights in {str(path)!r}: {error}", op) from None


def load_weights(module: ModuleOp, folder: Path) -> None:
    """Fills in each constant that names a file."""
    users: dict[str, list[tuple[DenseBase, Stored]]] = defaultdict(list)
    for op in module.walk():
        if isinstance(op, DenseBase) and (stored := op.contents.data.stored):
            users[stored.file].append((op, stored))
    for name, ops in users.items():
        entries = _read(folder, name, ops[0][0])
        for op, stored in ops:
            if stored.key not in entries:
                raise _refuse(f"there is no tensor {stored.key!r} in {name!r}", op)
            entry, tensor = entries[stored.key], tensor_of(op.result)
            dtype = entry["dtype"].lower().removeprefix("f8_")
            if (dtype, tuple(entry["shape"])) != (tensor.dtype.value, tensor.shape):
                raise _refuse(f"{stored.key!r} in {name!r} is {dtype}{entry['shape']}, not {tensor}", op)
            op.contents = BlobAttr.new(Blob(np.frombuffer(entry["data"], np.uint8), stored))


class WeightsFile:
    """Takes the large constants of modules about to be printed. With no name, they are just left out."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.arrays: dict[str, npt.NDArray[Any]] = {}

    def take(self, module: ModuleOp) -> None:
        for op in module.walk():
            if isinstance(op, DenseBase) and is_weight(op):
                key = stem = _key_of(op)
                while (
                    key in self.arrays
                    and self.arrays[key].__array_interface__ != op.array.__array_interface__
                ):
                    key = f"{stem}.{len(self.arrays)}" if key == stem else f"{key}_"
                self.arrays[key] = op.array
                op.contents = BlobAttr.new(Blob(op.array, Stored(key, self.name)))

    @contextmanager
    def aside(self, module: ModuleOp) -> Iterator[None]:
        """Takes them only for so long, and leaves the module as it was."""
        contents = {op: op.contents for op in module.walk() if isinstance(op, DenseBase)}
        self.take(module)
        try:
            yield
        finally:
            for op, original in contents.items():
                op.contents = original

    def content(self) -> bytes:
        return safetensors.numpy.save(self.arrays, _OURS)


def free_name(folder: Path, stem: str, replaced: str | None = None) -> str:
    """`stem.safetensors`, with a number added if writing that would lose weights.

    It would if the file is not ours, or if a text beside it names it, other than the one to be `replaced`.
    """

    def is_free(name: str) -> bool:
        if not os.path.lexists(folder / name):
            return True
        others = (path for path in folder.glob("*.mlir*") if path.suffix != ".safetensors")
        texts = (path.read_bytes() for path in others if path.name != replaced and path.is_file())
        quoted = str(StringAttr(name)).encode()
        try:
            with safetensors.safe_open(folder / name, "numpy") as file:
                return file.metadata() == _OURS and not any(quoted in text for text in texts)
        except (OSError, safetensors.SafetensorError):
            return False

    names = (f"{stem}.{number}.safetensors" if number else f"{stem}.safetensors" for number in count())
    return next(filter(is_free, names))


def is_weight(op: DenseBase) -> bool:
    return bool(op.contents.data.stored) or op.contents.data.bytes.size > LARGEST_INLINE_BYTES


def _key_of(op: DenseBase) -> str:
    if stored := op.contents.data.stored:
        return stored.key
    name = next((name for name, _ in origins(op.location) if name), op.result.name_hint or "weight")
    # The format keeps `__metadata__` for itself.
    return re.sub(r"\.dense\d*$", "", name).strip("_")
