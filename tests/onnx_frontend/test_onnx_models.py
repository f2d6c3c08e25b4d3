"""Whole models against onnxruntime: sizes, opsets, functions and control flow."""

from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest
from helpers import normal
from huggingface_hub import hf_hub_download
from onnx_support import agrees, model

import tolk_mlir.onnx
from tolk_mlir.outcome import InvalidProgram

ATTENTION = """
block (float[batch, length, 32] x, int64[batch, length] mask) => (float[batch, length, 32] y)
<int64[2] heads = {2, 16}, int64[2] axes = {1, 2}, int64[1] rest = {-1},
 float one = {1}, float far = {-10000}> {
  shape = Shape<end = 2>(x)
  split = Concat<axis = 0>(shape, heads)
  projected = MatMul(x, w)
  parts = Reshape(projected, split)
  q = Transpose<perm = [0, 2, 1, 3]>(parts)
  k = Transpose<perm = [0, 2, 3, 1]>(parts)
  scores = MatMul(q, k)
  kept = Cast<to = 1>(mask)
  dropped = Sub(one, kept)
  flat = Mul(dropped, far)
  bias = Unsqueeze(flat, axes)
  masked = Add(scores, bias)
  weights = Softmax(masked)
  mixed = MatMul(weights, q)
  back = Transpose<perm = [0, 2, 1, 3]>(mixed)
  joined = Concat<axis = 0>(shape, rest)
  merged = Reshape(back, joined)
  out = MatMul(merged, w)
  y = LayerNormalization(out, scale)
}"""


def integers(*items):
    return np.array(items, np.int64)


def test_one_program_serves_every_batch_and_length(device):
    message = model(ATTENTION, w=normal(32, 32) / 8, scale=normal(32))
    calls = [[normal(b, n, 32), np.tri(b, n, n - b, dtype=np.int64)] for b, n in ((1, 1), (2, 7), (3, 20))]
    prepared = agrees(message, *calls, device=device, tolerance=1e-4)
    assert prepared.compilations == 1
    graph = prepared.lower(calls[0])[0].text("graph")
    assert "f32[batch, length, 32]" in graph and "concatenate" not in graph


def test_minilm_runs_at_any_batch_and_length():
    path, random = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), np.random.default_rng(0)

    def batch(rows, length):
        mask = (np.arange(length) < random.integers(1, length + 1, (rows, 1))).astype(np.int64)
        return [random.integers(30522, size=mask.shape), mask, np.zeros_like(mask)]

    prepared = agrees(path, batch(1, 1), batch(3, 37), batch(1, 512), batch(9, 8), tolerance=1e-4)
    assert prepared.compilations == 1
    with pytest.raises(InvalidProgram, match="could not be broadcast"):
        prepared.run(batch(1, 513))


def test_a_network_of_an_old_opset_runs():
    message = onnx.load(Path(onnx.backend.test.__file__).parent / "data/light/light_squeezenet.onnx")
    agrees(message, [normal(1, 3, 224, 224)])


def test_an_input_that_is_a_shape_specialises_by_value():
    message = model("g (float[n, 6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    first, second = integers(-1, 3), integers(-1, 2)
    calls = [normal(2, 6), first], [normal(2, 6), second], [normal(5, 6), first]
    prepared = agrees(message, *calls)
    assert prepared.compilations == 2
    first[1] = 6
    assert prepared.run([normal(2, 6), first])[0].shape == (2, 6)


def test_what_the_import_assumed_of_a_size_is_checked_at_each_call():
    message = model("g (float[a] x, float[b] z) => (float[?] y) { y = Add(x, z) }")
    prepared = agrees(message, *([normal(a), normal(b)] for a, b in ((3, 3), (1, 4), (4, 1), (5, 5), (1, 1))))
    assert prepared.compilations == 3
    agrees(model("g (float[a, b] x) => (float[] y) { y = Squeeze(x) }"), [normal(2, 3)], [normal(1, 3)])


def test_a_size_that_goes_through_floats_is_specialised():
    text = """g (float[n] x) => (float[?] y) <float half = {0.5}, int64[1] zero = {0}> {
      shape = Shape(x)  real = Cast<to = 1>(shape)  scaled = Mul(real, half)  end = Cast<to = 7>(scaled)
      y = Slice(x, zero, end) }"""
    agrees(model(text), [normal(7)], [normal(10)], [normal(7, seed=1)])


def test_sizes_divide_and_count_symbolically():
    text = """g (float[n] x) => (float[?] y, int64[?] r)
      <int64 two = {2}, int64 zero = {0}, int64[1] axis = {0}> {
      size = Size(x)  half = Div(size, two)  r = Range(half, size, two)  start = Unsqueeze(half, axis)
      end = Constant<value = int64[1] {9223372036854775807}>()  y = Slice(x, start, end) }"""
    assert agrees(model(text), [normal(7)], [normal(10)], [normal(1)], [normal(0)]).compilations == 1


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_clamp_their_bounds(step):
    text = """g (float[n] x, int64[1] a, int64[1] b, int64[1] c, int64[1] d) => (float[?] y) {
      y = Slice(x, a, b, c, d) }"""
    bounds = [(-99, -(2**63)), (2, 99), (-2, -99), (2**63 - 1, 1), (-99, 3)]
    agrees(model(text), *([normal(6), *map(integers, (a, b, 0, step))] for a, b in bounds))


def test_a_label_may_stand_for_different_sizes():
    text = 'g (float["?"] x, float["?"] z) => (float[?] y) { y = Concat<axis = 0>(x, z) }'
    agrees(model(text), [normal(2), normal(2)], [normal(2), normal(5)])


OLD = {
    7: "y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)",
    8: "y = Softmax<axis = 1>(x)",
    9: "a = Slice<starts = [1], ends = [-1], axes = [3]>(x) "
    "y = Pad<pads = [0, 0, 1, 2, 0, 0, -1, 1], value = 2.0>(a)",
    10: "s = Constant<value = float[4] {1, 1, 1.5, 0.5}>()  a = Resize(x, s)  y = Clip<min = -0.5>(a)",
    11: "a, b = Split<axis = 2, split = [1, 4]>(x)  c = ReduceSum<axes = [2]>(b)  y = Sub(a, c)",
    12: "a = Unsqueeze<axes = [0, -1]>(x)  b = LogSoftmax<axis = 3>(a)  y = Squeeze<axes = [0]>(b)",
    13: "y = AveragePool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)",
}


@pytest.mark.parametrize("opset", OLD)
def test_old_opsets(opset):
    agrees(model(f"g (float[n, 2, 5, 6] x) => (float[] y) {{ {OLD[opset]} }}", opset), [normal(2, 2, 5, 6)])


@pytest.mark.parametrize("length", [14, "n"])
def test_the_nearest_element_is_not_lost_to_rounding(length):
    """`9 / (18 / 14)` is just under 7 in float64."""
    text = f"""g (float[{length}] x) => (float[18] y) <int64[1] size = {{18}}> {{
      y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", "", size) }}"""
    agrees(model(text), [normal(14)])


def test_nodes_may_be_out_of_order():
    text = """g (float[n] x, bool c) => (float[] y) {
      y = If(c) <then_branch = t () => (float[] p) { p = Neg(b) },
                 else_branch = e () => (float[] q) { q = Abs(a) }>
      b = Add(a, a)  a = Exp(x) }"""
    agrees(model(text), [normal(3), np.array(True)], [normal(3), np.array(False)])
    with pytest.raises(InvalidProgram, match="used before"):
        tolk_mlir.onnx.run_model(
            model("g (float[3] x) => (float[3] y) { y = Add(x, a)  a = Neg(y) }"), normal(3)
        )


def test_the_broadcasting_of_the_first_opsets():
    message = model(
        "g (float[2, 3, 4] x, float[3] z) => (float[] y) { y = Add<broadcast = 1, axis = 1>(x, z) }", 6
    )
    x, z = normal(2, 3, 4), normal(3)
    np.testing.assert_array_equal(tolk_mlir.onnx.run_model(message, [x, z])[0], x + z[:, None])


def test_a_convolutional_network_of_any_height_and_width(device):
    text = """g (float[n, 4, h, w] x) => (float[] y) <float[4] twice = {1, 1, 2, 2}> {
      a = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)
      b = BatchNormalization(a, s, s, s, v)  c = Relu(b)
      d = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(c)
      e = Resize<mode = "linear">(d, "", twice)  y = ConvTranspose<strides = [2, 1]>(e, w) }"""
    message = model(text, w=normal(8, 4, 3, 3) / 4, s=normal(8), v=abs(normal(8)) + 1)
    assert agrees(message, [normal(1, 4, 9, 8)], [normal(2, 4, 6, 11)], device=device).compilations == 1


def test_functions_of_the_model_take_attributes_and_defaults():
    text = """g (float[n] x) => (float[n] y) { a = local.twice<slope = 0.5>(x)  y = local.leak(a) }
    <domain: "local", opset_import: ["": 18]>
    leak <alpha: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    twice <slope> (x) => (y) {
      a = local.leak<alpha: float = @slope>(x)  y = local.leak<alpha: float = @slope>(a) }"""
    (y,) = tolk_mlir.onnx.run_model(model(text), np.array([-16, 3], np.float32))
    assert y.tolist() == [-1, 3]


def test_a_flag_picks_a_branch_and_data_selects_between_them():
    branches = """y = If(c) <then_branch = a () => (float[] p) {{ p = Neg(x) }},
      else_branch = b () => (float[] q) {{ {} }}>"""
    flagged = f"g (float[n] x, bool c) => (float[] y) {{ {branches.format('q = Concat<axis = 0>(x, x)')} }}"
    agrees(model(flagged), [normal(3), np.array(True)], [normal(3), np.array(False)])
    test = "s = ReduceSum<keepdims = 0>(x)  c = Greater(s, zero)"
    selected = (
        f"g (float[n] x) => (float[] y) <float zero = {{0}}> {{ {test} {branches.format('q = Exp(x)')} }}"
    )
    assert agrees(model(selected), [abs(normal(3))], [-abs(normal(3))]).compilations == 1


def test_a_loop_is_written_out_and_may_build_a_sequence():
    text = """g (float[n] x, int64 count) => (float[] y, float[] rows) {
      empty = SequenceEmpty()
      last, items, rows = Loop(count, "", x, empty) <body = b (int64 i, bool c, float[] s, seq(float[]) list)
          => (bool d, float[] t, seq(float[]) longer, float[] row) {
        d = Identity(c)  t = Mul(s, x)  longer = SequenceInsert(list, t)  row = Neg(t) }>
      y = ConcatFromSequence<axis = 0>(items) }"""
    agrees(model(text), [normal(4), np.array(3)], [normal(2), np.array(1)])


@pytest.mark.parametrize(
    ("kind", "gates"), [("RNN<", 1), ("GRU<linear_before_reset = 1, ", 3), ("LSTM<clip = 0.8, ", 4)]
)
def test_recurrences_stop_at_each_sequence_length(kind, gates):
    node = f'y, h = {kind}hidden_size = 5, direction = "bidirectional">(x, w, r, b, lengths)'
    weights = {"w": normal(2, 5 * gates, 3), "r": normal(2, 5 * gates, 5), "b": normal(2, 10 * gates)}
    message = model(
        f"g (float[t, n, 3] x, int32[n] lengths) => (float[] y, float[] h) {{ {node} }}", **weights
    )
    agrees(message, [normal(3, 2, 3), np.array([3, 2], np.int32)])


def test_the_interface():
    backend, x = tolk_mlir.onnx, normal(3)
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    (y,) = backend.run_node(onnx.helper.make_node("Clip", ["x", "", "top"], ["y"]), [x, np.float32(0)])
    np.testing.assert_array_equal(y, np.minimum(x, 0))
    message = model("g (float[3] x, float[3] w) => (float[3] y, float[3] w) { y = Mul(x, w) }", w=x * 2)
    prepared = backend.prepare(message.SerializeToString())
    prepared.run(x)["w"][:] = 0
    np.testing.assert_array_equal(prepared.run(x)["y"], x * (x * 2))
    np.testing.assert_array_equal(prepared.run({"x": x[::-1], "w": x})[0], x[::-1] * x)
