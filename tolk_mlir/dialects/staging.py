"""The tile ops that move matrices through a GPU's shared memory, ahead of the dots that need them.

    %a = tile.queue 4 : scratch bf16[128, 64]
    tile.producer {
      tile.for k from 0 to 16 {
        tile.copy %x[1024*r + 64*k + c] to %a[64*r + c]
        tile.yield
      }
    }
    tile.for k from 0 to 16 carrying (%sum = %zero) {
      tile.receive %a
      %left = tile.load %a[64*m + d] : bf16<d, m>
      ...
      tile.release %a

They say when bytes move and where they lie, so leaving out a wait changes no result in the interpreter. The
simulator is what checks that.
"""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, region_def, result_def, traits_def
from xdsl.traits import MemoryAllocEffect, MemoryWriteEffect, NoTerminator

from tolk_mlir.algebra.index import Condition, Index
from tolk_mlir.dialects.attributes import BufferType, ConditionAttr, IndexAttr
from tolk_mlir.dialects.named import KernelBase, NamedOp, buffer_of
from tolk_mlir.dialects.syntax import require

CLUSTER = 2
PRODUCER_THREADS = 128
"""Registers are handed over by whole warpgroups, so a producer is one, though only one thread of it works."""


def _require_count(count: IndexAttr, least: int, most: int) -> None:
    number = count.data
    require(number.is_constant and least <= number.offset <= most, f"{number} is not from {least} to {most}")


class MatrixBase(NamedOp):
    """Scratch for a matrix, whose 16-byte pieces are shuffled so that columns spread over the banks."""

    RESULT_TYPE = BufferType
    result = result_def(BufferType)
    traits = traits_def(MemoryAllocEffect())

    @property
    def slots(self) -> int:
        return 1

    def verify_(self) -> None:
        access, dtype, shape = buffer_of(self.result)
        require(isinstance(self.parent_op(), KernelBase), "it must be at the top of its function")
        require(access == "scratch", "only scratch can be allocated")
        require(
            len(shape) == 2 and all(n.is_constant and n.offset for n in shape),
            "it needs two constant extents",
        )
        whole = int(shape[0]) % 8 == 0 and int(shape[1]) * dtype.itemsize % 32 == 0
        require(whole, "it needs a multiple of 8 rows, each a multiple of 32 bytes")


@irdl_op_definition
class MatrixOp(MatrixBase):
    name = "tile.matrix"
    SYNTAX = ": types"


@irdl_op_definition
class QueueOp(MatrixBase):
    """Room for `depth` matrices. A copy adds one, and loads read the one that was received last.

    `among 2` promises that tasks `2*n` and `2*n + 1` copy the same matrices, so that each can fetch half for
    both.
    """

    name = "tile.queue"
    SYNTAX = "$depth {among $sharers} : types"
    depth = prop_def(IndexAttr)
    sharers = prop_def(IndexAttr)

    @property
    def slots(self) -> int:
        return int(self.depth.data)

    def verify_(self) -> None:
        super().verify_()
        _require_count(self.depth, 1, 16)
        require(self.sharers.data in (None, CLUSTER), f"only {CLUSTER} tasks can share a queue")


@irdl_op_definition
class CopyOp(NamedOp):
    """A load and a store that pass no register, and that may still be under way when the next op starts.

    A copy into a queue fills one whole matrix, and belongs in the producer. Any other is over once its group
    has been committed and waited for.
    """

    name = "tile.copy"
    SYNTAX = "% [ $offset ] {where $condition} to % [ $place ]"
    source = operand_def(BufferType)
    target = operand_def(BufferType)
    offset = prop_def(IndexAttr)
    condition = prop_def(ConditionAttr)
    place = prop_def(IndexAttr)
    traits = traits_def(MemoryWriteEffect())

    def expressions(self) -> tuple[Index, ...]:
        return (self.offset.data, self.place.data, *self.condition.data)

    def accesses(self) -> list[tuple[SSAValue, Index, Condition]]:
        return [(self.source, self.offset.data, self.condition.data), (self.target, self.place.data, ())]

    def verify_(self) -> None:
        source, target = buffer_of(self.source), buffer_of(self.target)
        require(source.access == "in", "the source must be an in buffer")
        require(isinstance(self.target.owner, MatrixBase), "the target must be a matrix or a queue")
        require(
            source.dtype is target.dtype, f"a {source.dtype} cannot be copied to a buffer of {target.dtype}"
        )
        produced = any(
            isinstance(op, ProducerOp) and op.is_ancestor(self) for op in self.function().block.ops
        )
        require(
            produced == isinstance(self.target.owner, QueueOp), "the producer fills queues, and only it does"
        )


@irdl_op_definition
class CommitOp(NamedOp):
    """Makes a group of this thread's copies since the last commit."""

    name = "tile.commit"
    SYNTAX = ""


@irdl_op_definition
class WaitOp(NamedOp):
    """Waits until at most `pending` of this thread's groups, the latest, are under way."""

    name = "tile.wait"
    SYNTAX = "$pending"
    pending = prop_def(IndexAttr)

    def verify_(self) -> None:
        _require_count(self.pending, 0, 9)


@irdl_op_definition
class ProducerOp(NamedOp):
    """Loops of copies that an extra warp runs, while the others go on with the ops that follow."""

    name = "tile.producer"
    SYNTAX = "body"
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def verify_(self) -> None:
        function = self.function()
        require(self.parent_op() is function, "it must be at the top of its function")
        require(sum(isinstance(op, ProducerOp) for op in function.block.ops) == 1, "there can be only one")
        for op in self.body.walk():
            allowed = op.name in ("tile.for", "tile.yield", "tile.copy") and not op.results
            require(allowed, f"{op.name} cannot be in a producer")


class QueueUseBase(NamedOp):
    SYNTAX = "%"
    queue = operand_def(BufferType)

    def verify_(self) -> None:
        require(isinstance(self.queue.owner, QueueOp), "the operand must be a queue")


@irdl_op_definition
class ReceiveOp(QueueUseBase):
    """Waits for the next matrix of a queue."""

    name = "tile.receive"


@irdl_op_definition
class ReleaseOp(QueueUseBase):
    """Gives the room of the matrix last received back to the producer."""

    name = "tile.release"


@irdl_op_definition
class TakeTurnOp(NamedOp):
    """Waits until the warpgroup before this one, counting in a ring, has passed its turn. The first starts.

    Warpgroups that take turns at their arithmetic keep the tensor cores busy with the others' dots meanwhile.
    """

    name = "tile.take_turn"
    SYNTAX = ""


@irdl_op_definition
class PassTurnOp(NamedOp):
    """Lets the next warpgroup take its turn."""

    name = "tile.pass_turn"
    SYNTAX = ""


OPS = (MatrixOp, QueueOp, CopyOp, CommitOp, WaitOp, ProducerOp, ReceiveOp, ReleaseOp, TakeTurnOp, PassTurnOp)
