"""A quick slice of what `fuzz.py` does at length."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz import STAGES, failure_of, shrink
from guard_pages import run_fenced
from lines import generate
from programs import Program

import tolk_mlir as tk


def assert_right(program, *stages, **options):
    failure = failure_of(program, stages, **options)
    assert failure is None, f"{failure.stage}: {failure.detail}\n{program}"


@pytest.mark.parametrize("seed", range(100, 160))
def test_tracing_and_fusion(seed):
    assert_right(generate(seed), "numpy", "import", "graph", "kernel")


@pytest.mark.parametrize("seed", range(20))
def test_chains_of_views(seed):
    assert_right(generate(seed, "views"), "numpy", "kernel")


@pytest.mark.parametrize("seed", range(200, 210))
def test_tiles_and_device(seed, device):
    assert_right(generate(seed), "tile", "device", "fenced after", device=device)


@pytest.mark.parametrize("seed", range(300, 310))
def test_random_schedules(seed):
    assert_right(generate(seed), "tile", "device", "strided", "fenced before", "fenced after", schedule=seed)


def test_a_planted_fault_is_found_at_its_stage(monkeypatch):
    """The tiler feeds the tail of a maximum zeros."""
    monkeypatch.setattr("tolk_mlir.passes.tiling.tiler.identity", lambda kind, dtype: dtype.scalar(0))
    program = Program({"a0": -np.arange(1, 38, dtype=np.float32)}, ("v0 = a0.max()",), ("v0",))
    assert failure_of(program)[:2] == ("tile", "mismatch")


def test_a_planted_overrun_is_found():
    """The kernel is told of one element more than its output has."""
    program = tk.jit(lambda x: -x, dynamic={"x": {0: "n"}}).lower(np.ones(9, np.float32)).program
    source, result = program.buffers
    short = replace(program, buffers=(source, replace(result, shape=(result.shape[0] - 1,))))
    with pytest.raises(AssertionError, match="past the end"):
        run_fenced(short, [np.ones(9, np.float32)], at_end=True)


def test_a_failure_shrinks_to_its_line():
    program = next(p for p in map(generate, range(1000)) if len(p.lines) > 4 and "np.pad" in p.lines[2])
    small = shrink(replace(program, symbols=()), lambda candidate: "np.pad" in candidate.source)
    assert len(small.lines) == 1


@pytest.mark.parametrize(
    ("line", "symbols"),
    [
        pytest.param("v0 = np.sign(a0.sum().astype(np.int16)).transpose([])", (), id="a scalar's astype"),
        pytest.param("v0 = a0[np.clip(a0, 0, a0.shape[0] - 1)]", (5,), id="a size compared with 2**63"),
    ],
)
def test_past_failure(line, symbols):
    assert_right(Program({"a0": np.arange(5) * 2 - 3}, (line,), ("v0",), symbols), *STAGES)


@pytest.mark.parametrize(
    "source",
    [
        "np.ones_like(x)",
        "np.exp(np.ones_like(x))",
        "x[:0]",
        "x * 0 + x.sum()",
        "np.pad(x[:, None], ((0, 0), (1, 0)))[:, 0]",
    ],
)
def test_an_index_is_checked_even_where_its_value_does_not_matter(source, device):
    gather = tk.jit(eval(f"lambda x, i: ({source})[i]", {"np": np}), device=device)
    with pytest.raises(IndexError):
        gather(np.ones(4, np.float32), np.int64([0, 4, 1]))


@pytest.mark.parametrize(
    "source",
    [
        "x.sum(())",
        "x[0, 0].sum()",
        "x.mean(())",
        "np.einsum('ij->i', x)",
        "np.einsum('ij->ji', x)",
        "np.einsum('ij,ij->ij', x, -x)",
        "x @ -x.T",
        "np.tensordot(x, -x, 0)",
        "np.outer(x, -x)",
    ],
)
def test_a_sum_of_one_term_starts_from_zero(source):
    function, x = eval(f"lambda x: {source}", {"np": np}), np.full((3, 1), -0.0, np.float32)
    assert np.array_equal(np.signbit(tk.jit(function)(x)), np.signbit(function(x)))


@pytest.mark.parametrize(
    "source", ["x.T.reshape(-1)[::-1]", "x[:, 1:].reshape(-1)[::-1]", "x.T.ravel()[::-1].cumsum()"]
)
def test_a_flattened_view_of_symbolic_size_is_flipped(source, device):
    function = eval(f"lambda x: {source}")
    flipped = tk.jit(function, device=device, dynamic={"x": {0: "m", 1: "n"}})
    for x in (np.arange(15).reshape(3, 5), np.arange(38).reshape(19, 2)):
        assert np.array_equal(flipped(x), function(x))


def test_a_strided_load_whose_last_vectors_are_masked_off_reads_nothing_there():
    text = """
        kernel.program @f(%x: f32[2]) {
          %y = kernel.alloc : f32[2, 15, 16]
          kernel.launch @k(%x, %y)
          kernel.return %y
        }
        tile.func @k(%x: in f32[2], %y: out f32[2, 15, 16])
            dims (k = [vector 16], i = [register 2]) operations 0 {
          tile.for m from 0 to 15 {
            %0 = tile.load %x[2*k + (m floordiv 3) + (m mod 3) + i - 4] where ((m floordiv 3) < 3,
                (m floordiv 3) >= 2, 2*k + (m mod 3) < 3, 2*k + (m mod 3) >= 2, k < 2) : f32<i, k>
            tile.store %0 to %y[240*i + 16*m + k]
            tile.yield
          }
        }"""
    x, expected = np.float32([3, 5]), np.zeros((2, 15, 16), np.float32)
    expected[:, 6, 1] = expected[:, 8, 0] = x
    np.testing.assert_array_equal(run_fenced(tk.compile(text).program, [x], at_end=True)[0], expected)


def test_a_product_with_no_rows_at_all_is_scheduled():
    lines = ("v0 = np.einsum('bck,ock->bo', a0[1:1:-2], a1)",)
    arguments = {"a0": np.ones((5, 2, 2), np.float32), "a1": np.ones((2, 2, 2), np.float32)}
    with tk.settings.context(BEAM_STRICT_MODE=True):
        assert_right(Program(arguments, lines, ("v0",), (5,)), "kernel", "device")
