"""`tolk-run`: compiles a file, runs it, and optionally checks, times, compares or bisects it.

An error, or a failed check, is a diagnostic on stderr and exit status 1, and leaves the output file alone.
"""

from __future__ import annotations

import argparse
import io
from collections.abc import Mapping, Sequence
from contextvars import Context
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import interpreter, settings
from tolk_mlir.artifact.program import Storage
from tolk_mlir.driver import Lowered, compile_module, gpu_index
from tolk_mlir.driver.lowered import prepare
from tolk_mlir.driver.stages import entry_of, failed_pass, stage_of
from tolk_mlir.driver.verify import verify
from tolk_mlir.driver.watching import watching
from tolk_mlir.outcome import CauseAt, InvalidInput, Location, Phase
from tolk_mlir.support import remarks
from tolk_mlir.tools import timing
from tolk_mlir.tools.bisection import bisect
from tolk_mlir.tools.common import Session, add_common_options, check_files, run_tool
from tolk_mlir.tools.compare import compare
from tolk_mlir.tools.crash import with_reproducer
from tolk_mlir.tools.inputs import (
    DEFAULT_SIZE,
    Array,
    array_files,
    load_arrays,
    make_arguments,
    parse_sizes,
    saveable,
)
from tolk_mlir.tools.judge import Judge, Outcome, drift
from tolk_mlir.tools.outputs import write_output
from tolk_mlir.tools.report.page import Measured
from tolk_mlir.tools.report.roofline import measure_roofs
from tolk_mlir.tools.source import IMPORTERS, Source, refuse
from tolk_mlir.tools.variant import COMPARE, Shaping, Variant

TOOL = "tolk-run"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(TOOL, description="Compile a file and run it.", allow_abbrev=False)
    add = parser.add_argument
    add("file", help=", ".join(["IR text at any stage (- is stdin)", *IMPORTERS]))
    add("--device", default="cpu", help="cpu, cuda, cuda:N, or sim:TARGET as in sim:sm_80")
    add("--input", action="append", default=[], metavar="NAME=FILE.npy", help="any other input is random")
    add("--size", action="append", default=[], metavar="SYMBOL=N", help=f"{DEFAULT_SIZE} by default")
    add("--seed", type=int, default=0, help="of the random inputs")
    add("-o", "--output", metavar="FILE", help="one result as .npy; any number, and updated inputs, as .npz")
    add("--check", action="store_true", help="judge the results against the interpreter")
    add("--against", metavar="FILE", help="--check, with this graph as the reference")
    add("--bench", action="store_true", help="print a row of times for each kernel")
    add("--bisect", action="store_true", help="run the IR after each pass, and name the first that is wrong")
    add(COMPARE, action=Shaping, nargs=0, help="time it against the pipeline and settings that follow")
    add_common_options(parser, "a whole pipeline, in place of the default")
    return parser


def _check_options(options: argparse.Namespace, source: Source) -> None:
    if options.seed < 0:
        raise refuse("--seed cannot be negative")
    if options.output == "-":
        raise refuse("--output needs a file")
    if options.bisect and (options.output or options.bench):
        raise refuse("--bisect makes no one program, so it takes neither --output nor --bench")
    check_files(options, [options.against], output_may_be=array_files(options.input))


def _load(source: Source, given: dict[str, Array], sizes: Mapping[str, int]) -> ModuleOp:
    module = source.read(given, sizes)
    verify(module)
    return module


def _summary(name: str, array: Array) -> str:
    shown = np.array2string(array.reshape(-1), threshold=8, precision=6, max_line_width=200)
    return f"{name}: {array.dtype}{list(array.shape)} {shown}"


def _serialise(path: str, outputs: Mapping[str, Any]) -> bytes:
    stream = io.BytesIO()
    outputs = {name: saveable(array) for name, array in outputs.items()}
    if path.endswith(".npz"):
        np.savez(stream, **outputs)
    elif len(outputs) == 1:
        np.save(stream, *outputs.values())
    else:
        raise refuse(f"there are {len(outputs)} outputs, so --output needs a .npz file")
    return stream.getvalue()


class _Run:
    def __init__(self, session: Session) -> None:
        options = self.options = session.options
        self.session = session
        if options.bisect and session.other:
            raise refuse(f"--bisect takes one pipeline, and {COMPARE} gives two")
        given, sizes = load_arrays(options.input), parse_sizes(options.size)
        with remarks.collect() as self.remarks, session.span("import"):
            self.module = _load(session.source, given, sizes)
        self.reference = (
            _load(Source(options.against), dict(given), sizes) if options.against else self.module
        )
        if (options.check or options.against) and (stage := stage_of(self.reference)) != "graph":
            raise refuse(f"a check needs a graph, and this is {stage} IR: give one with --against")
        self.arguments = make_arguments(entry_of(self.module), given, sizes, options.seed)

    def fail(self, message: str, location: Location | None = None) -> int:
        self.session.source.report("error", message, location, TOOL)
        return 1

    def allows_tf32(self) -> bool:
        gpu = gpu_index(self.options.device)
        return gpu is not None and settings.ALLOW_TF32.on_device(gpu)

    def judge(self, tf32: bool) -> Judge:
        if stage_of(self.reference) == "llvm":
            raise refuse("llvm IR cannot be interpreted: give its graph with --against")
        return Judge(self.reference, self.arguments, tf32)

    def compile(self, variant: Variant) -> Lowered:
        compile_ = partial(compile_module, self.module, self.options.device, variant.pipeline)
        with self.session.span("compile"), remarks.collect(alone=True):
            lowered = with_reproducer(partial(compile_, remarks=self.remarks), self.options)
        for remark in lowered.remarks[len(self.remarks) :]:
            remarks.emit(*remark)
        for origin, message, location in lowered.remarks if self.options.remarks else ():
            self.session.source.report("remark", f"{message} [{origin}]", location, TOOL)
        return lowered

    def bisect(self) -> int:
        device = self.options.device
        pipeline = prepare(self.module, device, self.session.variant.pipeline).pipeline
        search = partial(bisect, self.module, pipeline, device, self.judge(self.allows_tf32()))
        if culprit := with_reproducer(search, self.options):
            return self.fail(*culprit)
        print("no pass changes the results")
        return 0

    def compare(self, other: Variant) -> int:
        """Whatever else was asked for is of the second program."""
        with watching(alone=True), remarks.collect(alone=True):
            first = self.session.variant, self.compile(self.session.variant)
        tf32 = self.allows_tf32()
        with other.bound():
            second = other, self.compile(other)
            tf32 |= self.allows_tf32()
        table, agree = compare(first, second, self.arguments, partial(self.judge, tf32))
        print(table, end="")
        with other.bound():
            return self.examine(second[1], quiet=True) if agree else self.fail("the outputs do not agree")

    def examine(self, lowered: Lowered, quiet: bool = False) -> int:
        options = self.options
        with self.session.span("first run"):
            outcome = Outcome.of(lowered.run, self.arguments)
        outputs = {f"result{position}": result for position, result in enumerate(outcome.results)}
        for buffer, array in zip(lowered.program.buffers, outcome.arguments, strict=False):
            if buffer.storage is Storage.UPDATED:
                outputs[f"updated_{buffer.name}"] = array
        for name, array in () if quiet else outputs.items():
            print(_summary(name, array))
        if options.check or options.against:
            with self.session.span("check"):
                verdict = interpreter.expect(self.reference, self.arguments, tf32=self.allows_tf32()).judge(
                    *outcome
                )
            if not verdict.ok:
                return self.fail(f"the check failed: {verdict}")
            print(f"check passed: {verdict}")
            if verdict.vague:
                wanted = Outcome.of(partial(interpreter.run, self.reference), self.arguments)
                print(f"they drift from the interpreter's by {drift(outcome.arrays, wanted.arrays):.1e}")
        self.measure(lowered)
        if options.output:
            write_output(options.output, _serialise(options.output, outputs))
        return 0

    def measure(self, lowered: Lowered) -> None:
        options, session = self.options, self.session
        if timing.is_simulated(lowered):
            print(timing.count(lowered, self.arguments) if options.bench else "", end="")
        elif options.bench or options.report or options.trace:
            samples = timing.measure(lowered, self.arguments)
            print(timing.bench(samples) if options.bench else "", end="")
            if session.trace:
                session.trace.add_launches(samples.medians())
            if options.report:
                # The roofs are the machine's, whatever this compilation's settings.
                session.measured = Measured(samples.medians(), Context().run(measure_roofs, options.device))

    def main(self) -> int:
        try:
            if self.options.bisect:
                return self.bisect()
            if self.session.other:
                return self.compare(self.session.other)
            return self.examine(self.compile(self.session.variant))
        except IndexError as error:
            if failed_pass(error):
                raise
            raise CauseAt(Phase.SYNC, InvalidInput("index", str(error))) from None


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    return run_tool(TOOL, options, Source(options.file), _check_options, lambda session: _Run(session).main())
