"""What the tables hold, as JSON. An entry names the input's constants by digest, and so holds no weights."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.artifact.program import Program, Storage
from tolk_mlir.artifact.report import SearchReport
from tolk_mlir.artifact.serial import program_from_json, program_to_json
from tolk_mlir.dialects.attributes import Blob, BlobAttr
from tolk_mlir.dialects.functions import DenseBase
from tolk_mlir.support.location import Location
from tolk_mlir.support.remarks import Remark

LARGEST_NEW_CONSTANT = 64 << 10
"""What passes made may be a weight in another form, so a result with a larger constant is not stored."""

Places = Callable[[], Sequence[Location | None]]
"""Gives the location of each op of the input."""


class Codec:
    """Writes and reads the entries of one input."""

    def __init__(self, blobs: Mapping[str, Blob], places: Places) -> None:
        self._blobs, self._places = blobs, places
        self._by_address = {(blob.bytes.ctypes.data, blob.bytes.size): blob for blob in blobs.values()}

    def _write_blob(self, blob: Blob) -> dict[str, str] | None:
        blob = self._by_address.get((blob.bytes.ctypes.data, blob.bytes.size), blob)
        if blob.digest in self._blobs:
            return {"digest": blob.digest}
        return (
            {"bytes": base64.b64encode(blob.bytes.data).decode()}
            if blob.bytes.size <= LARGEST_NEW_CONSTANT
            else None
        )

    def _read_blob(self, data: dict[str, str]) -> Blob:
        if "digest" in data:
            return self._blobs[data["digest"]]
        return Blob(np.frombuffer(base64.b64decode(data["bytes"]), np.uint8))

    def _write_remarks(self, remarks: Sequence[Remark]) -> list[Any]:
        """A key ignores where the input stands in its file, so a location is kept as the number of an op."""
        numbers = {place: number for number, place in enumerate(self._places() if remarks else ()) if place}
        return [(origin, message, place and numbers.get(place, place)) for origin, message, place in remarks]

    def _read_remarks(self, data: list[Any]) -> list[Remark]:
        places = self._places() if data else ()
        return [
            Remark(origin, message, places[place] if isinstance(place, int) else place and Location(*place))
            for origin, message, place in data
        ]

    def write_program(
        self, program: Program, remarks: Sequence[Remark], reports: Sequence[SearchReport]
    ) -> bytes | None:
        constants = {name: self._write_blob(Blob(array)) for name, array in program.constants.items()}
        if None in constants.values():
            return None
        return json.dumps(
            [
                program_to_json(program),
                constants,
                self._write_remarks(remarks),
                [report.to_json() for report in reports],
            ]
        ).encode()

    def read_program(self, payload: bytes) -> tuple[Program, list[Remark], list[SearchReport]]:
        data, stored, remarks, reports = json.loads(payload)
        constants: dict[str, Any] = {}
        program = program_from_json(data, constants)
        for buffer in program.buffers:
            if buffer.storage is Storage.CONSTANT:
                flat = self._read_blob(stored[buffer.name]).bytes.view(buffer.dtype.numpy)
                constants[buffer.name] = flat.reshape([int(extent) for extent in buffer.shape])
        return program, self._read_remarks(remarks), list(map(SearchReport.replay, reports))

    def write_module(
        self, module: ModuleOp, remarks: Sequence[Remark], write: Callable[[ModuleOp], str]
    ) -> bytes | None:
        dense = {op: op.contents for op in module.walk() if isinstance(op, DenseBase)}
        constants = [self._write_blob(contents.data) for contents in dense.values()]
        if None in constants:
            return None
        for op in dense:
            op.contents = BlobAttr.new(Blob(np.empty(0, np.uint8)))
        text = write(module)
        for op, contents in dense.items():
            op.contents = contents
        return json.dumps([text, constants, self._write_remarks(remarks)]).encode()

    def read_module(self, payload: bytes, read: Callable[[str], ModuleOp]) -> tuple[ModuleOp, list[Remark]]:
        text, constants, remarks = json.loads(payload)
        module = read(text)
        for op, data in zip(
            [op for op in module.walk() if isinstance(op, DenseBase)], constants, strict=True
        ):
            op.contents = BlobAttr.new(self._read_blob(data))
        return module, self._read_remarks(remarks)
