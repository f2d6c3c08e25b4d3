"""Tensors that are made from numbers alone, random ones among them. An `empty` tensor holds zeros."""

from __future__ import annotations

from typing import Any

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.frontends.torch.aten.pointwise import as_type
from tolk_mlir.frontends.torch.aten.registry import Result, lowers
from tolk_mlir.ops import random
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.values import Operand, Value, apply, broadcast_to, iota, lift, where


def _filled(out: Result, value: Operand) -> Value:
    return broadcast_to(as_type(value, out.dtype), out.shape)


@lowers(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided zero zeros zeros_like "
    "new_zeros _efficientzerotensor prims.empty_strided prims.empty_permuted"
)
def _zeros(out: Result, *_: Any) -> Value:
    return _filled(out, 0)


@lowers("ones ones_like new_ones")
def _ones(out: Result, *_: Any) -> Value:
    return _filled(out, 1)


@lowers("full full_like new_full fill scalar_tensor prims.fill prims.scalar_tensor")
def _full(out: Result, *arguments: Any) -> Value:
    return _filled(out, arguments[-1])


@lowers("arange")
def _arange(out: Result, first: Operand, end: Operand = None, step: Operand = 1) -> Value:
    start = 0 if end is None else first
    exact = not any(type(n) is float or (type(n) is Value and n.dtype.is_float) for n in (start, step))
    dtype = DType.I64 if exact or not out.dtype.is_float else DType.F64
    return lift(iota(out.shape), dtype) * lift(step, dtype) + lift(start, dtype)


@lowers("prims.iota")
def _iota(out: Result, length: Any, start: Operand, step: Operand) -> Value:
    return _arange(out, start, length, step)


def _seed(out: Result, generator: object) -> Value:
    if generator is not None:
        refuse("op", "a random op can be seeded only from PyTorch's default generator")
    return out.new_seed()


@lowers("rand rand_like")
def _rand(out: Result, *_: Any, generator: object = None) -> Value:
    return random.uniform(_seed(out, generator), out.shape, out.dtype)


@lowers("uniform")
def _uniform(out: Result, x: Any, low: Operand = 0.0, high: Operand = 1.0, generator: object = None) -> Value:
    start, end = lift(low, out.wide), lift(high, out.wide)
    drawn = lift(lift(_rand(out, generator=generator), out.wide) * (end - start) + start, out.dtype)
    # Rounding can reach the end, which is excluded.
    return where(apply("eq", drawn, lift(end, out.dtype)), lift(start, out.dtype), drawn)


@lowers("prims.uniform")
def _prims_uniform(
    out: Result, shape: Any, low: Operand, high: Operand, stride: Any = None, **rest: Any
) -> Value:
    return _uniform(out, None, low, high, **rest)


@lowers("randn randn_like")
def _randn(out: Result, *_: Any, generator: object = None) -> Value:
    return random.normal(_seed(out, generator), out.shape, out.wide)


@lowers("normal")
def _normal(
    out: Result, mean: Operand, std: Operand = 1.0, size: Any = None, generator: object = None
) -> Value:
    return _randn(out, generator=generator) * lift(std, out.wide) + lift(mean, out.wide)


@lowers("normal_functional prims.normal")
def _normal_like(
    out: Result, x: Any, mean: Operand = 0.0, std: Operand = 1.0, generator: object = None
) -> Value:
    return _normal(out, mean, std, generator=generator)


@lowers("bernoulli")
def _bernoulli(out: Result, x: Value, p: Operand = None, generator: object = None) -> Value:
    chance = lift(x if p is None else p, DType.F32)
    return random.uniform(_seed(out, generator), out.shape, DType.F32) < chance


@lowers("native_dropout")
def _dropout(out: Result, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, broadcast_to(True, out.shape)
    kept = _bernoulli(out, x, 1 - p)
    return lift(x, out.wide) * lift(kept, out.wide) * (0.0 if p == 1 else 1 / (1 - p)), kept


@lowers("randint")
def _randint(out: Result, *arguments: Any, generator: object = None) -> Value:
    *_, low, high, _ = (0, *arguments)
    return random.integers(_seed(out, generator), out.shape, low, high)


@lowers("randint_like")
def _randint_like(out: Result, x: Value, *bounds: Operand, generator: object = None) -> Value:
    return _randint(out, *bounds, None, generator=generator)
