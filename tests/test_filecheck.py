"""Runs each lit test under test/filecheck."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "test" / "filecheck"
FILES = sorted(str(path.relative_to(ROOT)) for path in ROOT.rglob("*.mlir") if "Inputs" not in path.parts)


@pytest.mark.parametrize("file", FILES)
def test_lit(file, tmp_path):
    command = [Path(sysconfig.get_path("scripts"), "lit"), "-v", f"-Doutput={tmp_path}", ROOT / file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
