"""Time a row's first call in a new process, on an empty disk cache and then on the warm one.

Imports are left out. A first call traces, compiles or loads, and runs once. The warm process has
ASSERT_COMPILE on.
"""

import argparse
import importlib
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rows import DENSE, FUSED, ROWS

COMPILER = ("driver", "frontends.numpy", "lowering", "passes", "runtime.cpu")


def first_call(row):
    import tolk_mlir as tk

    for package in (importlib.import_module(f"tolk_mlir.{name}") for name in COMPILER):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    arrays = row.arrays()
    start = time.perf_counter()
    tk.jit(row.function, dynamic=row.dynamic)(*arrays)
    return time.perf_counter() - start


def in_new_process(row, **variables):
    command = [sys.executable, "-m", "benchmarks.first_call", "--child", row.name]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=os.environ | variables))


def cold_and_warm(row):
    with tempfile.TemporaryDirectory() as folder:
        return in_new_process(row, CACHEDB=folder), in_new_process(row, CACHEDB=folder, ASSERT_COMPILE="1")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default="", metavar="REGEX")
    parser.add_argument("--repeats", type=int, default=3, help="each time is the least of so many")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(first_call(ROWS[options.child]))
        return
    print(f"{'first call, ms':<44}{'cold':>8}{'warm':>8}{'ratio':>8}")
    for row in ROWS.values():
        if row.group in (FUSED, DENSE) and re.search(options.rows, row.name):
            cold, warm = map(min, zip(*(cold_and_warm(row) for _ in range(options.repeats)), strict=True))
            print(f"{row.name:<44}{cold * 1e3:>8.0f}{warm * 1e3:>8.1f}{cold / warm:>8.1f}", flush=True)


if __name__ == "__main__":
    main()
