import numpy as np
import onnx
import onnxruntime

import tolk_mlir.onnx


def model(text, opset=18, **weights):
    """From ONNX's own text syntax."""
    message = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}')
    message.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in weights.items())
    return message


def agrees(message, *calls, device="cpu", tolerance=2e-5):
    """Compares each call, a list of arrays, with onnxruntime's. Returns the prepared model."""
    prepared = tolk_mlir.onnx.prepare(message, device)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = message.SerializeToString() if isinstance(message, onnx.ModelProto) else message
    session = onnxruntime.InferenceSession(source, options)
    for arrays in calls:
        expected = session.run(None, dict(zip(prepared.input_names, arrays, strict=True)))
        for ours, theirs in zip(prepared.run(arrays), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
    return prepared
