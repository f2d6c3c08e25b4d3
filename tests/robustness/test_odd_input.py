"""Files as people save them, odd names, and damaged or hand-written input of each of our formats."""

import dataclasses
import io
import json
import os
import random
import re
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import tolk_mlir as tk
from tolk_mlir.artifact.saved import pack
from tolk_mlir.outcome import InvalidProgram, TolkError, public_errors
from tolk_mlir.runtime import get_device
from tolk_mlir.tools import tolk_opt, tolk_run

X = np.arange(8, dtype=np.float32).reshape(2, 4)
DOUBLE = """// Doubles, à la 倍.
tolk.func @double(%x: f32[n, 4]) {
  %y = tolk.add %x, %x : f32[n, 4]  // the work
  tolk.return %y
}
"""


@pytest.mark.parametrize(
    "text",
    [
        *(DOUBLE.replace("\n", ending) for ending in ("\r\n", "\r", " \t\n\n")),
        "\ufeff" + DOUBLE.replace("  ", "\t").rstrip(),
    ],
    ids=["crlf", "cr", "blanks", "bom"],
)
@pytest.mark.parametrize("name", ['é "x"\n.mlir', os.fsdecode(b"\xe9.mlir")], ids=["quotes", "latin1"])
def test_text_as_it_is_saved(tmp_path, text, name):
    (tmp_path / name).write_bytes(text.encode())
    assert tolk_opt([str(tmp_path / name), "--print-debuginfo", "-o", str(tmp_path / "out")]) == 0
    for path in (name, "out"):
        assert np.array_equal(tk.compile(tmp_path / path)(X), 2 * X)


def npy(array, **options):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.asfortranarray(X)), None),
        (npy(X.astype(">f4"), version=(3, 0)), None),
        (npy(X.astype(float)), "must have dtype float32"),
        (npy(X.astype(object)), "cannot read"),
        (npy(X)[:-1], "cannot read"),
        (npy(X).replace(b"}", b" "), "cannot read"),
        (npy(X).replace(b"(2, 4), }" + b" " * 14, b"(200000000000000, 4), }"), "cannot read"),
        (b"", "cannot read"),
    ],
    ids=["fortran", "swapped", "double", "pickle", "cut", "header", "huge", "empty"],
)
def test_arrays_as_they_are_saved(tmp_path, monkeypatch, capsys, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.mlir").write_text(DOUBLE)
    (tmp_path / "a=é.npy").write_bytes(content)
    assert tolk_run(["f.mlir", "--input", "x=a=é.npy", "--output", "y.npy"]) == bool(message)
    assert message in capsys.readouterr().err if message else np.array_equal(np.load("y.npy"), 2 * X)


@pytest.mark.parametrize("name", ["llvm.sqrt", r"a\22b\0A}\00", "é", "", "memset"])
def test_a_kernel_may_have_any_name(device, name):
    text = tk.compile(DOUBLE, device=device).text("kernel")
    assert np.array_equal(tk.compile(text.replace("@double_y", f'@"{name}"'), device=device)(X), 2 * X)


@pytest.mark.parametrize("symbol", ["i", "i_task", "none", "to", "x4", "lambda"])
def test_a_symbol_may_be_named_like_an_axis_or_a_keyword(symbol):
    lowered = tk.jit(lambda x: x - x.max(0), dynamic={"x": {0: symbol}}).lower(X)
    assert np.array_equal(tk.compile(lowered.text("tile"))(X), X - X.max(0))


def test_llvm_may_give_up_on_text_without_ending_this_process():
    text = tk.jit(np.sqrt, device="sim:sm_80").lower(X).text("llvm")
    assert np.array_equal(tk.compile(text, device="sim:sm_80")(X), np.sqrt(X))
    with pytest.raises(InvalidProgram, match=r"LLVM cannot compile .*Cannot select") as caught:
        tk.compile(text.replace('"llvm.sqrt"', '"llvm.sin"'), device="sim:sm_80")
    assert "llvm.func" in text.splitlines()[caught.value.location.line - 1]


def mutations(text, count):
    tokens = list(re.finditer(r"[%$]?\w+|\S", text))
    odd = ["", "0", "-1", "1e999", "9" * 20, "é", '"', "{", "[]", "null"]
    for chooser in map(random.Random, range(count)):
        old, new = chooser.choice(tokens), chooser.choice([chooser.choice(tokens)[0], chooser.choice(odd)])
        yield text[: old.start()] + new + text[old.end() :]


def count_accepted(use, texts):
    """Any error but a refusal fails the test."""
    accepted = 0
    for text in texts:
        with suppress(TolkError), public_errors():
            use(text)
            accepted += 1
    return accepted


def test_mutated_ptx():
    program = tk.jit(lambda x: x.sum(1), device="sim:sm_80").lower(X).program

    def run(ptx):
        kernel = dataclasses.replace(program.kernels[0], code=ptx.encode())
        get_device("sim:sm_80").load(dataclasses.replace(program, kernels=(kernel,)))(X)

    assert 0 < count_accepted(run, mutations(re.sub("//.*", "", program.kernels[0].code.decode()), 100)) < 100


def test_a_mutated_saved_program(tmp_path):
    program = dataclasses.replace(tk.compile(DOUBLE).program, features=())
    head = zipfile.ZipFile(io.BytesIO(pack(program))).read("program.json").decode()
    codes = re.findall(r'"bytes": "(.+?)"', head)
    outline = re.sub(r'"bytes": "(.+?)"', lambda match: f'"bytes": "CODE{codes.index(match[1])}"', head)

    def load(text):
        with zipfile.ZipFile(tmp_path / "saved", "w") as archive:
            archive.writestr("program.json", re.sub(r"CODE(\d)", lambda match: codes[int(match[1])], text))
        tk.load(tmp_path / "saved")

    wrong_type = json.loads(outline)
    wrong_type["program"]["Program"]["arena"] = "0"
    assert count_accepted(load, [outline, json.dumps(wrong_type)]) == 1
    assert count_accepted(load, mutations(outline, 300)) < 300
