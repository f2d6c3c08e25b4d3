import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from xdsl.passes import ModulePass

import tolk_mlir as tk
from tolk_mlir import settings
from tolk_mlir.cache import identity, table
from tolk_mlir.dialects.attributes import ScalarAttr
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.driver.compilation import NotCached
from tolk_mlir.driver.text import print_module
from tolk_mlir.support import remarks

ADD = """
tolk.func @add(%x: f32[n]) {
  %c = tolk.constant 0.0 : f32[n]
  %y = tolk.add %x, %c : f32[n]
  tolk.return %y
}
"""
X = np.float32([-0.0, 1])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEDB", str(tmp_path / "cache"))
    # The tests must pass while someone edits the tree.
    monkeypatch.setattr(identity, "_unchanged", lambda files: True)
    forget()
    return tmp_path / "cache"


def forget():
    table.PROGRAMS.forget()
    table.GRAPHS.forget()


def is_cached(source, **options):
    try:
        with settings.context(ASSERT_COMPILE=True):
            tk.compile(source, **options)
    except NotCached:
        return False
    return True


def tables(folder):
    return sorted(path.name.partition("-")[0] for path in folder.glob("*-*"))


def start(code, *arguments, **variables):
    command = [sys.executable, "-B", "-c", code, *arguments]
    return subprocess.Popen(command, env={**os.environ, **variables}, stdout=subprocess.PIPE, text=True)


def output(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    return printed


def test_a_program_comes_back_from_disk_whole():
    assert not is_cached(ADD)
    first = tk.compile(ADD)
    forget()
    assert is_cached("\n\n" + ADD) and tk.compile(ADD).program == first.program


def test_constants_are_keyed_by_their_bits():
    signs = [np.signbit(tk.compile(ADD.replace("0.0", zero))(X)[0]) for zero in ("0.0", "-0.0", "0.0")]
    assert signs == [False, True, False]


def test_weights_are_keyed_but_not_stored(folder):
    def adding(weights):
        constant = f'tolk.dense "0x{weights.tobytes().hex()}"'
        return ADD.replace("tolk.constant 0.0", constant).replace("[n]", f"[{weights.size}]")

    weights = np.arange(100_000, dtype=np.float32)
    tk.compile(adding(weights))
    forget()
    assert tables(folder) == ["graphs", "programs"] and is_cached(adding(weights))
    assert sum(path.stat().st_size for path in folder.iterdir()) < weights.nbytes / 8
    np.testing.assert_array_equal(tk.compile(adding(weights))(weights), 2 * weights)
    later_pass_removed = tk.default_pipeline().remove("tile-order")
    np.testing.assert_array_equal(
        tk.compile(adding(weights), pipeline=later_pass_removed)(weights), 2 * weights
    )
    weights[-1] = 0
    assert not is_cached(adding(weights))


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        ({}, ["graphs", "programs"]),
        ({"CACHELEVEL": 0}, []),
        ({"CCACHE": False}, ["graphs"]),
        ({"SCACHE": 1}, ["programs"]),
        ({"CACHESIZE": 100}, []),
    ],
)
def test_settings_say_what_goes_to_disk(folder, values, stored):
    with settings.context(values):
        tk.compile(ADD)
        assert is_cached(ADD)
    assert tables(folder) == stored


@pytest.mark.parametrize(("level", "hits"), [(0, [False, False]), (1, [True, False]), (2, [True, True])])
def test_the_fused_graph_is_reused(level, hits, capsys):
    found = []
    with settings.context(SCACHE=level, CCACHE=False, DEBUG=1):
        first = tk.compile(ADD)
        for drop in (table.PROGRAMS.forget, forget):
            drop()
            assert tk.compile(ADD).program == first.program
            found.append("fused graph was found" in capsys.readouterr().out)
    assert found == hits


@dataclass(frozen=True)
class Comment(ModulePass):
    name = "comment"
    notes: object = "note"

    def apply(self, ctx, op):
        remarks.emit(self.name, "seen", location_of(op.body.block.first_op))


def test_remarks_survive_the_cache_and_follow_the_source():
    pipeline = tk.default_pipeline().insert_before("tolk-simplify", Comment())
    assert tk.compile(ADD, pipeline=pipeline).remarks[0].location.line == 2
    assert is_cached("\n" + ADD, pipeline=pipeline)
    assert tk.compile("\n" + ADD, pipeline=pipeline).remarks[0].location.line == 3


@pytest.mark.parametrize("name", ["retune", "tolk-guard-views"])
@pytest.mark.parametrize("place", ["tolk-simplify", "kernel-plan-memory", "kernel-to-tile"])
def test_a_users_pass_is_never_skipped_whatever_it_reads(name, place, monkeypatch):
    def apply(self, ctx, module):
        for op in module.walk():
            if op.name.endswith(".constant"):
                op.properties["value"] = ScalarAttr.new(float(os.environ["TUNED"]))

    retune = type("Retune", (Comment,), {"name": name, "apply": apply})
    source, pipeline = ADD.replace("0.0", "1.0"), tk.default_pipeline().insert_before(place, retune())
    for value in (2, 3, 2):
        monkeypatch.setenv("TUNED", str(value))
        assert tk.compile(source, pipeline=pipeline)([0.0])[0] == value
    assert is_cached(source, pipeline=pipeline) == (place != "kernel-to-tile")


def test_a_required_precision_is_part_of_the_key():
    text = print_module(tk.compile(ADD.replace("0.0", "1.0")).at("kernel"), locations=True)
    tk.compile(text)
    with pytest.raises(tk.precision.PipelineError):
        tk.compile(text.replace("compute f32", "compute f64"))


@pytest.fixture
def private_copy(tmp_path):
    """Variables that make a process import a copy of our sources."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(tk.__file__).parent, tmp_path / "copy/tolk_mlir", ignore=ignored)
    return {"PYTHONPATH": str(tmp_path / "copy"), "PYTHONSAFEPATH": "1"}


def test_editing_our_sources_is_seen_even_while_a_process_runs(tmp_path, folder, private_copy):
    edited = tmp_path / "copy/tolk_mlir/lowering/builder.py"
    code = f"import sys, tolk_mlir as tk; exec(sys.argv[1]); tk.compile({ADD!r})"
    assert "compiled" in output(start(code, "", DEBUG="1", **private_copy))
    stored = tables(folder)
    edit = f"with open({str(edited)!r}, 'a') as file: file.write('# edit')"
    assert "compiled" in output(start(code, edit, DEBUG="1", **private_copy))
    assert tables(folder) == stored == ["graphs", "programs"]


def test_eight_processes_share_an_empty_cache_and_make_the_same_code(folder, private_copy):
    code = """
import hashlib, numpy as np, tolk_mlir as tk

def attention(q, k, v):
    s = q @ k.T
    e = np.exp(s - s.max(-1, keepdims=True))
    return np.sort(e / e.sum(-1, keepdims=True) @ v + q.var(0))

arrays = np.random.default_rng(0).standard_normal((3, 19, 24), np.float32)
f = tk.jit(attention)
assert np.allclose(f(*arrays), attention(*arrays), atol=1e-4)
print(hashlib.sha256(repr(f.lower(*arrays).program).encode()).hexdigest())
"""
    racers = [start(code, PYTHONHASHSEED=str(seed), **private_copy) for seed in range(8)]
    (digest,) = set(map(output, racers))
    assert tables(folder) == ["graphs", "programs"]
    assert output(start(code, ASSERT_COMPILE="1", **private_copy)) == digest
    for entry in folder.glob("*-*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert output(start(code, PYTHONHASHSEED="99", **private_copy)) == digest


def test_a_folder_that_cannot_be_made_costs_one_warning(folder):
    folder.write_text("a file")
    with pytest.warns(RuntimeWarning, match="cannot be used") as warned:
        np.testing.assert_array_equal(tk.compile(ADD)(X), X)
    assert len(warned) == 1


def test_the_digest_of_our_sources_is_remembered_only_while_they_stand(tmp_path, monkeypatch):
    source, note = tmp_path / "a.py", tmp_path / "note"
    source.write_text("x = 1")
    first = identity._remembered_digest([str(source)], note)
    with monkeypatch.context() as patch:
        patch.delattr(identity, "_digest")
        assert identity._remembered_digest([str(source)], note) == first
    before = source.stat()
    while source.stat().st_ctime_ns == before.st_ctime_ns:
        source.write_text("x = 2")
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert identity._remembered_digest([str(source)], note) != first
