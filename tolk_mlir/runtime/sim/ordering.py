"""Which accesses happen before which: vector clocks, so that a race is found whatever order the warps ran in.

A *team* is a cluster, or a workgroup where there are no clusters. Each warp of a team has a *column*, and so
has each mbarrier, which stands for the copies that complete on it. `clock[warp, column]` is the time before
which the warp knows that column's accesses to be complete. A second set of columns says the same of writes
that have also passed a proxy fence. Nothing orders two teams within a launch.

An access is remembered as a *stamp*, one int64:

    | UNWRITTEN | IN_FLIGHT | ASYNCHRONOUS | time: 26 | team: 20 | column: 8 | lane: 6 |

so that the usual case, everything older than the last full barrier, is one comparison with `floor`. The stamp
0 is an access from before the launch. The low three fields alone are an *agent*.
"""

from __future__ import annotations

import numpy as np

from tolk_mlir.runtime.sim.hazards import Hazard, Kind
from tolk_mlir.runtime.sim.numbers import Array
from tolk_mlir.runtime.sim.syntax import Instruction

UNWRITTEN, IN_FLIGHT, ASYNCHRONOUS = 1 << 62, 1 << 61, 1 << 60
TIME_SHIFT, TEAM_SHIFT, COLUMN_SHIFT = 34, 14, 6
LAST_TIME = (1 << 26) - 1
LAST_TEAM = (1 << 20) - 1
AGENT = (1 << TIME_SHIFT) - 1
LANE = 63

# What the lane field holds when no single thread made the access.
SEVERAL_LANES, SEVERAL_TEAMS, WHOLE_WARP, WARPGROUP, ATOMIC = range(32, 37)


def team_of(stamp: Array) -> Array:
    return stamp >> TEAM_SHIFT & LAST_TEAM


def column_of(stamp: Array) -> Array:
    return stamp >> COLUMN_SHIFT & 255


def time_of(stamp: Array) -> Array:
    return stamp >> TIME_SHIFT & LAST_TIME


def with_lane(agent: Array, lane: int) -> Array:
    return agent & ~LANE | lane


class Order:
    """The clocks of one launch. `start` begins each batch of teams."""

    def __init__(self, warps: int, barriers: int) -> None:
        self.warps = warps
        self.columns = warps + barriers
        self.history: list[Instruction | None] = [None]
        """The instruction behind each time."""
        self.start(0, 0)

    def start(self, first_team: int, teams: int) -> None:
        self.first_team = first_team
        self.clock = np.zeros((teams * self.warps, 2 * self.columns), np.int64)
        self.floor = 1
        """Stamps of the same team that are less than this are known to all of it."""

    def tick(self, instruction: Instruction | None = None) -> int:
        """A fresh time, placed as in a stamp."""
        self.history.append(instruction)
        if len(self.history) > LAST_TIME:
            raise Hazard(Kind.DEADLOCK, f"the launch has not ended after {LAST_TIME} accesses")
        return len(self.history) - 1 << TIME_SHIFT

    def release(self, warps: Array) -> Array:
        """What these warps know, now that their own accesses so far are ordered."""
        self.clock[warps, warps % self.warps] = len(self.history)
        known: Array = self.clock[warps]
        return known

    def acquire(self, warps: Array, known: Array) -> None:
        self.clock[warps] = np.maximum(self.clock[warps], known)

    def join_all(self) -> None:
        """A barrier across the whole of every team."""
        teams = self.clock.reshape(-1, self.warps, 2 * self.columns)
        teams[:] = teams.max(1, keepdims=True)
        self.clock[:, : self.warps] = len(self.history)
        self.floor = len(self.history) << TIME_SHIFT

    def fence_proxy(self, warps: Array) -> None:
        known = self.clock[warps, : self.columns]
        known[np.arange(len(warps)), warps % self.warps] = len(self.history)
        self.clock[warps, self.columns :] = np.maximum(self.clock[warps, self.columns :], known)

    def _row(self, agent: Array) -> Array:
        """An agent of an earlier batch gets any row: nothing that is still to come is in its team."""
        row: Array = np.maximum(team_of(agent) - self.first_team, 0) * self.warps + column_of(agent)
        return row

    def before(self, earlier: Array, agent: Array) -> Array:
        """Whether each stamp happens before what its agent does now."""
        row, column, time = self._row(agent), column_of(earlier), time_of(earlier)
        lane, own_lane = earlier & LANE, agent & LANE
        known = self.clock[row, column] > time
        if (grouped := lane == WARPGROUP).any():
            # When any warp of the group has seen a wgmma end, it has ended.
            for step in (1, 2, 3):
                known |= grouped & (self.clock[row, column + step * grouped] > time)
            known |= grouped & (column >> 2 == column_of(agent) >> 2)
        whole = (lane == WHOLE_WARP) | (own_lane == WHOLE_WARP)
        known |= (column == column_of(agent)) & ((lane == own_lane) | whole)
        known &= (team_of(earlier) == team_of(agent)) & (lane != SEVERAL_TEAMS)
        known |= (lane == ATOMIC) & (own_lane == ATOMIC)
        result: Array = (earlier == 0) | (known & (earlier < IN_FLIGHT))
        return result

    def fenced(self, write: Array, agent: Array) -> Array:
        """Whether each write is visible to the asynchronous proxy."""
        known = self.clock[self._row(agent), self.columns + column_of(write)] > time_of(write)
        result: Array = known | (write == 0) | (write & (ASYNCHRONOUS | LANE) == ASYNCHRONOUS | WHOLE_WARP)
        return result

    def describe(self, stamp: int) -> str:
        fields = np.array([stamp])
        team, column, lane = team_of(fields)[0], column_of(fields)[0], stamp & LANE
        if lane == SEVERAL_TEAMS:
            who = "several workgroups"
        elif column >= self.warps:
            who = f"a copy that completes on an mbarrier, in team {team}"
        else:
            who = f"{f'lane {lane} of ' if lane < 32 else ''}warp {column} of team {team}"
        instruction = self.history[time_of(fields)[0]]
        return f"{who} ({instruction})" if instruction else who
