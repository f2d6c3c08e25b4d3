"""How many cores this process may really use."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path, PurePosixPath


def quota(membership: Path, root: Path) -> int | None:
    """The tightest cgroup v2 CPU quota of the group named in `membership` and its ancestors, rounded up."""
    quotas = []
    for line in _read(membership).splitlines():
        if line.startswith("0::/"):
            group = PurePosixPath(line.removeprefix("0::/"))
            for ancestor in (group, *group.parents):
                match _read(root / ancestor / "cpu.max").split():
                    case [allowed, period] if allowed != "max":
                        quotas.append(-(-int(allowed) // int(period)))
    return min(quotas, default=None)


@cache
def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    return min(cores, quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")) or cores)


def _read(path: Path) -> str:
    """A group without the CPU controller has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""
