"""A quick slice of what `fuzz.py` does at length."""

from dataclasses import replace

import pytest
from fuzz import failure_of, shrink
from programs import generate


def assert_right(program, *stages, **options):
    failure = failure_of(program, stages, **options)
    assert failure is None, f"{failure.stage}: {failure.detail}\n{program}"


@pytest.mark.parametrize("seed", range(100, 160))
def test_tracing_and_fusion(seed):
    assert_right(generate(seed), "numpy", "import", "graph", "kernel")


@pytest.mark.parametrize("seed", range(200, 216))
def test_tiles_and_device(seed, device):
    assert_right(generate(seed), "tile", "device", device=device)


@pytest.mark.parametrize("seed", range(300, 316))
def test_random_schedules(seed):
    assert_right(generate(seed), "tile", "device", schedule=seed)


def test_a_failure_shrinks_to_its_line():
    program = next(p for p in map(generate, range(100)) if len(p.lines) > 4 and "np.pad" in p.lines[2])
    small = shrink(replace(program, symbols=()), lambda candidate: "np.pad" in candidate.source)
    assert len(small.lines) == 1
