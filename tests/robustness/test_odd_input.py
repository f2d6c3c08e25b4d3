"""Files as people save them, odd names, and damaged or hand-written input of each of our formats."""

import io
import json
import os
import zipfile

import numpy as np
import pytest

import tolk_mlir as tk
from tolk_mlir.artifact.saved import pack
from tolk_mlir.outcome import InvalidProgram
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


def test_a_saved_program_with_a_field_of_the_wrong_type(tmp_path):
    head = json.loads(zipfile.ZipFile(io.BytesIO(pack(tk.compile(DOUBLE).program))).read("program.json"))
    head["program"]["Program"]["arena"] = "0"
    with zipfile.ZipFile(tmp_path / "saved", "w") as archive:
        archive.writestr("program.json", json.dumps(head))
    with pytest.raises(InvalidProgram, match="the arena of a Program has the wrong type"):
        tk.load(tmp_path / "saved")
