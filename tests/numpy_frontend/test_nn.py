"""`tk.nn` against `torch.nn.functional`, and graphs built by hand with `tk.ops`."""

import numpy as np
import pytest
from against_numpy import assert_same, integers
from helpers import check, normal

import tolk_mlir as tk
from tolk_mlir import ops
from tolk_mlir.outcome import InvalidProgram

IMAGE, ROWS = normal(2, 6, 11, 13), normal(3, 5, 37) * 3
QUERY, KEY, VALUE = normal(2, 4, 19, 8), normal(2, 4, 23, 8, seed=1), normal(2, 4, 23, 5, seed=2)
MASK = (normal(19, 23) > 0) & (np.arange(19) != 3)[:, None]
ATTENTION = "scaled_dot_product_attention"

CASES = [
    *((name, [ROWS], {}) for name in ("gelu", "silu", "relu", "sigmoid", "erf")),
    ("gelu", [ROWS], {"approximate": "tanh"}),
    ("softmax", [ROWS], {"dim": 1}),
    ("log_softmax", [ROWS], {"dim": -1}),
    ("layer_norm", [ROWS, (37,), normal(37), normal(37, seed=1)], {}),
    ("layer_norm", [ROWS, (5, 37)], {"eps": 0.5}),
    ("rms_norm", [ROWS, (37,), normal(37)], {}),
    ("linear", [ROWS, normal(9, 37), normal(9)], {}),
    ("embedding", [integers(3, 4, low=0), normal(10, 7)], {}),
    ("topk", [ROWS, 4], {}),
    ("topk", [ROWS, 1, 1], {}),
    ("topk", [ROWS, 2, 0, False], {}),
    ("conv1d", [ROWS, normal(4, 5, 3), normal(4), 2, 1], {}),
    ("conv1d", [ROWS[0], normal(4, 5, 4)], {"padding": "same", "dilation": 3}),
    ("conv2d", [IMAGE, normal(8, 6, 3, 3), normal(8)], {"padding": 1}),
    ("conv2d", [IMAGE, normal(9, 2, 3, 2), None, (2, 1), (0, 2), (1, 2), 3], {}),
    ("conv2d", [IMAGE, normal(6, 1, 3, 3)], {"groups": 6, "padding": "valid"}),
    ("conv2d", [IMAGE[:1], normal(1, 6, 1, 1)], {"stride": 2}),
    ("max_pool2d", [IMAGE, 2], {}),
    ("max_pool2d", [IMAGE, 3, 2, 1], {}),
    ("max_pool2d", [IMAGE[0], (2, 3), 3, 1, 2, True], {}),
    ("avg_pool2d", [IMAGE, 3, 2, 1], {}),
    ("avg_pool2d", [IMAGE, 4, 3, 1, True], {}),
    ("avg_pool2d", [IMAGE, (4, 2), 3, 1, True, False], {}),
    ("avg_pool2d", [IMAGE, 2], {"divisor_override": 3}),
    (ATTENTION, [QUERY, KEY, VALUE], {}),
    (ATTENTION, [QUERY, KEY, VALUE], {"is_causal": True, "scale": 0.2}),
    (ATTENTION, [QUERY, KEY, VALUE, MASK], {}),
    (ATTENTION, [QUERY, KEY, VALUE, np.where(MASK, normal(4, 19, 23), -np.inf)], {}),
    (ATTENTION, [QUERY, KEY[:, :2], VALUE[:, :2], normal(4, 19, 23)], {"enable_gqa": True}),
    (ATTENTION, [QUERY, KEY[:, :1], VALUE[:, :1]], {"enable_gqa": True, "is_causal": True}),
]


def with_arrays(name, arguments, options):
    """The call as a function of its arrays alone, and those."""

    def function(*arrays):
        given = iter(arrays)
        return getattr(tk.nn, name)(*(next(given) if a is ... else a for a in others), **options)

    others = [... if isinstance(argument, np.ndarray) else argument for argument in arguments]
    return function, [np.ascontiguousarray(a) for a in arguments if isinstance(a, np.ndarray)]


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(("name", "arguments", "options"), CASES, ids=[case[0] for case in CASES])
def test_as_torch(name, arguments, options, device):
    torch = pytest.importorskip("torch")
    reference = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    expected = reference(*(torch.tensor(a) if isinstance(a, np.ndarray) else a for a in arguments), **options)
    expected = tuple(part.numpy() for part in expected) if name == "topk" else expected.numpy()
    function, arrays = with_arrays(name, arguments, options)
    assert_same(check(function, *arrays, device=device)(*arrays), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", [7, 8, 18, 28], ids=lambda case: CASES[case][0])
def test_narrow_floats_keep_their_type(case, dtype, device):
    function, arrays = with_arrays(*CASES[case])
    narrow = [array.astype(dtype) for array in arrays]
    assert check(function, *narrow, device=device)(*narrow).dtype == dtype


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "bfloat16", "float32"])
@pytest.mark.parametrize("largest", [True, False])
def test_topk_keeps_ties_in_order_and_nan_greatest(dtype, largest, device):
    pool = [0, 1, 3] + [-0.0, -2, np.inf, -np.inf, np.nan] * ("float" in dtype)
    x = np.random.default_rng(0).choice(pool, (40, 21)).astype(dtype)
    ranks = np.searchsorted(np.unique(x.astype(float)), x.astype(float))
    for k in (5, 20):
        values, positions = tk.jit(tk.nn.topk, device=device)(x, k, -1, largest)
        assert_same(positions, np.argsort(-ranks if largest else ranks, kind="stable")[:, :k])
        picked = np.take_along_axis(x, positions, -1)
        assert_same(
            (values, np.signbit(values) & (values == 0)), (picked, np.signbit(picked) & (picked == 0))
        )


def test_on_plain_arrays():
    weights = np.exp(ROWS - ROWS.max(1, keepdims=True))
    assert_same(tk.nn.softmax(ROWS, 1), weights / weights.sum(1, keepdims=True))
    for eps in (1.0, 2.0):
        assert_same(
            tk.nn.rms_norm(ROWS, 37, eps=eps), ROWS / np.sqrt((ROWS**2).mean(-1, keepdims=True) + eps)
        )
    assert_same(tk.nn.conv2d(IMAGE, np.ones((1, 6, 1, 1), np.float32)), IMAGE.sum(1, keepdims=True))


def test_attention_of_any_length_is_one_kernel(device):
    def attention(q, k, v):
        return tk.nn.scaled_dot_product_attention(q, k, v, is_causal=True)

    dynamic = {"q": {2: "n"}, "k": {2: "m"}, "v": {2: "m"}}
    assert len(check(attention, QUERY, KEY, VALUE, dynamic=dynamic, device=device).kernels) == 1


def test_refusals():
    with pytest.raises(IndexError):
        tk.nn.embedding(np.array([-1]), normal(3, 2))
    for call in (
        lambda: tk.nn.conv2d(IMAGE, normal(8, 5, 3, 3)),
        lambda: tk.nn.conv2d(IMAGE, normal(8, 6, 12, 3)),
        lambda: tk.nn.layer_norm(ROWS, (5,)),
        lambda: tk.nn.topk(ROWS, 38),
        lambda: tk.nn.gelu(ROWS, "fast"),
        lambda: tk.nn.scaled_dot_product_attention(QUERY, KEY, VALUE, None, 0.1),
    ):
        with pytest.raises(ValueError, match=r"\w"):
            call()


def test_a_graph_built_by_hand(device):
    with ops.Graph("by hand"):
        x, total = ops.argument("x", np.float32, ("n", 8)), ops.argument("total", np.float32, 8)
        centered = ops.materialize(x - ops.mean(x, -1, keepdims=True))
        result = tk.nn.relu(ops.index(centered, np.s_[1:]))
        module = ops.finish(result, updates={total: total + ops.sum(centered, 0)})
    compiled = tk.compile(module, device=device)
    assert len(compiled.kernels) > 1
    for rows in (5, 1, 0):
        array, sums = normal(rows, 8), np.ones(8, np.float32)
        expected = array - array.mean(-1, keepdims=True)
        assert_same((compiled(array, sums), sums), (np.maximum(expected[1:], 0), 1 + expected.sum(0)))


def test_a_hand_built_graph_requires_what_it_assumed():
    with ops.Graph():
        module = ops.finish(ops.argument("x", "f4", "n") + ops.argument("y", "f4", "m"))
    assert_same(tk.compile(module)(normal(3), normal(3)), normal(3) * 2)
    with pytest.raises(InvalidProgram, match="broadcast"):
        tk.compile(module)(normal(3), normal(4))


def test_ops_need_their_graph():
    with ops.Graph():
        x = ops.argument("x", "f4", 3)
    with pytest.raises(InvalidProgram, match=r"tk\.jit"):
        ops.exp(x)
    with ops.Graph(), pytest.raises(InvalidProgram, match="another graph"):
        ops.exp(x)


def test_materialize_is_a_fusion_boundary():
    assert len(tk.jit(lambda x: np.exp(x) + 1).lower(ROWS).kernels) == 1
    assert len(tk.jit(lambda x: tk.ops.materialize(np.exp(x)) + 1).lower(ROWS).kernels) == 2
