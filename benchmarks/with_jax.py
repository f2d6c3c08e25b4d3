"""The rows as a JAX user writes them, for XLA and IREE. A row that is not here is traced as it is."""

import math

import jax
from jax import lax
from jax import numpy as jnp


def softmax(x):
    return jax.nn.softmax(x)


def channel_softmax(x):
    return jax.nn.softmax(x, 1)


def layer_norm(x, weight, bias):
    centered = x - x.mean(-1, keepdims=True)
    return centered * lax.rsqrt((centered * centered).mean(-1, keepdims=True) + 1e-5) * weight + bias


def residual_rms_norm(x, residual, weight):
    h = x + residual
    return h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * weight


def batch_norm(x):
    return jax.nn.standardize(x, (0, 2, 3))


def elementwise(x, y):
    return jnp.tanh(x) * jnp.exp(y / 2) + x * y


def causal_attention(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    return softmax(jnp.where(jnp.tri(q.shape[-2], dtype=bool), scores, -jnp.inf)) @ v


def attention(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])) @ v


def linear_gelu(x, weight, bias):
    return jax.nn.gelu(x @ weight + bias)


def conv(x, weight, stride=1):
    padding, groups = [(weight.shape[-1] // 2,) * 2] * 2, x.shape[1] // weight.shape[1]
    return lax.conv_general_dilated(x, weight, (stride, stride), padding, feature_group_count=groups)


grouped_conv = conv


def strided_conv(x, weight):
    return conv(x, weight, 2)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2)


def cross_entropy(logits, labels):
    return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]).mean()


def scatter_add(base, indices, updates):
    return base.at[indices].add(updates)


def sort(x):
    return jnp.sort(x, stable=False)


def rotary(x, cos, sin):
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def group_norm(x):
    return jax.nn.silu(jax.nn.standardize(x, (2, 3, 4)))


def log_sum_exp(x):
    return jax.nn.logsumexp(x, 0)


def fir(x, taps):
    return jnp.correlate(x, taps)


def argsort(x):
    return jnp.argsort(x, stable=True)


def lstm_gates(gates, cell):
    keep, forget, new, show = jnp.split(gates, 4, -1)
    cell = cell * jax.nn.sigmoid(forget) + jnp.tanh(new) * jax.nn.sigmoid(keep)
    return jnp.tanh(cell) * jax.nn.sigmoid(show), cell


def log_density(x, mean, spread):
    return jax.scipy.stats.norm.logpdf(x, mean, spread + 1).sum()


def sequence_conv(x, weight):
    return lax.conv_general_dilated(x, weight, (1,), "VALID")


def histogram(counts, indices):
    return counts.at[indices].add(1)


def binary_cross_entropy(logits, labels):
    return (jax.nn.softplus(logits) - logits * labels).mean()
