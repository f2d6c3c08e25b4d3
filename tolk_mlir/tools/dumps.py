"""Showing the IR between passes, and what each pass costs and changes."""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.driver.pipeline import Step
from tolk_mlir.driver.text import print_module
from tolk_mlir.driver.watching import Watcher, watching
from tolk_mlir.driver.weights import WeightsFile, free_name
from tolk_mlir.passes import get_pass
from tolk_mlir.tools.diffs import diff
from tolk_mlir.tools.listings import columns
from tolk_mlir.tools.outputs import make_folder, write_output

ALL = "all"
LISTED_CHANGES = 6


def add_dump_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("watching the passes, on stderr").add_argument
    for when, text in (("before", "the IR before"), ("after", "the IR after"), ("diff", "the changes of")):
        name = f"print_ir_{when}"
        add(f"--print-ir-{when}", action="append", default=[], metavar="PASS", help=f"print {text} this pass")
        add(f"--print-ir-{when}-all", action="append_const", const=ALL, dest=name, help="or every pass")
    add("--print-ir-after-change", action="store_true", help="print the IR after each pass that changes it")
    add("--print-ir-after-failure", action="store_true", help="print the IR as a pass that fails leaves it")
    add("--print-ir-dir", metavar="FOLDER", help="write these to numbered files; alone, after each change")
    add("--print-op-generic", action="store_true", help="print the generic syntax")
    add("--print-debuginfo", action="store_true", help="print source locations")
    add("--time-passes", action="store_true", help="print each pass's time")
    add("--pass-statistics", action="store_true", help="print the ops that each pass adds and removes")


def watch_passes(options: argparse.Namespace, stack: ExitStack) -> None:
    """Starts whatever the options ask for. It ends with `stack`."""
    named = [*options.print_ir_before, *options.print_ir_after, *options.print_ir_diff]
    for name in set(named) - {ALL}:
        get_pass(name)
    asked = bool(named or options.print_ir_after_failure)
    if asked or options.print_ir_after_change or options.print_ir_dir:
        dumps = Dumps(options, on_change=options.print_ir_after_change or not asked)
        stack.callback(dumps.finish)
        stack.enter_context(watching(dumps))
    if options.time_passes or options.pass_statistics:
        statistics = Statistics(times=options.time_passes, counts=options.pass_statistics)
        stack.callback(lambda: print(statistics.table(), end="", file=sys.stderr))
        stack.enter_context(watching(statistics))


class Dumps(Watcher):
    """Large constants are left out, or in a folder go to one file beside the texts."""

    def __init__(self, options: argparse.Namespace, on_change: bool) -> None:
        self.options, self.on_change = options, on_change
        self.folder = make_folder(options.print_ir_dir) if options.print_ir_dir else None
        self.weights = WeightsFile(free_name(Path(self.folder), "weights") if self.folder else "")
        self.count, self.previous = 0, ""

    def _text(self, module: ModuleOp, generic: bool = False) -> str:
        generic = generic or self.options.print_op_generic
        with self.weights.aside(module):
            return print_module(module, generic=generic, locations=self.options.print_debuginfo)

    def _show(self, what: str, step: Step, text: str, ending: str = "mlir") -> None:
        if self.folder:
            name = re.sub(r"[^\w-]", "_", step.name)
            write_output(str(Path(self.folder, f"{self.count:02}-{what}-{name}.{ending}")), text.encode())
        else:
            print(f"// {what} {step.name}\n{text}", end="", file=sys.stderr)

    def before(self, step: Step, module: ModuleOp) -> None:
        self.count += 1
        if _selects(self.options.print_ir_before, step):
            self._show("before", step, self._text(module))
        if self.on_change or _selects(self.options.print_ir_diff, step):
            self.previous = self._text(module)

    def after(self, step: Step, module: ModuleOp, seconds: float) -> None:
        if _selects(self.options.print_ir_diff, step):
            lines = list(diff(self.previous, self._text(module))) or ["(no change)"]
            self._show("diff", step, "\n".join([*lines, ""]), "diff")
        chosen = self.options.print_ir_after
        if _selects(chosen, step) or (self.on_change and not chosen):
            text = self._text(module)
            if not self.on_change or text != self.previous:
                self._show("after", step, text)

    def failed(self, step: Step, module: ModuleOp) -> None:
        if self.options.print_ir_after_failure:
            # An op that is not valid may not print in its own syntax.
            self._show("failed", step, self._text(module, generic=True))

    def finish(self) -> None:
        if self.folder and self.weights.arrays:
            write_output(str(Path(self.folder, self.weights.name)), self.weights.content())


def _selects(names: list[str], step: Step) -> bool:
    return ALL in names or step.name in names


def count_ops(module: ModuleOp) -> Counter[str]:
    return Counter(op.name for op in module.body.walk())


def describe_change(before: Counter[str], after: Counter[str]) -> str:
    """The largest changes in the number of each op."""
    changes = {name: after[name] - before[name] for name in sorted({*before, *after})}
    largest = sorted(filter(changes.get, changes), key=lambda name: -abs(changes[name]))
    listed = [f"{changes[name]:+} {name}" for name in largest[:LISTED_CHANGES]]
    return ", ".join(listed + ["..."] * (len(largest) > LISTED_CHANGES))


class Statistics(Watcher):
    def __init__(self, *, times: bool, counts: bool) -> None:
        self.times, self.counts = times, counts
        self.rows: list[tuple[str, float, Counter[str], Counter[str]]] = []
        self.previous: Counter[str] = Counter()

    def before(self, step: Step, module: ModuleOp) -> None:
        self.previous = count_ops(module)

    def after(self, step: Step, module: ModuleOp, seconds: float) -> None:
        self.rows.append((step.name, seconds, self.previous, count_ops(module)))

    def table(self) -> str:
        total = sum(row[1] for row in self.rows)

        def cells(name: str, time: list[str], count: list[str]) -> list[str]:
            return [name, *time * self.times, *count * self.counts]

        rows = [cells("pass", [f"{'time':>12}", "share"], [f"{'ops':>7}", "change"])]
        for name, seconds, before, after in self.rows:
            time = [f"{seconds * 1e3:9.3f} ms", f"{seconds / total:5.0%}"]
            rows.append(cells(name, time, [f"{after.total():7}", describe_change(before, after)]))
        return columns(rows + [cells("total", [f"{total * 1e3:9.3f} ms", ""], ["", ""])] * self.times)
