"""Where two versions of a program part ways: the first op or launch whose values differ.

A right pass may also change a value a little. So the place is the first that drifts beyond the judge's
tolerance, and only if there is none the first that differs at all.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from tolk_mlir import interpreter
from tolk_mlir.artifact.program import ALIGNMENT
from tolk_mlir.dialects import kernel, tolk
from tolk_mlir.dialects.functions import origins, tensor_of
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.driver import Pipeline
from tolk_mlir.driver.isolate import isolate_launch
from tolk_mlir.driver.stages import entry_of, stage_of
from tolk_mlir.interpreter.graph import live_ops, shape_of
from tolk_mlir.outcome import CauseAt, Location, TolkError
from tolk_mlir.tools.homes import homes
from tolk_mlir.tools.inputs import Array
from tolk_mlir.tools.judge import Function, Judge, drift

_FAULTS = (IndexError, CauseAt, TolkError)


class _Suspect(NamedTuple):
    op: Operation
    drift: float


def _aligned(array: Array) -> Array:
    """A copy that lies as a kernel expects of a result or a temporary."""
    room = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _keys(value: SSAValue) -> list[Hashable]:
    """What a value that takes the place of another tends to keep: its name or its location, and its type."""
    assert isinstance(value.owner, Operation)
    names = [value.name_hint] if value.name_hint else []
    return [(key, value.type) for key in (*names, *origins(value.owner.location))]


class Blame:
    def __init__(
        self, judge: Judge, symbols: Mapping[str, int], function_of: Callable[[ModuleOp], Function]
    ) -> None:
        self.judge, self.symbols, self.function_of = judge, symbols, function_of

    def find(self, right: ModuleOp, wrong: ModuleOp, following: Pipeline) -> tuple[str, Location | None]:
        """Words that say where, and the place in the source. `following` are the passes yet to run."""
        if stage_of(wrong) == "graph":
            op = self._first(self._among_ops(right, wrong))
            if op is None:
                return "", None
            name = next(iter(homes(right, following)[op]), None)
            value = f"%{op.results[0].name_hint}" if op.results[0].name_hint else f"a {op.name}"
            return f", first at {value}" + (f" in kernel @{name}" if name else ""), location_of(op)
        search = self._among_stores if stage_of(right) == "graph" else self._among_launches
        launch = self._first(search(right, wrong))
        if not isinstance(launch, kernel.LaunchOp):
            return ", in the launch plan and not in one kernel" * (stage_of(right) != "graph"), None
        return f", first in kernel @{launch.kernel.data}", location_of(launch)

    def _first(self, suspects: Iterable[_Suspect]) -> Operation | None:
        slight = None
        for op, moved in suspects:
            if moved > self.judge.tolerance:
                return op
            slight = slight or (op if moved else None)
        return slight

    def _values(self, graph: ModuleOp) -> dict[SSAValue, Array]:
        function = entry_of(graph)
        assert isinstance(function, tolk.FuncOp)
        values: dict[SSAValue, Array] = dict(zip(function.block.args, self.judge.arguments, strict=True))
        with suppress(*_FAULTS):
            for op in filter(lambda op: op.results, live_ops(function)):
                results = interpreter.evaluate(op, [values[each] for each in op.operands], self.symbols)
                values.update(zip(op.results, results, strict=True))
        return {value: array for value, array in values.items() if isinstance(value.owner, Operation)}

    def _among_ops(self, right: ModuleOp, wrong: ModuleOp) -> Iterator[_Suspect]:
        old, new = self._values(right), self._values(wrong)
        heirs: dict[Hashable, list[SSAValue]] = {}
        for value in new:
            for key in _keys(value):
                heirs.setdefault(key, []).append(value)
        returned = dict(zip(entry_of(right).returned, entry_of(wrong).returned, strict=False))
        last = {key: value for value in old for key in _keys(value)}
        for value, array in old.items():
            found = [heir for key in _keys(value) if last[key] is value for heir in heirs.get(key, ())]
            found = [returned[value]] if returned.get(value) in new else list(dict.fromkeys(found))
            if found:
                assert isinstance(value.owner, Operation)
                yield _Suspect(value.owner, min(drift([new[heir]], [array]) for heir in found))

    def _launches(
        self, module: ModuleOp, function_of: Callable[[ModuleOp], Function]
    ) -> Iterator[tuple[kernel.LaunchOp, Sequence[Array] | None]]:
        """Runs one launch at a time, without an arena. Gives its buffers afterwards, or None if it fails."""
        program = entry_of(module)
        copies = map(_aligned, self.judge.arguments)
        state: dict[SSAValue, Array] = dict(zip(program.block.args, copies, strict=True))
        sizes = [np.empty((0, self.symbols[symbol]), np.uint8) for symbol in sorted(program.symbols)]
        for op in program.block.ops:
            if isinstance(op, kernel.DenseOp):
                state[op.result] = op.array
            elif isinstance(op, kernel.AllocOp):
                zeros = np.zeros(shape_of(op.result, self.symbols), tensor_of(op.result).dtype.numpy)
                state[op.result] = _aligned(zeros)
            elif isinstance(op, kernel.LaunchOp):
                arrays = [state[value] for value in dict.fromkeys(op.operands)]
                try:
                    function_of(isolate_launch(op))(*arrays, *sizes)
                except _FAULTS:
                    yield op, None
                    return
                yield op, arrays

    def _among_launches(self, right: ModuleOp, wrong: ModuleOp) -> Iterator[_Suspect]:
        before = self._launches(right, lambda module: partial(interpreter.run, module))
        for (launch, old), (_, new) in zip(before, self._launches(wrong, self.function_of), strict=False):
            yield _Suspect(launch, np.inf if old is None or new is None else drift(new, old))

    def _among_stores(self, graph: ModuleOp, wrong: ModuleOp) -> Iterator[_Suspect]:
        """A buffer has the name of the value that it holds, and its elements in some order."""
        values: dict[Hashable, list[Array]] = {}
        for value, array in self._values(graph).items():
            values.setdefault((value.name_hint, array.size), []).append(array)
        final = dict(zip(entry_of(wrong).returned, self.judge.wanted.results, strict=False))
        last_use = {value: op for op in entry_of(wrong).block.ops if op.next_op for value in op.operands}
        for launch, arrays in self._launches(wrong, self.function_of):
            if arrays is None:
                yield _Suspect(launch, np.inf)
                return
            for value, array in zip(dict.fromkeys(launch.operands), arrays, strict=True):
                if value in final and last_use[value] is launch:
                    yield _Suspect(launch, drift([array], [final[value]]))
                elif value.name_hint and (held := values.get((value.name_hint, array.size))):
                    ordered = [np.sort(array, None)]
                    yield _Suspect(launch, min(drift(ordered, [np.sort(each, None)]) for each in held))
