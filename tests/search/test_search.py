"""The schedule search: what it keeps, what it declines, and what it survives."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import sabotage
from helpers import check, made_up_times, normal
from xdsl.passes import ModulePass

import tolk_mlir as tk
from tolk_mlir import search, settings
from tolk_mlir.artifact.report import REPORTS, SearchOutcome
from tolk_mlir.cache import table
from tolk_mlir.dialects import tile
from tolk_mlir.outcome import CauseAt, Phase, Resource, TolkError, Unsupported, UserError
from tolk_mlir.search import beam, containment
from tolk_mlir.tools import opt

DOUBLE = """
tolk.func @double(%x: f32[40, 300]) {
  %y = tolk.add %x, %x : f32[40, 300]
  tolk.return %y
}
"""


@pytest.fixture(autouse=True)
def fresh_caches_and_short_searches(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEDB", str(tmp_path / "cache"))
    monkeypatch.setattr(beam, "MOST_ROUNDS", 2)
    monkeypatch.setattr(beam, "CANDIDATES_PER_WIDTH", 7)
    for each in (table.PROGRAMS, table.SCHEDULES):
        each.forget()


@pytest.fixture
def in_the_caller():
    with settings.context(BEAM=1, PARALLEL=0), made_up_times():
        yield


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def attention(q, k, v):
    return softmax(np.where(np.tri(len(q), dtype=bool, like=q), q @ k.T, -np.inf)) @ v


def scatter(x, rows, updates):
    np.add.at(x, rows, updates)


KERNELS = {
    "softmax": (softmax, [normal(30, 200)]),
    "product": (lambda a, b: np.tanh(a @ b), [normal(40, 70), normal(70, 50)]),
    "attention": (attention, [normal(70, 16, seed=seed) for seed in range(3)]),
    "padded gather and sum": (lambda x, i: np.pad(x[i], 1).sum(1), [normal(9, 300), np.arange(7)]),
    "scatter": (scatter, [normal(9, 100), np.arange(20) % 9, normal(20, 100)]),
    "scan": (lambda x: np.cumsum(x, 1), [normal(6, 200)]),
    "scan down columns": (lambda x: np.cumsum(x, 0), [normal(200, 6)]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_no_right_candidate_is_taken_for_wrong(name, in_the_caller):
    function, inputs = KERNELS[name]
    (report,) = check(function, *inputs).reports
    assert report.outcome is SearchOutcome.SEARCHED and report.timed > 3
    assert all(key.startswith(("IllegalSchedule", "SeedEvicted")) for key in report.census), str(report)
    assert report.best_seconds <= report.default_seconds


def test_scratch_buffers_too_short_for_a_fixed_offset_are_not_run_on(in_the_caller):
    (report,) = check(lambda x: x[513] * 2, normal(600, 8), dynamic={"x": {0: "n"}}).reports
    assert report.outcome is SearchOutcome.FAILED_BEFORE and "cannot all be 512" in report.detail


def test_the_users_buffers_are_not_timed_on():
    def double(x):
        x *= 2

    x = np.arange(5000, dtype=np.float32)
    with settings.context(BEAM=2):
        tk.jit(double)(x)
    np.testing.assert_array_equal(x, 2 * np.arange(5000))
    assert not containment._WORKERS.alive


def test_crashes_hangs_and_wrong_answers_in_a_third_of_the_candidates():
    with sabotage.Saboteur() as executor, search.on(executor), settings.context(BEAM=1):
        (report,) = check(softmax, normal(64, 300)).reports
    planted, counts = executor.planted, {key: entry.count for key, entry in report.census.items()}
    assert len(planted) == 4
    assert counts["BackendRejected device wrong_result COMPILER_BUG"] == planted[sabotage.miscompile]
    assert counts["BackendRejected llvm timeout EXPECTED"] == planted[sabotage.hang]
    crashes = planted[sabotage.abort_in_llvm] + planted[sabotage.exhaust_memory]
    assert counts["BackendRejected llvm crash COMPILER_BUG"] == crashes
    rejected_unbuilt = sum(count for key, count in counts.items() if not key.startswith("BackendRejected"))
    assert report.timed + report.duplicates + report.failed == 1 + executor._candidates + rejected_unbuilt


def test_a_segfault_costs_one_candidate(monkeypatch):
    monkeypatch.setattr(beam, "CANDIDATES_PER_WIDTH", 1)
    with sabotage.Crasher() as executor, search.on(executor), settings.context(BEAM=1):
        (report,) = check(DOUBLE, normal(40, 300)).reports
    assert report.timed == 1 and report.best_seconds == report.default_seconds
    assert "Segmentation fault" in report.census["BackendRejected device crash COMPILER_BUG"].details[0]


def test_if_nothing_was_timed_the_default_is_used_and_nothing_is_cached(in_the_caller):
    with sabotage.Crasher(spare_default=False) as executor, search.on(executor):
        lowered = check(DOUBLE, normal(40, 300))
    assert lowered.reports[0].outcome is SearchOutcome.FAILED_BEFORE
    with settings.context(BEAM=0):
        assert lowered.kernels == tk.compile(DOUBLE).kernels
    assert tk.compile(DOUBLE).reports[0].outcome is SearchOutcome.SEARCHED


def test_a_winner_is_replayed_from_the_cache(in_the_caller):
    first = tk.compile(DOUBLE)
    assert first.reports[0].schedule in first.text("kernel")
    for values, outcome in [
        ({}, SearchOutcome.REPLAYED),
        ({"CCACHE": False}, SearchOutcome.REPLAYED),
        ({"IGNORE_BEAM_CACHE": True}, SearchOutcome.SEARCHED),
    ]:
        with settings.context(values):
            again = tk.compile(DOUBLE)
        assert (again.reports[0].outcome, again.kernels) == (outcome, first.kernels)
        table.PROGRAMS.forget()


def test_a_stored_schedule_that_no_longer_applies_is_searched_again(in_the_caller):
    with settings.context(CCACHE=False):
        tk.compile(DOUBLE)
        ((key, payload),) = table.SCHEDULES._memory.items()
        spoilt = json.dumps(json.loads(payload) | {"schedule": "[tile(gone, vector 4)]"})
        table.SCHEDULES.put(key, spoilt.encode(), on_disk=True)
        table.PROGRAMS.forget()
        assert tk.compile(DOUBLE).reports[0].outcome is SearchOutcome.SEARCHED


def test_a_written_schedule_wins_and_no_search_is_reported_as_disabled(in_the_caller):
    with settings.context(BEAM=0):
        plain = tk.compile(DOUBLE)
    assert plain.reports[0].outcome is SearchOutcome.DISABLED
    (report,) = tk.compile(plain.text("kernel")).reports
    assert (report.outcome, report.detail) == (SearchOutcome.DISABLED, "it has a schedule already")


def test_jitbeam_is_for_captured_programs_alone(in_the_caller):
    with settings.context(JITBEAM=0):
        assert tk.jit(np.negative).lower(normal(50)).reports[0].outcome is SearchOutcome.DISABLED
        assert tk.compile(DOUBLE).reports[0].outcome is SearchOutcome.SEARCHED


def test_a_symbolic_kernel_is_searched_at_one_size_and_right_at_others():
    with settings.context(BEAM=1, PARALLEL=0):
        lowered = check(softmax, normal(3, 70), dynamic={"x": {0: "n", 1: "m"}})
    assert lowered.reports[0].timed > 1


def test_a_baseline_that_does_not_fit_refuses_the_search_after_its_report(in_the_caller):
    with REPORTS.collect() as reports, pytest.raises(UserError) as caught:
        tk.compile(DOUBLE.replace("40, 300", f"{1 << 25}, {1 << 25}"))
    assert caught.value.cause.resource is Resource.DEVICE_MEMORY
    assert reports[0].outcome is SearchOutcome.FAILED_BEFORE


def test_a_broken_invariant_ends_the_search_after_its_report(in_the_caller, monkeypatch):
    def build(trial, actions, most_instructions, real=beam.build):
        assert not most_instructions, "planted"
        return real(trial, actions, most_instructions)

    monkeypatch.setattr(beam, "build", build)
    with REPORTS.collect() as reports, pytest.raises(AssertionError, match="planted"):
        tk.compile(DOUBLE)
    assert (reports[0].outcome, reports[0].timed) == (SearchOutcome.DIED, 1)


def test_seeds_beyond_the_cap_and_the_limits_are_counted(in_the_caller, monkeypatch, capsys):
    monkeypatch.setattr(beam, "SEEDS_PER_WIDTH", 1)
    with settings.context(BEAM_UPCAST_MAX=16, BEAM_LOG_SURPASS_MAX=True):
        (report,) = tk.jit(np.matmul).lower(normal(64, 64), normal(64, 64)).reports
    assert "SeedEvicted vectors" in report.census
    assert report.failed == sum(entry.count for entry in report.census.values())
    assert all(1 <= len(entry.details) <= 3 for entry in report.census.values())
    assert capsys.readouterr().out.count("BEAM_UPCAST_MAX") == report.census["IllegalSchedule upcast"].count


def test_on_the_simulator_candidates_are_ranked_by_counts():
    a, b = (normal(*shape, dtype=np.float16) for shape in ((128, 64), (64, 128)))
    with settings.context(BEAM=1, PARALLEL=0):
        (report,) = check(np.matmul, a, b, device="sim:sm_80").reports
    assert report.ranked_by == "counts" and "simulator's counts" in str(report)
    assert report.timed > 2 and report.uses_tensor_cores


def test_a_serial_gpu_kernel_is_never_run():
    with settings.context(BEAM=1, PARALLEL=0, NOOPT=True):
        (report,) = check(np.sum, normal(300), device="sim:sm_80").reports
    assert {"NotDispatched baseline", "NotDispatched beam_move"} <= report.census.keys()
    assert report.default_seconds is None and "lane" in report.schedule


def test_a_local_dask_cluster_can_do_the_work():
    from distributed import Client, LocalCluster

    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(**options) as cluster,
        Client(cluster) as client,
        search.on(client.get_executor(pure=False)),
        settings.context(BEAM=1),
    ):
        (report,) = check(DOUBLE, normal(40, 300)).reports
        assert client.run(lambda: len(containment._WORKERS.alive)) != dict.fromkeys(client.nthreads(), 0)
    assert report.timed > 1


def test_tolk_opt_writes_the_winner_into_the_ir(in_the_caller, tmp_path, capsys):
    (tmp_path / "in.mlir").write_text(DOUBLE)
    assert opt.main([str(tmp_path / "in.mlir"), "--emit", "kernel", "--search-report", "json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.err)
    assert report["outcome"] == "SEARCHED" and f"schedule {report['schedule']}" in printed.out


def test_an_error_as_json(tmp_path, capsys):
    (tmp_path / "in.mlir").write_text(DOUBLE.replace("%y = tolk.add", "%y = tolk.and"))
    assert opt.main([str(tmp_path / "in.mlir"), "--json-errors"]) == 1
    error = json.loads(capsys.readouterr().err)
    assert (error["phase"], error["cause"]["kind"], error["location"]["line"]) == (
        "IMPORT",
        "InvalidInput",
        3,
    )


def children_of(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]


def test_ctrl_c_stops_a_script_without_a_main_guard_and_its_workers(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import numpy as np, tolk_mlir as tk\nprint('started')\n"
        "tk.jit(np.matmul)(*[np.ones((500, 500), np.float32)] * 2)\n"
    )
    environment = os.environ | {"BEAM": "8", "PARALLEL": "2"}
    with subprocess.Popen(
        [sys.executable, script],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while len(workers := children_of(process)) < 3:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert output == "started\n" and errors.strip().endswith("KeyboardInterrupt")
    assert not any(Path(f"/proc/{pid}").exists() for pid in workers)


@dataclass(frozen=True)
class RefuseVectorsPass(ModulePass):
    name = "refuse-vectors"

    def apply(self, ctx, op):
        if any(isinstance(each, tile.FuncOp) and each.dims.data for each in op.ops):
            raise CauseAt(Phase.TRANSFORM, Unsupported("vectors", "no vectors today"))


def test_a_heuristic_schedule_that_fails_falls_back_and_says_so():
    pipeline = tk.default_pipeline().insert_after("kernel-to-tile", RefuseVectorsPass())
    with settings.context(BEAM_STRICT_MODE=True), pytest.raises(TolkError, match="no vectors today"):
        tk.compile(DOUBLE, pipeline=pipeline)
    with settings.context(BEAM_STRICT_MODE=False):
        with pytest.warns(RuntimeWarning, match="plain, slow schedule.*no vectors today"):
            lowered = tk.compile(DOUBLE, pipeline=pipeline)
        np.testing.assert_array_equal(lowered(normal(40, 300)), 2 * normal(40, 300))
        assert "schedule []" in lowered.text("kernel")
        with pytest.raises(TolkError, match="no vectors today"):
            tk.compile(tk.compile(DOUBLE).text("kernel"), pipeline=pipeline)


def test_an_exception_that_nobody_recognises_is_one_decline_unless_strict(in_the_caller, monkeypatch):
    def build(trial, actions, most_instructions, real=beam.build):
        return real(trial, actions, most_instructions) if not most_instructions else {}["planted"]

    monkeypatch.setattr(beam, "build", build)
    with settings.context(BEAM_STRICT_MODE=True), pytest.raises(KeyError):
        tk.compile(DOUBLE)
    with settings.context(BEAM_STRICT_MODE=False), warnings.catch_warnings(action="ignore"):
        assert "Unclassified BACKEND_COMPILE KeyError" in tk.compile(DOUBLE).reports[0].census
