"""Builds one `llvm.func`, an instruction to a method, on scalars and vectors alike.

    b = Builder("scale", [PTR, I64], target=target)
    data, count = b.parameters

    def body(index: Value) -> None:
        address = b.offset(data, index, F32)
        b.store(b.load(F32.vector(8), address) * 2.0, address)

    b.loop(0, count, body, step=8)
    module = ModuleOp([b.finish(), *b.globals.values()])

`function.Function` has constants, control flow, and the rule for where ops go. No op gets a fast-math flag.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

from xdsl.dialects import llvm
from xdsl.dialects.builtin import (
    DenseArrayBase,
    IntAttr,
    IntegerAttr,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
    i32,
    i64,
)
from xdsl.ir import Attribute, Operation

from tolk_mlir.dialects import llvm_extra
from tolk_mlir.lowering.constants import Literal, fold, spread, table_attribute
from tolk_mlir.lowering.function import Function, Operand, Properties, Value, Values, segments
from tolk_mlir.lowering.types import I1, I8, I32, I64, PTR, Type, pointer, struct
from tolk_mlir.targets.description import Target

__all__ = ["Builder", "Operand", "Value"]

_OPS = {name.removeprefix("llvm."): op for name, op in llvm_extra.OPS.items()}
_NEUTRAL = {
    "add": 0,
    "sub": 0,
    "or": 0,
    "xor": 0,
    "shl": 0,
    "lshr": 0,
    "ashr": 0,
    "mul": 1,
    "udiv": 1,
    "and": -1,
}
_ABSORBING = {"mul": 0, "and": 0, "or": -1}
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor"))
_PREDICATES = {flag.value: number for number, flag in enumerate(llvm.ICmpPredicateFlag)}


@cache
def _number(value: int) -> Attribute:
    return IntegerAttr(value, i64)


@lru_cache(4096)
def _shuffle_mask(lanes: tuple[int, ...]) -> Properties:
    return {"mask": DenseArrayBase.from_list(i32, lanes)}


@cache
def _field(position: int) -> Properties:
    return {"position": DenseArrayBase.from_list(i64, (position,))}


@cache
def _text(name: str, text: str) -> Properties:
    return {name: StringAttr(text)}


def _assembly(text: str, constraints: str) -> Properties:
    return {"asm_string": StringAttr(text), "constraints": StringAttr(constraints)}


class Builder(Function):
    def __init__(self, name: str, parameters: Sequence[Type], result: Type | None = None, *, target: Target):
        super().__init__(name, parameters, result)
        self.target = target
        self.has_fma = not target.triple.startswith("x86") or "fma" in target.features
        self.globals: dict[str, Operation] = {}
        """The globals and declarations that the function names, to be put beside it in its module."""

    def match(self, left: Operand, right: Operand) -> tuple[Value, Value]:
        """Both as values of one type: a number becomes a constant, and a scalar a vector."""
        if not isinstance(left, Value):
            assert isinstance(right, Value)
            return self.const(right.type, left), right
        if not isinstance(right, Value):
            return left, self.const(left.type, right)
        if left.type is not right.type:
            lanes = max(left.type.lanes, right.type.lanes)
            left, right = self.splat(left, lanes), self.splat(right, lanes)
            assert left.type is right.type, f"{left.type} meets {right.type}"
        return left, right

    def unary(self, name: str, value: Value) -> Value:
        """`fneg` or `freeze`."""
        return self.pure(_OPS[name], value.type, (value,))

    def binary(self, name: str, left: Operand, right: Operand) -> Value:
        """LLVM's instruction `name`, such as `udiv` or `ashr`."""
        left, right = self.match(left, right)
        if left.constant is not None and name in _COMMUTATIVE:
            left, right = right, left
        if right.constant is not None and not left.type.is_float:
            if right.constant == _NEUTRAL.get(name):
                return left
            if right.constant == _ABSORBING.get(name):
                return right
            folded = (
                None if left.constant is None else fold(name, left.constant, right.constant, left.type.lanes)
            )
            if folded is not None:
                return self.const(left.type, folded)
        return self.pure(_OPS[name], left.type, (left, right))

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        """`icmp` or `fcmp`, by the operands' type, with LLVM's `predicate` such as `ult` or `uno`."""
        left, right = self.match(left, right)
        result = I1.vector(left.type.lanes)
        if left.type.is_float:
            return self.pure(
                llvm_extra.FCmpOp, result, (left, right), _text("predicate", predicate), predicate
            )
        if left.constant is not None and right.constant is not None:
            folded = fold(predicate, left.constant, right.constant, result.lanes)
            if folded is not None:
                return self.const(result, folded)
        properties = {"predicate": _number(_PREDICATES[predicate])}
        return self.pure(llvm.ICmpOp, result, (left, right), properties, predicate)

    def eq(self, left: Value, right: Operand) -> Value:
        return self.compare("oeq" if left.type.is_float else "eq", left, right)

    def ne(self, left: Value, right: Operand) -> Value:
        """True for NaN."""
        return self.compare("une" if left.type.is_float else "ne", left, right)

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        """At least one of `then` and `otherwise` must be a value. The one not chosen may be poison."""
        then, otherwise = self.match(then, otherwise)
        if condition.type.lanes > 1:
            then, otherwise = (
                self.splat(then, condition.type.lanes),
                self.splat(otherwise, condition.type.lanes),
            )
        if isinstance(condition.constant, int) or then is otherwise:
            return then if condition.constant else otherwise
        return self.pure(llvm_extra.SelectOp, then.type, (condition, then, otherwise))

    def convert(self, name: str, value: Value, element: Type) -> Value:
        """The conversion `name`, such as `sitofp`, `zext` or `bitcast`, of each lane to `element`."""
        type_ = element.vector(value.type.lanes)
        if type_ is value.type:
            return value
        if value.constant is not None and name in ("sext", "trunc"):
            return self.const(type_, value.constant)
        return self.pure(_OPS[name], type_, (value,))

    def resize(self, value: Value, element: Type, *, signed: bool) -> Value:
        """An integer extended or truncated to `element`."""
        name = "trunc" if element.bits < value.type.bits else "sext" if signed else "zext"
        return self.convert(name, value, element)

    def bitcast(self, value: Value, type_: Type) -> Value:
        """The bits of the whole value as `type_`, which may have other lanes."""
        return value if value.type is type_ else self.pure(llvm.BitcastOp, type_, (value,))

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        """A call of a side-effect-free intrinsic. Leave the type suffixes out of its name: `llvm.fabs`."""
        properties = {**_text("intrin", name), **segments(len(arguments), 0)}
        return self.pure(llvm.CallIntrinsicOp, result, arguments, properties, name)

    def intrinsic_effect(self, name: str, results: Sequence[Type], *arguments: Value) -> list[Value]:
        """A call, right here, of an intrinsic that has side effects or reads memory."""
        properties = {**_text("intrin", name), **segments(len(arguments), 0)}
        return self.several(llvm.CallIntrinsicOp, results, arguments, properties)

    def asm(self, text: str, constraints: str, results: Sequence[Type], *arguments: Value) -> list[Value]:
        """Inline assembly with side effects."""
        properties = {**_assembly(text, constraints), "has_side_effects": UnitAttr()}
        return self.several(llvm.InlineAsmOp, results, arguments, properties)

    def pure_asm(self, text: str, constraints: str, result: Type, *arguments: Value) -> Value:
        return self.pure(
            llvm.InlineAsmOp, result, arguments, _assembly(text, constraints), (text, constraints)
        )

    def call(self, callee: str | Value, results: Sequence[Type], *arguments: Value) -> list[Value]:
        """A call through a pointer, or by name; a name that the module does not define is declared."""
        if isinstance(callee, Value):
            return self.several(llvm.CallOp, results, (callee, *arguments), segments(len(arguments) + 1, 0))
        if callee not in self.globals:
            inputs = [argument.type.attribute for argument in arguments]
            signature = llvm.LLVMFunctionType(inputs, results[0].attribute if results else None)
            self.globals[callee] = llvm.FuncOp(callee, signature, llvm.LinkageAttr("external"))
        properties = {"callee": SymbolRefAttr(callee), **segments(len(arguments), 0)}
        return self.several(llvm.CallOp, results, arguments, properties)

    def several(
        self, op: type[Operation], results: Sequence[Type], arguments: Values, properties: Properties
    ) -> list[Value]:
        if len(results) < 2:
            return self.effect(op, results, arguments, properties)
        (whole,) = self.effect(op, (struct(*results),), arguments, properties)
        return [
            self.pure(llvm.ExtractValueOp, type_, (whole,), _field(i), i) for i, type_ in enumerate(results)
        ]

    def fma(self, left: Operand, right: Operand, addend: Operand) -> Value:
        """`left * right + addend`, rounded once if `has_fma` and otherwise twice."""
        left, right = self.match(left, right)
        left, addend = self.match(left, addend)
        if not self.has_fma or not left.type.is_float:
            return left * right + addend
        return self.intrinsic("llvm.fma", left.type, left, self.splat(right, left.type.lanes), addend)

    def splat(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane. A vector, which must have that many, is returned as it is."""
        if value.type.lanes == lanes:
            return value
        assert value.type.lanes == 1
        if value.constant is not None:
            return self.const(value.type.vector(lanes), value.constant)
        return self.shuffle(self.insert(self.undef(value.type.vector(lanes)), value, 0), None, (0,) * lanes)

    def undef(self, type_: Type) -> Value:
        return self.pure(llvm.UndefOp, type_, ())

    def extract(self, vector: Value, lane: int | Value) -> Value:
        """One lane. A scalar stands for itself in every lane."""
        if vector.type.lanes == 1:
            return vector
        if vector.constant is not None and isinstance(lane, int):
            return self.const(vector.type.element, spread(vector.constant, vector.type.lanes)[lane])
        position = lane if isinstance(lane, Value) else self.const(I32, lane)
        return self.pure(llvm_extra.ExtractElementOp, vector.type.element, (vector, position))

    def insert(self, vector: Value, value: Value, lane: int) -> Value:
        if vector.type.lanes == 1:
            return value
        return self.pure(llvm.InsertElementOp, vector.type, (vector, value, self.const(I32, lane)))

    def pack(self, scalars: Values) -> Value:
        """The vector of `scalars`."""
        vector = self.undef(scalars[0].type.vector(len(scalars)))
        for lane, scalar in enumerate(scalars):
            vector = self.insert(vector, scalar, lane)
        return vector

    def shuffle(self, first: Value, second: Value | None, lanes: Sequence[int]) -> Value:
        """The given lanes of `first` followed by `second`. A lane of -1 is poison."""
        lanes, count = tuple(lanes), first.type.lanes
        sources = (first, first if second is None else second)
        if count == 1 or len(lanes) == 1:
            return self.pack([self.extract(sources[lane >= count], lane % count) for lane in lanes])
        if lanes == tuple(range(count)):
            return first
        if second is None and first.constant is not None:
            literals = spread(first.constant, count)
            return self.const(first.type.vector(len(lanes)), tuple(literals[lane] for lane in lanes))
        return self.pure(
            llvm.ShuffleVectorOp, first.type.vector(len(lanes)), sources, _shuffle_mask(lanes), lanes
        )

    def any(self, mask: Value) -> Value:
        """Whether any lane of a mask is set."""
        return mask if mask.type.lanes == 1 else self.intrinsic("llvm.vector.reduce.or", I1, mask)

    def offset(self, base: Value, index: Value | int, element: Type = I8) -> Value:
        """The address `index` elements on from `base`. The index is signed, and may be a vector."""
        if not isinstance(index, Value):
            index = self.const(I64, index)
        if index.constant == 0 and index.type.lanes == 1:
            return base
        type_ = base.type.vector(index.type.lanes)
        return self.pure(llvm_extra.GEPOp, type_, (base, index), {"elem_type": element.attribute}, element)

    def load(self, type_: Type, address: Value, align: int = 0, ordering: str = "") -> Value:
        """`align` is in bytes; left out, it is that of one lane."""
        return self.effect(llvm.LoadOp, (type_,), (address,), _access(type_, align, ordering))[0]

    def store(self, value: Value, address: Value, align: int = 0, *, nontemporal: bool = False) -> None:
        """There is no atomic store, as xDSL's text loses its ordering: use `atomic("xchg", ...)`."""
        properties = _access(value.type, align, "")
        if nontemporal:
            properties = {**properties, "nontemporal": UnitAttr()}
        self.effect(llvm.StoreOp, (), (value, address), properties)

    def atomic(self, operator: str, address: Value, value: Value, ordering: str = "seq_cst") -> Value:
        """`atomicrmw`, which gives the old value."""
        properties = {**_text("operator", operator), "ordering": _number(llvm_extra.ORDERINGS[ordering])}
        return self.effect(llvm_extra.AtomicRMWOp, (value.type,), (address, value), properties)[0]

    def compare_exchange(self, address: Value, expected: Value, value: Value) -> list[Value]:
        """The old value, and whether it was `expected` and so was replaced."""
        return self.several(llvm_extra.CmpXchgOp, (value.type, I1), (address, expected, value), {})

    def alloca(self, element: Type, count: int = 1, align: int = 8) -> Value:
        """Stack memory that lasts for the whole call."""
        properties = {"elem_type": element.attribute, "alignment": _number(align)}
        (size,) = self._use([self.const(I64, count)])
        op = llvm.AllocaOp.create(operands=(size,), result_types=(PTR.attribute,), properties=properties)
        assert isinstance(size.owner, Operation)
        self._entry.insert_op_after(op, size.owner)
        return Value(self, PTR, self._root, op.results[0])

    def table(self, name: str, element: Type, entries: Sequence[Literal], space: int = 0) -> Value:
        """The address of a constant array. One name must always have the same entries."""
        if name not in self.globals:
            array = llvm.LLVMArrayType(IntAttr(len(entries)), element.as_integer.attribute)
            value = table_attribute(element, entries)
            self.globals[name] = llvm.GlobalOp(array, name, "private", space, True, value=value, alignment=64)
        return self.address_of(name, space)

    def variable(self, name: str, size: int, space: int = 0, align: int = 64) -> Value:
        """The address of `size` zeroed global bytes. With a size of 0, they are defined elsewhere."""
        if name not in self.globals:
            array, linkage = (
                llvm.LLVMArrayType(IntAttr(size), I8.attribute),
                "internal" if size else "external",
            )
            self.globals[name] = llvm.GlobalOp(array, name, linkage, space, alignment=align)
        return self.address_of(name, space)

    def address_of(self, name: str, space: int = 0) -> Value:
        return self.pure(llvm.AddressOfOp, pointer(space), (), {"global_name": SymbolRefAttr(name)}, name)


@cache
def _access(type_: Type, align: int, ordering: str) -> Properties:
    return {
        "alignment": _number(align or max(type_.bits // 8, 1)),
        "ordering": _number(llvm_extra.ORDERINGS[ordering]),
    }
