"""Gives each of our parsers mutated text, and compiles whatever it accepts.

python tests/fuzz/parsers.py [--seeds 0:500] [PARSER ...]

Anything but a result or a refusal is a fault: another exception, an abort, or a hang. A refusal of IR text
must say where.
"""

import argparse
import dataclasses
import faulthandler
import io
import multiprocessing
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
import zipfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
from mutations import mutated

import tolk_mlir as tk
from tolk_mlir import settings
from tolk_mlir.artifact.saved import pack
from tolk_mlir.driver.lowered import prepare_for
from tolk_mlir.driver.precision import with_manifests
from tolk_mlir.driver.text import parse_module, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.outcome import BackendRejected, CauseAt, TolkError
from tolk_mlir.passes.precision.manifest import SHIPPED
from tolk_mlir.runtime import get_device
from tolk_mlir.targets import get_target
from tolk_mlir.tools.variant import Variant

CPU, SECONDS, BYTES = "x86-64-v3", 30, 6 << 30
X, HALVES = np.ones((5, 12), np.float32), np.ones((128, 64), np.float16)
DIALECTS = Path(__file__).parents[2] / "test/filecheck/dialects"


def rows(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def moves(x, at):
    x[at] += np.pad(x[:2, ::-2], ((0, 0), (3, 3)))
    return np.concatenate([np.cumsum(x, 1), x.T.reshape(5, 12)])


def product(x):
    return np.maximum(x @ x.T, 0)


FUNCTIONS = {rows: ((X,), {"x": {0: "n"}}), moves: ((X, np.int32([1, 3])), None), product: ((HALVES,), None)}
SAMPLES = [
    (rows, CPU),
    (moves, CPU),
    (product, CPU),
    (rows, "sm_80"),
    (product, "sm_80"),
    (product, "sm_90a"),
]


@cache
def lowered(function, device="cpu"):
    arguments, dynamic = FUNCTIONS[function]
    return tk.jit(function, device=device, dynamic=dynamic).lower(*arguments)


@cache
def module_at(stage, function, target):
    return prepare_for(lowered(function).module, get_target(target)).at(stage)


def compile_for(target, module, pipeline=None):
    prepare_for(module, get_target(target), pipeline).program()


def compile_text(target, text):
    try:
        module = parse_module(text)
        verify(module)
    except CauseAt as error:
        assert error.location, "the refusal has no location"
        assert "is malformed" not in str(error), "the verifier crashed"
        raise
    again = parse_module(printed := print_module(module))
    # xDSL's comparison fails where a value is used in an earlier block, as it may be at the llvm stage.
    assert print_module(again) == printed if "llvm." in text else again.is_structurally_equivalent(module)
    compile_for(target, module)


def at_stage(stage, chooser):
    """Each of these functions gives a valid text, and what to do with a changed one."""
    function, target = chooser.choice(SAMPLES)
    module = module_at(stage, function, target)
    if stage != "llvm" and chooser.random() < 0.3:
        target, module = CPU, parse_module((DIALECTS / f"{stage.replace('graph', 'tolk')}.mlir").read_text())
    return print_module(module, generic=chooser.random() < 0.25), partial(compile_text, target)


def index(chooser):
    text = "(3*d0 + n*d1 - 2) floordiv 4 + min(d1, n - 1) mod (n + 1) - max(-d0, bits(n))*2"
    ops = [
        "tolk.iota {} : i64[7, n]",
        "tolk.reindex %x at [{}] : f32[7, n]",
        "tolk.constant 1.0 : f32[{}]",
    ]
    frame = "tolk.func @f(%x: f32[n]) {{\n%y = " + chooser.choice(ops) + "\ntolk.return %y\n}}"
    text = text if "constant" not in frame else re.sub(r"d\d", "n", text)
    return text, lambda text: compile_text(chooser.choice([CPU, "sm_80"]), frame.format(text))


def schedule(chooser):
    function, target = chooser.choice(SAMPLES)
    text = print_module(module_at("kernel", function, target))
    old = chooser.choice(list(re.finditer(r"(?<=schedule )\[.*\]", text)))
    return old[0], lambda new: compile_text(target, text[: old.start()] + new + text[old.end() :])


def pipeline(chooser):
    function, target = chooser.choice(SAMPLES)
    return str(tk.default_pipeline(target)), partial(compile_for, target, lowered(function).module)


def setting(chooser):
    """Those of the search, the caches and the processes are only read."""
    chosen = chooser.choice(settings.declared())
    function, target = chooser.choice(SAMPLES)

    def use(text):
        with Variant([("--set", f"{chosen.key}={text}")]).bound():
            if chosen.reach is settings.Reach.OUTPUT and "BEAM" not in chosen.key:
                compile_for(target, lowered(function).module)

    return chooser.choice([str(chosen.default), "1", "float16,int8"]), use


def manifest(chooser):
    function, target = chooser.choice(SAMPLES)

    def use(text):
        with tempfile.NamedTemporaryFile("w") as file:
            print(text, file=file, flush=True)
            compile_for(target, lowered(function).module, lambda passes: with_manifests(passes, [file.name]))

    return re.sub("#.*", "", SHIPPED.read_text()), use


def saved(chooser):
    """Machine code is trusted, so it is left as it is, and nothing is run."""
    program = lowered(chooser.choice([rows, moves])).program
    head = zipfile.ZipFile(io.BytesIO(pack(program))).read("program.json").decode()
    codes = re.findall(r'"bytes": "(.+?)"', head)
    outline = re.sub(r'"bytes": "(.+?)"', lambda match: f'"bytes": CODE{codes.index(match[1])}', head)

    def use(text):
        with tempfile.NamedTemporaryFile() as file:
            with zipfile.ZipFile(file.name, "w") as archive:
                archive.writestr(
                    "program.json", re.sub(r"\bCODE(\d)\b", lambda m: f'"{codes[int(m[1])]}"', text)
                )
            tk.load(file.name)

    return outline, use


def ptx(chooser):
    function, device = chooser.choice([(rows, "sim:sm_80"), (product, "sim:sm_80"), (product, "sim:sm_90a")])
    program = lowered(function, device).program

    def use(text):
        kernels = (dataclasses.replace(program.kernels[0], code=text.encode()), *program.kernels[1:])
        executable = get_device(device).load(dataclasses.replace(program, kernels=kernels))
        # A changed kernel may rightly loop for ever, or report an index.
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        with suppress(KeyboardInterrupt, IndexError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 2)
            try:
                executable(*FUNCTIONS[function][0])
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    return re.sub("//.*", "", program.kernels[0].code.decode()), use


PARSERS = {
    **{stage: partial(at_stage, stage) for stage in ("graph", "kernel", "tile", "llvm")},
    **{each.__name__: each for each in (index, schedule, pipeline, setting, manifest, saved, ptx)},
}


def case(name, seed):
    """The valid text, the changed one, and the function that takes it."""
    text, use = PARSERS[name](random.Random(f"{name} {seed}"))
    return text, mutated(text, seed), use


def is_accepted(name, seed):
    """Raises whatever is not a refusal."""
    with (
        settings.context(CACHELEVEL=0, PARALLEL=0, BEAM_STRICT_MODE=True),
        warnings.catch_warnings(action="ignore"),
    ):
        _, text, use = case(name, seed)
        try:
            use(text)
        except (CauseAt, TolkError, settings.SettingError) as error:
            ours = name not in ("llvm", "ptx", "saved") and isinstance(
                getattr(error, "cause", None), BackendRejected
            )
            assert not ours and "(after " not in str(error), "a pass made invalid IR"
            return False
    return True


def _report(name, seed, what):
    old, new, _ = case(name, seed)
    start = next((place for place, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(new))
    shown = slice(max(start - 50, 0), start + 40)
    print(f"{name} {seed}: {what}\n    was {old[shown]!r}\n    now {new[shown]!r}", flush=True)


def _work(name, seeds, latest, accepted, faults):
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for latest.value in seeds:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            accepted.value += is_accepted(name, latest.value)
        except Exception as error:
            faults.value += 1
            frames = reversed(traceback.extract_tb(error.__traceback__)[-3:])
            trail = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
            _report(
                name,
                latest.value,
                f"{error!r:.200} at {trail}; {error.__context__!s:.200}".removesuffix("; None"),
            )


def count_faults(name, seeds):
    """The work is done in a child, and another goes on from where one is killed."""
    context, left = multiprocessing.get_context("fork"), seeds
    latest, accepted, faults = (context.RawValue("q") for _ in range(3))
    while left:
        child = context.Process(target=_work, args=(name, left, latest, accepted, faults))
        child.start()
        child.join()
        if child.exitcode:
            faults.value += 1
            _report(name, latest.value, f"the process ended with status {child.exitcode}")
        left = range(latest.value + 1, seeds.stop)
    print(f"{name}: {len(seeds)} texts, {accepted.value} accepted, {faults.value} faults", flush=True)
    return faults.value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parsers", nargs="*", default=PARSERS, metavar="PARSER", help=", ".join(PARSERS))
    parser.add_argument("--seeds", default="0:500", help="START:STOP")
    options = parser.parse_args()
    seeds = range(*map(int, options.seeds.split(":")))
    sys.exit(any([count_faults(name, seeds) for name in options.parsers]))
