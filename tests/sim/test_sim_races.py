"""The race detector on random kernels, against a comparison of every pair of accesses."""

from itertools import combinations

import numpy as np
import pytest
from sim_support import program, run

from tolk_mlir.runtime.sim.hazards import Hazard, Kind

COUNT = 60
TYPES = {4: "b32 %r4", 8: "v2.b32 {%r4, %r4}", 16: "v4.b32 {%r4, %r4, %r4, %r4}"}


def random_kernel(random, space, workgroups):
    """Its body, and each access as (writes, bytes, thread, barriers so far, warp barriers so far)."""
    lines = ["st.shared.b32 [%w], 0; bar.sync 0; mov.u32 %r0, %ctaid.x; mad.lo.u32 %r0, %r0, 64, %t;"]
    accesses, barriers, warp_barriers = [], 0, 0
    for step in range(6):
        action = random.choice(["ld", "st", "bar.sync 0;", "bar.warp.sync -1;"], p=[0.35, 0.3, 0.2, 0.15])
        if action.startswith("bar"):
            lines.append(action)
            barriers += "warp" not in action
            warp_barriers += 1
            continue
        size, (shift, start) = random.choice(list(TYPES)), random.integers(0, 2, 2)
        threads = random.choice(
            [0, 1, 2, 32, 33, 64, 65][: 3 + 2 * workgroups], random.integers(1, 3), replace=False
        )
        name, registers = TYPES[size].split(" ", 1)
        address = "[%r1]" if space == "shared" else "[%d1]"
        lines.append(
            f"shr.u32 %r2, %r0, {shift}; add.u32 %r2, %r2, {start}; and.b32 %r2, %r2, 3;"
            f"mad.lo.u32 %r1, %r2, {size}, %base; mad.wide.u32 %d1, %r2, {size}, %out;"
            f"add.u32 %r4, %r0, {1000 * (step + 1)}; setp.eq.u32 %p0, %r0, {threads[0]};"
            f"setp.eq.or.u32 %p0, %r0, {threads[-1]}, %p0;"
            f"@%p0 {action}.{space}.{name} {', '.join((registers, address)[:: 1 if action == 'ld' else -1])};"
        )
        for thread in threads:
            first = ((thread >> shift) + start & 3) * size + (thread // 64 * 1000 if space == "shared" else 0)
            accesses.append(
                (action == "st", set(range(first, first + size)), thread, barriers, warp_barriers)
            )
    return "\n".join(lines), accesses


def conflict(first, second):
    (writes, places, thread, barriers, warp_barriers), other = first, second
    ordered = (
        thread == other[2]
        or (thread // 64 == other[2] // 64 and barriers != other[3])
        or (thread // 32 == other[2] // 32 and warp_barriers != other[4])
    )
    return (writes or other[0]) and places & other[1] and not ordered


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    ("space", "workgroups"), [("shared", 1), ("shared", 2), ("global", 1), ("global", 2)]
)
def test_a_race_is_reported_exactly_when_there_is_one(space, workgroups, seed):
    random, verdicts = np.random.default_rng(workgroups), []
    for _ in range(COUNT):
        body, accesses = random_kernel(random, space, workgroups)
        try:
            run(program(body), [0, np.zeros(64, np.uint32)], workgroups, 64, seed=seed)
            verdicts.append(False)
        except Hazard as hazard:
            assert hazard.kind is Kind.RACE
            verdicts.append(True)
        assert verdicts[-1] == any(conflict(*pair) for pair in combinations(accesses, 2)), body
    assert 0.1 < np.mean(verdicts) < 0.9
