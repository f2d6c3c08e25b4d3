"""What the schedule search did for one kernel, as plain data."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any

from tolk_mlir.outcome import Cause, key_of_cause
from tolk_mlir.support.collectors import Channel

KEPT_DETAILS = 3


class SearchOutcome(Enum):
    SEARCHED = "searched"
    REPLAYED = "replayed"
    DISABLED = "disabled"
    FAILED_BEFORE = "failed before the search"
    DIED = "died in the search"


@dataclass
class Decline:
    count: int = 0
    details: list[str] = field(default_factory=list)
    """The first few distinct ones."""


@dataclass
class SearchReport:
    kernel: str
    outcome: SearchOutcome
    detail: str = ""
    """Why, for an outcome other than `SEARCHED`."""
    ranked_by: str = "time"
    """`time`, or `counts` on a simulator, whose "seconds" are then only a score."""
    timed: int = 0
    duplicates: int = 0
    """Candidates whose code was that of an earlier one. They are neither timed nor failed."""
    rounds: int = 0
    default_seconds: float | None = None
    best_seconds: float | None = None
    schedule: str | None = None
    uses_tensor_cores: bool = False
    census: dict[str, Decline] = field(default_factory=dict)
    """The failed candidates, by the key of their cause."""

    @property
    def failed(self) -> int:
        return sum(decline.count for decline in self.census.values())

    @property
    def may_be_cached(self) -> bool:
        spoilt = any(key.endswith("NotCached") for key in self.census)
        return not spoilt and (self.timed > 0 or self.outcome is SearchOutcome.DISABLED)

    def decline(self, cause: Cause) -> None:
        key = " ".join(getattr(part, "name", str(part)) for part in key_of_cause(cause))
        entry = self.census.setdefault(key, Decline())
        entry.count += 1
        if cause.detail not in entry.details and len(entry.details) < KEPT_DETAILS:
            entry.details.append(cause.detail)

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"outcome": self.outcome.name, "failed": self.failed})

    @staticmethod
    def replay(text: str) -> SearchReport:
        """The report that `to_json` wrote, as it reads when its result comes from the cache."""
        fields: dict[str, Any] = json.loads(text)
        del fields["failed"]
        outcome = SearchOutcome[fields.pop("outcome")]
        census = {key: Decline(**entry) for key, entry in fields.pop("census").items()}
        outcome = SearchOutcome.REPLAYED if outcome is SearchOutcome.SEARCHED else outcome
        return SearchReport(outcome=outcome, census=census, **fields)

    def __str__(self) -> str:
        rows = [("outcome", self.outcome.value + (f": {self.detail}" if self.detail else ""))]
        if self.timed or self.failed:
            rows.append(
                ("candidates", f"{self.timed} timed, {self.failed} failed, {self.duplicates} duplicates")
            )
            rows.append(("rounds", str(self.rounds)))
        unit = "µs" if self.ranked_by == "time" else "by the simulator's counts, which is no time"
        for name, seconds in (("default", self.default_seconds), ("best", self.best_seconds)):
            rows += [] if seconds is None else [(name, f"{seconds * 1e6:.3f} {unit}")]
        if self.schedule is not None:
            rows += [("schedule", self.schedule), ("tensor cores", "yes" if self.uses_tensor_cores else "no")]
        for key, decline in sorted(self.census.items(), key=lambda item: -item[1].count):
            rows += [(f"{decline.count} declined", key), *(("", f"  {detail}") for detail in decline.details)]
        return "\n".join([f"@{self.kernel}", *(f"  {name:<14}{text}" for name, text in rows)])


REPORTS: Channel[SearchReport] = Channel("reports")
