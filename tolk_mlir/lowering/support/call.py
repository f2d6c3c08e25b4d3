"""The function that Python calls: it checks the arguments, allocates the results, and runs a whole plan."""

from __future__ import annotations

from tolk_mlir.artifact.support import (
    CALL,
    FIRST_ARRAY_BASE,
    NO_BASE,
    WORKSPACE_BASE,
    WRITEABLE,
    Array,
    Call,
    Step,
)
from tolk_mlir.lowering.builder import Value
from tolk_mlir.lowering.support.allocator import FREE, MALLOC
from tolk_mlir.lowering.support.threads import RUN_STEP
from tolk_mlir.lowering.support.unit import Procedure, Unit
from tolk_mlir.lowering.types import I1, I32, I64, PTR

# The words of an ndarray, as NumPy's headers give them to every extension module.
_TYPE, _DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = 1, 2, 3, 4, 7, 8


def define_call(unit: Unit) -> None:
    with unit.define("matches", [PTR, PTR, I64], I1) as b:
        _matches(b)
    with unit.define("allocate_outputs", [PTR, PTR], PTR) as b:
        _allocate_outputs(b)
    with unit.define("run_plan", [PTR, PTR], I32) as b:
        _run_plan(b)
    with unit.define(CALL, [PTR, PTR, I64], PTR) as b:
        _call(b)


def _array(b: Procedure, call: Value, number: Value) -> Value:
    return b.offset(b.get(call, Call.ARRAYS, PTR), number * len(Array), I64)


def _call(b: Procedure) -> None:
    owner, arguments, count = b.parameters
    call = b.get(owner, _DATA, PTR)
    with b.when(~b.invoke("matches", I1, call, arguments, count)):
        none = b.variable("_Py_NoneStruct", 0, align=8)
        b.do("Py_IncRef", none)
        b.ret(none)
    limit = b.get(call, Call.KEPT_BYTES)
    workspace = b.invoke(MALLOC, PTR, limit, b.get(call, Call.WORKSPACE))
    (results,) = b.branch(
        b.is_null(workspace),
        lambda: [workspace],
        lambda: [b.invoke("allocate_outputs", PTR, call, workspace)],
    )
    with b.when(b.is_null(results)):
        b.do(FREE, limit, workspace)
        b.do("PyErr_Clear")
        b.ret(b.invoke("PyObject_CallNoArgs", PTR, b.get(call, Call.RAISE_MEMORY)))
    b.put(workspace, NO_BASE, 0)
    b.put(workspace, WORKSPACE_BASE, workspace)

    def put_base(number: Value) -> None:
        array, is_position = b.get(arguments, number, PTR), b.get(_array(b, call, number), Array.SPAN) > 0
        (base,) = b.branch(is_position, lambda: [b.get(b.get(array, _SHAPE, PTR), 0)], [b.get(array, _DATA)])
        b.put(workspace, number + FIRST_ARRAY_BASE, base)

    b.each(count, put_base)
    releases = b.ne(b.get(call, Call.RELEASES_GIL), 0)
    (thread,) = b.branch(releases, lambda: [b.invoke("PyEval_SaveThread", PTR)], [b.null()])
    error = b.invoke("run_plan", I32, call, workspace)
    with b.when(releases):
        b.do("PyEval_RestoreThread", thread)
    b.do(FREE, limit, workspace)
    with b.when(b.ne(error, 0)):
        b.do("Py_DecRef", results)
        b.ret(b.invoke("PyObject_CallNoArgs", PTR, b.get(call, Call.RAISE_INDEX)))
    b.ret(results)


def _matches(b: Procedure) -> None:
    call, arguments, count = b.parameters

    def require(holds: Value) -> None:
        with b.when(~holds):
            b.ret(~b.true)

    def check(number: Value) -> None:
        array, wanted = b.get(arguments, number, PTR), _array(b, call, number)
        require(b.eq(b.get(array, _TYPE), b.get(call, Call.ARRAY_TYPE)))
        rank, flags = b.get(wanted, Array.RANK), b.get(wanted, Array.FLAGS, I32)
        require(
            b.eq(b.get(array, _DTYPE), b.get(wanted, Array.DTYPE))
            & b.eq(b.convert("sext", b.get(array, _RANK, I32), I64), rank)
            & b.eq(b.get(array, _FLAGS, I32) & flags, flags)
        )
        shape, wanted_shape = b.get(array, _SHAPE, PTR), b.get(wanted, Array.SHAPE, PTR)

        def check_dimension(axis: Value) -> None:
            span = b.select(b.eq(axis, 0), b.get(wanted, Array.SPAN), 0)
            require(b.compare("ule", b.get(shape, axis) - b.get(wanted_shape, axis), span))

        b.each(rank, check_dimension)

    def extent(number: Value) -> tuple[Value, Value]:
        start = b.get(b.get(arguments, number, PTR), _DATA)
        return start, start + b.get(_array(b, call, number), Array.BYTES)

    def check_apart(number: Value) -> None:
        def check_against(other: Value) -> None:
            (start, end), (other_start, other_end) = extent(number), extent(other)
            empty = b.eq(start, end) | b.eq(other_start, other_end)
            require(b.eq(number, other) | empty | (end <= other_start) | (other_end <= start))

        with b.when(b.ne(b.get(_array(b, call, number), Array.FLAGS) & WRITEABLE, 0)):
            b.each(count, check_against)

    require(b.eq(count, b.get(call, Call.INPUT_COUNT)))
    b.each(count, check)
    b.each(count, check_apart)
    b.ret(b.true)


def _allocate_outputs(b: Procedure) -> None:
    """NumPy allocates them, through our allocator, so they are ordinary arrays that own their data."""
    call, workspace = b.parameters
    first, count, set_handler = (
        b.get(call, Call.INPUT_COUNT),
        b.get(call, Call.OUTPUT_COUNT),
        Call.SET_HANDLER,
    )
    results = b.invoke("PyTuple_New", PTR, count)
    with b.when(b.is_null(results)):
        b.ret(results)
    previous = b.invoke(b.get(call, set_handler, PTR), PTR, b.get(call, Call.HANDLER))

    def allocate(number: Value) -> tuple[Value, list[Value]]:
        wanted = _array(b, call, first + number)
        rank, shape, dtype = (
            b.get(wanted, Array.RANK),
            b.get(wanted, Array.SHAPE),
            b.get(wanted, Array.DTYPE, PTR),
        )
        b.do("Py_IncRef", dtype)
        array = b.invoke(b.get(call, Call.EMPTY, PTR), PTR, rank, shape, dtype, 0)
        with b.when(~b.is_null(array)):
            b.put(workspace, first + number + FIRST_ARRAY_BASE, b.get(array, _DATA))
            b.invoke("PyTuple_SetItem", I32, results, number, array)
        following = b.select(b.is_null(array), -1, number + 1)
        return b.compare("ult", following, count), [following]

    (allocated,) = b.repeat([b.word(0)], allocate, (count > 0) & ~b.is_null(previous))
    b.do("PyErr_Clear")
    b.do("Py_DecRef", b.invoke(b.get(call, set_handler, PTR), PTR, previous))
    b.do("Py_DecRef", previous)
    with b.when(b.ne(allocated, count)):
        b.do("Py_DecRef", results)
        b.ret(b.null())
    b.ret(results)


def _run_plan(b: Procedure) -> None:
    call, workspace = b.parameters
    slots, scratch = (b.offset(workspace, b.get(call, field)) for field in (Call.SLOTS, Call.SCRATCH))
    times, error = b.get(call, Call.TIMES, PTR), b.alloca(I32)
    b.store(b.const(I32, 0), error)

    def run(number: Value) -> None:
        step = b.offset(b.get(call, Call.STEPS, PTR), number * len(Step), I64)
        recipe = b.get(step, Step.SLOTS, PTR)
        b.each(
            b.get(step, Step.SLOT_COUNT),
            lambda i: b.put(slots, i, b.get(workspace, b.get(recipe, 2 * i)) + b.get(recipe, 2 * i + 1)),
        )
        (began,) = b.branch(~b.is_null(times), lambda: [b.now()], [b.word(0)])
        b.do(RUN_STEP, step, slots, scratch, error)
        with b.when(~b.is_null(times)):
            b.put(times, number, b.now() - began)
        with b.when(b.ne(b.load(I32, error), 0)):
            b.ret(b.load(I32, error))

    b.each(b.get(call, Call.STEP_COUNT), run)
    b.ret(b.const(I32, 0))
