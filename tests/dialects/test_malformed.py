"""Malformed IR gets a located diagnostic, and IR that verifies never makes the compiler crash."""

import random
import re
from pathlib import Path

import pytest

from tolk_mlir import driver
from tolk_mlir.driver.stages import passes_to, run_passes
from tolk_mlir.driver.text import parse_module, print_module
from tolk_mlir.driver.verify import verify
from tolk_mlir.outcome import CauseAt

SAMPLES = {
    path.stem: re.sub(r"//.*\n", "", path.read_text())
    for path in (Path(__file__).parents[2] / "test/filecheck/dialects").glob("*.mlir")
}
TOKEN = re.compile(r'"[^"\n]*"|[%@]?[\w.]+|\S')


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


def mutated(text, seed):
    """`text` with one token dropped, or replaced by another of the text that most often looks like it."""
    chooser, tokens = random.Random(seed), list(TOKEN.finditer(text))
    old = chooser.choice([token for token in tokens if token[0][-1].isalnum() or chooser.random() < 0.1])

    def look(word):
        return word[0].isdigit(), word[0] in "%@", "." in word, word[0].isalpha(), len(word) < 3

    alike = [token[0] for token in tokens if look(token[0]) == look(old[0])]
    new = chooser.choice(alike if chooser.random() < 0.9 else ["", "0", "-1", "none", "99999999999999999999"])
    return text[: old.start()] + new + text[old.end() :]


@pytest.mark.parametrize("dialect", ["tolk", "kernel", "tile"])
@pytest.mark.parametrize("generic", [False, True])
def test_a_mutated_module_compiles_or_is_refused(dialect, generic, seeds=range(40)):
    text = print_module(load(SAMPLES[dialect]), generic=generic)
    for seed in seeds:
        try:
            module = load(mutated(text, seed))
        except CauseAt as error:
            assert error.location and "is malformed" not in str(error), seed
            continue
        assert load(print_module(module)).is_structurally_equivalent(module), seed
        try:
            stage = "kernel" if dialect == "tolk" else "llvm"
            run_passes(module, passes_to(module, driver.default_pipeline("x86-64-v3"), stage))
        except CauseAt as error:
            assert "(after " not in str(error), seed
