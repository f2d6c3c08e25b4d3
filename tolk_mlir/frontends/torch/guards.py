"""Guards on where a graph's inputs lie in memory, which AOTAutograd relies on and Dynamo does not check.

A graph that writes an input is traced for inputs that share a storage, or for inputs that do not. One that
merges such inputs, or calls `as_strided`, also has their offsets in it. Another call must be traced anew.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._guards import TracingContext
from torch.fx import GraphModule, Node


def _owners(*tensors: torch.Tensor) -> list[int]:
    """For each, the position of the first with the same storage."""
    found: dict[int, int] = {}
    return [found.setdefault(each.untyped_storage()._cdata, place) for place, each in enumerate(tensors)]


def _offsets(*tensors: torch.Tensor) -> list[int]:
    return [int(each.storage_offset()) for each in tensors]


def _keep(function: Callable[..., list[int]], inputs: Sequence[tuple[Any, torch.Tensor]]) -> None:
    """Have `function` of these inputs stay as it is now."""
    names = ", ".join(source.name for source, _ in inputs)
    code = [f"{function.__name__}({names}) == {function(*(tensor for _, tensor in inputs))}"]

    def add(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(
            code, code, {**_get_closure_vars(), function.__name__: function}
        )

    install_guard(inputs[0][0].make_guard(add))


def _reads_at_offset(node: Node) -> bool:
    place = 4 if "scatter" in str(node.target) else 3
    is_given = len(node.args) > place or "storage_offset" in node.kwargs
    return node.op.startswith("call") and "as_strided" in str(node.target) and is_given


def guard_storage(module: torch.nn.Module, examples: Sequence[Any]) -> None:
    """Call it once AOTAutograd has traced the module."""
    context = TracingContext.try_get()
    # Dynamo may not be the caller, and a graph whose inputs came in lists is wrapped.
    if not (context and (metadata := context.fw_metadata) and isinstance(module, GraphModule)):
        return
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = [
        (source, example)
        for node, example in zip(placeholders, examples, strict=True)
        if (source := getattr(node, "_dynamo_source", None))
        if type(example) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(example)
    ]
    if not inputs:
        return
    owners = _owners(*(tensor for _, tensor in inputs))
    counts = Counter(owners)
    shared = [each for each, owner in zip(inputs, owners, strict=True) if counts[owner] > 1]
    if any(each.mutates_data for each in metadata.input_info):
        # A model has many weights, and they stay where they are.
        watched = [
            each
            for each, owner in zip(inputs, owners, strict=True)
            if counts[owner] > 1 or type(each[1]) is torch.Tensor
        ]
        if len(watched) > 1:
            _keep(_owners, watched)
    if any(map(_reads_at_offset, module.graph.nodes)):
        _keep(_offsets, inputs)
    elif shared and len(metadata.input_info) < len(examples):
        _keep(_offsets, shared)
