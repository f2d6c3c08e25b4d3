"""A binary search is written out step by step, so each length takes another path."""

import numpy as np
import pytest

import tolk_mlir as tk


@pytest.mark.parametrize("dynamic", [None, {"table": {0: "n"}}], ids=["static", "dynamic"])
def test_searchsorted_at_every_short_length(dynamic):
    def search(table, x):
        return np.searchsorted(table, x), np.searchsorted(table, x, "right")

    jitted, x = tk.jit(search, dynamic=dynamic), np.float32([*np.arange(-1, 130, 0.5), np.inf, np.nan])
    for length in (*range(10), 255, 256, 257):
        table = np.arange(length, dtype=np.float32) // 2
        table[7:][-1:] = np.nan
        np.testing.assert_array_equal(jitted(table, x), search(table, x))
