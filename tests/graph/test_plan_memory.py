"""Temporaries that are live together never overlap, and those that are not share memory."""

import itertools

import numpy as np
import pytest
from helpers import check, normal
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from tolk_mlir import ops, settings
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, Index
from tolk_mlir.artifact.program import ALIGNMENT
from tolk_mlir.dialects import kernel
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.passes.kernel.plan_memory import PlanMemoryPass

N, M = Index.var("n"), Index.var("m")


@pytest.mark.parametrize("seed", range(20))
def test_live_temporaries_are_apart(seed):
    random = np.random.default_rng(seed)
    sizes = [ONE, ONE, ONE, N, N + 3, N * M, (N + 1) // 2]
    tensors = [Tensor(DType.I8, (sizes[random.integers(7)] * int(random.integers(300)),)) for _ in range(40)]
    allocs = [kernel.AllocOp.make((), [tensor]) for tensor in tensors]
    taken = [np.clip(step + random.integers(-6, 1, 3), 0, 39) for step in range(44)]
    launches = [
        kernel.LaunchOp.make([allocs[each].result for each in places], kernel="k", repeat=None)
        for places in taken
    ]
    program = kernel.ProgramOp.make(body=Block([*allocs, *launches, kernel.ReturnOp.make()]), sym_name="p")
    PlanMemoryPass().apply(Context(), ModuleOp([program]))
    steps = [[step for step, places in enumerate(taken) if each in places] for each in range(40)]
    for symbols in ({"n": 0, "m": 5}, {"n": 1, "m": 0}, {"n": 77, "m": 3}):
        starts = [alloc.offset.data.evaluate(symbols) for alloc in allocs]
        ends = [start + tensor.size.evaluate(symbols) for start, tensor in zip(starts, tensors, strict=True)]
        assert all(start % ALIGNMENT == 0 for start in starts)
        for a, b in itertools.combinations([each for each in range(40) if steps[each]], 2):
            if steps[a][0] <= steps[b][-1] and steps[b][0] <= steps[a][-1]:
                assert min(ends[a], ends[b]) <= max(starts[a], starts[b])


def chain(x):
    for _ in range(6):
        x = ops.materialize(x[::-1] + 1)
    return x * 2


@pytest.mark.parametrize("dynamic", [None, {"x": {0: "n"}}])
@pytest.mark.parametrize(("apart", "buffers"), [(False, 2), (True, 6)])
def test_a_chain_needs_two_buffers(dynamic, apart, buffers):
    with settings.context(NO_MEMORY_PLANNER=apart):
        assert check(chain, normal(32), dynamic=dynamic).program.arena.evaluate({"n": 32}) == buffers * 128
