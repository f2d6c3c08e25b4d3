"""The ops that the kernel and tile dialects share: values that vary along named axes.

A value of type `f32<i, j>` has an element for each `i` and `j`. Operands are matched by axis name, and one
that lacks an axis is the same all along it. In a kernel the names are its axes, at their full extents. In a
tile function they are its dimensions, and index expressions may also name grid and loop variables, which are
not part of any type. Memory is addressed by element offset. Where an access's condition fails it touches
nothing, and a load gives zero.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import (
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, MemoryReadEffect, MemoryWriteEffect, NoTerminator, Pure

from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.index import Index
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.dialects.attributes import (
    Buffer,
    BufferType,
    ConditionAttr,
    IndexAttr,
    Named,
    NamedType,
    NamesAttr,
    ScalarAttr,
    TextAttr,
    WordAttr,
)
from tolk_mlir.dialects.functions import FunctionOp, require_reduction, require_scalar
from tolk_mlir.dialects.syntax import SyntaxOp, require

_NO_AXES = frozenset[str]()


def named_of(value: SSAValue) -> Named:
    assert isinstance(value.type, NamedType)
    return value.type.data


def buffer_of(value: SSAValue) -> Buffer:
    assert isinstance(value.type, BufferType)
    return value.type.data


def axes_of(values: Iterable[SSAValue]) -> frozenset[str]:
    """The axes that any of `values` has. Buffers have none."""
    return _NO_AXES.union(*[value.type.data.axes for value in values if type(value.type) is NamedType])


class KernelBase(FunctionOp):
    ARGUMENT_TYPE = BufferType
    traits = traits_def(NoTerminator())

    @property
    def axis_names(self) -> frozenset[str]:
        """The names that types may have."""
        raise NotImplementedError

    def own_variables(self) -> list[tuple[str, Index]]:
        """The variables that the function itself declares, each with its extent."""
        raise NotImplementedError

    def symbols(self) -> frozenset[str]:
        """The sizes that it takes from its launch."""
        declared = self.own_variables()
        used = {name for _, extent in declared for name in extent.variables}
        bound = {name for name, _ in declared}
        for op in self.body.walk():
            if isinstance(op, NamedOp):
                used.update(name for value in op.expressions() for name in value.variables)
                bound.update(op.declares())
        return frozenset(used - bound)

    def verify_(self) -> None:
        super().verify_()
        require(
            all(buffer_of(a).access != "scratch" for a in self.block.args), "an argument cannot be scratch"
        )
        declared = [name for name, _ in self.own_variables()]
        visible = {*declared, *self.symbols()}
        require(len(set(declared)) == len(declared), "a name is declared twice")
        for _, extent in self.own_variables():
            require(extent.variables.isdisjoint(declared), f"the extent {extent} must not vary")
        self._check_names(self.block, visible, self.axis_names)

    def _check_names(self, block: Block, visible: set[str], axes: frozenset[str]) -> None:
        for op in block.ops:
            require(op.dialect_name() == self.dialect_name(), f"{op.name} cannot be inside {self.name}")
            assert isinstance(op, NamedOp)
            mentioned = {name for value in op.expressions() for name in value.variables}
            known = visible.union(*(operand.declares() for operand in op.positions()))
            require(mentioned <= known, f"{op.name} uses {sorted(mentioned - known)} out of scope")
            unknown = (axes_of((*op.operands, *op.results)) | op.mentioned_axes()) - axes
            require(not unknown, f"{op.name} names {sorted(unknown)}, which the function does not declare")
            require(visible.isdisjoint(op.declares()), f"{op.name} declares {op.declares()} again")
            for region in op.regions:
                self._check_names(region.block, visible.union(op.declares()), axes)


class NamedOp(SyntaxOp):
    RESULT_TYPE: ClassVar[type[TextAttr[Any]]] = NamedType

    @property
    def named(self) -> Named:
        """The type of its first result."""
        return named_of(self.results[0])

    def expressions(self) -> tuple[Index, ...]:
        """Every index expression in its properties."""
        return ()

    def declares(self) -> tuple[str, ...]:
        return ()

    def mentioned_axes(self) -> frozenset[str]:
        """Axes in its properties, outside expressions."""
        return frozenset()

    def positions(self) -> list[PositionBase]:
        """The ops that give a value to the run-time indices in its expressions."""
        return [operand.owner for operand in self.operands if isinstance(operand.owner, PositionBase)]

    def function(self) -> KernelBase:
        parent: Operation | None = self.parent_op()
        while parent is not None and not isinstance(parent, KernelBase):
            parent = parent.parent_op()
        require(parent is not None, f"{self.name} must be inside a function")
        assert parent is not None
        return parent

    def varies_along(self) -> frozenset[str]:
        """The axes of its operands, and those in its expressions."""
        variables = [value.variables for value in self.expressions()]
        in_expressions = (
            self.function().axis_names & frozenset().union(*variables) if variables else frozenset()
        )
        return axes_of(self.operands) | in_expressions

    def require_result(self, dtype: DType, axes: frozenset[str]) -> None:
        if self.named != (dtype, axes):
            require(False, f"the result is {Named(dtype, axes)}, not {self.named}")


class ValueBase(NamedOp):
    result = result_def(NamedType)


class ConstantBase(ValueBase):
    """A number, which has no axes."""

    SYNTAX = "$value : types"
    value = prop_def(ScalarAttr)
    traits = traits_def(Pure())

    @property
    def scalar(self) -> Scalar:
        return self.named.dtype.scalar(self.value.number)

    def verify_(self) -> None:
        require_scalar(self.value, self.named.dtype)
        self.require_result(self.named.dtype, frozenset())


class IndexBase(ValueBase):
    """The value of an index expression, as an i64."""

    SYNTAX = "$value {using %*} : types"
    value = prop_def(IndexAttr)
    using = var_operand_def(NamedType)
    traits = traits_def(Pure())

    def expressions(self) -> tuple[Index, ...]:
        return (self.value.data,)

    def verify_(self) -> None:
        self.require_result(DType.I64, self.varies_along())


class TestBase(ValueBase):
    """Whether a condition holds."""

    SYNTAX = "$condition {using %*} : types"
    condition = prop_def(ConditionAttr)
    using = var_operand_def(NamedType)
    traits = traits_def(Pure())

    def expressions(self) -> tuple[Index, ...]:
        return self.condition.data

    def verify_(self) -> None:
        self.require_result(DType.BOOL, self.varies_along())


class ApplyBase(ValueBase):
    """A scalar operator. On f16 and bf16 there is only `cast`, `bitcast` and `select`."""

    NARROW_OPERATORS: ClassVar[tuple[str, ...]] = ("cast", "bitcast", "select")
    SYNTAX = "$operator %* : types"
    operator = prop_def(WordAttr)
    inputs = var_operand_def(NamedType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        name = self.operator.data
        require(name in OPERATORS, f"there is no operator '{name}'")
        dtypes = [named_of(operand).dtype for operand in self.operands]
        misuse = OPERATORS[name].misuse(dtypes, self.named.dtype)
        require(misuse is None, misuse or "")
        require(name in self.NARROW_OPERATORS or not dtypes[0].is_narrow_float, f"{name} needs f32 or f64")
        self.require_result(self.named.dtype, axes_of(self.operands))


class PositionBase(ValueBase):
    """`position %index as p in 1000` makes an i64 into the index variable `p`, for ops that are `using` it.

    A negative index counts from the end. One that is still out of range becomes the extent itself, and sets
    the error word where the op's condition holds. So `p` lies in `[0, extent]`, and an access guards it by `p
    < extent`.
    """

    SYNTAX = "% as $variable in $extent {where $condition} {using %*} : types"
    input = operand_def(NamedType)
    variable = prop_def(WordAttr)
    extent = prop_def(IndexAttr)
    condition = prop_def(ConditionAttr)
    using = var_operand_def(NamedType)
    traits = traits_def(MemoryWriteEffect())

    def expressions(self) -> tuple[Index, ...]:
        return (self.extent.data, *self.condition.data)

    def declares(self) -> tuple[str, ...]:
        return (self.variable.data,)

    def verify_(self) -> None:
        require(named_of(self.input).dtype is DType.I64, "an index must be an i64")
        self.require_result(DType.I64, self.varies_along())


class LoadBase(ValueBase):
    """The element at an offset. Where the condition fails it touches nothing, and gives zero."""

    SYNTAX = "% [ $offset ] {where $condition} {using %*} : types"
    buffer = operand_def(BufferType)
    offset = prop_def(IndexAttr)
    condition = prop_def(ConditionAttr)
    using = var_operand_def(NamedType)
    traits = traits_def(MemoryReadEffect())

    def expressions(self) -> tuple[Index, ...]:
        return (self.offset.data, *self.condition.data)

    def verify_(self) -> None:
        require(buffer_of(self.buffer).access != "out", "an out buffer cannot be read")
        self.require_result(buffer_of(self.buffer).dtype, self.varies_along())


class StoreBase(NamedOp):
    """Writes at every point of the axes that its operands and expressions have. The offsets are distinct."""

    SYNTAX = "% to % [ $offset ] {where $condition} {using %*}"
    value = operand_def(NamedType)
    buffer = operand_def(BufferType)
    offset = prop_def(IndexAttr)
    condition = prop_def(ConditionAttr)
    using = var_operand_def(NamedType)
    traits = traits_def(MemoryWriteEffect())

    def expressions(self) -> tuple[Index, ...]:
        return (self.offset.data, *self.condition.data)

    def verify_(self) -> None:
        buffer, dtype = buffer_of(self.buffer), named_of(self.value).dtype
        require(buffer.access != "in", "an in buffer cannot be written")
        require(buffer.dtype is dtype, f"a {dtype} cannot be stored in a buffer of {buffer.dtype}")


class ReduceBase(ValueBase):
    """Combines along `axes`, in any order. An operand that lacks one of them counts once for each point of
    it.
    """

    SYNTAX = "$kind % over $axes : types"
    kind = prop_def(WordAttr)
    input = operand_def(NamedType)
    axes = prop_def(NamesAttr)
    traits = traits_def(Pure())

    def mentioned_axes(self) -> frozenset[str]:
        return frozenset(self.axes.data)

    def verify_(self) -> None:
        dtype, axes = named_of(self.input)
        require_reduction(self.kind.data, dtype)
        require(not dtype.is_narrow_float, f"{dtype} must be reduced as f32")
        require(len(set(self.axes.data)) == len(self.axes.data), "an axis is named twice")
        self.require_result(dtype, axes - set(self.axes.data))


class YieldBase(NamedOp):
    """The next values of what a loop carries."""

    SYNTAX = "%*"
    values = var_operand_def(NamedType)
    traits = traits_def(IsTerminator())


class LoopBase(NamedOp):
    """A loop whose body takes the carried values, and yields their next ones. Its results are the last."""

    initial = var_operand_def(NamedType)
    final = var_result_def(NamedType)
    body = region_def("single_block")

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def yielded(self) -> tuple[SSAValue, ...]:
        assert self.block.last_op is not None
        return tuple(self.block.last_op.operands)

    def verify_(self) -> None:
        require(isinstance(self.block.last_op, YieldBase), "the body must end with a yield")
        require(
            all(isinstance(value.type, NamedType) for value in self.block.args), "only values can be carried"
        )
        yielded = [(dtype, axes - self.stepped_axes()) for dtype, axes in map(named_of, self.yielded)]
        for group in (map(named_of, self.initial), map(named_of, self.block.args), yielded):
            same = list(group) == list(map(named_of, self.results))
            require(same, "the initial, carried, yielded and result values must have the same types")

    def stepped_axes(self) -> frozenset[str]:
        """Axes that are at one point in each step, so that a yielded value may have them."""
        return frozenset()


class BroadcastBase(ValueBase):
    """The operand, with the further axes of the result's type."""

    SYNTAX = "% : types"
    input = operand_def(NamedType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        dtype, axes = named_of(self.input)
        self.require_result(dtype, axes | self.named.axes)
