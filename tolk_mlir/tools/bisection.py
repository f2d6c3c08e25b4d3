"""`--bisect`: runs the IR after every pass, and stops at the first whose results are wrong.

The interpreter runs it, so that no later pass has a part in the verdict. That cannot be for the llvm stage,
and takes too long for large programs at the tile stage: those are compiled by our own remaining passes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from tolk_mlir import interpreter
from tolk_mlir.algebra.index import product
from tolk_mlir.cache.keys import Fingerprint
from tolk_mlir.dialects import kernel, tile
from tolk_mlir.driver import Pipeline, compile_module
from tolk_mlir.driver.pipeline import Step
from tolk_mlir.driver.stages import entry_of, run_passes, stage_of
from tolk_mlir.driver.verify import verify
from tolk_mlir.driver.watching import Watcher, watching
from tolk_mlir.interpreter.call import bind
from tolk_mlir.outcome import CauseAt, Location, Phase, TolkError
from tolk_mlir.passes import PASSES
from tolk_mlir.tools.blame import Blame
from tolk_mlir.tools.judge import Finding, Function, Judge, Outcome

MOST_STEPS = 200_000
"""Tile ops that the interpreter gets through in a few seconds."""


class Culprit(NamedTuple):
    message: str
    location: Location | None


@dataclass
class _Found(BaseException):
    """It ends the pipeline, and is no failure of a pass."""

    culprit: Culprit


def bisect(module: ModuleOp, pipeline: Pipeline, device: str, judge: Judge) -> Culprit | None:
    """Prints a line for each pass."""
    watcher = _Bisection(module, pipeline, device, judge)
    try:
        with watching(watcher):
            watcher.check("the input", module)
            run_passes(module.clone(), pipeline)
    except _Found as found:
        return found.culprit
    return None


def _steps(block: Block, sizes: Mapping[str, int]) -> int:
    """Roughly, as a loop's bounds are taken where the loops around it start."""
    total = 0
    for op in block.ops:
        if isinstance(op, tile.ForOp):
            start, stop = (bound.evaluate(sizes) for bound in op.expressions())
            total += max(stop - start, 1) * _steps(op.block, sizes)
        else:
            total += 1 + sum(_steps(region.block, sizes) for region in op.regions)
    return total


class _Bisection(Watcher):
    def __init__(self, module: ModuleOp, pipeline: Pipeline, device: str, judge: Judge) -> None:
        self.left, self.device, self.judge = list(pipeline), device, judge
        self.symbols = bind(entry_of(module), judge.arguments)[1]
        self.width = max(map(len, [*pipeline.names, "the input"]))
        self.digest = ""
        self.right: ModuleOp | None = None
        """The latest module that was right, and is quick to interpret."""

    def after(self, step: Step, module: ModuleOp, seconds: float) -> None:
        self.left.pop(0)
        if stage_of(module) != "llvm" or step.name not in PASSES:
            verify(module, after=step.name)
        self.check(step.name, module)

    def is_interpreted(self, module: ModuleOp) -> bool:
        if (stage := stage_of(module)) != "tile":
            return stage != "llvm"
        sizes = defaultdict(int, self.symbols)
        steps = {
            op.sym_name: product(extent for _, extent in op.grid.data).evaluate(sizes)
            * _steps(op.block, sizes)
            for op in module.ops
            if isinstance(op, tile.FuncOp)
        }
        launches = (op for op in entry_of(module).block.ops if isinstance(op, kernel.LaunchOp))
        return sum(steps.get(launch.kernel, 0) for launch in launches) <= MOST_STEPS

    def function_of(self, module: ModuleOp) -> Function:
        if self.is_interpreted(module):
            return partial(interpreter.run, module)
        with watching(alone=True):
            return compile_module(module.clone(), self.device, [s for s in self.left if s.name in PASSES]).run

    def check(self, name: str, module: ModuleOp) -> None:
        previous, self.digest = self.digest, Fingerprint(module).digest
        head = f"{name:<{self.width}}  {stage_of(module):<6}"
        if self.digest == previous:
            print(f"{head}  unchanged", flush=True)
            return
        interpreted, location = self.is_interpreted(module), None
        try:
            finding = self.judge.judge(Outcome.of(self.function_of(module), self.judge.arguments))
        except IndexError as error:
            finding = Finding(f"every index is in range, but {error}", float("inf"))
        except (CauseAt, TolkError) as error:
            if error.phase not in (Phase.PREFLIGHT, Phase.LAUNCH, Phase.SYNC):
                raise
            finding, location = Finding(str(error.cause), float("inf")), error.location
        how = "interpreted" if interpreted else "compiled"
        print(
            f"{head}  {'WRONG' if finding.problem else 'right'}, {how}, drift {finding.drift:.1e}", flush=True
        )
        if not finding.problem:
            self.right = module.clone() if interpreted else self.right
        elif not previous:
            raise _Found(Culprit(f"the input is wrong before any pass has run: {finding.problem}", location))
        else:
            where, place = "", None
            if self.right is not None:
                blame = Blame(self.judge, self.symbols, self.function_of)
                where, place = blame.find(self.right, module, Pipeline(self.left))
            raise _Found(Culprit(f"{name} changes the results{where}: {finding.problem}", location or place))
