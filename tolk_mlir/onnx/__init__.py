"""ONNX models through the `onnx.backend` interface.

    model = tolk_mlir.onnx.prepare("model.onnx")
    (logits,) = model.run({"input_ids": ids})

A device is `CPU`, `CUDA`, `CUDA:1`, or any that `tk.jit` takes. A refusal is a `TolkError`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.driver.lowered import PipelineLike
from tolk_mlir.driver.stages import entry_of
from tolk_mlir.onnx.importer import import_model
from tolk_mlir.onnx.model import Array, Model, ModelLike, domain_of
from tolk_mlir.onnx.operators.registry import NEWEST_OPSET
from tolk_mlir.onnx.prepared import Inputs, PreparedModel, by_name
from tolk_mlir.ops.graph import identifier
from tolk_mlir.outcome import CauseAt, TolkError
from tolk_mlir.runtime import get_device

__all__ = ["PreparedModel", "import_file", "prepare", "run_model", "run_node", "supports_device"]


def prepare(
    model: ModelLike, device: str = "CPU", *, pipeline: PipelineLike = None, **_: Any
) -> PreparedModel:
    """From a `ModelProto`, its bytes, or a path. Options meant for other back ends are ignored."""
    return PreparedModel(Model(model), device.lower(), pipeline)


def run_model(model: ModelLike, inputs: Inputs, device: str = "CPU", **options: Any) -> tuple[Array, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: Sequence[Any] | None = None,
    *,
    opset_version: int = NEWEST_OPSET,
    **options: Any,
) -> tuple[Array, ...]:
    """`inputs` has an array for each input that the node names."""
    helper, named = onnx.helper, [name for name in node.input if name]
    given = {name: np.asarray(item) for name, item in by_name(inputs, named).items()}
    arguments = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in given.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = [helper.make_opsetid(domain_of(node.domain), opset_version)]
    model = helper.make_model(
        helper.make_graph([node], node.op_type, arguments, results), opset_imports=opsets
    )
    return run_model(model, given, device, **options)


def supports_device(device: str) -> bool:
    try:
        get_device(device.lower())
    except (CauseAt, TolkError):
        return False
    return True


def import_file(
    path: str | Path, given: dict[str, Array] | None = None, sizes: Mapping[str, int] | None = None
) -> ModuleOp:
    """The model as a graph, with its weights as constants. `sizes` has typical values of symbols.

    `given` has arrays for any of the inputs, under their names in the model or in the graph. One that
    decides a shape must be there, and becomes a constant. The others stay, under the graph's names.
    """
    model, given = Model(path), {} if given is None else given
    names = {identifier(str(item.name)): item.name for item in model.graph.input}
    names |= {item.name: item.name for item in model.graph.input}
    arrays = {names[name]: given.pop(name) for name in list(given) if name in names}
    module, inputs, specialised = import_model(model, arrays, sizes or {})
    if specialised:
        model.initializers |= specialised
        arrays = {name: array for name, array in arrays.items() if name not in specialised}
        module, inputs, _ = import_model(model, arrays, sizes or {})
    renamed = zip(inputs, entry_of(module).argument_names, strict=True)
    given.update({new: arrays[old] for old, new in renamed if old in arrays})
    return module
