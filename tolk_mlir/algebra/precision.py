"""The vocabulary of precision: what a node of the graph reads, does and hands on.

    bf16,int4/g32 -> [act bf16 | weight int4/g32->bf16 | mma bf16*bf16 | accumulate f32 | scale f32] -> f32

A precision is a set of values, and not a register: a bf16 that is widened exactly is still a bf16. Precisions
and formats are held as their spellings. Each pipeline has one spelling, and anything else is a `ValueError`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.formats import FORMATS as QUANTISED

NONE = "none"
RULE = " (rule)"
"""Follows a part that a fusion rule states."""

PLAIN = frozenset(dtype.value for dtype in DType)
PRECISIONS = PLAIN | {"tf32", "e2m1"}
FORMATS = PLAIN.union(QUANTISED)

STEPS: dict[str, tuple[str, ...]] = {
    "contraction": ("act", "weight", "mma", "accumulate", "scale"),
    "gathered_contraction": ("gather", "act", "weight", "mma", "accumulate", "scale"),
    "elementwise": ("compute",),
    "cast": ("compute",),
    "reduction": ("accumulate",),
    "scan": ("accumulate",),
    "sort": ("compare",),
    "routing": ("score",),
    "movement": ("move",),
    "gather": ("gather",),
    "scatter": ("scatter", "combine"),
    "update": ("state",),
    "attention": ("cache", "scores", "softmax", "accumulate"),
}
"""The steps of each kind of op, in order."""

_STORED = ("gather", "move", "scatter", "state", "cache")
_PAIRS = {"weight": ("->", FORMATS), "mma": ("*", PRECISIONS)}
_SEQUENCES = frozenset(STEPS.values())

_FLOATS = ("e2m1", "e4m3", "e5m2", "bf16", "f16", "tf32", "f32", "f64")
_APART = {("e5m2", "e4m3"), ("f16", "bf16")}
_HOLDS = {(wide, narrow) for at, wide in enumerate(_FLOATS) for narrow in _FLOATS[: at + 1]} - _APART


def holds(wide: str, narrow: str) -> bool:
    """Whether each value of the float precision `narrow` is one of `wide`. An integer holds only itself."""
    return wide == narrow or (wide, narrow) in _HOLDS


def common(first: str, second: str, register: str) -> str:
    """The precision of values that are of either, in a `register` that holds both."""
    return first if holds(first, second) else second if holds(second, first) else register


def _is_value(step: str, value: str) -> bool:
    if step in _PAIRS:
        separator, firsts = _PAIRS[step]
        first, _, second = value.partition(separator)
        return first in firsts and second in PRECISIONS
    if value == NONE:
        return step in ("scale", "combine")
    return value in (FORMATS if step in _STORED else PRECISIONS)


@dataclass(frozen=True)
class NodePipeline:
    inputs: tuple[str, ...]
    steps: tuple[tuple[str, str], ...]
    outputs: tuple[str, ...]
    stated: frozenset[str] = frozenset()
    """The fields that a fusion rule states. It changes the spelling, but is no difference in precision."""

    def __post_init__(self) -> None:
        names = tuple(name for name, _ in self.steps)
        if names not in _SEQUENCES:
            raise ValueError(f"no op has the steps [{' | '.join(names)}]")
        for name, value in self.steps:
            if not _is_value(name, value):
                raise ValueError(f"{value!r} is not a value of the step {name}")
        for edge in (*self.inputs, *self.outputs):
            if edge not in FORMATS:
                raise ValueError(f"{edge!r} is not a format")
        if not self.inputs or not self.outputs or not self.stated <= self.fields.keys():
            raise ValueError("a pipeline needs an input and an output, and can state only its own fields")

    @cached_property
    def fields(self) -> dict[str, str]:
        """`in[i]`, the steps, and then `out[i]`."""
        return {
            **{f"in[{place}]": edge for place, edge in enumerate(self.inputs)},
            **dict(self.steps),
            **{f"out[{place}]": edge for place, edge in enumerate(self.outputs)},
        }

    def replaced(self, changes: Mapping[str, str], stated: bool = False) -> NodePipeline:
        """With other values for some fields, which a rule may have `stated`."""
        values = list({**self.fields, **changes}.items())
        start, end = len(self.inputs), len(self.inputs) + len(self.steps)
        inputs, outputs = (tuple(value for _, value in part) for part in (values[:start], values[end:]))
        return NodePipeline(
            inputs, tuple(values[start:end]), outputs, self.stated.union(changes if stated else ())
        )

    def __str__(self) -> str:
        shown = [value + RULE * (field in self.stated) for field, value in self.fields.items()]
        start, end = len(self.inputs), len(self.inputs) + len(self.steps)
        steps = (f"{name} {value}" for (name, _), value in zip(self.steps, shown[start:end], strict=True))
        return f"{','.join(shown[:start])} -> [{' | '.join(steps)}] -> {','.join(shown[end:])}"

    @staticmethod
    @lru_cache(4096)
    def parse(text: str) -> NodePipeline:
        match = re.fullmatch(r"([^\[\]]*) -> \[([^\[\]]*)\] -> ([^\[\]]*)", text)
        if match is None:
            raise ValueError(f"expected `inputs -> [step value | ...] -> outputs`, but got {text!r}")
        stated = set()

        def value(field: str, spelling: str) -> str:
            if spelling.endswith(RULE):
                stated.add(field)
            return spelling.removesuffix(RULE)

        inputs = tuple(value(f"in[{place}]", edge) for place, edge in enumerate(match[1].split(",")))
        parts = (step.partition(" ") for step in match[2].split(" | "))
        steps = tuple((name, value(name, spelling)) for name, _, spelling in parts)
        outputs = tuple(value(f"out[{place}]", edge) for place, edge in enumerate(match[3].split(",")))
        return NodePipeline(inputs, steps, outputs, frozenset(stated))


def differences(required: NodePipeline, other: NodePipeline) -> list[tuple[str, str, str]]:
    """Each field in which they differ, with its two values: the inputs, the steps, and then the outputs."""
    ours, theirs = required.fields, other.fields
    fields = sorted(ours | theirs, key=lambda field: field.startswith("out[") - field.startswith("in["))
    rows = ((field, ours.get(field, "nothing"), theirs.get(field, "nothing")) for field in fields)
    return [row for row in rows if row[1] != row[2]]
