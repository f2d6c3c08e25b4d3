"""Quantised weights through PyTorch and ONNX."""

import ml_dtypes
import numpy as np
import pytest
from helpers import normal

import tolk_mlir as tk
from tolk_mlir.runtime.binding import Binder

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("name, rows", [("int4/g32", 1), ("fp8/channel", 20)])
@torch.no_grad()
def test_frozen_torch_weights(name, rows):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(70, 128), torch.nn.ReLU(), torch.nn.Linear(128, 40))
    compiled, x = (
        torch.compile(model, backend="tolk", options={"freeze": True, "weights": name}),
        torch.randn(rows, 70),
    )

    def linear(x, layer):
        return x @ tk.quantize(layer.weight.numpy().T, name).dequantize().astype(float) + layer.bias.numpy()

    for _ in range(2):
        expected = linear(np.maximum(linear(x.numpy(), model[0]), 0), model[2])
        np.testing.assert_allclose(compiled(x), expected, atol=1e-5)
        model[0].weight.mul_(3)


@pytest.mark.parametrize("options", [{"weights": "int4/g32"}, {"freeze": True, "weights": "fp8/token"}])
def test_torch_options_are_checked(options):
    torch.compiler.reset()
    with pytest.raises(Exception, match="needs 'freeze': True, and is one of"):
        torch.compile(torch.nn.Linear(4, 4), backend="tolk", options=options)(torch.ones(4))


def test_fp8_tensors_cross_from_torch():
    x = torch.arange(-8.0, 8).to(torch.float8_e4m3fn)
    y = torch.compile(lambda x: (x.float() * 3).to(torch.float8_e5m2), backend="tolk")(x)
    assert y.dtype is torch.float8_e5m2 and torch.equal(y.float(), (x.float() * 3).to(y.dtype).float())


def run_onnx(body, x, device, **weights):
    """Checks our result against onnxruntime's, and gives the bytes of our temporaries."""
    import tolk_mlir.onnx

    header = '<ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g (float{list(x.shape)} x) => (float[?, ?] y) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in weights.items())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]
    prepared = tolk_mlir.onnx.prepare(model, device)
    np.testing.assert_allclose(prepared.run([x])[0], theirs, atol=1e-5 * abs(theirs).max())
    lowered, arrays = prepared.lower([x])
    return Binder(lowered.program).bind(arrays).arena


@pytest.mark.parametrize(
    "rows, depth, columns, bits, block, zeros",
    [
        (1, 512, 256, 4, 32, None),
        (40, 512, 256, 4, 128, "packed"),
        (3, 100, 37, 4, 16, "packed"),
        (2, 96, 20, 4, 32, "float"),
        (2, 96, 20, 8, 32, "packed"),
        (2, 96, 20, 2, 32, None),
    ],
)
def test_matmul_n_bits(rows, depth, columns, bits, block, zeros, device):
    rng, blocks = np.random.default_rng(0), -(-depth // block)
    weights = {
        "b": rng.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "s": normal(columns, blocks),
        "bias": normal(columns),
    }
    if zeros:
        packed = rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
        weights["z"] = packed if zeros == "packed" else normal(columns, blocks, seed=2) + 8
    attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
    body = f'y = com.microsoft.MatMulNBits<{attributes}>(x, b, s, {"z" if zeros else chr(34) * 2}, "", bias)'
    # A GPU may keep partial sums, but there is no room for the weight, even as it is packed.
    assert run_onnx(body, normal(rows, depth), device, **weights) < weights["b"].nbytes


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
def test_dequantize_linear_fuses_into_its_product(rows, dtype, device):
    rng, info = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    w, z = (rng.integers(info.min, info.max + 1, (n, 256)).astype(dtype) for n in (512, 16))
    body = "d = DequantizeLinear<axis=0, block_size=32>(w, s, z) y = MatMul(x, d)"
    assert run_onnx(body, normal(rows, 512), device, w=w, s=normal(16, 256), z=z) < w.size // 2
