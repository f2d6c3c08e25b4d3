"""What the tools share: their common options, acting on those, and errors as diagnostics."""

from __future__ import annotations

import argparse
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from importlib import import_module
from typing import TYPE_CHECKING

from tolk_mlir import settings
from tolk_mlir.artifact.report import REPORTS, SearchReport
from tolk_mlir.driver.compilation import NotCached
from tolk_mlir.driver.watching import watching
from tolk_mlir.outcome import CauseAt, TolkError
from tolk_mlir.passes import multiverse
from tolk_mlir.support import remarks
from tolk_mlir.tools.crash import crashed_pass, place_in_pass
from tolk_mlir.tools.dumps import add_dump_options, watch_passes
from tolk_mlir.tools.inputs import array_files
from tolk_mlir.tools.outputs import require_apart, write_output
from tolk_mlir.tools.source import Source, refuse
from tolk_mlir.tools.trace import Trace
from tolk_mlir.tools.variant import add_shaping_options, variants

if TYPE_CHECKING:
    from tolk_mlir.tools.report.page import Measured


def add_common_options(parser: argparse.ArgumentParser, passes_help: str) -> None:
    add_shaping_options(parser, passes_help)
    add_dump_options(parser)
    add = parser.add_argument_group("reports and errors").add_argument
    add("--remarks", action="store_true", help="print the passes' remarks")
    add("--search-report", choices=("table", "json"), help="print what BEAM's search did, on stderr")
    add("--report", metavar="FILE.html", help="write a page on the graph, the kernels and each pass")
    add("--trace", metavar="FILE.json", help="write a timeline for Perfetto")
    add("--reproducer", metavar="FILE", help="where the input of a pass that crashes goes; else a new folder")
    add("--json-errors", action="store_true", help="print an error as a line of JSON, with phase and cause")
    add("--traceback", action="store_true", help="follow an error with its Python traceback")


def load_plugins(files: Sequence[str]) -> None:
    with redirect_stdout(sys.stderr):
        for file in files:
            import_module("tolk_mlir.plugins").load(file)


def check_files(
    options: argparse.Namespace, inputs: Sequence[str | None], *, output_may_be: Sequence[str] = ()
) -> None:
    """Refuses options that would lose a file. `inputs` are those that only this tool has."""
    # Taken for a switch, either would swallow the input's name.
    for option, path, ending in (("--report", options.report, ".html"), ("--trace", options.trace, ".json")):
        if path not in (None, "-") and not path.lower().endswith(ending):
            raise refuse(f"{option} takes the name of a {ending} file to write, but got {path!r}")
    read = [options.file, *options.load, *array_files(options.input), *inputs]
    others = {"--report": options.report, "--trace": options.trace, "--reproducer": options.reproducer}
    require_apart(others, read)
    require_apart({"-o": options.output} | others, [path for path in read if path not in output_may_be])


class Session:
    """One run of `tolk-opt` or `tolk-run`: plugins loaded, settings bound and watchers at work, until `stack`
    ends.
    """

    def __init__(self, options: argparse.Namespace, source: Source, stack: ExitStack) -> None:
        self.options, self.source = options, source
        # An installed plugin declares its settings when it is found.
        multiverse()
        load_plugins(options.load)
        self.variant, self.other = variants(options.shaping)
        stack.enter_context(self.variant.bound())
        searches = stack.enter_context(REPORTS.collect())
        stack.callback(self._print_searches, searches)
        watch_passes(options, stack)
        self.trace = Trace() if options.trace else None
        self.measured: Measured | None = None
        if trace := self.trace:
            stack.enter_context(watching(trace))
            stack.callback(lambda: write_output(options.trace, trace.content()))
        if options.report:
            self._start_report(stack, searches)

    def span(self, name: str) -> AbstractContextManager[None]:
        return self.trace.span(name) if self.trace else nullcontext()

    def _print_searches(self, searches: list[SearchReport]) -> None:
        for report in searches if self.options.search_report else ():
            print(report.to_json() if self.options.search_report == "json" else report, file=sys.stderr)

    def _start_report(self, stack: ExitStack, searches: list[SearchReport]) -> None:
        """The page is written after a failure too, as far as the passes got."""
        from tolk_mlir.tools.report.page import write_page
        from tolk_mlir.tools.report.record import Record

        record, found = Record(), stack.enter_context(remarks.collect())
        stack.enter_context(watching(record))

        def write(failure: object, *_: object) -> None:
            if record.passes or not failure:
                page = write_page(self.source.name, record, found, searches, self.measured)
                write_output(self.options.report, page)

        stack.push(write)


def run_tool(
    tool: str,
    options: argparse.Namespace,
    source: Source,
    check: Callable[[argparse.Namespace, Source], None],
    work: Callable[[Session], int],
) -> int:
    """`check` refuses bad options, before anything is set to be written."""

    def run() -> int:
        check(options, source)
        with ExitStack() as stack:
            return work(Session(options, source, stack))

    source.as_json = options.json_errors
    return diagnosed(tool, source, run, options.traceback)


def diagnosed(tool: str, source: Source, work: Callable[[], int], with_traceback: bool = False) -> int:
    """Runs `work`, and reports whatever it raises as a diagnostic."""
    try:
        return work()
    except BrokenPipeError:
        raise
    except Exception as error:
        if isinstance(error, CauseAt | TolkError):
            source.report_failure(error, tool)
        elif isinstance(error, settings.SettingError | MemoryError | NotCached):
            source.report("error", str(error) or "out of memory", None, tool)
        elif step := crashed_pass(error):
            message = f"{step.name} crashed with {type(error).__name__}: {error}"
            source.report("error", message, place_in_pass(error, step), tool)
        elif isinstance(error, OSError):
            source.report("error", str(error), None, tool)
        else:
            source.report("error", f"internal {error!r}; --traceback shows where", None, tool)
        for note in getattr(error, "__notes__", ()):
            source.report("note", note, None, tool)
        if with_traceback:
            traceback.print_exc()
        return 1
