"""Runs the examples of each page, in order, in a new process and an empty folder that has `examples/`.

A page's Python blocks share one namespace, which starts with `np` and `tk`. A comment on the line before a
block says what else to do with it:

    <!-- file: NAME -->      save it under that name
    <!-- fails -->           a command that must exit with status 1
    <!-- prints -->          lines that the previous example must have printed, where `...` is any text
    <!-- needs: WHAT -->     leave it out: it needs a gpu, a download, an install, or minutes
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (\w+):? ?([^\n]*?) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_examples(page):
    text, names, printed = page.read_text(), {"__name__": "__main__"}, ""
    exec("import numpy as np, tolk_mlir as tk", names)
    for block in BLOCK.finditer(text):
        mark, argument, language, code = block.groups()
        if mark == "file":
            Path(argument).write_text(code)
        elif mark == "prints":
            for line in code.splitlines():
                pattern = ".*".join(r"\s+".join(map(re.escape, part.split())) for part in line.split("..."))
                assert re.search(pattern, printed), f"{line!r} is not in:\n{printed}"
        elif mark == "needs":
            assert argument in ("gpu", "download", "install", "minutes")
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(compile("\n" * text.count("\n", 0, block.start(4)) + code, page, "exec"), names)
            printed = stream.getvalue()
        elif language == "sh":
            done = subprocess.run(
                ["bash", "-e", "-o", "pipefail", "-c", code], capture_output=True, text=True
            )
            printed = done.stdout + done.stderr
            assert done.returncode == (mark == "fails"), code + printed


def has_examples(page):
    return any(
        block[1] != "needs" and block[3] in ("sh", "python") for block in BLOCK.finditer(page.read_text())
    )


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    variables = os.environ | {"PATH": path, "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, __file__, page],
        cwd=tmp_path,
        env=variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["ops.md", "passes.md", "settings.md"])
def test_a_reference_is_up_to_date(name):
    from tolk_mlir.tools.references import refreshed

    page = ROOT / "docs" / name
    assert page.read_text() == refreshed(page), "run: python -m tolk_mlir.tools.references docs"


def test_every_option_of_the_tools_is_described():
    from tolk_mlir.tools import opt, reduce, run

    text = "".join(page.read_text() for page in PAGES)
    for action in (action for tool in (opt, run, reduce) for action in tool._parser()._actions[1:]):
        assert not action.option_strings or any(option in text for option in action.option_strings)


def test_the_tutorial_shows_the_example_and_it_is_short():
    source = (ROOT / "examples/multiply_by_reciprocal.py").read_text()
    assert source.partition("\n\n")[2] in (ROOT / "docs/tutorial.md").read_text() and source.count("\n") < 40


if __name__ == "__main__":
    run_examples(Path(sys.argv[1]))
