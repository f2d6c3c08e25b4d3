import importlib
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from tool_support import EXAMPLES, HALVES, PLANTED, SCRIPTS, command, program, write

import tolk_mlir as tk
from tolk_mlir.driver.lowered import prepare
from tolk_mlir.driver.text import parse_module, print_module
from tolk_mlir.outcome import InvalidProgram
from tolk_mlir.passes import ADDED_VERBS, other_passes
from tolk_mlir.passes.schedule import actions
from tolk_mlir.support import setting
from tolk_mlir.tools import tolk_opt, tolk_run

X = np.arange(16, dtype=np.float32).reshape(2, 8)

EVERYTHING = """
from dataclasses import dataclass

from xdsl.ir import Dialect
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, result_def
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.universe import Universe

import tolk_mlir as tk
from tolk_mlir.dialects import tolk
from tolk_mlir.passes.schedule import actions

OPERATOR = tk.settings.string("MINE_OPERATOR", "add", reach=tk.settings.Reach.OUTPUT)


@irdl_op_definition
class TwiceOp(IRDLOperation):
    name = "mine.twice"
    input = operand_def()
    result = result_def()


MINE = Dialect("mine", [TwiceOp])


@dataclass(frozen=True)
class Expand(ModulePass):
    name = "expand-mine"

    def apply(self, ctx, module):
        for op in [op for op in module.walk() if isinstance(op, TwiceOp)]:
            kind = tolk.ELEMENTWISE[OPERATOR.value]
            Rewriter.replace_op(op, kind.make([op.input] * 2, [op.result.type.data]))


@tk.plugins.action
def vectorize(schedule, outline, axis):
    return actions.tile(schedule, outline, axis, ("vector", 4))


UNIVERSE = Universe(all_dialects={"mine": lambda: MINE}, all_passes={Expand.name: lambda: Expand})
"""

TWICE = """tolk.func @f(%x: f32[8]) {
  %y = "mine.twice"(%x) : (!tolk.tensor<f32[8]>) -> !tolk.tensor<f32[8]>
  tolk.return %y
}
"""


@pytest.fixture(autouse=True)
def files():
    write("in.mlir", HALVES), write("planted.py", PLANTED)


@pytest.mark.parametrize("installed", [False, True])
def test_a_plugin_brings_a_dialect_a_pass_a_setting_and_an_action(installed):
    write("everything.py", EVERYTHING), write("twice.mlir", TWICE)
    load, variables = ["--load", "everything.py"], dict(os.environ)
    if installed:
        os.mkdir("everything-1.dist-info")
        write("everything-1.dist-info/METADATA", "Name: everything\nVersion: 1\n")
        write("everything-1.dist-info/entry_points.txt", "[xdsl.universe]\nmine = everything:UNIVERSE\n")
        load, variables["PYTHONPATH"] = [], os.getcwd()
    schedule = 'kernel-schedule=kernel-set-schedules{schedules="f_y [vectorize(i)]"}'
    options = [
        "--set",
        "MINE_OPERATOR=mul",
        "-p",
        "expand-mine",
        "--insert-before",
        schedule,
        "--emit",
        "tile",
    ]
    text = command(SCRIPTS / "tolk-opt", "twice.mlir", *load, *options, env=variables)
    assert "tile.apply mul" in text and "vector 4" in text


def test_editing_an_action_never_gives_the_old_program():
    plugin = EVERYTHING[EVERYTHING.index("@tk.plugins") : EVERYTHING.index("UNIVERSE")]
    plugin = f"import tolk_mlir as tk\nfrom tolk_mlir.passes.schedule import actions\n{plugin}"
    text = tk.compile("in.mlir").text("kernel")
    lines = [
        line.partition(" schedule ")[0] + " schedule [vectorize(j)] {" * ("schedule" in line)
        for line in text.split("\n")
    ]
    programs = []
    for lanes in "48":
        tk.plugins.load(write("verbs.py", plugin.replace("4", lanes)))
        programs.append(tk.compile("\n".join(lines)).program)
    assert programs[0] != programs[1]


def test_what_an_action_reads_never_gives_the_old_program(monkeypatch):
    @tk.plugins.action
    def vectorize(schedule, outline, axis):
        return actions.tile(schedule, outline, axis, ("vector", int(os.environ["LANES"])))

    step = 'kernel-set-schedules{schedules="halves_y [vectorize(j)]"}'
    pipeline, programs = tk.default_pipeline().insert_before("kernel-schedule", step), []
    for lanes in "48":
        monkeypatch.setenv("LANES", lanes)
        programs.append(tk.compile("in.mlir", pipeline=pipeline).program)
    assert programs[0] != programs[1]


def test_a_file_that_may_patch_the_compiler_is_part_of_the_key():
    keys = {prepare(parse_module(HALVES)).key()}
    for text in ("LIMIT = 1", "LIMIT = 2"):
        tk.plugins.load(write("patch.py", text))
        keys.add(prepare(parse_module(HALVES)).key())
    assert len(keys) == 3


def test_an_edited_plugin_replaces_all_that_it_brought(monkeypatch):
    monkeypatch.setattr(setting, "_DECLARED", dict(setting._DECLARED))
    with pytest.raises(InvalidProgram, match="SystemExit"):
        tk.plugins.load(write("everything.py", EVERYTHING + "raise SystemExit"))
    tk.plugins.load(write("everything.py", EVERYTHING))
    edited = EVERYTHING.replace('"add"', '"mul"').replace("expand-mine", "grow").replace("vectorize", "widen")
    tk.plugins.load(write("everything.py", edited))
    assert tk.settings.lookup("MINE_OPERATOR").value == "mul" and list(ADDED_VERBS) == ["widen"]
    assert "grow" in other_passes() and "expand-mine" not in other_passes()


def test_an_edit_is_seen_in_a_plugin_that_was_first_imported():
    write("imported.py", "VALUE = 1"), sys.path.append(os.getcwd())
    assert importlib.import_module("imported") is tk.plugins.load("imported.py")
    assert tk.plugins.load(write("imported.py", "VALUE = 2")).VALUE == 2


def test_the_edits_apply_in_order(tool):
    edits = "--skip tile-order --insert-before tolk-fuse=cse,dce --replace cse=drop-fence"
    edits += " --insert-after dce=swap-sub"
    text, _ = tool(tolk_opt, "--load", "planted.py", *edits.split(), "--dump-pipeline")
    assert "drop-fence,dce,swap-sub,tolk-fuse" in text and "tile-order" not in text and "cse" not in text


def test_a_named_pattern_is_a_pass(tool):
    edit = ["--load", "planted.py", "--insert-after", "tolk-simplify=drop-fence"]
    assert tool(tolk_opt, "in.mlir", "--emit", "kernel")[0].count("kernel.launch") == 2
    assert tool(tolk_opt, "in.mlir", "--emit", "kernel", *edit)[0].count("kernel.launch") == 1
    assert "check passed" in tool(tolk_run, "in.mlir", "--check", *edit)[0]
    assert "drop-fence\n    Lets everything fuse." in tool(tolk_opt, "--list-passes", *edit)[0]


def test_a_function_edits_the_pipeline_of_each_device_and_setting():
    tk.plugins.load("planted.py")
    swapped = lambda passes: passes.insert_after("tolk-simplify", "swap-sub")  # noqa: E731
    for device in ("cpu", "sim:sm_80"):
        np.testing.assert_array_equal(tk.jit(lambda x: x - 1, device=device, pipeline=swapped)(X), 1 - X)
    with tk.settings.context(NOOPT=True):
        assert "optimize=false" in str(tk.compile("in.mlir", pipeline=swapped).pipeline)


def test_an_export_for_another_target_keeps_the_pipeline():
    tk.plugins.load("planted.py")
    f = tk.jit(lambda x: x - 1, pipeline=lambda passes: passes.insert_after("tolk-simplify", "swap-sub"))
    tk.export(f.lower(X), "f.tolk", target="sm_80")
    np.testing.assert_array_equal(tk.load("f.tolk", "sim:sm_80")(X), 1 - X)


def test_what_is_no_pipeline_is_named():
    for pipeline in (tk.plugins.load("planted.py").SwapSub, lambda passes: 3):
        with pytest.raises(InvalidProgram, match="a pipeline takes passes"):
            tk.compile("in.mlir", pipeline=pipeline)


def test_pytorch_takes_a_pipeline():
    torch = pytest.importorskip("torch")
    tk.plugins.load("planted.py")
    options = {"pipeline": lambda passes: passes.insert_after("tolk-simplify", "swap-sub")}
    x = torch.from_numpy(X)
    assert torch.equal(torch.compile(lambda x: x - x * x, backend="tolk", options=options)(x), x * x - x)


def test_a_pdl_pattern_rewrites_a_graph(tool):
    pattern = """pdl.pattern : benefit(1) {
      %x = pdl.operand
      %type = pdl.type
      %op = pdl.operation "tolk.materialize"(%x : !pdl.value) -> (%type : !pdl.type)
      pdl.rewrite %op { pdl.replace %op with (%x : !pdl.value) }
    }"""
    edit = ["--insert-after", f'tolk-simplify=apply-pdl{{pdl-file="{write("rule.mlir", pattern)}"}}']
    assert tool(tolk_run, "in.mlir", "--bench", "--check", *edit)[0].count("halves_") == 1
    write("rule.mlir", pattern.replace("materialize", "sqrt"))
    assert tool(tolk_run, "in.mlir", "--bench", "--check", *edit)[0].count("halves_") == 2


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("def f(:\n", "--load p.py", "p.py:1:7: error: cannot load p.py: SyntaxError"),
        ("\n1 / 0\n", "--load p.py", "p.py:2:1: error: cannot load p.py: ZeroDivisionError"),
        ("", "--load absent.py", "cannot read absent.py"),
        ("", "--load json.py", "has the name of another Python module"),
        (PLANTED.replace("swap-sub", "tolk-fuse"), "--load p.py", "already is a pass called tolk-fuse"),
        (PLANTED, "--load planted.py --load p.py", "already is a pass called swap-sub"),
        ("", "--emit tile --insert-after cse", "takes PASS=NEW"),
        ("", "--emit tile --skip fuse", "the pipeline has no pass 'fuse'"),
        ("", "--skip tile-order", "runs only with --export or --emit"),
        ("", "--print-ir-after tolk-fuze", "did you mean tolk-fuse?"),
    ],
)
def test_refusals(tool, text, arguments, message):
    write("p.py", text), write("json.py", text)
    assert message in tool(tolk_opt, "in.mlir", *arguments.split(), status=1)[1]


@pytest.mark.parametrize("main", [tolk_opt, tolk_run])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("tolk-fuse=crash", "planted.py:38:17: error: crash crashed with AttributeError"),
        ("kernel-schedule=crash", "planted.py:38:17: error: crash crashed with AttributeError"),
        ("tolk-simplify=spoil", "(after spoil)"),
    ],
)
def test_a_crash_leaves_a_file_that_reproduces_it(tool, main, edit, message):
    options = ["--load", "planted.py", "--insert-after", edit, *["--emit", "asm"] * (main is tolk_opt)]
    _, errors = tool(main, "in.mlir", *options, "--print-ir-after-failure", status=1)
    assert message in errors and errors.count(f"// failed {edit.partition('=')[2]}") == 1
    again = shlex.split(errors.partition("this reproduces it: tolk-opt ")[2])
    assert Path(again[0]).read_text().startswith("// RUN: tolk-opt %s --load ")
    assert message in tool(tolk_opt, *again, status=1)[1]


def test_the_ir_is_printed_around_passes_even_on_a_cache_hit(tool):
    tool(tolk_run, "in.mlir")
    _, text = tool(tolk_run, "in.mlir", "--print-ir-before", "tolk-fuse", "--print-ir-after", "tolk-fuse")
    before, after = text.split("// after tolk-fuse\n")
    assert before.startswith("// before tolk-fuse\n") and "tolk.div" in before and "kernel.apply div" in after
    _, text = tool(tolk_opt, "in.mlir", "-p", "cse,tolk-fuse,cse", "--print-ir-after-change")
    assert [line for line in text.split("\n") if line.startswith("//")] == ["// after tolk-fuse"]


def test_a_diff_and_the_statistics_show_what_a_pass_did(tool):
    options = ["--load", EXAMPLES / "multiply_by_reciprocal.py", "-p", "multiply-by-reciprocal,cse"]
    _, text = tool(tolk_opt, "in.mlir", *options, "--print-ir-diff-all", "--pass-statistics")
    assert "\n-    %third = tolk.div" in text and "\n+    %third = tolk.mul" in text
    assert "// diff cse\n(no change)" in text and "-1 tolk.div, +1 tolk.mul" in text


def test_dumps_in_a_folder_share_their_weights_and_run(tool):
    weight = np.arange(2048, dtype=np.float32)
    constant = f'%w = tolk.dense "0x{weight.tobytes().hex()}" : f32[2048]'
    write(
        "w.mlir",
        f"tolk.func @f(%x: f32[2048]) {{\n{constant}\n%y = tolk.add %x, %w : f32[2048]\ntolk.return %y }}",
    )
    assert len(tool(tolk_opt, "w.mlir", "--elide-constants")[0]) < 300 < len(tool(tolk_opt, "w.mlir")[0])
    assert len(tool(tolk_opt, "w.mlir", "-p", "cse", "--print-ir-after-all")[1]) < 300
    tool(tolk_run, "w.mlir", "--print-ir-dir", "dumps")
    dumps = sorted(Path("dumps").glob("*.mlir"))
    assert len(dumps) >= 4 and Path("dumps/weights.safetensors").stat().st_size < 1.5 * weight.nbytes
    for dump in dumps:
        np.testing.assert_array_equal(tk.compile(dump)(weight), 2 * weight)


@pytest.mark.parametrize("target", ["host", "sm_90a"])
@pytest.mark.parametrize("stage", ["graph", "kernel", "tile"])
def test_upstream_mlir_round_trips_the_generic_form(tool, target, stage):
    upstream = program("mlir-opt", *(f"mlir-opt-{version}" for version in range(25, 18, -1)))
    source = EXAMPLES / "attention.mlir"
    if target != "host":
        source = write("half.mlir", HALF_PRODUCT)
    ours, _ = tool(tolk_opt, source, "--emit", stage, "--target", target, "--print-op-generic")
    theirs = command(upstream, "--allow-unregistered-dialect", input=ours)

    def unnamed(text):
        module = parse_module(text)
        for op in module.walk():
            for value in (
                *op.results,
                *(a for region in op.regions for a in [a for block in region.blocks for a in block.args]),
            ):
                value.name_hint = None
        return print_module(module)

    assert unnamed(theirs) == unnamed(ours)


HALF_PRODUCT = """tolk.func @product(%a: f16[n, 256], %b: f16[256, 512]) requires (n >= 2 else "é <") {
  %c = tolk.contract %a, %b as (i, k), (k, j) -> (i, j) : f32[n, 512]
  tolk.return %c
}
"""
