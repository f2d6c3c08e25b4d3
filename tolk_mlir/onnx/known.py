"""Values that must be known at import: shapes, axes, trip counts.

Shape arithmetic becomes graph ops like everything else. When an operator asks for a value, the ops that it
depends on are evaluated, and they are dropped later unless something uses them as data. A size that depends
on a symbol is an `Index` in an array of objects, so `Shape -> Gather -> Concat -> Reshape` stays symbolic.

A value that depends on a small input specialises the graph to that input's value. One that the index algebra
cannot express, such as a size times a float, specialises it to the sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

import numpy as np
from xdsl.ir import BlockArgument, Operation, SSAValue

from tolk_mlir import interpreter
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ONE, Index, estimate, maximum, minimum, product
from tolk_mlir.dialects import tolk
from tolk_mlir.interpreter.graph import move
from tolk_mlir.onnx.model import Array
from tolk_mlir.ops.graph import current, refuse

LARGEST_SHAPE = 64
"""An input of more elements than this is data, and no graph is specialised to it."""
LARGEST_STEP = 1 << 16
"""Nor is a model run by the interpreter to find a shape."""

_MOVES = (tolk.ReshapeOp, tolk.PermuteOp, tolk.BroadcastOp, tolk.SliceOp, tolk.ReindexOp, tolk.ConcatenateOp)


def fixed(size: Index) -> int:
    """The value of a size in the call at hand, which every later call of this graph must share."""
    graph = current()
    value = int(size.evaluate(graph.examples))
    graph.same(size, value, "the program was built for other sizes")
    return value


def _holds(value: Index) -> bool:
    return current().decide(value)


def _over_positive(function: Callable[[Index, Index], Index]) -> Callable[[Index, Index], Index]:
    return lambda a, b: function(a, b) if _holds(b) else function(a, Index.of(fixed(b)))


_SYMBOLIC: dict[str, Callable[..., Index | bool]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": _over_positive(operator.floordiv),
    "mod": _over_positive(operator.mod),
    "min": minimum,
    "max": maximum,
    "abs": lambda a: a if _holds(a) else -a,
    "cast": lambda a: a,
    "select": lambda condition, a, b: b if condition == 0 else a,
    "eq": lambda a, b: current().same(a, b),
    "ne": lambda a, b: not current().same(a, b),
    "lt": lambda a, b: not _holds(a - b),
    "le": lambda a, b: _holds(b - a),
    "gt": lambda a, b: not _holds(b - a),
    "ge": lambda a, b: _holds(a - b),
}


def _each(function: Callable[..., object], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def as_sizes(array: Array) -> Array:
    return _each(Index.of, array)


def as_numbers(array: Array, dtype: DType) -> Array:
    return _each(fixed, array).astype(np.int64).astype(dtype.numpy) if array.dtype == object else array


def _symbolic(op: Operation, operands: list[Array]) -> Array | None:
    """The result as sizes, if this op can take them."""
    if not isinstance(op, tolk.GraphOp) or not all(extent.is_constant for extent in op.tensor.shape):
        return None
    dtype = op.tensor.dtype
    if isinstance(op, tolk.IotaOp) and not op.tensor.shape:
        return as_sizes(np.asarray(op.value.data, object))
    if all(array.dtype != object for array in operands):
        return None
    if isinstance(op, _MOVES):
        return move(op, [as_sizes(array) for array in operands], {})
    if isinstance(op, tolk.GatherOp):
        return move(op, [operands[0], *(as_numbers(array, DType.I64) for array in operands[1:])], {})
    if isinstance(op, tolk.ElementwiseOp) and op.OPERATOR.name in _SYMBOLIC:
        if op.OPERATOR.compares or dtype in (DType.I32, DType.I64):
            return _each(_SYMBOLIC[op.OPERATOR.name], *map(as_sizes, operands))
    elif isinstance(op, tolk.ReduceOp) and op.kind.data in ("add", "mul"):
        function = np.add if op.kind.data == "add" else np.multiply
        return np.asarray(function.reduce(operands[0], op.axes.data), object)
    return None


class Knowledge:
    def __init__(self) -> None:
        self.inputs: dict[SSAValue, tuple[str, Array | None]] = {}
        """The name of each of the model's inputs, and its value in the call at hand."""
        self.specialised: dict[str, Array] = {}
        self._arrays: dict[SSAValue, Array] = {}

    def _missing(self, root: SSAValue) -> list[SSAValue]:
        """What `root` depends on and is not known yet, each after its operands."""
        order, seen, stack = [], set(), [(root, False)]
        while stack:
            value, is_ready = stack.pop()
            if is_ready:
                order.append(value)
            elif value not in seen and value not in self._arrays:
                seen.add(value)
                stack.append((value, True))
                if isinstance(value.owner, Operation):
                    stack += [(operand, False) for operand in value.owner.operands]
        return order

    def _obstacle(self, values: list[SSAValue], largest: int) -> str | None:
        examples: Mapping[str, int] = current().examples
        for value in values:
            size = estimate(product(tolk.tensor_of(value).shape or [ONE]).substitute(examples))
            if isinstance(value, BlockArgument) and size > largest:
                return f"depends on the data in {self.inputs[value][0]!r}"
            if size > LARGEST_STEP and not isinstance(value.owner, tolk.DenseOp):
                return f"is computed from a tensor of {size} elements"
        return None

    def is_flag(self, value: SSAValue) -> bool:
        """Whether this follows from constants, sizes, and single bools or integers among the inputs."""
        missing = self._missing(value)
        given = [self.inputs[item][1] for item in missing if isinstance(item, BlockArgument)]
        discrete = all(array is not None and array.dtype.kind in "biu" for array in given)
        return discrete and not self._obstacle(missing, 1)

    def of(self, root: SSAValue) -> Array:
        """The elements, as `Index` objects if any of them is symbolic."""
        missing = self._missing(root)
        if obstacle := self._obstacle(missing, LARGEST_SHAPE):
            refuse(
                "data-dependent shape", f"a shape, axis or count {obstacle}, so it is not known in advance"
            )
        for value in missing:
            if isinstance(value, BlockArgument):
                self._arrays[value] = self._specialise(*self.inputs[value])
            elif value not in self._arrays:
                assert isinstance(value.owner, Operation)
                self._evaluate(value.owner)
        return self._arrays[root]

    def _specialise(self, name: str, array: Array | None) -> Array:
        if array is None:
            refuse(
                "shape input", f"the input {name!r} decides a shape, so its value must be given to compile"
            )
        self.specialised[name] = array.astype(array.dtype.newbyteorder("="))
        return self.specialised[name]

    def _evaluate(self, op: Operation) -> None:
        operands = [self._arrays[operand] for operand in op.operands]
        sizes = _symbolic(op, operands)
        if sizes is not None:
            sizes = as_sizes(sizes)
            is_plain = all(size.is_constant for size in sizes.flat)
            dtype = tolk.tensor_of(op.results[0]).dtype
            self._arrays[op.results[0]] = as_numbers(sizes, dtype) if is_plain else sizes
            return
        examples = current().examples
        used = [extent for result in op.results for extent in tolk.tensor_of(result).shape]
        used += op.sizes() if isinstance(op, tolk.GraphOp) else ()
        used += [op.value.data] if isinstance(op, tolk.IotaOp) else []
        for name in sorted({name for size in used for name in size.variables} & examples.keys()):
            fixed(Index.var(name))
        numbers = [as_numbers(a, tolk.tensor_of(v).dtype) for a, v in zip(operands, op.operands, strict=True)]
        self._arrays.update(zip(op.results, interpreter.evaluate(op, numbers, examples), strict=True))
