import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import GreedyRewritePatternApplier, RewritePattern

import tolk_mlir as tk
from tolk_mlir import settings
from tolk_mlir.dialects import tolk
from tolk_mlir.driver import Pipeline
from tolk_mlir.driver.text import parse_module, print_module
from tolk_mlir.outcome import InvalidProgram

CENTER = """
tolk.func @center(%x: f32[n, 20]) {
  %sum = tolk.reduce add %x over [1] : f32[n]
  %column = tolk.reshape %sum : f32[n, 1]
  %wide = tolk.broadcast %column : f32[n, 20]
  %y = tolk.sub %x, %wide : f32[n, 20]
  tolk.return %y
}
"""
X = np.arange(60, dtype=np.float32).reshape(3, 20)
SUMS = X.sum(1, keepdims=True)


class Swap(RewritePattern):
    old, new = "sub", "add"

    def match_and_rewrite(self, op, rewriter):
        if op.name == f"tolk.{self.old}":
            rewriter.replace(
                op, tolk.ELEMENTWISE[self.new].make(op.operands, [tolk.tensor_of(op.results[0])])
            )


class SwapBack(Swap):
    old, new = "add", "sub"


@dataclass(frozen=True)
class Break(ModulePass):
    name = "break"

    def apply(self, ctx, op):
        (sub,) = (inner for inner in op.walk() if inner.name == "tolk.sub")
        sub.operands[1] = sub.parent.first_op.results[0]


@pytest.mark.parametrize("stage", ["graph", "kernel", "tile", "llvm"])
def test_the_text_of_every_stage_compiles_to_the_same_code(stage, tmp_path):
    first = tk.compile(CENTER)
    (tmp_path / "stage").write_text(first.text(stage))
    again = tk.compile(tmp_path / "stage")
    assert again.text(stage) == first.text(stage) and again.kernels == first.kernels
    np.testing.assert_array_equal(again(X), X - SUMS)


def test_the_printed_pipeline_reproduces_a_compilation():
    with settings.context(NOOPT=True, DMC=True, EMULATED_DTYPES="float16,bfloat16"):
        text, lowered = str(tk.default_pipeline("host")), tk.compile(CENTER)
    assert tk.compile(CENTER, pipeline=text).kernels == lowered.kernels != tk.compile(CENTER).kernels


def test_text_is_made_under_the_settings_of_the_compilation(capsys):
    lowered = tk.compile(CENTER)
    with settings.context(NOOPT=True, DEBUG=7):
        text = lowered.text("kernel")
    assert text == tk.compile(CENTER).text("kernel") and not capsys.readouterr().out


def test_passes_are_edited_by_name():
    pipeline = Pipeline("cse, tile-order{ by-structure = false }")
    pipeline.insert_before("cse", "dce").insert_after("cse", Break()).replace(
        "dce", "canonicalize,dce"
    ).remove("cse")
    assert str(pipeline) == "canonicalize,dce,break,tile-order{by-structure=false trace=false}"


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Pipeline("tile-ordre"), "did you mean tile-order"),
        (lambda: Pipeline("tile-order{depth=1}"), "bad options for tile-order"),
        (lambda: Pipeline("cse{"), "cannot read the pipeline"),
        (lambda: Pipeline("cse").remove("dce"), "has no pass 'dce'"),
        (lambda: Pipeline([Break]), "takes passes"),
        (lambda: tk.default_pipeline("z80"), "unknown target"),
        (lambda: tk.compile(CENTER, pipeline="cse"), "leaves tolk.func"),
        (lambda: tk.compile(CENTER, pipeline=tk.default_pipeline("aarch64")), "is set for aarch64"),
        (lambda: tk.compile(CENTER, device="tpu"), "unknown device"),
        (lambda: tk.compile(CENTER + CENTER.replace("center", "other")), "has 2"),
        (lambda: tk.compile("no/such/file.mlir"), "cannot read no/such/file.mlir"),
        (lambda: tk.compile(3), "not a int"),
        (lambda: tk.compile(CENTER).text("ptx"), "no stage 'ptx'"),
        (lambda: tk.compile(CENTER)(X.astype(int)), "must have dtype float32"),
        (lambda: tk.compile(CENTER)("text"), "must be an array of float32"),
        (lambda: tk.compile(CENTER)(), "takes 1 arrays"),
    ],
)
def test_mistakes_get_clear_errors(act, message):
    with pytest.raises(InvalidProgram, match=message):
        act()


def test_a_users_pattern_acts_and_the_callers_module_is_left_alone():
    module = parse_module(CENTER)
    before = print_module(module)
    compiled = tk.compile(module, pipeline=tk.default_pipeline().insert_before("tolk-fuse", Swap()))
    np.testing.assert_array_equal(compiled(X.tolist()), X + SUMS)
    assert print_module(module) == before


def test_patterns_that_loop_are_named():
    with (
        settings.context(REWRITE_STACK_LIMIT=50),
        pytest.raises(InvalidProgram, match=r"Swap, SwapBack .* 50 "),
    ):
        looping = GreedyRewritePatternApplier([Swap(), SwapBack()])
        tk.compile(CENTER, pipeline=tk.default_pipeline().insert_before("tolk-fuse", looping))


def test_a_pass_that_breaks_the_ir_is_named_at_the_users_line(capsys):
    pipeline = tk.default_pipeline().insert_before("tolk-simplify", Break())
    with settings.context(DBGTV="1"), pytest.raises(InvalidProgram, match=r"<text>:6:8: .*\(after break\)"):
        tk.compile(CENTER, pipeline=pipeline)
    assert '"tolk.sub"(%x, %sum)' in capsys.readouterr().out


def test_spec_says_after_which_passes_the_ir_is_verified(monkeypatch):
    from tolk_mlir.driver import stages

    verified = []
    monkeypatch.setattr(stages, "verify", lambda module, after: verified.append(after))
    pipeline, seen = tk.default_pipeline(), []
    for level in range(3):
        with settings.context(SPEC=level):
            stages.run_passes(parse_module(CENTER), pipeline)
        seen.append(verified[:])
        verified.clear()
    assert seen[0] == [] and len(seen[1]) == 3 and seen[2] == pipeline.names


def test_each_debug_level_adds_to_the_last(capsys):
    marks = ["center for host", "GFLOP/s", " schedule [", "define ", "kernel.func", "tile.func", ".globl"]
    for level in range(8):
        with settings.context(DEBUG=level):
            tk.compile(CENTER)(X)
        printed = capsys.readouterr().out
        assert [mark in printed for mark in marks] == [n < level for n in range(7)] and "\x1b" not in printed


def test_a_terminal_gets_colour_unless_it_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for plain in (False, True):
        with settings.context(DEBUG=1, NO_COLOR=plain):
            tk.compile(CENTER)
        assert ("\x1b[" in capsys.readouterr().out) != plain


def test_timing_a_run_updates_an_argument_only_once():
    @tk.jit
    def double(x):
        x *= 2

    x = np.ones(5, np.float32)
    with settings.context(DEBUG=2):
        double(x)
    np.testing.assert_array_equal(x, 2)


def test_locations_in_files_with_any_name_parse_back():
    text = print_module(parse_module(CENTER, 'd\u00e9j\u00e0 "vu".mlir'), locations=True)
    assert print_module(parse_module(text), locations=True) == text


def test_the_runtime_imports_no_compiler():
    code = "import sys, tolk_mlir.runtime as r; r.get_device('cpu'); assert 'xdsl' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
