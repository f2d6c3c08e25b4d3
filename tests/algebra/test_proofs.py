import random

import numpy as np

from tolk_mlir.algebra.index import Index, maximum, minimum
from tolk_mlir.algebra.proofs import Prover

n, g, i = map(Index.var, "ngi")


def expression(rng, depth):
    if depth == 0:
        return rng.choice([n, g, i, Index.of(rng.randint(-3, 6))])
    left, right = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    divisor = rng.choice([2, 3, 4])
    choices = [left + right, left - right, left * right, left // divisor, left % divisor]
    return rng.choice([*choices, minimum(left, right), maximum(left, right), left + right * divisor])


def test_whatever_is_proved_holds_at_every_point():
    rng, proved = random.Random(0), 0
    points = dict(zip("ngi", np.meshgrid(np.arange(14), np.arange(5), np.arange(4)), strict=True))
    extents = [("g", (n + 2) // 3), ("i", Index.of(4))]
    for _ in range(300):
        facts = [expression(rng, 2) for _ in range(2)]
        goal = expression(rng, 2) + rng.choice(facts) * rng.choice([0, 1, 2, n])
        holds = points["g"] < extents[0][1].evaluate(points)
        for fact in facts:
            holds &= fact.evaluate(points) >= 0
        if holds.any() and Prover(extents, facts).proves(goal):
            proved += 1
            assert (~holds | (goal.evaluate(points) >= 0)).all(), (goal, facts)
    assert proved > 60


def test_a_divisor_that_may_be_zero():
    runs = minimum((n + 99) // 100, 8)
    left_over = n - n // runs * runs
    assert Prover([], []).proves(left_over // 4) and not Prover([], []).proves(runs - 1 - left_over)
