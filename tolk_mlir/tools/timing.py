"""Timing a program's launches, and the table of `--bench`."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tolk_mlir.driver import Lowered
from tolk_mlir.driver.runnable import Timing
from tolk_mlir.tools.inputs import Array
from tolk_mlir.tools.listings import columns

SECONDS = 0.3
LEAST_RUNS, MOST_RUNS = 9, 1000


@dataclass
class Samples:
    """The times of one program, a sample for each run."""

    lowered: Lowered
    arguments: Sequence[Array]
    runs: list[list[Timing]] = field(default_factory=list)
    calls: list[float] = field(default_factory=list)

    def take(self) -> None:
        self.runs.append(self.lowered.profile(*self.arguments))
        copies = self.lowered.with_updates_copied(self.arguments)
        start = time.perf_counter()
        self.lowered.load()(*copies)
        self.calls.append(time.perf_counter() - start)

    def medians(self) -> list[Timing]:
        launches = zip(*self.runs, strict=True)
        return [row[0]._replace(seconds=float(np.median([t.seconds for t in row]))) for row in launches]

    def totals(self, launches: Sequence[int]) -> list[float]:
        """The time of these launches together, in each run."""
        return [sum(run[launch].seconds for launch in launches) for run in self.runs]


def take_turns(takers: Sequence[Callable[[], None]], seconds: float = SECONDS) -> None:
    """So that whatever else the machine is doing falls on all alike. The order turns round each time."""
    end, runs = time.perf_counter() + seconds, 0
    while runs < LEAST_RUNS or (runs < MOST_RUNS and time.perf_counter() < end):
        for take in takers[:: -1 if runs % 2 else 1]:
            take()
        runs += 1


def measure(lowered: Lowered, arguments: Sequence[Array]) -> Samples:
    samples = Samples(lowered, arguments)
    take_turns([samples.take])
    return samples


def is_simulated(lowered: Lowered) -> bool:
    """Whether its times would mean nothing."""
    return hasattr(lowered.load(), "count")


def bench(samples: Samples) -> str:
    """The median of each launch, and of the whole call."""
    rows, calls = samples.medians(), samples.calls
    totals = sum(row.operations for row in rows), sum(row.traffic for row in rows)
    rows.append(Timing(f"whole call (median of {len(calls)})", float(np.median(calls)), *totals))
    return columns([("kernel", "time", "arithmetic", "memory"), *(row.cells() for row in rows)], right_from=1)


def count(lowered: Lowered, arguments: Sequence[Array]) -> str:
    """How each launch uses a simulator's memory."""
    program, rows = lowered.program, []
    executable: Any = lowered.load()
    for launch, each in zip(
        program.launches, executable.count(*lowered.with_updates_copied(arguments)), strict=True
    ):
        counts = (
            each.global_requests,
            each.shared_requests,
            each.bank_conflicts,
            each.tensor_core_instructions,
        )
        rows.append(
            (program.kernels[launch.kernel].name, f"{each.sectors_per_request:.1f}", *map(str, counts))
        )
    titles = ("kernel", "sectors/request", "global requests", "shared requests", "bank conflicts", "mma")
    return columns([titles, *rows], right_from=1)
