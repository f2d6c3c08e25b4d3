"""Integer arithmetic, logic, bit fields, selection and moves."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tolk_mlir.runtime.sim import memory
from tolk_mlir.runtime.sim.decoding import Decoder, Pure, Step, listed, pure
from tolk_mlir.runtime.sim.hazards import Refusal
from tolk_mlir.runtime.sim.numbers import TYPES, Array, bits_of, unsigned
from tolk_mlir.runtime.sim.syntax import Instruction

INTEGER = r"([su](?:16|32|64))"
BITS = r"(b(?:16|32|64))"
ANY = r"([bsu](?:16|32|64)|f32|f64)"

PLAIN: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
}
COMPARISONS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def on_halves(function: Callable[..., Array], name: str) -> Callable[..., Array]:
    """`function` applied to both halves of packed registers."""

    def both(*packed: Array) -> Array:
        length = max(map(len, packed))
        halves = [(item if len(item) == length else item.repeat(length)).view(TYPES[name]) for item in packed]
        return function(*halves).view(packed[0].dtype)

    return both


@pure(rf"(add|sub|mul\.lo|min|max)\.{INTEGER}")
@pure(r"(and|or|xor)\.(pred|b16|b32|b64)")
def _binary(operation: str, name: str) -> Pure:
    return Pure(PLAIN[operation], name, [name] * 2)


@pure(r"(add|min|max)\.([su]16)x2")
def _packed(operation: str, name: str) -> Pure:
    return Pure(on_halves(PLAIN[operation], name), "b32", ["b32"] * 2)


@pure(r"(min|max)\.relu\.s32")
def _extreme_relu(operation: str) -> Pure:
    return Pure(lambda a, b: np.maximum(PLAIN[operation](a, b), 0), "s32", ["s32"] * 2)


@pure(r"(neg|abs)\.(s16|s32|s64)")
@pure(r"(not)\.(pred|b16|b32|b64)")
def _unary(operation: str, name: str) -> Pure:
    return Pure(PLAIN[operation], name, [name])


def _high_product(left: Array, right: Array) -> Any:
    if left.itemsize < 8:
        return (left.astype(f"{left.dtype.kind}8") * right >> 8 * left.itemsize).astype(left.dtype)
    a, b, low = unsigned(left), unsigned(right), 0xFFFFFFFF
    middle = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    high = (a >> 32) * (b >> 32) + (middle >> 32) + ((a & low) * (b >> 32) + (middle & low) >> 32)
    return (high - (left < 0) * b - (right < 0) * a).view(left.dtype)


@pure(rf"(mul|mad)\.(hi)\.{INTEGER}")
@pure(rf"(mad)\.(lo)\.{INTEGER}")
@pure(r"(mul|mad)\.(wide)\.([su](?:16|32))")
def _multiply(operation: str, part: str, name: str) -> Pure:
    result = f"{name[0]}{2 * int(name[1:])}" if part == "wide" else name
    products: dict[str, Callable[..., Any]] = {
        "lo": np.multiply,
        "hi": _high_product,
        "wide": lambda a, b: a.astype(TYPES[result]) * b,
    }
    product = products[part]
    if operation == "mul":
        return Pure(product, result, [name] * 2)
    return Pure(lambda a, b, c: product(a, b) + c, result, [name, name, result])


@pure(rf"(div|rem)\.{INTEGER}")
def _divide(operation: str, name: str) -> Pure:
    def divide(left: Array, right: Array) -> Array:
        remainder = np.fmod(left, right)
        value = remainder if operation == "rem" else (left - remainder) // right
        # PTX leaves division by zero unspecified; all ones keeps it from passing for NumPy's 0.
        return np.where(right == 0, ~np.zeros_like(value), value)

    return Pure(divide, name, [name] * 2)


@pure(rf"(shl)\.{BITS}")
@pure(r"(shr)\.([bsu](?:16|32|64))")
def _shift(operation: str, name: str) -> Pure:
    # NumPy, like PTX, shifts everything out when the amount is the width or more.
    shift = np.left_shift if operation == "shl" else np.right_shift
    return Pure(
        lambda value, amount: shift(value, np.minimum(amount, 64).astype(value.dtype)), name, [name, "u32"]
    )


def _joined(low: Array, high: Array) -> Any:
    return high.astype(np.uint64) << 32 | low


@pure(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(direction: str, mode: str) -> Pure:
    def shift(low: Array, high: Array, amount: Array) -> Any:
        amount = amount & 31 if mode == "wrap" else np.minimum(amount, 32)
        return (_joined(low, high) >> (32 - amount if direction == "l" else amount)).astype(np.uint32)

    return Pure(shift, "b32", ["b32"] * 3)


def _ones(length: Array, like: Array) -> Any:
    return ~(~np.zeros_like(like[:1]) << length.astype(like.dtype))


@pure(r"bfe\.([su](?:32|64))")
def _extract(name: str) -> Pure:
    def extract(value: Array, start: Array, length: Array) -> Any:
        start, length = (start & 255).astype(value.dtype), (length & 255).astype(value.dtype)
        mask = _ones(length, value)
        field = value >> start & mask
        if name[0] == "u":
            return field
        return np.where((length > 0) & (value >> start + length - 1 & 1 == 1), field | ~mask, field)

    return Pure(extract, name, [name, "u32", "u32"])


@pure(r"bfi\.(b32|b64)")
def _insert(name: str) -> Pure:
    def insert(field: Array, base: Array, start: Array, length: Array) -> Any:
        mask = _ones(length & 255, base) << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    return Pure(insert, name, [name, name, "u32", "u32"])


@pure(r"bmsk\.(wrap|clamp)\.b32")
def _bit_mask(mode: str) -> Pure:
    kept = 31 if mode == "wrap" else 0xFFFFFFFF
    return Pure(lambda start, length: _ones(length & kept, start) << (start & kept), "b32", ["b32"] * 2)


@pure(r"szext\.(wrap|clamp)\.([su]32)")
def _extend(mode: str, name: str) -> Pure:
    def extend(value: Array, length: Array) -> Any:
        spare = (32 - (length & 31 if mode == "wrap" else np.minimum(length, 32))).astype(value.dtype)
        return value << spare >> spare

    return Pure(extend, name, [name, "u32"])


@pure(r"prmt\.b32")
def _permute() -> Pure:
    def permute(low: Array, high: Array, selector: Array) -> Any:
        source, result = _joined(low, high), np.zeros(1, np.uint64)
        for place in range(4):
            choice = selector >> 4 * place
            byte = source >> (choice & 7) * 8 & 255
            if (signed := choice & 8 != 0).any():
                byte = np.where(signed, (byte >> 7) * 255, byte)
            result = result | byte << 8 * place
        return result.astype(np.uint32)

    return Pure(permute, "b32", ["b32"] * 3)


@pure(r"lop3\.b32")
def _truth_table() -> Pure:
    def apply(a: Array, b: Array, c: Array, table: Array) -> Any:
        return sum(
            ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)) * (table >> row & 1)
            for row in range(8)
        )

    return Pure(apply, "b32", ["b32"] * 4)


def _bit_length(value: Array) -> Any:
    for distance in (1, 2, 4, 8, 16, 32):
        value = value | value >> distance
    return np.bitwise_count(value).astype(np.uint32)


@pure(r"(popc|clz)\.(b32|b64)")
@pure(r"(bfind)\.(u32|u64)")
def _count_bits(operation: str, name: str) -> Pure:
    functions = {
        "popc": lambda value: np.bitwise_count(value).astype(np.uint32),
        "clz": lambda value: int(name[1:]) - _bit_length(value),
        "bfind": lambda value: _bit_length(value) - 1,
    }
    return Pure(functions[operation], "u32", [name])


@pure(r"brev\.(b32|b64)")
def _reverse(name: str) -> Pure:
    def reverse(value: Array) -> Array:
        return np.packbits(np.unpackbits(value.byteswap().view(np.uint8)), bitorder="little").view(
            value.dtype
        )

    return Pure(reverse, name, [name])


@pure(r"dp4a\.([su])32\.([su])32")
def _dot_bytes(left: str, right: str) -> Pure:
    def dot(a: Array, b: Array, addend: Array) -> Any:
        products = a.view(TYPES[f"{left}8"]).reshape(-1, 4).astype(np.int32)
        return (products * b.view(TYPES[f"{right}8"]).reshape(-1, 4)).sum(1, dtype=np.int32) + addend

    return Pure(dot, "s32", ["s32"] * 3)


def combined(compare: Callable[..., Any], combiner: str | None, name: str) -> Pure:
    if combiner is None:
        return Pure(compare, "pred", [name] * 2)
    return Pure(lambda a, b, c: PLAIN[combiner](compare(a, b), c), "pred", [name, name, "pred"])


@pure(rf"setp\.(eq|ne|lt|le|gt|ge)(?:\.(and|or|xor))?\.{INTEGER}")
@pure(r"setp\.(lo|ls|hi|hs)(?:\.(and|or|xor))?\.(u16|u32|u64)")
@pure(rf"setp\.(eq|ne)(?:\.(and|or|xor))?\.{BITS}")
def _compare(relation: str, combiner: str | None, name: str) -> Pure:
    relation = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(relation, relation)
    return combined(COMPARISONS[relation], combiner, name)


@pure(rf"selp\.{ANY}")
def _select(name: str) -> Pure:
    return Pure(
        lambda chosen, other, condition: np.where(condition, chosen, other), name, [name, name, "pred"]
    )


@pure(rf"mov\.{ANY}")
@pure(r"mov\.(pred)")
def _move(name: str) -> Pure:
    return Pure(lambda value: value, name, [name])


def move_vector(decoder: Decoder, instruction: Instruction, name: str) -> Step:
    """The forms of `mov` that pack or unpack."""
    destination, source = instruction.operands
    parts = [f"b{bits_of(TYPES[name]) // len(listed(operand))}" for operand in (destination, source)]
    if not TYPES.keys() >= set(parts):
        raise Refusal("the vector does not fill the type")
    scatter, gather = decoder.targets(destination, parts[0]), decoder.sources(source, parts[1])
    return lambda state, lanes: scatter(state, lanes, gather(state, lanes))


@pure(r"cvta(\.to)?\.(global|const|shared|shared::cta|shared::cluster|local|param)\.u64")
def _convert_address(inward: str | None, space: str) -> Pure:
    windows = {"shared": memory.SHARED_WINDOW, "local": memory.LOCAL_WINDOW, "param": memory.PARAMETER_WINDOW}
    base = windows.get(space.partition(":")[0], 0) << memory.WINDOW_BITS
    return Pure(lambda address: address + (-base if inward else base), "s64", ["s64"])
