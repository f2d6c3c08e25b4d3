"""Check a call's arrays against a program's inputs. Refusals are `CauseAt(PREFLIGHT, InvalidInput)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tolk_mlir.algebra.index import Call
from tolk_mlir.artifact.program import Buffer, Requirement
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase


def refuse(check: str, detail: str) -> CauseAt:
    return CauseAt(Phase.PREFLIGHT, InvalidInput(check, detail))


def check_dtypes(name: str, inputs: Sequence[Buffer], arrays: Sequence[Any]) -> None:
    if len(arrays) != len(inputs):
        raise refuse("arity", f"{name} takes {len(inputs)} arrays, not {len(arrays)}")
    for buffer, array in zip(inputs, arrays, strict=True):
        if array.dtype != buffer.dtype.numpy and array.dtype.newbyteorder("=") != buffer.dtype.numpy:
            raise refuse("dtype", f"{buffer.name} must have dtype {buffer.dtype.numpy}, not {array.dtype}")


def bind_symbols(
    inputs: Sequence[Buffer], shapes: Sequence[tuple[int, ...]], requirements: Sequence[Requirement]
) -> dict[str, int]:
    symbols: dict[str, int] = {}
    for buffer, shape in zip(inputs, shapes, strict=True):
        if len(shape) != len(buffer.shape):
            raise refuse("shape", f"{buffer.name} must have shape {buffer.shape}, not {shape}")
        for extent, size in zip(buffer.shape, shape, strict=True):
            if extent.atom is not None and not isinstance(extent.atom, Call):
                symbols.setdefault(extent.atom, size)
    for buffer, shape in zip(inputs, shapes, strict=True):
        if tuple(extent.evaluate(symbols) for extent in buffer.shape) != shape:
            names = sorted({name for extent in buffer.shape for name in extent.variables})
            given = "".join(f", with {name} = {symbols[name]}" for name in names)
            raise refuse("shape", f"{buffer.name} must have shape {buffer.shape}{given}, not {shape}")
    for requirement in requirements:
        if requirement.value.evaluate(symbols) < 0:
            given = ", ".join(f"{name} = {symbols[name]}" for name in sorted(requirement.value.variables))
            raise refuse("requirement", f"{requirement.message} ({given})" if given else requirement.message)
    return symbols
