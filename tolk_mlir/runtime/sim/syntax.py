"""Parse PTX text into entries of instructions whose registers and labels are resolved.

Each entry gets its own copy of the functions that it calls, after its body. None may recur, so their
parameters are plain local variables, and a register holds which call to go back to.

`parse` raises `Refusal`, with the line, for anything that it does not know. Opcodes are judged later.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tolk_mlir.runtime.sim.hazards import Refusal

CALL, RETURN = "<call>", "<return>"


class Register(NamedTuple):
    slot: int
    bits: int
    negated: bool = False


class Address(NamedTuple):
    base: Register | str
    offset: int
    coordinates: list[Operand]


Operand = Register | Address | str | list["Operand"]
"""A string is a number, a symbol, a special register or `_`. A list is `{a, b}` or `a|b`."""


@dataclass(slots=True)
class Instruction:
    opcode: str
    operands: list[Operand]
    guard: Register | None
    line: int
    text: str
    targets: list[int] = field(default_factory=list)
    """For a branch, the positions that it may go to."""
    used_bytes: int | None = None
    """For a load that LLVM has widened, a bit for each byte that matters."""

    def __str__(self) -> str:
        return f"line {self.line}, `{' '.join(self.text.split())}`"


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    alignment: int
    element: str
    size: int
    """In bytes; 0 for dynamic shared memory."""
    initial: tuple[str, ...]


@dataclass
class Entry:
    name: str
    target: str
    parameters: list[Variable]
    variables: list[Variable]
    directives: dict[str, tuple[int, ...]]
    instructions: list[Instruction] = field(default_factory=list)
    register_bits: list[int] = field(default_factory=list)


def registers_of(operand: Operand) -> Iterator[Register]:
    if isinstance(operand, Register):
        yield operand
    elif isinstance(operand, Address):
        yield from registers_of([operand.base, *operand.coordinates])
    elif isinstance(operand, list):
        for item in operand:
            yield from registers_of(item)


def integer(text: str) -> int:
    digits = text.removesuffix("U")
    return int(digits, 8) if re.fullmatch(r"-?0\d+", digits) else int(digits, 0)


_NOISE = re.compile(
    r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\s[^\n]*|\.pragma\s+\"nounroll\";|\.section\s[^{]*\{[^}]*\}",
    re.S | re.M,
)
_HEADER = re.compile(r"\s*\.version\s+\S+\s+\.target\s+(\w+)[^\n]*\s+\.address_size\s+64")
_ENTRY = re.compile(r"\s*(?:\.visible\s+|\.weak\s+)?\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)\{")
_FUNCTION = re.compile(
    r"\s*(?:\.(?:visible|weak)\s+)?\.func\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)\s*([{;])"
)
_CALL = re.compile(r"(?:\(([^)]*)\)\s*,)?\s*([\w$]+)\s*(?:,\s*\(([^)]*)\))?\s*")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|([^;]*);)")
_VARIABLE = re.compile(
    r"\s*(?:\.(?:visible|extern|weak)\s+)?\.(param|shared|local|global|const)\s+(?:\.align\s+(\d+)\s+)?"
    r"\.([busf](?:8|16|32|64))\s+(?:\.ptr\s*(?:\.\w+\s+)?\.align\s+\d+\s+)?([\w$]+)\s*(?:\[(\d*)\])?"
    r"\s*(?:=\s*\{?([^{}]*)\}?)?\s*"
)
_DIRECTIVES = {"maxntid", "reqntid", "minnctapersm", "maxnreg", "explicitcluster", "reqnctapercluster"}
_REGISTERS = re.compile(r"\.reg\s*\.(pred|b?[busf](?:8|16|32|64)(?:x2)?)\s+(.*)", re.S)
_USED_BYTES = re.compile(r'\.pragma\s+"used_bytes_mask (\w+)"')
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([a-z][\w.:]*)\s*(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_ADDRESS = re.compile(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\w+)\s*)?(?:,\s*(\{[^}]*\})\s*)?\]")


def parse(source: str) -> dict[str, Entry]:
    text = _NOISE.sub(lambda match: "\n" * match[0].count("\n"), source)
    header = _HEADER.match(text)
    if not header:
        raise Refusal("PTX must open with .version, .target and .address_size 64")
    entries: dict[str, Entry] = {}
    variables: list[Variable] = []
    functions: dict[str, re.Match[str]] = {}
    heads = []
    position, end = header.end(), len(text.rstrip())
    while position < end:
        if match := _ENTRY.match(text, position):
            heads.append(match)
            position = _end_of_body(text, match.end())
        elif match := _FUNCTION.match(text, position):
            position = match.end()
            if match[4] == "{":
                functions[match[2]] = match
                position = _end_of_body(text, position)
        else:
            declaration = text[position:].partition(";")[0]
            variables.append(_variable(declaration))
            position += len(declaration) + 1
    for head in heads:
        entries[head[1]] = Entry(
            head[1], header[1], _variables(head[2]), list(variables), _directives(head[3])
        )
        _Body(entries[head[1]], functions).parse(text, head.end())
    return entries


def _end_of_body(text: str, position: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise Refusal("a body does not end")


def _variables(text: str | None) -> list[Variable]:
    return [_variable(item) for item in (text or "").split(",") if item.strip()]


def _directives(text: str) -> dict[str, tuple[int, ...]]:
    found = {
        name: tuple(map(int, re.findall(r"\d+", values)))
        for name, values in re.findall(r"\.(\w+)([^.]*)", text)
    }
    if unknown := found.keys() - _DIRECTIVES:
        raise Refusal(f"unknown directive .{min(unknown)}")
    return found


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text)
    if not match:
        raise Refusal(f"unknown declaration `{' '.join(text.split())[:80]}`")
    space, alignment, element, name, count, initial = match.groups()
    width = int(element[1:]) // 8
    values = tuple(item.strip() for item in initial.split(",")) if initial else ()
    size = width * (1 if count is None else int(count or len(values)))
    return Variable(name, space, int(alignment or width), element, size, values)


@dataclass
class _Scope:
    """Inline assembly reuses the names of registers and labels, each time inside braces of its own."""

    declared: dict[str, int] = field(default_factory=dict)
    families: dict[str, tuple[int, int]] = field(default_factory=dict)
    registers: dict[str, Register] = field(default_factory=dict)
    labels: dict[str, int | list[str]] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    """For each `.param` of a call or function, the local variable that holds it."""


@dataclass
class _Callee:
    link: Register
    formals: dict[str, str]
    start: list[int] = field(default_factory=list)
    resumptions: list[int] = field(default_factory=list)


class _Body:
    def __init__(self, entry: Entry, functions: dict[str, re.Match[str]]) -> None:
        self.entry = entry
        self.functions = functions
        self.used_bytes: int | None = None
        self.callees: dict[str, _Callee] = {}
        self.transfers: list[tuple[Instruction, dict[str, str]]] = []
        self.scopes = [_Scope()]
        self.branches: list[tuple[Instruction, list[_Scope]]] = []

    def parse(self, text: str, position: int) -> None:
        code = self.entry.instructions
        code.append(Instruction("ret", [], None, self.statements(text, position), "ret"))
        done: set[str] = set()
        while name := min(self.callees.keys() - done, default=None):
            done.add(name)
            callee, start = self.callees[name], len(code)
            self.scopes = [_Scope(arguments=callee.formals)]
            line = self.statements(text, self.functions[name].end())
            for instruction in code[start:]:
                if instruction.opcode == "ret":
                    instruction.opcode, instruction.targets = "bra", [len(code)]
            code.append(Instruction(RETURN, [callee.link], None, line, "ret", callee.resumptions))
            callee.start.append(start)
        for branch, scopes in self.branches:
            branch.targets = self.resolve(str(branch.operands[-1]), scopes)
        for instruction, arguments in self.transfers:
            instruction.opcode = instruction.opcode.replace(".param", ".local")
            instruction.operands = [
                item._replace(base=arguments[str(item.base)]) if isinstance(item, Address) else item
                for item in instruction.operands
            ]

    def call(self, text: str, guard: Register | None, line: int) -> None:
        match = _CALL.fullmatch(text)
        if not match or match[2] not in self.functions:
            raise Refusal(f"`call {' '.join(text.split())}` names no function that is defined here")
        name, head, code = match[2], self.functions[match[2]], self.entry.instructions
        if name not in self.callees:
            formals = [*_variables(head[1]), *_variables(head[3])]
            names = {item.name: f"{name}.{item.name}" for item in formals}
            self.entry.variables += [replace(item, name=names[item.name], space="local") for item in formals]
            self.callees[name] = _Callee(Register(len(self.entry.register_bits), 32), names)
            self.entry.register_bits.append(32)
        callee = self.callees[name]
        actuals = f"{match[1] or ''},{match[3] or ''}".replace(",", " ").split()
        self.scopes[-1].arguments.update(zip(actuals, callee.formals.values(), strict=True))
        code.append(Instruction("mov.u32", [callee.link, str(len(callee.resumptions))], guard, line, name))
        code.append(Instruction(CALL, [], guard, line, f"call {name}", callee.start))
        callee.resumptions.append(len(code))

    def statements(self, text: str, position: int) -> int:
        """Read up to the closing brace, and return the last line."""
        line, counted, label = 1, 0, ""
        while self.scopes:
            match = _STATEMENT.match(text, position)
            if not match:
                raise Refusal(f"the body of {self.entry.name} does not end")
            position = match.end()
            if match[1] == "{":
                self.scopes.append(_Scope())
            elif match[1]:
                self.scopes.pop()
            elif match[2]:
                label = match[2]
                self.scopes[-1].labels[label] = len(self.entry.instructions)
            elif match[3].startswith(".branchtargets"):
                self.scopes[-1].labels[label] = match[3].replace(",", " ").split()[1:]
            elif match[3]:
                line += text.count("\n", counted, match.start(3))
                counted = match.start(3)
                try:
                    self.statement(match[3], line)
                except (Refusal, ValueError) as error:
                    raise Refusal(f"kernel {self.entry.name}, line {line}: {error}") from None
        return line

    def resolve(self, label: str, scopes: list[_Scope]) -> list[int]:
        for scope in reversed(scopes):
            if (found := scope.labels.get(label)) is not None:
                return (
                    [found] if isinstance(found, int) else [self.resolve(name, scopes)[0] for name in found]
                )
        raise Refusal(f"kernel {self.entry.name} has no label {label}")

    def statement(self, text: str, line: int) -> None:
        if match := _INSTRUCTION.match(text):
            guard = self.operand(match[1]) if match[1] else None
            if not (guard is None or isinstance(guard, Register)):
                raise Refusal(f"{match[1]} is not declared")
            if match[2] in ("call", "call.uni"):
                self.call(match[3], guard, line)
                return
            operands = [self.operand(item.strip()) for item in _OPERAND.findall(match[3])]
            instruction = Instruction(match[2], operands, guard, line, text, used_bytes=self.used_bytes)
            self.used_bytes = None
            self.entry.instructions.append(instruction)
            if operands and match[2] in ("bra", "bra.uni", "brx.idx", "brx.idx.uni"):
                self.branches.append((instruction, list(self.scopes)))
            elif match[2].startswith(("ld.param", "st.param")):
                bases = {item.base for item in operands if isinstance(item, Address)}
                if owners := [scope.arguments for scope in self.scopes if bases & scope.arguments.keys()]:
                    self.transfers.append((instruction, owners[-1]))
        elif match := _USED_BYTES.match(text):
            self.used_bytes = integer(match[1])
        elif match := _REGISTERS.match(text):
            bits = 1 if match[1] == "pred" else 32 if "x2" in match[1] else int(match[1].lstrip("busf"))
            for item in match[2].split(","):
                name, _, count = item.strip().partition("<")
                if count:
                    self.scopes[-1].families[name] = (bits, int(count[:-1]))
                else:
                    self.scopes[-1].declared[name] = bits
        elif (variable := _variable(text)).space == "param":
            self.scopes[-1].arguments[variable.name] = variable.name
        else:
            self.entry.variables.append(variable)

    def operand(self, text: str) -> Operand:
        if found := self.scopes[-1].registers.get(text):
            return found
        if text.startswith("{"):
            return [self.operand(item.strip()) for item in text[1:-1].split(",")]
        if match := _ADDRESS.match(text):
            base = self.register(match[1]) or match[1]
            coordinates = self.operand(match[3]) if match[3] else []
            assert isinstance(coordinates, list)
            return Address(base, integer(match[2]) if match[2] else 0, coordinates)
        if "|" in text:
            return [self.operand(item.strip()) for item in text.split("|")]
        if text.startswith("!") and (found := self.register(text[1:])):
            return found._replace(negated=True)
        return self.register(text) or text

    def register(self, name: str) -> Register | None:
        stem = name.rstrip("0123456789")
        for scope in reversed(self.scopes):
            if name in scope.registers:
                return scope.registers[name]
            bits = scope.declared.get(name)
            if stem != name and stem in scope.families and int(name[len(stem) :]) < scope.families[stem][1]:
                bits = scope.families[stem][0]
            if bits:
                scope.registers[name] = Register(len(self.entry.register_bits), bits)
                self.entry.register_bits.append(bits)
                return scope.registers[name]
        return None
