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
from functools import cached_property, partial
from importlib import import_module

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.cache.disk import open_disk
from tolk_mlir.dialects.functions import DenseBase
from tolk_mlir.driver.lowered import resolve
from tolk_mlir.driver.pipeline import IR_STAGES, STAGES, Pipeline
from tolk_mlir.driver.precision import describe, with_manifests
from tolk_mlir.driver.report import show_stage
from tolk_mlir.driver.stages import passes_to, run_passes, stage_of, stage_text
from tolk_mlir.driver.text import new_context, parse_module, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.driver.weights import WeightsFile
from tolk_mlir.outcome import CauseAt, TolkError
from tolk_mlir.support import remarks
from tolk_mlir.targets import TARGET_NAMES, Target, get_target
from tolk_mlir.tools import listings
from tolk_mlir.tools.common import Session, add_common_options, check_files, run_tool
from tolk_mlir.tools.crash import with_reproducer
from tolk_mlir.tools.expectations import Diagnostic, mismatches
from tolk_mlir.tools.inputs import add_model_options, load_arrays, parse_sizes
from tolk_mlir.tools.outputs import weights_beside, write_output, write_text
from tolk_mlir.tools.source import IMPORTERS, STDIN, Source, refuse

TOOL = "tolk-opt"
SEPARATOR = "// -----"
MOST_PRINTED_BYTES = 1 << 20
"""A model with more weights than this is printed without them, unless there is a file to put them beside."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(TOOL, description="Run passes on IR text.", allow_abbrev=False)
    add = parser.add_argument
    add("file", nargs="?", help=", ".join(["IR text (stdin if it is - or left out)", *IMPORTERS]))
    goal = parser.add_mutually_exclusive_group().add_argument
    add("-o", "--output", default="-", metavar="FILE", help="the output; stdout by default")
    goal("--emit", choices=STAGES, help="after any -p, run the default pipeline up to this stage")
    goal("--export", metavar="FILE", help="or compile to a .tolk file, or to a .o or .so with a C header")
    goal("--precision", metavar="GLOB", help="or print what each node of such a name computes at")
    add("--manifest", action="append", default=[], metavar="FILE", help="kernel families of your own")
    add("--target", choices=TARGET_NAMES, default="host", help="also given to any pass that names none")
    add_model_options(parser)
    add("--split-input-file", action="store_true", help=f"treat the parts between '{SEPARATOR}' lines apart")
    add("--verify-diagnostics", action="store_true", help="check expected-error and expected-remark comments")
    add("--allow-unregistered-dialect", action="store_true", help="accept unknown ops in generic syntax")
    add("--elide-constants", action="store_true", help="leave out the constants of over 1 KiB")
    add_common_options(parser, "passes to run, as name{option=value},name")
    query = parser.add_mutually_exclusive_group().add_argument
    query("--dump-pipeline", action="store_true", help="print the passes as -p text, and run none")
    query("--list-passes", action="store_true", help="print every pass with its options")
    query("--list-settings", action="store_true", help="print every setting's value for the target")
    query("--cache-info", action="store_true", help="print the disk cache's place and size")
    query("--clear-cache", action="store_true", help="empty the disk cache")
    return parser


def _check_options(options: argparse.Namespace, source: Source) -> None:
    if options.export and (options.split_input_file or options.output != "-"):
        raise refuse("--export names the output, and takes one module")
    if (options.input or options.size) and not source.is_model:
        raise refuse(f"--input and --size are for importing a model, and {source.name} is IR text")
    queries = ("dump_pipeline", "list_passes", "list_settings", "cache_info", "clear_cache", "precision")
    loses_ir = options.elide_constants or options.emit not in (None, *IR_STAGES)
    rewrites = not (source.is_model or loses_ir or any(getattr(options, name) for name in queries))
    check_files(options, options.manifest, output_may_be=[options.file] * rewrites)


def _parts(text: str) -> list[str]:
    """Each part is padded with empty lines, so that its line numbers are the file's."""
    parts, line = [], 0
    for part in re.split(rf"^[ \t]*{SEPARATOR}-*[ \t\r]*$", text, flags=re.MULTILINE):
        parts.append("\n" * line + part)
        line += part.count("\n")
    return parts


class _Run:
    def __init__(self, session: Session) -> None:
        self.session, self.source = session, session.source
        options = self.options = session.options
        self.passes = Pipeline(session.variant.passes, options.target)
        self.printing = {"generic": options.print_op_generic, "locations": options.print_debuginfo}
        self.weights = WeightsFile("") if options.elide_constants else weights_beside(options.output)

    @cached_property
    def target(self) -> Target:
        """Describing the host loads LLVM, which most passes do not need."""
        return get_target(self.options.target)

    def read(self, text: str, context: Context | None = None) -> ModuleOp:
        if self.source.is_model:
            return self.source.imported(load_arrays(self.options.input), parse_sizes(self.options.size))
        return parse_module(text, self.source.name, context)

    def show(self, module: ModuleOp) -> None:
        if settings.DEBUG.value:
            show_stage(module, self.target)

    def edit(self, default: Pipeline) -> Pipeline:
        passes = self.session.variant.edit(default)
        return with_manifests(passes, self.options.manifest) if self.options.manifest else passes

    def default(self, stage: str) -> Pipeline:
        return resolve(self.edit, self.target, stage)

    def set_weights_aside(self, module: ModuleOp) -> None:
        dense = [op.contents.data for op in module.walk() if isinstance(op, DenseBase)]
        if self.weights.name or self.options.elide_constants:
            self.weights.take(module)
        elif self.source.is_model and sum(blob.bytes.size for blob in dense) > MOST_PRINTED_BYTES:
            self.weights.take(module)
            self.source.report("note", "the weights are left out; -o FILE writes them beside it", None, TOOL)

    def query(self) -> str | None:
        options = self.options
        if options.list_passes:
            return str(import_module("tolk_mlir.tools.references").list_passes())
        if options.list_settings:
            return listings.list_settings(None if self.target.family == "cpu" else 0)
        if options.cache_info:
            return open_disk().describe()
        if options.clear_cache:
            return f"removed {open_disk().clear()} entries\n"
        if not options.dump_pipeline:
            return None
        if len(self.passes) and not options.emit:
            return f"{self.passes}\n"
        module = self.read(self.source.text) if options.file else ModuleOp([])
        stage = max([stage_of(module), *filter(None, self.passes.conversions())], key=STAGES.index)
        return f"{Pipeline([*self.passes, *self.default(stage).until(options.emit or 'llvm')])}\n"

    def advance(self, text: str) -> ModuleOp:
        options, context = (
            self.options,
            new_context(allow_unregistered=self.options.allow_unregistered_dialect),
        )
        with self.session.span("import"):
            module = self.read(text, context)
            verify(module)
        run = partial(run_passes, module, context=context, at_stage_end=self.show)
        run(self.passes)
        if options.emit:
            run(passes_to(module, self.default(stage_of(module)), options.emit))
        if options.export:
            export = import_module("tolk_mlir.driver.export").export
            export(module, options.export, target=options.target, pipeline=self.edit)
        return module

    def transform(self, text: str) -> str:
        module, stage = (
            with_reproducer(partial(self.advance, text), self.options),
            self.options.emit or "graph",
        )
        if self.options.export:
            return ""
        if self.options.precision is not None:
            return describe(module, self.default(stage_of(module)), self.options.precision)
        if stage in IR_STAGES:
            self.set_weights_aside(module)
            return print_module(module, **self.printing)
        with self.session.span("code generation"):
            return stage_text(module, stage, self.target)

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
                drawn += [Diagnostic("note", note, None) for note in getattr(error, "__notes__", ())]
        if self.options.remarks or self.options.verify_diagnostics:
            drawn[:0] = [Diagnostic("remark", f"{r.message} [{r.origin}]", r.location) for r in found]
        if self.options.verify_diagnostics:
            drawn = mismatches(text, self.source.name, drawn)
        for item in drawn:
            self.source.report(*item, TOOL)
        return None if any(item.kind == "error" for item in drawn) else output

    def main(self) -> int:
        options = self.options
        if (answer := self.query()) is not None:
            write_output(options.output, answer.encode())
            return 0
        edits = [name for name, _ in self.session.variant.edits] + ["--manifest"] * len(options.manifest)
        if edits and options.emit in (None, "graph") and not options.export and options.precision is None:
            when = "--export or --emit kernel or later"
            raise refuse(f"{edits[0]} edits the default pipeline, which runs only with {when}")
        text = self.source.text
        if self.source.name == STDIN and not text and options.output != "-":
            # As when the command before it in a pipe has failed.
            raise refuse(f"stdin is empty, so {options.output} is left alone")
        outputs = [self.process(part) for part in (_parts(text) if options.split_input_file else [text])]
        if None in outputs:
            return 1
        write_text(options.output, f"{SEPARATOR}\n".join(map(str, outputs)), self.weights)
        return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    source = Source(options.file or "-")
    return run_tool(TOOL, options, source, _check_options, lambda session: _Run(session).main())
