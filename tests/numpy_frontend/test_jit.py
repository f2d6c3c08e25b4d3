"""What `tk.jit` sees, when it compiles again, and what it refuses."""

import collections
import dataclasses
import functools
import gc
import math
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from against_numpy import agrees, assert_same, integers
from helpers import normal

import tolk_mlir as tk
from tolk_mlir import settings
from tolk_mlir.dialects.functions import origins
from tolk_mlir.outcome import InvalidProgram

WEIGHT = normal(5, 3)
SCALE = 2.0
STATE = np.zeros(3, np.float32)
Pair = collections.namedtuple("Pair", "left right")


def programs(function, calls, **options):
    """How many programs serve these calls, each of which must agree with NumPy."""
    compiled, seen = tk.jit(function, **options), set()
    for arguments in calls:
        for _ in range(2):
            agrees(function, *arguments, run=compiled)
        seen.add(compiled.lower(*arguments))
    return len(seen)


def test_trees_in_and_out(device):
    @dataclasses.dataclass(frozen=True)
    class Layer:
        weight: np.ndarray
        scale: float

    def function(layers, pair, *, mode="sum", extra=None):
        total = sum(layer.weight * layer.scale for layer in layers["all"])
        return {"total": total, "pair": Pair(pair.right, [pair.left + 1, mode, None])}, Layer(total, 1.0)

    arguments = {"all": [Layer(normal(3), 2.0), Layer(normal(3, seed=1), 0.5)]}, Pair(normal(2), integers(2))
    compiled = tk.jit(function, device=device)
    for mode in ("sum", "sum", "other"):
        (tree, layer), (expected, _) = compiled(*arguments, mode=mode), function(*arguments, mode=mode)
        assert_same(tree, expected)
        assert_same(layer.weight, expected["total"])


def test_results_are_fresh(device):
    x, constant = normal(4), np.arange(3)
    compiled = tk.jit(lambda x: (x, x, x[1:], np.arange(3)), device=device)
    for _ in range(3):
        results = compiled(x)
        assert_same(results, (x, x, x[1:], constant))
        assert not any(np.shares_memory(a, b) for n, a in enumerate(results) for b in (x, *results[:n]))
        results[3][:] = 0


def test_floats_never_compile_again(device):
    def step(x, rate, count):
        return x * (1 - rate**count) / math.sqrt(rate) + np.exp(rate).astype(np.float32), rate / 2

    assert (
        programs(step, [(normal(9), r, n) for n, r in enumerate((0.5, 0.25, 3.0, 1e-3))], device=device) == 1
    )


def test_numbers_are_told_apart_by_type_and_bits():
    calls = [(integers(4), number) for number in (1, 1.0, True, np.int8(1), np.float32(1), 0.0, -0.0)]
    assert programs(lambda x, a: np.copysign(1, x * a), calls) == 5


def test_a_branch_on_a_number_has_a_program_for_each_way():
    def function(x, a):
        return x * a if isinstance(a, float) and a > 0 else -x

    assert programs(function, [(normal(4), a) for a in (1.0, 2.0, -1.0, 3.0, -5.0)]) == 2


def test_an_integer_that_python_needs_is_fixed():
    def function(x, axis, times):
        for _ in range(times):
            x = x.cumsum(axis)
        return x

    assert (
        programs(function, [(normal(3, 4), a, t) for a, t in ((0, 1), (1, 1), (0, 2), (0, 1), (-1, 1))]) == 4
    )


def test_a_number_that_does_not_fit_raises_on_a_warm_call():
    compiled, x = tk.jit(lambda x, a: x + a), np.ones(3, np.int8)
    compiled(x, 1), compiled(x, 2)
    with pytest.raises(OverflowError):
        compiled(x, 300)


@pytest.mark.parametrize("kind", [int, np.int64, np.array])
def test_a_cache_is_updated_at_any_position_by_one_program(kind, device):
    def append(cache, row, position):
        cache[1][:, position] = row

    calls = [(normal(2, 3, 50, 8), normal(3, 8, seed=1), kind(p)) for p in (0, 1, 7, 49)]
    assert programs(append, calls, device=device) == 1
    compiled = tk.jit(append, device=device)
    program = compiled.lower(*calls[0]).program
    assert program.arena.evaluate(collections.defaultdict(int)) < 1024
    assert sum(kernel.traffic.evaluate(collections.defaultdict(int)) for kernel in program.kernels) < 1024
    with pytest.raises(IndexError):
        compiled(*calls[0][:2], kind(50))
    agrees(append, *calls[0][:2], kind(-2), run=compiled)


def test_a_moving_slice_needs_one_program_and_a_growing_one_two(device):
    def moving(cache, rows, at):
        cache[at : at + 2] = rows

    def growing(cache, row, at):
        cache[at] = row
        return (cache[: at + 1] @ row).sum(), cache[at:].shape[0]

    assert programs(moving, [(normal(20, 4), normal(2, 4), p) for p in (0, 3, 18)], device=device) == 1
    assert programs(growing, [(normal(20, 4), normal(4), p) for p in (0, 3, 4, 9, 19)], device=device) == 2
    programs(lambda x, a, b: x[a:b], [(normal(9), a, b) for a in (-12, -2, 0, 4, 9) for b in (-3, 2, 30)])


def project(x):
    return x @ (WEIGHT * SCALE)


def test_globals_of_helpers_are_seen(monkeypatch, device):
    def function(x):
        return project(x) + WEIGHT.T[:, 0]

    compiled, x = tk.jit(function, device=device), normal(2, 5)
    first = compiled.lower(x)
    monkeypatch.setitem(globals(), "WEIGHT", normal(5, 3, seed=1))
    agrees(function, x, run=compiled)
    WEIGHT[0] += 1
    agrees(function, x, run=compiled)
    assert compiled.lower(x) is first
    seen = set()
    for scale in (3.0, 4.0, 5.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        agrees(function, x, run=compiled)
        seen.add(compiled.lower(x))
    assert len(seen) == 1
    monkeypatch.setitem(globals(), "WEIGHT", normal(5, 7))
    agrees(function, x, run=compiled)
    monkeypatch.setitem(globals(), "project", lambda x: x[:, :1])
    agrees(function, x, run=compiled)


def test_whatever_leads_to_an_array_or_a_number_is_followed():
    class Model:
        shared = np.ones(3, np.float32)

        def __init__(self):
            self.layers, self.gain = [{"bias": normal(3)}], 2

        @property
        def offset(self):
            return self.shared * 2

        def __call__(self, x):
            return x * self.gain + self.layers[0]["bias"] * 2 + self.offset

    model, module, sizes = Model(), types.ModuleType("mine"), [1, 2]
    module.table, options = normal(3, seed=1), types.SimpleNamespace(shift=1.0)
    inner, held = tk.jit(lambda: module.table * 2), normal(3, seed=2)
    bound = functools.partial(lambda a, x, b=held: x + a * 3 + b * 4, normal(3, seed=3))

    def function(x):
        return bound(model(x)) + inner() + options.shift + sum(sizes)

    compiled, x = tk.jit(function), normal(3, seed=4)
    for change in (
        lambda: None,
        lambda: model.layers[0]["bias"].fill(3),
        lambda: model.layers.insert(0, {"bias": normal(3, seed=5)}),
        lambda: setattr(model, "gain", 5),
        lambda: Model.shared.fill(7),
        lambda: module.table.fill(9),
        lambda: setattr(options, "shift", 4.0),
        lambda: sizes.append(3),
        lambda: sizes.__setitem__(0, 8),
        lambda: held.fill(2),
        lambda: bound.args[0].fill(6),
    ):
        change()
        agrees(function, x, run=compiled)
        agrees(function, x, run=compiled)
    assert type(model.layers[0]["bias"]) is type(module.table) is np.ndarray


def test_decorators_imports_and_mappings_are_followed(monkeypatch):
    module = types.ModuleType("tables")
    module.table, held = normal(3), normal(3, seed=1)
    monkeypatch.setitem(sys.modules, "tables", module)
    monkeypatch.setitem(globals(), "STATE", normal(3, seed=2))
    chained, proxy = (
        collections.ChainMap({"a": normal(3, seed=3)}),
        types.MappingProxyType({"b": normal(3, seed=4)}),
    )

    @np.errstate(all="ignore")
    def function(x):
        from tables import table

        return x + table * 2 + held * 3 + globals()["STATE"] * 4 + chained["a"] * 5 + proxy["b"] * 6

    compiled = tk.jit(function)
    for changed in (np.empty(3), module.table, held, STATE, chained["a"], proxy["b"]):
        changed.fill(7)
        agrees(function, normal(3), run=compiled)


def test_a_captured_array_that_python_reads_is_a_checked_constant():
    mask, count, matrix = np.array([True, False, True]), np.array([2]), np.eye(2) * 2

    def function(x):
        return x[mask][: int(count[0])].sum() * np.linalg.inv(matrix)

    compiled = tk.jit(function)
    for change in (lambda: None, lambda: mask.fill(True), lambda: count.fill(1), lambda: matrix.__imul__(2)):
        change()
        agrees(function, normal(3), run=compiled)


def test_captured_state_is_written(monkeypatch):
    class Counter:
        total = None

        @tk.jit
        def add(self, x):
            self.total = self.total + x

    def accumulate(x, box):
        global STATE
        STATE[0] += 1
        STATE = STATE + x
        box["last"] = x * 2

    monkeypatch.setitem(globals(), "STATE", np.zeros(3, np.float32))
    counter, compiled, box, x = Counter(), tk.jit(accumulate), {"last": None}, np.ones(3, np.float32)
    counter.total = np.zeros(3, np.float32)
    for _ in range(4):
        counter.add(x)
        compiled(x, box)
    assert_same((counter.total, STATE, box["last"]), (x * 4, np.float32([8, 4, 4]), x * 2))


def test_closures_that_share_a_variable_leave_it_bound():
    held, box = np.ones(3), types.SimpleNamespace(last=None)
    original = held

    def helper():
        return held * 2

    @tk.jit
    def function(x):
        box.last = x + held
        return helper() + held

    for value in (1.0, 2.0, 3.0, 4.0):
        original.fill(value)
        assert_same((function(np.ones(3)), box.last), (original * 3, original + 1))
    assert held is original


def test_it_traces_once_for_a_signature():
    log, count, counts = [], 0, {"traces": 0}

    @tk.jit
    def function(x, apply):
        nonlocal count
        log.append(1)
        count += 1
        counts["traces"] += 1
        return apply(x) + WEIGHT[0, 0]

    for size in (3, 3, 4, 3, 4):
        assert_same(function(normal(size), lambda x: x * 2), normal(size) * 2 + WEIGHT[0, 0])
    assert (len(log), count, counts["traces"]) == (2, 2, 2)


def test_state_that_the_function_changes_and_reads_is_not_frozen():
    step, generator = 0, np.random.default_rng(0)

    @tk.jit
    def counted(x):
        nonlocal step
        step += 1
        return x * step

    assert [counted(np.ones(1))[0] for _ in range(5)] == [1, 2, 3, 4, 5]
    for noisy in (tk.jit(lambda x: x + generator.normal()), tk.jit(lambda x: x + np.random.rand())):
        assert len({noisy(np.ones(1))[0] for _ in range(3)}) == 3


def test_arguments_are_not_kept_alive():
    compiled, x = tk.jit(lambda x: x + 1), normal(4)
    compiled(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "views",
    [
        lambda b: (b[:12], b[12:]),
        lambda b: (b[:12], b[:12]),
        lambda b: (b[1:13], b[:12]),
        lambda b: (b[:12], b[11::-1]),
        lambda b: (b[::2], b[1::2]),
        lambda b: (b[::2], b[3:15]),
        lambda b: (b[:16].reshape(4, 4), b[:16].reshape(4, 4).T),
        lambda b: (b[4:16], np.broadcast_to(b[5], 12)),
        lambda b: (b[4:16], np.broadcast_to(b[:12], 12)),
    ],
)
def test_arguments_that_share_memory(views, device):
    def function(a, b):
        a += b
        a[1] = 5
        return b * 2

    compiled = tk.jit(function, device=device)
    for make in (lambda b: tuple(view.copy() for view in views(b)), views, views):
        ours, theirs = normal(24), normal(24)
        assert_same(compiled(*make(ours)), function(*make(theirs)))
        assert_same(ours, theirs)


def test_an_argument_that_is_also_captured():
    held = np.ones(3)

    @tk.jit
    def function(x):
        x += 1
        return held * 1

    assert [function(np.ones(3))[0], function(held)[0], function(held)[0], function(np.ones(3))[0]] == [
        1,
        2,
        3,
        3,
    ]


@pytest.mark.parametrize(
    "view", [np.asarray, np.transpose, lambda x: x[::-1], lambda x: x[:, :4], lambda x: x[::2].T]
)
def test_writes_follow_the_strides_of_each_call(view, device):
    def function(x):
        x[0] += 1
        x.reshape(-1)[1] = 7

    compiled = tk.jit(function, device=device)
    compiled(view(normal(6, 6)).copy())
    ours, theirs = normal(6, 6), normal(6, 6)
    compiled(view(ours)), function(view(theirs))
    assert_same(ours, theirs)


def test_a_transposed_argument_is_read_in_place(monkeypatch):
    monkeypatch.setattr("tolk_mlir.runtime.cpu.dense", lambda array, buffer: array)
    x, compiled = normal(3, 5).T, tk.jit(lambda x: x.cumsum(0))
    compiled.lower(x)
    np.testing.assert_allclose(compiled(x), x.cumsum(0), 1e-6)


@pytest.mark.parametrize("shape", [(4, 4), (3, 5)])
def test_a_program_lowered_for_a_transposed_array_takes_it_as_indexed(shape, tmp_path):
    x, first_row = normal(*shape).T, tk.jit(lambda x: x[0] * 2)
    first_row(x)
    tk.export(first_row.lower(x), tmp_path / "f.tolk")
    for run in (first_row.lower(x), tk.load(tmp_path / "f.tolk")):
        for given in (x, x.copy()):
            np.testing.assert_array_equal(run(given), x[0] * 2)


@pytest.mark.parametrize(
    ("strides", "overlaps"), [((8, 8), True), ((0, 8), True), ((8, 16), True), ((16, 24), False)]
)
def test_a_write_to_an_array_that_overlaps_itself_is_refused(strides, overlaps):
    def mark(x):
        x[0, 1] = 5

    base = np.zeros(9)
    with pytest.raises(tk.outcome.InvalidProgram, match="share memory") if overlaps else nullcontext():
        tk.jit(mark)(np.lib.stride_tricks.as_strided(base, (3, 2), strides))
    assert list(np.flatnonzero(base)) == ([] if overlaps else [3])


def test_other_byte_orders_and_libraries():
    class Foreign:
        def __init__(self, array):
            self.__dict__["array"] = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    compiled, x = tk.jit(lambda x: x * 2), normal(5)
    for given in (x, x.astype(">f4"), Foreign(x), x):
        assert_same(compiled(given), x * 2)


def test_a_read_only_argument_is_not_written():
    compiled, x = tk.jit(lambda x: x.fill(1)), np.zeros(3)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"read-only|writeable"):
            compiled(np.broadcast_to(x, 3))
        assert not x.any()
        compiled(np.zeros(3))


def assign_element(x):
    np.zeros(3)[0] = x[0]


def accumulate_in_ordinary(x):
    total = np.zeros(3)
    total += x


def write_to_ambiguous_reshape(x):
    y = np.stack([x, x]).T + 1
    y.reshape(-1)[0] = 0
    return y


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "np.where"),
        (lambda x: float(x[0]), "astype"),
        (lambda x: x[x > 0], "data-dependent.*np.where"),
        (lambda x: np.nonzero(x), "np.nonzero.*data-dependent"),
        (lambda x: np.arange(5)[x.argmax()], "like="),
        (lambda x: np.arange(5)[x.argsort()], "like="),
        (lambda x: x[: x.argmax()], "np.arange"),
        (lambda x: np.fft.fft(x), "np.fft.fft is not supported"),
        (lambda x: np.frexp(x), "np.frexp"),
        (lambda x: np.subtract.reduce(x), "np.subtract.reduce"),
        (lambda x: np.add.reduceat(x, [0]), "np.add.reduceat"),
        (lambda x: np.pad(x, 1, "median"), "median"),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), "np.pad.*reflect_type"),
        (lambda x: x.tobytes(), "ndarray.tobytes"),
        (lambda x: x * 1j, "complex"),
        (assign_element, "astype|like="),
        (accumulate_in_ordinary, "like="),
    ],
)
def test_refusals_name_the_line_and_the_way_out(function, words):
    with pytest.raises(InvalidProgram, match=words) as error:
        tk.jit(function)(normal(3))
    assert error.value.location.file == __file__
    assert 0 <= error.value.location.line - function.__code__.co_firstlineno <= 2


def test_an_unknown_layout_is_refused_where_it_would_show():
    with pytest.raises(InvalidProgram, match="copy"):
        tk.jit(write_to_ambiguous_reshape)(normal(3))


def test_an_escaped_tracer_is_refused():
    leaked = []
    tk.jit(lambda x: leaked.append(x))(normal(3))
    with pytest.raises(InvalidProgram, match="return it"):
        leaked[0] + 1


def test_ops_have_names_and_places():
    def function(x):
        y = np.exp2(x)
        return np.exp(np.exp(y))

    (func,) = tk.jit(function).lower(normal(3)).module.ops
    found = [next(origins(op.location)) for op in func.block.ops if op.results]
    assert [name for name, _ in found] == ["exp20", "exp0", "exp1"]
    first = function.__code__.co_firstlineno
    assert [(p.line.data - first, p.column.data) for _, p in found] == [(1, 13), (2, 23), (2, 16)]


def test_a_widening_scalar_draws_a_remark():
    def remarks(function):
        return [remark for remark in tk.jit(function).lower(normal(4)).remarks if remark.origin == "jit"]

    (remark,) = remarks(lambda x: x / np.sqrt(4))
    assert "float64" in remark.message
    assert remark.location.file == __file__
    assert not remarks(lambda x: x / 2.0 + x.astype(np.float64))


def test_disallow_broadcast_acts_on_a_warm_function():
    compiled, x = (
        tk.jit(lambda x, y: np.where(x > 0, x + y, 0).var(0) + tk.nn.softmax(x).sum(0)),
        normal(2, 3),
    )
    compiled(x, x[0]), compiled(x, x[0])
    with settings.context(DISALLOW_BROADCAST=True):
        compiled(x, x)
        with pytest.raises(InvalidProgram, match="DISALLOW_BROADCAST"):
            compiled(x, x[0])


def test_default_types():
    double, joined = (
        tk.jit(lambda a: a * 2),
        tk.jit(lambda x: (tk.ops.materialize([1, 2]), tk.ops.mul(x, 0.5))),
    )
    x = integers(2, dtype=np.int8)
    assert [item.dtype for item in (double(1.5), double(1), *joined(x))] == ["f4", "i4", "i4", "f4"]
    with settings.context(DEFAULT_FLOAT="float64", DEFAULT_INT="int16"):
        assert [item.dtype for item in (double(1.5), double(1), *joined(x))] == ["f8", "i2", "i2", "f8"]
    assert tk.jit(np.exp)(1.0).dtype == np.float64


def test_threads_share_a_function():
    compiled, start = tk.jit(lambda x, a: project(x) * a), threading.Barrier(4)

    def work(number):
        start.wait()
        for step in range(40):
            x = normal(1 + (number + step) % 3, 5, seed=step)
            assert_same(compiled(x, float(number)), project(x) * float(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


ROWS = {"x": {0: "n"}}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(0) / (x.shape[0] + 1) * math.sqrt(len(x)),
        lambda x: x[1:] - x[:-1],
        lambda x: (x[::2], x[::-1], x[-3:], x[:2], x[2:5], x[: x.shape[0] // 2], x[-2::-3]),
        lambda x: np.where(np.tri(len(x), dtype=bool, like=x), x @ x.T, 0) @ x,
        lambda x: x * np.arange(x.shape[0], like=x)[:, None],
        lambda x: (x.reshape(-1, 2), x.T.reshape(x.size), np.zeros((x.shape[0] + 1, 2), like=x), x.shape),
        lambda x: (
            np.concatenate([x, x[1:]]),
            np.pad(x, 1),
            np.roll(x, 2, 0),
            np.repeat(x, 2, 0),
            np.tile(x, (2, 1)),
        ),
        lambda x: (np.sort(x, 0), x.cumsum(0), x.argmax(1), np.diagonal(x)),
        lambda x: x[1:].__iadd__(x[:-1]),
    ],
)
def test_one_dynamic_program_serves_every_size(function, device):
    assert (
        programs(function, [(normal(n, 4),) for n in (3, 5, 1, 0, 7, 70)], dynamic=ROWS, device=device) == 1
    )


@pytest.mark.parametrize("formula", [lambda n: n * n * n, lambda n: n * n * n % 1000, lambda n: n * 2**50])
def test_arithmetic_on_sizes_does_not_wrap(formula):
    def shifted(x):
        return x[:2] + formula(x.shape[0])

    compiled = tk.jit(shifted, dynamic={"x": {0: "n"}})
    for size in (7, 3_000_001, 9):
        x = np.zeros(size, np.float32)
        np.testing.assert_array_equal(compiled(x), shifted(x))


@pytest.mark.parametrize("triangle", [np.tril, np.triu])
def test_a_diagonal_may_be_any_integer(triangle):
    compiled, x = tk.jit(lambda x, k: triangle(x, k)), np.ones((3, 3))
    for k, alike in ((2**63 - 1, 9), (1, 1), (0, 0), (2**63 - 2, 9), (-(2**63), -9), (-1, -1)):
        np.testing.assert_array_equal(compiled(x, k), triangle(x, alike))


def test_the_triangle_op_takes_any_diagonal_too():
    compiled = tk.jit(lambda x, k: tk.ops.where(tk.ops.triangle(3, 3, k), x, 0.0))
    assert [compiled(np.ones((3, 3)), k).sum() for k in (2**63 - 1, 0, 1, 2**63 - 2)] == [9, 6, 8, 9]


def test_a_dynamic_size_raises_where_numpy_does():
    for function, size, error in (
        (lambda x: x.max(0), 0, ValueError),
        (lambda x: x[2], 2, IndexError),
        (lambda x: x.reshape(-1, 8), 3, ValueError),
        (lambda x: x + np.ones((4, 4)), 3, ValueError),
    ):
        compiled = tk.jit(function, dynamic=ROWS)
        agrees(function, normal(4, 4), run=compiled)
        with pytest.raises(error):
            compiled(normal(size, 4))
        with pytest.raises(InvalidProgram):
            compiled.lower(normal(4, 4)).run(normal(size, 4))


def test_dynamic_sizes_broadcast_and_branch():
    both = {"x": {0: "n"}, "y": {0: "m"}}
    calls = [(normal(n), normal(m)) for n, m in ((3, 3), (1, 4), (5, 5), (6, 1), (0, 1), (1, 1))]
    assert programs(lambda x, y: x + y, calls, dynamic=both) == 4
    assert (
        programs(lambda x: x if x.shape[0] > 2 else -x, [(normal(n),) for n in range(6)], dynamic=ROWS) == 2
    )


def test_misuse_of_dynamic():
    with pytest.raises(InvalidProgram, match="dynamic size"):
        tk.jit(lambda x: x + np.arange(x.shape[0]), dynamic=ROWS)(normal(3))
    with pytest.raises(InvalidProgram, match="n is 3"):
        tk.jit(lambda x, y: x + y, dynamic={"x": {0: "n"}, "y": {0: "n"}})(normal(3), normal(4))
    for dynamic in ({"y": {0: "n"}}, {"x": {2: "n"}}, {"x": {0: "a b"}}, {"x": {0: "d0"}}, {"x": [0]}):
        with pytest.raises(InvalidProgram):
            tk.jit(lambda x: x, dynamic=dynamic)(normal(3))
