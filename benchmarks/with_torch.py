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


def group_norm(x):
    return functional.silu(functional.group_norm(x.flatten(1, 2), x.shape[1])).view(x.shape)


def log_sum_exp(x):
    return torch.logsumexp(x, 0)


def average_pool(x):
    return functional.avg_pool2d(x, 2)


def upsample(x):
    return functional.interpolate(x, scale_factor=2)


def fir(x, taps):
    return functional.conv1d(x[None, None], taps[None, None])[0, 0]


def nearest(points, centres):
    return ((points[:, None] - centres[None]) ** 2).sum(-1).amin(-1)


def embedding_bag(table, indices):
    return functional.embedding_bag(indices, table)


def argsort(x):
    return torch.argsort(x, stable=True)


def normalize_image(mean, image):
    return (image.permute(2, 0, 1) / 255 - mean[:, None, None]).contiguous()


def lstm_gates(gates, cell):
    keep, forget, new, show = gates.chunk(4, -1)
    cell = cell * forget.sigmoid() + new.tanh() * keep.sigmoid()
    return cell.tanh() * show.sigmoid(), cell


def log_density(x, mean, spread):
    return torch.distributions.Normal(mean, spread + 1, validate_args=False).log_prob(x).sum()


def sequence_conv(x, weight):
    return functional.conv1d(x, weight)


def median(x):
    return x.median(-1).values


def histogram(counts, indices):
    return counts + torch.bincount(indices, minlength=len(counts))


def binary_cross_entropy(logits, labels):
    return functional.binary_cross_entropy_with_logits(logits, labels)


def pixel_shuffle(x):
    return functional.pixel_shuffle(x.flatten(1, 3), 3)


def take_along(x, indices):
    return x.gather(-1, indices)
