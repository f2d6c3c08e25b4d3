"""Generates the object that runs CPU programs (`artifact.support`), so that no C compiler is ever needed."""

from __future__ import annotations

from functools import cache

from tolk_mlir.lowering.codegen import emit_object
from tolk_mlir.lowering.printer import print_llvm
from tolk_mlir.lowering.support.allocator import define_allocator
from tolk_mlir.lowering.support.call import define_call
from tolk_mlir.lowering.support.threads import define_threads
from tolk_mlir.lowering.support.unit import Unit
from tolk_mlir.targets.cpu import BASELINES


@cache
def support_object(triple: str) -> bytes:
    """For the architecture's baseline, and unoptimised, because a process's first compile waits for it."""
    unit = Unit(BASELINES["x86-64" if triple.startswith("x86") else "aarch64"])
    define_allocator(unit)
    define_threads(unit)
    define_call(unit)
    return emit_object(print_llvm(unit.functions, unit.symbols), unit.target, optimize=False)
