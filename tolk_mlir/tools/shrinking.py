"""Smaller modules to try in place of one, and the search among them.

The main move keeps a subset of the entry function's ops or launches. What they read from the others becomes
an argument, and what only the others read becomes a result, so any subset is a program. Delta debugging picks
the subsets. The other moves take out one op at a time, at any depth: a chain gets shorter, or a store goes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.traits import IsTerminator, SymbolOpInterface

from tolk_mlir.dialects import kernel, named, tolk
from tolk_mlir.dialects.functions import DenseBase, EntryOp
from tolk_mlir.driver.verify import verify
from tolk_mlir.outcome import CauseAt
from tolk_mlir.passes.graph.editor import replace_uses

Test = Callable[[ModuleOp], bool]

_SOURCES = (tolk.ConstantOp, tolk.IotaOp, DenseBase, kernel.AllocOp)
"""They stay for as long as anything reads them."""


def size_of(module: ModuleOp) -> int:
    """Its ops, without the functions and their terminators."""
    return sum(
        not (op.has_trait(IsTerminator) or op.has_trait(SymbolOpInterface)) for op in module.body.walk()
    )


def shrink(module: ModuleOp, test: Test) -> ModuleOp:
    """A module that passes `test`, as none does that is one move smaller. Only valid ones are tested."""

    def accepts(candidate: ModuleOp) -> bool:
        return _is_valid(candidate) and test(candidate)

    while True:
        before = size_of(module)
        module = _by_single_ops(_by_subsets(module, accepts), accepts)
        if size_of(module) == before:
            return module


def _is_valid(module: ModuleOp) -> bool:
    try:
        verify(module)
    except CauseAt:
        return False
    return True


def _entries(module: ModuleOp) -> list[EntryOp]:
    return [op for op in module.ops if isinstance(op, EntryOp)]


def _units(module: ModuleOp) -> list[Operation]:
    ops = (op for entry in _entries(module) for op in entry.block.ops)
    return [op for op in ops if not isinstance(op, _SOURCES) and not op.has_trait(IsTerminator)]


def _by_subsets(module: ModuleOp, accepts: Test) -> ModuleOp:
    parts = 2
    while (count := len(_units(module))) > 1:
        parts = min(parts, count)
        edges = [count * part // parts for part in range(parts + 1)]
        runs = [set(range(start, end)) for start, end in pairwise(edges)]
        removals = [set(range(count)) - run for run in runs] + runs * (parts > 2)
        for number, removed in enumerate(removals):
            if accepts(candidate := _without(module, removed)):
                module, parts = candidate, 2 if number < parts else parts - 1
                break
        else:
            if parts == count:
                break
            parts *= 2
    return module


def _written(op: Operation, module: ModuleOp) -> Sequence[SSAValue]:
    if not isinstance(op, kernel.LaunchOp):
        return op.results
    function = next(each for each in module.ops if each.properties.get("sym_name") == op.kernel)
    if not isinstance(function, named.KernelBase):
        return [value for value in op.operands if isinstance(value.owner, kernel.AllocOp)]
    pairs = zip(op.operands, function.block.args, strict=True)
    return [value for value, parameter in pairs if named.buffer_of(parameter).access != "in"]


def _without(original: ModuleOp, positions: set[int]) -> ModuleOp:
    module = original.clone()
    units = _units(module)
    removed = dict.fromkeys(units[position] for position in sorted(positions))
    for entry in _entries(module):
        end, gone = entry.block.last_op, [op for op in entry.block.ops if op in removed]
        assert end is not None
        lost = dict.fromkeys(value for op in gone for value in _written(op, module))
        made = [value for op in entry.block.ops if op not in removed for value in _written(op, module)]
        read_before = {value for op in gone for value in op.operands}
        returned = [value for value in end.operands if value not in lost]
        end.operands = []
        for op in gone:
            op.operands = []
        for value in lost:
            if isinstance(value.owner, Operation) and value.first_use:
                replace_uses(value, _new_argument(entry, value))
        for value in dict.fromkeys(made):
            # A buffer's one use is the launch that writes it.
            is_buffer = isinstance(value.owner, kernel.AllocOp)
            if (
                value in read_before
                and value not in (*returned, *lost)
                and value.uses.get_length() <= is_buffer
            ):
                if isinstance(value.owner, kernel.AllocOp):
                    value.owner.offset = value.owner.offset.new(None)
                    returned.append(value)
                elif isinstance(value.owner, Operation) and not isinstance(value.owner, _SOURCES):
                    returned.append(value)
        end.operands = returned
        for op in gone:
            entry.block.erase_op(op)
    return _tidied(module)


def _new_argument(entry: EntryOp, like: SSAValue) -> SSAValue:
    argument = entry.block.insert_arg(like.type, len(entry.block.args))
    argument.name_hint = like.name_hint
    return argument


def _tidied(module: ModuleOp) -> ModuleOp:
    """Without the ops, kernels and arguments that nothing uses."""
    launched = {op.kernel for op in module.walk() if isinstance(op, kernel.LaunchOp)}
    for op in list(module.body.walk(reverse=True, region_first=True)):
        unused = op.results and not op.regions and not any(value.first_use for value in op.results)
        if unused or (isinstance(op, named.KernelBase) and op.sym_name not in launched):
            Rewriter.erase_op(op)
    for entry in _entries(module):
        for argument in reversed(entry.block.args):
            if not argument.first_use:
                symbols, place = entry.symbols, argument.index
                entry.block.erase_arg(argument)
                if entry.symbols != symbols and not _is_valid(module):
                    entry.block.insert_arg(argument.type, place).name_hint = argument.name_hint
    return module


def _by_single_ops(module: ModuleOp, accepts: Test) -> ModuleOp:
    position = 0
    while position < sum(1 for _ in module.body.walk()):
        smaller = (each for each in _without_op(module, position) if size_of(each) < size_of(module))
        if (candidate := next(filter(accepts, smaller), None)) is None:
            position += 1
        else:
            module = candidate
    return module


def _without_op(original: ModuleOp, position: int) -> Iterator[ModuleOp]:
    def copy() -> tuple[ModuleOp, Operation]:
        module = original.clone()
        return module, next(islice(module.body.walk(), position, None))

    model = next(islice(original.body.walk(), position, None))
    if not model.results and not model.has_trait(IsTerminator):
        module, op = copy()
        Rewriter.erase_op(op)
        yield _tidied(module)
    if len(model.results) == 1:
        for number in (n for n, value in enumerate(model.operands) if value.type == model.results[0].type):
            module, op = copy()
            replace_uses(op.results[0], op.operands[number])
            yield _tidied(module)
        if isinstance(model, _SOURCES) and isinstance(model.parent_op(), tolk.FuncOp):
            module, op = copy()
            entry = op.parent_op()
            assert isinstance(entry, EntryOp)
            replace_uses(op.results[0], _new_argument(entry, op.results[0]))
            yield _tidied(module)
