"""One module on its way to a program, through the caches.

The fused and planned graph is cached apart from the program, so that a change to a later pass repeats only
what follows. A failure is never cached, and neither is a result whose key is in doubt (`cache.identity`).
"""

from __future__ import annotations

import time
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.artifact.program import Program
from tolk_mlir.cache.entries import Codec
from tolk_mlir.cache.keys import Fingerprint, compilation_key, digest_of
from tolk_mlir.cache.table import GRAPHS, PROGRAMS
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.driver.backends import backend_of
from tolk_mlir.driver.pipeline import Pipeline
from tolk_mlir.driver.report import show_stage
from tolk_mlir.driver.stages import entry_of, passes_to, require_lowered, run_passes, stage_of
from tolk_mlir.driver.text import new_context, parse_module, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.outcome import Location, Phase, tag
from tolk_mlir.support import debug, remarks
from tolk_mlir.support.remarks import Remark
from tolk_mlir.targets import Target

FIRST_AFTER_PLANNING = "kernel-schedule"


class NotCached(RuntimeError):
    """ASSERT_COMPILE is on, and a program would have been compiled."""


class Compilation:
    """It never changes `source`."""

    def __init__(self, source: ModuleOp, target: Target, pipeline: Pipeline, gpu: int | None) -> None:
        entry_of(source)
        self.source, self.target, self.shaping = source, target, settings.shaping(gpu)
        self.pipeline = pipeline.after(stage_of(source))
        self.fingerprint = Fingerprint(source)
        self.codec = Codec(self.fingerprint.blobs, self._places)

    def _places(self) -> list[Location | None]:
        return [location_of(op) for op in self.source.walk()]

    def _key(self, input_digest: str, pipeline: Pipeline) -> str | None:
        return compilation_key(input_digest, self.target, str(pipeline), pipeline.instances(), self.shaping)

    def key(self) -> str | None:
        """The program's key, or None if it cannot be cached."""
        return self._key(self.fingerprint.digest, self.pipeline)

    def program(self) -> tuple[Program, list[Remark]]:
        start, key, on_disk = time.perf_counter(), self.key(), settings.CCACHE.value
        if key and (payload := PROGRAMS.get(key, on_disk=on_disk)):
            program, found = self.codec.read_program(payload)
            if _is_watched():
                self._lower()
            self._summarise(program, "found in the cache", start)
            return program, found
        if settings.ASSERT_COMPILE.value:
            raise NotCached("ASSERT_COMPILE is on, and this program is not in the cache")
        with remarks.collect() as found:
            module = self._lower()
            with tag(Phase.BACKEND_CODEGEN):
                program = backend_of(self.target).build_program(module, self.target)
        if key and (payload := self.codec.write_program(program, found)):
            PROGRAMS.put(key, payload, on_disk=on_disk)
        self._summarise(program, "compiled", start)
        return program, found

    def _summarise(self, program: Program, how: str, start: float) -> None:
        if settings.DEBUG.value >= debug.SUMMARIES:
            counts = f"{len(program.kernels)} kernels, {len(program.launches)} launches"
            milliseconds = (time.perf_counter() - start) * 1e3
            debug.show(f"{program.name} for {self.target.name}: {counts}, {how} in {milliseconds:.1f} ms")

    def _lower(self) -> ModuleOp:
        front, back = self.pipeline.split_before(FIRST_AFTER_PLANNING)
        module = self._planned(front)
        run_passes(module, back, at_stage_end=partial(show_stage, target=self.target))
        require_lowered(module)
        return module

    def _planned(self, front: Pipeline) -> ModuleOp:
        level, key = settings.SCACHE.value, None
        if level > 0 and len(front):
            # The entry holds locations, which later diagnostics will quote.
            key = self._key(digest_of(self.fingerprint.digest, self._places()), front)
        if key and not _is_watched() and (payload := GRAPHS.get(key, on_disk=level >= 2)):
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
        run_passes(module, passes_to(module, self.pipeline, stage))
        return module


def _is_watched() -> bool:
    """Whether the user asks to see or check what the passes make, so that they must run even on a hit."""
    return settings.DEBUG.value >= debug.SCHEDULES or settings.SPEC.value >= 2 or settings.CHECK_OOB.value
