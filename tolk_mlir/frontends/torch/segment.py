"""A run of ops that becomes one program, and the call of that program.

It is imported at its first call, when the sizes and the weights are there. What the import assumed of the
sizes is checked for each new set of them, and one that does not fit gets a program of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.algebra.formats import FORMATS, Format
from tolk_mlir.driver import Lowered, compile_module, gpu_index
from tolk_mlir.driver.devices import target_of
from tolk_mlir.driver.lowered import PipelineLike
from tolk_mlir.frontends import freezing
from tolk_mlir.frontends.quantized_weights import quantize_weights, run_encoders
from tolk_mlir.frontends.torch import nodes
from tolk_mlir.frontends.torch.importer import Importer
from tolk_mlir.frontends.torch.sizes import Numbers
from tolk_mlir.frontends.torch.tensors import Layout, borrowed, to_tensor
from tolk_mlir.ops.graph import Graph
from tolk_mlir.ops.movement import inverse, permute
from tolk_mlir.outcome import public_errors
from tolk_mlir.support.forks import compiling

_REMEMBERED_SIZES = 4096
Tensors = dict[Node, Any]


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    weights: str | None = None
    """With `freeze`, the format that the matrices of linear layers are stored in."""
    fallback: bool = False
    device: str | None = None
    pipeline: PipelineLike = None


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


@dataclass(eq=False)
class Segment:
    name: str
    options: Options
    body: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)
    weights: frozenset[Node] = frozenset()
    """The inputs that are parameters or buffers, and are not written."""
    frozen: bool = False
    _variants: list[_Variant] = field(default_factory=list)
    _chosen: dict[tuple[Any, ...], _Variant] = field(default_factory=dict)

    def __call__(self, tensors: Tensors, numbers: Numbers) -> None:
        key = tuple(numbers.values())
        variant = self._chosen.get(key)
        if variant is None or variant.shaping is not settings.shaping(variant.gpu):
            variant = next((each for each in self._variants if each.admits(numbers)), None)
            if variant is None:
                self._variants.append(variant := _Variant(self, numbers))
            if len(self._chosen) >= _REMEMBERED_SIZES:
                self._chosen = {}
            self._chosen[key] = variant
        variant.run(tensors, numbers)


class _Variant:
    @public_errors()
    def __init__(self, segment: Segment, numbers: Numbers) -> None:
        options, used = segment.options, [*segment.inputs, *segment.body, *segment.results]
        places = {tensor.device for node in used for tensor in nodes.tensors_of(node)}
        self._place = max(places, key=lambda place: place.type != "cpu")
        device = options.device or (str(self._place) if self._place.type == "cuda" else "cpu")
        self.gpu = gpu_index(device)
        self.shaping = settings.shaping(self.gpu)
        written = {nodes.first_operand(node) for node in segment.body if nodes.is_update(node)}
        with compiling(), Graph(segment.name) as graph:
            importer = Importer(graph, dict(numbers))
            layouts = {
                node: importer.argument(node, node.name, written=node in written) for node in segment.inputs
            }
            for node in segment.body:
                importer.lower(node)
            orders = {node: importer.layout(node).order for node in segment.results}
            results = [importer.value(node) for node in orders]
            module = importer.finish(
                [permute(x, order) if order else x for x, order in zip(results, orders.values(), strict=True)]
            )
        self._sizes, self._feeds = importer.sizes, importer.feeds
        self._results = [
            (node, order and inverse(order), None if len(places) == 1 else nodes.example_of(node).device)
            for node, order in orders.items()
        ]
        fixed = [node for node in layouts if node in segment.weights and _is_static(node)]
        self._folded: list[_Folded] = []
        if segment.frozen:
            if options.weights or self.gpu is None:
                self._encode(module, layouts, fixed, FORMATS.get(options.weights or ""), device)
            self._split(module, layouts, fixed, device)
        self._lowered = compile_module(module, device, options.pipeline, captured=True)
        lasting = [*fixed, *filter(_is_static, written)]
        on_host = {node for node in lasting if nodes.example_of(node).device.type == "cpu"}
        self._inputs = [
            (node, _Borrower(each) if node in on_host else each.pack) for node, each in layouts.items()
        ]
        self._layouts = layouts

    def _encode(
        self,
        module: ModuleOp,
        layouts: dict[Node, Layout],
        fixed: list[Node],
        form: Format | None,
        device: str,
    ) -> None:
        encoded = quantize_weights(module, _places(fixed, layouts), form, on_cpu=self.gpu is None)
        if programs := [(compile_module(each, device), at) for each, at in encoded.programs]:
            self._fold(partial(run_encoders, programs), layouts, encoded.sources, encoded.dropped)

    def _split(self, module: ModuleOp, layouts: dict[Node, Layout], fixed: list[Node], device: str) -> None:
        if split := freezing.split(module, _places(fixed, layouts), target_of(device)):
            prepare = compile_module(split.prepare, device, freezing.for_one_run)
            self._fold(prepare.run, layouts, split.sources, split.dropped)

    def _fold(
        self,
        prepare: Callable[..., Sequence[Any]],
        layouts: dict[Node, Layout],
        sources: list[int],
        dropped: list[int],
    ) -> None:
        """`prepare` takes the inputs at `sources`. Those at `dropped` leave `layouts`."""
        inputs = list(layouts)
        self._folded.append(_Folded(prepare, {inputs[place]: layouts[inputs[place]] for place in sources}))
        for place in dropped:
            del layouts[inputs[place]]

    def admits(self, numbers: Numbers) -> bool:
        return self.shaping is settings.shaping(self.gpu) and self._sizes.admits(numbers)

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
            runs.append(Run(self._lowered, owned + arguments[len(owned) :]))
        for (node, order, place), array in zip(self._results, self._lowered.run(*arguments), strict=True):
            tensor = to_tensor(array, order)
            tensors[node] = (
                tensor if tensor.device == (place or self._place) else tensor.to(place or self._place)
            )


def _places(weights: Sequence[Node], layouts: dict[Node, Layout]) -> list[int]:
    wanted = set(weights)
    return [place for place, node in enumerate(layouts) if node in wanted]


def _is_static(node: Node) -> bool:
    example = nodes.example_of(node)
    return all(type(size) is int for size in (*example.shape, *example.stride()))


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


class _Folded:
    """What depends on the weights alone, for each module that shares the graph. It dies with them."""

    def __init__(self, prepare: Callable[..., Sequence[Any]], sources: dict[Node, Layout]) -> None:
        self._prepare, self._sources = prepare, sources
        self._made: dict[tuple[int, ...], tuple[list[Any], Sequence[Any], list[Any]]] = {}

    def arrays(self, tensors: Tensors) -> Sequence[Any]:
        weights = [tensors[node] for node in self._sources]
        key = tuple(map(id, weights))
        state = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
        made = self._made.get(key)
        if made is None or made[0] != state:
            arrays = self._prepare(*map(Layout.pack, self._sources.values(), weights))
            watchers = [weakref.ref(weight, lambda _: self._made.pop(key, None)) for weight in weights]
            made = self._made[key] = state, arrays, watchers
        return made[1]
