"""The rows as a PyTorch user writes them. A row that is not here runs on tensors as it is."""

import torch
from torch.nn import functional


def softmax(x):
    return torch.softmax(x, -1)


def channel_softmax(x):
    return torch.softmax(x, 1)


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


def residual_rms_norm(x, residual, weight):
    return functional.rms_norm(x + residual, weight.shape, weight, 1e-6)


def batch_norm(x):
    return functional.batch_norm(x, None, None, training=True)


def transpose(x):
    return x.T.contiguous()


def channels_last(x):
    return x.permute(0, 2, 3, 1).contiguous()


def elementwise(x, y):
    return torch.tanh(x) * torch.exp(y / 2) + x * y


def causal_attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v)


def linear_gelu(x, weight, bias):
    return functional.gelu(torch.addmm(bias, x, weight), approximate="tanh")


def conv(x, weight):
    return functional.conv2d(x, weight, padding=weight.shape[-1] // 2)


def strided_conv(x, weight):
    return functional.conv2d(x, weight, stride=2, padding=weight.shape[-1] // 2)


def grouped_conv(x, weight):
    return functional.conv2d(x, weight, padding=weight.shape[-1] // 2, groups=x.shape[1] // weight.shape[1])


def max_pool(x):
    return functional.max_pool2d(x, 3, 2, 1)


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits, labels)


def distances(a, b):
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


def gather(table, indices):
    return table.index_select(0, indices)


def scatter_add(base, indices, updates):
    return base.index_add(0, indices, updates)


def sort(x):
    return torch.sort(x).values


def rotary(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def swiglu(gate, up):
    return functional.silu(gate) * up


def matmul(a, b):
    return a @ b


def matmul_transposed(a, b):
    return a @ b.T


def matmul_fp8(a, b):
    if a.dtype is torch.float64:
        return a @ b.T
    one = torch.ones((), device=a.device)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
