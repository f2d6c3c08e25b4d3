"""One module on its way to a program, through the caches.

The fused and planned graph is cached apart from the program, so that a change to a later pass repeats only
what follows. A failure is never cached.

No key can tell what someone else's pass does, as it may read any file, module or variable. So it always runs,
and what it leaves is the input that is looked up.
"""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from functools import cache, partial

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.artifact.program import Program
from tolk_mlir.artifact.report import REPORTS, SearchReport
from tolk_mlir.cache.entries import Codec
from tolk_mlir.cache.identity import digest_of
from tolk_mlir.cache.keys import Fingerprint, compilation_key
from tolk_mlir.cache.table import GRAPHS, PROGRAMS
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.driver.backends import backend_of
from tolk_mlir.driver.fallback import SCHEDULE, fall_back
from tolk_mlir.driver.pipeline import Pipeline, Step
from tolk_mlir.driver.report import show_stage
from tolk_mlir.driver.stages import entry_of, passes_to, require_lowered, run_passes, stage_of
from tolk_mlir.driver.text import new_context, parse_module, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.driver.watching import is_watched, watching
from tolk_mlir.outcome import CauseAt, Phase, tag
from tolk_mlir.passes import ADDED_VERBS
from tolk_mlir.support import debug, remarks
from tolk_mlir.support.remarks import Remark
from tolk_mlir.targets import Target

SEARCH, SET, LOWER = "kernel-search", "kernel-set-schedules", "tile-to-llvm"


class NotCached(RuntimeError):
    """ASSERT_COMPILE is on, and a program would have been compiled."""


def _split_before_schedules(pipeline: Pipeline) -> tuple[Pipeline, Pipeline]:
    return pipeline.split_before(next((name for name in pipeline.names if name in (SEARCH, SET)), SCHEDULE))


def _may_use_added_action(module: ModuleOp, pipeline: Pipeline) -> bool:
    schedules = (op.schedule.data for op in module.ops if isinstance(op, kernel.FuncOp))
    written = {action.verb for schedule in schedules for action in schedule or ()}
    return any(verb in written or verb in str(pipeline) for verb in ADDED_VERBS)


class Compilation:
    """It never changes `source`."""

    def __init__(self, source: ModuleOp, target: Target, pipeline: Pipeline, gpu: int | None) -> None:
        entry_of(source)
        self.source, self.target, self.gpu, self.shaping = source, target, gpu, settings.shaping(gpu)
        self.pipeline = pipeline.after(stage_of(source))
        self.reports: list[SearchReport] = []
        self.is_cached = False
        """Whether the program was found in the cache, or was fit to be put there."""
        self._plain: dict[str, str] = {}
        self.fingerprint = Fingerprint(source)
        self._places = cache(lambda: [location_of(op) for op in source.walk()])
        self.codec = Codec(self.fingerprint.blobs, self._places)

    def _key(self, input_digest: str, pipeline: Pipeline) -> str | None:
        if not pipeline.is_self_contained or _may_use_added_action(self.source, pipeline):
            return None
        return compilation_key(input_digest, self.target, str(pipeline), self.shaping)

    def key(self) -> str | None:
        """The program's key, or None if the source and the pipeline do not give one."""
        return self._key(self.fingerprint.digest, self.pipeline)

    def program(self) -> tuple[Program, list[Remark]]:
        # Once schedules are chosen the passes stay together, so that a kernel can fall back to the plain one.
        front = _split_before_schedules(self.pipeline)[0]
        uncached = max((n for n, step in enumerate(front, 1) if not step.is_self_contained), default=0)
        if not uncached:
            return self._found_or_compiled()
        head, tail = self.pipeline.split_at(uncached)
        module, early = self._transformed(head)
        rest = Compilation(module, self.target, tail, self.gpu)
        program, late = rest.program()
        self.reports, self._plain = rest.reports, rest._plain
        return program, early + late

    def _found_or_compiled(self) -> tuple[Program, list[Remark]]:
        start, key, on_disk = time.perf_counter(), self.key(), settings.CCACHE.value
        again = SEARCH in self.pipeline.names and settings.IGNORE_BEAM_CACHE.value
        if key and not again and (payload := PROGRAMS.get(key, on_disk=on_disk)):
            program, found, self.reports = self.codec.read_program(payload)
            self.is_cached = True
            for report in self.reports:
                REPORTS.deliver(report)
            if is_watched():
                self._lower(self.settled())
            self._summarise(program, "found in the cache", start)
            return program, found
        if settings.ASSERT_COMPILE.value:
            raise NotCached("ASSERT_COMPILE is on, and this program is not in the cache")
        with remarks.collect() as found, REPORTS.collect() as self.reports, ExitStack() as until_built:
            module = self._lower(self.pipeline, until_built)
            with tag(Phase.BACKEND_CODEGEN):
                program = backend_of(self.target).build_program(module, self.target)
        complete = not self._plain and all(report.may_be_cached for report in self.reports)
        if key and complete and (payload := self.codec.write_program(program, found, self.reports)):
            PROGRAMS.put(key, payload, on_disk=on_disk)
            self.is_cached = True
        self._summarise(program, "compiled", start)
        return program, found

    def _summarise(self, program: Program, how: str, start: float) -> None:
        if settings.DEBUG.value >= debug.SUMMARIES:
            counts = f"{len(program.kernels)} kernels, {len(program.launches)} launches"
            milliseconds = (time.perf_counter() - start) * 1e3
            debug.show(f"{program.name} for {self.target.name}: {counts}, {how} in {milliseconds:.1f} ms")

    def settled(self) -> Pipeline:
        """The pipeline with what a search or a fallback decided written in, to give this program again."""
        decided = {report.kernel: report.schedule for report in self.reports if report.schedule} | self._plain
        pipeline = self.pipeline.copy()
        if decided:
            step = Step(SET, schedules=tuple(f"{name} {schedule}" for name, schedule in decided.items()))
            pipeline.insert_before(SEARCH if SEARCH in pipeline.names else SCHEDULE, step)
        return pipeline.remove(SEARCH) if SEARCH in pipeline.names else pipeline

    def _lower(self, pipeline: Pipeline, until_built: ExitStack | None = None) -> ModuleOp:
        front, back = _split_before_schedules(pipeline)
        module = self._planned(front)
        if until_built and settings.PARALLEL.value > 1 and back.names[-1:] == [LOWER]:
            from tolk_mlir.lowering.early import compiling

            until_built.enter_context(compiling(module, self.target, backend_of(self.target).emit_kernel))
        try:
            run_passes(module, back, at_stage_end=partial(show_stage, target=self.target))
        except Exception:
            if settings.BEAM_STRICT_MODE.value or self._plain:
                raise
            with watching(alone=True):
                with remarks.collect(alone=True):
                    module = self._planned(front)
                self._plain = fall_back(module, back)
            if not self._plain:
                raise
            return self._lower(self.settled())
        require_lowered(module)
        return module

    def _planned(self, front: Pipeline) -> ModuleOp:
        level, key = settings.SCACHE.value, None
        if level > 0 and len(front):
            # The entry holds locations, which later diagnostics will quote.
            key = self._key(digest_of(self.fingerprint.digest, self._places()), front)
        if key and not is_watched() and (payload := GRAPHS.get(key, on_disk=level >= 2)):
            # An attribute of someone else's dialect does not parse here, which makes the entry a miss.
            with suppress(CauseAt):
                read = partial(parse_module, context=new_context(plugins=False))
                module, found = self.codec.read_module(payload, read)
                for remark in found:
                    remarks.emit(*remark)
                if settings.DEBUG.value >= debug.SUMMARIES:
                    debug.show("the fused graph was found in the cache")
                return module
        module, found = self._transformed(front)
        if key and (payload := self.codec.write_module(module, found, partial(print_module, locations=True))):
            GRAPHS.put(key, payload, on_disk=level >= 2)
        return module

    def _transformed(self, passes: Pipeline) -> tuple[ModuleOp, list[Remark]]:
        module = self.source.clone()
        if settings.SPEC.value > 0:
            verify(module)
        with remarks.collect() as found:
            run_passes(module, passes, complete=False)
        return module, found

    def at(self, stage: str) -> ModuleOp:
        """A fresh module at `stage`."""
        module = self.source.clone()
        run_passes(module, passes_to(module, self.settled(), stage))
        return module
