"""The cache of builds by their ATen graph. A hit imports neither xDSL nor the compiler.

It stands in front of the cache of programs, and serves only the plain case: static sizes, our own lowerings,
the default pipeline with no search, and nobody watching. All else is imported, and looked up by its IR.
"""

from __future__ import annotations

import base64
import hashlib
import io
import json
import operator
import struct
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tolk_mlir import settings
from tolk_mlir.artifact.saved import pack, read_program
from tolk_mlir.cache.identity import compiler_identity, digest_of, target_identity
from tolk_mlir.cache.table import TORCH
from tolk_mlir.driver.devices import gpu_index, target_of
from tolk_mlir.driver.runnable import Runnable
from tolk_mlir.driver.watching import is_watched
from tolk_mlir.frontends.torch import nodes
from tolk_mlir.frontends.torch.known_ops import LOWERINGS, SHIPPED
from tolk_mlir.frontends.torch.segment import Build, Fold, Segment
from tolk_mlir.frontends.torch.tensors import DTYPES, Layout, to_numpy
from tolk_mlir.support import debug

LARGEST_CONSTANTS = 64 << 10
"""Bytes in one entry. More may be weights, which the cache does not hold."""

_NAMED = (type(None), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Opaque(Exception):
    """The value is symbolic, or of a kind that we cannot tell from another."""


def _plain(value: Any) -> Any:
    """Data whose text is equal only for values that are imported alike."""
    if type(value) in _NAMED:
        return value
    if type(value) is float:
        return "float", struct.pack("d", value)
    if isinstance(value, Node):
        return "node", value.name
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        geometry = (*value.shape, *value.stride(), value.storage_offset())
        if all(type(number) is int for number in geometry):
            return "tensor", value.dtype, value.device, geometry
    raise _Opaque


def _describe(node: Node) -> Any:
    example, target = nodes.example_of(node), node.target
    if node.op == "get_attr":
        if isinstance(example, GraphModule):
            return node.name
        if type(example) is not torch.Tensor or example.dtype not in DTYPES or example.is_meta:
            raise _Opaque
        target = str(_plain(example)) + hashlib.sha256(to_numpy(example.detach().cpu()).tobytes()).hexdigest()
    elif not (isinstance(target, str | torch._ops.OperatorBase) or target is operator.getitem):
        raise _Opaque
    operands = _plain([node.args, list(node.kwargs.items()), example])
    return node.name, node.op, str(target), operands, nodes.module_of(node)


def graph_digest(graph: Graph) -> str | None:
    """Of all that the importer reads, but for source lines. None if that is in doubt."""
    try:
        return digest_of(*map(_describe, graph.nodes))
    except _Opaque:
        return None


def _names(some: Iterable[Node]) -> list[str]:
    return [node.name for node in some]


def key_of(segment: Segment, device: str) -> str | None:
    options, gpu = segment.options, gpu_index(device)
    searched = settings.BEAM.on_device(gpu) or settings.JITBEAM.on_device(gpu)
    shown = is_watched() or settings.DEBUG_LINEARIZE.value or settings.DISALLOW_BROADCAST.value
    if options.pipeline is not None or searched or shown or LOWERINGS != SHIPPED:
        return None
    return (digest := segment.graph_digest()) and digest_of(
        (digest, segment.name, segment.frozen, options.weights),
        [_names(part) for part in (segment.inputs, segment.body, segment.results)],
        sorted(_names(segment.weights)),
        (torch.__version__, torch.get_default_dtype()),
        (gpu is None, target_identity(target_of(device)), compiler_identity(), settings.shaping(gpu)),
    )


def store(key: str, build: Build) -> None:
    def write(runnable: Runnable) -> str:
        return base64.b64encode(pack(runnable.program)).decode()

    def by_name(layouts: dict[Node, Layout]) -> dict[str, Layout]:
        return {node.name: layout for node, layout in layouts.items()}

    every = [build.main, *(each for fold in build.folds for each, _ in fold.programs)]
    if sum(array.nbytes for each in every for array in each.program.constants.values()) > LARGEST_CONSTANTS:
        return
    assert not any(build.feeds), "a graph of static sizes is fed only seeds"
    folds = [
        (by_name(sources), [(write(each), at) for each, at in programs]) for sources, programs in build.folds
    ]
    entry = write(build.main), by_name(build.inputs), build.feeds, folds, build.orders
    TORCH.put(key, json.dumps(entry).encode(), on_disk=settings.CCACHE.value)


def load(key: str, segment: Segment, device: str) -> Build | None:
    if not (payload := TORCH.get(key, on_disk=settings.CCACHE.value)):
        return None
    named = {node.name: node for node in segment.inputs}

    def read(text: str) -> Runnable:
        return Runnable(read_program(io.BytesIO(base64.b64decode(text))), device)

    def by_node(layouts: dict[str, Any]) -> dict[Node, Layout]:
        return {
            named[name]: Layout(order and tuple(order), span, tuple(strides))
            for name, (order, span, strides) in layouts.items()
        }

    main, inputs, feeds, folds, orders = json.loads(payload)
    folds = [
        Fold(by_node(sources), [(read(each), at) for each, at in programs]) for sources, programs in folds
    ]
    if settings.DEBUG.value >= debug.SUMMARIES:
        debug.show(f"{segment.name} was found in the cache by its ATen graph")
    return Build(
        read(main), by_node(inputs), feeds, folds, [order and tuple(order) for order in orders], None
    )
