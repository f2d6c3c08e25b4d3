"""Run random programs through every stage and a device, and shrink those that fail.

python tests/fuzz/fuzz.py --seeds 0:200 [--device sim:sm_80] [--stages graph,kernel] [--schedules]
python tests/fuzz/fuzz.py --seeds 0:20000 --mixed
"""

import argparse
import collections
import faulthandler
import gc
import os
import random
import re
import resource
import signal
import sys
import time
import traceback
import warnings
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from guard_pages import run_fenced
from lines import generate
from programs import VARIABLE
from schedules import reschedule

import tolk_mlir as tk
from tolk_mlir import interpreter, settings
from tolk_mlir.driver import Lowered, gpu_index
from tolk_mlir.driver.compilation import Compilation
from tolk_mlir.driver.devices import target_of
from tolk_mlir.driver.stages import passes_to, run_passes
from tolk_mlir.driver.text import parse_module, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.frontends.numpy.recipe import MISS
from tolk_mlir.frontends.numpy.variant import trace_call
from tolk_mlir.outcome import IllegalSchedule, ResourceExceeded, Unsupported
from tolk_mlir.targets import get_target

IR_STAGES = ("import", "graph", "kernel", "tile")
STAGES = ("numpy", *IR_STAGES, "device", "strided", "fenced before", "fenced after")
"""NumPy itself comes first: if it is refused, the tracer has built the wrong graph."""

KINDS = ("any", "short", "views", "large", "products")
REFUSALS = (IllegalSchedule, ResourceExceeded, Unsupported)
SETTINGS = {
    "SPLIT_REDUCEOP": [False],
    "REDUCEOP_SPLIT_THRESHOLD": [8, 64],
    "REDUCEOP_SPLIT_SIZE": [0, 4],
    "MAX_KERNEL_BUFFERS": [3, 4],
    "EMULATED_DTYPES": [("float16",), ("bfloat16",)],
    "DISABLE_FAST_IDIV": [False],
    "NO_MEMORY_PLANNER": [True],
    "NOOPT": [True],
    "MV": [False],
    "STAGE": [False],
    "DMC": [True],
    "TUPLE_ORDER": [False],
    "TRANSCENDENTAL": [2],
    "TC": [0, 2],
    "TC_OPT": [0],
    "TC_MIN_GLOBALS": [64],
    "ALLOW_TF32": [True],
    "THREADS": [1, 3],
    "CHECK_OOB": [True],
    "SPEC": [2],
}
RETRIES = collections.Counter()
"""Refusals that are no fault. Such a program runs again without what was refused."""


class Failure(NamedTuple):
    stage: str
    kind: str
    """What stays the same while a program shrinks."""
    detail: str


class Subject:
    """A traced program. It reaches the device through the text of the kernel stage, if that was asked for."""

    def __init__(self, program, device, target, schedule):
        self.function, self.device, self.schedule = program.function(), device, schedule
        self.target = get_target(target) if target else target_of(device)
        self.pipeline = tk.default_pipeline(self.target)
        self.variant, _ = trace_call(self.function, program.arrays, {}, program.dynamic or {}, {})
        self.jitted = tk.jit(self.function, device=device, dynamic=program.dynamic)
        self.modules = {"import": self.variant.module}

    def at(self, stage):
        if stage not in self.modules:
            module = self.at(IR_STAGES[IR_STAGES.index(stage) - 1]).clone()
            run_passes(module, passes_to(module, self.pipeline, stage))
            if stage == "kernel" and self.schedule is not None:
                reschedule(module, self.schedule, self.target)
            self.modules[stage] = parse_module(print_module(module))
            verify(self.modules[stage])
        return self.modules[stage]

    @cached_property
    def compiled(self):
        module = self.at("import" if self.schedule is None and "kernel" not in self.modules else "kernel")
        compilation = Compilation(module, self.target, self.pipeline, gpu_index(self.device))
        return Lowered(compilation, self.device, ())

    def run(self, stage, *arrays):
        if stage == "numpy":
            with warnings.catch_warnings(action="ignore"):
                return self.function(*arrays)
        if stage == "strided":
            views = tuple(map(_scattered, arrays))
            if (gathered := self.variant.gather(views, {})) is MISS:
                results = self.jitted(*views)
            else:
                results = self.variant.rebuild(self.compiled.run(*gathered[0]), *gathered[1])
            for array, view in zip(arrays, views, strict=True):
                array[...] = view
            return results
        if stage.startswith("fenced"):
            return run_fenced(self.compiled.program, arrays, at_end=stage == "fenced after")
        return self.compiled.run(*arrays) if stage == "device" else interpreter.run(self.at(stage), *arrays)


def failure_of(program, stages=STAGES, device="cpu", target=None, schedule=None):
    """The first of `stages` that goes wrong, or None. `schedule` is the seed of random schedules, if any."""
    subject, tf32 = None, device != "cpu" and settings.ALLOW_TF32.value
    stages = [stage for stage in stages if device == "cpu" or not stage.startswith("fenced")]
    for sized in filter(_is_valid, [program, *_other_sizes(program)]):
        stage = "trace"
        try:
            if subject is None or subject.variant.gather(sized.arrays, {}) is MISS:
                subject = Subject(sized, device, target, schedule)
            expect = partial(interpreter.expect, subject.at("import"), tf32=tf32)
            expectation, arrays = expect(sized.arrays), _with_a_bad_index(sized)
            of_bad_index = arrays and expect(arrays)
            for stage in (each for each in stages if _suits(each, sized, schedule is not None)):
                if not (verdict := expectation.check(partial(subject.run, stage))).ok:
                    return Failure(stage, "mismatch", f"{verdict}\nat {[x.shape for x in sized.arrays]}")
                if stage != "numpy" and arrays:
                    verdict = of_bad_index.check(partial(subject.run, stage))
                    if not verdict.ok:
                        return Failure(stage, "bad index", f"{verdict}\nat {[x.shape for x in arrays]}")
        except Exception as error:
            cause = getattr(error, "cause", None)
            # Only the later passes can tell that some GPU schedules do not fit.
            if schedule is not None and isinstance(cause, REFUSALS):
                RETRIES["schedules were refused"] += 1
                return failure_of(program, stages, device, target)
            if getattr(cause, "check", None) == "bounds":
                RETRIES["bounds were not proved"] += 1
                with settings.context(CHECK_OOB=False):
                    return failure_of(program, stages, device, target, schedule)
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            trail = " < ".join(f"{os.path.basename(f.filename)}:{f.lineno}" for f in reversed(frames))
            detail = f"{error}\n{trail} at {[x.shape for x in sized.arrays]}"
            return Failure(stage, f"{type(error).__name__} in {frames[-1].name}", detail)
    return None


def _suits(stage, program, scheduled):
    """The interpreters take one tile or serial step at a time, which is too slow for large programs."""
    if stage == "numpy":
        return _numpy_is_accurate(program)
    if stage == "strided":
        # Whether a reshape is a view, and so sees a later write, depends on the strides.
        return "reshape" not in program.source or all(
            line[0] == "v" and "] = " not in line for line in program.lines
        )
    values = program.values.values()
    work = max(x.size for x in values)
    if stage == "kernel":
        return work <= 3000 or not re.search(r"cum|\.at\(|\] \+?= ", program.source)
    if re.search("@|einsum|sort", program.source):
        work *= max(size for x in values for size in (1, *x.shape))
    return stage != "tile" or work <= (500 if scheduled else 3000)


def _numpy_is_accurate(program):
    """NumPy sums narrow floats in their own type, and sums down a long column without blocking.

    Its `einsum` multiplies before it sums an axis that only one operand has, so it rounds more often. An
    axis that is empty in one operand and broadcast in the other is such an axis too.
    """
    values = program.values.values()
    for name, labels in re.findall(r"(v\d+) = np\.einsum\('(.*?)'", program.source):
        alone = any(labels.count(label) == 1 for label in labels if label.isalpha())
        if program.values[name].dtype.kind == "f" and (alone or not all(x.size for x in values)):
            return False
    return not any("float16" in x.dtype.name or (x.size > 300 and x.dtype.kind == "f") for x in values)


def _other_sizes(program):
    if program.dynamic:
        choices = random.Random(program.source).sample([0, 1, 2, 5, 16, 19, 40, 67], len(program.symbols))
        variant = program.resized(dict(zip(program.symbols, choices, strict=True)))
        if all(x.size < 200_000 for x in variant.arguments.values()):
            yield variant


def _with_a_bad_index(program):
    """The arguments, with the last element of an index that a result depends on far out of range."""
    for line in program.lines:
        found = re.match(r"(v\d+) = .*?(?:\[|:, |\.at\(\w+, \()(a\d+)[],]", line)
        if found and found[1] in program.results and program.values[found[1]].size:
            x = program.arguments[found[2]].copy()
            if x.size and x.dtype.name in ("int32", "int64"):
                x.flat[-1] = np.iinfo(x.dtype).min if x.size % 2 else np.iinfo(x.dtype).max
                return list({**program.arguments, found[2]: x}.values())
    return None


def _scattered(x):
    """A copy of `x` with its axes stored in another order, some backwards and some with gaps."""
    chooser = random.Random(str(x.shape))
    order, steps = chooser.sample(range(x.ndim), x.ndim), [chooser.choice([1, 1, -1, 2]) for _ in x.shape]
    base = np.zeros([x.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], x.dtype)
    view = base[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = x
    return view


def _is_valid(program):
    try:
        return all(x.size <= 2_000_000 for x in program.values.values())
    except (ValueError, TypeError, IndexError, NameError, OverflowError, MemoryError):
        return False


def _smaller(program):
    """Programs with fewer results, lines, symbols or elements."""
    values = program.values
    for position, line in reversed(list(enumerate(program.lines))):
        name, others = line.split()[0], program.lines[:position] + program.lines[position + 1 :]
        results = tuple(result for result in program.results if result != name)
        yield replace(program, lines=others, results=results)
        if re.fullmatch(r"v\d+", name):
            inputs = (used for used in VARIABLE.findall(line) if used[0] == "v" and used != name)
            yield replace(program, lines=others, results=tuple(dict.fromkeys((*results, *inputs))))
            yield replace(
                program, lines=others, arguments={**program.arguments, name: np.array(values[name])}
            )
    for name in program.results:
        yield replace(program, results=tuple(result for result in program.results if result != name))
    for symbol in program.symbols:
        yield replace(program, symbols=tuple(other for other in program.symbols if other != symbol))
    for size in sorted(
        {size for x in program.arguments.values() for size in x.shape if size > 3}, reverse=True
    ):
        yield from (program.resized({size: new}) for new in (2, 3, size // 2))


def shrink(program, fails, seconds=5):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for candidate in _smaller(program):
            used = VARIABLE.findall(" ".join((*candidate.lines, *candidate.results)))
            candidate = replace(
                candidate, arguments={n: x for n, x in candidate.arguments.items() if n in used}
            )
            if candidate.arguments and _is_valid(candidate) and fails(candidate):
                program = candidate
                break
        else:
            break
    return program


def _try_seed(title, program, schedule, options, seen):
    judge = partial(failure_of, device=options.device, target=options.target, schedule=schedule)
    if not (failure := judge(program, options.stages.split(","))):
        return
    if failure.stage in STAGES:
        failure = judge(program, STAGES[: STAGES.index(failure.stage)]) or failure
    seen[failure[:2]] += 1
    if seen[failure[:2]] > (4 if failure.kind == "mismatch" else 2):
        return
    signal.setitimer(signal.ITIMER_PROF, 0)
    judge = partial(judge, stages=[failure.stage] if failure.stage in STAGES else [])
    program = shrink(program, lambda smaller: (judge(smaller) or ())[:2] == failure[:2])
    print(
        f"{title}: {failure.stage}: {failure.kind}: {(judge(program) or failure).detail}\n{program}",
        flush=True,
    )
    for stage in options.show:
        print(print_module(Subject(program, options.device, options.target, schedule).at(stage)))


def mixed(seed):
    """The options of one seed. Most go to the CPU, and skip the stages that are slow."""
    chooser = random.Random(f"mixed {seed}")
    device = chooser.choices(["cpu", "sim:sm_80", "sim:sm_90a"], [64, 1, 1])[0]
    older = [
        name for name in ("x86-64", "x86-64-v3") if get_target(name).features < get_target("host").features
    ]
    skipped = [*IR_STAGES * (chooser.random() > 0.04), *["strided"] * (chooser.random() > 0.3)]
    return {
        "device": device,
        "target": chooser.choice(older) if device == "cpu" and older and chooser.random() < 0.1 else None,
        "kind": chooser.choices(KINDS, [120, 576, 300, 1, 3] if device == "cpu" else [3, 10, 6, 0, 1])[0],
        "schedules": chooser.random() < 0.2,
        "settings": chooser.random() < 0.4,
        "stages": ",".join(stage for stage in STAGES if stage not in skipped),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", default="0:100", help="START:STOP, or seeds parted by commas")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--stages", default=",".join(STAGES), help="which to run; the later, the slower")
    parser.add_argument("--schedules", action="store_true", help="give the kernels random schedules")
    parser.add_argument("--kind", default="any", choices=KINDS, help="of program")
    parser.add_argument("--settings", action="store_true", help="give each program random settings")
    parser.add_argument(
        "--target", help="a CPU target other than the host's, which the host must be able to run"
    )
    parser.add_argument("--mixed", action="store_true", help="let each seed choose all of the above")
    parser.add_argument(
        "--patience", type=float, default=60, help="processor seconds after which a seed has hung"
    )
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after about this long")
    parser.add_argument(
        "--show", action="append", default=[], choices=IR_STAGES, help="print each failure's IR"
    )
    options = parser.parse_args()
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    numbers = [int(number) for number in re.split("[:,]", options.seeds)]
    deadline, seen, count = time.monotonic() + options.seconds, collections.Counter(), 0
    for seed in range(*numbers) if ":" in options.seeds else numbers:
        if time.monotonic() > deadline:
            break
        print(f"seed {seed}", end="\r", file=sys.stderr)
        signal.setitimer(signal.ITIMER_PROF, options.patience)
        vars(options).update(mixed(seed) if options.mixed else {})
        program, count = generate(seed, options.kind), count + 1
        chooser = random.Random(seed)
        names = chooser.sample(list(SETTINGS), 4 * options.settings)
        bound = {name: chooser.choice(SETTINGS[name]) for name in names}
        title = f"seed {seed} on {options.target or options.device} {bound or ''}"
        with settings.context(bound):
            _try_seed(title, program, seed if options.schedules else None, options, seen)
    print(
        f"{count} programs, {seen.total()} failures", *(f"{n} x {key}" for key, n in seen.items()), sep="\n"
    )
    print(*(f"{n} x {what}" for what, n in RETRIES.items()), sep="\n")
    return bool(seen)


if __name__ == "__main__":
    # The reference for a huge program then fails by itself, and not by taking the machine's memory.
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    gc.freeze()
    gc.set_threshold(100_000)
    with settings.context(BEAM_STRICT_MODE=True, CACHELEVEL=0, PARALLEL=0):
        sys.exit(main())
