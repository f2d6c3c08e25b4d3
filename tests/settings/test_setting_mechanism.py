import asyncio
import math
import os
import pickle
import subprocess
import sys
import threading
import warnings

import pytest

from tolk_mlir import settings
from tolk_mlir.support import cores, grammar, setting

OUTPUT, PROCESS = settings.Reach.OUTPUT, settings.Reach.PROCESS


@pytest.fixture(autouse=True)
def declarations_are_undone():
    before = dict(setting._DECLARED)
    yield
    for key in setting._DECLARED.keys() - before.keys():
        del setting._DECLARED[key]
    setting._forget_shapings()


@pytest.fixture
def declare(monkeypatch):
    def make(variables, constructor=settings.integer, default=0, **options):
        for name, text in variables.items():
            monkeypatch.setenv(name, text)
        return constructor("MY_KNOB", default, **{"reach": OUTPUT, **options})

    return make


@pytest.mark.parametrize(
    ("text", "value"), [("7", 7), ("+007", 7), (" \t-1_000\v\f\r\n", -1000), (str(-(2**63)), -(2**63))]
)
def test_integers_are_read(declare, text, value):
    assert declare({"MY_KNOB": text}).value == value


@pytest.mark.parametrize(
    "text",
    ["", " ", "0x10", "1__0", "_1", "1_", "true", "\u0663", "\u00a01", "\x1c1", "1.0", "- 1", str(2**63)],
)
@pytest.mark.parametrize("constructor", [settings.integer, settings.boolean, settings.optional_integer])
def test_a_malformed_integer_names_variable_value_and_form(declare, constructor, text):
    with pytest.raises(ValueError, match=r"MY_KNOB=.*expected.*integer") as refusal:
        declare({"MY_KNOB": text}, constructor)
    assert repr(text) in str(refusal.value)


def test_numbers_switches_and_strings_are_read():
    for text, value in {
        "1.5": 1.5,
        "1.": 1,
        ".5": 0.5,
        "-2e1_0": -2e10,
        "InFiNiTy": math.inf,
        "3": 3,
    }.items():
        assert grammar.NUMBER.read(text) == value
    assert math.isnan(grammar.NUMBER.read(" NaN "))
    for text in (".", "1e", "1._5", "0x1p3", "\u0131nf", "infinit", ""):
        with pytest.raises(ValueError):
            grammar.NUMBER.read(text)
    assert [grammar.SWITCH.read(text) for text in ("0", "-0", "2")] == [False, False, True]
    assert [grammar.PRESENCE.read(text) for text in ("", "0", "no")] == [False, False, True]
    assert grammar.string().read(" a ") == " a "
    assert grammar.strings().read(",a,,b,") == ("a", "b")


def test_contexts_nest_and_restore():
    with settings.context({settings.TC: 0, "NOOPT": True}, TC=2):
        with pytest.raises(KeyError), settings.context(TC=0):
            assert (settings.TC.value, settings.NOOPT.value) == (0, True)
            raise KeyError
        assert settings.TC.value == settings.TC.on_device(3) == 2
    assert (settings.TC.value, settings.NOOPT.value) == (1, False)


@pytest.mark.parametrize(
    "binding", [{"NOOPTS": True}, {"TC": "1"}, {"TC": True}, {"TC": 1.0}, {"NOOPT": "no"}, {"CACHESIZE": -1}]
)
def test_a_context_rejects_unknown_names_and_wrong_values(binding):
    with pytest.raises(ValueError, match=next(iter(binding))), settings.context(**binding):
        pass


def test_who_inherits_a_context():
    seen = {}

    def look(who):
        seen[who] = settings.TC.value

    async def in_task():
        await asyncio.to_thread(look, "task")

    with settings.context(TC=0):
        ours = settings.Thread(target=look, args=("ours",))
        plain = threading.Thread(target=look, args=("plain",))
        plain.start()
        plain.join()
        asyncio.run(in_task())
    ours.start()
    ours.join()
    assert seen == {"ours": 0, "task": 0, "plain": 1}


def test_a_worker_adopts_its_creators_values_over_its_own_environment():
    code = (
        "import pickle, sys; from tolk_mlir import settings;"
        "settings.adopt(pickle.load(sys.stdin.buffer)); print(settings.shaping(0), settings.DMC.value)"
    )
    with settings.context(TC=2):
        sent, expected = pickle.dumps(settings.snapshot()), f"{settings.shaping(0)} False\n"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], input=sent, env={**os.environ, "DMC": "1"}
    )
    assert printed.decode() == expected


def test_shaping_is_identical_while_values_are_equal():
    before = settings.shaping()
    assert before == tuple(sorted(before)) and ("NOOPT", "false") in before and "DEBUG" not in dict(before)
    with settings.context(NOOPT=False, DEBUG=1):
        assert settings.shaping() is before
    changed = settings.shaping_under(NOOPT=True)
    assert settings.shaping() is before and changed != before
    with settings.context(NOOPT=True):
        assert settings.shaping() is changed
    assert settings.shaping() is before


def test_a_plugins_setting_joins_the_shaping_even_inside_a_context():
    with settings.context(TC=0):
        settings.shaping()
        settings.number("MY_SCALE", 0.0, reach=OUTPUT)
        settings.optional_integer("MY_WIDTH", reach=OUTPUT)
        settings.string("MY_LOG", "x", reach=PROCESS)
        shaped = dict(settings.shaping())
    assert (shaped["MY_SCALE"], shaped["MY_WIDTH"], "MY_LOG" in shaped) == ("0x0.0p+0", "", False)
    assert settings.shaping_under(MY_SCALE=-0.0) != settings.shaping()


def test_names_may_not_clash():
    settings.integer("MY_KNOB_DEV", 0, reach=OUTPUT)
    for name in ("TC", "TC_ALL", "TC_DEV", "DEBUG_DEV_3", "MY_KNOB"):
        with pytest.raises(ValueError, match=name):
            settings.integer(name, 0, reach=OUTPUT)


@pytest.mark.parametrize(
    ("variables", "host", "first", "second", "raw"),
    [
        ({"": "1"}, 1, 1, 1, None),
        ({"_ALL": "2"}, 2, 2, 2, "2"),
        ({"": "1", "_ALL": "2"}, 1, 2, 2, "2"),
        ({"": "1", "_ALL": "2", "_DEV": "0"}, 1, 0, 0, "0"),
        ({"_DEV": "3", "_DEV_1": "4"}, 9, 3, 4, "4"),
        ({"_DEV_1": "4", "_DEV_01": " 5"}, 9, 9, 5, " 5"),
    ],
)
def test_device_scopes(declare, variables, host, first, second, raw):
    knob = declare(
        {f"MY_KNOB{suffix}": text for suffix, text in variables.items()}, default=9, device_scoped=True
    )
    assert (knob.value, knob.on_device(0), knob.on_device(1)) == (host, first, second)
    assert dict(settings.shaping(device=1))["MY_KNOB"] == str(second)
    assert settings.device_env("MY_KNOB", 1) == raw and "MY_KNOB" in settings.device_scoped()


@pytest.mark.parametrize(
    ("suffix", "scoped"),
    [("_DEV_", True), ("_DEV_-1", True), ("_DEV_ALL", True), ("_ALL", False), ("_DEV_0", False)],
)
def test_a_bad_suffix_warns_and_is_ignored(declare, suffix, scoped):
    with pytest.warns(RuntimeWarning, match=f"MY_KNOB{suffix}"):
        knob = declare({f"MY_KNOB{suffix}": "5"}, device_scoped=scoped)
    assert knob.value == knob.on_device(0) == 0


def test_an_unrelated_variable_draws_no_warning(declare):
    with warnings.catch_warnings(action="error"):
        assert declare({"MY_KNOB_ALLX": "5", "MY_KNOB_DEVICE": "x"}, device_scoped=True).on_device(0) == 0


def test_names_that_other_tools_use_do_not_break_an_import():
    names = ("DEBUG", "STAGE", "PARALLEL", "SPEC", "MV", "TC")
    code = "from tolk_mlir import settings; assert settings.STAGE.value and settings.NO_COLOR.value"
    environment = {**os.environ, **dict.fromkeys((*names, "NO_COLOR"), "prod")}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    assert [done.stderr.count(f"ignoring {name}='prod'") for name in names] == [1] * len(names)


def test_the_tightest_cgroup_quota_counts_rounded_up(tmp_path):
    (tmp_path / "a/b/c").mkdir(parents=True)
    (tmp_path / "membership").write_text("1:cpu:/other\n0::/a/b/c\n")
    assert cores.quota(tmp_path / "membership", tmp_path) is None
    for folder, limit in {"a": "250000 100000", "a/b": "max 100000", "a/b/c": "800000 100000"}.items():
        (tmp_path / folder / "cpu.max").write_text(limit)
    assert cores.quota(tmp_path / "membership", tmp_path) == 3
