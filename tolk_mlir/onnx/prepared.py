"""A model that is ready to be called. It compiles at its first call, and again only when it must.

One program serves every size of the symbolic dimensions, within what the import had to assume, and one value
of each input that decides a shape. On a CPU the weights are arguments of the program, so that they are packed
once (`frontends.freezing`) and never hashed; on a GPU they are its constants, which the device keeps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx.backend.base import BackendRep, namedtupledict
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.artifact.arguments import bind_symbols, check_dtypes, refuse
from tolk_mlir.cache.keys import Fingerprint
from tolk_mlir.dialects import tolk
from tolk_mlir.driver import Lowered, compile_module, gpu_index
from tolk_mlir.driver.devices import target_of
from tolk_mlir.driver.lowered import PipelineLike
from tolk_mlir.frontends import freezing
from tolk_mlir.onnx.importer import check_supported, import_model
from tolk_mlir.onnx.model import Array, Model
from tolk_mlir.outcome import CauseAt, public_errors
from tolk_mlir.passes.graph.editor import functions_of, replace_uses
from tolk_mlir.support.forks import compiling

Inputs = Mapping[str, Any] | Sequence[Any] | Array
"""By name, in the model's order, or the only one."""

MOST_VARIANTS = 64
SMALLEST_WEIGHT = 64
"""A constant of fewer elements stays in the graph, where passes can fold it. So does a mask."""


@public_errors()
def by_name(inputs: Inputs, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(items) != len(names):
        raise refuse("arity", f"the model takes {len(names)} inputs {list(names)}, not {len(items)}")
    return dict(zip(names, items, strict=True))


def _weights_to_arguments(module: ModuleOp) -> list[Array]:
    (function,) = functions_of(module)
    block, arrays = function.block, []
    for op in list(block.ops):
        if (
            isinstance(op, tolk.DenseOp)
            and op.array.size >= SMALLEST_WEIGHT
            and op.array.dtype != DType.BOOL.numpy
        ):
            argument = block.insert_arg(op.result.type, len(block.args))
            argument.name_hint = op.result.name_hint
            arrays.append(op.array)
            replace_uses(op.result, argument)
            block.erase_op(op)
    return arrays


@dataclass
class _Packed:
    sources: Sequence[Array]
    """Held so that their addresses, which are in the key, mean nothing else."""
    results: Sequence[Array]


@dataclass
class _Variant:
    lowered: Lowered
    inputs: list[str]
    specialised: dict[str, Array]
    shaping: settings.Shaping
    weights: list[Array]
    packed: _Packed | None

    def accepts(self, given: Mapping[str, Array]) -> bool:
        if given.keys() != set(self.inputs):
            return False
        program, arrays = self.lowered.program, [given[name] for name in self.inputs]
        buffers = program.buffers[: len(arrays)]
        try:
            check_dtypes(program.name, buffers, arrays)
            bind_symbols(buffers, [array.shape for array in arrays], program.requirements)
        except CauseAt:
            return False
        return all(
            given[name].astype(old.dtype).tobytes() == old.tobytes() for name, old in self.specialised.items()
        )


class PreparedModel(BackendRep):
    @public_errors()
    def __init__(self, model: Model, device: str, pipeline: PipelineLike) -> None:
        self._model, self._device, self._pipeline = model, device, pipeline
        self._target, self._gpu = target_of(device), gpu_index(device)
        check_supported(model)
        self.input_names = model.input_names
        self.output_names = [item.name for item in model.graph.output]
        self.compilations = 0
        """How many programs have been made for it."""
        self._optional = {item.name for item in model.graph.input} - set(self.input_names)
        self._outputs: Any = namedtupledict("Outputs", self.output_names)
        self._variants: tuple[_Variant, ...] = ()
        self._packed: WeakValueDictionary[object, _Packed] = WeakValueDictionary()

    @public_errors()
    def run(self, inputs: Inputs, **_: Any) -> tuple[Array, ...]:
        """The outputs, which can be indexed by position or by name."""
        given = self._arrays(inputs)
        variant = self._variant(given)
        results = variant.lowered.run(*(given[name] for name in variant.inputs), *variant.weights)
        outputs: tuple[Array, ...] = self._outputs(*results)
        return outputs

    @public_errors()
    def lower(self, inputs: Inputs) -> tuple[Lowered, list[Array]]:
        """The program for these inputs, and all of its arguments: the inputs, and then the weights."""
        given = self._arrays(inputs)
        variant = self._variant(given)
        return variant.lowered, [*(given[name] for name in variant.inputs), *variant.weights]

    def _arrays(self, inputs: Inputs) -> dict[str, Array]:
        given = by_name(inputs, self.input_names)
        if (odd := given.keys() ^ set(self.input_names)) - self._optional:
            name = min(odd - self._optional, key=str)
            problem = "is not an input" if name in given else "is missing"
            raise refuse("input", f"{name!r} {problem}; the model takes {self.input_names}")
        try:
            return {name: np.asarray(item) for name, item in given.items()}
        except (ValueError, TypeError) as error:
            raise refuse("input", f"each input must be an array: {error}") from None

    def _variant(self, given: Mapping[str, Array]) -> _Variant:
        shaping = settings.shaping(self._gpu)
        for variant in self._variants:
            if variant.shaping == shaping and variant.accepts(given):
                return variant
        # With no lock, threads may compile the same variant twice, but a fork can inherit no held one.
        with compiling():
            variant = self._compile(given, shaping)
        self._variants = (variant, *self._variants[: MOST_VARIANTS - 1])
        self.compilations += 1
        return variant

    def _compile(self, given: Mapping[str, Array], shaping: settings.Shaping) -> _Variant:
        module, inputs, specialised = import_model(self._model, given, {})
        weights, packed = _weights_to_arguments(module) if self._gpu is None else [], None
        arguments = dict(enumerate(weights, len(inputs)))
        if split := freezing.split(module, list(arguments), self._target):
            packed = self._pack(split.prepare, [arguments[place] for place in split.sources])
            weights = [
                *(array for place, array in arguments.items() if place not in split.dropped),
                *packed.results,
            ]
        lowered = compile_module(module, self._device, self._pipeline)
        return _Variant(lowered, inputs, specialised, shaping, weights, packed)

    def _pack(self, module: ModuleOp, sources: list[Array]) -> _Packed:
        """Variants that prepare the same weights in the same way share them."""
        key = Fingerprint(module).digest, *(array.ctypes.data for array in sources)
        packed = self._packed.get(key)
        if packed is None:
            results = compile_module(module, self._device, freezing.for_one_run).run(*sources)
            packed = self._packed[key] = _Packed(sources, results)
        return packed
