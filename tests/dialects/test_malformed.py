"""Malformed IR gets a located diagnostic."""

import re
from pathlib import Path

import pytest

from tolk_mlir.driver.text import parse_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.outcome import CauseAt

SAMPLES = {
    path.stem: re.sub(r"//.*\n", "", path.read_text())
    for path in (Path(__file__).parents[2] / "test/filecheck/dialects").glob("*.mlir")
}


def load(text):
    module = parse_module(text, "sample.mlir")
    verify(module)
    return module


@pytest.mark.parametrize(
    ("dialect", "old", "new", "message"),
    [
        ("tolk", "%x : f32[n, 4, 16]", "%x : f32[n, 4, 15]", "differ in size"),
        ("tolk", "to [1, 0, 2]", "to [1, 1, 2]", "each axis once"),
        ("tolk", "%x : f32[2, n, 64]", "%x : f32[2, n, 32]", "does not broadcast"),
        ("tolk", "by [-1, 2]", "by [-1, 0]", "step cannot be zero"),
        ("tolk", "from [n - 1, 1]", "from [n - 1, 2]", "has 64 elements"),
        ("tolk", "along 0", "along 2", "has no axis 2"),
        ("tolk", "n - d0 - 1", "m - d0", "no argument has a dimension named 'm'"),
        ("tolk", '"0x01FF"', '"0x01"', "bytes do not make"),
        ("tolk", "reduce max", "reduce xor", "xor does not take f32"),
        ("tolk", "-> (i, j) : f32[n, 8]", "-> (i, j) : f16[n, 8]", "cannot be summed in f16"),
        ("tolk", "%narrow : u16", "%narrow : u32", "cannot give u32"),
        ("tolk", "update %state", "update %kept", "only an argument"),
        ("tolk", '"0x01FF"', '"0x01FF' + "0" * 80, "closing string"),
        ("kernel", "%x, %table, %sums", "%x, %sums", "takes 3 buffers"),
        ("kernel", "launch @running", "launch @walking", "no kernel @walking"),
        ("kernel", "kernel.return %y", "kernel.return %sums", "its own allocation"),
        ("kernel", "%ratio to %sums", "%ratio to %x", "cannot be written"),
        ("kernel", "(p < n) using", "(p < m) using", "'m'"),
        ("kernel", "%top : f32<i>", "%top : f32<j>", "the result is f32<i>"),
        ("kernel", "yield %next", "yield %row", "the same types"),
        ("tile", "vector 8]", "vector 6]", "not a power of two"),
        ("tile", "from 0 to 4", "from 0 to t", "cannot vary"),
        ("tile", "scratch f32[16]", "scratch f32[g]", "same in every task"),
        ("tile", "%scratch[t]", "%scratch[k]", "out of scope"),
        ("tile", "hint streaming", "hint quick", "no such hint"),
    ],
)
def test_diagnostic(dialect, old, new, message):
    assert SAMPLES[dialect].count(old) == 1
    with pytest.raises(CauseAt, match=re.escape(message)) as caught:
        load(SAMPLES[dialect].replace(old, new))
    assert caught.value.location.file == "sample.mlir"
