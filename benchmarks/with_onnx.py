"""ONNX files behind the calling convention of a Hugging Face model, under onnxruntime and under Tolk."""

import tempfile
from functools import cache
from pathlib import Path

import torch

from tolk_mlir import settings


class _Output(torch.nn.Module):
    """The model's first output, from its tensor arguments alone."""

    def __init__(self, model, inputs):
        super().__init__()
        self.model, self.inputs = model, inputs
        self.names = [name for name, item in inputs.items() if torch.is_tensor(item)]

    def forward(self, *tensors):
        return self.model(**self.inputs | dict(zip(self.names, tensors, strict=True)))[0]


@cache
def _folder():
    return tempfile.TemporaryDirectory()


def file_of(name, model, inputs):
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    path, module = Path(_folder().name) / f"{name}.onnx", _Output(model, inputs).eval()
    arguments = tuple(inputs[name] for name in module.names)
    torch.onnx.export(module, arguments, path, input_names=module.names, verbose=False)
    return path


class _Runner:
    def __init__(self, load, run):
        self.load, self.run = cache(load), run

    def __call__(self, **inputs):
        self.arrays = {name: item.numpy() for name, item in inputs.items() if torch.is_tensor(item)}
        return [torch.from_numpy(self.run(self.load(), self.arrays)[0])]


def onnxruntime_runner(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.usable_cores()
    return _Runner(lambda: onnxruntime.InferenceSession(path, options), lambda s, arrays: s.run(None, arrays))


def tolk_runner(path):
    import tolk_mlir.onnx

    runner = _Runner(lambda: tolk_mlir.onnx.prepare(path), lambda model, arrays: model.run(arrays))
    runner.runs = lambda: [runner.load().lower(runner.arrays)]
    return runner
