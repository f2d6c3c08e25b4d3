"""One module on its way to a program, through the caches.

The fused and planned graph is cached apart from the program, so that a change to a later pass repeats only
what follows. A failure is never cached, and neither is a result whose key is in doubt (`cache.identity`).
"""

from __future__ import annotations

import time
from contextlib import ExitStack
from functools import cache, partial

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.artifact.program import Program
from tolk_mlir.artifact.report import REPORTS, SearchReport
from tolk_mlir.cache.entries import Codec
from tolk_mlir.cache.identity import digest_of
from tolk_mlir.cache.keys import Fingerprint, compilation_key
from tolk_mlir.cache.table import GRAPHS, PROGRAMS
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.driver.backends import backend_of
from tolk_mlir.driver.fallback import SCHEDULE, fall_back
from tolk_mlir.driver.pipeline import Pipeline, Step
from tolk_mlir.driver.report import show_stage
from tolk_mlir.driver.stages import entry_of, passes_to, require_lowered, run_passes, stage_of
from tolk_mlir.driver.text import new_context, parse_module, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.driver.watching import is_watched, watching
from tolk_mlir.outcome import Phase, tag
from tolk_mlir.support import debug, remarks
from tolk_mlir.support.remarks import Remark
from tolk_mlir.targets import Target

SEARCH, SET, LOWER = "kernel-search", "kernel-set-schedules", "tile-to-llvm"


class NotCached(RuntimeError):
    """ASSERT_COMPILE is on, and a program would have been compiled."""


class Compilation:
    """It never changes `source`."""

    def __init__(self, source: ModuleOp, target: Target, pipeline: Pipeline, gpu: int | None) -> None:
        entry_of(source)
        self.source, self.target, self.shaping = source, target, settings.shaping(gpu)
        self.pipeline = pipeline.after(stage_of(source))
        self.reports: list[SearchReport] = []
        self.is_cached = False
        """Whether the program was found in the cache, or was fit to be put there."""
        self._plain: dict[str, str] = {}
        self.fingerprint = Fingerprint(source)
        self._places = cache(lambda: [location_of(op) for op in source.walk()])
        self.codec = Codec(self.fingerprint.blobs, self._places)

    def _key(self, input_digest: str, pipeline: Pipeline) -> str | None:
        if any(step.options.get("manifests") for step in pipeline):
            # The key would name the files, and not what they declare.
            return None
        return compilation_key(input_digest, self.target, str(pipeline), pipeline.instances(), self.shaping)

    def key(self) -> str | None:
        """The program's key, or None if it cannot be cached."""
        return self._key(self.fingerprint.digest, self.pipeline)

    def program(self) -> tuple[Program, list[Remark]]:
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
        front, back = pipeline.split_before(next((n for n in pipeline.names if n in (SEARCH, SET)), SCHEDULE))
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
            read = partial(parse_module, context=new_context(plugins=bool(front.instances())))
            module, found = self.codec.read_module(payload, read)
            for remark in found:
                remarks.emit(*remark)
            if settings.DEBUG.value >= debug.SUMMARIES:
                debug.show("the fused graph was found in the cache")
            return module
        module = self.source.clone()
        if settings.SPEC.value > 0:
            verify(module)
        with remarks.collect() as found:
            run_passes(module, front, complete=False)
        if key and (payload := self.codec.write_module(module, found, partial(print_module, locations=True))):
            GRAPHS.put(key, payload, on_disk=level >= 2)
        return module

    def at(self, stage: str) -> ModuleOp:
        """A fresh module at `stage`."""
        module = self.source.clone()
        run_passes(module, passes_to(module, self.settled(), stage))
        return module
