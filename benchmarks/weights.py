"""Narrow weights on the CPU.

    python -m benchmarks.weights products [--rows 1 16] [--size 8192] [--peers numpy xla]
    python -m benchmarks.weights decode [--runners tolk-frozen inductor] [--llama-cpp FOLDER]

`products` times an f32 activation times a square weight in each format, against the best f32 peer. `decode`
times SmolLM2-135M. Each runner has a process of its own, and our results are checked.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import tolk_mlir as tk
from benchmarks.cpu import KEEP_FREED_MEMORY
from benchmarks.measure import median_seconds, mismatch
from benchmarks.rows import Row
from benchmarks.runners import RUNNERS

PLAIN = {"f32 array": np.float32, "bf16 array": ml_dtypes.bfloat16, "f16 array": np.float16}
FORMATS = ("bf16", "fp8/channel", "int8/channel", "int8/g32", "int4/g32", "mxfp4/g32", "nvfp4/g16")
SECONDS = 0.4


def product(x, w):
    return x @ w


def time_product(runner, rows, size):
    generator = np.random.default_rng(0)
    x, w = (generator.standard_normal((count, size), np.float32) for count in (rows, size))
    if runner in RUNNERS:
        calls = RUNNERS[runner](Row("product", "", product, (), None), [x, w])
    else:
        stored = w.astype(PLAIN[runner]) if runner in PLAIN else tk.quantize(w, runner)
        w = stored if runner in PLAIN else stored.dequantize()
        calls = [partial(tk.jit(product), x, stored)]
    seconds, result = min((median_seconds(call, SECONDS) for call in calls), key=lambda pair: pair[0])
    if problem := mismatch(result, [x.astype(np.float64) @ w.astype(np.float64)], x.dtype):
        raise SystemExit(f"{runner}: {problem}")
    return seconds


def in_own_process(is_peer, module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | (KEEP_FREED_MEMORY if is_peer else {})
    output = subprocess.run(command, env=environment, check=True, text=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def products(options):
    for rows in options.rows:
        print(f"{rows}x{options.size}x{options.size}\n{'':16}{'ms':>8}{'against the best peer':>24}")
        best = np.inf
        for runner in (*options.peers, *options.formats):
            is_peer = runner in options.peers
            seconds = in_own_process(is_peer, "benchmarks.weights", "one", runner, rows, options.size)
            best = min(best, seconds) if is_peer else best
            print(
                f"{runner:16}{seconds * 1e3:8.2f}" + ("" if is_peer else f"{best / seconds:23.2f}x"),
                flush=True,
            )


def decode(options):
    from benchmarks import language_model, with_llama_cpp

    print(f"{'':18}{'tokens/s':>9}{'first, s':>10}{'choices as eager':>18}")
    for runner in options.runners or language_model.RUNNERS:
        row = in_own_process(not runner.startswith("tolk"), "benchmarks.language_model", runner)
        print(
            f"{runner:18}{row['tokens_per_second']:9.1f}{row['first']:10.1f}{row['agreement']:18.0%}",
            flush=True,
        )
    if options.llama_cpp:
        with tempfile.TemporaryDirectory() as folder:
            with_llama_cpp.write_gguf(language_model.CHECKPOINT, source := Path(folder, "source.gguf"))
            for kind in with_llama_cpp.KINDS:
                speed = with_llama_cpp.tokens_per_second(
                    options.llama_cpp, source, kind, language_model.TOKENS
                )
                print(f"{'llama.cpp ' + kind:18}{speed:9.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    table = commands.add_parser("products")
    table.add_argument("--rows", nargs="+", type=int, default=[1])
    table.add_argument("--size", type=int, default=8192)
    table.add_argument(
        "--peers", nargs="+", choices=RUNNERS, default=["numpy", "torch", "inductor", "xla", "iree"]
    )
    table.add_argument("--formats", nargs="*", default=[*PLAIN, *FORMATS])
    table.set_defaults(run=products)
    model = commands.add_parser("decode")
    model.add_argument("--runners", nargs="+")
    model.add_argument("--llama-cpp", metavar="FOLDER", help="where llama-bench and llama-quantize are")
    model.set_defaults(run=decode)
    one = commands.add_parser("one", help="the seconds of one product")
    for name, kind in (("runner", str), ("rows", int), ("size", int)):
        one.add_argument(name, type=kind)
    one.set_defaults(run=lambda options: print(time_product(options.runner, options.rows, options.size)))
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
