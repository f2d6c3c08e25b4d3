"""Give each kernel that has no schedule the fastest one that a beam search finds, or found before.

Candidates go through the passes of ours that follow this one in the pipeline. A kernel that cannot be
searched is left to `kernel-schedule`. Every kernel gets a report, before any error is raised.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.parser import Parser
from xdsl.passes import ModulePass

from tolk_mlir import settings
from tolk_mlir.artifact.report import REPORTS, SearchOutcome, SearchReport
from tolk_mlir.cache.identity import digest_of
from tolk_mlir.cache.keys import Fingerprint, compilation_key
from tolk_mlir.cache.table import SCHEDULES
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import ScheduleAttr
from tolk_mlir.driver.default import default_pipeline
from tolk_mlir.driver.devices import gpu_index, target_of
from tolk_mlir.driver.isolate import isolate, symbols_of
from tolk_mlir.driver.pipeline import Pipeline
from tolk_mlir.driver.stages import following_passes, run_passes
from tolk_mlir.driver.text import print_module
from tolk_mlir.outcome import CauseAt, Fatal, Ok, Phase, Provenance, Unsupported, protect, raise_failure
from tolk_mlir.passes import PASSES
from tolk_mlir.passes.schedule.choose import SchedulePass
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.search import bench
from tolk_mlir.search.beam import Beam
from tolk_mlir.search.jobs import Jobs, open_jobs
from tolk_mlir.search.trial import Actions, Trial
from tolk_mlir.support import debug
from tolk_mlir.targets import get_target


@dataclass(frozen=True)
class SearchPass(ModulePass):
    """Search for a schedule for each kernel that has none."""

    name = "kernel-search"

    target: str = "host"
    device: str = "cpu"
    """Where candidates are timed."""
    width: int = 2
    """How many schedules each round keeps."""
    pad: bool = False
    """Whether padding an axis is among the moves."""
    most_instructions: int = 3000
    """This and the next two drop a candidate that has more."""
    most_registers: int = 256
    most_threads: int = 1024
    least_progress: float = 0.01
    """In microseconds."""
    estimate: bool = True
    """Whether a launch of very many workgroups is timed on fewer."""
    size: int = 512
    """What every symbolic size is taken to be."""
    seconds: int = 120
    """The most that compiling, or checking and timing, one candidate may take."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if target_of(self.device).name != self.target:
            detail = f"the search times on {self.device}, which does not run code for {self.target}"
            raise CauseAt(Phase.TRANSFORM, Unsupported("search", detail))
        heuristics, rest = self._following()
        plans = [each for each in op.ops if isinstance(each, kernel.ProgramOp)]
        unmet = [
            requirement.message
            for plan in plans
            for requirement in plan.requirements.data
            if requirement.value.evaluate(dict.fromkeys(plan.symbols, self.size)) < 0
        ]
        with open_jobs(self.seconds) as jobs:
            for function in op.ops:
                if not isinstance(function, kernel.FuncOp):
                    continue
                report = SearchReport(function.sym_name.data, SearchOutcome.DISABLED)
                if function.schedule.data is not None or self.width < 1:
                    report.detail = "it has a schedule already" if self.width > 0 else "the width is 0"
                    REPORTS.deliver(report)
                elif unmet and symbols_of(function):
                    report.outcome = SearchOutcome.FAILED_BEFORE
                    report.detail = f"its symbols cannot all be {self.size}: {unmet[0]}"
                    REPORTS.deliver(report)
                else:
                    function.schedule = ScheduleAttr.new(
                        self._schedule(ctx, function, heuristics, rest, jobs)
                    )

    def _following(self) -> tuple[SchedulePass, Pipeline]:
        """The heuristics, and the passes after them. Where the pipeline stops short, the default goes on."""
        steps = [step for step in following_passes() if step.name in PASSES]
        usual = default_pipeline(self.target, gpu=gpu_index(self.device) or 0).split_before(
            SchedulePass.name
        )[1]
        reached = max(
            (usual.names.index(step.name) + 1 for step in steps if step.name in usual.names), default=0
        )
        steps += list(usual)[reached:]
        heuristics = next((step.build() for step in steps if step.name == SchedulePass.name), None)
        plain = SchedulePass(self.target, optimize=False)
        return heuristics if isinstance(heuristics, SchedulePass) else plain, Pipeline(steps)

    def _schedule(
        self, ctx: Context, function: kernel.FuncOp, heuristics: SchedulePass, rest: Pipeline, jobs: Jobs
    ) -> Actions | None:
        # A schedule refers to values by name, so each must have one before the kernel is copied.
        names = list(Outline(function).values)
        alone, shaping = isolate(function), settings.shaping(gpu_index(self.device))
        digest = digest_of(Fingerprint(alone).digest, names, self)
        key = compilation_key(digest, get_target(self.target), str(rest), shaping)
        if not settings.IGNORE_BEAM_CACHE.value and (payload := SCHEDULES.get(key, on_disk=True)):
            stored = SearchReport.replay(payload.decode())

            def replay() -> Actions:
                actions = ScheduleAttr.read(Parser(ctx, stored.schedule or ""))
                run_passes(isolate(function, actions), rest.until("tile"))
                return actions

            replayed = protect(replay, phase=Phase.TRANSFORM, provenance=Provenance.CACHE_REPLAY)
            if isinstance(replayed, Fatal):
                raise_failure(replayed)
            if isinstance(replayed, Ok):
                REPORTS.deliver(stored)
                return replayed.value

        text = print_module(alone)
        trial = Trial(
            text, str(rest), self.target, self.device, self.size, self.estimate, heuristics.allow_tf32
        )
        ranked_by = "counts" if self.device.startswith("sim") else "time"
        report = SearchReport(function.sym_name.data, SearchOutcome.SEARCHED, ranked_by=ranked_by)
        if settings.BEAM_DEBUG.value:
            debug.show("searching", text)
        try:
            best = Beam(self, heuristics, trial, jobs, report).run()
        except BaseException as error:
            if report.outcome is SearchOutcome.SEARCHED:
                report.outcome, report.detail = SearchOutcome.DIED, repr(error)
            raise
        finally:
            bench.release()
            REPORTS.deliver(report)
            if settings.BEAM_DEBUG.value:
                debug.show(str(report))
        if report.may_be_cached:
            SCHEDULES.put(key, report.to_json().encode(), on_disk=True)
        return best
