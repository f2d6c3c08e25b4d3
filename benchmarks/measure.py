"""Time one runner on some rows, in this process, and print a line of JSON for each.

    python -m benchmarks.measure RUNNER FOLDER SECONDS ROW...

FOLDER holds each row's inputs and float64 results, as `store` writes them. `benchmarks.cpu` starts this.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.catalogue import ALL_ROWS
from benchmarks.rows import Input, Row, as_list
from benchmarks.runners import RUNNERS

TOLERANCES = {"float16": 4e-3, "float32": 2e-4, "float64": 1e-11}
"""By the type of a row's first input, relative to an element's size plus its array's root mean square."""
FEWEST_SAMPLES = 5
SHORTEST_SAMPLE = 1e-4


def _file(folder, row):
    return Path(folder) / f"{list(ALL_ROWS).index(row.name)}.npz"


def store(folder, row):
    arrays = row.arrays()
    np.savez(_file(folder, row), *arrays, *map(np.ascontiguousarray, row.reference(arrays)))


def mismatch(results, expected, dtype):
    """What is wrong with the results of a row whose first input has `dtype`, if anything is."""
    results = [np.atleast_1d(np.asarray(result)) for result in as_list(results)]
    if [result.shape for result in results] != [wanted.shape for wanted in expected]:
        return "wrong shape"
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind != "f":
            right = np.array_equal(result, wanted)
        else:
            tolerance, typical = TOLERANCES[dtype.name], np.linalg.norm(wanted) / wanted.size**0.5
            right = (
                result.dtype == dtype and (abs(result - wanted) <= tolerance * (abs(wanted) + typical)).all()
            )
        if not right:
            return "wrong result"
    return None


def median_seconds(call, budget):
    """The median time of a call, and the last results. Very short calls are timed in batches."""
    for _ in range(2):
        start = time.perf_counter()
        call()
        once = time.perf_counter() - start
    batch, samples, end = range(int(SHORTEST_SAMPLE / once)), [], time.perf_counter() + budget
    while len(samples) < FEWEST_SAMPLES or time.perf_counter() < end:
        # Released first, so that every library may use the same memory again.
        results = None
        start = time.perf_counter()
        for _ in batch:
            call()
        results = call()
        samples.append((time.perf_counter() - start) / (len(batch) + 1))
    return statistics.median(samples), results


def _time(call, budget):
    start = time.perf_counter()
    call()
    first = time.perf_counter() - start
    seconds, results = median_seconds(call, budget)
    return {"seconds": seconds, "compile": max(first - seconds, 0)}, results


def measure(runner, row, folder, budget):
    with np.load(_file(folder, row)) as stored:
        arrays = list(stored.values())
    inputs, expected = arrays[: len(row.inputs)], arrays[len(row.inputs) :]
    found = []
    for call in runner(row, inputs):
        try:
            figures, results = _time(call, budget)
        except Exception as error:
            found.append({"error": f"{type(error).__name__}: {str(error).strip()[:200]}"})
        else:
            problem = mismatch(results, expected, inputs[0].dtype)
            found.append({"error": problem} if problem else figures)
    return min(found, key=lambda figures: figures.get("seconds", np.inf))


def _first_compile(x):
    return (x * x + 1).sum(-1)


def main():
    name, folder, budget, *rows = sys.argv[1:]
    # A process's first compile also imports and starts things, and is left out.
    first = Row("first", "", _first_compile, (Input((300, 300)),), None)
    next(RUNNERS[name](first, first.arrays()))()
    for row in rows:
        print(json.dumps([row, measure(RUNNERS[name], ALL_ROWS[row], folder, float(budget))]), flush=True)


if __name__ == "__main__":
    main()
