import re
import sys
from pathlib import Path

import numpy as np
import pytest
from tool_support import EXAMPLES, HALVES, PLANTED, write

import tolk_mlir as tk
from tolk_mlir.driver.text import parse_module, print_module
from tolk_mlir.tools import bisection, tolk_opt, tolk_reduce, tolk_run
from tolk_mlir.tools.shrinking import shrink, size_of

AFTER = {"graph": "tolk-simplify", "kernel": "kernel-plan-memory", "tile": "kernel-to-tile"}


def long_graph():
    """Over 200 ops in 20 kernels, of which one subtracts."""
    lines, last = [], "%x"
    for block in range(20):
        for step, name in enumerate(
            ["add", "mul", "tanh", "max", "neg", "add", "sin", "min", "abs", "materialize"]
        ):
            name = "sub" if (block, step) == (13, 5) else name
            second = ", %y" * (name in ("add", "mul", "max", "min", "sub"))
            lines.append(f"%b{block}s{step} = tolk.{name} {last}{second} : f32[n, 8]")
            last = f"%b{block}s{step}"
        if block == 13:
            lines.append(f"%total = tolk.reduce add {last} over [1] : f32[n]")
    body = "\n".join(lines)
    return f"tolk.func @long(%x: f32[n, 8], %y: f32[n, 8]) {{\n{body}\ntolk.return {last}, %total\n}}\n"


def planted(stage):
    return ["--load", write("planted.py", PLANTED), "--insert-after", f"{AFTER[stage]}=swap-sub"]


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80"])
@pytest.mark.parametrize("stage", AFTER)
def test_bisection_names_the_pass_and_the_kernel(tool, stage, device):
    write("in.mlir", long_graph())
    out, errors = tool(tolk_run, "in.mlir", "--bisect", "--device", device, *planted(stage), status=1)
    assert re.search(rf"swap-sub +{stage} +WRONG, interpreted", out.splitlines()[-1])
    assert re.search(
        r"in.mlir:1[34]\d:\d+: error: swap-sub changes the results, first .*in kernel @long_b13s8:", errors
    )
    assert ("first at %b13s5" in errors) == (stage == "graph")


def test_a_large_program_is_compiled_and_still_bisected(tool, monkeypatch):
    monkeypatch.setattr(bisection, "MOST_STEPS", 0)
    out, errors = tool(tolk_run, write("in.mlir", HALVES), "--bisect", *planted("tile"), status=1)
    assert "WRONG, compiled" in out and "swap-sub changes the results, first in kernel @halves_y:" in errors


@pytest.mark.parametrize(
    ("old", "new", "replaced", "kernel"),
    [
        ("tolk-fuse", "swap-sub,tolk-fuse", "class Both(FusePass)", "halves_y"),
        ("tile-to-llvm", "swap-sub,tile-to-llvm", "class Both(TileToLLVMPass)", "halves_y"),
    ],
)
def test_a_wrong_conversion_is_traced_to_its_kernel(tool, old, new, replaced, kernel):
    plugin = f"""{PLANTED}
from tolk_mlir.lowering.tile_to_llvm import TileToLLVMPass
from tolk_mlir.passes.fusion.fuse import FusePass

@dataclass(frozen=True)
{replaced}:
    name = "both"

    def apply(self, ctx, module):
        SwapSub().apply(ctx, module)
        super().apply(ctx, module)
"""
    options = ["--load", write("both.py", plugin), "--replace", f"{old}=both"]
    _, errors = tool(tolk_run, write("in.mlir", HALVES), "--bisect", *options, status=1)
    assert f"both changes the results, first in kernel @{kernel}:" in errors


def test_one_wrong_bit_is_found_where_the_graph_allows_none(tool):
    options = ["--load", EXAMPLES / "multiply_by_reciprocal.py", "--insert-before"]
    write("in.mlir", HALVES)
    _, errors = tool(tolk_run, "in.mlir", "--bisect", *options, "tolk-fuse=multiply-by-reciprocal", status=1)
    assert "in.mlir:3:" in errors and "first at %third in kernel @halves_" in errors
    out, _ = tool(tolk_run, "in.mlir", "--bisect", *options, "tolk-fuse=multiply-by-reciprocal{exact=true}")
    assert "no pass changes the results" in out and "WRONG" not in out


def test_a_wrong_pass_is_found_in_a_model_too_deep_for_the_bounds(tool):
    def deep(x, w):
        for _ in range(12):
            x = x @ w
            x = np.tanh((x - x.mean(-1, keepdims=True)) / np.sqrt((x * x).mean(-1, keepdims=True)) + 0.5)
        return x

    write("deep.mlir", tk.jit(deep).lower(np.ones((4, 64), "f4"), np.ones((64, 64), "f4")).text("graph"))
    assert "too wide to tell" in tool(tolk_run, "deep.mlir", "--check", *planted("graph"))[0]
    assert "swap-sub changes" in tool(tolk_run, "deep.mlir", "--bisect", *planted("graph"), status=1)[1]


def test_kernel_ir_is_bisected_against_itself_or_its_graph(tool):
    tool(tolk_opt, write("in.mlir", HALVES), "--emit", "kernel", "-o", "kernel.mlir")
    assert "swap-sub changes" in tool(tolk_run, "kernel.mlir", "--bisect", *planted("kernel"), status=1)[1]
    write("kernel.mlir", Path("kernel.mlir").read_text().replace("apply sub", "apply add"))
    assert (
        "the input is wrong" in tool(tolk_run, "kernel.mlir", "--bisect", "--against", "in.mlir", status=1)[1]
    )


@pytest.mark.parametrize("stage", AFTER)
def test_a_long_input_shrinks_to_the_op_that_a_pass_gets_wrong(capsys, stage):
    def fails(module):
        tolk_run([write("try.mlir", print_module(module)), "--check", "--size", "n=2", *planted(stage)])
        return "the check failed" in capsys.readouterr().err

    module = parse_module(long_graph())
    assert size_of(module) > 200 and fails(module)
    small = shrink(module, fails)
    assert size_of(small) == 1 and "tolk.sub" in print_module(small)


def test_kernel_ir_shrinks_too():
    module = tk.compile(long_graph()).at("kernel")
    small = print_module(shrink(module, lambda module: "apply sub" in print_module(module)))
    assert small.count("kernel.launch") == 1 and small.count("kernel.apply") == 1
    assert tk.compile(small).kernels


def test_the_command_must_fail_in_the_same_way(tool):
    script = """
import sys
text = open(sys.argv[1]).read()
sys.exit("error: has a sub" if "tolk.sub" in text and "tolk.tanh" in text else "error: something else")
"""
    write("in.mlir", long_graph())
    _, progress = tool(
        tolk_reduce, "in.mlir", "-o", "out.mlir", "--", sys.executable, "-S", write("s.py", script)
    )
    assert progress.startswith("201 ops: the command exits with status 1 and says: has a sub")
    assert re.findall(r"= tolk\.(\w+)", Path("out.mlir").read_text()) in (["tanh", "sub"], ["sub", "tanh"])


def test_a_hang_is_a_failure_too(tool):
    script = "grep -q tolk.div {} && sleep 60"
    out, _ = tool(tolk_reduce, write("in.mlir", HALVES), "--timeout", "0.5", "--", "sh", "-c", script)
    assert re.findall(r"= tolk\.(\w+)", out) == ["div"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give the command"),
        ("-- true", "does not fail on the input"),
        ("-o in.mlir -- false", "fails in the same way on an empty module"),
        ("--load p.py -o p.py -- false", "-o would replace p.py"),
        ("--match x -- false", "does not print"),
        ("--match ( -- false", "no regular expression"),
        ("-- ./absent", "cannot run ./absent"),
    ],
)
def test_what_reduction_refuses(tool, arguments, message):
    assert message in tool(tolk_reduce, write("in.mlir", HALVES), *arguments.split(), status=1)[1]
