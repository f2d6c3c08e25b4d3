"""LLVM's work on a second thread."""

import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from llvmlite.binding import ffi
from xdsl.dialects import llvm
from xdsl.passes import ModulePass

import tolk_mlir as tk
from tolk_mlir import settings
from tolk_mlir.cache import table
from tolk_mlir.lowering import cpu, early
from tolk_mlir.outcome import CauseAt, InvalidInput, InvalidProgram, Phase

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def compile_afresh(processes, **options):
    table.PROGRAMS.forget()
    with settings.context(PARALLEL=processes, CACHELEVEL=0):
        return tk.jit(lambda x: (x + x, x.T + x.T, x[1:] + x[:-1]), **options).lower(X)


@pytest.fixture
def threads(monkeypatch):
    """Those that compiled a kernel. Each offer is waited for, so that the caller cannot take it back."""
    found, emit, offer = set(), cpu.emit_kernel, early.offer

    def noted(text, target):
        found.add(threading.get_ident())
        return emit(text, target)

    def awaited(function, *rest):
        offer(function, *rest)
        for session in early._SESSIONS.values():
            with session.running:
                pass

    monkeypatch.setattr(cpu, "emit_kernel", noted)
    monkeypatch.setattr(early, "offer", awaited)
    return found


def test_the_code_is_the_same_and_nothing_is_left_behind(threads):
    interval, alone = sys.getswitchinterval(), compile_afresh(0)
    assert threads == {threading.get_ident()}
    assert compile_afresh(2).kernels == alone.kernels
    assert threads - {threading.get_ident()}
    assert not early._SESSIONS and sys.getswitchinterval() == interval


def test_a_pass_after_the_lowering_reaches_every_kernel(threads):
    @dataclass(frozen=True)
    class Subtract(ModulePass):
        name = "subtract"

        def apply(self, ctx, module):
            for op in module.walk():
                if op.name == "llvm.fadd":
                    negated = llvm.FNegOp(op.operands[1])
                    op.parent.insert_op_before(negated, op)
                    op.operands[1] = negated.results[0]

    results = compile_afresh(2, pipeline=lambda passes: passes.insert_after("tile-to-llvm", Subtract())).run(
        X
    )
    assert [set(each.flat) for each in results] == [{0}, {0}, {6}]


def test_an_error_on_the_thread_reaches_the_caller(threads, monkeypatch):
    caller, emit = threading.get_ident(), cpu.emit_kernel

    def refuse(text, target):
        if threading.get_ident() != caller:
            raise CauseAt(Phase.BACKEND_COMPILE, InvalidInput("llvm", "not this one"))
        return emit(text, target)

    monkeypatch.setattr(cpu, "emit_kernel", refuse)
    with pytest.raises(InvalidProgram, match="not this one"):
        compile_afresh(2)


def test_a_lock_that_an_interrupt_left_taken_stops_nothing(threads):
    ffi.lib._lock._lock.acquire()
    assert len(compile_afresh(2).kernels) == 3
    assert threads and threading.get_ident() not in threads
