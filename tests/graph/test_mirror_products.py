"""A product with its own transpose is computed above the diagonal; one that only looks like it is not."""

import ml_dtypes
import numpy as np
import pytest
from graph_support import names, traced, transformed
from helpers import check, normal

from tolk_mlir import interpreter


@pytest.mark.parametrize(
    ("function", "shape", "products"),
    [
        (lambda x: x.T @ x, (9, 13), 7),
        (lambda x: x @ x.T, (5, 9), 3),
        (lambda x: x @ x.mT, (2, 9, 7), 7),
        (lambda x: np.einsum("aibc,ajbc->jai", x, x), (2, 6, 1, 5), 3),
        (lambda x: x[:, ::-2].T @ x[:, ::-2], (6, 12), 3),
        (lambda x: x @ x, (9, 9), 1),
        (lambda x: x[:, 1:].T @ x[:, :-1], (9, 9), 1),
        (lambda x: x.T @ x[::-1], (9, 9), 1),
        (lambda x: x @ x[::-1].mT, (2, 9, 7), 1),
        (lambda x: np.einsum("iab,jba->ij", x, x), (9, 3, 3), 1),
    ],
)
def test_the_pieces_make_the_product(function, shape, products):
    x = np.random.default_rng(0).integers(-99, 99, shape)
    after = transformed(traced(function, x), "tolk-simplify,tolk-mirror-products{least=4}")
    assert names(after).count("contract") == products
    np.testing.assert_array_equal(interpreter.run(after, x)[0], function(x))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_it_is_on_by_default_and_keeps_its_precision(dtype):
    lowered = check(lambda x: np.tanh(x.T @ x / 300), normal(300, 270, dtype=dtype))
    assert len(lowered.kernels) > 3
