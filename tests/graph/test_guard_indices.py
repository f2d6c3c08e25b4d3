"""An index out of range raises as in NumPy, even where its element is cut away."""

import numpy as np
import pytest
from helpers import check, normal

import tolk_mlir as tk


def scattered_but_not_chosen(x, i):
    changed = x.copy()
    changed[i] = x[:5]
    return np.where(True, x, changed)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i][:1],
        lambda x, i: x[i][:, :0],
        lambda x, i: np.exp(x[i])[i[:1]],
        lambda x, i: np.diagonal(np.take_along_axis(x, np.broadcast_to(i[:, None], (5, 4)), 0)),
        lambda x, i: np.where(np.arange(4) < 4, x[:5], np.exp(x[i])),
        lambda x, i: np.where(x[i] > 0, x[0, 0], x[0, 0]),
        lambda x, i: (x[i] > 0) * 0,
        scattered_but_not_chosen,
    ],
)
def test_an_index_that_no_result_depends_on(function, device):
    x, i = normal(9, 4), np.arange(5)
    check(function, x, i, device=device)
    i[-1] = 9
    for each in (function, tk.jit(function, device=device)):
        with pytest.raises(IndexError):
            each(x, i)


def test_a_gather_that_is_still_read_whole_needs_no_further_check():
    def function(x, i):
        rows = x[i]
        return np.where(True, rows, np.exp(rows))

    assert len(check(function, normal(9, 4), np.arange(5)).kernels) == 1


def attend(table, places, v):
    s = np.where(np.tri(len(v), dtype=bool), table[places], -np.inf)
    return tk.nn.softmax(s, -1) @ v


def test_an_index_under_the_mask_of_an_attention():
    places = np.zeros((256, 256), int)
    places[0, -1] = 9
    with pytest.raises(IndexError):
        tk.jit(attend)(normal(9), places, normal(256, 16))


def test_indices_that_are_proved_in_range_let_masked_tiles_be_skipped():
    def relative(table, v):
        return attend(table, np.arange(64)[:, None] - np.arange(64), v)

    text = check(relative, normal(64), normal(64, 16)).text("kernel")
    (fold,) = (line for line in text.splitlines() if ".fold" in line)
    assert " where " in fold
