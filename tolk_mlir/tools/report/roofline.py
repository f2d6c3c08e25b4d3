"""The roofline plot: each kernel's speed against its arithmetic for each byte, under the device's roofs.

No table knows this machine, so the roofs are measured: by our own matrix product, and by a pass over memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from tolk_mlir import settings
from tolk_mlir.driver import compile
from tolk_mlir.driver.devices import gpu_index
from tolk_mlir.driver.runnable import Timing
from tolk_mlir.tools.report.markup import colour, element

WIDTH, HEIGHT, LEFT, BOTTOM, PAD = 860, 440, 64, 46, 14
RUNS = 9


class Roofs(NamedTuple):
    operations: float
    """This and the next are for each nanosecond."""
    bytes: float
    note: str


def measure_roofs(device: str) -> Roofs:
    side, dtype = (1024, "f32") if gpu_index(device) is None else (4096, "f16")
    matrix, vector = f"{dtype}[{side}, {side}]", f"f32[{1 << 25}]"

    @settings.context(NOOPT=False, BEAM=0)
    def best(signature: str, expression: str, *arrays: object) -> Timing:
        lowered = compile(
            f"tolk.func @roof({signature}) {{\n%y = {expression}\ntolk.return %y }}", device=device
        )
        return min((lowered.profile(*arrays)[0] for _ in range(RUNS)), key=lambda timing: timing.seconds)

    ones = np.ones((side, side), f"float{dtype[1:]}")
    product = f"tolk.contract %a, %b as (i, k), (k, j) -> (i, j) : f32[{side}, {side}]"
    arithmetic = best(f"%a: {matrix}, %b: {matrix}", product, ones, ones)
    memory = best(f"%x: {vector}", f"tolk.neg %x : {vector}", np.ones(1 << 25, np.float32))
    note = (
        f"The roofs were measured here, by a product of two {matrix} matrices (or the fastest kernel) "
        "and by negating 128 MiB. "
        "A kernel whose data is in a cache can lie above the slope. A dot's area is its time."
    )
    return Roofs(
        arithmetic.operations / arithmetic.seconds / 1e9, memory.traffic / memory.seconds / 1e9, note
    )


def _decades(values: Sequence[float]) -> range:
    return range(math.floor(math.log10(min(values) / 1.3)), math.ceil(math.log10(max(values) * 1.3)) + 1)


def draw_roofline(timings: Sequence[tuple[int, Timing]], roofs: Roofs) -> Element:
    """`timings` has the number of each kernel too. One that only moves data cannot be drawn."""
    drawn = [(number, t) for number, t in timings if t.operations and t.traffic and t.seconds]
    points = [(t.operations / t.traffic, t.operations / t.seconds / 1e9) for _, t in drawn]
    # Where the machine was busy during the measurement, a kernel may have done better.
    roofs = roofs._replace(operations=max([roofs.operations, *(y for _, y in points)]))
    ridge = roofs.operations / roofs.bytes
    across = _decades([ridge / 4, ridge * 4, *(x for x, _ in points)])
    up = _decades([roofs.operations, 10 ** across[0] * roofs.bytes * 1.4, *(y for _, y in points)])

    def x_of(value: float) -> int:
        return round(LEFT + (math.log10(value) - across[0]) / (len(across) - 1) * (WIDTH - LEFT - PAD))

    def y_of(value: float) -> int:
        return round(HEIGHT - BOTTOM - (math.log10(value) - up[0]) / (len(up) - 1) * (HEIGHT - BOTTOM - PAD))

    parts = []
    for tick in (10.0**power for power in across):
        parts.append(element("path", d=f"M{x_of(tick)} {PAD}V{HEIGHT - BOTTOM}", class_="grid"))
        parts.append(element("text", f"{tick:g}", x=x_of(tick), y=HEIGHT - BOTTOM + 16))
    for tick in (10.0**power for power in up):
        parts.append(element("path", d=f"M{LEFT} {y_of(tick)}H{WIDTH - PAD}", class_="grid"))
        parts.append(element("text", f"{tick:g}", x=LEFT - 8, y=y_of(tick) + 4, class_="end"))
    start, peak = 10.0 ** across[0], y_of(roofs.operations)
    parts += [
        element(
            "path", d=f"M{LEFT} {y_of(start * roofs.bytes)}L{x_of(ridge)} {peak}H{WIDTH - PAD}", class_="roof"
        ),
        element("text", f"{roofs.operations:.0f} GFLOP/s", x=WIDTH - PAD - 4, y=peak - 6, class_="end"),
        element(
            "text",
            f"{roofs.bytes:.0f} GB/s",
            x=x_of(ridge / 2) - 10,
            y=y_of(roofs.operations / 2),
            class_="end",
        ),
        element("text", "operations for each byte", x=(LEFT + WIDTH) // 2, y=HEIGHT - 6),
        element("text", "GFLOP/s", transform=f"translate(14 {HEIGHT // 2}) rotate(-90)"),
    ]
    longest = max((t.seconds for _, t in drawn), default=1)
    for (number, timing), (x, y) in sorted(
        zip(drawn, points, strict=True), key=lambda each: -each[0][1].seconds
    ):
        radius = f"{max(14 * math.sqrt(timing.seconds / longest), 3):.1f}"
        label = element("title", ", ".join(timing.cells()))
        parts.append(
            element("circle", label, cx=x_of(x), cy=y_of(y), r=radius, fill=colour(number), data_pick=number)
        )
    return element("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", id="plot")
