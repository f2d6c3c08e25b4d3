"""Compiles a segment: imports its nodes, sets apart what depends on frozen weights, and runs the driver."""

from __future__ import annotations

from tolk_mlir.algebra.formats import FORMATS
from tolk_mlir.driver import Lowered, compile_module, gpu_index
from tolk_mlir.driver.devices import target_of
from tolk_mlir.frontends import freezing
from tolk_mlir.frontends.quantized_weights import quantize_weights
from tolk_mlir.frontends.torch.importer import Importer
from tolk_mlir.frontends.torch.segment import Build, Fold, Segment
from tolk_mlir.frontends.torch.sizes import Numbers
from tolk_mlir.ops.graph import Graph
from tolk_mlir.ops.movement import inverse, permute


def build(segment: Segment, numbers: Numbers, device: str) -> tuple[Build, list[Lowered]]:
    """Also gives every program that was compiled, the main one last."""
    options, written = segment.options, segment.written
    with Graph(segment.name) as graph:
        importer = Importer(graph, dict(numbers))
        inputs = {
            node: importer.argument(node, node.name, written=node in written) for node in segment.inputs
        }
        for node in segment.body:
            importer.lower(node)
        orders = [importer.layout(node).order for node in segment.results]
        results = [importer.value(node) for node in segment.results]
        module = importer.finish(
            [permute(x, order) if order else x for x, order in zip(results, orders, strict=True)]
        )
    folds: list[Fold] = []
    compiled: list[Lowered] = []

    def weights() -> list[int]:
        return [place for place, node in enumerate(inputs) if segment.is_fixed(node)]

    def fold(programs: list[tuple[Lowered, list[int]]], sources: list[int], dropped: list[int]) -> None:
        before = list(inputs)
        folds.append(Fold({before[place]: inputs[before[place]] for place in sources}, [*programs]))
        compiled.extend(program for program, _ in programs)
        for place in dropped:
            del inputs[before[place]]

    on_cpu = gpu_index(device) is None
    if segment.frozen and (options.weights or on_cpu):
        encoded = quantize_weights(module, weights(), FORMATS.get(options.weights or ""), on_cpu=on_cpu)
        if programs := [(compile_module(each, device), [place]) for each, place in encoded.programs]:
            fold(programs, encoded.sources, encoded.dropped)
    if segment.frozen and (split := freezing.split(module, weights(), target_of(device))):
        prepare = compile_module(split.prepare, device, freezing.for_one_run)
        fold([(prepare, list(range(len(split.sources))))], split.sources, split.dropped)
    main = compile_module(module, device, options.pipeline, captured=True)
    inverses = [order and tuple(inverse(order)) for order in orders]
    return Build(main, inputs, importer.feeds, folds, inverses, importer.sizes), [*compiled, main]
