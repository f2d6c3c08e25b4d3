"""Graph values, and the rules that every elementwise op shares: promotion and broadcasting.

Tensors promote as in NumPy. A Python number takes the type of the tensors that it meets, unless it is of a
higher kind; then, or alone, it has DEFAULT_FLOAT or DEFAULT_INT. An operator that takes only floats converts
integers to DEFAULT_FLOAT.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from tolk_mlir import settings
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, ZERO, Index, Shape, product
from tolk_mlir.algebra.operators import OPERATORS
from tolk_mlir.dialects import tolk
from tolk_mlir.dialects.attributes import Blob, Tensor
from tolk_mlir.dialects.syntax import SyntaxOp
from tolk_mlir.ops.graph import current, refuse

Operand = Any
"""A `Value`, a number, a list, an array, an `Index`, or an object of the front end at work."""
Sizes = Any
"""A size or a sequence of them, each an integer, a symbol's name or an `Index`."""
DTypeLike = DType | npt.DTypeLike | None


def _forward(name: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: apply(name, self, other)


def _both_ways(name: str) -> tuple[Callable[[Value, Operand], Value], Callable[[Value, Operand], Value]]:
    return _forward(name), lambda self, other: apply(name, other, self)


class Value:
    """A tensor in a graph. It never changes. `==` is identity: compare elements with `eq`."""

    __slots__ = ("dtype", "shape", "ssa")
    __array_ufunc__ = None

    def __init__(self, ssa: SSAValue) -> None:
        self.ssa = ssa
        self.dtype, self.shape = tolk.tensor_of(ssa)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Index:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"<Value {Tensor(self.dtype, self.shape)}>"

    def __bool__(self) -> bool:
        refuse("branch", "a graph value has no truth value: choose with tk.ops.where")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __and__, __rand__ = _both_ways("and")
    __or__, __ror__ = _both_ways("or")
    __xor__, __rxor__ = _both_ways("xor")
    __lt__, __le__, __gt__, __ge__ = _forward("lt"), _forward("le"), _forward("gt"), _forward("ge")


def emit(
    kind: type[SyntaxOp], operands: Iterable[Value], dtype: DType, shape: Shape, /, **props: Any
) -> Value:
    op = current().emit(kind, [value.ssa for value in operands], [Tensor(dtype, shape)], **props)
    return Value(op.results[0])


def dtype_of(dtype: DTypeLike) -> DType:
    try:
        return DType.of(np.float64 if dtype is None else dtype)
    except KeyError:
        refuse("dtype", f"the dtype {dtype} is not supported: use bool, an integer type or a real float type")


def listed(items: Any) -> list[Any]:
    """One item, or each of a sequence."""
    rank: int = getattr(items, "ndim", 0)
    return list(items) if rank or isinstance(items, tuple | list | range) else [items]


def shape_of(sizes: Sizes) -> Shape:
    return tuple(map(current().extent, listed(sizes)))


def checked_shape(sizes: Sizes) -> Shape:
    shape = shape_of(sizes)
    for extent in shape:
        current().require(extent, ValueError("negative dimensions are not allowed"))
    return shape


def is_weak(item: Operand) -> bool:
    """Whether this is a number that states no type."""
    return item.__class__ in (bool, int, float, Index)


def default_dtype(kind: type[Any]) -> DType:
    if kind is bool:
        return DType.BOOL
    return DType.of(np.dtype((settings.DEFAULT_FLOAT if kind is float else settings.DEFAULT_INT).value))


def argument(name: str, dtype: DTypeLike, shape: Sizes) -> Value:
    """A new argument of the graph. A name in `shape` is a symbol, which each call binds."""
    return Value(current().add_argument(name, Tensor(dtype_of(dtype), checked_shape(shape))))


def finish(*results: Operand, updates: Mapping[Value, Operand] | None = None) -> ModuleOp:
    """The graph as a module for `tk.compile`. `updates` gives arguments their new contents."""
    written = {old.ssa: fit(new, old.dtype, old.shape).ssa for old, new in (updates or {}).items()}
    return current().build([lift(result).ssa for result in results], written)


def full(shape: Sizes, fill: Operand, dtype: DTypeLike = None) -> Value:
    element = promoted([fill]) if dtype is None else dtype_of(dtype)
    return fit(fill, element, checked_shape(shape))


def iota(shape: Sizes, value: Index | int = 0) -> Value:
    """The i64 coordinate along the axis `value`, or an expression in the `coordinates` and the symbols."""
    expression = value if isinstance(value, Index) else Index.var(tolk.coordinate(value))
    return emit(tolk.IotaOp, [], DType.I64, checked_shape(shape), value=expression)


def constant(array: npt.ArrayLike, *, copy: bool = True) -> Value:
    """An array held in the program. With `copy=False` the caller promises never to change it."""
    array = np.asarray(array)
    dtype, shape = dtype_of(array.dtype), shape_of(array.shape)
    core = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    core = core.astype(dtype.numpy, order="C", copy=copy)
    bits = core.reshape(-1).view(f"u{dtype.itemsize}")
    if not bits.size or (bits[0] == bits[-1] and (bits == bits[0]).all()):
        return emit(tolk.ConstantOp, [], dtype, shape, value=dtype.scalar(core.flat[0] if bits.size else 0))
    return broadcast_to(emit(tolk.DenseOp, [], dtype, shape_of(core.shape), contents=Blob(core)), shape)


def lift(item: Operand, dtype: DType | None = None) -> Value:
    """`item` as a value of the current graph, cast to `dtype` if there is one."""
    graph = current()
    if type(item) is Value:
        value = item
    elif (adopted := graph.adopt(item, dtype)) is not None:
        value = Value(adopted)
    elif isinstance(item, Index):
        value = iota((), item)
    elif is_weak(item):
        return fit(item, dtype or default_dtype(type(item)), ())
    else:
        array = np.asarray(item)
        if not hasattr(item, "dtype") and array.dtype in (np.int64, np.float64):
            array = np.asarray(item, (dtype or default_dtype(float if array.dtype == float else int)).numpy)
        value = constant(array)
    if not graph.owns(value.ssa):
        refuse("escape", "this value belongs to another graph or an earlier call: return it and pass it in")
    if dtype is None or dtype is value.dtype:
        return value
    return emit(tolk.ELEMENTWISE["cast"], [value], dtype, value.shape)


def fit(item: Operand, dtype: DType, shape: Shape) -> Value:
    """`item` cast and broadcast. A Python integer that the type cannot hold raises `OverflowError`."""
    if type(item) in (bool, int, float) or type(item).__base__ in (np.floating, np.signedinteger):
        with np.errstate(over="ignore"):
            number = dtype.scalar(np.asarray(float(item) if dtype.is_foreign else item, dtype.numpy))
        return emit(tolk.ConstantOp, [], dtype, shape, value=number)
    return broadcast_to(lift(item, dtype), shape)


def cast(x: Operand, dtype: DTypeLike) -> Value:
    return lift(x, dtype_of(dtype))


def bitcast(x: Operand, dtype: DTypeLike) -> Value:
    """The same bits as another type of the same width."""
    value, target = lift(x), dtype_of(dtype)
    if target is value.dtype:
        return value
    if misuse := OPERATORS["bitcast"].misuse([value.dtype], target):
        refuse("bitcast", misuse)
    return emit(tolk.ELEMENTWISE["bitcast"], [value], target, value.shape)


def conform(x: Value, shape: Shape) -> Value:
    """`x` under another spelling of its shape, which the requirements make equal."""
    if x.shape == shape:
        return x
    return emit(tolk.SliceOp, [x], x.dtype, shape, starts=(ZERO,) * x.ndim, steps=(1,) * x.ndim)


def broadcast_shapes(*shapes: Shape) -> Shape:
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    graph = current()
    result = list(max([(), *shapes], key=lambda shape: len(shape)))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            known, extent = result[axis], shape[axis]
            if extent == known or extent == 1:
                continue
            message = f"operands could not be broadcast together with shapes {' '.join(map(str, shapes))}"
            if known != 1 and graph.same(known, extent, message):
                result[axis] = min(known, extent, key=lambda e: (not e.is_constant, len(str(e))))
            elif graph.same(known, 1, message):
                result[axis] = extent
            elif not graph.same(extent, 1, message):
                raise ValueError(message)
    return tuple(result)


@lru_cache(256)
def _cannot_broadcast(source: Shape, target: Shape) -> str:
    return f"could not broadcast input array from shape {source} into shape {target}"


def broadcast_to(x: Operand, shape: Sizes) -> Value:
    value = lift(x)
    if shape is value.shape or (target := checked_shape(shape)) == value.shape:
        return value
    graph, own = current(), []
    message = _cannot_broadcast(value.shape, target)
    if value.ndim > len(target):
        raise ValueError(message)
    for extent, wanted in zip(value.shape, target[len(target) - value.ndim :], strict=True):
        matches = extent != 1 and graph.same(extent, wanted, message)
        if not matches and not graph.same(extent, 1, message):
            raise ValueError(message)
        own.append(wanted if matches else ONE)
    value = conform(value, tuple(own))
    return value if value.shape == target else emit(tolk.BroadcastOp, [value], value.dtype, target)


def promoted(operands: Sequence[Operand]) -> DType:
    strong, kinds = set[DType](), set[type]()
    for item in operands:
        if is_weak(item):
            kinds.add(item.__class__)
        else:
            strong.add((item if type(item) is Value else lift(item)).dtype)
    if len(strong) > 1:
        strong = {DType.of(np.result_type(*(dtype.numpy for dtype in strong)))}
    dtype = strong.pop() if strong else DType.BOOL
    if float in kinds and not dtype.is_float:
        return default_dtype(float)
    return default_dtype(int) if dtype is DType.BOOL and kinds - {bool} else dtype


def common_shape(operands: Sequence[Operand]) -> Shape:
    """The shape of an elementwise op's result. Its operands are values or numbers."""
    shapes = [item.shape for item in operands if type(item) is Value]
    if settings.DISALLOW_BROADCAST.value and len(set(shapes)) > 1 and not current().depth:
        listed = " and ".join(map(str, shapes))
        refuse("broadcast", f"DISALLOW_BROADCAST is on, and the shapes {listed} differ: use broadcast_to")
    return broadcast_shapes(*shapes)


def apply(name: str, *operands: Operand) -> Value:
    """The scalar operator `name` of `algebra.operators`, element by element."""
    operator = OPERATORS[name]
    items = [item if is_weak(item) else lift(item) for item in operands]
    shape = common_shape(items)
    conditions = [fit(items.pop(0), DType.BOOL, shape)] if name == "select" else []
    dtype = promoted(items)
    if dtype not in operator.accepts and DType.I32 not in operator.accepts:
        dtype = default_dtype(float)
    values = conditions + [
        item
        if type(item) is Value and item.dtype is dtype and item.shape == shape
        else fit(item, dtype, shape)
        for item in items
    ]
    result = DType.BOOL if operator.compares else dtype
    if misuse := operator.misuse([value.dtype for value in values], result):
        raise TypeError(misuse)
    return emit(tolk.ELEMENTWISE[name], values, result, shape)


def where(condition: Operand, x: Operand, y: Operand) -> Value:
    return apply("select", condition, x, y)


def materialize(x: Operand) -> Value:
    """`x` itself, kept in memory: fusion does not cross it."""
    value = lift(x)
    return emit(tolk.MaterializeOp, [value], value.dtype, value.shape)
