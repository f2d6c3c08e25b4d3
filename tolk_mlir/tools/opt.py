"""`tolk-opt`: reads IR, runs passes on it, and prints the result.

Only the result goes to stdout. An error is a diagnostic on stderr and exit status 1, and leaves the output
alone.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.cache.disk import open_disk
from tolk_mlir.dialects.functions import DenseBase
from tolk_mlir.driver.default import default_pipeline
from tolk_mlir.driver.pipeline import IR_STAGES, STAGES, Pipeline
from tolk_mlir.driver.report import show_stage
from tolk_mlir.driver.stages import passes_to, run_passes, stage_of, stage_text
from tolk_mlir.driver.text import new_context, parse_module, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.driver.weights import WeightsFile
from tolk_mlir.outcome import CauseAt, TolkError
from tolk_mlir.support import debug, remarks
from tolk_mlir.targets import TARGET_NAMES, get_target
from tolk_mlir.tools import listings
from tolk_mlir.tools.common import IMPORTERS, Source, add_common_options, run_tool, write_output
from tolk_mlir.tools.expectations import Diagnostic, mismatches
from tolk_mlir.tools.inputs import load_arrays, parse_sizes

TOOL = "tolk-opt"
SEPARATOR = "// -----"
MOST_PRINTED_BYTES = 1 << 20
"""A model with more weights than this is printed without them, unless there is a file to put them beside."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(TOOL, description="Run passes on IR text.", allow_abbrev=False)
    add = parser.add_argument
    add("file", nargs="?", help=", ".join(["IR text (stdin if it is - or left out)", *IMPORTERS]))
    add("-o", "--output", default="-", metavar="FILE", help="the output; stdout by default")
    add("-p", "--passes", action="append", default=[], help="passes to run, as name{option=value},name")
    add("--emit", choices=STAGES, help="then run the default pipeline up to this stage")
    add("--target", choices=TARGET_NAMES, default="host", help="also given to any pass that names none")
    add(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="a model's input that decides a shape",
    )
    add("--size", action="append", default=[], metavar="SYMBOL=N", help="a typical size in a model")
    add_common_options(parser)
    add("--split-input-file", action="store_true", help=f"treat the parts between '{SEPARATOR}' lines apart")
    add("--verify-diagnostics", action="store_true", help="check expected-error and expected-remark comments")
    add("--allow-unregistered-dialect", action="store_true", help="accept unknown ops in generic syntax")
    add("--print-op-generic", action="store_true", help="print the generic syntax")
    add("--print-debuginfo", action="store_true", help="print source locations")
    add("--print-between-passes", action="store_true", help="print the IR after each pass, on stderr")
    add("--time-passes", action="store_true", help="print each pass's time, on stderr")
    query = parser.add_mutually_exclusive_group().add_argument
    query("--dump-pipeline", action="store_true", help="print the passes as -p text, and run none")
    query("--list-passes", action="store_true", help="print every pass with its options")
    query("--list-settings", action="store_true", help="print every setting's value for the target")
    query("--cache-info", action="store_true", help="print the disk cache's place and size")
    query("--clear-cache", action="store_true", help="empty the disk cache")
    return parser


def _parts(text: str) -> list[str]:
    """Each part is padded with empty lines, so that its line numbers are the file's."""
    parts, line = [], 0
    for part in re.split(rf"^[ \t]*{SEPARATOR}-*[ \t\r]*$", text, flags=re.MULTILINE):
        parts.append("\n" * line + part)
        line += part.count("\n")
    return parts


class _Run:
    def __init__(self, options: argparse.Namespace, source: Source) -> None:
        self.options, self.source = options, source
        self.target = get_target(options.target)
        self.passes = Pipeline(options.passes, options.target)
        self.printing = {"generic": options.print_op_generic, "locations": options.print_debuginfo}
        output = Path(options.output)
        is_file = (
            options.output != "-" and (output.is_file() or not output.exists()) and not output.is_symlink()
        )
        self.weights = WeightsFile(f"{output.name}.safetensors" if is_file else "")

    def read(self, text: str, context: Context | None = None) -> ModuleOp:
        if self.source.is_model:
            return self.source.imported(load_arrays(self.options.input), parse_sizes(self.options.size))
        return parse_module(text, self.source.name, context)

    def set_weights_aside(self, module: ModuleOp) -> None:
        dense = [op.contents.data for op in module.walk() if isinstance(op, DenseBase)]
        if self.weights.name:
            self.weights.take(module)
        elif self.source.is_model and sum(blob.bytes.size for blob in dense) > MOST_PRINTED_BYTES:
            self.weights.take(module)
            self.source.report("note", "the weights are left out; -o FILE writes them beside it", None, TOOL)

    def query(self) -> str | None:
        options = self.options
        if options.list_passes:
            return listings.list_passes()
        if options.list_settings:
            return listings.list_settings(None if self.target.family == "cpu" else 0)
        if options.cache_info:
            return open_disk().describe()
        if options.clear_cache:
            return f"removed {open_disk().clear()} entries\n"
        if not options.dump_pipeline:
            return None
        if options.passes and not options.emit:
            return f"{self.passes}\n"
        module = self.read(self.source.text) if options.file else ModuleOp([])
        rest = default_pipeline(self.target).after(stage_of(module))
        for stage in filter(None, self.passes.conversions()):
            rest = rest.after(stage)
        return f"{Pipeline([*self.passes, *rest.until(options.emit or 'llvm')])}\n"

    def transform(self, text: str) -> str:
        context = new_context(allow_unregistered=self.options.allow_unregistered_dialect)
        module = self.read(text, context)
        verify(module)

        def observe(name: str, seconds: float, module: ModuleOp) -> None:
            if self.options.time_passes:
                debug.show(f"{seconds * 1e3:9.3f} ms  {name}")
            if self.options.print_between_passes:
                debug.show(f"after {name}", print_module(module, **self.printing))

        show = partial(show_stage, target=self.target)
        run = partial(run_passes, module, context=context, at_stage_end=show)
        run(self.passes)
        if self.options.emit:
            run(passes_to(module, default_pipeline(self.target), self.options.emit))
        if (self.options.emit or "graph") in IR_STAGES:
            self.set_weights_aside(module)
        return stage_text(module, self.options.emit or "graph", self.target, **self.printing)

    def process(self, text: str) -> str | None:
        """The output for one part of the input, or None after reporting an error."""
        output, drawn = "", []
        with remarks.collect() as found, redirect_stdout(sys.stderr):
            try:
                output = self.transform(text)
            except (CauseAt, TolkError) as error:
                if self.options.traceback or self.options.json_errors:
                    raise
                drawn.append(Diagnostic("error", str(error.cause), error.location))
        if self.options.remarks or self.options.verify_diagnostics:
            drawn[:0] = [Diagnostic("remark", f"{r.message} [{r.origin}]", r.location) for r in found]
        if self.options.verify_diagnostics:
            drawn = mismatches(text, self.source.name, drawn)
        for item in drawn:
            self.source.report(*item, TOOL)
        return None if any(item.kind == "error" for item in drawn) else output

    def main(self) -> int:
        result = self.query()
        if result is None:
            text = self.source.text
            outputs = [
                self.process(part) for part in (_parts(text) if self.options.split_input_file else [text])
            ]
            if None in outputs:
                return 1
            result = f"{SEPARATOR}\n".join(map(str, outputs))
        if self.weights.name and self.weights.arrays:
            write_output(str(Path(self.options.output).with_name(self.weights.name)), self.weights.content())
        write_output(self.options.output, result.encode())
        return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    source = Source(options.file or "-")
    return run_tool(TOOL, options, source, lambda: _Run(options, source).main())
