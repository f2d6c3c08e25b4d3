"""Split a graph in two, given which of its arguments are weights that do not change.

    prepare(weights)         -> what depends on them alone, with the factors of matrix products packed
    main(arguments, those)   -> the graph's results

So a batch norm leaves one scale and one shift for its convolution's epilogue, and a product reads its weights
in the order in which they lie. The weights never enter the IR, so both programs are cached like any other.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from tolk_mlir.algebra.index import estimate
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.tolk import tensor_of
from tolk_mlir.driver.compilation import SEARCH
from tolk_mlir.driver.fallback import SCHEDULE
from tolk_mlir.driver.pipeline import Pipeline, Step
from tolk_mlir.frontends.packing import pack_products
from tolk_mlir.passes.graph.editor import functions_of, remove_dead, replace_uses
from tolk_mlir.targets import Target

SMALL_BYTES = 1 << 16
"""A value larger than this is kept only if it is no larger than what it is made from."""


class Split(NamedTuple):
    prepare: ModuleOp
    sources: list[int]
    """The arguments of the graph that `prepare` takes."""
    dropped: list[int]
    """Those that the graph no longer takes. It takes the results of `prepare` after the rest."""


class _Frozen:
    """The values that depend on no argument but weights, each with the bytes of weights behind it."""

    def __init__(self, function: tolk.FuncOp, weights: Collection[SSAValue]) -> None:
        self.bytes = {weight: _bytes(weight) for weight in weights}
        for op in function.block.ops:
            if op.results and all(operand in self.bytes for operand in op.operands) and _is_static(op):
                behind = sum(self.bytes[operand] for operand in op.operands)
                size = sum(map(_bytes, op.results))
                if isinstance(op, tolk.ViewOp) or not behind:
                    self.bytes.update(dict.fromkeys(op.results, behind))
                elif size <= max(behind, SMALL_BYTES) or isinstance(op, tolk.MaterializeOp):
                    self.bytes.update(dict.fromkeys(op.results, size))
                elif isinstance(op, tolk.PadOp):
                    self.bytes[op.result] = behind


def _bytes(value: SSAValue) -> int:
    return estimate(tensor_of(value).size) * tensor_of(value).dtype.itemsize


def _is_static(op: Operation) -> bool:
    sizes = [extent for result in op.results for extent in tensor_of(result).shape]
    return all(size.is_constant for size in (*sizes, *(op.sizes() if isinstance(op, tolk.GraphOp) else ())))


def _needed_by(values: Sequence[SSAValue], block: Block) -> list[Operation]:
    needed = {value.owner for value in values}
    for op in reversed(list(block.ops)):
        if op in needed:
            needed.update(operand.owner for operand in op.operands)
    return [op for op in block.ops if op in needed]


def split(module: ModuleOp, weights: Collection[int], target: Target) -> Split | None:
    """Changes `module` into the main program. Returns None if there is nothing to prepare."""
    (function,) = functions_of(module)
    block = function.block
    arguments = list(block.args)
    given = [arguments[place] for place in weights]
    if target.family == "cpu":
        pack_products(
            function, {value for value, size in _Frozen(function, given).bytes.items() if size}, target
        )

    frozen, kept = _Frozen(function, given).bytes, dict[SSAValue, None]()
    for op in block.ops:
        for value in () if op.results and op.results[0] in frozen else op.operands:
            while frozen.get(value) and isinstance(value.owner, tolk.ViewOp | tolk.PadOp):
                value = value.owner.input
            if frozen.get(value) and not isinstance(value, BlockArgument):
                kept[value] = None
    if not kept:
        return None

    ops, body = _needed_by(list(kept), block), Block()
    used = {operand for op in ops for operand in op.operands}
    sources = [place for place in weights if arguments[place] in used]
    copies: dict[SSAValue, SSAValue] = {
        arguments[place]: _new_argument(body, arguments[place]) for place in sources
    }
    body.add_ops([op.clone(copies) for op in ops])
    body.add_op(tolk.ReturnOp.make([copies[value] for value in kept]))
    prepare = tolk.FuncOp.make(body=body, sym_name=f"{function.sym_name.data}_prepare", requirements=())

    for number, value in enumerate(kept):
        argument = _new_argument(block, value)
        argument.name_hint = f"prepared{number}"
        replace_uses(value, argument)
    remove_dead(function)
    dropped = [place for place in sources if arguments[place].first_use is None]
    for place in dropped:
        block.erase_arg(arguments[place])
    return Split(ModuleOp([prepare]), sources, dropped)


def for_one_run(pipeline: Pipeline) -> Pipeline:
    """The passes for `prepare`, which takes far longer to compile than to run."""
    step = next(step for step in pipeline if step.name == SCHEDULE)
    pipeline.replace(SCHEDULE, Step(SCHEDULE, **step.options, vectorize=False))
    return pipeline.remove(SEARCH) if SEARCH in pipeline.names else pipeline


def _new_argument(block: Block, like: SSAValue) -> SSAValue:
    argument = block.insert_arg(like.type, len(block.args))
    argument.name_hint = like.name_hint
    return argument
