"""What the page needs to know of the passes, gathered as they run."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.driver.pipeline import CONVERSIONS, Step
from tolk_mlir.driver.stages import stage_of
from tolk_mlir.driver.text import print_module
from tolk_mlir.driver.watching import Watcher
from tolk_mlir.driver.weights import WeightsFile
from tolk_mlir.tools.diffs import diff
from tolk_mlir.tools.dumps import count_ops, describe_change

MOST_LINES = 3000


class PassRecord(NamedTuple):
    step: Step
    seconds: float | None
    """None if it failed."""
    summary: str
    lines: list[str]
    """A diff; or for a conversion, the text that it made."""


def text_of(module: ModuleOp) -> str:
    """Of the llvm stage, which is many times longer than any other, only the first functions."""
    with WeightsFile("").aside(module):
        if stage_of(module) != "llvm":
            return print_module(module)
        texts, lines = [], 0
        for op in module.ops:
            if op.dialect_name() == "llvm" and lines <= MOST_LINES:
                texts.append(print_module(op))
                lines += texts[-1].count("\n")
        return "".join(texts)


class Record(Watcher):
    def __init__(self) -> None:
        self.passes: list[PassRecord] = []
        self.latest: dict[str, ModuleOp] = {}
        """The last form of the module at the graph and kernel stages."""
        self.first: ModuleOp | None = None
        self._text: str | None = None
        self._counts: Counter[str] = Counter()

    def _keep(self, module: ModuleOp) -> str:
        if (stage := stage_of(module)) in ("graph", "kernel"):
            self.latest[stage] = module.clone()
        self._text, self._counts = text_of(module), count_ops(module)
        return self._text

    def before(self, step: Step, module: ModuleOp) -> None:
        if self._text is None:
            self._keep(module)
            self.first = self.first or module.clone()

    def after(self, step: Step, module: ModuleOp, seconds: float) -> None:
        old, counts = self._text or "", self._counts
        new = self._keep(module)
        if step.name in CONVERSIONS:
            summary, lines = f"makes {self._counts.total()} ops", [f" {line}" for line in new.splitlines()]
        else:
            lines = list(diff(old, new))
            changed = sum(line.startswith("+") for line in lines)
            summary = describe_change(counts, self._counts) or (f"{changed} lines changed" if lines else "")
        if len(lines) > MOST_LINES:
            lines[MOST_LINES:] = ["@@ the rest is left out; --print-ir-dir writes it all @@"]
        self.passes.append(PassRecord(step, seconds, summary, lines))

    @property
    def steps(self) -> list[Step]:
        """Those that succeeded."""
        return [each.step for each in self.passes if each.seconds is not None]

    def failed(self, step: Step, module: ModuleOp) -> None:
        self.passes.append(PassRecord(step, None, "fails", []))
        self._text = None
