"""An index out of range raises as in NumPy, even where its element is cut away."""

import numpy as np
import pytest
from helpers import check, normal

import tolk_mlir as tk


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i][:1],
        lambda x, i: x[i][:, :0],
        lambda x, i: np.exp(x[i])[i[:1]],
        lambda x, i: np.diagonal(np.take_along_axis(x, np.broadcast_to(i[:, None], (5, 4)), 0)),
    ],
)
def test_an_index_that_no_result_depends_on(function, device):
    x, i = normal(9, 4), np.arange(5)
    check(function, x, i, device=device)
    i[-1] = 9
    for each in (function, tk.jit(function, device=device)):
        with pytest.raises(IndexError):
            each(x, i)
