"""A program of `torch.export` as a module, with its weights as constants.

The arguments are its inputs, the buffers that it writes, and a seed for each random op. Its symbolic sizes
stay symbolic, within the ranges that it was exported for.
"""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.algebra.index import Index
from tolk_mlir.frontends.torch import nodes
from tolk_mlir.frontends.torch.decompositions import decompositions
from tolk_mlir.frontends.torch.importer import Importer
from tolk_mlir.frontends.torch.partition import SETTLED, hints_of, is_derived
from tolk_mlir.ops.graph import Graph
from tolk_mlir.ops.values import lift
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, Unsupported, public_errors

_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION, OutputKind.PARAMETER_MUTATION)


def _functional(program: ExportedProgram) -> ExportedProgram:
    """In the ops that a compiled function would have: the composite ones are expanded too."""
    table: Any = torch.export.default_decompositions()
    composite = {
        op: function
        for op, function in table.items()
        if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
    }
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        expanded: ExportedProgram = program.run_decompositions(decompositions() | composite)
    return expanded


def _require_ranges(importer: Importer, program: ExportedProgram) -> None:
    for symbol, bounds in program.range_constraints.items():
        if symbol in importer.sizes.signs:
            size, message = (
                importer.sizes.index_of(symbol),
                f"the program was exported for {symbol} in {bounds}",
            )
            # Tracing assumes that a size is 2 or more, and PyTorch runs the result on 0 and 1 all the same.
            limits = [size - int(bounds.lower)] if bounds.lower > 2 else []
            limits += [int(bounds.upper) - size] if bounds.upper.is_Integer else []
            importer.graph.requirements.update(dict.fromkeys(limits, message))


@public_errors()
def import_program(program: ExportedProgram) -> ModuleOp:
    program = _functional(program)
    signature, graph = program.graph_signature, program.graph
    stored = {**program.state_dict, **program.constants}
    inputs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    outputs = list(zip(graph.output_node().args[0], signature.output_specs, strict=True))
    written = {spec.target: node for node, spec in outputs if spec.kind in _WRITES}
    with Graph() as built:
        importer = Importer(built, hints_of(list(inputs)), standalone=True)
        for node, spec in inputs.items():
            if not isinstance(nodes.example_of(node), torch.Tensor):
                continue
            if spec.kind is InputKind.USER_INPUT or spec.target in written:
                importer.argument(node, spec.target or node.name)
            else:
                importer.constant(node, stored[spec.target])
        for node in graph.nodes:
            if node.op != "call_function" or is_derived(node):
                continue
            packet = getattr(node.target, "overloadpacket", None)
            if packet is nodes.aten._assert_scalar and is_derived(nodes.first_operand(node)):
                importer.sizes.require(nodes.example_of(nodes.first_operand(node)), str(node.args[1]))
            elif packet not in SETTLED:
                importer.lower(node)
        for node, spec in inputs.items():
            if new := written.get(spec.target or node.name):
                importer.update(node, importer.value(new))
        results = [
            _result(importer, node) for node, spec in outputs if spec.kind not in _WRITES and node is not None
        ]
        _require_ranges(importer, program)
        if varying := [expression for expression in importer.sizes.fixed if expression.free_symbols]:
            detail = f"the size {varying[0]} cannot stay symbolic: export the program for fixed sizes"
            raise CauseAt(Phase.IMPORT, Unsupported("size", detail))
        return importer.finish(results)


def _result(importer: Importer, node: Any) -> Any:
    if not isinstance(node, Node):
        return lift(node)
    if nodes.is_number(node):
        size: Index = importer.sizes.index(nodes.example_of(node))
        return lift(size)
    return importer.value(node)


def import_file(path: Path, given: Mapping[str, Any], sizes: Mapping[str, int]) -> ModuleOp:
    """The file may hold pickles, which `torch.export.load` runs: it must be trusted."""
    try:
        with open(path, "rb") as stream:
            zipfile.ZipFile(stream)
            stream.seek(0)
            program = torch.export.load(stream)
    except Exception as error:  # The loader has no exception of its own.
        reason = getattr(error, "strerror", None) or error
        raise CauseAt(
            Phase.IMPORT, InvalidInput("file", f"cannot read {path} as a PT2 archive: {reason}")
        ) from None
    return import_program(program)
