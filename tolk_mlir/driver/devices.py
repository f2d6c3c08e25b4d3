"""What a device's name means to the compiler."""

from __future__ import annotations

from functools import cache

from tolk_mlir.runtime import get_device
from tolk_mlir.targets import Target, get_target


@cache
def gpu_index(device: str) -> int | None:
    """Which GPU's settings apply to the device, or None for the host's. A simulator is GPU 0."""
    kind, _, argument = device.partition(":")
    return None if kind == "cpu" else int(argument) if argument.isdecimal() else 0


def target_of(device: str) -> Target:
    # Opening the CPU starts LLVM's loader, which a program that is only lowered does not need.
    return get_target("host") if device == "cpu" else get_device(device).target
