"""The control flow of one `llvm.func` under construction, and where each new op goes.

Control flow is structured: a function is a nest of scopes. An op with no side effect is emitted once, and in
the outermost loop that its operands allow, though never outside the conditional that asked for it. That is
all the CSE and LICM that our code gets. So such an op must be safe to run early: guard a divisor with
`select`, never with a loop's bounds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from xdsl.dialects import llvm
from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, StringAttr, i32
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from tolk_mlir.lowering.constants import Literal, constant_attribute, normalize
from tolk_mlir.lowering.types import Type

if TYPE_CHECKING:
    from tolk_mlir.lowering.builder import Builder

Properties = Mapping[str, Attribute]
_NONE: Properties = {}


@dataclass(eq=False, slots=True)
class Scope:
    block: Block
    """Where this scope's next op goes. It gets its terminator only when an inner scope closes."""
    depth: int
    floor: Scope | None = None
    """The innermost conditional around or at this scope."""
    open: bool = True
    ended: bool = False
    """Whether it has returned from the function."""


class Value:
    """An SSA value. In its operators, the other operand may be a Python number, or a scalar beside a vector.

    Comparisons are signed or ordered, `>>` shifts zeros in, and `==` is identity: use `Builder.eq`.
    """

    __slots__ = ("builder", "constant", "scope", "ssa", "type")

    def __init__(self, builder: Any, type_: Type, scope: Scope, ssa: SSAValue | None) -> None:
        self.builder: Builder = builder
        self.type = type_
        self.scope = scope
        self.ssa = ssa
        self.constant: Literal | None = None
        """A number if every lane is that constant, or a tuple with one for each. Integers are signed."""

    def __add__(self, other: Operand) -> Value:
        return self.builder.binary("fadd" if self.type.is_float else "add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.binary("fsub" if self.type.is_float else "sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.binary("fsub" if self.type.is_float else "sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.binary("fmul" if self.type.is_float else "mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.binary("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.binary("fdiv", other, self)

    def __and__(self, other: Operand) -> Value:
        return self.builder.binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.binary("shl", self, other)

    def __rlshift__(self, other: Operand) -> Value:
        return self.builder.binary("shl", other, self)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.binary("lshr", self, other)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __neg__(self) -> Value:
        return self.builder.unary("fneg", self) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self.builder.compare("olt" if self.type.is_float else "slt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.compare("ole" if self.type.is_float else "sle", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.compare("ogt" if self.type.is_float else "sgt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.compare("oge" if self.type.is_float else "sge", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while compiling: use select or branch")


Operand = Value | int | float
Values = Sequence[Value]


@cache
def segments(*sizes: int) -> Properties:
    return {"operandSegmentSizes": DenseArrayBase.from_list(i32, sizes)}


class Function:
    def __init__(self, name: str, parameters: Sequence[Type], result: Type | None = None) -> None:
        self.name, self.result = name, result
        self._region = Region()
        self._entry = self._block(parameters)
        self._root = self._scope = Scope(self._entry, 0)
        self._numbered: dict[Hashable, Value] = {}
        self.parameters = self._arguments(self._entry, parameters)

    def finish(
        self, *, passthrough: Sequence[tuple[str, str]] = (), linkage: str = "external"
    ) -> llvm.FuncOp:
        """`passthrough` gives LLVM's `"key"="value"` attributes. A void function need not have returned."""
        if not self._root.ended:
            self.ret()
        inputs = [parameter.type.attribute for parameter in self.parameters]
        signature = llvm.LLVMFunctionType(inputs, self.result.attribute if self.result else None)
        function = llvm.FuncOp(self.name, signature, llvm.LinkageAttr(linkage), body=self._region)
        if passthrough:
            pairs = [ArrayAttr([StringAttr(key), StringAttr(value)]) for key, value in passthrough]
            # As a property, xDSL would not print it.
            function.attributes["llvm.passthrough"] = ArrayAttr(pairs)
        return function

    def const(self, type_: Type, literal: Literal) -> Value:
        """A number in every lane, or a tuple with one for each. It is wrapped or rounded to the type."""
        if type(literal) is int and (known := self._numbered.get((type_, literal))) is not None:
            return known
        literal, key = normalize(type_, literal)
        value = self._numbered.get(key)
        if value is None:
            value = self._numbered[key] = Value(self, type_, self._root, None)
            value.constant = literal
        return value

    def pure(
        self,
        op: type[Operation],
        type_: Type,
        operands: Values,
        properties: Properties = _NONE,
        key: Hashable = None,
    ) -> Value:
        """Emit an op with no side effect, unless it is there already. `key` must stand for its properties."""
        key = (op, type_, key, *operands)
        value = self._numbered.get(key)
        if value is None or not value.scope.open:
            scope = self._scope.floor or self._root
            for operand in operands:
                if operand.scope.depth > scope.depth:
                    scope = operand.scope
            created = op.create(
                operands=self._use(operands), result_types=(type_.attribute,), properties=properties
            )
            scope.block.add_op(created)
            value = self._numbered[key] = Value(self, type_, scope, created.results[0])
        return value

    def effect(
        self, op: type[Operation], types: Sequence[Type], operands: Values, properties: Properties = _NONE
    ) -> list[Value]:
        """Emit an op right here."""
        result_types = [type_.attribute for type_ in types]
        created = op.create(operands=self._use(operands), result_types=result_types, properties=properties)
        self._scope.block.add_op(created)
        return [Value(self, t, self._scope, result) for t, result in zip(types, created.results, strict=True)]

    def ret(self, *value: Value) -> None:
        """Return from the function. Nothing may follow in the same scope."""
        self.effect(llvm.ReturnOp, (), value)
        self._scope.ended = True

    def loop(
        self,
        start: Value | int,
        stop: Value,
        body: Callable[..., Values | None],
        initial: Values = (),
        *,
        step: Value | int = 1,
        nonempty: bool = False,
    ) -> list[Value]:
        """`for index in range(start, stop, step): values = body(index, *values)`; gives the last."""
        first = start if isinstance(start, Value) else self.const(stop.type, start)

        def iterate(index: Value, *values: Value) -> tuple[Value, Values]:
            results = body(index, *values) or ()
            return index + step < stop, [index + step, *results]

        return self.repeat([first, *initial], iterate, None if nonempty else first < stop)[1:]

    def repeat(
        self, initial: Values, body: Callable[..., tuple[Value, Values]], guard: Value | None = None
    ) -> list[Value]:
        """Run `again, values = body(*values)` until `again` is false, and not at all if `guard` is false."""
        if guard is not None and guard.constant == 0:
            return list(initial)
        outer, types = self._scope, [value.type for value in initial]
        header = self._block(types)
        with self._nested(header, conditional=False) as inner:
            again, values = body(*self._arguments(header, types))
        after = self._block(types)
        self._jump(inner.block, again, header, values, after, values)
        self._jump(outer.block, guard, header, initial, after, initial)
        outer.block = after
        return self._arguments(after, types)

    def branch(
        self, condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values] | Values = ()
    ) -> list[Value]:
        """The values of `then()` if the scalar `condition` holds, else those of `otherwise`."""
        if condition.constant is not None:
            return list(then() if condition.constant else otherwise() if callable(otherwise) else otherwise)
        outer, arms = self._scope, []
        for arm in (then, otherwise):
            if callable(arm):
                start = self._block(())
                with self._nested(start, conditional=True) as inner:
                    arms.append((start, inner, arm()))
        types = [value.type for value in arms[0][2]]
        after = self._block(types)
        for _, inner, values in arms:
            if not inner.ended:
                self._jump(inner.block, None, after, values)
        target, arguments = (arms[1][0], ()) if callable(otherwise) else (after, otherwise)
        self._jump(outer.block, condition, arms[0][0], (), target, arguments)
        outer.block = after
        return self._arguments(after, types)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the body only if the scalar `condition` holds."""
        if condition.constant:
            yield
            return
        outer, start = self._scope, self._block(())
        with self._nested(start, conditional=True) as inner:
            yield
        after = self._block(())
        if not inner.ended:
            self._jump(inner.block, None, after, ())
        self._jump(outer.block, condition, start, (), after, ())
        outer.block = after

    @contextmanager
    def _nested(self, block: Block, conditional: bool) -> Iterator[Scope]:
        outer = self._scope
        inner = self._scope = Scope(block, outer.depth + 1, outer.floor)
        if conditional:
            inner.floor = inner
        yield inner
        inner.open, self._scope = False, outer

    def _block(self, types: Sequence[Type]) -> Block:
        block = Block(arg_types=[type_.attribute for type_ in types])
        self._region.add_block(block)
        return block

    def _arguments(self, block: Block, types: Sequence[Type]) -> list[Value]:
        return [Value(self, type_, self._scope, arg) for type_, arg in zip(types, block.args, strict=True)]

    def _jump(
        self,
        block: Block,
        condition: Value | None,
        target: Block,
        arguments: Values,
        other: Block | None = None,
        other_arguments: Values = (),
    ) -> None:
        if condition is None or other is None or condition.constant:
            block.add_op(llvm.BrOp.create(operands=self._use(arguments), successors=(target,)))
            return
        operands = self._use([condition, *arguments, *other_arguments])
        properties = segments(1, len(arguments), len(other_arguments))
        block.add_op(
            llvm.CondBrOp.create(operands=operands, successors=(target, other), properties=properties)
        )

    def _use(self, values: Values) -> list[SSAValue]:
        return [self._materialize(value) if value.ssa is None else value.ssa for value in values]

    def _materialize(self, value: Value) -> SSAValue:
        """Constants become ops at their first use, so that those which only get folded cost nothing."""
        assert value.constant is not None
        types = (value.type.attribute,)
        ops: list[Operation] = []
        if value.type.kind == "pointer":
            ops.append(llvm.ZeroOp.create(result_types=types))
        else:
            held_as, attribute = constant_attribute(value.type, value.constant)
            ops.append(
                llvm.ConstantOp.create(result_types=(held_as.attribute,), properties={"value": attribute})
            )
            if held_as is not value.type:
                ops.append(llvm.BitcastOp.create(operands=ops[0].results, result_types=types))
        if self._entry.first_op is None:
            self._entry.add_ops(ops)
        else:
            self._entry.insert_ops_before(ops, self._entry.first_op)
        value.ssa = ops[-1].results[0]
        return value.ssa
