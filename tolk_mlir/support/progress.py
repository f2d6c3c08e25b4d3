"""A progress bar for work that takes a while. It shows only on a terminal, and leaves nothing behind."""

from __future__ import annotations

from typing import Any


def progress(title: str, unit: str, total: int | None = None) -> Any:
    # Most compilations are over before this import would be.
    from tqdm import tqdm

    return tqdm(desc=title, unit=unit, total=total, leave=False, disable=None, delay=0.5)
