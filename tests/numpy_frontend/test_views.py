"""Seeded random chains of views, read and written, against NumPy."""

import random

import numpy as np
import pytest
from against_numpy import agrees, interpreted

import tolk_mlir as tk


def random_key(draw, shape, arrays):
    def bound(extent):
        return draw.choice([None, None, draw.randint(-extent - 1, extent + 1)])

    key = []
    for extent in shape[: draw.randint(0, len(shape))]:
        kind = draw.random() if extent else 1
        if kind < 0.2:
            key.append(draw.randrange(-extent, extent))
        elif kind < 0.6 and arrays:
            key.append(np.array([draw.randrange(-extent, extent) for _ in range(3)]))
        else:
            key.append(slice(bound(extent), bound(extent), draw.choice([1, 1, 2, -1, -3])))
        key += [None] * (draw.random() < 0.1)
    return (*key, ...)


def random_view(draw, array):
    kind = draw.random()
    if kind < 0.4:
        key = random_key(draw, array.shape, arrays=False)
        return lambda x: x[key]
    if kind < 0.65:
        order = draw.sample(range(array.ndim), array.ndim)
        return lambda x: x.transpose(order)
    if kind < 0.75 or not array.size:
        return lambda x: x.ravel()
    rows = draw.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
    return lambda x: x.reshape(rows, -1)


def random_program(seed, array):
    draw, arrays, views, writes = random.Random(seed), [array], [], []
    for _ in range(4):
        source = draw.randrange(max(len(arrays) - 2, 0), len(arrays))
        views.append((source, random_view(draw, arrays[source])))
        arrays.append(views[-1][1](arrays[source]))
    for _ in range(3):
        target = draw.randrange(len(arrays))
        key = random_key(draw, arrays[target].shape, arrays=draw.random() < 0.5)
        shape = arrays[target][key].shape
        writes.append(
            (target, key, draw.randrange(3), np.arange(np.prod(shape, dtype=int)).reshape(shape) * 100)
        )

    def program(x):
        arrays = [x]
        for source, view in views:
            arrays.append(view(arrays[source]))
        for target, key, kind, values in writes:
            if kind == 0:
                arrays[target][key] = values
            elif kind == 1:
                arrays[target][key] += values
            else:
                np.add.at(arrays[target], key, values)
        return arrays

    return program


def argument(seed):
    return np.arange(120).reshape(4, 5, 6).transpose([(0, 1, 2), (2, 0, 1)][seed % 3 == 0])


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_interpreted(first):
    for seed in range(first, first + 50):
        program = random_program(seed, argument(seed))
        agrees(program, argument(seed), run=interpreted(program))


@pytest.mark.parametrize("seed", range(20))
def test_compiled(seed, device):
    program = random_program(seed, argument(seed))
    agrees(program, argument(seed), run=tk.jit(program, device=device))
