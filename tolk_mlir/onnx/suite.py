"""Runs the node tests that come with onnx, and prints the counts: `python -m tolk_mlir.onnx.suite`.

A case passes by onnx's own comparison, at its own tolerances. It is refused only by an `Unsupported` error.
A mismatch is the case's own rounding if we are nearer than it to an evaluation in f64.
Anything else is a wrong result or a crash, and makes the exit status 1.
"""

from __future__ import annotations

import argparse
import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

from tolk_mlir import interpreter
from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.onnx import prepare
from tolk_mlir.onnx.importer import import_model
from tolk_mlir.onnx.model import ELEMENT_TYPES, Model, domain_of
from tolk_mlir.outcome import TolkError, Unsupported
from tolk_mlir.tools.listings import columns

VERDICTS = ("passed", "refused", "rounding", "wrong", "crashed")
_BEYOND_CORE = re.compile(
    r"Random.*|Bernoulli|Multinomial|.*Sequence(?<!ReverseSequence).*|Optional.*|NonZero|Unique|Compress|NonMaxSuppression|ImageDecoder"
)


@cache
def load_cases() -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def is_core(case: TestCase) -> bool:
    """Without strings, sequences, subgraphs, other domains, random ops, data-dependent shapes, and types
    narrower than f16 or int8."""
    assert case.model is not None
    graph = case.model.graph
    dtypes = [ELEMENT_TYPES.get(item.type.tensor_type.elem_type) for item in (*graph.input, *graph.output)]
    return all(dtype and (dtype.bits > 8 or not dtype.is_float) for dtype in dtypes) and not any(
        domain_of(node.domain)
        or _BEYOND_CORE.fullmatch(node.op_type)
        or any(attribute.HasField("g") for attribute in node.attribute)
        for node in graph.node
    )


def _array(item: Any) -> Any:
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic) else item


def _interpret(message: onnx.ModelProto, inputs: Sequence[Any]) -> Sequence[Any]:
    model = Model(message)
    return interpreter.run(
        import_model(model, dict(zip(model.input_names, inputs, strict=True)), {}).module, *inputs
    )


def _is_own_rounding(
    case: TestCase, inputs: Sequence[Any], expected: Sequence[Any], results: Sequence[Any]
) -> bool:
    """Whether onnx's own evaluation in f64 is a few roundings from what is expected, and nearer to ours."""
    if [(a.dtype, a.shape) for a in expected] != [(a.dtype, a.shape) for a in results]:
        return False
    if not all(DType.of(array.dtype).is_float for array in results):
        return False
    # An expanded case names its narrow types in its nodes, but it has the data of the case that it expands.
    (model,) = (other.model for other in load_cases() if other.name == case.name.partition("_expanded")[0])
    assert model is not None
    wide = [array.astype(np.float64) if DType.of(array.dtype).is_float else array for array in inputs]
    try:
        exact = ReferenceEvaluator(model).run(None, dict(zip(Model(model).input_names, wide, strict=True)))
    except (TypeError, ValueError, RuntimeError):
        return False
    return all(
        np.abs(ours.astype(np.float64) - truth).max()
        <= np.abs(theirs.astype(np.float64) - truth).max()
        <= 4 * float(ml_dtypes.finfo(theirs.dtype).eps) * np.abs(truth).max()
        for ours, theirs, truth in zip(results, expected, exact, strict=True)
    )


def judge(case: TestCase, device: str | None = "cpu") -> tuple[str, str]:
    """A verdict and its reason. With no device, the imported graph is interpreted."""
    assert case.model is not None and case.data_sets
    for inputs, outputs in case.data_sets:
        arrays = [_array(item) for item in inputs]
        try:
            results = prepare(case.model, device).run(arrays) if device else _interpret(case.model, arrays)
        except Exception as error:
            if isinstance(error, TolkError) and isinstance(error.cause, Unsupported):
                return "refused", str(error.cause)
            return "crashed", traceback.format_exc()
        expected = [_array(item) for item in outputs]
        try:
            Runner.assert_similar_outputs(expected, results, case.rtol, case.atol)
        except AssertionError as error:
            return "rounding" if _is_own_rounding(case, arrays, expected, results) else "wrong", str(error)
    return "passed", ""


def _rows(counts: Counter[tuple[bool, str]]) -> Iterator[Sequence[str]]:
    yield "", "cases", *VERDICTS
    for title, kinds in (("core", [True]), ("others", [False]), ("all", [True, False])):
        numbers = [sum(counts[kind, verdict] for kind in kinds) for verdict in VERDICTS]
        yield title, *map(str, (sum(numbers), *numbers))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tolk_mlir.onnx.suite", description="Run onnx's node tests.")
    parser.add_argument(
        "pattern", nargs="?", default="", type=re.compile, help="only the cases that match it"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--interpret", action="store_true", help="interpret each graph, and compile nothing")
    parser.add_argument(
        "--part", nargs=2, type=int, default=(0, 1), metavar=("I", "N"), help="every Nth from I"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="print why any case does not pass")
    options = parser.parse_args(arguments)
    start, step = options.part
    counts: Counter[tuple[bool, str]] = Counter()
    for case in [case for case in load_cases() if options.pattern.search(case.name)][start::step]:
        verdict, reason = judge(case, None if options.interpret else options.device)
        counts[is_core(case), verdict] += 1
        if verdict != "passed" and (options.verbose or verdict in ("wrong", "crashed")):
            print(f"{case.name} {verdict}: {reason}", flush=True)
    print(columns(list(_rows(counts)), right_from=1), end="")
    return int(any(verdict in ("wrong", "crashed") for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
