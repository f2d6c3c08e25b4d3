"""Models and calls that must be refused, clearly."""

import random

import numpy as np
import onnx
import pytest
from helpers import normal
from onnx_support import model

import tolk_mlir.onnx
from tolk_mlir.outcome import InvalidInput, InvalidProgram, TolkError, Unsupported

LINEAR = "g (float[n, 4] x) => (float[n, 4] y) { a = MatMul(x, w)  y = Softmax<axis = 1>(a) }"


def test_an_unknown_operator_is_refused_before_any_call():
    with pytest.raises(InvalidProgram, match=r"<model>:2:1: the operator 'NonZero'") as caught:
        tolk_mlir.onnx.prepare(model("g (float[4] x) => (int64[] y) { a = Neg(x)  y = NonZero(a) }"))
    assert isinstance(caught.value.cause, Unsupported)


@pytest.mark.parametrize(
    ("body", "cause", "message"),
    [
        ("a = Cast<to = 7>(x)  s = ReduceMax(a)  y = ConstantOfShape(s)", Unsupported, "the data in 'x'"),
        ("y = Cast<to = 8>(x)", Unsupported, "element type string"),
        ("a = Cast<to = 11>(x)  y = Add(x, a)", InvalidInput, "Add node 'y': its inputs must have one type"),
        ("y = Cast<to = 7>(x)", InvalidInput, "declared as f32"),
        ("y = Relu(nothing)", InvalidInput, "'nothing' is used before"),
        ("y = Softmax<axis = 3>(x)", InvalidInput, "axis 3 is out of bounds"),
        ("y = Relu<leak = 1.0>(x)", InvalidInput, "no attribute 'leak'"),
        ("y = Add(x)", InvalidInput, "cannot take 1 inputs"),
        ("y = local.again(x)", Unsupported, "nest more than"),
    ],
)
def test_a_refusal_says_what_is_wrong(body, cause, message):
    function = '<domain: "local", opset_import: ["local": 1]> again (x) => (y) { y = local.again(x) }'
    with pytest.raises(InvalidProgram, match=message) as caught:
        tolk_mlir.onnx.run_model(
            model(f"g (float[100] x) => (float[] y) {{ {body} }} {function}"), normal(100)
        )
    assert isinstance(caught.value.cause, cause)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "takes 1 inputs"),
        ({}, "'x' is missing"),
        ({"x": normal(2, 4), "z": 1}, "'z' is not an input"),
        ([normal(2, 5)], r"must be float32\['n', 4\], not float32\[2, 5\]"),
        ([np.ones((2, 4))], "not float64"),
    ],
)
def test_wrong_inputs(inputs, message):
    prepared = tolk_mlir.onnx.prepare(model(LINEAR, w=normal(4, 4)))
    prepared.run(normal(2, 4))
    with pytest.raises(InvalidProgram, match=message):
        prepared.run(inputs)


def test_an_index_out_of_range_raises():
    prepared = tolk_mlir.onnx.prepare(
        model("g (int64[n] i) => (float[] y) { y = Gather(w, i) }", w=normal(9, 9))
    )
    with pytest.raises(IndexError):
        prepared.run(np.array([1, 9]))


def test_a_damaged_file_is_refused_or_still_a_model(tmp_path):
    whole, generator, refused = model(LINEAR, w=normal(4, 4)).SerializeToString(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] = generator.randrange(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            tolk_mlir.onnx.import_file(tmp_path / "m.onnx").verify()
        except TolkError:
            refused += 1
    assert 100 < refused < 400


@pytest.fixture
def external(tmp_path):
    """Saves a model whose weight is said to be at some place. Good bytes lie in and outside its folder."""
    (tmp_path / "model").mkdir()
    for place in ("outside.bin", "model/inside.bin"):
        (tmp_path / place).write_bytes(np.eye(4, dtype=np.float32).tobytes())
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "outside.bin")
    (tmp_path / "model/up").symlink_to(tmp_path)

    def save(location, **more):
        message = model(LINEAR, w=normal(4, 4))
        onnx.external_data_helper.set_external_data(message.graph.initializer[0], location, **more)
        message.graph.initializer[0].ClearField("raw_data")
        (tmp_path / "model/m.onnx").write_bytes(message.SerializeToString())
        return tmp_path / "model/m.onnx"

    return save


def test_external_data_is_read_from_the_folder_of_the_model(external, monkeypatch):
    path, x = external("inside.bin"), normal(2, 4)
    np.testing.assert_allclose(
        tolk_mlir.onnx.run_model(path, x)[0], np.exp(x) / np.exp(x).sum(1)[:, None], 1e-6
    )
    monkeypatch.chdir(path.parent)
    with pytest.raises(InvalidProgram, match="give the model's path"):
        tolk_mlir.onnx.prepare(path.read_bytes())
    with pytest.raises(InvalidProgram, match="cannot read the tensor 'w'"):
        tolk_mlir.onnx.prepare(external("inside.bin", offset=8, length=2**40))


@pytest.mark.parametrize(
    "place", ["../outside.bin", "{}/outside.bin", "link.bin", "up/outside.bin", "gone", ""]
)
def test_external_data_cannot_be_anywhere_else(external, tmp_path, place):
    with pytest.raises(InvalidProgram, match="cannot read the tensor 'w'"):
        tolk_mlir.onnx.prepare(external(place.format(tmp_path), basepath=str(tmp_path)))
