"""Inputs and plugins that several tests of the tools share."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = Path(sysconfig.get_path("scripts"))

HALVES = """tolk.func @halves(%x: f32[n, 8]) {
  %three = tolk.constant 3.0 : f32[n, 8]
  %third = tolk.div %x, %three : f32[n, 8]
  %kept = tolk.materialize %third : f32[n, 8]
  %y = tolk.sub %kept, %x : f32[n, 8]
  tolk.return %y
}
"""

PLANTED = '''
from dataclasses import dataclass

from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import RewritePattern


@dataclass(frozen=True)
class SwapSub(ModulePass):
    """Takes subtraction to commute."""

    name = "swap-sub"

    def apply(self, ctx, module):
        for op in module.walk():
            operator = op.properties["operator"].data if op.name.endswith(".apply") else op.name
            if operator in ("sub", "tolk.sub"):
                op.operands = op.operands[::-1]


class DropFence(RewritePattern):
    """Lets everything fuse."""

    name = "drop-fence"

    def match_and_rewrite(self, op, rewriter):
        if op.name == "tolk.materialize":
            rewriter.replace(op, [], op.operands)


@dataclass(frozen=True)
class Crash(ModulePass):
    name = "crash"

    def apply(self, ctx, module):
        for op in module.walk():
            if op.name == "kernel.store":
                op.no_such_field


@dataclass(frozen=True)
class Spoil(ModulePass):
    name = "spoil"

    def apply(self, ctx, module):
        for op in module.walk():
            if op.name == "tolk.sub":
                op.operands = op.operands[:1]
'''


def write(name, text):
    Path(name).write_text(text)
    return name


def program(*names):
    """The first of these programs that is installed. .ci/run installs them all."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")


def command(*words, status=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr
