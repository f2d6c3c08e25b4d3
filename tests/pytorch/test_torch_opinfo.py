"""A slice of PyTorch's OpInfo, with an entry for each kind of lowering. `opinfo.py` runs them all."""

import math

import pytest
import torch
from opinfo import run_entry
from torch_support import check

FORWARD = """
    div.trunc_rounding remainder pow clamp fmax sign where addbmm as_strided as_strided_scatter
    diagonal_scatter
    unfold roll cat constant_pad_nd nn.functional.pad.reflect arange scatter_reduce.mean index_reduce.amax
    masked_scatter searchsorted histc nonzero_static var_mean cummax nanmedian topk max.reduction_with_dim
    nn.functional.adaptive_max_pool2d nn.functional.avg_pool3d nn.functional.bilinear cdist
"""
WITH_GRADIENTS = """
    nn.functional.conv2d nn.functional.conv_transpose1d nn.functional.max_pool2d nn.functional.layer_norm
    gather
"""


@pytest.mark.parametrize("name", [*FORWARD.split(), *WITH_GRADIENTS.split()])
def test_entry(name):
    assert set(run_entry(name, 2, gradients=name in WITH_GRADIENTS.split())) == {("passed", "")}


@pytest.mark.parametrize("shape", [(3, 0), (0, 5)], ids=["no coordinates", "no points"])
def test_greatest_distances_with_nothing_to_compare(shape):
    check(lambda x: (torch.cdist(x, x, math.inf), torch.pdist(x, math.inf)), torch.ones(shape))
