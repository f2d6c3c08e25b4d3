"""The steps of a program, and which of its values can share a buffer so that a copy is saved.

Every value in memory starts with a slot of its own. Results, writes to arguments and the bases of inserts and
scatters start as copies from slot to slot. A copy goes away when its two slots can be one. That is how a
kernel comes to write straight into a result, and how `x[i] = v` or `x += 1` comes to happen in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from tolk_mlir.algebra.index import Index
from tolk_mlir.artifact.program import Storage
from tolk_mlir.dialects.attributes import Tensor


@dataclass(eq=False)
class Slot:
    name: str
    tensor: Tensor
    storage: Storage
    source: SSAValue | None = None
    """The argument or constant that it is."""
    merged: Slot | None = None

    @property
    def home(self) -> Slot:
        slot = self
        while slot.merged is not None:
            slot = slot.merged
        return slot


@dataclass(eq=False)
class Step:
    op: Operation
    reads: list[Slot]
    writes: list[Slot]
    emit: Callable[..., None] | None = None
    """Takes a builder and a parameter for each of `reads` and `writes`. Without it, the step is a copy."""
    reads_output: bool = False
    """Whether it reads what it writes, or leaves part of that as it was."""
    pointwise: set[tuple[Slot, Slot]] = field(default_factory=set)
    """Pairs of slots such that each point reads the first only where it then writes the second."""
    repeat: Index | None = None


def coalesce(steps: list[Step]) -> list[Step]:
    """`steps` without the copies that merging slots makes needless."""
    accesses: defaultdict[Slot, list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        for slot in (*step.reads, *step.writes):
            accesses[slot].append(place)
    dropped: set[int] = set()

    def live(slot: Slot) -> list[int]:
        return sorted(set(accesses[slot]) - dropped)

    def merge(place: int, slot: Slot, into: Slot) -> None:
        dropped.add(place)
        slot.merged = into
        accesses[into] += accesses.pop(slot)

    copies = [(place, step) for place, step in enumerate(steps) if step.emit is None]
    for place, copy in copies:
        source, target = copy.reads[0].home, copy.writes[0].home
        if (
            source.storage is Storage.TEMPORARY
            and target.storage is Storage.TEMPORARY
            and max(accesses[source]) == place
        ):
            merge(place, target, source)
    for place, copy in copies:
        source, target = copy.reads[0].home, copy.writes[0].home
        if source.storage is not Storage.TEMPORARY or target.storage is not Storage.INPUT:
            continue
        # The new contents may be made in the argument itself if the old ones are not needed once that begins.
        born = live(source)[0]
        first = steps[born]
        if max((at for at in live(target) if at != place), default=-1) > born:
            continue
        old = [slot for slot in first.reads if slot.home is target]
        new = [slot for slot in first.writes if slot.home is source]
        if first.emit is None or all((a, b) in first.pointwise for a in old for b in new):
            merge(place, source, target)
    for place, copy in copies:
        source, target = copy.reads[0].home, copy.writes[0].home
        if source.storage is Storage.TEMPORARY and target.storage is Storage.OUTPUT:
            merge(place, source, target)
    return [step for step in steps if step.emit is not None or step.reads[0].home is not step.writes[0].home]
