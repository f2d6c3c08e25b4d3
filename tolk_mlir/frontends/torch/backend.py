"""The function that `torch.compile(backend="tolk")` calls with each graph that Dynamo captures."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy

from tolk_mlir.algebra.formats import FORMATS
from tolk_mlir.frontends.torch.decompositions import decompositions
from tolk_mlir.frontends.torch.guards import guard_storage
from tolk_mlir.frontends.torch.partition import Partition
from tolk_mlir.frontends.torch.segment import Options
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, public_errors


def _options(given: Mapping[str, Any], mode: str | None) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := [*sorted(given.keys() - known), *([f"mode={mode}"] if mode else [])]:
        detail = f"the tolk back end has no option {unknown[0]!r}; it has {', '.join(known)}"
        raise CauseAt(Phase.IMPORT, InvalidInput("options", detail))
    formats = [name for name, form in FORMATS.items() if form.extent != "token"]
    if given.get("weights") is not None and not (given["weights"] in formats and given.get("freeze")):
        detail = f"the option 'weights' needs 'freeze': True, and is one of {', '.join(formats)}"
        raise CauseAt(Phase.IMPORT, InvalidInput("options", detail))
    return Options(**given)


def _drops_attention(node: Node) -> bool:
    """Whether the call may be attention with dropout, which only the unfused form has."""
    if node.target is torch.nn.functional.multi_head_attention_forward:
        return bool(node.kwargs.get("training", True))
    attends = node.target is torch.nn.functional.scaled_dot_product_attention
    return attends and bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))


def _split_joint(joint: GraphModule, *arguments: Any, **options: Any) -> Any:
    """What is random is saved even under `checkpoint`, as a program cannot set the generator back."""
    for node in joint.graph.nodes:
        source = node.args[0] if node.target is operator.getitem else node
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(
            source.target, "tags", ()
        ):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *arguments, **options)


@public_errors()
def _compile(name: str, options: Options, module: GraphModule, examples: Sequence[Any]) -> Partition:
    if name == "backward":
        return Partition(module, name, options)
    metadata = TracingContext.get().fw_metadata
    weights = metadata.static_input_indices if metadata else ()
    return Partition(module, name, options, weights, frozen=options.freeze and name == "main")


def _trace(options: Options, module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """PyTorch's own wrapper, `aot_autograd`, imports most of Inductor, which costs more than a cache hit."""
    if any(isinstance(example, list | tuple | dict) for example in examples):
        return flatten_graph_inputs(module, examples, partial(_trace, options))
    # The backward graph is compiled and run later, perhaps where Dynamo is looking for frames.
    hidden: Any = torch.compiler.disable
    compilers: dict[str, Any] = {
        "inference_compiler": partial(_compile, "main", options),
        "fw_compiler": partial(_compile, "forward", options),
        "bw_compiler": hidden(lambda *graph: hidden(_compile("backward", options, *graph))),
    }
    compiled: Callable[..., Any] = hidden(
        aot_module_simplified(
            module,
            examples,
            partition_fn=_split_joint,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
            **compilers,
        )
    )
    guard_storage(module, examples)
    return compiled


@public_errors()
def backend(
    module: GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    chosen = _options(options or {}, mode)
    with sdpa_kernel(SDPBackend.MATH) if any(map(_drops_attention, module.graph.nodes)) else nullcontext():
        return _trace(chosen, module, examples)
