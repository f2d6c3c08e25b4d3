"""What the function-like ops of every stage share, and the provenance that every op carries in its location.

A graph op's location is `"name"("file":line:column)`, and whatever is made from it keeps that location. One
that is made from several ops fuses theirs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy.typing as npt
from xdsl.dialects.builtin import ArrayAttr, FileLineColLoc, FusedLoc, NameLoc, StringAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import prop_def, region_def, result_def, traits_def
from xdsl.traits import IsolatedFromAbove, Pure, SymbolOpInterface

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Call, Index
from tolk_mlir.algebra.operators import OPERATORS, REDUCTIONS
from tolk_mlir.dialects.attributes import BlobAttr, RequirementsAttr, ScalarAttr, Tensor, TensorType
from tolk_mlir.dialects.syntax import SyntaxOp, require


def tensor_of(value: SSAValue) -> Tensor:
    type_ = value.type
    assert type(type_) is TensorType
    return type_.data


def origins(location: Attribute) -> Iterator[tuple[str | None, FileLineColLoc | None]]:
    """The name and source position of each graph node that an op with this location came from."""
    if type(location) is FusedLoc and isinstance(location.locations, ArrayAttr):
        for part in location.locations.data:
            yield from origins(part)
    elif type(location) is NameLoc:
        inner = location.location
        # Between the name and the place there may be a required pipeline: see `provenance`.
        inner = inner.location if type(inner) is NameLoc else inner
        yield location.desc.data, inner if type(inner) is FileLineColLoc else None
    elif isinstance(location, FileLineColLoc):
        yield None, location


class FunctionOp(SyntaxOp):
    sym_name = prop_def(StringAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), SymbolOpInterface())

    @property
    def block(self) -> Block:
        return self.body.block

    def verify_(self) -> None:
        require(
            all(isinstance(argument.type, self.ARGUMENT_TYPE) for argument in self.block.args),
            f"every argument must be a !{self.ARGUMENT_TYPE.name}",
        )
        _check_definitions(self.block, set())


def _check_definitions(block: Block, outer: set[SSAValue]) -> None:
    """xDSL's own verifier accepts a use before its definition."""
    defined = outer | set(block.args)
    for op in block.ops:
        if not defined.issuperset(op.operands):
            require(False, f"an operand of {op.name} is used before its definition")
        for region in op.regions:
            for inner in region.blocks:
                _check_definitions(inner, defined)
        defined.update(op.results)


class EntryOp(FunctionOp):
    """A function that users call. Its symbols are those that are a whole dimension of some argument."""

    SYNTAX = "@ arguments {requires $requirements} body"
    requirements = prop_def(RequirementsAttr)

    @property
    def symbols(self) -> frozenset[str]:
        atoms = (extent.atom for argument in self.block.args for extent in tensor_of(argument).shape)
        return frozenset(atom for atom in atoms if atom and not isinstance(atom, Call))

    @property
    def argument_names(self) -> list[str]:
        """A distinct name for each argument: the one that the printer shows, where it has one."""
        seen: dict[str, int] = {}
        names = []
        for argument in self.block.args:
            name = argument.name_hint or f"arg{argument.index}"
            seen[name] = seen.get(name, -1) + 1
            names.append(f"{name}_{seen[name]}" if seen[name] else name)
        return names

    @property
    def returned(self) -> tuple[SSAValue, ...]:
        assert self.block.last_op is not None
        return tuple(self.block.last_op.operands)

    def verify_(self) -> None:
        super().verify_()
        used = [requirement.value for requirement in self.requirements.data]
        used += (extent for argument in self.block.args for extent in tensor_of(argument).shape)
        for op in self.block.ops:
            used += (
                e for type_ in op.result_types if isinstance(type_, TensorType) for e in type_.data.shape
            )
            used += self.sizes_in(op)
        require_symbols(used, self.symbols)

    def sizes_in(self, op: Operation) -> Iterable[Index]:
        """The expressions in the properties of `op` that may name nothing but symbols."""
        return ()


def require_symbols(values: Iterable[Index], symbols: frozenset[str]) -> None:
    unknown = sorted({name for value in values for name in value.variables} - symbols)
    require(not unknown, f"no argument has a dimension named {', '.join(map(repr, unknown))}")


class DenseBase(SyntaxOp):
    SYNTAX = "$contents : types"
    contents = prop_def(BlobAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @property
    def array(self) -> npt.NDArray[Any]:
        dtype, shape = tensor_of(self.result)
        return self.contents.data.bytes.view(dtype.numpy).reshape([int(extent) for extent in shape])

    def verify_(self) -> None:
        tensor, length = tensor_of(self.result), self.contents.data.bytes.size
        require(tensor.size * tensor.dtype.itemsize == length, f"{length} bytes do not make a {tensor}")


def require_scalar(value: ScalarAttr, dtype: DType) -> None:
    """Floats are rounded to their type, but nothing is wrapped or truncated."""
    number = value.number
    if dtype.is_float:
        require(not isinstance(number, int) or abs(number) < 2**1023, f"{value.data} is too large")
    else:
        fits = not isinstance(number, float) and dtype.scalar(number) == number
        require(fits, f"{value.data} is not a value of {dtype}")


def require_reduction(kind: str, dtype: DType) -> None:
    require(kind in REDUCTIONS, f"'{kind}' is not one of {', '.join(REDUCTIONS)}")
    require(dtype in OPERATORS[kind].accepts, f"{kind} does not take {dtype}")


def require_product(left: DType, right: DType, total: DType) -> None:
    """Factors have one type. Their sum has that type or a wider one of its kind, and f32 at the least."""
    require(left is right and left is not DType.BOOL, f"cannot multiply {left} by {right}")
    fits = total.is_float == left.is_float and total.bits >= left.bits and not total.is_narrow_float
    require(fits and total is not DType.BOOL, f"products of {left} cannot be summed in {total}")
