"""Expand every tile function into an `llvm.func` over registers, with the kernel ABI of its target.

    %y = tile.apply add %x, %x : f32<t>     ->     four of     llvm.fadd %x0, %x0 : vector<16xf32>

The launch plan stays. What it needs to know of a kernel moves into the function's `kernel.*` attributes, and
functions that differ only in their names become one.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from xdsl.context import Context
from xdsl.dialects import llvm
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.index import Index, product
from tolk_mlir.dialects import kernel, tile
from tolk_mlir.dialects.attributes import IndexAttr, NamesAttr
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.named import buffer_of
from tolk_mlir.lowering import early
from tolk_mlir.lowering.backend import Backend
from tolk_mlir.lowering.expansion import Expansion
from tolk_mlir.lowering.foreign import OUR_OWN
from tolk_mlir.lowering.program import TARGET, kernel_text
from tolk_mlir.lowering.work import estimate_work
from tolk_mlir.outcome import located
from tolk_mlir.targets import get_target

_BACKENDS = {
    "cpu": ("tolk_mlir.lowering.cpu_backend", "CpuBackend"),
    "nvptx": ("tolk_mlir.lowering.nvptx.backend", "NvptxBackend"),
}


@dataclass(frozen=True)
class TileToLLVMPass(ModulePass):
    name = "tile-to-llvm"

    target: str = "host"
    merge_accesses: bool = True
    """Whether neighbouring elements may be loaded and stored as one vector."""
    hardware_math: bool = True
    """Whether math functions may use the target's own instructions, where those are accurate enough."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = [function for function in op.ops if isinstance(function, tile.FuncOp)]
        if not functions and TARGET in op.attributes:
            return
        if all(each.dialect_name() != "llvm" for each in op.ops):
            OUR_OWN.add(op)
        launches: dict[str, list[kernel.LaunchOp]] = {function.sym_name.data: [] for function in functions}
        for program in op.ops:
            for launch in program.block.ops if isinstance(program, kernel.ProgramOp) else ():
                if isinstance(launch, kernel.LaunchOp):
                    launches.setdefault(launch.kernel.data, []).append(launch)
        lowered: dict[Hashable, StringAttr] = {}
        shared: dict[str, Operation] = {}
        for function in functions:
            own = launches[function.sym_name.data]
            aligned = tuple(_is_aligned(argument, own) for argument in function.block.args)
            name = lowered.setdefault((aligned, _structure(function)), function.sym_name)
            if name is function.sym_name:
                with located(location_of(function)):
                    made = self._lower(function, aligned, shared)
                    op.body.block.insert_op_before(made, function)
                    if len(functions) > 1:
                        early.offer(made, get_target(self.target), partial(kernel_text, made, shared))
            for launch in own:
                launch.kernel = name
            op.body.block.erase_op(function)
        op.body.block.add_ops(shared.values())
        op.attributes[TARGET] = StringAttr(self.target)

    def _lower(
        self, function: tile.FuncOp, aligned: tuple[bool, ...], shared: dict[str, Operation]
    ) -> llvm.FuncOp:
        target, sizes = get_target(self.target), tuple(sorted(function.symbols()))
        module, name = _BACKENDS[target.family]
        backend: Backend = getattr(import_module(module), name)(function, sizes, target)
        expansion = Expansion(
            function, backend, merge_accesses=self.merge_accesses, hardware_math=self.hardware_math
        )
        expansion.run(aligned)
        result = backend.finish()
        shared.update(backend.b.globals)
        operations, traffic = estimate_work(function)
        figures = {
            "tasks": product(extent for _, extent in function.grid.data),
            "threads": Index.of(backend.threads),
            "scratch": expansion.scratch,
            "operations": operations,
            "traffic": traffic,
        }
        result.attributes["kernel.buffers"] = ArrayAttr(function.block.arg_types)
        result.attributes["kernel.sizes"] = NamesAttr(sizes)
        result.attributes.update({f"kernel.{key}": IndexAttr(value) for key, value in figures.items()})
        result.location = function.location
        return result


def _is_aligned(argument: BlockArgument, launches: list[kernel.LaunchOp]) -> bool:
    """A caller's array is aligned only to its element, even where a kernel does nothing but write it."""
    allocated = all(isinstance(launch.operands[argument.index].owner, kernel.AllocOp) for launch in launches)
    return allocated and buffer_of(argument).access != "in"


def _structure(function: tile.FuncOp) -> Hashable:
    """Equal for two functions only if they differ in nothing but their names and locations."""
    numbers: dict[SSAValue, int] = {}
    parts = []
    for op in function.walk():
        defined = (*op.results, *(argument for region in op.regions for argument in region.block.args))
        properties = tuple(value for key, value in sorted(op.properties.items()) if key != "sym_name")
        operands = tuple(numbers[operand] for operand in op.operands)
        parts.append(
            (type(op), properties, operands, tuple(value.type for value in defined), op.next_op is None)
        )
        numbers.update({value: len(numbers) + i for i, value in enumerate(defined)})
    return parts[0][:-1], *parts[1:]
