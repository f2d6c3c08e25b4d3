"""Each declared setting needs a case here, which shows that it has the reach that it claims."""

import re
from unittest import mock

import numpy as np
import pytest
from helpers import made_up_times

import tolk_mlir as tk
from tolk_mlir import interpreter, settings
from tolk_mlir.cache import table
from tolk_mlir.driver.lowered import prepare
from tolk_mlir.driver.stages import entry_of
from tolk_mlir.search import beam, moves
from tolk_mlir.tools.inputs import make_arguments

GPU = "sim:sm_80"


def case(function, *shapes, dtype=np.float32, device="cpu"):
    return lambda: tk.jit(function, device=device).lower(*(np.ones(shape, dtype) for shape in shapes))


def chain(x):
    for _ in range(4):
        x = tk.ops.materialize(np.sqrt(x) + 1)
    return x


def product(m, k, n, dtype=np.float16):
    return case(np.matmul, (m, k), (k, n), dtype=dtype, device=GPU)


def searched(function, *shapes, device="cpu", **values):
    """A compilation under a search, unless BEAM is the setting in question. Its timer is a stand-in."""

    def lower():
        with settings.context(PARALLEL=0, **values), made_up_times():
            return case(function, *shapes, device=device)()

    return lower


def only_tails(lower):
    """The search may change nothing but what is peeled, so that its winner is the same on any machine."""

    def unpeeled(actions):
        return [action for action in actions if action.verb != "peel"]

    def neighbours(outline, actions, *rest):
        return [
            each for each in moves.neighbours(outline, actions, *rest) if unpeeled(each) == unpeeled(actions)
        ]

    return mock.patch.multiple(beam, neighbours=neighbours, seeds=lambda *_: [])(lower)


LONG_SUM = case(np.sum, 1 << 20)
MIX = case(lambda x: np.tanh(x) + np.exp(np.exp(x)), 4096)

# A value that is not the default, and a compilation that it changes.
OUTPUT_CASES = {
    "ALLOW_TF32": (True, product(64, 64, 64, np.float32)),
    "BEAM": (1, searched(np.negative, (20, 50))),
    "BEAM_ESTIMATE": (False, searched(np.add, (1 << 18, 2), 2, BEAM=1, NOOPT=True)),
    "BEAM_LOCAL_MAX": (1, searched(np.negative, 4096, device=GPU, BEAM=1)),
    "BEAM_MIN_PROGRESS": (1e9, searched(np.negative, 20000, BEAM=1)),
    "BEAM_PADTO": (True, only_tails(searched(np.exp, 201, BEAM=1))),
    "BEAM_UOPS_MAX": (1, searched(np.negative, (20, 50), BEAM=1)),
    "BEAM_UPCAST_MAX": (0, searched(np.negative, (20, 50), BEAM=1)),
    "JITBEAM": (1, searched(np.negative, (20, 50))),
    "DEFAULT_FLOAT": ("float64", case(lambda x: tk.ops.add(x, 1.5), 4, dtype=np.int8)),
    "DEFAULT_INT": ("int64", case(lambda x: tk.ops.add(x, 1), 4, dtype=bool)),
    "DISABLE_FAST_IDIV": (False, case(lambda x: x // 7, 64, dtype=np.int32)),
    "DMC": (True, MIX),
    "EMULATED_DTYPES": ("float16", case(lambda x: x * x, 64, dtype=np.float16)),
    "MAX_KERNEL_BUFFERS": (3, case(lambda a, b, c, d: a + b + c + d, 8, 8, 8, 8)),
    "MV": (False, case(np.matmul, (512, 512), 512)),
    "NOOPT": (True, MIX),
    "NO_MEMORY_PLANNER": (True, case(chain, 64)),
    "REDUCEOP_SPLIT_SIZE": (2, LONG_SUM),
    "REDUCEOP_SPLIT_THRESHOLD": (1 << 30, LONG_SUM),
    "SPLIT_REDUCEOP": (False, LONG_SUM),
    "STAGE": (False, product(64, 128, 64)),
    "TC": (0, product(64, 64, 64)),
    "TC_MIN_GLOBALS": (1 << 20, product(2048, 64, 2048)),
    "TC_OPT": (0, product(61, 61, 61)),
    "TC_SELECT": (1, product(64, 64, 64)),
    "TRANSCENDENTAL": (2, case(np.exp2, 64, device=GPU)),
    "TUPLE_ORDER": (False, MIX),
}

PROCESS_VALUES = {
    "ASSERT_COMPILE": True,
    "BEAM_DEBUG": 2,
    "BEAM_LOG_SURPASS_MAX": True,
    "BEAM_STRICT_MODE": True,
    "IGNORE_BEAM_CACHE": True,
    "CACHELEVEL": 0,
    "CACHESIZE": 1 << 20,
    "CC": "gcc",
    "CCACHE": False,
    "CHECK_OOB": True,
    "DBGTV": "1",
    "DEBUG": 7,
    "DEBUG_LINEARIZE": True,
    "DISALLOW_BROADCAST": True,
    "NO_COLOR": True,
    "PARALLEL": 0,
    "REWRITE_STACK_LIMIT": 1000,
    "SCACHE": 0,
    "SPEC": 2,
    "THREADS": 7,
}


def names(reach):
    return [setting.key for setting in settings.declared() if setting.reach is reach]


@pytest.mark.parametrize("name", names(settings.Reach.OUTPUT))
def test_an_output_setting_changes_the_program_and_the_key(name):
    value, lower = OUTPUT_CASES[name]
    usual = lower()
    key = prepare(usual.module, usual.device).key()
    with settings.context({name: value}):
        assert lower().program != usual.program
        assert prepare(usual.module, usual.device).key() != key


# The case of TC_MIN_GLOBALS is too large to simulate.
@pytest.mark.parametrize("name", sorted(OUTPUT_CASES.keys() - {"TC_MIN_GLOBALS"}))
def test_an_output_setting_keeps_the_results_right(name):
    value, lower = OUTPUT_CASES[name]
    with settings.context({name: value}):
        lowered = lower()
    arrays = make_arguments(entry_of(lowered.module), {}, {}, seed=0)
    verdict = interpreter.expect(lowered.module, arrays, tf32=name == "ALLOW_TF32").check(lowered.run)
    assert verdict.ok, str(verdict)


@pytest.mark.parametrize("name", names(settings.Reach.PROCESS))
def test_a_process_setting_leaves_the_program_as_it_is(name, tmp_path, monkeypatch):
    lower = case(lambda x: (np.exp(x) @ x, x.sum()), (200, 200))
    usual = lower().program
    if name != "ASSERT_COMPILE":
        monkeypatch.setenv("CACHEDB", str(tmp_path))
        table.PROGRAMS.forget()
        table.GRAPHS.forget()
    with settings.context({name: PROCESS_VALUES[name]}):
        assert lower().program == usual


def test_llvm_does_not_merge_the_accesses_that_we_left_apart():
    lower = case(lambda x: x + 1, 1 << 20, device=GPU)
    assert ".v4." in lower().text("asm")
    with settings.context(DMC=True):
        assert not re.search(r"\.v[24]\.", lower().text("asm"))


def test_a_jitted_function_follows_the_settings_of_each_call():
    function, x = tk.jit(lambda x: x * x), np.arange(64, dtype=np.float32)
    usual = function.lower(x).program
    function(x)
    with settings.context(NOOPT=True):
        assert function.lower(x).program != usual
        np.testing.assert_array_equal(function(x), x * x)
    assert function.lower(x).program == usual


def test_a_device_scope_reaches_only_its_own_devices(monkeypatch):
    usual = [str(tk.default_pipeline(target)) for target in ("host", "sm_80")]
    monkeypatch.setattr(settings.DMC, "variables", {"_DEV_1": ("1", True)})
    assert [str(tk.default_pipeline(target)) for target in ("host", "sm_80")] == usual
    assert str(tk.default_pipeline("sm_80", gpu=1)) != usual[1]
