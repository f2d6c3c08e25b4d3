"""The base of our ops: a one-line `SYNTAX` gives an op its printer and parser, and `make` builds one quickly.

`SYNTAX` is a sequence of these, parted by spaces:

    %            the next operand              %*          the remaining operands
    $name        a property                    types       the result types
    @            the symbol's name             @name       a property that refers to a symbol
    arguments    the body's typed arguments    carried     `(%argument = %operand, ...)`
    body         the region                    { ... }     left out when its property or operands are absent

Anything else is a keyword or punctuation. An optional group begins with a keyword.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import UNKNOWN_LOC, FileLineColLoc, IntAttr, LocationAttr, StringAttr
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from tolk_mlir.dialects.attributes import PlainMeta, TensorType, TextAttr


def require(holds: object, message: str) -> None:
    """Fail verification unless `holds`."""
    if not holds:
        raise VerifyException(message)


@cache
def _groups(syntax: str) -> list[tuple[bool, list[str]]]:
    """Whether each group is optional, and its tokens."""
    return [(bool(inner), (inner or bare).split()) for inner, bare in re.findall(r"\{(.*?)\}|(\S+)", syntax)]


@cache
def _property_types(op: type[SyntaxOp]) -> dict[str, Any]:
    definitions = op.get_irdl_definition().properties
    return {name: next(iter(field.constr.get_bases() or ())) for name, field in definitions.items()}


class SyntaxOp(IRDLOperation, metaclass=PlainMeta):
    SYNTAX: ClassVar[str]
    RESULT_TYPE: ClassVar[type[TextAttr[Any]]] = TensorType
    ARGUMENT_TYPE: ClassVar[type[TextAttr[Any]]] = TensorType

    def __init_subclass__(cls, **options: Any) -> None:
        # xDSL accepts a constant only in a class that itself annotates it.
        super().__init_subclass__(**options)
        cls.__annotations__.update({name: ClassVar[Any] for name in vars(cls) if name.isupper()})

    @classmethod
    def make(
        cls,
        operands: Sequence[SSAValue] = (),
        results: Sequence[Any] = (),
        location: LocationAttr = UNKNOWN_LOC,
        body: Block | None = None,
        **properties: Any,
    ) -> Self:
        """Build the op, unverified, from plain values: `ScanOp.make([x], [Tensor(...)], kind="add")`."""
        return cls.create(
            operands=operands,
            result_types=[cls.RESULT_TYPE.new(result) for result in results],
            properties={
                name: attribute.new(properties.get(name, getattr(attribute, "DEFAULT", None)))
                for name, attribute in _property_types(cls).items()
            },
            location=location,
            regions=() if body is None else (Region(body),),
        )

    def print(self, printer: Printer) -> None:
        operands = list(self.operands)
        glued = False
        for optional, tokens in _groups(self.SYNTAX):
            if optional and not self._shows(tokens[-1], operands):
                continue
            for token in tokens:
                tight = token in (",", "[", "]", "(", ")", "arguments") or (token == "%*" and not operands)
                printer.print_string("" if glued or tight else " ")
                glued = token in ("[", "(")
                self._print_token(printer, token, operands)
        if self.attributes:
            printer.print_op_attributes(self.attributes, print_keyword=True)

    def _shows(self, token: str, operands: list[SSAValue]) -> bool:
        if token.startswith("$"):
            attribute: Any = self.properties[token[1:]]
            return bool(attribute.data != attribute.DEFAULT)
        return bool(self.results if token == "types" else operands)

    def _print_token(self, printer: Printer, token: str, operands: list[SSAValue]) -> None:
        def print_argument(argument: Any) -> None:
            printer.print_ssa_value(argument)
            if token == "arguments":
                printer.print_string(f": {argument.type.write()}")
            else:
                printer.print_string(" = ")
                printer.print_ssa_value(operands.pop(0))

        properties: dict[str, Any] = self.properties
        if token == "%":
            printer.print_ssa_value(operands.pop(0))
        elif token == "%*":
            printer.print_list(operands, printer.print_ssa_value)
        elif token.startswith("$"):
            printer.print_string(properties[token[1:]].write())
        elif token.startswith("@"):
            printer.print_symbol_name(properties[token[1:] or "sym_name"])
        elif token == "types":
            types: Any = self.result_types
            printer.print_string(", ".join(type_.write() for type_ in types))
        elif token in ("arguments", "carried"):
            with printer.in_parens():
                printer.print_list(self.regions[0].block.args, print_argument)
        elif token == "body":
            printer.print_region(self.regions[0], print_entry_block_args=False, print_empty_block=False)
        else:
            printer.print_string(token)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source = parser.lexer.input
        # The op's name is the last thing before the current token.
        line, column = _line_and_column(source.content, source.content.rfind(cls.name[-4:], 0, parser.pos))
        column = max(column + 4 - len(cls.name), 1)
        state = _Parse(cls, parser)
        for optional, tokens in _groups(cls.SYNTAX):
            if not optional or parser.parse_optional_characters(tokens[0]):
                for token in tokens[optional:]:
                    state.read(token)
        location = FileLineColLoc(StringAttr(source.name), IntAttr(line), IntAttr(column))
        op = cls.make(state.operands, state.results, location, **state.properties)
        for region in state.regions:
            op.add_region(region)
        if attributes := parser.parse_optional_attr_dict_with_keyword():
            op.attributes.update(attributes.data)
        return op


@lru_cache(maxsize=1)
def _line_starts(text: str) -> list[int]:
    return [0, *(match.end() for match in re.finditer("\n", text))]


def _line_and_column(text: str, position: int) -> tuple[int, int]:
    starts = _line_starts(text)
    line = bisect(starts, position)
    return line, position - starts[line - 1] + 1


class _Parse:
    """The pieces of one op, as they are read."""

    def __init__(self, op: type[SyntaxOp], parser: Parser) -> None:
        self.op, self.parser = op, parser
        self.operands: list[SSAValue] = []
        self.results: list[Any] = []
        self.properties: dict[str, Any] = {}
        self.arguments: list[Parser.Argument] = []
        self.regions: list[Region] = []

    def read(self, token: str) -> None:
        parser = self.parser
        if token == "%":
            self.operands.append(self._operand())
        elif token == "%*":
            operands = parser.parse_optional_undelimited_comma_separated_list(
                self._optional_operand, self._operand
            )
            self.operands += operands or ()
        elif token.startswith("$"):
            self.properties[token[1:]] = _property_types(self.op)[token[1:]].read(parser)
        elif token.startswith("@"):
            self.properties[token[1:] or "sym_name"] = parser.parse_symbol_name().data
        elif token == "types":
            self.results = parser.parse_comma_separated_list(
                parser.Delimiter.NONE, lambda: self.op.RESULT_TYPE.read(parser)
            )
        elif token in ("arguments", "carried"):
            self.arguments = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: self._read_argument(token)
            )
        elif token == "body":
            self.regions.append(parser.parse_region(self.arguments))
        else:
            parser.parse_characters(token)

    def _optional_operand(self) -> SSAValue | None:
        """Our syntax gives no operand's type, so its definition must come first."""
        if (operand := self.parser.parse_optional_unresolved_operand()) is None:
            return None
        values = self.parser.ssa_values.get(operand.operand_name, ())
        if operand.index >= len(values):
            self.parser.raise_error(f"{operand.span.text} is not defined before this use", operand.span)
        return values[operand.index]

    def _operand(self) -> SSAValue:
        return self.parser.expect(self._optional_operand, "expected an operand")

    def _read_argument(self, token: str) -> Parser.Argument:
        argument = self.parser.parse_argument(expect_type=False)
        type_: Attribute
        if token == "arguments":
            self.parser.parse_punctuation(":")
            type_ = self.op.ARGUMENT_TYPE.new(self.op.ARGUMENT_TYPE.read(self.parser))
        else:
            self.parser.parse_punctuation("=")
            self.operands.append(self._operand())
            type_ = self.operands[-1].type
        return argument.resolve(type_)
