"""Every usual way of writing attention becomes one kernel, and whatever only looks like it stays right."""

import ml_dtypes
import numpy as np
import pytest
from graph_support import assert_allowed, names, traced, transformed
from helpers import check, normal

import tolk_mlir as tk
from tolk_mlir import interpreter
from tolk_mlir.support import remarks

PASSES = "tolk-simplify,tolk-online-softmax"
B, H, N, D = 2, 4, 40, 16


def softmax(s, axis=-1):
    e = np.exp(s - s.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def scores(q, k):
    return q @ k.swapaxes(-1, -2) * 0.25


def weights(q, k):
    s = scores(q, k)
    return np.exp(s - s.max(-1)[..., None])


def plain(q, k, v):
    return softmax(scores(q, k)) @ v


def einsum(q, k, v):
    return np.einsum("bhqk,bhkd->bqhd", softmax(np.einsum("bhqd,bhkd->bhqk", q, k) / 3), v)


def keys_first(q, k, v):
    return v.swapaxes(-1, -2) @ softmax(k @ q.swapaxes(-1, -2), -2)


def transposed_weights(q, k, v):
    return softmax(scores(k, q), 2).transpose(0, 1, 3, 2) @ v


def divided_last(q, k, v):
    e = weights(q, k)
    total = e.sum(-1)
    return (e @ v) / total[..., None]


def by_reciprocal(q, k, v):
    e = weights(q, k)
    return (1 / e.sum(-1, keepdims=True) * e) @ v


def by_np_reciprocal(q, k, v):
    e = weights(q, k)
    return (e * np.reciprocal(e.sum(-1))[:, :, :, np.newaxis]) @ v


def with_epsilon(q, k, v):
    e = weights(q, k)
    return (e / (e.sum(-1, keepdims=True) + 1e-9)) @ v


def not_normalised(q, k, v):
    return weights(q, k) @ v


def in_place(q, k, v):
    s = scores(q, k)
    s -= np.max(s, axis=-1, keepdims=True, initial=-np.inf)
    np.exp(s, out=s)
    s /= np.sum(s, axis=-1, keepdims=True)
    return np.matmul(s, v)


def with_log_sum(q, k, v):
    s = scores(q, k)
    top = s.max(-1, keepdims=True)
    e = np.exp(s - top)
    total = e.sum(-1, keepdims=True)
    log_sum = top + np.log(total)
    return (e / total) @ v, log_sum


def constant_mask(q, k, v):
    return softmax(np.where(np.tril(np.ones((N, N))) == 0, -np.inf, scores(q, k))) @ v


def added_mask(q, k, v):
    return softmax(scores(q, k) + np.triu(np.full((N, N), -np.inf, np.float32), 1)) @ v


def finite_mask(q, k, v):
    return softmax(scores(q, k) + (1 - np.tri(N, dtype=q.dtype, like=q)) * -1e10) @ v


def assigned_mask(q, k, v):
    s = scores(q, k)
    s[..., np.triu(np.ones((N, N), bool), 1)] = -np.inf
    return softmax(s) @ v


def window_and_slopes(q, k, v):
    distance = np.arange(N, like=q)[:, None] - np.arange(N, like=q)
    slopes = np.float32([0.5, 0.25, 0.125, 0.0625])[:, None, None]
    s = 30 * np.tanh(scores(q, k) / 30) - slopes * distance.astype(np.float32)
    return softmax(np.where((distance >= 0) & (distance < 9), s, -np.inf)) @ v


def widened_by_scalar(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / np.sqrt(D)) @ v


def grouped_by_repeat(q, k, v):
    return plain(q, np.repeat(k[:, :2], 2, 1), np.repeat(v[:, :2], 2, 1))


def grouped_by_broadcast(q, k, v):
    return plain(q.reshape(B, 2, 2, N, D), k[:, :2, None], v[:, :2, None]).reshape(q.shape)


def heads_merged_late(q, k, v):
    return softmax(scores(q, k)).reshape(B * H, N, N) @ v.reshape(B * H, N, D)


def heads_merged_early(q, k, v):
    s = scores(q.reshape(B * H, N, D), k.reshape(B * H, N, D))
    return softmax(s.reshape(B, H, N, N)) @ v


def softmax_of_rows(q, k, v):
    return softmax(scores(q, k).reshape(-1, N)).reshape(B, H, N, N) @ v


def product_by_hand(q, k, v):
    return (softmax((q[..., None, :] * k[:, :, None]).sum(-1))[..., None] * v[:, :, None]).sum(-2)


def one_query(q, k, v):
    return plain(q[:, :, :1], k, v)


def one_head(q, k, v):
    return np.dot(softmax(np.dot(k[0, 0], q[0, 0, 0])), v[0, 0])


def empty_rows_zeroed(q, k, v):
    s = np.where(np.tri(N, k=-3, dtype=bool), scores(q, k), -np.inf)
    return np.where(s.max(-1, keepdims=True) == -np.inf, 0, softmax(s)) @ v


def library(q, k, v):
    return tk.nn.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


def library_softmax(q, k, v):
    return tk.nn.softmax(scores(q, k), -1) @ v


FORMS = [
    *(plain, einsum, keys_first, transposed_weights, divided_last, by_reciprocal, by_np_reciprocal),
    *(with_epsilon, not_normalised, in_place, constant_mask, added_mask, finite_mask),
    *(assigned_mask, window_and_slopes, widened_by_scalar, grouped_by_repeat, grouped_by_broadcast),
    *(heads_merged_late, heads_merged_early, softmax_of_rows, product_by_hand, one_query, one_head),
    *(empty_rows_zeroed, library, library_softmax),
]


def inputs(dtype=np.float32, tokens=N):
    return [normal(B, H, tokens, D, dtype=dtype, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_one_kernel(form):
    lowered = check(form, *inputs())
    assert "kernel.fold" in lowered.text("kernel")
    assert len(lowered.kernels) == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("form", [plain, divided_last, by_reciprocal, with_log_sum, library, library_softmax])
def test_narrow_attention_is_rewritten(form, dtype):
    arrays = inputs(dtype)
    before = traced(form, *arrays)
    after = transformed(before, PASSES)
    assert "online_contract" in names(after) and "exp" not in names(after)
    assert_allowed(before, after, *arrays)


@pytest.mark.parametrize("form", [constant_mask, added_mask, assigned_mask, window_and_slopes, library])
def test_masked_tiles_can_be_skipped(form):
    (fold,) = (line for line in tk.jit(form).lower(*inputs()).text("kernel").splitlines() if ".fold" in line)
    assert " where " in fold


def test_symbolic_lengths_with_no_keys_among_them():
    def attend(q, k, v):
        return tk.nn.softmax(scores(q, k), -1) @ v

    before = traced(
        attend, *inputs(), dynamic={"q": {0: "b", 2: "m"}, "k": {0: "b", 2: "n"}, "v": {0: "b", 2: "n"}}
    )
    after = transformed(before, PASSES)
    assert "online_contract" in names(after)
    for keys in (0, 1, 7):
        assert_allowed(before, after, inputs()[0], *inputs(tokens=keys)[1:])


def test_special_rows_give_the_plain_nan():
    s = np.float32([[-np.inf, -np.inf, 3, 3], [-np.inf] * 4, [1, np.nan, 2, 3], [1, np.inf, 2, 3]])
    result = tk.jit(lambda s, v: softmax(s) @ v)(s, np.eye(4, dtype=np.float32))
    np.testing.assert_array_equal(result, [[0, 0, 0.5, 0.5], *[[np.nan] * 4] * 3])


@pytest.mark.parametrize("epsilon", [-0.0, 1e-9, 1e-3], ids=["none", "rounds to zero", "small"])
def test_attention_over_no_keys_is_zero(epsilon, device):
    def attend(s, v):
        e = np.exp(s - s.max(-1, keepdims=True, initial=-np.inf))
        return (e / (e.sum(-1, keepdims=True) + epsilon)) @ v

    compiled = tk.jit(attend, device=device, dynamic={"s": {1: "n"}, "v": {0: "n"}})
    np.testing.assert_array_equal(compiled(np.ones((3, 0), np.float16), np.ones((0, 4), np.float16)), 0)


def test_a_product_that_is_asked_for_in_f64_is_summed_in_f64():
    def attend(s, v):
        return np.exp(s - s.max(-1, keepdims=True)).astype(np.float64) @ v.astype(np.float64)

    values = np.full((8, 4), 2.0**127, np.float32)
    np.testing.assert_array_equal(tk.jit(attend)(np.zeros((3, 8), np.float32), values), 2.0**130)


def test_a_sum_that_is_asked_for_in_f64_is_summed_in_f64():
    def attend(s, v):
        e = np.exp(s - s.max(-1, keepdims=True))
        return e @ v, e.sum(-1, dtype=np.float64)

    _, total = tk.jit(attend)(np.float32([[0, -20]] * 3), normal(2, 4))
    np.testing.assert_allclose(total - 1, np.exp(-20), rtol=1e-5)


def weights_returned(q, k, v):
    p = softmax(scores(q, k))
    return p @ v, p


def other_axis(q, k, v):
    return softmax(scores(q, k), -2) @ v


def maximum_of_another_row(q, k, v):
    s = scores(q, k)
    return np.exp(s - s.max(-1, keepdims=True)[:, :, ::-1]) @ v


def sum_of_another_head(q, k, v):
    e = weights(q, k)
    return (e / e.sum(-1, keepdims=True)[:, ::-1]) @ v


def some_of_the_keys(q, k, v):
    return softmax(scores(q, k))[..., :8] @ v[:, :, :8]


def masked_afterwards(q, k, v):
    return np.where(np.tri(N, dtype=bool), softmax(scores(q, k)), 0) @ v


def scaled_late(q, k, v):
    s = scores(q, k)
    return np.exp((s - s.max(-1, keepdims=True)) * 3) @ v


def two_axes(q, k, v):
    return np.einsum("bhqk,bhkd->bqd", softmax(scores(q, k), (1, 3)), v)


def weights_rounded_on_purpose(q, k, v):
    return softmax(scores(q, k)).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) @ v


def sum_rounded_on_purpose(q, k, v):
    e = weights(q, k)
    return (e / e.sum(-1, keepdims=True).astype(np.float16)) @ v


def sum_in_eight_bits(q, k, v):
    e, narrow = weights(q, k), ml_dtypes.float8_e4m3fn
    return (e / e.sum(-1, keepdims=True).astype(narrow)) @ v.astype(narrow).astype(np.float32)


def wide_values(q, k, v):
    return plain(q, k, np.tile(v, 17))


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (weights_returned, "another use"),
        (other_axis, "not that of the same scores"),
        (maximum_of_another_row, "not that of the same scores"),
        (sum_of_another_head, "other than their sum"),
        (some_of_the_keys, "not that of the same scores"),
        (masked_afterwards, "masked after"),
        (scaled_late, "scale and mask them first"),
        (two_axes, "more than one axis"),
        (weights_rounded_on_purpose, "rounded to e4m3"),
        (sum_rounded_on_purpose, "rounded to f16"),
        (sum_in_eight_bits, "rounded to 8 bits"),
        (wide_values, "272 elements"),
    ],
)
def test_a_near_match_is_declined_with_a_remark(form, reason):
    with remarks.collect() as found:
        after = transformed(traced(form, *inputs()), PASSES)
    assert "online_contract" not in names(after)
    (remark,) = found
    assert reason in remark.message and remark.location.file == __file__


def values_from_the_maximum(q, k, v):
    s = scores(q, k)
    top = s.max(-1, keepdims=True)
    return np.exp(s - top) @ (v + top)


def some_of_the_rows(q, k, v):
    e = weights(q, k)
    total = e.sum(-1, keepdims=True)
    return (e / total)[:, :, 3:9] @ v, total


def rows_reordered(q, k, v):
    s = scores(q, k)
    top = s.max(-1)
    return np.exp(s - top[..., None]).transpose(1, 0, 2, 3) @ v.transpose(1, 0, 2, 3), top


@pytest.mark.parametrize("form", [with_log_sum, values_from_the_maximum, some_of_the_rows, rows_reordered])
def test_other_uses_of_the_reductions_stay_right(form):
    before = traced(form, *inputs())
    after = transformed(before, PASSES)
    assert "online_contract" in names(after)
    for actual, expected in zip(*(interpreter.run(each, *inputs()) for each in (after, before)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
