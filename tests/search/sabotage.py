"""An executor that spoils some of a search's jobs on their way to the workers, which import this module."""

import ctypes
import dataclasses
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm

from tolk_mlir.lowering.codegen import emit_object
from tolk_mlir.search import bench, trial
from tolk_mlir.targets import get_target

SECONDS_TO_HANG = 0.3


def abort_in_llvm(*arguments):
    llvm.initialize_all_targets()
    text = "declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()\n"
    text += "define i32 @f() {\n %x = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()\n ret i32 %x\n}"
    emit_object(text, get_target("host"))


def segfault(*arguments):
    ctypes.string_at(0)


def hang(*arguments):
    time.sleep(60)


def exhaust_memory(*arguments):
    bytearray(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def miscompile(given, actions, most_instructions):
    """It leaves out the work, so it would be the fastest of all."""
    built = trial.build(given, actions, most_instructions)
    (kernel,) = built.program.kernels
    program = dataclasses.replace(
        built.program, kernels=(dataclasses.replace(kernel, tasks=kernel.tasks - 1),)
    )
    return dataclasses.replace(built, program=program)


class Saboteur(ThreadPoolExecutor):
    """Spoils every third candidate, in each of the ways in turn."""

    def __init__(self):
        super().__init__(2)
        self.planted = Counter()
        self._candidates = 0

    def submit(self, function, job):
        if job.function is trial.build and job.arguments[2]:
            self._candidates += 1
            if self._candidates % 3 == 0:
                faults = (miscompile, abort_in_llvm, hang, exhaust_memory)
                fault = faults[self.planted.total() % len(faults)]
                self.planted[fault] += 1
                seconds = SECONDS_TO_HANG if fault is hang else job.seconds
                job = dataclasses.replace(job, function=fault, seconds=seconds)
        return super().submit(function, job)


class Crasher(ThreadPoolExecutor):
    """Every candidate but the default crashes when it is run, or the default too."""

    def __init__(self, spare_default=True):
        super().__init__(2)
        self._spare_default = spare_default

    def submit(self, function, job):
        if job.function is bench.measure and not (self._spare_default and job.arguments[3] is None):
            job = dataclasses.replace(job, function=segfault)
        return super().submit(function, job)
