"""Calling a segment.

It is compiled at its first call, when the sizes and the weights are there. What the import assumed of the
sizes is checked for each new set of them, and one that does not fit gets a program of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx import Node

from tolk_mlir import settings
from tolk_mlir.driver.devices import gpu_index
from tolk_mlir.frontends.torch import nodes, stored
from tolk_mlir.frontends.torch.segment import Build, Fold, Segment
from tolk_mlir.frontends.torch.sizes import Numbers
from tolk_mlir.frontends.torch.tensors import Layout, borrowed, to_numpy, to_tensor
from tolk_mlir.outcome import public_errors
from tolk_mlir.support.forks import compiling

if TYPE_CHECKING:
    from tolk_mlir.driver import Lowered

_REMEMBERED_SIZES = 4096
Tensors = dict[Node, Any]


class Run(NamedTuple):
    """`run.lowered.profile(*run.arguments)` times its kernels."""

    lowered: Lowered
    arguments: list[Any]


_RECORDINGS: list[list[Run]] = []


@contextmanager
def record() -> Iterator[list[Run]]:
    """Collects every program that runs meanwhile, on any thread, as autograd has threads of its own."""
    runs: list[Run] = []
    _RECORDINGS.append(runs)
    try:
        yield runs
    finally:
        _RECORDINGS[:] = [other for other in _RECORDINGS if other is not runs]


class Caller:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._variants: list[_Variant] = []
        self._chosen: dict[tuple[Any, ...], _Variant] = {}

    def __call__(self, tensors: Tensors, numbers: Numbers) -> None:
        key = tuple(numbers.values())
        variant = self._chosen.get(key)
        if variant is None or variant.shaping is not settings.shaping(variant.gpu):
            variant = next((each for each in self._variants if each.admits(numbers)), None)
            if variant is None:
                self._variants.append(variant := _Variant(self._segment, numbers))
            if len(self._chosen) >= _REMEMBERED_SIZES:
                self._chosen = {}
            self._chosen[key] = variant
        variant.run(tensors, numbers)


class _Variant:
    @public_errors()
    @compiling()
    def __init__(self, segment: Segment, numbers: Numbers) -> None:
        used = [*segment.inputs, *segment.body, *segment.results]
        places = {tensor.device for node in used for tensor in nodes.tensors_of(node)}
        self._segment, self._place = segment, max(places, key=lambda place: place.type != "cpu")
        self._device = segment.options.device or (str(self._place) if self._place.type == "cuda" else "cpu")
        self.gpu = gpu_index(self._device)
        self.shaping = settings.shaping(self.gpu)
        self._lowered: Lowered | None = None
        key = stored.key_of(segment, self._device)
        if not key or not (build := stored.load(key, segment, self._device)):
            build, compiled = self._compile(numbers)
            self._lowered = compiled[-1]
            if key and all(each.is_cached for each in compiled):
                stored.store(key, build)
        self._main, self._layouts, self._feeds, folds, orders, self._sizes = build
        self._folded = list(map(_Folded, folds))
        self._results = [
            (node, order, None if len(places) == 1 else nodes.example_of(node).device)
            for node, order in zip(segment.results, orders, strict=True)
        ]
        lasting = filter(nodes.is_static, segment.weights.intersection(segment.inputs) | segment.written)
        on_host = {node for node in lasting if nodes.example_of(node).device.type == "cpu"}
        self._inputs = [
            (node, _Borrower(each) if node in on_host else each.pack) for node, each in self._layouts.items()
        ]

    @public_errors()
    @compiling()
    def _compile(self, numbers: Numbers) -> tuple[Build, list[Lowered]]:
        from tolk_mlir.frontends.torch.building import build

        return build(self._segment, numbers, self._device)

    def admits(self, numbers: Numbers) -> bool:
        return self.shaping is settings.shaping(self.gpu) and (not self._sizes or self._sizes.admits(numbers))

    def _fed(self, numbers: Numbers) -> list[Any]:
        count = self._feeds.count(None)
        if not count:
            return [feed(numbers) for feed in self._feeds if feed]
        # Two to a row, as a GPU wants each argument aligned to 16 bytes.
        seeds = iter(torch.randint(-(2**63), 2**63 - 1, (count, 2), device=self._place)[:, 0])
        return [feed(numbers) if feed else Layout().pack(next(seeds)) for feed in self._feeds]

    def run(self, tensors: Tensors, numbers: Numbers) -> None:
        arguments = [pack(tensors[node]) for node, pack in self._inputs]
        if self._feeds:
            arguments += self._fed(numbers)
        for folded in self._folded:
            arguments += folded.arrays(tensors)
        for runs in _RECORDINGS:
            owned = [layout.pack(tensors[node]) for node, layout in self._layouts.items()]
            # A stored build has no IR to show.
            self._lowered = self._lowered or self._compile(numbers)[1][-1]
            runs.append(Run(self._lowered, owned + arguments[len(owned) :]))
        for (node, order, place), array in zip(self._results, self._main.run(*arguments), strict=True):
            tensor = to_tensor(array, order)
            tensors[node] = (
                tensor if tensor.device == (place or self._place) else tensor.to(place or self._place)
            )


class _Borrower:
    """Packs a weight or a cache. Dynamo guards its layout, so while its address stays, so does the array."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._latest: tuple[int, Any] = (-1, None)

    def __call__(self, tensor: torch.Tensor) -> Any:
        address, array = self._latest
        if tensor.data_ptr() != address:
            array = self._layout.pack(tensor)
            if array.ctypes.data == tensor.data_ptr():
                self._latest = tensor.data_ptr(), borrowed(array)
        return array


class _Made(NamedTuple):
    arrays: Sequence[Any]
    state: list[Any]
    samples: list[Any]
    """Views of a few elements of each weight."""
    seen: list[bytes]
    watchers: list[Any]


def _sample(weight: torch.Tensor) -> Any:
    return borrowed(to_numpy(weight.detach()))[(*(slice(None, None, n // 3 + 1) for n in weight.shape), ...)]


class _Folded:
    """What depends on the weights alone, for each module that shares the graph. It dies with them.

    PyTorch does not count every write: not those through `.data`, by a fused optimizer, or to a batch norm's
    statistics. They change nearly every element, so a few are compared too.
    """

    def __init__(self, fold: Fold) -> None:
        self._sources, self._programs = fold
        self._made: dict[tuple[int, ...], _Made] = {}

    def arrays(self, tensors: Tensors) -> Sequence[Any]:
        weights = [tensors[node] for node in self._sources]
        key = tuple(map(id, weights))
        state = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
        made = self._made.get(key)
        if made is None or made.state != state or made.seen != [each.tobytes() for each in made.samples]:
            given = list(map(Layout.pack, self._sources.values(), weights))
            arrays = [
                array
                for program, places in self._programs
                for array in program.run(*(given[n] for n in places))
            ]
            samples = [_sample(weight) for weight in weights if weight.is_cpu and not weight.is_neg()]
            # A new storage may get the address of the old one.
            owners = [*weights, *(weight.untyped_storage() for weight in weights)]
            watchers = [weakref.ref(owner, lambda _: self._made.pop(key, None)) for owner in owners]
            made = self._made[key] = _Made(arrays, state, samples, [s.tobytes() for s in samples], watchers)
        return made.arrays
