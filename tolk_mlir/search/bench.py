"""Checking and timing one candidate, on scratch buffers. This runs in a worker, which keeps them between
jobs.

A machine's speed drifts by more than most schedules differ. So a candidate is timed in turns with a rival,
and what counts is the ratio within each pair of runs.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tolk_mlir import interpreter
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.algebra.layout import WARP_LANES
from tolk_mlir.artifact.program import ALIGNMENT, ROUND, Program
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.functions import tensor_of
from tolk_mlir.dialects.named import buffer_of
from tolk_mlir.driver.isolate import isolate, symbols_of
from tolk_mlir.outcome import BackendRejected, CauseAt, DeviceMemoryExhausted, Phase, Severity, Unsupported
from tolk_mlir.passes.schedule.outline import Outline
from tolk_mlir.runtime import get_device
from tolk_mlir.search.containment import deadline
from tolk_mlir.search.reference import as_graph
from tolk_mlir.search.trial import Trial

MOST_TIMED_TASKS = 1 << 16
NOISE = 0.03
"""A gain must be larger than this, and show in most pairs, to count."""
FAR_APART = 3
LEAST_PAIRS, MOST_PAIRS = 7, 31
SECONDS_FOR_PAIRS = 0.04
SHORTEST_SAMPLE = 200e-6


@dataclass(frozen=True)
class Rival:
    program: Program
    seconds: float


@dataclass(frozen=True)
class Measurement:
    seconds: float
    ratio: float = 1.0
    """Of the candidate's time to the rival's."""
    is_gain: bool = False


def measure(
    trial: Trial, default: Program | None, candidate: Program, rival: Rival | None, care: int
) -> Measurement:
    """Raises `CauseAt` if the candidate's results are wrong. `care` multiplies the number of runs."""
    bench = _bench(trial)
    bench.know_default(default)
    patience = 2 + 20 * bench.default_seconds
    with deadline(patience):
        results = bench.results_of(candidate)
    bench.check(results)
    with deadline(4 * patience * care):
        sample = bench.timer(candidate)
        times = [sample()]
        ratios: list[float] = []
        if not bench.counts and times[0] < SECONDS_FOR_PAIRS and (rival is None or times[0] < rival.seconds):
            times = [min(times[0], sample(), sample())]
        if rival is None:
            return Measurement(times[0])
        if bench.counts or not 1 / FAR_APART < times[0] / rival.seconds < FAR_APART:
            return Measurement(times[0], times[0] / rival.seconds, times[0] < rival.seconds * (1 - NOISE))
        other, end = bench.timer(rival.program), time.perf_counter() + SECONDS_FOR_PAIRS * care
        while len(ratios) < MOST_PAIRS * care and (
            len(ratios) < LEAST_PAIRS * care or time.perf_counter() < end
        ):
            theirs = other()
            times.append(sample())
            ratios.append(times[-1] / theirs)
            if len(ratios) >= 2 and min(ratios) > 1 + (NOISE if len(ratios) > 2 else 0.2):
                break
    ratio = statistics.median(ratios)
    mostly = 5 * sum(each < 1 for each in ratios) >= 4 * len(ratios)
    return Measurement(statistics.median(times), ratio, mostly and ratio < 1 - NOISE)


@lru_cache(maxsize=1)
def _bench(trial: Trial) -> _Bench:
    return _Bench(trial)


def release() -> None:
    _bench.cache_clear()


def _aligned(shape: list[int], dtype: DType) -> Any:
    size = int(np.prod(shape, dtype=object)) * dtype.itemsize
    try:
        raw = np.empty(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise DeviceMemoryExhausted("cpu", size, None, "no room for the search's scratch buffers") from None
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype.numpy).reshape(shape)


class _Bench:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.outline, self.device = trial, Outline(trial.function), get_device(trial.device)
        self.counts = trial.device.startswith("sim")
        self.default_seconds = 0.0
        self._default: list[Any] | None = None
        self._arrays: list[Any] = []
        self._initial: dict[int, Any] = {}
        """What each buffer that is written holds before a run."""
        self._sizes = {**dict.fromkeys(symbols_of(trial.function), trial.size), ROUND: 0}

    def know_default(self, default: Program | None) -> None:
        """Without a default that can be run, the interpreter stands in for it."""
        if self._default is None:
            start = time.perf_counter()
            self._default = self.results_of(default)
            self.default_seconds = time.perf_counter() - start

    def _fill(self) -> None:
        random = np.random.default_rng(0)
        extents = [op.extent.data for op in self.outline.ops if isinstance(op, kernel.PositionOp)]
        limit = min((int(extent.evaluate(self._sizes)) for extent in extents), default=100)
        plan = isolate(self.outline.function).body.block.first_op
        assert isinstance(plan, kernel.ProgramOp)
        for argument in plan.block.args:
            dtype, shape = tensor_of(argument)
            array = _aligned([int(extent.evaluate(self._sizes)) for extent in shape], dtype)
            if dtype.is_float:
                # Positive, so that a square root or a logarithm gives something that can be compared.
                array[...] = random.random(array.shape, np.float32) + np.float32(0.01)
            else:
                array[...] = random.integers(0, max(min(limit, int(dtype.highest) + 1), 1), array.shape)
            self._arrays.append(array)
        parameters = self.outline.function.block.args
        self._initial = {
            p.index: self._arrays[p.index].copy() for p in parameters if buffer_of(p).access != "in"
        }

    def _reset(self) -> None:
        if not self._arrays:
            self._fill()
        for place, initial in self._initial.items():
            self._arrays[place][...] = initial

    def results_of(self, program: Program | None) -> list[Any]:
        self._reset()
        try:
            if program is None:
                interpreter.run(isolate(self.outline.function, ()), *self._arrays)
            else:
                self.device.load(program)(*self._arrays)
        except IndexError:
            raise CauseAt(
                Phase.SYNC, Unsupported("inputs", "it makes an index out of range from scratch inputs")
            ) from None
        return [self._arrays[place].reshape(-1).copy() for place in self._initial]

    @cached_property
    def _expectation(self) -> interpreter.Expectation | None:
        """None where the default's results are the only ones that we can tell to be right."""
        self._reset()
        flat = [array.reshape(-1) for array in self._arrays[: len(self.outline.function.block.args)]]
        try:
            graph = as_graph(self.outline, self._sizes)
        except NotImplementedError:
            return None
        expectation = interpreter.expect(graph, flat, tf32=self.trial.tf32)
        return expectation if expectation.judge(self._default).ok else None

    def check(self, results: list[Any]) -> None:
        assert self._default is not None
        if all(
            np.array_equal(a.view(np.uint8), b.view(np.uint8))
            for a, b in zip(results, self._default, strict=True)
        ):
            return
        verdict = self._expectation.judge(results) if self._expectation else None
        if verdict is None or not verdict.ok:
            detail = (
                f"its results differ from the default schedule's: {verdict or 'and they must be the same'}"
            )
            raise CauseAt(
                Phase.SYNC, BackendRejected("device", "wrong_result", Severity.COMPILER_BUG, detail)
            )

    def timer(self, program: Program) -> Callable[[], float]:
        (code,) = program.kernels
        tasks, scale = int(code.tasks.evaluate(self._sizes)), 1.0
        if self.trial.estimate and tasks > MOST_TIMED_TASKS:
            scale, tasks = tasks / MOST_TIMED_TASKS, MOST_TIMED_TASKS
            program = replace(program, kernels=(replace(code, tasks=Index.of(tasks)),))
        executable: Any = self.device.load(program)

        def count() -> float:
            (counters,) = executable.count(*self._arrays)
            # The work is shared among the multiprocessors, but too few warps cannot keep them busy.
            warps = max(tasks * -(-code.threads // WARP_LANES), 1)
            share = 1 / self.device.target.cores + 1 / (8 * warps)
            return float(scale * 1e-9 * (sum(vars(counters).values()) + 1) * share)

        def sample() -> float:
            if hasattr(executable, "benchmark"):
                return float(scale * executable.benchmark(*self._arrays, repeats=5))
            times = [executable.profile(*self._arrays)[0]]
            while sum(times) < SHORTEST_SAMPLE and len(times) < 50:
                times.append(executable.profile(*self._arrays)[0])
            return float(scale * max(min(times), 1e-9))

        return count if self.counts else sample
