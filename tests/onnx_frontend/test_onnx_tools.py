"""`.onnx` files in the tools, and the weights file that goes beside IR text."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from helpers import normal
from onnx_support import model

import tolk_mlir as tk
from tolk_mlir.tools import tolk_opt, tolk_run

LAYER = "g (float[batch, 32] x) => (float[batch, 32] y) { a = MatMul(x, w)  y = Tanh(a) }"
W, X = normal(32, 32), normal(5, 32, seed=1)


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(LAYER, w=W), "m.onnx")
    np.save("x.npy", X)
    Path("out").mkdir()


@pytest.fixture
def refusal(capsys):
    def run(tool, *arguments):
        assert tool(arguments) == 1
        error = capsys.readouterr().err
        assert "internal" not in error
        return error

    return run


def result_of(path, *options):
    assert tolk_run([path, "--output", "y.npy", *(options or ("--input", "x=x.npy"))]) == 0
    return np.load("y.npy")


def test_a_model_runs_and_is_checked(capsys):
    np.testing.assert_allclose(result_of("m.onnx"), np.tanh(X @ W), atol=1e-5)
    assert tolk_run(["m.onnx", "--check", "--bench", "--size", "batch=3"]) == 0
    assert re.search(r"float32\[3, 32\].*check passed", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("stage", ["graph", "kernel", "tile", "llvm"])
def test_weights_go_beside_the_text_of_any_stage(stage):
    assert tolk_opt(["m.onnx", "--emit", stage, "-o", "out/m.mlir"]) == 0
    assert '"w" in "m.mlir.safetensors"' in Path("out/m.mlir").read_text()
    np.testing.assert_array_equal(safetensors.numpy.load_file("out/m.mlir.safetensors")["w"], W)
    np.testing.assert_array_equal(result_of("out/m.mlir"), result_of("m.onnx"))


def test_either_file_may_be_edited_and_the_pair_moved():
    assert tolk_opt(["m.onnx", "--emit", "graph", "-o", "m.mlir"]) == 0
    Path("m.mlir").write_text(Path("m.mlir").read_text().replace("tolk.tanh", "tolk.abs"))
    np.testing.assert_allclose(result_of("m.mlir"), abs(X @ W), atol=1e-5)
    safetensors.numpy.save_file({"w": W * 2}, "m.mlir.safetensors")
    for source, output in (("m.mlir", "m.mlir"), ("m.mlir", "out/other.mlir")):
        assert tolk_opt([source, "-o", output]) == 0
    Path("m.mlir.safetensors").unlink()
    np.testing.assert_allclose(tk.compile("out/other.mlir")(X), abs(X @ W * 2), atol=1e-4)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.bool_, np.uint64])
def test_every_kind_of_element_survives_the_file(dtype):
    weight = (abs(normal(2048)) * 4).astype(np.int8).astype(dtype)
    onnx.save(model("g () => (float[2048] y) { y = Cast<to = 1>(w) }", 21, w=weight), "m.onnx")
    assert tolk_opt(["m.onnx", "-o", "m.mlir"]) == 0
    np.testing.assert_array_equal(tk.compile("m.mlir")(), weight.astype(np.float32))


def test_large_weights_are_not_printed(capsys, refusal):
    onnx.save(model(LAYER.replace("32", "640"), w=normal(640, 640)), "m.onnx")
    assert tolk_opt(["m.onnx"]) == 0
    text, note = capsys.readouterr()
    assert len(text) < 1000 and "weights are left out" in note
    Path("m.mlir").write_text(text)
    assert "left out when the text was printed" in refusal(tolk_run, "m.mlir")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ('"w" in "../good.safetensors"', "beside the text"),
        ('"w" in "{}/good.safetensors"', "beside the text"),
        ('"w" in "link"', "beside the text"),
        ('"w" in "gone"', "there is no file"),
        ('"w" in "m.mlir"', "cannot read the weights"),
        ('"v" in "m.mlir.safetensors"', "no tensor 'v'"),
        ('"w" in "other"', r"is i32\[32, 32\], not f32\[32, 32\]"),
    ],
)
def test_a_bad_reference_to_weights(reference, message, refusal, tmp_path):
    assert tolk_opt(["m.onnx", "-o", "out/m.mlir"]) == 0
    safetensors.numpy.save_file({"w": W}, "good.safetensors")
    safetensors.numpy.save_file({"w": W.astype(np.int32)}, "out/other")
    Path("out/link").symlink_to(tmp_path / "good.safetensors")
    text = Path("out/m.mlir").read_text()
    Path("out/m.mlir").write_text(text.replace('"w" in "m.mlir.safetensors"', reference.format(tmp_path)))
    assert re.match(rf"out/m.mlir:\d+:\d+: error: .*{message}", refusal(tolk_run, "out/m.mlir"))


def test_an_input_that_is_a_shape_must_be_given_and_becomes_a_constant(refusal):
    onnx.save(model("g (float[5, 32] x, int64[2] to) => (float[] y) { y = Reshape(x, to) }"), "m.onnx")
    assert refusal(tolk_opt, "m.onnx").startswith(
        "m.onnx:1:1: error: Reshape node 'y': the input 'to' decides"
    )
    np.save("to.npy", np.array([16, -1]))
    assert result_of("m.onnx", "--input", "to=to.npy").shape == (16, 10)
    assert tolk_opt(["m.onnx", "--input", "to=to.npy", "-o", "m.mlir"]) == 0
    assert "there is no input 'to'" in refusal(tolk_run, "m.mlir", "--input", "to=to.npy")


def test_files_that_are_not_models(refusal):
    Path("empty.onnx").touch()
    Path("text.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    assert all("not an ONNX model" in refusal(tolk_opt, name) for name in ("empty.onnx", "text.onnx"))
    assert "No such file" in refusal(tolk_run, "gone.onnx")


@pytest.mark.parametrize("name", ['a"\n}\\00 %x @y', "层/../é\x1b[2J", "d0", "min", "0", "__metadata__"])
def test_odd_names_stay_text(name):
    message = model(LAYER, w=W)
    graph = message.graph
    graph.name = graph.node[0].name = graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    graph.input[0].name = graph.node[0].input[0] = f"{name}."
    graph.initializer[0].name = graph.node[0].input[1] = name
    onnx.save(message, "m.onnx")
    expected = result_of("m.onnx", "--input", f"{name}.=x.npy")
    np.testing.assert_allclose(expected, np.tanh(X @ W), atol=1e-5)
    assert tolk_opt(["m.onnx", "--print-debuginfo", "-o", 'é "m".mlir']) == 0
    np.testing.assert_array_equal(tk.compile('é "m".mlir')(X), expected)
    np.testing.assert_allclose(tk.onnx.run_model(message, X, "sim:sm_80")[0], expected, atol=1e-5)
