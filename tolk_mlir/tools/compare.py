"""`--compare`: two compilations of one input, timed in turns, and whether their outputs agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import zip_longest

import numpy as np

from tolk_mlir.driver import Lowered
from tolk_mlir.tools.inputs import Array
from tolk_mlir.tools.judge import Judge, Outcome, drift
from tolk_mlir.tools.listings import columns
from tolk_mlir.tools.timing import Samples, is_simulated, take_turns
from tolk_mlir.tools.variant import Variant

SECONDS = 2.0

Side = tuple[Variant, Lowered]


def compare(
    first: Side, second: Side, arguments: Sequence[Array], judge: Callable[[], Judge]
) -> tuple[str, bool]:
    """The table, and whether the outputs agree. The judge is asked only if their bits differ."""
    outcomes, samples, takers = [], [], []
    for variant, lowered in (first, second):
        with variant.bound():
            outcomes.append(Outcome.of(lowered.run, arguments))
        samples.append(Samples(lowered, arguments))
        takers.append(partial(_take, variant, samples[-1]))
    text = f"A: {first[0]}\nB: {second[0]}\n"
    if is_simulated(first[1]):
        text += "a simulator has no times; --bench counts its memory accesses\n"
    else:
        take_turns(takers, SECONDS)
        text += _table(*samples)
    verdict, agree = _agreement(outcomes[0], outcomes[1], judge)
    return f"{text}outputs: {verdict}\n", agree


def _take(variant: Variant, samples: Samples) -> None:
    with variant.bound():
        samples.take()


def _agreement(first: Outcome, second: Outcome, judge: Callable[[], Judge]) -> tuple[str, bool]:
    if [array.tobytes() for array in first.arrays] == [array.tobytes() for array in second.arrays]:
        return "identical", True
    difference = f"differ by {drift(second.arrays, first.arrays):.1e} of the largest value"
    findings = map(judge().judge, (first, second))
    wrong = [
        f"{side} is wrong: {found.problem}"
        for side, found in zip("AB", findings, strict=True)
        if found.problem
    ]
    return "; ".join([difference, *(wrong or ["both are right"])]), not wrong


def _table(first: Samples, second: Samples) -> str:
    rows: list[tuple[str, ...]] = [("kernel", "launches", "A, us", "noise", "B, us", "noise", "speed-up")]
    names = [[timing.kernel for timing in samples.runs[0]] for samples in (first, second)]
    for (left, right), (of_first, of_second) in _pairs(*names).items():
        name = " -> ".join(dict.fromkeys(filter(None, (left, right))))
        times = first.totals(of_first) if of_first else [], second.totals(of_second) if of_second else []
        rows.append((name, str(len(of_first or of_second)), *_cells(*times)))
    launches = " -> ".join(dict.fromkeys(str(len(each)) for each in names))
    rows.append((f"whole call ({len(first.calls)} runs)", launches, *_cells(first.calls, second.calls)))
    return columns(rows, right_from=1)


def _pairs(first: list[str], second: list[str]) -> dict[tuple[str, str], tuple[list[int], list[int]]]:
    """The launches of each pair of kernels that do the same job. A name is empty where a side has none."""
    pairs: dict[tuple[str, str], tuple[list[int], list[int]]] = {}
    for _, start, end, other_start, other_end in SequenceMatcher(None, first, second, False).get_opcodes():
        left, right = range(start, end), range(other_start, other_end)
        matched = zip(left, right, strict=True)
        apart = (*zip_longest(left, ()), *zip_longest((), right))
        for one, other in matched if len(left) == len(right) else apart:
            key = "" if one is None else first[one], "" if other is None else second[other]
            for launches, launch in zip(pairs.setdefault(key, ([], [])), (one, other), strict=True):
                launches += [] if launch is None else [launch]
    return pairs


def _cells(first: Sequence[float], second: Sequence[float]) -> tuple[str, ...]:
    """The noise is half of the range of the middle half. A speed-up within the two noises gets a `~`."""
    cells: list[str] = []
    medians, noises = [], []
    for times in (first, second):
        low, median, high = np.percentile(times or [0], [25, 50, 75])
        medians.append(median)
        noises.append((high - low) / 2)
        cells += [f"{median * 1e6:.1f}", f"{noises[-1] / median:.1%}"] if median else ["-", ""]
    unsure = "~" * bool(abs(medians[0] - medians[1]) <= sum(noises))
    return *cells, f"{unsure}{medians[0] / medians[1]:.2f}x" if all(medians) else ""
