"""Prints a function of the `llvm` dialect, with the globals and functions that it names, as LLVM's own text.

Every name and string is quoted and escaped, and every keyword is checked, so nothing in an attribute can
become code. What we cannot print faithfully is refused with `CauseAt(BACKEND_CODEGEN, Unsupported)`.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xdsl.dialects import builtin, llvm
from xdsl.ir import Attribute, Block, Operation, SSAValue

from tolk_mlir.dialects import llvm_extra
from tolk_mlir.outcome import CauseAt, Phase, Unsupported

KERNEL = "nvvm.kernel"
"""The unit attribute that makes a function a GPU entry point."""

_MOST_BITS = 4096
"""Of an integer, and lanes of a vector, whose mask may be held as one. LLVM is very slow on far more."""
_FLOATS = {builtin.f16: "half", builtin.bf16: "bfloat", builtin.f32: "float", builtin.f64: "double"}
_ORDERINGS = {number: name for name, number in llvm_extra.ORDERINGS.items()}
_PREDICATES = {number: flag.value for number, flag in enumerate(llvm.ICmpPredicateFlag)}
_BINARY = "add sub mul udiv sdiv urem srem and or xor shl lshr ashr fadd fsub fmul fdiv"
_CASTS = "trunc zext sext fptrunc fpext fptosi fptoui sitofp uitofp bitcast ptrtoint inttoptr addrspacecast"


def _unsupported(detail: str) -> CauseAt:
    return CauseAt(Phase.BACKEND_CODEGEN, Unsupported("llvm", detail))


def _quoted(text: str) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%02X" % match[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _keyword(text: str) -> str:
    if not re.fullmatch(r"[a-z_]+", text):
        raise _unsupported(f"{text!r} is no LLVM keyword")
    return text


def _lookup(table: Mapping[int, str], attribute: Any, what: str) -> str:
    if attribute.value.data not in table:
        raise _unsupported(f"{attribute} is no {what}")
    return table[attribute.value.data]


def _literal(number: float, type_: Attribute) -> str:
    if isinstance(type_, builtin.IntegerType):
        return str(number) if type_.bitwidth > 1 else "true" if number else "false"
    return f"0x{struct.pack('>d', number).hex()}"


def print_llvm(
    functions: Sequence[llvm.FuncOp], symbols: Mapping[str, Operation], name: str | None = None
) -> str:
    """A module of `functions` and those `symbols` that they reach. With `name`, the first is called that."""
    printer = _Printer(symbols, {functions[0].sym_name.data: name} if name else {})
    printer.reached.update((function.sym_name.data, function) for function in functions)
    pending = list(printer.reached.values())
    while pending:
        count = len(printer.reached)
        printer.definition(pending.pop(0))
        pending += list(printer.reached.values())[count:]
    return "\n".join([*printer.lines, *(["!0 = !{i32 1}"] * printer.nontemporal), ""])


class _Printer:
    def __init__(self, symbols: Mapping[str, Operation], renamed: Mapping[str, str]) -> None:
        self.symbols, self.renamed = symbols, renamed
        self.reached: dict[str, Operation] = {}
        self.lines: list[str] = []
        self.nontemporal = False
        self.names: dict[SSAValue | Block, str] = {}
        self.with_types: dict[SSAValue, str] = {}
        # By identity, because hashing an attribute costs more than printing an op.
        self.types: dict[int, tuple[str, Attribute]] = {}

    def type(self, type_: Attribute) -> str:
        known = self.types.get(id(type_))
        if known is None:
            known = self.types[id(type_)] = self._spell(type_), type_
        return known[0]

    def _spell(self, type_: Any) -> str:
        match type_:
            case builtin.IntegerType() if type_.bitwidth <= _MOST_BITS:
                return f"i{type_.bitwidth}"
            case builtin.VectorType() if len(type_.shape) == 1 and type_.element_count() <= _MOST_BITS:
                return f"<{type_.get_shape()[0]} x {self.type(type_.element_type)}>"
            case llvm.LLVMPointerType(addr_space=builtin.IntAttr() as space):
                return f"ptr addrspace({space.data})"
            case llvm.LLVMPointerType():
                return "ptr"
            case llvm.LLVMArrayType():
                return f"[{type_.size.data} x {self.type(type_.type)}]"
            case llvm.LLVMStructType():
                return f"{{{', '.join(map(self.type, type_.types))}}}"
            case llvm.LLVMVoidType():
                return "void"
        if type_ not in _FLOATS:
            raise _unsupported(f"the type {type_} has no LLVM text")
        return _FLOATS[type_]

    def typed(self, *values: SSAValue) -> str:
        return ", ".join(map(self.with_types.__getitem__, values))

    def symbol(self, name: str) -> str:
        if name not in self.reached:
            if name not in self.symbols:
                raise _unsupported(f"@{name} is not defined")
            self.reached[name] = self.symbols[name]
        return "@" + _quoted(self.renamed.get(name, name))

    def constant(self, value: Any, brackets: str = "<>") -> str:
        if isinstance(value, builtin.IntegerAttr | builtin.FloatAttr):
            return _literal(value.value.data, value.type)
        if not isinstance(value, builtin.DenseIntOrFPElementsAttr):
            raise _unsupported(f"the constant {value} has no LLVM text")
        element = value.get_element_type()
        data, size = value.data.data, element.compile_time_size
        if brackets == "<>" and data == data[:size] * len(value):
            first: Any = next(iter(value.iter_values()))
            return f"splat ({self.type(element)} {_literal(first, element)})"
        lanes = [f"{self.type(element)} {_literal(number, element)}" for number in value.get_values()]
        return ", ".join(lanes).join(brackets)

    def definition(self, op: Operation) -> None:
        if isinstance(op, llvm.FuncOp):
            return self.function(op)
        if not isinstance(op, llvm.GlobalOp) or op.body.blocks:
            raise _unsupported(f"{op.name} has no LLVM text")
        linkage = _keyword(op.linkage.linkage.data)
        blank = "" if linkage == "external" else "zeroinitializer"
        value = blank if op.value is None else self.constant(op.value, "[]")
        self.lines.append(
            f"{self.symbol(op.sym_name.data)} = {'' if value and not blank else linkage}"
            f" addrspace({op.addr_space.value.data}) {'constant' if op.constant else 'global'}"
            f" {self.type(op.global_type)} {value}{self.alignment(op)}"
        )

    def function(self, function: llvm.FuncOp) -> None:
        blocks = list(function.body.blocks)
        self.name_values(blocks)
        signature = function.function_type
        parameters = [self.type(type_) for type_ in signature.inputs]
        for position, attributes in enumerate(function.arg_attrs or ()):
            parameters[position] += "".join(
                " " + self.parameter_attribute(*item) for item in attributes.data.items()
            )
        if blocks:
            parameters = [
                f"{text} {self.names[arg]}" for text, arg in zip(parameters, blocks[0].args, strict=False)
            ]
        linkage = _keyword(function.linkage.linkage.data)
        words = [
            "define" if blocks else "declare",
            *[linkage] * (linkage != "external"),
            *["ptx_kernel"] * (KERNEL in function.attributes),
            self.type(signature.output),
            f"{self.symbol(function.sym_name.data)}({', '.join(parameters)})",
            "nounwind",
            *map(self.function_attribute, getattr(function.attributes.get("llvm.passthrough"), "data", ())),
        ]
        self.lines.append(" ".join(words) + " {" * bool(blocks))
        incoming = self.edges(blocks)
        for block in blocks:
            self.lines.append(f"{self.names[block][1:]}:")
            for position, arg in enumerate(block.args if block is not blocks[0] else ()):
                edges = [
                    f"[{self.names[values[position]]}, {self.names[source]}]"
                    for source, values in incoming[block]
                ]
                self.lines.append(f"  {self.names[arg]} = phi {self.type(arg.type)} {', '.join(edges)}")
            for op in block.ops:
                if write := _INSTRUCTIONS.get(op.name, _nvvm if op.name.startswith("nvvm.") else None):
                    text = write(self, op)
                    self.lines.append(
                        f"  {self.names[op.results[0]]} = {text}" if op.results else f"  {text}"
                    )
                elif op.name not in _INLINE:
                    raise _unsupported(f"{op.name} has no LLVM text")
        self.lines += ["}"] * bool(blocks)

    def name_values(self, blocks: Sequence[Block]) -> None:
        """Names come first, because a phi may use a value before its line."""
        names = self.names

        def define(value: SSAValue, name: str) -> None:
            names[value], self.with_types[value] = name, f"{self.type(value.type)} {name}"

        for block in blocks:
            names[block] = f"%b{len(names)}"
            for arg in block.args:
                define(arg, f"%v{len(names)}")
            for op in block.ops:
                for result in op.results:
                    define(result, _INLINE[op.name](self, op) if op.name in _INLINE else f"%v{len(names)}")

    def edges(self, blocks: Sequence[Block]) -> dict[Block, list[tuple[Block, Sequence[SSAValue]]]]:
        incoming: dict[Block, list[tuple[Block, Sequence[SSAValue]]]] = {block: [] for block in blocks}
        for block in blocks:
            op = block.last_op
            if isinstance(op, llvm.BrOp):
                incoming[op.successor].append((block, op.operands))
            elif isinstance(op, llvm.CondBrOp):
                incoming[op.then_block].append((block, op.then_arguments))
                incoming[op.else_block].append((block, op.else_arguments))
        if any(len(values) != len(block.args) for block, edges in incoming.items() for _, values in edges):
            raise _unsupported("a branch does not match the arguments of its block")
        return incoming

    def parameter_attribute(self, name: str, value: Any) -> str:
        if not name.startswith("llvm."):
            return _quoted(name)
        keyword = _keyword(name.removeprefix("llvm."))
        if isinstance(value, builtin.IntegerAttr):
            return f"{keyword}({value.value.data})"
        return keyword if isinstance(value, builtin.UnitAttr) else f"{keyword}({self.type(value)})"

    def function_attribute(self, attribute: Any) -> str:
        parts = attribute.data if isinstance(attribute, builtin.ArrayAttr) else ()
        if len(parts) != 2 or not all(isinstance(part, builtin.StringAttr) for part in parts):
            raise _unsupported(f"the function attribute {attribute} is not a key and a value")
        return "=".join(_quoted(part.data) for part in parts)

    def alignment(self, op: Any) -> str:
        alignment = op.properties.get("alignment")
        return "" if alignment is None else f", align {alignment.value.data}"

    def access(self, op: Any, verb: str, operands: str) -> str:
        ordering = (
            _lookup(_ORDERINGS, op.properties["ordering"], "ordering") if "ordering" in op.properties else ""
        )
        volatile = " volatile" * ("volatile_" in op.properties)
        if ordering:
            return f"{verb} atomic{volatile} {operands} {ordering}{self.alignment(op)}"
        nontemporal = "nontemporal" in op.properties
        self.nontemporal |= nontemporal
        # LLVM would take a vector with no stated alignment to be aligned as a whole.
        alignment = self.alignment(op) or ", align 1"
        return f"{verb}{volatile} {operands}{alignment}{', !nontemporal !0' * nontemporal}"

    def call(self, op: Operation, callee: str, arguments: Sequence[SSAValue]) -> str:
        result = self.type(op.results[0].type) if op.results else "void"
        return f"call {result} {callee}({self.typed(*arguments)})"


def _pair(p: _Printer, op: Operation) -> str:
    left, right = op.operands
    return f"{p.type(left.type)} {p.names[left]}, {p.names[right]}"


def _call(p: _Printer, op: Any) -> str:
    if op.callee is None:
        return p.call(op, p.names[op.operands[0]], op.operands[1:])
    return p.call(op, p.symbol(op.callee.string_value()), op.operands)


def _asm(p: _Printer, op: Any) -> str:
    effects = " sideeffect" * (op.has_side_effects is not None)
    return p.call(
        op, f"asm{effects} {_quoted(op.asm_string.data)}, {_quoted(op.constraints.data)}", op.operands
    )


def _nvvm(p: _Printer, op: Any) -> str:
    text, constraints, _, _ = op.assembly
    if op.row.pure:
        return p.call(op, f"asm {_quoted(text)}, {_quoted(constraints)}", op.operands) + " memory(none)"
    return p.call(op, f"asm sideeffect {_quoted(text)}, {_quoted(constraints)}", op.operands) + " convergent"


def _shuffle(p: _Printer, op: Any) -> str:
    lanes = ["i32 poison" if lane < 0 else f"i32 {lane}" for lane in op.properties["mask"].get_values()]
    return f"shufflevector {p.typed(*op.operands)}, <{len(lanes)} x i32> <{', '.join(lanes)}>"


_INLINE: dict[str, Callable[[_Printer, Any], str]] = {
    "llvm.mlir.constant": lambda p, op: p.constant(op.properties["value"]),
    "llvm.mlir.undef": lambda p, op: "undef",
    "llvm.mlir.zero": lambda p, op: "zeroinitializer",
    "llvm.mlir.addressof": lambda p, op: p.symbol(op.global_name.string_value()),
}

_INSTRUCTIONS: dict[str, Callable[[_Printer, Any], str]] = {
    **{f"llvm.{name}": lambda p, op: f"{op.name[5:]} {_pair(p, op)}" for name in _BINARY.split()},
    **{
        f"llvm.{name}": lambda p, op: f"{op.name[5:]} {p.typed(*op.operands)} to {p.type(op.results[0].type)}"
        for name in _CASTS.split()
    },
    **{
        f"llvm.{name}": lambda p, op: f"{op.name[5:]} {p.typed(*op.operands)}"
        for name in ("fneg", "freeze", "select", "extractelement", "insertelement", "unreachable")
    },
    "llvm.icmp": lambda p, op: f"icmp {_lookup(_PREDICATES, op.predicate, 'predicate')} {_pair(p, op)}",
    "llvm.fcmp": lambda p, op: f"fcmp {_keyword(op.predicate.data)} {_pair(p, op)}",
    "llvm.shufflevector": _shuffle,
    "llvm.extractvalue": lambda p, op: (
        f"extractvalue {p.typed(*op.operands)}, {', '.join(map(str, op.position.get_values()))}"
    ),
    "llvm.getelementptr": lambda p, op: f"getelementptr {p.type(op.elem_type)}, {p.typed(*op.operands)}",
    "llvm.alloca": lambda p, op: f"alloca {p.type(op.elem_type)}, {p.typed(*op.operands)}{p.alignment(op)}",
    "llvm.load": lambda p, op: p.access(op, "load", f"{p.type(op.results[0].type)}, {p.typed(*op.operands)}"),
    "llvm.store": lambda p, op: p.access(op, "store", p.typed(*op.operands)),
    "llvm.atomicrmw": lambda p, op: (
        f"atomicrmw {_keyword(op.operator.data)} {p.typed(*op.operands)}"
        f" {_lookup(_ORDERINGS, op.ordering, 'ordering')}"
    ),
    "llvm.cmpxchg": lambda p, op: f"cmpxchg {p.typed(*op.operands)} seq_cst seq_cst",
    "llvm.call": _call,
    "llvm.call_intrinsic": lambda p, op: p.call(op, "@" + _quoted(op.properties["intrin"].data), op.operands),
    "llvm.inline_asm": _asm,
    "llvm.return": lambda p, op: f"ret {p.typed(*op.operands) or 'void'}",
    "llvm.br": lambda p, op: f"br label {p.names[op.successor]}",
    "llvm.cond_br": lambda p, op: (
        f"br {p.typed(op.operands[0])}, label {p.names[op.successors[0]]}, label {p.names[op.successors[1]]}"
    ),
}
