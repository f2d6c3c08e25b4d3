"""The index algebra against brute force, on seeded random expressions over variables and symbols."""

import json
import math
import pickle
import random

import numpy as np
import pytest
from xdsl.context import Context
from xdsl.parser import Parser

from tolk_mlir.algebra.index import Index, bit_length, maximum, minimum, row_major
from tolk_mlir.algebra.ranges import Ranges
from tolk_mlir.dialects.index_syntax import read_comparison, read_index, write_comparison

N, M = Index.var("n"), Index.var("m")
EXTENTS = [*map(Index.of, (1, 2, 3, 4, 8)), N, M, N + 1, 2 * N, N * M, (N + 1) // 2, minimum(N, 3)]
SEEDS = range(12)
CASES = 60


class World:
    """Three variables with random extents, and every point of them for each small `n` and `m`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.extents = {name: self.random.choice(EXTENTS) for name in "ijk"}
        self.ranges = Ranges(self.extents)
        points = [
            (n, m, *point)
            for n in (0, 1, 2, 3, 5)
            for m in (0, 1, 2)
            for point in np.ndindex(*(extent.evaluate({"n": n, "m": m}) for extent in self.extents.values()))
        ]
        self.points = dict(zip("nmijk", np.array(points).T, strict=True))

    def at(self, value):
        return value.evaluate(self.points) + 0 * self.points["n"]

    def expression(self, depth=3):
        """An expression, its value by plain arithmetic, and where none of its divisors is zero."""
        choose = self.random.choice
        if depth == 0:
            leaf = choose([*map(Index.var, "iijjknm"), Index.of(choose([-3, -1, 1, 2, 4, 7]))])
            return leaf, self.at(leaf), self.at(leaf) == self.at(leaf)
        a, x, defined = self.expression(depth - 1)
        b, y, also = self.expression(self.random.randrange(depth))
        divisor = choose([*EXTENTS, Index.of(6), Index.of(16)])
        d, scale = self.at(divisor), choose([-4, -1, 2, 3, 4, 8])
        safe, divides = np.maximum(d, 1), defined & (d > 0)
        return choose(
            [
                lambda: (a + b, x + y, defined & also),
                lambda: (a - b, x - y, defined & also),
                lambda: (a * b, x * y, defined & also),
                lambda: (a * scale + b, x * scale + y, defined & also),
                lambda: (a * divisor + b, x * d + y, defined & also),
                lambda: (a // divisor, x // safe, divides),
                lambda: (a % divisor, x % safe, divides),
                lambda: (a // scale, x // scale, defined),
                lambda: (a % scale, x % scale, defined),
                lambda: (a // divisor * divisor + a % divisor, x, divides),
                lambda: (minimum(a, b), np.minimum(x, y), defined & also),
                lambda: (maximum(a, b), np.maximum(x, y), defined & also),
                lambda: (bit_length(a), np.frexp(np.maximum(x, 0))[1], defined),
            ]
        )()

    def cases(self):
        return (self.expression(self.random.randint(1, 4)) for _ in range(CASES))


@pytest.fixture(params=SEEDS)
def world(request):
    return World(request.param)


def test_normal_form_and_simplification_keep_the_value(world):
    for value, numbers, defined in world.cases():
        for form in (value, world.ranges.simplify(value)):
            assert (world.at(form) == numbers)[defined].all(), (value, form, world.extents)
        assert not (numbers[defined] % (value.divisor or 1)).any(), value


def test_intervals_and_bounds_hold(world):
    for value, numbers, defined in world.cases():
        low, high = world.ranges.interval(value)
        assert ((low <= numbers) & (numbers <= high))[defined].all(), (value, world.extents)
        for sign in (1, -1):
            if (bound := world.ranges.bound(value, upper=sign > 0)) is not None:
                assert bound.variables <= {"n", "m"}
                assert (sign * (world.at(bound) - numbers) >= 0)[defined].all(), (value, bound, world.extents)


def test_nothing_false_is_proved(world):
    for value, numbers, defined in world.cases():
        for sign in (1, -1) if defined.any() else ():
            least = int((sign * numbers[defined]).min())
            assert not world.ranges.nonnegative(value * sign - least - 1), (value * sign, world.extents)


def test_a_simplified_condition_holds_at_the_same_points(world):
    for _ in range(CASES):
        parts, numbers, defined = zip(*(world.expression(2) for _ in range(2)), strict=True)
        holds = np.ones(len(numbers[0]), bool)
        for part in world.ranges.condition(parts):
            holds &= world.at(part) >= 0
        assert (holds == (np.min(numbers, 0) >= 0))[np.all(defined, 0)].all(), (parts, world.extents)


def test_substitution_and_stride(world):
    for value, _, _ in world.cases():
        if any(not call.args[-1].is_constant for call in value.calls() if call.kind in ("floordiv", "mod")):
            continue
        moved = {"i": 2 * Index.var("j") + 1, "j": Index.var("i"), "n": Index.of(3)}
        expected = value.evaluate(world.points | {name: world.at(new) for name, new in moved.items()})
        assert (world.at(value.substitute(moved)) == expected).all(), value
        if (stride := value.stride("i")) is not None:
            following = value.evaluate(world.points | {"i": world.points["i"] + 1})
            assert (following - world.at(value) == world.at(stride)).all(), value


def test_unravel_inverts_any_reshape(world):
    extents = list(world.extents.values())
    offset = row_major(extents, [Index.var(name) for name in world.extents])
    for _ in range(10):
        a, b, c = world.random.sample(extents, 3)
        shape = world.random.choice([(a, b, c), (a * b, c), (a, b * c), (math.prod(extents),)])
        position = world.ranges.unravel(offset, shape)
        for place, extent in zip(position, shape, strict=True):
            assert ((world.at(place) >= 0) & (world.at(place) < world.at(extent))).all(), (shape, position)
        again = world.ranges.simplify(row_major(shape, position))
        assert (world.at(again) == world.at(offset)).all(), (shape, again)


def test_text_json_and_pickle_round_trip(world):
    for value, _, _ in world.cases():
        assert read_index(Parser(Context(), str(value))) == value
        assert read_comparison(Parser(Context(), write_comparison(value))) == value
        assert Index.from_json(json.loads(json.dumps(value.to_json()))) == value
        assert pickle.loads(pickle.dumps(value)) == value
