"""Compares a compiled function with eager PyTorch."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from tolk_mlir.frontends.torch import backend, record


def compiled(function, dynamic=None, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, options=options)


def agree(fast, function, *arguments, tolerance=None):
    """Both give the same results, and leave their arguments alike. Returns the programs that ran."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    with record() as runs:
        actual = fast(*ours)
    limits = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(function(*theirs)), equal_nan=True, **limits)
    torch.testing.assert_close(ours, theirs, equal_nan=True, **limits)
    return [run.lowered for run in runs]


def check(function, *arguments, tolerance=None, **options):
    programs = agree(compiled(function, **options), function, *arguments, tolerance=tolerance)
    assert programs, "nothing was compiled"
    return programs


def check_gradients(model, loss_of, **options):
    """Also the buffers that the forward pass writes. Each tensor is compared relative to the largest."""
    twin = copy.deepcopy(model)
    loss, expected = compiled(loss_of, **options)(model), loss_of(twin)
    loss.backward()
    expected.backward()
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
    ours, theirs = ({name: weight.grad for name, weight in each.named_parameters()} for each in (model, twin))
    scale = max(gradient.abs().max().item() for gradient in theirs.values() if gradient is not None)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * scale)
