"""How the caller's arrays become arguments of the graph.

A dense array is an argument as it is, and so is any other that the runtime will copy. A transposed dense
array is passed as its base and permuted in the graph, unless the program is for others to call. Arrays that
share memory, when one of them is written to, are passed as the one stretch of memory that holds them all, and
each is a view of that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.dialects.tolk import coordinates
from tolk_mlir.frontends.numpy.capture import Node
from tolk_mlir.frontends.numpy.trace import Trace
from tolk_mlir.frontends.numpy.tracer import Tracer, require_plain
from tolk_mlir.ops import movement
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.values import Value, dtype_of, shape_of
from tolk_mlir.outcome import InvalidInput, Phase, raise_cause
from tolk_mlir.runtime.cuda.dlpack import describe

HOST = 1
"""DLPack's code for the memory of the CPU."""
Group = tuple[tuple[int, int, tuple[int, ...]], ...]
"""Arrays that overlap: the number, the offset from the lowest byte of any, and the strides of each."""


class Source(NamedTuple):
    """An argument of the graph, and the caller's arrays that it stands for."""

    owner: Tracer
    argument: Value
    members: tuple[int, ...]


class Description(NamedTuple):
    """What an array that offers nothing but DLPack does not say itself."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def transposition(array: Any) -> tuple[int, ...] | None:
    """The order of axes that makes this array dense, if it is not so already and there is one."""
    if array.flags.c_contiguous:
        return None
    order = tuple(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
    return order if array.transpose(order).flags.c_contiguous else None


def overlaps(arrays: Sequence[Any], written: frozenset[int]) -> tuple[Group, ...]:
    """The groups of arrays that share memory with one that is written to."""
    bases = [array if array.base is None else array.base for array in arrays]
    if len(set(map(id, bases))) == len(bases) and all(
        type(b) is np.ndarray and b.base is None for b in bases
    ):
        return ()
    groups = {number: {number} for number in range(len(arrays))}
    for first, second in combinations(groups, 2):
        if (first in written or second in written) and np.shares_memory(arrays[first], arrays[second]):
            merged = groups[first] | groups[second]
            groups.update(dict.fromkeys(merged, merged))
    found = []
    for members in sorted({tuple(sorted(group)) for group in groups.values() if len(group) > 1}):
        low = min(byte_bounds(arrays[number])[0] for number in members)
        found.append(tuple((n, arrays[n].ctypes.data - low, arrays[n].strides) for n in members))
    return tuple(found)


def span(*arrays: Any) -> Any:
    """A flat array over the memory from the lowest element of these to the highest."""
    bounds = [byte_bounds(array) for array in arrays]
    low, high = min(low for low, _ in bounds), max(high for _, high in bounds)
    first = arrays[[low for low, _ in bounds].index(low)]
    start = first[(*(slice(None, None, -1 if stride < 0 else 1) for stride in first.strides), ...)]
    flat = as_strided(start, [(high - low) // first.itemsize], [first.itemsize])
    # The lowest may be a read-only view of what another of them writes.
    interface = flat.__array_interface__ | {"data": (low, not any(a.flags.writeable for a in arrays))}
    return np.asarray(type("Span", (), {"__array_interface__": interface, "arrays": arrays})()).view(
        first.dtype
    )


class Arrays:
    """The arrays of one trace."""

    def __init__(
        self, trace: Trace, nodes: Sequence[Node], dynamic: Mapping[Node, Mapping[int, str]], permute: bool
    ) -> None:
        self.permute, self.any_transposed = permute, False
        self.trace, self.nodes, self.sources = trace, nodes, list[Source]()
        self.variables = [self._on_host(node) for node in nodes]
        self.items = [trace.recipe.evaluate(variable) for variable in self.variables]
        self.shapes = [self._checked_shape(n, dynamic.get(node, {})) for n, node in enumerate(nodes)]

    def _on_host(self, node: Node) -> str:
        """The variable that holds the array as NumPy's, unless it is on a device."""
        recipe, item, variable = self.trace.recipe, node.item, node.variable
        if isinstance(item, np.ndarray):
            require_plain(item, node.label)
            self.trace.has_swapped |= not item.dtype.isnative
        recipe.check(f"type({variable}) is {recipe.constant(type(item))}", variable)
        if isinstance(item, np.memmap):
            variable = recipe.bind(f"np.asarray({variable})")
        elif type(item) is not np.ndarray:
            recipe.check_value(recipe.bind(f"{variable}.__dlpack_device__()"), item.__dlpack_device__())
            if item.__dlpack_device__()[0] == HOST:
                variable = recipe.bind(f"np.from_dlpack({variable})")
        return variable

    def _checked_shape(self, number: int, symbols: Mapping[int, str]) -> tuple[Index, ...]:
        trace, recipe = self.trace, self.trace.recipe
        variable, item, label = self.variables[number], self.items[number], self.nodes[number].label
        if not hasattr(item, "shape") or not hasattr(item, "dtype"):
            variable = recipe.bind(
                f"{recipe.constant(Description._make)}({recipe.constant(describe)}({variable}))"
            )
            item = recipe.evaluate(variable)
        recipe.check(f"{variable}.dtype == {recipe.constant(item.dtype)}", variable)
        sizes: list[Any] = list(item.shape)
        for axis, symbol in symbols.items():
            if not -len(sizes) <= axis < len(sizes):
                detail = f"dynamic= names axis {axis} of {label}, which has {len(sizes)} dimensions"
                raise_cause(Phase.IMPORT, InvalidInput("dynamic", detail))
            if symbol not in trace.symbols:
                trace.symbols[symbol] = recipe.bind(f"{variable}.shape[{axis}]", item.shape[axis])
            if trace.examples.setdefault(symbol, item.shape[axis]) != item.shape[axis]:
                detail = (
                    f"{symbol} is {trace.examples[symbol]}, but axis {axis} of {label} has {item.shape[axis]}"
                )
                raise_cause(Phase.PREFLIGHT, InvalidInput("shape", detail))
            sizes[axis] = symbol
        expected = "".join(
            f"{trace.symbols[size] if isinstance(size, str) else int(size)}, " for size in sizes
        )
        recipe.check(f"{variable}.shape == ({expected})", variable)
        return shape_of(sizes)

    def tracers(self, groups: Sequence[tuple[Sequence[int], Group]]) -> list[Tracer]:
        found: dict[int, Tracer] = {}
        grouped = {number: (members, group) for members, group in groups for number in members}
        for number in range(len(self.nodes)):
            if number not in grouped:
                found[number] = self._single(number, (number,))
            elif number not in found:
                found |= self._shared(*grouped[number])
        return [found[number] for number in range(len(self.nodes))]

    def _owner(self, members: Sequence[int], shape: Sequence[Index], python: str) -> Tracer:
        node, item = self.nodes[members[0]], self.items[members[0]]
        dtype = item.dtype if type(item) is np.ndarray else describe(item)[0]
        argument = self.trace.add_input(node.label, Tensor(dtype_of(dtype), tuple(shape)), python)
        if any(self.nodes[number].is_argument for number in members):
            self.trace.required.add(argument.ssa)
        else:
            self.trace.captured[argument.ssa] = node.path
        self.sources.append(Source(Tracer(argument), argument, tuple(members)))
        return self.sources[-1].owner

    def _single(self, number: int, members: Sequence[int]) -> Tracer:
        variable, item, shape = self.variables[number], self.items[number], self.shapes[number]
        if type(item) is not np.ndarray:
            return self._owner(members, shape, variable)
        recipe, order = self.trace.recipe, transposition(item)
        if item.ndim > 1:
            recipe.check(f"{recipe.constant(transposition)}({variable}) == {order}", variable)
        self.any_transposed |= order is not None
        if order is None or not self.permute:
            tracer = self._owner(members, shape, variable)
            if not item.flags.c_contiguous:
                tracer.given_strides = item.strides
                tracer.ordered = sorted(map(abs, item.strides), reverse=True) == list(map(abs, item.strides))
        else:
            base = self._owner(members, [shape[axis] for axis in order], f"{variable}.transpose({order})")
            tracer = base.view_by(partial(movement.permute, order=movement.inverse(order)), ordered=False)
        tracer.writeable = any(self.items[member].flags.writeable for member in members)
        return tracer

    def _shared(self, members: Sequence[int], group: Group) -> dict[int, Tracer]:
        items, recipe = [self.items[number] for number in members], self.trace.recipe
        width = items[0].itemsize
        steps = [step for _, offset, strides in group for step in (offset, *strides)]
        if any(item.dtype != items[0].dtype for item in items) or any(step % width for step in steps):
            names = " and ".join(self.nodes[number].label for number in members)
            refuse("overlap", f"{names} share memory as different types, and one is written to: pass a copy")
        if len({(*entry[1:], self.shapes[n]) for entry, n in zip(group, members, strict=True)}) == 1:
            return dict.fromkeys(members, self._single(members[0], members))
        for number, item in zip(members, items, strict=True):
            recipe.check(f"{self.variables[number]}.shape == {item.shape}")
        python = f"{recipe.constant(span)}({', '.join(self.variables[number] for number in members)})"
        owner, found = self._owner(members, shape_of(span(*items).shape), python), {}
        for number, item, (_, offset, strides) in zip(members, items, group, strict=True):
            place = sum(
                map(Index.__mul__, coordinates(item.ndim), (s // width for s in strides)),
                Index.of(offset // width),
            )
            derive = partial(movement.reindex, shape=item.shape, position=[place])
            found[number] = owner.view_by(derive, ordered=item.flags.c_contiguous)
            found[number].writeable = item.flags.writeable
        return found

    def check_layouts(self) -> None:
        recipe = self.trace.recipe
        for variable, item in zip(self.variables, self.items, strict=True):
            if type(item) is np.ndarray:
                dense = item.flags.c_contiguous
                recipe.check(
                    f"{variable}.flags.c_contiguous" if dense else f"{variable}.strides == {item.strides}"
                )

    def check_overlaps(self, written: set[int]) -> list[tuple[list[int], Group]]:
        """Have later calls overlap as this one does, and return how that is."""
        numbers = [n for n, item in enumerate(self.items) if type(item) is np.ndarray]
        marked, recipe = frozenset(at for at, n in enumerate(numbers) if n in written), self.trace.recipe
        for first, second in combinations(sorted(set(range(len(self.items))) - set(numbers)), 2):
            if first in written or second in written:
                if self.items[first] is self.items[second]:
                    refuse(
                        "overlap", f"{self.nodes[first].label} is passed twice and written to: pass a copy"
                    )
                recipe.check(f"{self.variables[first]} is not {self.variables[second]}")
        if not marked or len(numbers) < 2:
            return []
        groups = overlaps([self.items[number] for number in numbers], marked)
        listed = ", ".join(self.variables[number] for number in numbers)
        recipe.check(f"{recipe.constant(overlaps)}(({listed}), {recipe.constant(marked)}) == {groups}")
        return [([numbers[entry[0]] for entry in group], group) for group in groups]
