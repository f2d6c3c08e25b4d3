"""What a machine can do: vector widths, caches, limits and instruction tables."""

from __future__ import annotations

from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.targets import cpu, gpu
from tolk_mlir.targets.description import Target

__all__ = ["TARGET_NAMES", "Target", "get_target"]

_DESCRIBED: dict[str, Target] = {**cpu.BASELINES, **gpu.GPUS}
TARGET_NAMES = ("host", *_DESCRIBED)


def get_target(name: str) -> Target:
    """The description of the target called `name`. Raises `CauseAt` if there is none."""
    if name not in TARGET_NAMES:
        detail = f"unknown target {name!r}; the targets are {', '.join(TARGET_NAMES)}"
        raise CauseAt(Phase.IMPORT, InvalidInput("target", detail))
    return cpu.host() if name == "host" else _DESCRIBED[name]
