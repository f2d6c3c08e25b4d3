"""The types and attributes of our dialects. Each holds one plain Python value, as `.data`.

An op's custom syntax shows only the value (`f32[n, 64]`); the generic form wraps it (`!tolk.tensor<f32[n,
64]>`).
"""

from __future__ import annotations

import hashlib
import json
import math
from abc import ABCMeta
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

import numpy as np
import numpy.typing as npt
from xdsl.ir import Attribute, Data, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError

from tolk_mlir.algebra.actions import Action, Phrase
from tolk_mlir.algebra.dtypes import DType, Scalar
from tolk_mlir.algebra.index import Condition, Index, Shape, product
from tolk_mlir.algebra.layout import Digit, Layout, Level
from tolk_mlir.artifact.program import Requirement
from tolk_mlir.dialects.index_syntax import read_comparison, read_index, read_name, write_comparison
from tolk_mlir.support.limits import MOST_ELEMENTS, MOST_RANK

T = TypeVar("T")


def read_list(parser: AttrParser, brackets: str, read: Callable[[AttrParser], T]) -> tuple[T, ...]:
    delimiter = parser.Delimiter((brackets[0], brackets[1]))
    return tuple(parser.parse_comma_separated_list(delimiter, lambda: read(parser)))


def write_list(brackets: str, items: Iterable[object]) -> str:
    return brackets[0] + ", ".join(map(str, items)) + brackets[1]


def _read_integer(parser: AttrParser) -> int:
    return parser.parse_integer(allow_boolean=False, allow_negative=False)


def _read_dtype(parser: AttrParser) -> DType:
    return DType(parser.parse_keyword_in([dtype.value for dtype in DType]))


def _quoted(text: str) -> str:
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'


class PlainMeta(ABCMeta):
    """Makes `isinstance` faster than xDSL's abstract bases do. It ignores `register`."""

    __instancecheck__ = type.__instancecheck__


class TextAttr(Data[T], metaclass=PlainMeta):
    """An attribute that can be read and written without its name and angle brackets."""

    DEFAULT: ClassVar[Any] = ()
    """The value that optional syntax leaves out."""

    @classmethod
    def new(cls, params: Any) -> Self:
        """As xDSL's, but in one call, since most ops take several attributes."""
        attribute = object.__new__(cls)
        object.__setattr__(attribute, "data", params)
        attribute.verify()
        return attribute

    @classmethod
    def read(cls, parser: AttrParser) -> T:
        raise NotImplementedError

    def write(self) -> str:
        return str(self.data)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parser.in_angle_brackets():
            return cls.DEFAULT if parser.parse_optional_keyword("none") else cls.read(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{'none' if self.data is None else self.write()}>")


class ComparisonsAttr(TextAttr[T]):
    """Its generic form is a string, as MLIR finds the end of an attribute by matching `<` with `>`."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parser.in_angle_brackets():
            start, kind = parser.pos, cast(Any, type(parser))
            inner = kind(parser.ctx, f"{parser.parse_str_literal()} >", "")
            try:
                value = cls.read(inner)
                inner.parse_punctuation(">")
            except ParseError as error:
                parser.raise_error(error.msg, start)
            return value

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{_quoted(self.write())}>")


_size_of = lru_cache(1024)(product)


class Tensor(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def size(self) -> Index:
        return _size_of(self.shape)

    def excess(self) -> str | None:
        """How it passes a limit, if it does."""
        if len(self.shape) > MOST_RANK:
            return f"a tensor may have at most {MOST_RANK} dimensions, not {len(self.shape)}"
        if math.prod([extent.offset or 1 for extent in self.shape]) > MOST_ELEMENTS:
            return (
                f"{self} is too large: a tensor may have at most 2**{MOST_ELEMENTS.bit_length() - 1} elements"
            )
        return None

    def __str__(self) -> str:
        return f"{self.dtype}{write_list('[]', self.shape)}"


@irdl_attr_definition
class TensorType(TextAttr[Tensor], TypeAttribute):
    """`f32[n, 64]`."""

    name = "tolk.tensor"

    @classmethod
    def read(cls, parser: AttrParser) -> Tensor:
        start = parser.pos
        tensor = Tensor(_read_dtype(parser), read_list(parser, "[]", read_index))
        if any(extent.is_constant and extent.offset < 0 for extent in tensor.shape):
            parser.raise_error(f"{tensor} has a negative dimension", start)
        if excess := tensor.excess():
            parser.raise_error(excess, start)
        return tensor


class Buffer(NamedTuple):
    access: str
    """`in`; `out`, which is aligned, overlaps nothing and is not read; `inout`; or a kernel's own `scratch`.
    """
    dtype: DType
    shape: Shape

    @property
    def size(self) -> Index:
        return _size_of(self.shape)

    def __str__(self) -> str:
        return f"{self.access} {Tensor(self.dtype, self.shape)}"


@irdl_attr_definition
class BufferType(TextAttr[Buffer], TypeAttribute):
    """`in f32[n, 64]`: dense memory, addressed by the offset of an element."""

    name = "tolk.buffer"

    @classmethod
    def read(cls, parser: AttrParser) -> Buffer:
        return Buffer(parser.parse_keyword_in(("in", "out", "inout", "scratch")), *TensorType.read(parser))


class Named(NamedTuple):
    dtype: DType
    axes: frozenset[str]

    def __str__(self) -> str:
        return f"{self.dtype}{write_list('<>', sorted(self.axes)) if self.axes else ''}"


@irdl_attr_definition
class NamedType(TextAttr[Named], TypeAttribute):
    """`f32<i, j>`: a value that varies along the named axes of a kernel, or dimensions of a tile."""

    name = "tolk.named"

    @classmethod
    def read(cls, parser: AttrParser) -> Named:
        dtype = _read_dtype(parser)
        axes = parser.parse_optional_comma_separated_list(parser.Delimiter.ANGLE, lambda: read_name(parser))
        return Named(dtype, frozenset(axes or ()))


@irdl_attr_definition
class WordAttr(TextAttr[str]):
    name = "tolk.word"
    DEFAULT = None

    @classmethod
    def read(cls, parser: AttrParser) -> str:
        return parser.parse_identifier()


@irdl_attr_definition
class NamesAttr(TextAttr[tuple[str, ...]]):
    name = "tolk.names"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[str, ...]:
        return read_list(parser, "()", read_name)

    def write(self) -> str:
        return write_list("()", self.data)


@irdl_attr_definition
class IntegersAttr(TextAttr[tuple[int, ...]]):
    name = "tolk.integers"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[int, ...]:
        return read_list(parser, "[]", lambda parser: parser.parse_integer(allow_boolean=False))

    def write(self) -> str:
        return write_list("[]", self.data)


@irdl_attr_definition
class IndexAttr(TextAttr[Index]):
    name = "tolk.index"
    DEFAULT = None

    @classmethod
    def read(cls, parser: AttrParser) -> Index:
        return read_index(parser)


@irdl_attr_definition
class IndicesAttr(TextAttr[tuple[Index, ...]]):
    name = "tolk.indices"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[Index, ...]:
        return read_list(parser, "[]", read_index)

    def write(self) -> str:
        return write_list("[]", self.data)


@irdl_attr_definition
class ConditionAttr(ComparisonsAttr[Condition]):
    """`(j <= i, j < n)`."""

    name = "tolk.condition"

    @classmethod
    def read(cls, parser: AttrParser) -> Condition:
        return read_list(parser, "()", read_comparison)

    def write(self) -> str:
        return write_list("()", map(write_comparison, self.data))


@irdl_attr_definition
class RequirementsAttr(ComparisonsAttr[tuple[Requirement, ...]]):
    """`(n >= 1 else "max of an empty array")`."""

    name = "tolk.requirements"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[Requirement, ...]:
        def read_one(parser: AttrParser) -> Requirement:
            value = read_comparison(parser)
            parser.parse_keyword("else")
            # xDSL takes a string with anything but ASCII in it for bytes.
            encoded = parser.parse_optional_bytes_literal()
            return Requirement(
                value, encoded.decode(errors="replace") if encoded else parser.parse_str_literal()
            )

        return read_list(parser, "()", read_one)

    def write(self) -> str:
        return write_list("()", (f"{write_comparison(r.value)} else {_quoted(r.message)}" for r in self.data))


@irdl_attr_definition
class ExtentsAttr(ComparisonsAttr[tuple[tuple[str, Index], ...]]):
    """`(i < n, j < 64)`."""

    name = "tolk.extents"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[tuple[str, Index], ...]:
        def read_one(parser: AttrParser) -> tuple[str, Index]:
            name = read_name(parser)
            parser.parse_punctuation("<")
            return name, read_index(parser)

        return read_list(parser, "()", read_one)

    def write(self) -> str:
        return write_list("()", (f"{name} < {extent}" for name, extent in self.data))


@irdl_attr_definition
class LayoutsAttr(TextAttr[tuple[tuple[str, Layout], ...]]):
    """`(i = [register 6], j = [register 4, vector 16])`."""

    name = "tolk.layouts"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[tuple[str, Layout], ...]:
        def read_digit(parser: AttrParser) -> Digit:
            level = Level(parser.parse_keyword_in([level.value for level in Level]))
            size = _read_integer(parser)
            return Digit(level, size, _read_integer(parser) if parser.parse_optional_keyword("by") else 1)

        def read_one(parser: AttrParser) -> tuple[str, Layout]:
            name = read_name(parser)
            parser.parse_punctuation("=")
            return name, read_list(parser, "[]", read_digit)

        return read_list(parser, "()", read_one)

    def write(self) -> str:
        return write_list("()", (f"{name} = {write_list('[]', layout)}" for name, layout in self.data))


@irdl_attr_definition
class ScheduleAttr(TextAttr[tuple[Action, ...] | None]):
    """`[tile(j, vector 16) parallel(i)]`. None is a kernel not yet scheduled; `[]` is the plain schedule."""

    name = "tolk.schedule"
    DEFAULT = None

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[Action, ...]:
        def read_phrase(parser: AttrParser) -> Phrase:
            words: list[str | int] = []
            while True:
                number = parser.parse_optional_integer(allow_boolean=False)
                word = parser.parse_optional_identifier() if number is None else number
                if word is None:
                    return tuple(words) or parser.raise_error("expected a name or a number")
                words.append(word)

        actions = []
        with parser.in_square_brackets():
            while verb := parser.parse_optional_identifier():
                actions.append(Action(verb, read_list(parser, "()", read_phrase)))
        return tuple(actions)

    def write(self) -> str:
        return f"[{' '.join(map(str, self.data or ()))}]"


class Labels(NamedTuple):
    """An einsum's subscripts. No label repeats within a list, and each is in two lists or more."""

    left: tuple[str, ...]
    right: tuple[str, ...]
    result: tuple[str, ...]

    @property
    def summed(self) -> tuple[str, ...]:
        return tuple(label for label in self.left if label not in self.result)


@irdl_attr_definition
class LabelsAttr(TextAttr[Labels]):
    """`(m, k), (k, n) -> (m, n)`."""

    name = "tolk.labels"

    @classmethod
    def read(cls, parser: AttrParser) -> Labels:
        left = NamesAttr.read(parser)
        parser.parse_punctuation(",")
        right = NamesAttr.read(parser)
        parser.parse_punctuation("->")
        return Labels(left, right, NamesAttr.read(parser))

    def write(self) -> str:
        return "{}, {} -> {}".format(*(write_list("()", labels) for labels in self.data))


@irdl_attr_definition
class ScalarAttr(TextAttr[str]):
    """A number, held as its text because in Python `0.0 == -0.0` and `1 == True`. Takes a number too."""

    name = "tolk.scalar"

    @classmethod
    def new(cls, params: Any) -> ScalarAttr:
        return super().new(params if isinstance(params, str) else _write_scalar(params))

    @classmethod
    def read(cls, parser: AttrParser) -> str:
        if (truth := parser.parse_optional_boolean()) is not None:
            return _write_scalar(truth)
        sign = parser.parse_optional_punctuation("-") or ""
        return sign + (
            parser.parse_optional_keyword_in(("inf", "nan")) or _write_scalar(parser.parse_number())
        )

    @property
    def number(self) -> Scalar:
        if self.data in ("true", "false"):
            return self.data == "true"
        return int(self.data) if self.data.lstrip("-").isdigit() else float(self.data)


def _write_scalar(value: Scalar) -> str:
    if isinstance(value, float):
        if math.isnan(value):
            return "-nan" if math.copysign(1, value) < 0 else "nan"
        text = repr(float(value))
        return text.replace("e", ".0e") if "." not in text else text
    return json.dumps(value)


class Stored(NamedTuple):
    """Where a constant is kept in place of the text: a tensor's name, and a safetensors file's."""

    key: str
    file: str


class Blob:
    """The bytes of a constant tensor, compared by digest. It keeps the array, and never writes to it."""

    def __init__(self, array: npt.NDArray[Any], stored: Stored | None = None) -> None:
        self.stored = stored
        self.bytes: npt.NDArray[np.uint8] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.bytes.data).hexdigest()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Blob) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)


@irdl_attr_definition
class BlobAttr(TextAttr[Blob]):
    """`"0x0000803F"`: elements in row-major order, little-endian. Or `"key" in "file"`, which is empty until
    `driver.weights` has read it."""

    name = "tolk.blob"

    @classmethod
    def read(cls, parser: AttrParser) -> Blob:
        start = parser.pos
        text = parser.parse_str_literal()
        if parser.parse_optional_keyword("in"):
            return Blob(np.empty(0, np.uint8), Stored(text, parser.parse_str_literal()))
        try:
            return Blob(np.frombuffer(bytes.fromhex(text.removeprefix("0x")), np.uint8))
        except ValueError:
            parser.raise_error("expected pairs of hexadecimal digits", start)

    def write(self) -> str:
        if self.data.stored:
            return " in ".join(map(_quoted, self.data.stored))
        return f'"0x{self.data.bytes.data.hex().upper()}"'


ATTRIBUTES: list[type[Attribute]] = [
    *(TensorType, BufferType, NamedType, WordAttr, NamesAttr, IntegersAttr, IndexAttr, IndicesAttr),
    *(
        ConditionAttr,
        RequirementsAttr,
        ExtentsAttr,
        LayoutsAttr,
        ScheduleAttr,
        LabelsAttr,
        ScalarAttr,
        BlobAttr,
    ),
]
