"""Python state that changes between calls, or that the function changes.

Each story yields results as it goes. It is told once with plain functions and once with jitted ones.
"""

import collections
import contextvars
import copy
import functools
import itertools
import operator
import os
import random
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from against_numpy import assert_same

import tolk_mlir as tk
from tolk_mlir.outcome import InvalidProgram

X = np.arange(1.0, 4.0)


def story(steps):
    def test():
        assert_same(*([copy.deepcopy(step) for step in steps(jit)] for jit in (tk.jit, lambda f: f)))

    return test


class Plain:
    def __init__(self, **values):
        vars(self).update(values)


class Slotted:
    __slots__ = ("scale",)


class Table(dict):
    pass


def derived():
    return type("Derived", (type("Base", (), {"scale": 2.0}),), {})


@pytest.mark.parametrize(
    "make",
    [
        Plain,
        Slotted,
        Table,
        types.SimpleNamespace,
        lambda: types.ModuleType("mine"),
        lambda: lambda: None,
        derived,
        lambda: derived()(),
    ],
)
def test_an_attribute_that_comes_and_goes(make):
    holder = make()
    for function in (
        lambda x, name: x * (holder.scale if hasattr(holder, "scale") else 2.0),
        lambda x, name: x * getattr(holder, name.lower(), 2.0),
    ):
        compiled = tk.jit(function)
        for scale in (3.0, X):
            assert_same(compiled(X, "SCALE"), X * 2)
            holder.scale = scale
            assert_same(compiled(X, "SCALE"), X * scale)
            del holder.scale


@story
def test_an_instance_hides_the_attribute_of_its_class(jit):
    model = derived()()
    function = jit(lambda x: x * model.scale)
    yield function(X)
    model.scale = 3.0
    yield function(X)


@story
def test_new_code_and_a_global_that_hides_a_builtin(jit):
    space = {"__name__": "mine"}
    exec("def function(x): return abs(x)", space)
    function = jit(space["function"])
    yield function(-X)
    space["abs"] = np.square
    yield function(-X)
    space["function"].__code__ = (lambda x: x * 3).__code__
    yield function(-X)


def boxed(array):
    box = np.empty(1, object)
    box[0] = array
    return box


WRAPPERS = {
    "method": (lambda held: held.array.sum, lambda it: it()),
    "view": (lambda held: vars(held).values(), lambda it: sum(it) * 1),
    "set": (lambda held: {held}, lambda it: sum(each.array for each in it)),
    "weak": (weakref.ref, lambda it: it().array * 1),
    "memory": (lambda held: memoryview(held.array), lambda it: it[0]),
    "objects": (lambda held: boxed(held.array), lambda it: it[0] * 1),
    "record": (lambda held: held.array.view([("a", float)])[0], lambda it: it["a"]),
    "polynomial": (lambda held: np.poly1d(held.array), lambda it: it(2.0)),
    "vectorize": (lambda held: np.vectorize(lambda a: a * held.array[0]), lambda it: it(2.0)),
    "dispatch": (lambda held: functools.singledispatch(lambda a: held.array * a), lambda it: it(2)),
    "getter": (lambda held: (operator.attrgetter("a.array"), Plain(a=held)), lambda it: it[0](it[1]) * 1),
    "odd name": (lambda held: Plain(**{"0": held.array}), lambda it: sum(vars(it).values())),
}


@pytest.mark.parametrize(("wrap", "read"), WRAPPERS.values(), ids=WRAPPERS)
def test_an_array_inside_a_wrapper(wrap, read):
    held = Plain(array=np.ones(3))
    wrapper = wrap(held)
    compiled = tk.jit(lambda x: x * read(wrapper))
    for value in (2.0, 3.0):
        held.array.fill(value)
        assert_same(compiled(X), X * read(wrapper))


@story
def test_the_environment_and_the_context(jit):
    scale = contextvars.ContextVar("scale")
    functions = [
        jit(lambda x: x * scale.get()),
        jit(lambda x: x * int(os.environ["SCALE"])),
        jit(lambda x: x * int(os.getenv("SCALE"))),
    ]
    for value in (2, 3):
        scale.set(value)
        with mock.patch.dict(os.environ, SCALE=str(value)):
            yield [function(X) for function in functions]


@story
def test_setters_and_cached_properties(jit):
    class Model(Plain):
        output = property(fset=lambda self, x: setattr(self, "last", x * self.gain))
        double = functools.cached_property(lambda self: self.weight * 2)

        def __call__(self, x):
            self.output = x * self.double

    model = Model(last=X, weight=X.copy())
    function = jit(model)
    for model.gain in (2.0, 2.0, 3.0):
        function(X)
        yield model.last
        model.weight += 1
        del model.double


@story
def test_generators_and_iterators(jit):
    np.random.seed(0), random.seed(0)
    own, counter = random.Random(0), itertools.count(1)
    for draw in (np.random.default_rng(0).normal, np.random.rand, own.random, lambda: random.random()):
        function = jit(lambda x, draw=draw: x * draw())
        yield [function(X) for _ in range(2)]
    function = jit(lambda x: x * next(counter))
    yield [function(X) for _ in range(2)]


def test_a_flag_that_the_function_turns_needs_few_traces():
    model, traces = Plain(on=False), []

    @tk.jit
    def function(x):
        traces.append(1)
        model.on = not model.on
        return x if model.on else -x

    assert [function(X)[0] for _ in range(8)] == [1, -1] * 4
    assert len(traces) == 3


@story
def test_state_that_is_reset(jit):
    model = Plain(first=True, mean=np.zeros(3), done=True)

    @jit
    def function(x):
        model.mean = x * 1 if model.first else model.mean / 2 + x
        model.first, model.done = False, True
        return model.mean

    for step in range(6):
        yield function(X), model.done
        model.first, model.done = step == 2, False


@story
def test_containers_that_grow_shrink_and_turn(jit):
    window, turns, extra = collections.deque(maxlen=2), collections.deque([1.0, 2.0]), {"a": X, "b": X}

    @jit
    def function(x, options):
        window.append(x * 2)
        return sum(window) + extra.pop("a", 0) + options.pop("a", 0)

    @jit
    def turning(x):
        turns.rotate()
        return x * turns[0]

    options = dict(extra)
    for step in range(5):
        yield function(X + step, options), turning(X), options


@story
def test_a_stored_array_keeps_its_identity(jit):
    state, x = Plain(last=np.zeros(3), front=np.zeros(3), back=np.ones(3)), X.copy()
    front = state.front

    @jit
    def function(x):
        state.front += x - state.last
        state.last, state.front, state.back = x, state.back, state.front
        state.one = state.other = x * 2

    for _ in range(4):
        function(x)
        x += 1
        yield front, state.back, state.one is state.other


@story
def test_a_view_may_take_the_place_of_its_array(jit):
    state = Plain(rest=X)
    function = jit(lambda: (state.rest[0], setattr(state, "rest", state.rest[1:])))
    yield function(), function()


@story
def test_a_jitted_helper_that_assigns_to_its_closure(jit):
    total = np.zeros(3)

    @jit
    def add(x):
        nonlocal total
        total = total + x

    function = jit(lambda x: add(x * 2))
    for _ in range(3):
        function(X), add(X)
        yield total


@story
def test_a_new_object_is_not_shared_between_calls(jit):
    function = jit(lambda x: (x, set(), Plain(log=[])))
    for step in range(2):
        _, seen, made = function(X)
        seen.add(step), made.log.append(step)
        yield len(seen), made.log


def test_lowering_and_failing_leave_no_tracer_behind():
    state = Plain(last=None)

    @tk.jit
    def function(x, fail):
        state.last = x * 2
        return float(x[0]) if fail else x

    function.lower(X, False)
    with pytest.raises(InvalidProgram):
        function(X, True)
    assert state.last is None


def test_a_tally_is_not_set_back():
    @tk.jit
    def function(model, x):
        model.calls += 1
        return x * model.weight

    model = Plain(weight=X, calls=0)
    function(model, X)
    model.calls += 10
    function(model, X)
    assert model.calls == 11


@story
def test_a_number_as_the_key_of_a_cache(jit):
    ramp, tables = functools.cache(lambda n: X * n**-0.5), {}

    @jit
    def function(x, n):
        if n not in tables:
            tables[n] = X * n
        return x * ramp(n)[0] * tables[n][0]

    yield [function(X[:size], n) for n in (4, 9) for size in (3, 2)], tables[4]


@story
def test_asking_what_a_thing_is(jit):
    class Model:
        def __call__(self, x, a):
            return x * a if type(a) in (int, float) else -x

    yield jit(Model())(X, 2.0)
    yield jit(lambda x, a: (x * a if type(a) is float else -x, {np.ndarray: 1}[type(x)]))(X, 2.0)
    identical, named = jit(lambda a, b: a if a is b else a + b), jit(lambda x, a: x * len(repr([a])))
    yield [identical(X, other) for other in (X, X.copy(), X)]
    yield named(X, 1), named(X, 100), jit(lambda x, a: x * copy.deepcopy(a))(X, 2.0)


class Exact:
    def __call__(self, x):
        return x if type(x) is np.ndarray else -x


def keep_a_view(x, state):
    state.part = x[:2]
    x += 1


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        (lambda x: x * np.ma.array(X, mask=[0, 1, 0]), [X], "MaskedArray"),
        (lambda x: x.view("<u8"), [X.astype(">f8")], "byte order"),
        (lambda x: x.view(">f8"), [X], "byte order"),
        (Exact(), [X], "isinstance"),
        (keep_a_view, [X.copy(), Plain()], "copy"),
        (lambda state: setattr(state, "flipped", state.weight[::-1]), [Plain(weight=X)], "copy"),
    ],
)
def test_what_a_trace_cannot_follow_is_refused(function, arguments, words):
    with pytest.raises(InvalidProgram, match=words):
        tk.jit(function)(*arguments)
