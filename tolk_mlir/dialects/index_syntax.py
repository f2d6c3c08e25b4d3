"""Reading and writing index expressions and conditions in IR text.

expression ::= term (('+' | '-') term)*
term       ::= factor (('*' | 'floordiv' | 'mod') factor)*
factor     ::= integer | name | '-' factor | '(' expression ')'
             | ('min' | 'max') '(' expression ',' expression ')' | 'bits' '(' expression ')'
comparison ::= expression ('<' | '<=' | '>' | '>=') expression
"""

from __future__ import annotations

import re

from xdsl.parser import AttrParser

from tolk_mlir.algebra.index import Index, call
from tolk_mlir.support.limits import MOST_NESTING, MOST_RANK, MOST_TERMS

_FUNCTIONS = {"min": 2, "max": 2, "bits": 1}
_RESERVED = {"floordiv", "mod", *_FUNCTIONS}


def is_variable_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)) and name not in _RESERVED


def read_name(parser: AttrParser) -> str:
    start = parser.pos
    name = parser.parse_identifier()
    if not is_variable_name(name):
        parser.raise_error(f"'{name}' cannot name a variable", start)
    return name


def read_index(parser: AttrParser, depth: int = 0) -> Index:
    start, value = parser.pos, _read_term(parser, depth)
    while sign := parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-"):
        value += _read_term(parser, depth) * (1 if sign == "+" else -1)
        _check_size(parser, value, start)
    return value


def _check_size(parser: AttrParser, value: Index, start: int) -> None:
    terms = (*value.terms, ((), value.offset))
    if len(terms) > MOST_TERMS or any(len(atoms) > MOST_RANK or abs(n) >= 2**63 for atoms, n in terms):
        parser.raise_error("this index expression is too large", start)


def _read_term(parser: AttrParser, depth: int) -> Index:
    value = _read_factor(parser, depth)
    while True:
        start = parser.pos
        if parser.parse_optional_punctuation("*"):
            value *= _read_factor(parser, depth)
        elif kind := parser.parse_optional_keyword_in(("floordiv", "mod")):
            divisor = _read_factor(parser, depth)
            if divisor == 0:
                parser.raise_error("division by zero", start)
            value = call(kind, (value, divisor))
        else:
            return value
        _check_size(parser, value, start)


def _read_factor(parser: AttrParser, depth: int) -> Index:
    start = parser.pos
    # A division prints with two pairs of parentheses, and a sign may come first.
    if depth > 3 * MOST_NESTING:
        parser.raise_error(f"an index expression may nest at most {MOST_NESTING} deep")
    if parser.parse_optional_punctuation("-"):
        return -_read_factor(parser, depth + 1)
    if parser.parse_optional_punctuation("("):
        value = read_index(parser, depth + 1)
        parser.parse_punctuation(")")
        return value
    if (number := parser.parse_optional_integer(allow_boolean=False, allow_negative=False)) is not None:
        if number >= 2**63:
            parser.raise_error("an index must fit 64 bits", start)
        return Index.of(number)
    if kind := parser.parse_optional_keyword_in(_FUNCTIONS):
        args = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: read_index(parser, depth + 1)
        )
        if len(args) != _FUNCTIONS[kind]:
            parser.raise_error(f"{kind} takes {_FUNCTIONS[kind]} arguments", start)
        return call(kind, args)
    return Index.var(read_name(parser))


def read_comparison(parser: AttrParser) -> Index:
    """The expression that is at least zero where the comparison holds."""
    left = read_index(parser)
    less = parser.parse_optional_punctuation("<")
    if not less:
        parser.parse_punctuation(">", " or '<' in a comparison")
    strict = parser.parse_optional_punctuation("=") is None
    right = read_index(parser)
    return (right - left if less else left - right) - strict


def write_comparison(value: Index) -> str:
    below = -Index(tuple(term for term in value.terms if term[1] < 0), 0)
    above = value + below
    if not below.terms:
        return f"{above - above.offset} >= {-above.offset}"
    return f"{below} <= {above}" if above.terms and not above.offset else f"{below} < {above + 1}"
