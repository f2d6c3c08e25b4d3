"""The ops of MLIR's `llvm` dialect that xDSL lacks, or has for scalars only.

`LLVM` is xDSL's dialect with these added, and is the one to load.
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects import llvm
from xdsl.dialects.builtin import (
    IntegerAttr,
    IntegerType,
    StringAttr,
    VectorType,
)
from xdsl.ir import Attribute, Dialect
from xdsl.irdl import (
    AnyAttr,
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure

ORDERINGS = {"": 0, "unordered": 1, "monotonic": 2, "acquire": 4, "release": 5, "acq_rel": 6, "seq_cst": 7}
"""The numbers that loads, stores and the ops below hold for each atomic ordering."""

_ANY_TO_ANY = "attr-dict `:` functional-type(operands, results)"


@irdl_op_definition
class FPToSIOp(llvm.GenericCastOp):
    name = "llvm.fptosi"


@irdl_op_definition
class FPToUIOp(llvm.GenericCastOp):
    name = "llvm.fptoui"


@irdl_op_definition
class UIToFPOp(llvm.GenericCastOp):
    name = "llvm.uitofp"


@irdl_op_definition
class AddrSpaceCastOp(llvm.GenericCastOp):
    name = "llvm.addrspacecast"


@irdl_op_definition
class FreezeOp(IRDLOperation):
    name = "llvm.freeze"
    T: ClassVar = VarConstraint("T", AnyAttr())
    value = operand_def(T)
    result = result_def(T)
    traits = traits_def(Pure())
    assembly_format = "$value attr-dict `:` type($value)"


@irdl_op_definition
class FCmpOp(IRDLOperation):
    name = "llvm.fcmp"
    T: ClassVar = VarConstraint("T", AnyAttr())
    predicate = prop_def(StringAttr)
    lhs = operand_def(T)
    rhs = operand_def(T)
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$predicate $lhs `,` $rhs attr-dict `:` type($lhs) `->` type($result)"


@irdl_op_definition
class SelectOp(IRDLOperation):
    name = "llvm.select"
    T: ClassVar = VarConstraint("T", AnyAttr())
    condition = operand_def()
    lhs = operand_def(T)
    rhs = operand_def(T)
    result = result_def(T)
    traits = traits_def(Pure())
    assembly_format = "$condition `,` $lhs `,` $rhs attr-dict `:` type($condition) `,` type($result)"


@irdl_op_definition
class ExtractElementOp(IRDLOperation):
    name = "llvm.extractelement"
    T: ClassVar = VarConstraint("T", AnyAttr())
    vector = operand_def(VectorType.constr(T))
    position = operand_def(IntegerType)
    result = result_def(T)
    traits = traits_def(Pure())
    assembly_format = "$vector `[` $position `:` type($position) `]` attr-dict `:` type($vector)"


@irdl_op_definition
class GEPOp(IRDLOperation):
    """The address `index` elements on from `base`. A vector of indices gives a vector of addresses."""

    name = "llvm.getelementptr"
    base = operand_def()
    index = operand_def()
    elem_type = prop_def(Attribute)
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = f"$base `[` $index `]` {_ANY_TO_ANY} `,` $elem_type"


@irdl_op_definition
class AtomicRMWOp(IRDLOperation):
    name = "llvm.atomicrmw"
    T: ClassVar = VarConstraint("T", AnyAttr())
    operator = prop_def(StringAttr)
    ordering = prop_def(IntegerAttr)
    address = operand_def(llvm.LLVMPointerType)
    value = operand_def(T)
    result = result_def(T)
    assembly_format = f"$operator $address `,` $value $ordering {_ANY_TO_ANY}"


@irdl_op_definition
class CmpXchgOp(IRDLOperation):
    """Gives a struct of the old value and whether it was replaced. A failure is as ordered as a success."""

    name = "llvm.cmpxchg"
    T: ClassVar = VarConstraint("T", AnyAttr())
    address = operand_def(llvm.LLVMPointerType)
    expected = operand_def(T)
    value = operand_def(T)
    result = result_def(llvm.LLVMStructType)
    assembly_format = f"$address `,` $expected `,` $value {_ANY_TO_ANY}"


_OURS = {
    op.name: op
    for op in (
        FPToSIOp,
        FPToUIOp,
        UIToFPOp,
        AddrSpaceCastOp,
        FreezeOp,
        FCmpOp,
        SelectOp,
        ExtractElementOp,
        GEPOp,
        AtomicRMWOp,
        CmpXchgOp,
    )
}

OPS = {**{op.name: op for op in llvm.LLVM.operations}, **_OURS}
LLVM = Dialect("llvm", list(OPS.values()), list(llvm.LLVM.attributes))
