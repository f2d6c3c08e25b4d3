"""What an FX node of an ATen graph says about itself: its value, its origin, and what it is a view of."""

from __future__ import annotations

import operator
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from tolk_mlir.frontends.torch.known_ops import is_lowered
from tolk_mlir.frontends.torch.sizes import SYMBOLIC
from tolk_mlir.frontends.torch.tensors import DTYPES
from tolk_mlir.outcome import CauseAt, Phase, Unsupported
from tolk_mlir.support.location import Location

aten = torch.ops.aten
_TORCH = f"{Path(torch.__file__).parent}/"
_NOWHERE = Location("<torch>", 1, 1)


def example_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a sequence of them. For an attribute, the thing itself."""
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    example = example_of(node)
    leaves = [example] if isinstance(example, torch.Tensor) else tree_leaves(example)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def is_number(node: Node) -> bool:
    return isinstance(example_of(node), (*SYMBOLIC, int, float))


def is_static(node: Node) -> bool:
    example = example_of(node)
    return all(type(size) is int for size in (*example.shape, *example.stride()))


def first_operand(node: Node) -> Node:
    operand = node.args[0]
    assert isinstance(operand, Node)
    return operand


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(first_operand(node))
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def has_new_size(node: Node) -> bool:
    """Whether its result has a size that is known only once it has run."""
    return bool(node.meta.get("unbacked_bindings"))


def is_update(node: Node) -> bool:
    """Whether it writes an input, as a functional graph does at its end."""
    return node.target is aten.copy_.default and first_operand(node).op == "placeholder"


@lru_cache(1024)
def _place(trace: str) -> Location:
    frames = re.findall(r'File "(.*)", line (\d+)', trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return Location(frames[-1][0], int(frames[-1][1]), 1) if frames else _NOWHERE


def location_of(node: Node) -> Location:
    """The innermost line that is not PyTorch's own."""
    return _place(node.meta.get("stack_trace") or "")


def module_of(node: Node) -> str:
    """The path of the innermost module, as in `layers.0.attention`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    paths = [path for path, _ in (stack or {}).values() if "__import_" not in path]
    words = re.findall(r"\w+", paths[-1] if paths else "", re.ASCII)
    return ".".join(word for word in words if word not in ("L", "G", "self", "_modules", "getattr"))


def refusal(node: Node, reason: str, feature: str = "op") -> CauseAt:
    source = node.meta.get("original_aten", node.target)
    name = str(node.target) if str(source) == str(node.target) else f"{source} (which becomes {node.target})"
    return CauseAt(Phase.IMPORT, Unsupported(feature, f"{name} {reason}"), location_of(node))


def objection(node: Node) -> CauseAt | None:
    """Why the op cannot be compiled, as far as its name and types tell."""
    if not is_lowered(node.target) and not is_update(node):
        return refusal(node, "is not supported")
    if is_update(node) and example_of(first_operand(node)).is_neg():
        return refusal(node, "is not supported here: it writes to a negated view")
    if has_new_size(node):
        return refusal(node, "is not supported here: its shape depends on the data")
    for tensor in (tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)):
        if tensor.dtype not in DTYPES:
            return refusal(node, f"is not supported for {tensor.dtype}", "dtype")
        if tensor.layout is not torch.strided or tensor.device.type not in ("cpu", "cuda"):
            return refusal(node, f"is not supported for {tensor.layout} on {tensor.device}", "device")
    return None
