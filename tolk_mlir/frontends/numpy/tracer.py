"""The stand-in for an ndarray.

A tracer either owns a graph value, which a write replaces, or is a view: a parent and a function of the
parent's value, applied again once that has changed. A write through a view goes to the owner, so every other
view sees it.

Whether NumPy's `reshape` gives a view depends on strides. That matters only after a write, so it is settled
then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import as_strided

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.index import ZERO, Index, Shape, row_major
from tolk_mlir.dialects.tolk import coordinate
from tolk_mlir.frontends.numpy import dispatch, numbers
from tolk_mlir.frontends.numpy.numbers import Number
from tolk_mlir.frontends.numpy.trace import Trace, Traced, active
from tolk_mlir.ops import indexing, movement
from tolk_mlir.ops.graph import refuse
from tolk_mlir.ops.values import Value, broadcast_to, constant, dtype_of, is_weak, lift, where

_WAY_OUT = "Choose with np.where, or compute it outside the jitted function"
_UNKNOWN_LAYOUT = (
    "whether a reshape here is a view depends on the layout that NumPy gives a result of transposed "
    "operands, and one of the two was written to: call .copy() before the reshape"
)


class NumPyTrace(Trace):
    def present(self, value: Value) -> Tracer:
        return Tracer(value, is_scalar=not value.ndim)


class Tracer(Traced, NDArrayOperatorsMixin):
    __slots__ = (
        *("_derive", "_doubt", "_seen", "_selection", "_tentative", "_value"),
        *("given_strides", "is_scalar", "ordered", "parent", "writeable"),
    )

    def __init__(self, value: Value, is_scalar: bool = False, ordered: bool = True) -> None:
        self.graph, self._value, self.is_scalar = active(), value, is_scalar
        self.ordered = ordered
        """Whether NumPy's array is known to have its axes in row-major order."""
        self.writeable = not is_scalar
        self.given_strides: tuple[int, ...] | None = None
        """In bytes, for an argument that is not dense."""
        self.parent: Tracer | None = None
        self._derive: Callable[[Value], Value] = lift
        self._seen = value
        """The parent's value that `_value` was made from."""
        self._selection: indexing.Selection | None = None
        self._tentative = ""
        """`reshape` or `ravel`, while it is open whether this is a view."""
        self._doubt: tuple[Tracer, Value | None] | None = None
        """An array that may or may not share memory with this one, and the value that it must still have."""

    def view_by(self, derive: Callable[[Value], Value], *, ordered: bool = True, kind: str = "") -> Tracer:
        """A view. `kind` is `reshape`, `ravel` or `readonly` for those."""
        source = self.value
        view = Tracer(derive(source), ordered=ordered and self.ordered)
        if not self.is_scalar:
            view.parent, view._derive, view._seen = self, derive, source
            view._tentative = kind if kind in ("reshape", "ravel") else ""
            view.writeable = self.writeable
        view.writeable &= kind != "readonly"
        return view

    def chain(self) -> list[Tracer]:
        """The owner, and the views from it down to this one."""
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain[::-1]

    @property
    def value(self) -> Value:
        if self.graph is not active():
            refuse("escape", "this array was traced by another call: return it from the jitted function")
        for link in self.chain() if self.parent is not None or self._doubt else ():
            if link.parent is not None and link.parent._value is not link._seen:
                link._settle(written=False)
            if link.parent is not None and link.parent._value is not link._seen:
                link._seen = link.parent._value
                link._value = link._derive(link._seen)
            if link._doubt and link._doubt[0]._value is not link._doubt[1]:
                refuse("layout", _UNKNOWN_LAYOUT)
        return self._value

    def as_value(self, dtype: DType | None) -> Value:
        return self.value

    def as_size(self) -> Index:
        self._concrete(
            "a size or the bound of a slice", "Index with start + np.arange(length), or pass an int"
        )

    def _replay(self, links: Sequence[Tracer], base: Value) -> Value:
        for link in links:
            base = link._derive(base)
        return base

    def _settle(self, written: bool) -> None:
        """Make a reshape that NumPy would have copied an owner."""
        kind, parent, self._tentative = self._tentative, self.parent, ""
        if not kind or parent is None:
            return
        owner = parent.chain()[0]
        if kind == "reshape" and _can_view(self._seen.shape, self._value.shape, None, kind):
            return
        self.graph.layouts_matter = True
        if owner.ordered or owner.given_strides:
            if _can_view(self._seen.shape, self._value.shape, parent._strides(), kind):
                return
        elif written:
            self._doubt, owner._doubt = (owner, owner._value), (owner, None)
        else:
            refuse("layout", _UNKNOWN_LAYOUT)
        self.parent, self.writeable, self.ordered = None, True, True

    def _strides(self) -> list[int]:
        """NumPy's strides for this array, in elements."""
        owner, *links = self.chain()
        for link in links:
            link._settle(written=False)
        owner, *links = self.chain()
        base = owner._value
        view = self._replay([link._at_origin() for link in links], base)
        position = indexing.position_in(view, base)
        if owner.given_strides is None:
            offset = row_major(base.shape, position) * base.dtype.itemsize
        else:
            offset = sum(map(Index.__mul__, position, owner.given_strides), ZERO)
        for name in sorted(frozenset().union(*(extent.variables for extent in base.shape + view.shape))):
            if links:
                self.graph.same(Index.var(name), self.graph.examples[name])
        origin = self.graph.examples | {coordinate(axis): 0 for axis in range(view.ndim)}
        steps = (offset.evaluate(origin | {coordinate(axis): 1}) for axis in range(view.ndim))
        return [(step - offset.evaluate(origin)) // base.dtype.itemsize for step in steps]

    def _at_origin(self) -> Tracer:
        """This view, or one with its strides that view ops alone make: of the same dtype, at position 0."""
        picked = self._selection
        if self.parent is not None and self.parent.dtype != self.dtype:
            return self.parent.view_by(lift)
        if picked is None or not picked.arrays or self.parent is None:
            return self
        key = tuple(0 if axis in picked.arrays else slice(None) for axis in range(len(picked.kept)))
        return self.parent.view_by(lambda value: indexing.index(picked.view(value), key))

    def write(self, selection: indexing.Selection | None, updates: Any, kind: str = "set") -> None:
        """Assign to a selection of this array, or with None to all of it."""
        updates = updates if is_weak(updates) else lift(updates)
        self.value  # noqa: B018 - brings every link up to date
        for link in self.chain():
            link._settle(written=True)
        if not self.writeable:
            raise ValueError("assignment destination is read-only")
        chain = self.chain()
        start = max(
            n for n, link in enumerate(chain) if not n or (link._selection and link._selection.arrays)
        )
        owner, base = chain[start], chain[start]._value
        selection = selection or indexing.select(self._value.shape, ...)
        new = indexing.write(base, self._replay(chain[start + 1 :], base), selection, updates, kind)
        if owner.parent is None:
            owner._value = new
        else:
            owner.parent.write(owner._selection, new)

    def select(self, key: Any) -> indexing.Selection:
        entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
        for entry in entries:
            if type(entry) is Value and entry.dtype is DType.BOOL:
                detail = "indexing by a traced mask has a data-dependent shape: use np.where(mask, a, b)"
                self.graph.need_contents([entry], "mask", detail)
        return indexing.select(self.value.shape, tuple(entries))

    def __getitem__(self, key: Any) -> Tracer:
        selection, entries = self.select(key), key if isinstance(key, tuple) else (key,)
        if not selection.shape and not any(entry is ... for entry in entries):
            return Tracer(selection.read(self.value), is_scalar=True)
        if selection.arrays and sum(type(e) is Tracer and e.is_scalar for e in entries) < len(
            selection.arrays
        ):
            return Tracer(selection.read(self.value), ordered=self.ordered and not selection.place)
        view = self.view_by(selection.read)
        view._selection = selection
        return view

    def __setitem__(self, key: Any, updates: Any) -> None:
        if self.is_scalar:
            raise TypeError(f"'numpy.{self.dtype}' object does not support item assignment")
        updates = operand(updates, self.dtype)
        if (mask := self._mask(key)) is not None and (is_weak(updates) or updates.size == 1):
            filler = updates if is_weak(updates) else movement.reshape(updates, ())
            with self.graph.composite():
                return self.write(None, where(mask, lift(filler, self._value.dtype), self.value))
        selection = self.select(key)
        # `x[i] += y` has already written through the view that it now assigns.
        if type(updates) is not Tracer or updates.parent is not self or updates._selection != selection:
            self.write(selection, updates)

    def _mask(self, key: Any) -> Value | None:
        """For a key that is one traced mask among whole axes, that mask over this array."""
        entries = list(key if isinstance(key, tuple) else (key,))
        parts = [
            n for n, e in enumerate(entries) if e is not ... and not (type(e) is slice and e == slice(None))
        ]
        if len(parts) != 1 or type(mask := entries[parts[0]]) is not Tracer or mask.dtype != bool:
            return None
        before, shape = entries[: parts[0]], self._value.shape
        first = self.ndim - mask.ndim - (len(entries) - parts[0] - 1) if ... in before else len(before)
        covered = shape[first : first + mask.ndim]
        if len(covered) != mask.ndim or not all(map(self.graph.same, covered, mask.value.shape)):
            raise IndexError(f"boolean index of shape {mask.shape} did not match indexed array {self.shape}")
        spread = movement.expand_dims(mask.value, range(mask.ndim, self.ndim - first))
        return broadcast_to(spread, shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """So that `isinstance(x, np.ndarray)` answers as it would outside `jit`."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype.numpy

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(numbers.size, self._value.shape))

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def size(self) -> Any:
        return numbers.size(self._value.size)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self._value.shape)}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tracer]:
        return map(self.__getitem__, range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if options.get("out", (None,))[0] is self and self.is_scalar:
            # A NumPy scalar never changes: `total += x` makes a new one.
            del options["out"]
        return dispatch.call_ufunc(ufunc, method, inputs, options)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is int and exponent == 2 and not self.is_scalar:
            return np.square(self)
        if (
            type(exponent) is float
            and exponent == 0.5
            and self.dtype.kind == "f"
            and self.itemsize > 1
            and not self.is_scalar
        ):
            return np.sqrt(self)
        return np.power(self, exponent)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call_function(function, args, kwargs)

    def _concrete(self, use: str, way_out: str = _WAY_OUT) -> NoReturn:
        detail = f"the elements of {self!r} are not known while tracing, so it cannot be {use}. {way_out}"
        self.graph.need_contents([self.value], "concrete", detail)

    def __bool__(self) -> bool:
        self._concrete("branched on")

    def __index__(self, *position: Any) -> int:
        self._concrete("a Python number", "Keep it an array, as in x.astype(np.float32)")

    __int__ = __float__ = __complex__ = item = tolist = __index__

    def __round__(self, digits: Any = None) -> Any:
        return int(self) if digits is None else np.round(self, digits)

    def __contains__(self, item: Any) -> bool:
        self._concrete("searched by `in`", "Use np.isin")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        self._concrete(
            "made an ordinary array",
            "For ordinary[x] write np.asarray(ordinary, like=x)[x], for np.float32(x) write x.astype(...), "
            "join a list with np.stack, and give like=x to np.array and to arrays that are assigned to",
        )

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            found = METHODS[name]
            return found.__get__(self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        dispatch.unsupported(f"ndarray.{name}", self)

    def __copy__(self, memo: Any = None) -> Tracer:
        return Tracer(self.value, self.is_scalar, self.ordered)

    __deepcopy__ = __copy__


METHODS: dict[str, Any] = {}
"""The rest of ndarray's methods and properties, which the modules that implement them add."""


def _can_view(before: Shape, after: Shape, strides: Sequence[int] | None, kind: str) -> bool:
    """Ask NumPy, of an array with no memory. Without `strides`, whether it can for any."""
    examples = active().examples
    if strides is None:
        # Symbols take a size at which no axis drops out, and no two axes are contiguous.
        examples = {name: value + 2 for name, value in examples.items()}
        strides = [1] * len(before)
    shape, target = ([max(extent.evaluate(examples), 0) for extent in sizes] for sizes in (before, after))
    array = as_strided(np.empty(1, bool), shape, strides)
    try:
        array.reshape(target, copy=False)
    except ValueError:
        return False
    return kind == "reshape" or array.flags.c_contiguous


def _entry(entry: Any) -> Any:
    """A part of a key, with a position left symbolic so that one program serves them all."""
    if type(entry) is Number:
        return (
            entry.as_size()
            if isinstance(entry, int | np.integer) and entry.__class__ is not bool
            else entry.fixed()
        )
    if type(entry) is slice and type(entry.start) is Number and type(entry.stop) is Number:
        start, stop = entry.start.as_size(), entry.stop.as_size()
        if not entry.start.graph.parameters_in(stop - start):
            return slice(start, stop, entry.step)
    if type(entry) is Tracer or (
        isinstance(entry, list | tuple) and any(map(Traced.__instancecheck__, entry))
    ):
        return traced(entry).value
    return entry


def require_plain(array: Any, label: str) -> None:
    """A subclass may give the operators another meaning, as a matrix and a masked array do."""
    if type(array) not in (np.ndarray, np.memmap):
        refuse("subclass", f"{label} is a {type(array).__name__}: use np.asarray of it")


def traced(item: Any, dtype: Any = None) -> Tracer:
    """`np.asarray(item)`, as a tracer. `dtype` is for what has none of its own."""
    if type(item) is Tracer:
        return item
    if type(item) is Value:
        return Tracer(item)
    if type(item) is Number:
        kind = np.asarray(item.example).dtype if dtype is None or not is_weak(item) else dtype
        return Tracer(lift(item, dtype_of(kind)), is_scalar=True)
    if dispatch.traced_in(item):
        return Tracer(movement.stack([traced(part, dtype) for part in item]))
    if isinstance(item, np.ndarray):
        require_plain(item, "an operand")
    array = np.asarray(item, None if hasattr(item, "dtype") else dtype)
    return Tracer(constant(array), isinstance(item, numbers.SCALARS), array.flags.c_contiguous)


def operand(item: Any, dtype: Any = None) -> Any:
    """A tracer, unless `item` is a Python number, which states no type."""
    return item if is_weak(item) else traced(item, dtype)
