"""The search for one kernel: rounds of candidates, of which the best few are moved on from.

The first round has the default schedule's neighbours and the seeds. A candidate takes the lead only by a gain
that shows above the noise, and the last leader must beat the default again, in a longer match, to be kept.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from tolk_mlir import settings
from tolk_mlir.artifact.report import SearchOutcome, SearchReport
from tolk_mlir.dialects.attributes import ScheduleAttr
from tolk_mlir.outcome import (
    Cause,
    Classified,
    Failure,
    Fatal,
    IllegalSchedule,
    NotDispatched,
    Ok,
    Phase,
    Resource,
    ResourceExceeded,
    SeedEvicted,
    raise_failure,
)
from tolk_mlir.passes.schedule.choose import SchedulePass
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.search import bench
from tolk_mlir.search.jobs import Jobs
from tolk_mlir.search.limits import objection
from tolk_mlir.search.moves import neighbours
from tolk_mlir.search.seeds import seeds
from tolk_mlir.search.trial import Actions, Built, Trial, build
from tolk_mlir.support import debug
from tolk_mlir.support.progress import progress
from tolk_mlir.targets import get_target

if TYPE_CHECKING:
    from tolk_mlir.search.search import SearchPass

SEEDS_PER_WIDTH = 6
CANDIDATES_PER_WIDTH = 14
MOST_ROUNDS = 6
FINAL_CARE = 3


def text_of(actions: Actions) -> str:
    return ScheduleAttr.new(actions).write()


@dataclass
class _Timed:
    actions: Actions
    built: Built
    seconds: float
    """On the scale of the first timing, whatever the machine has done since."""


class Beam:
    def __init__(
        self, options: SearchPass, heuristics: SchedulePass, trial: Trial, jobs: Jobs, report: SearchReport
    ) -> None:
        self.options, self.heuristics, self.trial, self.jobs, self.report = (
            options,
            heuristics,
            trial,
            jobs,
            report,
        )
        self.outline, self.target = Outline(trial.function), get_target(trial.target)
        self.default: _Timed | None = None
        self.leader: _Timed | None = None
        self._timed: list[_Timed] = []
        self._tried: set[Actions] = set()
        self._binaries: set[object] = set()

    def run(self) -> Actions | None:
        """The best schedule, or None for whatever the heuristics choose."""
        start = self.heuristics.choose(self.outline)
        if not self._time_default(start):
            return None
        fresh = self._seeds()
        with progress(f"searching @{self.report.kernel}", " candidates") as bar:
            while self.report.rounds < MOST_ROUNDS:
                self.report.rounds += 1
                before = self.leader
                beam = [timed.actions for timed in sorted(self._timed, key=self._rank)[: self.options.width]]
                for actions, built in self._build([*fresh, *self._moves(beam or [start], len(fresh))]):
                    self._time(actions, built)
                    bar.update()
                fresh = []
                # The first round's room goes to seeds, so a second always follows.
                saved = before.seconds - self.leader.seconds if before and self.leader else 0
                if self.report.rounds > 1 and (
                    before is self.leader or saved * 1e6 < self.options.least_progress
                ):
                    break
        return self._conclude()

    def _rank(self, timed: _Timed) -> tuple[bool, float]:
        return timed is not self.leader, timed.seconds

    def _time_default(self, actions: Actions) -> bool:
        """Whether there is anything to search from."""
        self._tried.add(actions)
        cause = objection(self.outline, actions, self.target, 1 << 30, 1 << 30, "baseline")
        if isinstance(cause, NotDispatched):
            self.report.decline(cause)
            return True
        (result,) = self.jobs.map(Phase.BACKEND_COMPILE, build, [(self.trial, actions, 0)])
        if isinstance(result, Ok):
            built: Built = result.value
            self._binaries.add(built.program.kernels)
            (result,) = self.jobs.map(
                Phase.LAUNCH, bench.measure, [(self.trial, built.program, built.program, None, 1)]
            )
        if isinstance(result, Ok):
            self.default = self.leader = _Timed(actions, built, result.value.seconds)
            self._timed.append(self.default)
            self.report.timed += 1
            return True
        self.report.outcome = SearchOutcome.FAILED_BEFORE
        self.report.detail = str(
            result.cause or result.exception if isinstance(result, Fatal) else result.cause
        )
        too_large = (
            isinstance(result.cause, ResourceExceeded) and result.cause.resource is Resource.DEVICE_MEMORY
        )
        if too_large or isinstance(result, Fatal):
            raise_failure(result)
        return False

    def _admit(self, actions: Actions, origin: str) -> bool:
        if actions in self._tried:
            return False
        self._tried.add(actions)
        limits = self.options.most_registers, self.options.most_threads
        if cause := objection(self.outline, actions, self.target, *limits, origin):
            self._decline(actions, cause)
        return cause is None

    def _seeds(self) -> list[Actions]:
        kept: list[Actions] = []
        for family, actions in seeds(self.outline, self.target, self.heuristics):
            if not self._admit(actions, "beam_move"):
                continue
            if len(kept) < SEEDS_PER_WIDTH * self.options.width:
                kept.append(actions)
            else:
                self._decline(actions, SeedEvicted(family, text_of(actions)))
        return kept

    def _moves(self, beam: Sequence[Actions], taken: int) -> list[Actions]:
        """Where the default is no good, moving on from it is a waste until the seeds have been timed."""
        room = CANDIDATES_PER_WIDTH * self.options.width - taken
        lists = [neighbours(self.outline, actions, self.target, self.options.pad) for actions in beam]
        # The leader has two turns to each other's one.
        turns = zip_longest(lists[0][::2], lists[0][1::2], *lists[1:])
        found: list[Actions] = []
        for actions in (each for turn in turns for each in turn if each is not None):
            if len(found) >= room or (taken and not self.heuristics.optimize):
                break
            found += [actions] if self._admit(actions, "beam_move") else []
        return found

    def _build(self, candidates: Sequence[Actions]) -> Iterable[tuple[Actions, Built]]:
        calls = [(self.trial, actions, self.options.most_instructions) for actions in candidates]
        for actions, result in zip(
            candidates, self.jobs.map(Phase.BACKEND_COMPILE, build, calls), strict=True
        ):
            if (built := self._value(actions, result)) is None:
                continue
            (code,) = built.program.kernels
            if self.target.lanes > 1 and code.threads == 1 and code.tasks == 1:
                self._decline(actions, NotDispatched("candidate", "it came out as one thread of the GPU"))
            elif built.program.kernels in self._binaries:
                self.report.duplicates += 1
            else:
                self._binaries.add(built.program.kernels)
                yield actions, built

    def _measure(
        self, actions: Actions, built: Built, against: _Timed | None, care: int
    ) -> bench.Measurement | None:
        default = self.default.built.program if self.default else None
        rival = bench.Rival(against.built.program, against.seconds) if against else None
        (result,) = self.jobs.map(
            Phase.LAUNCH, bench.measure, [(self.trial, default, built.program, rival, care)]
        )
        measurement: bench.Measurement | None = self._value(actions, result)
        return measurement

    def _time(self, actions: Actions, built: Built) -> None:
        if measurement := self._measure(actions, built, self.leader, 1):
            seconds = self.leader.seconds * measurement.ratio if self.leader else measurement.seconds
            self._timed.append(_Timed(actions, built, seconds))
            self.report.timed += 1
            if measurement.is_gain or self.leader is None:
                self.leader = self._timed[-1]
            if settings.BEAM_DEBUG.value >= 2:
                debug.show(f"{seconds * 1e6:12.3f} µs  {text_of(actions)}")

    def _value(self, actions: Actions, result: Ok[Any] | Failure) -> Any:
        if isinstance(result, Fatal):
            raise_failure(result)
        if isinstance(result, Classified):
            self._decline(actions, result.cause, ran=not result.phase.is_compile_side)
        return result.value if isinstance(result, Ok) else None

    def _decline(self, actions: Actions, cause: Cause, ran: bool = False) -> None:
        self.report.decline(cause)
        by_limit = isinstance(cause, IllegalSchedule | ResourceExceeded) and "BEAM_" in cause.detail
        if (by_limit and settings.BEAM_LOG_SURPASS_MAX.value) or (ran and settings.BEAM_DEBUG.value):
            debug.show(f"declined {text_of(actions)}: {cause}")

    def _conclude(self) -> Actions | None:
        report, default, best = self.report, self.default, self.leader
        if best is None:
            report.detail = "nothing could be timed, so the default is used"
            return None
        report.default_seconds, report.best_seconds = default.seconds if default else None, best.seconds
        if default and best is not default:
            match = self._measure(best.actions, best.built, default, FINAL_CARE)
            report.timed -= match is None
            if match and match.is_gain:
                report.default_seconds, report.best_seconds = match.seconds / match.ratio, match.seconds
            else:
                best, report.best_seconds = default, default.seconds
        report.schedule, report.uses_tensor_cores = text_of(best.actions), best.built.uses_tensor_cores
        return best.actions
