"""`tolk-reduce`: shrinks an input for as long as a command still fails on it in the same way."""

from __future__ import annotations

import argparse
import hashlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir.driver.verify import verify
from tolk_mlir.tools.common import diagnosed, load_plugins
from tolk_mlir.tools.inputs import add_model_options, array_files, load_arrays, parse_sizes
from tolk_mlir.tools.outputs import require_apart, write_module
from tolk_mlir.tools.shrinking import shrink, size_of
from tolk_mlir.tools.source import IMPORTERS, Source, refuse

TOOL = "tolk-reduce"
PLACEHOLDER = "{}"
COMPARED_WORDS = 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        TOOL,
        usage="%(prog)s FILE [OPTION ...] -- COMMAND ...",
        description=f"Shrink a file while a command fails on it. In the command, it is {PLACEHOLDER}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", help=", ".join(["IR text (- is stdin)", *IMPORTERS]))
    add(
        "-o", "--output", default="-", metavar="FILE", help="kept up to date as it shrinks; stdout by default"
    )
    add(
        "--match",
        metavar="REGEX",
        help="what the command must print; by default, its first error's first words",
    )
    add("--timeout", type=float, default=600, metavar="SECONDS", help="a slower command has hung (600)")
    add(
        "--load",
        action="append",
        default=[],
        metavar="FILE.py",
        help="bring in the dialects of a Python file",
    )
    add_model_options(parser)
    return parser


class _Ending(NamedTuple):
    status: int | None
    """None if it hung."""
    output: str

    @property
    def error(self) -> list[str]:
        line = re.search(r"error: (.*)", self.output, re.IGNORECASE)
        return re.sub(r"\d+", "", line[1]).split()[:COMPARED_WORDS] if line else []


class _Trials:
    def __init__(self, command: Sequence[str], options: argparse.Namespace, folder: str) -> None:
        self.options, self.folder, self.file = options, folder, os.path.join(folder, "candidate.mlir")
        words = command if any(PLACEHOLDER in word for word in command) else [*command, PLACEHOLDER]
        self.command = [word.replace(PLACEHOLDER, self.file) for word in words]
        self.endings: dict[bytes, _Ending] = {}

    def run(self, module: ModuleOp) -> _Ending:
        write_module(self.file, module)
        key = hashlib.sha256(Path(self.file).read_bytes()).digest()
        if key not in self.endings:
            self.endings[key] = self._run()
        return self.endings[key]

    def _run(self) -> _Ending:
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch, tempfile.TemporaryFile() as log:
            try:
                # What each trial leaves behind, such as a reproducer, goes with its folder.
                variables = {**os.environ, "TMPDIR": scratch}
                process = subprocess.Popen(
                    self.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=variables,
                    process_group=0,
                )
            except OSError as error:
                raise refuse(f"cannot run {self.command[0]}: {error.strerror}") from None
            status = None
            try:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(self.options.timeout)
            finally:
                if status is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(0)
            return _Ending(status, log.read().decode(errors="replace"))


def _reduce(options: argparse.Namespace, command: Sequence[str], source: Source) -> int:
    if not command:
        raise refuse("give the command that fails after --")
    try:
        pattern = re.compile(options.match or "")
    except re.error as error:
        raise refuse(f"--match is no regular expression: {error}") from None
    model = [options.file] * source.is_model
    require_apart({"-o": options.output}, [*model, *options.load, *array_files(options.input)])
    load_plugins(options.load)
    module = source.read(load_arrays(options.input), parse_sizes(options.size))
    verify(module)
    with tempfile.TemporaryDirectory(prefix="tolk-reduce-") as folder:
        trials = _Trials(command, options, folder)
        first = trials.run(module)
        if first.status == 0 or not pattern.search(first.output):
            problem = (
                "does not fail on the input" if first.status == 0 else "does not print what --match gives"
            )
            raise refuse(f"the command {problem}:\n{first.output.rstrip()}")

        def fails_alike(candidate: ModuleOp) -> bool:
            ending = trials.run(candidate)
            alike = pattern.search(ending.output) if options.match else ending.error == first.error
            return ending.status == first.status and bool(alike)

        if fails_alike(ModuleOp([])):
            raise refuse(f"the command fails in the same way on an empty module:\n{first.output.rstrip()}")
        how = "hangs" if first.status is None else f"exits with status {first.status}"
        print(
            f"{size_of(module)} ops: the command {how}",
            *first.error[:1] and ["and says:", *first.error, "..."],
            file=sys.stderr,
        )

        def still_fails(candidate: ModuleOp) -> bool:
            if not fails_alike(candidate):
                return False
            print(f"{size_of(candidate)} ops, after {len(trials.endings)} runs", file=sys.stderr)
            if options.output != "-":
                write_module(options.output, candidate)
            return True

        write_module(options.output, shrink(module, still_fails))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    split = words.index("--") if "--" in words else len(words)
    options = _parser().parse_args(words[:split])
    source = Source(options.file)
    return diagnosed(TOOL, source, lambda: _reduce(options, words[split + 1 :], source))
