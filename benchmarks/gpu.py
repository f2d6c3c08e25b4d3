"""Test the `cuda` device, and then time it against PyTorch, eager (cuBLAS, cuDNN, SDPA) and compiled.

    python -m benchmarks.gpu [--out results.jsonl] [--groups memory matmul] [--only REGEX] [--no-tests]

Every runner is captured in a CUDA graph and timed with events, so no figure holds any of Python's time.
Runners take turns of 10 ms, with a rest before each, and a figure is the median of its turns. Inputs are
random, and every result is checked against float64. A line is written as soon as its row is done.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tolk_mlir as tk
from benchmarks import rows, with_torch
from benchmarks.gpu_rows import ATTENTION, GPU_ROWS, GROUPS, MEMORY, WEIGHTS
from tolk_mlir.runtime import get_device
from tolk_mlir.support.cores import usable_cores

TURNS = 7
TURN_SECONDS = 0.005
MOST_REPEATS = 200
TOLERANCES = {"float8_e4m3fn": 8e-3, "bfloat16": 8e-3, "float16": 1e-3, "float32": 2e-5, "float64": 1e-12}
"""Of the norm of the error over that of the result."""
SDPA = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def inputs_of(row):
    generator = torch.Generator("cuda").manual_seed(0)

    def make(shape, dtype, below):
        draw = torch.randn if below is None else torch.rand
        values = draw(shape, generator=generator, device="cuda") * (below or 1)
        return values.to(getattr(torch, np.dtype(dtype).name))

    return [make(*each) for each in row.inputs]


def our_inputs(entry, inputs):
    if not entry.format:
        return inputs
    return [inputs[0], tk.jit(lambda weight: tk.quantize(weight, entry.format), device="cuda")(inputs[1])]


def torch_form(row):
    return getattr(with_torch, row.function.__name__, row.function)


def captured(call):
    """A function that gives the GPU's seconds for one `call`, and what the call returns."""
    results = call()
    once = _timer(call, 1)()
    return _timer(call, max(1, min(MOST_REPEATS, int(TURN_SECONDS / once)))), results


def _timer(call, repeats):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()

    def seconds():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay keeps the GPU busy while the host launches the second.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / repeats

    return seconds


def rested(timer):
    """Tensor cores at full tilt reach the power limit, and the next runner would get a lower clock."""
    time.sleep(4 * TURN_SECONDS)
    return timer()


def runners(entry, inputs, own):
    """By name, functions that run the row once. Ours takes `own` for its inputs."""
    row, form = entry.row, torch_form(entry.row)
    torch.backends.cuda.matmul.allow_tf32 = entry.tf32
    ours = tk.jit(row.function, device="cuda", dynamic=row.dynamic)

    def tolk():
        with tk.settings.context(**entry.settings(get_device("cuda").target.name)):
            return ours(*own)

    def by_backend(backend):
        with sdpa_kernel(backend):
            return form(*inputs)

    found = {"tolk": tolk, "torch": partial(form, *inputs)}
    if row.group == ATTENTION:
        return found | {name: partial(by_backend, backend) for name, backend in SDPA.items()}
    plain_product = entry.operations and row.function.__name__.startswith("matmul")
    if row.group not in (rows.UNTUNED, WEIGHTS) and not plain_product:
        torch.compiler.reset()
        found["compile"] = partial(torch.compile(form, dynamic=False), *inputs)
    if row.group == rows.FUSED:
        # Our kernels are launched early by default. Inductor's are if it is asked.
        options = {"triton.enable_pdl": True}
        found["compile, early"] = partial(torch.compile(form, dynamic=False, options=options), *inputs)
    return found


def error_of(results, expected):
    pairs = zip(rows.as_list(results), rows.as_list(expected), strict=True)
    return max(float((got.double() - want.double()).norm() / want.double().norm()) for got, want in pairs)


def reference(row, inputs):
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    if row.group != ATTENTION:
        return torch_form(row)(*wide)
    heads = zip(*(each.flatten(0, 1).split(4) for each in wide), strict=True)
    return torch.cat([torch_form(row)(*part) for part in heads]).view_as(inputs[0])


def measure(name):
    entry = GPU_ROWS[name]
    inputs = inputs_of(entry.row)
    own = our_inputs(entry, inputs)
    if entry.format:
        # The peers get the values that we do, as far as their type holds them.
        exact = tk.jit(lambda weight: weight.dequantize(), device="cuda")(own[1])
        expected, inputs[1] = reference(entry.row, [inputs[0], exact]), exact.to(inputs[1].dtype)
    else:
        expected = reference(entry.row, inputs)
    tolerance = TOLERANCES.get("float16" if entry.tf32 else np.dtype(entry.row.inputs[0].dtype).name, 0)
    record = {"row": name, "group": entry.row.group, "operations": entry.operations, "failures": {}}
    record["bytes"] = sum(each.nbytes for each in own)
    timers = {}
    for runner, call in runners(entry, inputs, own).items():
        try:
            if runner == "tolk" and any(each.dtype == torch.int64 for each in inputs):
                # A call that must read back the error word cannot be captured, but its kernels can.
                lowered = tk.jit(entry.row.function, device="cuda").lower(*inputs)
                timer, results = partial(lowered.load().benchmark, *inputs), call()
            else:
                timer, results = captured(call)
        except Exception as error:
            record["failures"][runner] = f"{type(error).__name__}: {str(error).strip()[:200]}"
            continue
        if not (error := error_of(results, expected)) <= tolerance:
            record["failures"][runner] = f"an error of {error:.1e}"
            continue
        timers[runner] = timer
        if runner == "tolk":
            record["bytes"] += sum(result.nbytes for result in rows.as_list(results))
    turns = [{runner: rested(timer) for runner, timer in timers.items()} for _ in range(TURNS)]
    record["seconds"] = {runner: statistics.median(turn[runner] for turn in turns) for runner in timers}
    return record


def warm(name):
    """Fill both compilers' caches. `measure` reports whatever fails."""
    with contextlib.suppress(Exception):
        entry = GPU_ROWS[name]
        inputs = inputs_of(entry.row)
        for call in runners(entry, inputs, our_inputs(entry, inputs)).values():
            call()
    torch.cuda.empty_cache()


def copy_bandwidth():
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    # In a graph, `copy_` goes to the copy engines, which are slower than a kernel.
    timer, _ = captured(partial(torch.mul, source, 1, out=target))
    return 2 * source.nbytes / statistics.median(timer() for _ in range(TURNS))


def describe(record, bandwidth):
    seconds = record["seconds"]
    cells = [f"{runner} {value * 1e6:.1f}" for runner, value in seconds.items()]
    if "tolk" in seconds and len(seconds) > 1:
        best = min(value for runner, value in seconds.items() if runner != "tolk")
        cells.append(f"{best / seconds['tolk']:.2f}x the best")
        if record["operations"]:
            cells.append(f"{record['operations'] / seconds['tolk'] / 1e12:.0f} TFLOP/s")
        elif record["group"] in (MEMORY, WEIGHTS):
            cells.append(f"{record['bytes'] / seconds['tolk'] / bandwidth:.0%} of copy")
    cells += (f"{runner} FAILED: {reason}" for runner, reason in record["failures"].items())
    return f"{record['row']:<44} {', '.join(cells)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-results.jsonl"))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--only", default="", help="take the rows whose names match this")
    parser.add_argument("--no-tests", action="store_true")
    options, start = parser.parse_args(), time.perf_counter()
    names = [n for group in options.groups for n, entry in GPU_ROWS.items() if entry.row.group == group]
    names = [name for name in names if re.search(options.only, name)]

    failed = False
    if not options.no_tests:
        command = [sys.executable, "-m", "pytest", "-q", "-n", str(usable_cores()), "--device", "cuda"]
        failed = (
            subprocess.run(
                [*command, "-k", "cuda or hardware"], cwd=Path(__file__).parents[1], check=False
            ).returncode
            != 0
        )
    # PyTorch would otherwise let cuDNN round f32 convolutions to tf32, which we do only when asked.
    torch.backends.cudnn.allow_tf32 = False
    with ProcessPoolExecutor(min(usable_cores(), 12), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(warm, names))

    bandwidth, ratios = copy_bandwidth(), defaultdict(list)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy {bandwidth / 1e9:.0f} GB/s; µs")
    with options.out.open("w") as out:
        for name in names:
            record = measure(name) | {"card": torch.cuda.get_device_name(), "bandwidth": bandwidth}
            print(json.dumps(record), file=out, flush=True)
            print(describe(record, bandwidth), flush=True)
            failed |= "tolk" in record["failures"]
            seconds = record["seconds"]
            if record["group"] == rows.FUSED and "tolk" in seconds:
                for runner in seconds.keys() - {"tolk"}:
                    ratios[runner].append(seconds[runner] / seconds["tolk"])
    for runner, found in sorted(ratios.items()):
        print(
            f"{len(found)} fused rows: {statistics.geometric_mean(found):.2f}x {runner}, as a geometric mean"
        )
    print(f"{time.perf_counter() - start:.0f} s in all")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
