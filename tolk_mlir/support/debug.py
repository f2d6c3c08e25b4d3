"""What the DEBUG setting prints. It goes to whatever `sys.stdout` is at the time."""

from __future__ import annotations

import sys

from tolk_mlir import settings

SUMMARIES, RUNS, SCHEDULES, LLVM_IR, KERNEL_IR, TILE_IR, ASSEMBLY = range(1, 8)


def highlight(text: str) -> str:
    return f"\x1b[1;36m{text}\x1b[0m" if sys.stdout.isatty() and not settings.NO_COLOR.value else text


def show(title: str, body: str = "") -> None:
    print(highlight(f"// {title}") + ("\n" + body.rstrip("\n") if body else ""), flush=True)
