"""Scalars that may differ from call to call: number arguments, and dynamic sizes.

Arithmetic on them is done by Python itself, again at each call, so it keeps Python's exact meaning. One that
meets an array becomes an input of the program. One that Python needs the value of, as `range` does, is fixed,
and another value then traces anew. A branch fixes only the way that it went.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import Index
from tolk_mlir.dialects.attributes import Tensor
from tolk_mlir.frontends.numpy import dispatch
from tolk_mlir.frontends.numpy.recipe import python_text
from tolk_mlir.frontends.numpy.trace import Trace, Traced, active
from tolk_mlir.ops.graph import refuse, user_location
from tolk_mlir.ops.values import Value, default_dtype, dtype_of, iota, lift
from tolk_mlir.support import remarks

SCALARS = (int, float, np.generic)
_LINEAR = (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


class Number(Traced):
    __slots__ = (
        "_compared",
        "_index",
        "_inputs",
        "_is_fixed",
        "dynamic",
        "example",
        "label",
        "variable",
        "varies",
    )

    def __init__(
        self, trace: Trace, variable: str, example: Any, label: str, varies: bool, dynamic: bool = False
    ) -> None:
        self.graph, self.variable, self.example, self.label = trace, variable, example, label
        self.varies = varies
        """Whether it has been seen to change."""
        self.dynamic = dynamic
        """Whether it depends on a dynamic size."""
        self._index: Index | None = None
        self._compared: tuple[Index, ...] = ()
        """For a comparison of sizes, the differences whose signs decide it."""
        self._inputs: dict[DType, Value] = {}
        self._is_fixed = False
        """If so it acts as the plain number, even after its trace, which the key of a cache outlasts."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """So that `isinstance(scale, float)` answers as it would outside `jit`."""
        return type(self.example)

    def __repr__(self) -> str:
        if not self.dynamic:
            return repr(self.fixed())
        return repr(self.example) if self._index is None else str(self._index)

    def __copy__(self, memo: Any = None) -> Number:
        return self

    __deepcopy__ = __copy__

    def __format__(self, specification: str) -> str:
        return repr(self) if self.dynamic else format(self.fixed(), specification)

    def __str__(self) -> str:
        return format(self)

    def _expression(self) -> Index:
        if self._index is None:
            value = operator.index(self.example)
            self._index = self.graph.add_parameter(self.label, self.variable, value, self.varies)
        return self._index

    def escaped(self) -> Any:
        """The value of one that has outlived its trace."""
        if not self._is_fixed:
            refuse("escape", "this number was traced by an earlier call: return it from the jitted function")
        return self.example

    def as_size(self) -> Index:
        if self.graph is not active():
            return Index.of(self.escaped())
        return self.graph.settled(self._expression())

    def as_value(self, dtype: DType | None) -> Value:
        if self.graph is not active():
            return lift(self.escaped(), dtype)
        if self._index is not None and self._index.variables <= self.graph.dynamic:
            fits = (
                not dtype
                or not dtype.is_integer
                or dtype is DType.I64
                or compute(operator.le, compute(abs, self), dtype.highest)
            )
            if fits and self._is_exact_in_a_word(self._index):
                return iota((), self._index)
        kind = type(self.example)
        dtype = dtype_of(kind) if issubclass(kind, np.generic) else dtype or default_dtype(kind)
        if dtype not in self._inputs:
            recipe, text = (
                self.graph.recipe,
                f"float({self.variable})" if dtype.is_foreign else self.variable,
            )
            array = recipe.bind(f"np.asarray({text}, {recipe.constant(dtype.numpy)})")
            self._inputs[dtype] = self.graph.add_input(self.label, Tensor(dtype, ()), array)
        return self._inputs[dtype]

    def _is_exact_in_a_word(self, index: Index) -> bool:
        """Whether a program, which wraps at 64 bits, gets Python's value. Later calls must answer alike."""
        trace = self.graph
        for part in (index, *(argument for call in index.calls() for argument in call.args)):
            if not (part.is_constant or part.atom):
                if abs(part.evaluate(trace.examples)) >= 2**63:
                    return False
                trace.recipe.check(f"abs({python_text(part, trace.symbols)}) < {2**63}")
        return True

    def fixed(self) -> Any:
        """The plain value, in a program that serves no other."""
        if self._is_fixed:
            return self.example
        if self.dynamic:
            refuse(
                "dynamic",
                f"Python needs the value of {self.label}, a dynamic size: give array creation like=, write "
                "x.shape[0] for len(x) and n * 1.0 for float(n), or leave the axis out of dynamic=",
            )
        self._is_fixed = True
        if self._index is not None:
            return type(self.example)(
                int(self.graph.fix(self.as_size(), self.graph.parameters_in(self._index)))
            )
        if self.varies:
            message = f"Python needs the value of {self.label}, so each new value compiles again"
            remarks.emit("jit", message, self.graph.origin or user_location())
        self.graph.recipe.check_value(self.variable, self.example)
        return self.example

    def __bool__(self) -> bool:
        # The program itself must know, for it may be run without the recipe.
        all(self.graph.decide(self.graph.settled(difference)) for difference in self._compared)
        self.graph.recipe.check(self.variable if self.example else f"not {self.variable}")
        return bool(self.example)

    def __index__(self) -> int:
        value = operator.index(self.example)
        if self._is_fixed or not self.varies:
            return operator.index(self.fixed())
        # np.zeros reads its shape before it looks at like=. If it then hands the call over, that undoes this.
        self.graph.peeked.append((self, user_location()))
        return value

    def __int__(self) -> int:
        if isinstance(self.example, int | np.integer):
            return int(self.fixed())
        return int(compute(int, self))

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        inputs = tuple(map(_settled, inputs))
        if not dispatch.traced_in((inputs, options)):
            return getattr(ufunc, method)(*inputs, **options)
        if method == "__call__" and not options and ufunc.nout == 1 and all(map(is_scalar, inputs)):
            return compute(ufunc, *inputs)
        return dispatch.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Traced) and kind is not Number for kind in types):
            return NotImplemented
        if not kwargs and all(map(is_scalar, args)) and is_scalar(function(*map(example_of, args))):
            return compute(function, *args)
        if function in dispatch.FUNCTIONS:
            return dispatch.call_function(function, args, kwargs)
        return function._implementation(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.example, name)
        if name in ("dtype", "shape", "ndim", "size", "itemsize"):
            return found
        if name in ("astype", "item", "is_integer", "bit_length"):
            return lambda *arguments: compute(operator.methodcaller(name, *arguments), self)
        return getattr(self.fixed(), name)


def example_of(item: Any) -> Any:
    return item.example if type(item) is Number else item


def _settled(item: Any) -> Any:
    return item.example if type(item) is Number and item._is_fixed else item


def is_scalar(item: Any) -> bool:
    return type(item) is Number or issubclass(type(item), SCALARS)


def size(index: Index) -> Any:
    """A size as the function sees it: an `int` if it is known."""
    if index.is_constant:
        return int(index)
    trace = active()
    example, dynamic = index.evaluate(trace.examples), not index.variables.isdisjoint(trace.dynamic)
    variable = trace.recipe.bind(python_text(index, trace.symbols), example)
    number = Number(trace, variable, example, str(index), True, dynamic)
    number._index = index
    return number


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)` on scalars, now and at each later call."""
    operands = tuple(map(_settled, operands))
    numbers, example = (
        [item for item in operands if type(item) is Number],
        function(*map(example_of, operands)),
    )
    if not numbers:
        return example
    trace = active()
    recipe = trace.recipe
    for number in numbers:
        if number.graph is not trace:
            number.escaped()
    listed = ", ".join(item.variable if type(item) is Number else recipe.constant(item) for item in operands)
    variable = recipe.bind(f"{recipe.constant(function)}({listed})", example)
    recipe.check(f"type({variable}) is {recipe.constant(type(example))}")
    varies, dynamic = any(n.varies for n in numbers), any(n.dynamic for n in numbers)
    result = Number(trace, variable, example, numbers[0].label, varies, dynamic)
    if function not in (*_LINEAR, *_COMPARISONS) or any(
        type(example_of(n)) not in (int, np.int64) for n in operands
    ):
        return result
    sizes = [item._expression() if type(item) is Number else Index.of(item) for item in operands]
    if function in _COMPARISONS and dynamic:
        difference = sizes[0] - sizes[1]
        below, above = function in (operator.le, operator.gt), function in (operator.lt, operator.ge)
        result._compared = (difference,) * (not below) + (-difference,) * (not above)
    elif function in _LINEAR[:4] or (
        function in _LINEAR and (sizes[1].is_constant or trace.proves(sizes[1]))
    ):
        result._index = function(*sizes)
    return result


def _define(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(self: Number, *others: Any) -> Any:
        if not all(map(is_scalar, others)):
            return NotImplemented
        return compute(function, *others, self) if reflected else compute(function, self, *others)

    setattr(Number, name, method)


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
):
    _define(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _define(f"__r{_name}__", getattr(operator, f"__{_name}__"), reflected=True)
_UNARY: tuple[Any, ...] = (
    operator.neg,
    operator.pos,
    operator.invert,
    abs,
    round,
    math.floor,
    math.ceil,
    math.trunc,
)
for _function in (*_COMPARISONS, *_UNARY):
    _define(f"__{_function.__name__}__", _function)
setattr(Number, "__divmod__", lambda self, other: (self // other, self % other))  # noqa: B010
setattr(Number, "__rdivmod__", lambda self, other: (other // self, other % self))  # noqa: B010
