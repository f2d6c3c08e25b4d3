"""The arguments of `tolk-run`: `.npy` files where they are given, and otherwise seeded random arrays."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from tokenize import TokenError
from typing import Any

import numpy as np
import numpy.typing as npt

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects import named, tolk
from tolk_mlir.dialects.functions import EntryOp, tensor_of
from tolk_mlir.tools.source import refuse
from tolk_mlir.tools.variant import split_assignment

Array = npt.NDArray[Any]
DEFAULT_SIZE = 64
LARGEST_INTEGER = 16


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """For a tool that imports a model and does not run it."""
    add = parser.add_argument
    add("--input", action="append", default=[], metavar="NAME=FILE.npy", help="an input that decides a shape")
    add("--size", action="append", default=[], metavar="SYMBOL=N", help="a typical size in a model")


def load_arrays(assignments: Sequence[str]) -> dict[str, Array]:
    arrays = {}
    for name, path in (split_assignment(text, "--input") for text in assignments):
        try:
            with open(path, "rb") as stream:
                array = np.lib.format.read_array(stream, allow_pickle=False)
        except (OSError, ValueError, MemoryError, TokenError) as error:
            raise refuse(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        # NumPy saves bfloat16 as two opaque bytes.
        arrays[name] = array.view(DType.BF16.numpy) if array.dtype == "V2" else array
    return arrays


def array_files(assignments: Sequence[str]) -> list[str]:
    return [split_assignment(text, "--input")[1] for text in assignments]


def saveable(array: Array) -> Array:
    """NumPy would write e5m2 under a type that it cannot read back."""
    return array.view("V1") if array.dtype == DType.E5M2.numpy else array


def parse_sizes(assignments: Sequence[str]) -> dict[str, int]:
    pairs = [split_assignment(text, "--size") for text in assignments]
    for name, text in pairs:
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise refuse(f"the size {name} must be a whole number, not {text!r}")
    return {name: int(text) for name, text in pairs}


def _require_known(names: Mapping[str, object], known: Sequence[str], what: str) -> None:
    if unknown := sorted(names.keys() - known):
        raise refuse(f"there is no {what} {unknown[0]!r}; the program has {', '.join(known) or 'none'}")


def _integer_bound(entry: EntryOp, sizes: Mapping[str, int]) -> int:
    """Any integer input may be an index, so all are kept below every dimension that is indexed."""
    extents: list[Index] = []
    for op in (entry.parent_op() or entry).walk():
        if isinstance(op, tolk.GatherOp | tolk.ScatterOp):
            extents += tensor_of(op.input if isinstance(op, tolk.GatherOp) else op.base).shape[
                : len(op.indices)
            ]
        elif isinstance(op, named.PositionBase):
            extents.append(op.extent.data)
    known = [extent.evaluate(sizes) for extent in extents if extent.variables <= sizes.keys()]
    return max(min([LARGEST_INTEGER, *known]), 1)


def make_arguments(
    entry: EntryOp, given: Mapping[str, Array], sizes: Mapping[str, int], seed: int
) -> list[Array]:
    """A symbol takes its size from `sizes`, or from a given array, or else is `DEFAULT_SIZE`."""
    tensors = dict(zip(entry.argument_names, map(tensor_of, entry.block.args), strict=True))
    _require_known(given, list(tensors), "input")
    _require_known(sizes, sorted(entry.symbols), "symbol")
    values = dict(sizes)
    for name, array in given.items():
        for extent, size in zip(tensors[name].shape, array.shape, strict=False):
            if (symbol := extent.atom) and values.setdefault(symbol, size) != size and symbol in sizes:
                raise refuse(f"--size gives {symbol} = {sizes[symbol]}, but the input {name} gives {size}")
    values = dict.fromkeys(entry.symbols, DEFAULT_SIZE) | values
    bound, arguments = _integer_bound(entry, values), []
    for position, (name, (dtype, extents)) in enumerate(tensors.items()):
        random, shape = (
            np.random.default_rng([seed, position]),
            [extent.evaluate(values) for extent in extents],
        )
        if name in given:
            # Either float of 8 bits is saved as one opaque byte.
            is_opaque = given[name].dtype == "V1" and dtype in (DType.E4M3, DType.E5M2)
            arguments.append(given[name].view(dtype.numpy) if is_opaque else given[name])
            continue
        try:
            drawn = (
                random.standard_normal(shape)
                if dtype.is_float
                else random.integers(bound if dtype.is_integer else 2, size=shape)
            )
        except ValueError as error:
            raise refuse(f"cannot make the input {name} of shape {tuple(shape)}: {error}") from None
        arguments.append(np.asarray(drawn).astype(dtype.numpy))
    return arguments
