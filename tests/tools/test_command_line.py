import io
import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tolk_mlir as tk
from tolk_mlir.passes import PASSES
from tolk_mlir.support.files import replace_files
from tolk_mlir.tools import tolk_opt, tolk_run

SCALE = """tolk.func @scale(%x: f32[n, 3], %at: i64[4]) {
  %rows = tolk.gather %x[%at] : f32[4, 3]
  %y = tolk.add %rows, %rows : f32[4, 3]
  tolk.return %y
}
"""


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.mlir").write_text(SCALE)


@pytest.fixture
def call(capsys):
    """Runs a tool, and returns stdout if it succeeds as it should, or stderr if it fails as it should."""

    def run(tool, *arguments, fails=False):
        status = tool(arguments)
        out, err = capsys.readouterr()
        assert status == fails and "internal" not in err, err
        return err if fails else out

    return run


def test_the_output_may_be_the_input_whatever_its_ending(call):
    Path("t.tmp").write_bytes(b"\xef\xbb\xbf" + SCALE.replace("\n", "\r\n").encode())
    call(tolk_opt, "t.tmp", "-o", "t.tmp")
    assert Path("t.tmp").read_text() == call(tolk_opt, "in.mlir") and sorted(os.listdir()) == [
        "in.mlir",
        "t.tmp",
    ]


def test_a_dash_is_stdin_and_stdout(call, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SCALE.encode())))
    assert "tolk.gather" in call(tolk_opt, "-", "-o", "-")


def test_pass_lists_add_up_and_dumps_stay_out_of_stdout(capsys):
    arguments = [
        "in.mlir",
        "-p",
        "cse, dce",
        "-p",
        "tolk-simplify",
        "--time-passes",
        "--print-ir-after-all",
    ]
    assert tolk_opt([*arguments, "--emit", "kernel", "--set", "DEBUG=5"]) == 0
    out, err = capsys.readouterr()
    assert "//" not in out and all(f"after {name}\n" in err for name in ("cse", "dce", "tolk-simplify"))


@pytest.mark.parametrize("target", ["host", "aarch64"])
def test_the_dumped_pipeline_reproduces_the_compilation(call, target):
    chosen = ["--set", "NOOPT=1", "--set", "DMC=1", "--target", target]
    pipeline = call(tolk_opt, "--dump-pipeline", *chosen)
    assert call(tolk_opt, "in.mlir", "-p", pipeline) == call(tolk_opt, "in.mlir", "--emit", "llvm", *chosen)


@pytest.mark.parametrize("style", [[], ["--print-op-generic"], ["--print-debuginfo"]])
def test_each_stage_leads_on_to_the_same_assembly(call, style):
    Path("stage").write_text(SCALE)
    for stage in ("graph", "kernel", "tile", "llvm"):
        call(tolk_opt, "stage", "--emit", stage, "-o", "stage", *style)
    assert call(tolk_opt, "stage", "--emit", "asm") == call(tolk_opt, "in.mlir", "--emit", "asm")
    assert "comes after tile" in call(tolk_opt, "stage", "--emit", "tile", fails=True)


@pytest.mark.parametrize("tool", [tolk_opt, tolk_run])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%rows, %rows", "%rows, %x", "in.mlir:3:8: error: 'tolk.add' op"),
        ("%rows, %rows", "%rows %rows", "in.mlir:3:23: error: "),
        ("%rows, %rows", "%rows, %nope", "in.mlir:3:"),
        ("tolk.add %rows, %rows : f32[4, 3]", '"tolk.add"() : () -> i32', "in.mlir:3:3: error: "),
        ("tolk.add", "\0", "in.mlir:3:8: error: "),
    ],
)
def test_an_error_shows_its_line_and_touches_no_output(call, tool, old, new, message):
    text = SCALE.replace(old, new)
    Path("in.mlir").write_text(text)
    Path("out").write_text("kept")
    first, line, caret = call(tool, "in.mlir", "-o", "out", fails=True).splitlines()
    assert first.startswith(message) and line == text.splitlines()[2] and caret.strip() == "^"
    assert Path("out").read_text() == "kept"


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        (tolk_opt, "missing.mlir", "cannot read missing.mlir"),
        (tolk_opt, ".", "cannot read ."),
        (tolk_opt, "x.npy", "not UTF-8"),
        (tolk_opt, "in.mlir -o no/such/folder", "cannot write"),
        (tolk_opt, "in.mlir -p tolk-simplfy", "did you mean tolk-simplify"),
        (tolk_opt, "in.mlir --set NOOPT=true", "NOOPT='true': expected a switch"),
        (tolk_opt, "in.mlir --set NOPT=1", "did you mean NOOPT"),
        (tolk_opt, "in.mlir --set NOOPT", "NAME=VALUE"),
        (tolk_opt, "in.mlir -o folder/", "cannot write folder/"),
        (tolk_opt, "in.mlir --size n=3", "for importing a model"),
        (tolk_opt, "in.mlir --manifest m.toml", "--manifest edits the default pipeline"),
        (tolk_opt, "in.mlir --manifest m.toml --export f.tolk", "m.toml"),
        (tolk_run, "f.tolk", "run it with tk.load"),
        (tolk_run, "in.mlir --bisect -o y.npy", "neither --output"),
        (tolk_run, "in.mlir --device tpu", "unknown device"),
        (tolk_run, "in.mlir --input y=x.npy", "no input 'y'; the program has x, at"),
        (tolk_run, "in.mlir --input x=in.mlir", "cannot read in.mlir"),
        (tolk_run, "in.mlir --input at=x.npy", "must have dtype int64"),
        (tolk_run, "in.mlir --input x=x.npy --size n=9", "gives 5"),
        (tolk_run, "in.mlir --size n=-1", "whole number"),
        (tolk_run, "in.mlir --size n=0", "out of bounds"),
    ],
)
def test_a_mistake_is_one_line(call, tool, arguments, message):
    np.save("x.npy", np.ones((5, 3), np.float32))
    (line,) = call(tool, *arguments.split(), fails=True).splitlines()
    assert line.startswith("tolk-") and message in line


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        (tolk_opt, "--trace in.mlir", "takes the name of a .json file"),
        (tolk_opt, "--report in.mlir", "takes the name of a .html file"),
        (tolk_opt, "-o in.mlir", "stdin is empty"),
        (tolk_opt, "in.mlir --emit asm -o ./in.mlir", "which is an input"),
        (tolk_opt, "in.mlir --elide-constants -o in.mlir", "which is an input"),
        (tolk_opt, "in.mlir --precision * -o in.mlir", "which is an input"),
        (tolk_opt, "in.mlir --reproducer in.mlir", "which is an input"),
        (tolk_opt, "m.onnx -o m.onnx", "which is an input"),
        (tolk_opt, "in.mlir -o t.json --trace t.json", "which is the output of -o"),
        (tolk_opt, "in.mlir --export mine.o", "mine.h, which is not one of ours"),
        (tolk_run, "in.mlir -o in.mlir", "which is an input"),
    ],
)
def test_a_slip_loses_no_file(call, monkeypatch, tool, arguments, message):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    Path("m.onnx").write_text("mine"), Path("mine.h").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in call(tool, *arguments.split(), fails=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_export_replaces_its_own_header(call):
    for target in ("x86-64", "aarch64"):
        call(tolk_opt, "in.mlir", "--export", "f.o", "--target", target)
    assert "aarch64" in Path("f.h").read_text()


def with_weights(value):
    constant = f'tolk.dense "0x{np.full(512, value, np.float32).tobytes().hex()}" : f32[512]'
    Path("w.mlir").write_text(f"tolk.func @f() {{\n%w = {constant}\ntolk.return %w\n}}")
    return "w.mlir"


def test_weights_replace_only_those_of_the_text_that_is_replaced(call):
    theirs = [Path("model.safetensors"), Path("weights.safetensors")]
    for path in theirs:
        safetensors.numpy.save_file({"w": np.zeros(3)}, path)
    call(tolk_opt, with_weights(1), "-o", "model", "-p", "cse", "--print-ir-after-all", "--print-ir-dir", ".")
    assert [safetensors.numpy.load_file(path)["w"].size for path in theirs] == [3, 3]
    for value in (2, 3):
        call(tolk_opt, with_weights(value), "-o", "a.mlir")
    assert len(list(Path().glob("a.*"))) == 2
    os.rename("a.mlir", "kept.mlir")
    call(tolk_opt, with_weights(4), "-o", "a.mlir")
    texts = ("model", "01-after-cse.mlir", "kept.mlir", "a.mlir")
    assert [tk.compile(text)()[0] for text in texts] == [1, 1, 3, 4]


def test_files_that_belong_together_are_replaced_together():
    with pytest.raises(OSError, match="absent/b"):
        replace_files({"in.mlir": b"new", "absent/b": b"new"})
    assert os.listdir() == ["in.mlir"] and Path("in.mlir").read_text() == SCALE


@pytest.mark.parametrize("dtype", ["bf16", "e4m3", "e5m2"])
def test_an_output_of_a_narrow_float_is_an_input_again(call, dtype):
    text = "tolk.func @f(%x: T[4]) {\n%y = tolk.neg %x : T[4]\ntolk.return %y }"
    Path("n.mlir").write_text(text.replace("T", dtype))
    first = call(tolk_run, "n.mlir", "-o", "y.npy")
    again = [call(tolk_run, "n.mlir", "--input", "x=y.npy", "-o", "y.npy") for _ in range(2)]
    assert again[0] != first == again[1]


def test_what_a_plugin_prints_stays_out_of_stdout(call):
    Path("chatty.py").write_text("print('hello')")
    assert call(tolk_opt, "in.mlir", "--load", "chatty.py") == call(tolk_opt, "in.mlir")


@pytest.mark.parametrize(("redirection", "status"), [(">/dev/full", 1), ("-o out.mlir >&- <&-", 0)])
def test_a_full_or_closed_stream_gives_no_traceback(redirection, status):
    line = f"{Path(sysconfig.get_path('scripts'), 'tolk-opt')} in.mlir {redirection}"
    done = subprocess.run(["env", "-u", "PYTHONUNBUFFERED", "sh", "-c", line], capture_output=True, text=True)
    assert done.returncode == status
    assert done.stderr == "tolk-opt: error: [Errno 28] No space left on device\n" * status


def test_deep_nesting_is_an_error_and_no_crash(call):
    Path("in.mlir").write_text("builtin.module {" * 2000 + "}" * 2000)
    assert "may nest at most" in call(tolk_opt, "in.mlir", fails=True)


@pytest.mark.parametrize(
    ("old", "new", "messages"),
    [
        ("%rows : f32[4, 3]", "%rows : f32[4, 3] // expected-error {{shape}}", ["was not produced"]),
        ("%rows : f32[4, 3]", "%x : f32[4, 3]", ["unexpected error"]),
        (
            "%rows : f32[4, 3]",
            "%x : f32[4, 3] // expected-error @+1 {{shape}}",
            ["unexpected", "not produced"],
        ),
        ("%rows : f32[4, 3]", "%rows : f32[4, 3] // expected-error shape", ["and then {{text}}"]),
    ],
)
def test_expectations_can_fail(call, old, new, messages):
    Path("in.mlir").write_text(SCALE.replace(old, new))
    printed = call(tolk_opt, "in.mlir", "--verify-diagnostics", fails=True)
    assert all(message in printed for message in messages)


def test_listings(call):
    passes = call(tolk_opt, "--list-passes")
    assert all(name in passes for name in (*PASSES, "canonicalize"))
    rows = [line.split()[:4] for line in call(tolk_opt, "--list-settings", "--set", "TC=2").splitlines()]
    assert ["TC", "2", "--set", "output"] in rows and ["CCACHE", "1", "default", "process"] in rows


def test_the_cache_can_be_seen_and_cleared(call, monkeypatch):
    monkeypatch.setenv("CACHEDB", "cache")
    monkeypatch.setattr("tolk_mlir.cache.table.sources_are_current", lambda: True)
    Path("in.mlir").write_text(SCALE.replace("@scale", "@seen_nowhere_else"))
    call(tolk_run, "in.mlir")
    assert "programs: 1 entries" in call(tolk_opt, "--cache-info")
    call(tolk_opt, "--clear-cache")
    assert "total: 0 entries" in call(tolk_opt, "--cache-info")


def test_a_malformed_variable_is_one_line():
    tool = Path(sysconfig.get_path("scripts"), "tolk-opt")
    done = subprocess.run(
        [tool, "in.mlir"], env={**os.environ, "NOOPT": "yes"}, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.startswith("tolk-opt: error: NOOPT='yes': expected")
    assert done.stderr.count("\n") == 1


def test_run_takes_inputs_and_writes_outputs(call):
    x, at = np.arange(15, dtype=np.float32).reshape(5, 3), np.array([4, 0, -1, 2])
    np.save("x.npy", x)
    np.save("at.npy", at)
    for file in ("y.npy", "y.npz"):
        call(tolk_run, "in.mlir", "--input", "x=x.npy", "--input", "at=at.npy", "--output", file)
    np.testing.assert_array_equal([np.load("y.npy"), np.load("y.npz")["result0"]], [2 * x[at]] * 2)


def test_random_inputs_follow_the_seed_and_index_in_range(call):
    runs = [call(tolk_run, "in.mlir", "--size", "n=2", "--seed", seed) for seed in "001"]
    assert runs[0] == runs[1] != runs[2]


def test_run_checks_and_times(call):
    printed = call(tolk_run, "in.mlir", "--check", "--bench")
    assert "check passed" in printed and printed.count("GB/s") == 2


def test_a_check_finds_a_wrong_edit(call):
    tile = call(tolk_opt, "in.mlir", "--emit", "tile")
    Path("tile.mlir").write_text(tile)
    assert "check passed" in call(tolk_run, "tile.mlir", "--against", "in.mlir")
    Path("tile.mlir").write_text(tile.replace("apply add", "apply mul"))
    assert "check failed" in call(tolk_run, "tile.mlir", "--against", "in.mlir", "-o", "y.npy", fails=True)
    assert not Path("y.npy").exists()
