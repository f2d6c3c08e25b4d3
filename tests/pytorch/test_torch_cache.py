"""The cache of builds by their ATen graph."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch_support import check, compiled

from tolk_mlir import settings
from tolk_mlir.cache import identity, table
from tolk_mlir.driver.watching import Watcher, watching
from tolk_mlir.frontends.torch import building, known_ops
from tolk_mlir.frontends.torch.aten.registry import lowers

X = torch.linspace(-1, 1, 24).reshape(4, 6)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEDB", str(tmp_path / "cache"))
    # The tests must pass while someone edits the tree.
    monkeypatch.setattr(identity, "_unchanged", lambda files: True)
    table.TORCH.forget()
    known_ops._shipped_names.cache_clear()


def run(function, *arguments, **options):
    """The result, and whether the graph was imported."""
    with mock.patch.object(building, "build", wraps=building.build) as build, torch.no_grad():
        return compiled(function, **options)(*arguments), build.called


def is_imported(function, *arguments, **options):
    """The result must be eager mode's, to the sign of a zero."""
    result, imported = run(function, *arguments, **options)
    expected = function(*arguments)
    torch.testing.assert_close(result, expected)
    assert torch.equal(result.signbit(), expected.signbit()) and result.stride() == expected.stride()
    return imported


def test_whatever_changes_the_result_is_a_miss():
    cases = [
        (lambda x: x * 0.0, X),
        (lambda x: x * -0.0, X),
        (lambda x: x + 0.0, X),
        (lambda x: x * 0.0, X.double()),
        (lambda x: x * 0.0, X.T.contiguous().T),
        (lambda x: x[:, :4].add(x[:, 2:], alpha=2), X),
        (lambda x: x[:, :4].add(x[:, 2:], alpha=3), X),
        (lambda x: x * torch.tensor([1.0, 2, 3, 4, 5, 6]), X),
        (lambda x: x * torch.tensor([1.0, 2, 3, 4, 5, 7]), X),
    ]
    assert all(is_imported(*case) for case in cases)
    table.TORCH.forget()
    assert not any(is_imported(*case) for case in cases)
    with settings.context(NOOPT=True):
        assert is_imported(*cases[0])


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"freeze": True, "weights": "int8/channel"}])
def test_a_hit_reads_the_weights_of_its_own_model(options):
    first, second = (torch.nn.Linear(64, 32) for _ in range(2))
    x = torch.randn(16, 64)
    assert run(first, x, **options)[1]
    result, imported = run(second, x, **options)
    assert not imported
    table.TORCH.forget()
    with settings.context(CACHELEVEL=0):
        fresh, imported = run(second, x, **options)
    assert imported and torch.equal(result, fresh)
    assert run(second, x, freeze=not options)[1]


def test_a_hit_draws_seeds_writes_inputs_and_can_be_recorded():
    def step(x):
        x += torch.rand_like(x)

    first, second = torch.zeros(8), torch.zeros(8)
    assert [run(step, x)[1] for x in (first, second)] == [True, False]
    assert second.all() and not torch.equal(first, second)
    assert is_imported(torch.nn.ReLU(), X)
    (lowered,) = check(torch.nn.ReLU(), X)
    assert "kernel.func" in lowered.text("kernel")


def test_what_the_key_does_not_cover_is_imported_each_time():
    relu = torch.nn.ReLU()
    assert is_imported(relu, X) and not is_imported(relu, X)
    assert is_imported(relu, X, pipeline=lambda passes: passes)
    assert is_imported(relu, X, dynamic=True) and is_imported(relu, X, dynamic=True)
    with watching(Watcher()):
        assert is_imported(relu, X)
    with mock.patch.dict(known_ops.LOWERINGS):
        lowers("relu")(lambda out, x: x)
        assert torch.equal(run(relu, X)[0], X)
    assert not is_imported(relu, X)


def test_a_hit_in_a_new_process_imports_no_compiler():
    """The first run is in a new process too, as other tests declare settings, which are part of the key."""
    script = """
import sys, torch
model, x = torch.nn.Linear(6, 8), torch.randn(4, 6)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="tolk", options={"freeze": True})(x), model(x))
print("xdsl" in sys.modules)
"""
    imported = [subprocess.check_output([sys.executable, "-c", script], text=True).strip() for _ in range(2)]
    assert imported == ["True", "False"]
