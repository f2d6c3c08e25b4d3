"""What a family of targets must say for itself when a tile function is expanded. All the rest is shared."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

from xdsl.dialects import llvm
from xdsl.ir import Operation

from tolk_mlir.algebra.index import ZERO, Condition, Index
from tolk_mlir.algebra.layout import Digit
from tolk_mlir.dialects import tile
from tolk_mlir.lowering.builder import Builder, Value
from tolk_mlir.lowering.indices import Indices
from tolk_mlir.lowering.tiles import Tile
from tolk_mlir.lowering.types import Type
from tolk_mlir.outcome import CauseAt, Phase, Unsupported
from tolk_mlir.targets.description import Target

if TYPE_CHECKING:
    from tolk_mlir.lowering.expansion import Expansion


ScanStep = tuple[Value, list[Value]]
"""Whether this thread comes after some others, and if so their totals."""


def unsupported(feature: str, detail: str) -> CauseAt:
    return CauseAt(Phase.BACKEND_CODEGEN, Unsupported(feature, detail))


class Backend(ABC):
    """One is made for each function. It opens the builder with the kernel ABI of `artifact.program`."""

    INPUT_ALIGNMENT: ClassVar[int]
    """What any buffer is aligned to, in bytes, beyond its element."""
    OUTPUT_ALIGNMENT: ClassVar[int]
    SCRATCH_ALIGNMENT: ClassVar[int]

    b: Builder
    indices: Indices
    """With a symbol for each of the sizes."""
    buffers: list[Value]
    scratch: Value
    error: Value
    threads: int = 1
    lane: Index = ZERO
    warp: Index = ZERO
    keeps_accesses_apart = False
    """Whether LLVM must be kept from merging the accesses that we have not."""

    @abstractmethod
    def __init__(self, function: tile.FuncOp, sizes: Sequence[str], target: Target) -> None: ...

    @abstractmethod
    def for_each_task(self, extents: Sequence[Index], body: Callable[[Sequence[Index]], None]) -> None:
        """Emit `body(position)` so that it runs for this call's points of the grid."""

    @abstractmethod
    def finish(self) -> llvm.FuncOp: ...

    @abstractmethod
    def load(self, type_: Type, address: Value, mask: Value | None, align: int) -> Value:
        """Consecutive elements. Masked lanes give zero, and touch no memory. `align` is in bytes."""

    def load_once(self, type_: Type, address: Value, align: int) -> Value:
        """As `load` with no mask, of what the caches need not keep."""
        return self.load(type_, address, None, align)

    @abstractmethod
    def store(
        self, value: Value, address: Value, mask: Value | None, align: int, streaming: bool
    ) -> None: ...

    def masks(self, element: Type) -> bool:
        """Whether a masked access to a vector of these is about as cheap as a plain one."""
        return False

    def gathers(self, element: Type) -> bool:
        """Whether `gather` and `scatter` of these do better than an access for each lane."""
        return False

    def gather(self, type_: Type, addresses: Value, mask: Value) -> Value:
        return self.b.intrinsic_effect(
            "llvm.masked.gather", [type_], addresses, mask, self.b.const(type_, 0)
        )[0]

    def scatter(self, value: Value, addresses: Value, mask: Value) -> None:
        self.b.intrinsic_effect("llvm.masked.scatter", [], value, addresses, mask)

    def prefetch(self, address: Value) -> None:
        """It may do nothing."""
        return

    def writers(self, digits: Sequence[Digit]) -> Condition:
        """Which threads store a tile that has only these lane and warp digits: the others hold copies."""
        return ()

    def across_threads(
        self,
        expansion: Expansion,
        values: list[Value],
        digits: Sequence[Digit],
        combine: Callable[[Value, Value], Value],
    ) -> list[Value]:
        """Each of `values` combined over the threads that differ only in `digits`, for all those threads."""
        raise unsupported("threads", f"{self.b.target.name} has no lanes or warps")

    def scan_threads(
        self,
        expansion: Expansion,
        totals: list[Value],
        digit: Digit,
        below: Sequence[Digit],
        combine: Callable[[Value, Value], Value],
    ) -> tuple[list[ScanStep], list[Value]]:
        """What comes before this thread along `digit`, and the totals, which are alike along `below`."""
        raise unsupported("threads", f"{self.b.target.name} has no lanes or warps")

    def tensor_core(self, expansion: Expansion, op: tile.DotOp) -> Tile:
        raise unsupported("tensor_core", f"{self.b.target.name} has no tensor core {op.core.data}")

    def takes(self, expansion: Expansion, op: Operation) -> bool:
        """Whether `expand` is to have this op even if `Expansion` knows it."""
        return False

    def expand(self, expansion: Expansion, op: Operation) -> None:
        """Any op that `Expansion` does not know, such as a barrier."""
        raise unsupported(op.name, f"{op.name} cannot be lowered for {self.b.target.name}")
