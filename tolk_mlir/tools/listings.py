"""The tables that the tools print."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tolk_mlir import settings


def columns(rows: Sequence[Sequence[str]], right_from: int | None = None) -> str:
    """Aligns to the left, or to the right from column `right_from` on."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    split = len(widths) if right_from is None else right_from
    return "".join(
        "  ".join(
            (str.ljust if n < split else str.rjust)(cell, widths[n]) for n, cell in enumerate(row)
        ).rstrip()
        + "\n"
        for row in rows
    )


def readable(setting: settings.Setting[Any], value: Any) -> str:
    """Text that the setting's variable accepts, where there is any."""
    text = str(int(value)) if isinstance(value, bool) else repr(value) if isinstance(value, float) else None
    return text or setting.kind.write(value) or "(empty)"


def list_settings(gpu: int | None) -> str:
    rows = [("NAME", "VALUE", "FROM", "REACH", "HELP")]
    for setting in settings.declared():
        value, origin = setting.resolve(gpu)
        origin = "--set" if origin == "context" else origin if origin == "default" else f"${origin}"
        rows.append((setting.key, readable(setting, value), origin, setting.reach.value, setting.help))
    return columns(rows)
