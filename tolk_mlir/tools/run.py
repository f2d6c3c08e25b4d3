"""`tolk-run`: compiles a file, runs it, and optionally checks and times it.

An error, or a failed check, is a diagnostic on stderr and exit status 1, and leaves the output file alone.
"""

from __future__ import annotations

import argparse
import io
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import interpreter, settings
from tolk_mlir.artifact.program import Storage
from tolk_mlir.driver import Lowered, compile_module, gpu_index
from tolk_mlir.driver.report import Timing
from tolk_mlir.driver.stages import entry_of, stage_of
from tolk_mlir.driver.text import parse_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.support import remarks
from tolk_mlir.tools.common import IMPORTERS, Source, add_common_options, refuse, run_tool, write_output
from tolk_mlir.tools.inputs import DEFAULT_SIZE, Array, load_arrays, make_arguments, parse_sizes
from tolk_mlir.tools.listings import columns

TOOL = "tolk-run"
BENCH_SECONDS = 0.3
BENCH_RUNS = 1000


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(TOOL, description="Compile a file and run it.", allow_abbrev=False)
    add = parser.add_argument
    add("file", help=", ".join(["IR text at any stage (- is stdin)", *IMPORTERS]))
    add("--device", default="cpu", help="cpu, cuda, cuda:N, sim:sm_80 or sim:sm_90a")
    add("--input", action="append", default=[], metavar="NAME=FILE.npy", help="any other input is random")
    add("--size", action="append", default=[], metavar="SYMBOL=N", help=f"{DEFAULT_SIZE} by default")
    add("--seed", type=int, default=0, help="of the random inputs")
    add("-p", "--passes", action="append", help="a whole pipeline, in place of the default")
    add("-o", "--output", metavar="FILE", help="one result as .npy; any number, and updated inputs, as .npz")
    add("--check", action="store_true", help="judge the results against the interpreter")
    add("--against", metavar="FILE", help="--check, with this graph as the reference")
    add("--bench", action="store_true", help="print a row of times for each kernel")
    add_common_options(parser)
    return parser


def _load(source: Source, given: dict[str, Array], sizes: Mapping[str, int]) -> ModuleOp:
    module = source.imported(given, sizes) if source.is_model else parse_module(source.text, source.name)
    verify(module)
    return module


def _summary(name: str, array: Array) -> str:
    shown = np.array2string(array.reshape(-1), threshold=8, precision=6, max_line_width=200)
    return f"{name}: {array.dtype}{list(array.shape)} {shown}"


def _count(lowered: Lowered, count: Callable[..., Sequence[Any]], arguments: Sequence[Array]) -> str:
    """How each launch uses memory, for a device whose times would mean nothing."""
    program = lowered.program
    rows = [
        (
            program.kernels[launch.kernel].name,
            f"{counters.sectors_per_request:.1f}",
            *map(
                str,
                (
                    counters.global_requests,
                    counters.shared_requests,
                    counters.bank_conflicts,
                    counters.tensor_core_instructions,
                ),
            ),
        )
        for launch, counters in zip(
            program.launches, count(*lowered.with_updates_copied(arguments)), strict=True
        )
    ]
    titles = ("kernel", "sectors/request", "global requests", "shared requests", "bank conflicts", "mma")
    return columns([titles, *rows], right_from=1)


def _bench(lowered: Lowered, arguments: Sequence[Array]) -> str:
    """The median of each launch, and of the whole call."""
    if count := getattr(lowered.load(), "count", None):
        return _count(lowered, count, arguments)
    runs: list[list[Timing]] = []
    calls: list[float] = []
    end = time.perf_counter() + BENCH_SECONDS
    while not runs or (len(runs) < BENCH_RUNS and time.perf_counter() < end):
        runs.append(lowered.profile(*arguments))
        copies = lowered.with_updates_copied(arguments)
        start = time.perf_counter()
        lowered.load()(*copies)
        calls.append(time.perf_counter() - start)
    rows = [
        row[0]._replace(seconds=statistics.median(t.seconds for t in row)) for row in zip(*runs, strict=True)
    ]
    totals = sum(row.operations for row in rows), sum(row.traffic for row in rows)
    rows.append(Timing(f"whole call (median of {len(calls)})", statistics.median(calls), *totals))
    return columns([("kernel", "time", "arithmetic", "memory"), *(row.cells() for row in rows)], right_from=1)


def _serialise(path: str, outputs: Mapping[str, Any]) -> bytes:
    stream = io.BytesIO()
    if path.endswith(".npz"):
        np.savez(stream, **outputs)
    elif len(outputs) == 1:
        np.save(stream, *outputs.values())
    else:
        raise refuse(f"there are {len(outputs)} outputs, so --output needs a .npz file")
    return stream.getvalue()


def _run(options: argparse.Namespace, source: Source) -> int:
    if options.seed < 0 or options.output == "-":
        raise refuse("--seed cannot be negative" if options.seed < 0 else "--output needs a file")
    given, sizes = load_arrays(options.input), parse_sizes(options.size)
    with remarks.collect() as found:
        module = _load(source, given, sizes)
    reference = (
        _load(Source(options.against), dict(given), sizes)
        if options.against
        else module
        if options.check
        else None
    )
    if reference is not None and stage_of(reference) != "graph":
        raise refuse(f"a check needs a graph, and this is {stage_of(reference)} IR: give one with --against")
    arguments = make_arguments(entry_of(module), given, sizes, options.seed)
    lowered = compile_module(module, options.device, options.passes, remarks=found)
    for origin, message, location in lowered.remarks if options.remarks else ():
        source.report("remark", f"{message} [{origin}]", location, TOOL)

    after = lowered.with_updates_copied(arguments)
    try:
        results = lowered.run(*after)
    except IndexError as error:
        raise CauseAt(Phase.SYNC, InvalidInput("index", str(error))) from None
    outputs = {f"result{position}": result for position, result in enumerate(results)}
    for buffer, array in zip(lowered.program.buffers, after, strict=False):
        if buffer.storage is Storage.UPDATED:
            outputs[f"updated_{buffer.name}"] = array
    for name, array in outputs.items():
        print(_summary(name, array))
    if reference is not None:
        tf32 = lowered.target.family != "cpu" and settings.ALLOW_TF32.on_device(gpu_index(options.device))
        verdict = interpreter.expect(reference, arguments, tf32=tf32).judge(results, after)
        if not verdict.ok:
            source.report("error", f"the check failed: {verdict}", None, TOOL)
            return 1
        print(f"check passed: {verdict}")
    if options.bench:
        print(_bench(lowered, arguments), end="")
    if options.output:
        write_output(options.output, _serialise(options.output, outputs))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    source = Source(options.file)
    return run_tool(TOOL, options, source, lambda: _run(options, source))
