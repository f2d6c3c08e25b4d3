import ctypes
import dataclasses
import hashlib
import json
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import normal
from tool_support import EXAMPLES, command, program, write

import tolk_mlir as tk
from tolk_mlir import interpreter
from tolk_mlir.artifact import saved, serial, support
from tolk_mlir.outcome import TolkError
from tolk_mlir.runtime import get_device
from tolk_mlir.tools import tolk_opt

SOFTMAX = EXAMPLES / "softmax.mlir"

LAYER = """tolk.func @free(%x: f32[n, 96], %at: i64[m], %total: f32[96]) requires (n >= 1 else "no rows") {
  %w = tolk.dense "0xWEIGHTS" : f32[96, 96]
  %p = tolk.contract %x, %w as (i, k), (k, j) -> (i, j) : f32[n, 96]
  %t = tolk.tanh %p : f32[n, 96]
  %sorted, %order = tolk.sort %t : f32[n, 96], i64[n, 96]
  %rows = tolk.gather %sorted[%at] : f32[m, 96]
  %sum = tolk.reduce add %t over [0] : f32[96]
  %new = tolk.add %total, %sum : f32[96]
  tolk.update %total = %new
  tolk.return %rows, %t
}
""".replace("WEIGHTS", (normal(96, 96) / 10).tobytes().hex())

CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include "layer.h"
#include "other.h"

enum { N = 700, M = 3 };
static struct { float x[N * 96]; int64_t at[M]; float total[96], rows[M * 96], t[N * 96]; } data;

int main(void) {
    FILE *file = fopen("data.bin", "r+b");
    if (fread(&data, sizeof data, 1, file) != 1) return 10;
    layer_set_threads(3);
    other_set_threads(1);
    int status = layer_run(data.x, data.at, data.total, data.rows, data.t, N, M);
    rewind(file);
    fwrite(&data, sizeof data, 1, file);
    return status;
}
"""


def test_a_saved_program_runs_without_the_compiler():
    tk.export(LAYER, "layer.tolk")
    script = """
import sys
sys.modules["xdsl"] = None
import numpy as np, tolk_mlir as tk
arrays = dict(np.load("in.npz"))
np.savez("out.npz", *tk.load("layer.tolk")(*arrays.values()), arrays["total"])
assert not [name for name in sys.modules if name.startswith(("tolk_mlir.passes", "tolk_mlir.lowering"))]
"""
    x, at, total = normal(5, 96), np.array([4, 0]), normal(96)
    np.savez("in.npz", x=x, at=at, total=total)
    command(sys.executable, "-c", script)
    for got, wanted in zip(
        np.load("out.npz").values(), [*tk.compile(LAYER)(x, at, total), total], strict=True
    ):
        np.testing.assert_array_equal(got, wanted)


def test_a_lowered_function_and_a_gpu_program_are_saved(tool):
    x = normal(3, 1000)
    tk.export(tk.jit(lambda x: x * 2, dynamic={"x": {0: "n"}}).lower(x[:2]), "double.tolk")
    np.testing.assert_array_equal(tk.load("double.tolk")(x), x * 2)
    tool(tolk_opt, SOFTMAX, "--target", "sm_80", "--export", "gpu.tolk")
    assert interpreter.check(tk.compile(SOFTMAX).module, tk.load("gpu.tolk", "sim:sm_80"), [x]).ok
    with pytest.raises(TolkError, match="cannot run code compiled for sm_80"):
        tk.load("gpu.tolk", "cpu")
    with pytest.raises(TolkError, match="must have dtype float32"):
        tk.load("double.tolk")(x.astype(np.float64))


def test_a_cpu_that_lacks_a_feature_refuses_it(monkeypatch):
    tk.export(SOFTMAX, "host.tolk")
    device = get_device("cpu")
    lost = min(device.target.features)
    monkeypatch.setattr(
        device, "target", dataclasses.replace(device.target, features=device.target.features - {lost})
    )
    with pytest.raises(TolkError, match=f"as it lacks {lost}$"):
        tk.load("host.tolk")


def test_another_version_and_any_damage_are_refused(monkeypatch):
    tk.export(LAYER, "layer.tolk")
    whole = Path("layer.tolk").read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (200, len(whole) - 2000))
    for content in (b"", whole[: len(whole) // 2], *flipped):
        Path("bad.tolk").write_bytes(content)
        with pytest.raises(TolkError, match="not a saved program, or is damaged"):
            tk.load("bad.tolk")
    with zipfile.ZipFile("bad.tolk", "w") as archive:
        archive.writestr("program.json", json.dumps({"version": saved.FORMAT_VERSION, "program": {"os": {}}}))
    with pytest.raises(TolkError, match="not a saved program"):
        tk.load("bad.tolk")
    monkeypatch.setattr(saved, "FORMAT_VERSION", saved.FORMAT_VERSION + 1)
    with pytest.raises(TolkError, match=r"has format version \d+, not \d+: export it again"):
        tk.load("layer.tolk")


def test_the_version_follows_the_records():
    fields = [
        (name, [field.name for field in dataclasses.fields(kind)])
        for name, kind in serial._TYPES.items()
        if dataclasses.is_dataclass(kind)
    ]
    fields += [
        (kind.__name__, list(kind.__members__)) for kind in (support.Call, support.Array, support.Step)
    ]
    digest = hashlib.sha256(repr(sorted(fields)).encode()).hexdigest()[:12]
    assert (saved.FORMAT_VERSION, digest) == (1, "b18ae45efd4c"), "raise FORMAT_VERSION, and note both here"


def test_a_c_program_calls_an_exported_softmax(tool):
    compiler = program("cc")
    tool(tolk_opt, SOFTMAX, "--export", "libsoftmax.so")
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    command(
        compiler, *strict, EXAMPLES / "softmax.c", "-I.", "-L.", "-lsoftmax", "-Wl,-rpath,.", "-o", "main"
    )
    weights = np.exp(np.arange(1000) / 100)
    assert float(command("./main").split()[-1]) == pytest.approx(weights[-1] / weights.sum(), rel=1e-5)


@pytest.mark.parametrize("target", ["host", "aarch64"])
def test_two_objects_link_into_one_program_that_is_right(target):
    compiler = program("cc" if target == "host" else "aarch64-linux-gnu-gcc")
    emulator = [] if target == "host" else [program("qemu-aarch64")]
    tk.export(LAYER, "layer.o", target=target)
    tk.export(SOFTMAX, "other.o", target=target)
    command(compiler, write("main.c", CALLER), "layer.o", "other.o", "-static", "-pthread", "-o", "main")
    arrays = [normal(700, 96), np.array([699, -1, 5]), normal(96, seed=1)]
    shapes = [
        ("x", "f4", (700, 96)),
        ("at", "i8", 3),
        ("total", "f4", 96),
        ("rows", "f4", (3, 96)),
        ("t", "f4", (700, 96)),
    ]
    np.array((*arrays, np.nan, np.nan), shapes).tofile("data.bin")
    command(*emulator, "./main")
    data = np.fromfile("data.bin", shapes)[0]
    expectation = interpreter.expect(tk.compile(LAYER).module, arrays)
    verdict = expectation.judge([data["rows"], data["t"]], [data["x"], data["at"], data["total"]])
    assert verdict.ok, str(verdict)


def test_a_library_gives_the_same_bits_at_any_size_alignment_and_thread_count():
    program("cc")
    lowered = tk.compile(LAYER)
    tk.export(lowered, "liblayer.so")
    library = ctypes.CDLL("./liblayer.so")
    library.layer_run.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int64] * 2
    library.layer_set_threads.argtypes = [ctypes.c_int64]

    def call(rows, at, shift=0):
        room = np.empty(rows * 96 + 32, np.float32)
        start = -room.ctypes.data % 64 // 4 + shift
        inputs = [normal(rows, 96), np.array(at, np.int64), normal(96)]
        outputs = [np.empty((len(at), 96), np.float32), room[start : start + rows * 96].reshape(rows, 96)]
        status = library.layer_run(*(array.ctypes.data for array in inputs + outputs), rows, len(at))
        if status == 0:
            total = normal(96)
            for got, wanted in zip([*outputs, inputs[2]], [*lowered(*inputs[:2], total), total], strict=True):
                np.testing.assert_array_equal(got, wanted)
        return status

    for threads in (0, 1, 5):
        library.layer_set_threads(threads)
        assert [call(1, []), call(900, [3, 899], shift=1), call(7, [6])] == [0, 0, 0]
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda rows: call(rows, [0], rows % 2), range(300, 320)))
    assert (call(3, [3]), call(0, []), library.layer_run(*[None] * 5, 1, -1)) == (1, 2, 2)


def test_the_header_is_c_whatever_the_names():
    text = 'tolk.func @"*/ x"(%int: f16[2], %a.b: bool[2], %a_b: u8[2]) {\ntolk.return %int }'
    tk.export(text, "2 odd*.o")
    command(program("cc"), "-fsyntax-only", "-Wall", "-Werror", "2 odd*.h")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--export out.txt", "ends in one of .tolk, .o, .so"),
        ("--export absent/out.o", "cannot write absent/out.o"),
        ("--export out.o --target sm_80", "has no C interface"),
        ("--export out.so --set CC=./absent", "CC=./absent cannot link"),
        ("--export out.so --set CC=false", "CC=false cannot link"),
    ],
)
def test_refusals(tool, arguments, message):
    assert message in tool(tolk_opt, SOFTMAX, *arguments.split(), status=1)[1]
    assert not list(Path().iterdir())
