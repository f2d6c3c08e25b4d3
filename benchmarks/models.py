"""Whole models from Hugging Face, in float32 on the CPU: each call's time, the first call's, and peak memory.

    python -m benchmarks.models [--models gpt2 ...] [--runners tolk ...] [--profile]

Each runner has a process of its own and empty caches, and its result is checked against eager PyTorch's.
The first call is given in seconds: whole; from when Dynamo has captured the graph; and from when AOTAutograd
has made an ATen graph of that. All three take in the back end's imports and the packing of weights.
`training` is a small GPT-2's loss and gradients.

`--profile` adds the slowest kernels of our runners. The ONNX runners take the published ONNX MiniLM, whose
sizes are symbolic, and `torch.onnx`'s export of the others; their first call includes reading the file, and
their memory includes PyTorch's copy of the model.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import product

import torch

from benchmarks import with_onnx
from benchmarks.cpu import KEEP_FREED_MEMORY
from benchmarks.measure import median_seconds
from benchmarks.tracing import tracing_times

TOLERANCE = 1e-4
"""Of the result's largest magnitude."""
TIMES = ("first", "from Dynamo", "from ATen")


def gpt2(transformers):
    model = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    return model, {"input_ids": torch.randint(50257, (1, 128)), "use_cache": False}


def minilm(transformers):
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return model, {"input_ids": torch.randint(30522, (8, 128)), "attention_mask": torch.ones(8, 128).long()}


def resnet50(transformers):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def training(transformers):
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": 2048, "n_positions": 128, "n_embd": 256, "n_layer": 4, "n_head": 4}
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    tokens = torch.randint(config.vocab_size, (8, config.n_positions))
    model = transformers.GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"
    return model, {"input_ids": tokens, "labels": tokens, "use_cache": False}


def inductor_frozen(model):
    torch._inductor.config.freezing = True
    return torch.compile(model)


MODELS = {model.__name__: model for model in (gpt2, minilm, resnet50, training)}
RUNNERS = {
    "eager": lambda model: model,
    "inductor": torch.compile,
    "inductor-frozen": inductor_frozen,
    "tolk": lambda model: torch.compile(model, backend="tolk"),
    "tolk-frozen": lambda model: torch.compile(model, backend="tolk", options={"freeze": True}),
    "onnxruntime": with_onnx.onnxruntime_runner,
    "tolk-onnx": with_onnx.tolk_runner,
}


def slowest_kernels(call, known_runs, count=16):
    from tolk_mlir.frontends.torch import record

    with record() as runs:
        call()
    totals = defaultdict(list)
    for lowered, arguments in known_runs() if known_runs else runs:
        for rows in zip(*(lowered.profile(*arguments) for _ in range(5)), strict=True):
            totals[rows[0].kernel].append(min(rows, key=lambda row: row.seconds))
    lines = []
    for name, rows in sorted(totals.items(), key=lambda item: -sum(row.seconds for row in item[1]))[:count]:
        seconds, operations = sum(row.seconds for row in rows), sum(row.operations for row in rows)
        rate = operations / seconds / 1e9
        lines.append(f"  {seconds * 1e3:7.2f} ms {len(rows):3} launches {rate:5.0f} GFLOP/s  {name}")
    return lines


def training_step(compiled, model, inputs):
    """The loss and its gradients. Returns the first weight's."""
    model.zero_grad()
    with torch.enable_grad():
        compiled(**inputs)[0].backward()
    return next(model.parameters()).grad


@torch.no_grad()
def measure(model_name, runner, seconds, profile):
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, inputs = MODELS[model_name](transformers)

    def call(runnable):
        return training_step(runnable, model, inputs) if model.training else runnable(**inputs)[0]

    expected = call(model)
    source = with_onnx.file_of(model_name, model, inputs) if "onnx" in runner else model
    with tracing_times() as tracing:
        start = time.perf_counter()
        compiled = RUNNERS[runner](source)
        call(compiled)
        first = time.perf_counter() - start
    each, result = median_seconds(partial(call, compiled), seconds)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    error = ((result - expected).abs().max() / expected.abs().max()).item()
    shown = profile and runner.startswith("tolk")
    kernels = slowest_kernels(partial(call, compiled), getattr(compiled, "runs", None)) if shown else []
    times = {"first": first, "from Dynamo": first - each - tracing["Dynamo"]}
    times["from ATen"] = times["from Dynamo"] - tracing["AOTAutograd"]
    return {"seconds": each, "peak": peak, "error": error, "kernels": kernels, **times}


def in_own_process(model, runner, options, folder):
    caches = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "CACHEDB": f"{folder}/tolk"}
    environment = os.environ | caches | ({} if runner.startswith("tolk") else KEEP_FREED_MEMORY)
    job = json.dumps([model, runner, options.seconds, options.profile])
    command = [sys.executable, "-m", "benchmarks.models", "--job", job]
    output = subprocess.run(command, env=environment, check=True, text=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def show(model, runner, row):
    """Returns whether the result was wrong."""
    wrong = not row["error"] <= TOLERANCE
    times = "".join(f"{row[name]:13.2f}" for name in TIMES)
    figures = f"{row['seconds'] * 1e3:10.1f}{times}{row['peak']:10.0f}{row['error']:9.0e}"
    print(f"{model:10}{runner:23}{figures}{'  WRONG' * wrong}", *row["kernels"], sep="\n", flush=True)
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--seconds", type=float, default=3.0, help="of timed calls for each row")
    parser.add_argument(
        "--warm", action="store_true", help="start each compiler again on the cache that it left"
    )
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(measure(*json.loads(options.job))))
        return 0
    times = "".join(f"{name:>13}" for name in TIMES)
    print(f"{'model':10}{'runner':23}{'ms a call':>10}{times}{'peak MiB':>10}{'error':>9}")
    wrong = False
    for model, runner in product(options.models, options.runners):
        if model == training.__name__ and ("onnx" in runner or "frozen" in runner):
            continue
        with tempfile.TemporaryDirectory() as folder:
            wrong |= show(model, runner, in_own_process(model, runner, options, folder))
            if options.warm and runner.startswith(("tolk", "inductor")):
                wrong |= show(model, f"{runner}, warm", in_own_process(model, runner, options, folder))
    return wrong


if __name__ == "__main__":
    sys.exit(main())
