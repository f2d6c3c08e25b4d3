"""Devices that load and run compiled programs. Nothing here imports the compiler."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.runtime.device import Device, Executable

__all__ = ["Device", "Executable", "get_device"]

_MODULES = {
    "cpu": "tolk_mlir.runtime.cpu",
    "cuda": "tolk_mlir.runtime.cuda",
    "sim": "tolk_mlir.runtime.sim.device",
}
"""For each kind of device, the module whose `open_device(argument)` opens one, imported on first use."""


@cache
def get_device(name: str) -> Device:
    """The device called `kind` or `kind:argument`. Raises `CauseAt` if there is none."""
    kind, _, argument = name.partition(":")
    if kind not in _MODULES:
        detail = f"unknown device {name!r}; the kinds of device are {', '.join(_MODULES)}"
        raise CauseAt(Phase.IMPORT, InvalidInput("device", detail))
    device: Device = import_module(_MODULES[kind]).open_device(argument)
    return device
