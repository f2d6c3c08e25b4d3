"""Derives the coefficients of the math functions, and writes `tolk_mlir/lowering/math/coefficients.py`.

    python scripts/fit_polynomials.py

Each polynomial minimises the largest weighted error on a dense grid, by Remez exchange. The weight turns an
error in the polynomial into the relative error of the function that uses it.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parents[1] / "tolk_mlir/lowering/math/coefficients.py"
GRID = 400

Real = Any
Point = tuple[Real, Real, Real]
"""The polynomial's variable, the value that it should have there, and the weight of its error."""


@dataclass(frozen=True)
class Fit:
    point: Callable[[Real], Point]
    low: float
    high: float
    degrees: dict[str, int]
    """By grade: `single`, `double`, or `widened` for single precision worked out in doubles."""


def remez(point: Callable[[Real], Point], low: float, high: float, degree: int) -> tuple[list[Real], Real]:
    """The coefficients, lowest first, and their largest weighted error."""
    angles = (mp.pi * (step + 0.5) / GRID for step in range(GRID))
    points = [point(low + (high - low) * (1 - mp.cos(angle)) / 2) for angle in angles]
    nodes = [int((position + 0.6) * GRID / (degree + 2)) for position in range(degree + 2)]
    for _ in range(40):
        chosen = [points[node] for node in nodes]
        rows = [[*(x**k for k in range(degree + 1)), (-1) ** i / w] for i, (x, _, w) in enumerate(chosen)]
        *coefficients, level = mp.lu_solve(rows, [value for _, value, _ in chosen])
        errors = [(mp.polyval(coefficients[::-1], x) - value) * weight for x, value, weight in points]
        worst = max(map(abs, errors))
        if worst < abs(level) * 1.001:
            return coefficients, worst
        runs = groupby(enumerate(errors), lambda pair: pair[1] > 0)
        nodes = [max(run, key=lambda pair: abs(pair[1]))[0] for _, run in runs]
        while len(nodes) > degree + 2:
            nodes.pop(0 if abs(errors[nodes[0]]) < abs(errors[nodes[-1]]) else -1)
    raise ArithmeticError("the exchange did not converge")


def tail(function: Callable[[Real], Real], head: Callable[[Real], Real], power: int, step: int) -> Any:
    """For `function(x) = head(x) + x**power * P(x**step)`."""

    def point(x: Real) -> Point:
        value = function(x)
        return x**step, (value - head(x)) / x**power, abs(x**power / value)

    return point


def odd(function: Callable[[Real], Real]) -> Any:
    """For `function(x) = x + x**3 * P(x**2)`."""
    return tail(function, lambda x: x, 3, 2)


def erf_odds(x: Real) -> Point:
    """For `erf(x) = y / sqrt(1 + y**2)`, where `y = x + x * P(x**2)`."""
    rest = 1 - mp.erf(x) ** 2
    ratio = mp.erf(x) / mp.sqrt(rest) / x
    return x * x, ratio - 1, rest / ratio


def scaled_erfc(t: Real) -> Point:
    """For `erfc(x) = exp(-x**2) * (1 + P(t)) / (1 + 2 * x)`, where `t = (x - 4) / (x + 4)`."""
    x = 4 * (1 + t) / (1 - t)
    value = mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)
    return t, value - 1, 1 / value


def log_ratio(s: Real) -> Real:
    return 2 * mp.atanh(s)


FITS = {
    "exp": Fit(tail(mp.exp, lambda x: 1, 1, 1), -0.3467, 0.3467, {"single": 4, "double": 10}),
    "exp_step": Fit(tail(mp.exp, lambda x: 1, 1, 1), -0.01084, 0.01084, {"single": 1}),
    "expm1": Fit(
        tail(mp.expm1, lambda x: x, 2, 1), -0.3467, 0.3467, {"single": 4, "widened": 5, "double": 10}
    ),
    "tanh": Fit(odd(mp.tanh), 0, 0.1734, {"single": 1, "double": 5}),
    "log1p": Fit(tail(mp.log1p, lambda x: x, 2, 1), -0.25, 0.5, {"single": 7}),
    "log_ratio": Fit(tail(log_ratio, lambda s: 2 * s, 3, 2), 0, 0.2, {"widened": 3, "double": 6}),
    "log_ratio_tail": Fit(tail(log_ratio, lambda s: 2 * s + 2 * s**3 / 3, 5, 2), 0, 0.2, {"double": 7}),
    "sin": Fit(odd(mp.sin), 0, 0.8, {"single": 2, "double": 5}),
    "cos": Fit(tail(mp.cos, lambda x: 1, 2, 2), 0, 0.8, {"single": 3, "double": 6}),
    "tan": Fit(odd(mp.tan), 0, 0.8, {"single": 6, "double": 14}),
    "asin": Fit(odd(mp.asin), 0, 0.5, {"single": 4, "double": 11}),
    "atan": Fit(odd(mp.atan), 0, 0.5, {"single": 4, "double": 11}),
    "cbrt": Fit(lambda x: (x, mp.cbrt(x), 1 / mp.cbrt(x)), 0.375, 3, {"single": 4, "double": 4}),
    "erf": Fit(tail(mp.erf, lambda x: x, 1, 2), 0, 1, {"double": 11}),
    "erf_odds": Fit(erf_odds, 0, 4, {"single": 8}),
    "erfc": Fit(scaled_erfc, -1, 0.75, {"widened": 12, "double": 23}),
}


def erf_pieces() -> Iterator[list[Real]]:
    """Quartics in `x - k / 8`, for `x` within 1/16 of `k / 8`. The ends give exactly 0 and 1."""
    yield [0, *remez(tail(mp.erf, lambda x: 0, 1, 1), 0, 1 / 16, 3)[0]]
    for center in (mp.mpf(k) / 8 for k in range(1, 31)):
        yield remez(lambda r, c=center: (r, mp.erf(c + r), 1 / mp.erf(c + r)), -1 / 16, 1 / 16, 4)[0]
    yield [1, 0, 0, 0, 0]


def wrapped(words: list[str], indent: int) -> str:
    margin = " " * indent
    return textwrap.fill(" ".join(words), 110, initial_indent=margin, subsequent_indent=margin)


def numbers(values: Any, grade: str) -> str:
    kind = np.float32 if grade == "single" else float
    return "(\n" + wrapped([f"{kind(value)!s}," for value in values], 8) + "\n    ),"


def fixed_point(name: str, value: Callable[[], Real], bits: int) -> str:
    with mp.workprec(bits + 64):
        digits = f"{int(mp.ldexp(value(), bits)):x}"
    lines = "".join(f'    "{line}"\n' for line in textwrap.wrap(digits, 100))
    return f"{name} = Fraction(int(\n{lines}    , 16), 1 << {bits})"


def source() -> Iterator[str]:
    yield '"""Written by `scripts/fit_polynomials.py`, which says what each polynomial is. Do not edit."""\n'
    yield "from fractions import Fraction\n\n# fmt: off"
    yield fixed_point("PI", lambda: mp.pi, 1280)
    yield fixed_point("LN2", lambda: mp.ln2, 192)
    yield fixed_point("LN10", lambda: mp.ln10, 192)
    yield "\nPOLYNOMIALS: dict[tuple[str, str], tuple[float, ...]] = {"
    for name, fit in FITS.items():
        for grade, degree in fit.degrees.items():
            coefficients, error = remez(fit.point, fit.low, fit.high, degree)
            yield f"    # Relative error 2**{float(mp.log(error, 2)):.1f}, before rounding."
            yield f'    ("{name}", "{grade}"): {numbers(coefficients, grade)}'
    yield "}\n\nERF_PIECES = ("
    for column in zip(*erf_pieces(), strict=True):
        yield "    " + numbers(column, "single")
    yield ")\n# fmt: on"


if __name__ == "__main__":
    with mp.workdps(60):
        OUTPUT.write_text("\n".join(source()) + "\n")
