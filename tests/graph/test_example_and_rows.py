"""The example is one kernel, and the benchmark's rows are judged by a check that can fail."""

from pathlib import Path

import numpy as np
import pytest
from helpers import normal

import tolk_mlir as tk
from benchmarks.measure import measure, mismatch, store
from benchmarks.rows import ROWS, causal_attention
from benchmarks.runners import RUNNERS


def test_the_example_is_causal_attention_in_one_kernel():
    arrays = [normal(1, 12, 512, 64, seed=seed) for seed in range(3)]
    compiled = tk.compile(Path(__file__).parents[2] / "examples" / "attention.mlir")
    assert len(compiled.kernels) == 1
    np.testing.assert_allclose(compiled(*arrays), causal_attention(*arrays), atol=1e-5)


def test_a_wrong_runner_gets_no_figure(tmp_path):
    def off_by_a_little(row, arrays):
        yield lambda: row.function(*arrays) * np.float32(1.001)

    row = ROWS["matmul 256 cubed"]
    store(tmp_path, row)
    assert "seconds" in measure(RUNNERS["tolk"], row, tmp_path, 0)
    assert measure(off_by_a_little, row, tmp_path, 0) == {"error": "wrong result"}


@pytest.mark.parametrize("result", [np.float32([1, np.nan]), np.float64([1, 2]), np.float32([[1, 2]])])
def test_nan_another_type_or_another_shape_is_a_mismatch(result):
    assert mismatch(result, [np.float64([1, 2])], np.dtype(np.float32))
