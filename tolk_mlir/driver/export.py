"""A program as files that run without the compiler: a saved program, an object file or a shared library."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from tolk_mlir import settings
from tolk_mlir.artifact.saved import pack
from tolk_mlir.driver.lowered import Lowered, PipelineLike, Source, module_of, prepare_for
from tolk_mlir.driver.watching import watching
from tolk_mlir.lowering.standalone import build_object
from tolk_mlir.outcome import BackendRejected, CauseAt, InvalidInput, Phase, Severity, public_errors
from tolk_mlir.support import remarks
from tolk_mlir.support.files import replace_file
from tolk_mlir.support.forks import compiling
from tolk_mlir.targets import get_target

ENDINGS = (".tolk", ".o", ".so")


@public_errors()
def export(
    source: Lowered | Source,
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    pipeline: PipelineLike = None,
) -> None:
    """Writes a `.tolk` file for `tk.load`, or `NAME.o` or `libNAME.so` with the C header `NAME.h` beside it.

    `source` is what `tk.compile` takes, or a lowered function, which is written as it stands unless a
    pipeline or another target is given. The target is otherwise `host`.
    """
    file = Path(path)
    if file.suffix not in ENDINGS:
        detail = f"the name of an exported file ends in one of {', '.join(ENDINGS)}, which {file} does not"
        raise CauseAt(Phase.IMPORT, InvalidInput("export", detail))
    with compiling():
        lower: Callable[[str], ModuleOp]
        machine = get_target(target or (source.target.name if isinstance(source, Lowered) else "host"))
        if isinstance(source, Lowered) and machine == source.target and pipeline is None:
            program, lower = source.program, source.at
        else:
            graph = source.module if isinstance(source, Lowered) else module_of(source)
            compilation = prepare_for(graph, machine, pipeline)
            (program, _), lower = compilation.program(), compilation.at
        contents: dict[Path, bytes | bytearray]
        if file.suffix == ".tolk":
            contents = {file: pack(program)}
        else:
            name = file.stem.removeprefix("lib" if file.suffix == ".so" else "")
            with watching(alone=True), remarks.collect(alone=True):
                code, header = build_object(lower("llvm"), machine, name)
            contents = {file: _link(code) if file.suffix == ".so" else code}
            contents[file.with_name(f"{name}.h")] = header.encode()
    for place, content in contents.items():
        try:
            replace_file(place, content)
        except OSError as error:
            raise CauseAt(
                Phase.IMPORT, InvalidInput("file", f"cannot write {place}: {error.strerror}")
            ) from None


def _link(code: bytes | bytearray) -> bytes:
    driver = settings.CC.value
    if driver == settings.CC.default and not shutil.which(driver):
        driver = "cc"
    with tempfile.TemporaryDirectory() as folder:
        unit, library = Path(folder, "program.o"), Path(folder, "program.so")
        unit.write_bytes(code)
        # The pool's threads run its code until the process ends, so it must never be unloaded.
        flags = [
            "-shared",
            "-pthread",
            "-Wl,-z,nodelete",
            "-Wl,--no-undefined",
            str(unit),
            "-o",
            str(library),
        ]
        try:
            done = subprocess.run([*shlex.split(driver), *flags], capture_output=True, errors="replace")
            if done.returncode == 0:
                return library.read_bytes()
            problem = done.stderr.strip() or f"exit status {done.returncode}"
        except (OSError, ValueError) as error:
            problem = str(error)
    detail = f"CC={driver} cannot link a shared library for this target: {problem}"
    raise CauseAt(Phase.BACKEND_LINK, BackendRejected("cc", "link", Severity.CONFIGURATION, detail))
