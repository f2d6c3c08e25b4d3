"""A pipeline: a list of passes that prints as `tolk-opt -p` text, and is edited by pass name.

    pipeline = tk.default_pipeline("host")
    pipeline.insert_after("tolk-simplify", MyPass(factor=4))
    pipeline.replace("kernel-schedule", "kernel-schedule{heuristics=false}")

Three passes convert a module to the next stage. They divide the list, so that a module can join it at any
stage.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import RewritePattern
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, ParseError

from tolk_mlir import settings
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase, public_errors
from tolk_mlir.passes import PASSES, get_pass
from tolk_mlir.passes.patterns import ApplyPatternsPass

IR_STAGES = ("graph", "kernel", "tile", "llvm")
STAGES = (*IR_STAGES, "llvm-ir", "asm")
CONVERSIONS = {"tolk-fuse": "kernel", "kernel-to-tile": "tile", "tile-to-llvm": "llvm"}
_PLAIN = (str, int, float)


def _refuse(detail: str) -> CauseAt:
    return CauseAt(Phase.IMPORT, InvalidInput("pipeline", detail))


class Step:
    """One of our passes with its options. It is imported only to run, which a cache hit spares."""

    def __init__(self, name: str, /, **options: Any) -> None:
        self.name, self.options = name, options

    def build(self) -> ModulePass:
        return get_pass(self.name)(**self.options)

    @property
    def is_self_contained(self) -> bool:
        """Whether its text and our sources tell all that it does. Anyone else's pass may read anything."""
        items = (item for value in self.options.values() for item in _items(value))
        plain = all(isinstance(item, _PLAIN) for item in items)
        return self.name in PASSES and plain and not self.options.get("manifests")

    def __str__(self) -> str:
        parameters = {name.replace("_", "-"): _parameters(value) for name, value in self.options.items()}
        return str(ArgSpec(self.name, parameters))


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)


def _parameters(value: Any) -> tuple[Any, ...]:
    """What `-p` text cannot express is shown by its type, and does not parse back."""
    return tuple(item if isinstance(item, _PLAIN) else f"<{type(item).__name__}>" for item in _items(value))


class _Instance(Step):
    """A pass that is already built."""

    def __init__(self, instance: ModulePass) -> None:
        fields = [field.name for field in dataclasses.fields(instance) if field.init]
        super().__init__(instance.name, **{name: getattr(instance, name) for name in fields})
        self.instance = instance

    def build(self) -> ModulePass:
        return self.instance

    @property
    def is_self_contained(self) -> bool:
        # A subclass of one of our passes has its name.
        return super().is_self_contained and type(self.instance) is get_pass(self.name)


@dataclass(frozen=True)
class _Entry:
    step: Step
    enters: str | None
    """The stage that it converts to."""


PassLike = Step | ModulePass | RewritePattern | str
"""A string is `-p` text, and may name several passes."""


def parse_passes(text: str, target: str | None = None) -> list[Step]:
    """The passes of `-p` text. One that has a `target` option, and is given none, gets `target`."""
    tidy = re.sub(r'("(?:\\.|[^"\\])*")|\s*([,{}=])\s*', lambda match: match[1] or match[2], text.strip())
    try:
        specs = list(parse_pipeline(tidy))
    except (ArgSpecParseError, ParseError) as error:
        raise _refuse(f"cannot read the pipeline {text!r}: {str(error).splitlines()[-1].strip()}") from None
    steps: list[Step] = []
    for spec in specs:
        kind = get_pass(spec.name)
        if (
            target
            and any(field.name == "target" for field in dataclasses.fields(kind))
            and spec.name in PASSES
        ):
            spec.parameters.setdefault("target", (target,))
        try:
            steps.append(_Instance(kind.from_spec(spec)))
        except ValueError as error:
            raise _refuse(f"bad options for {spec.name}: {error}") from None
    return steps


class Pipeline:
    """The editing methods change the pipeline, and return it so that they chain."""

    @public_errors()
    def __init__(self, passes: PassLike | Iterable[PassLike] = (), target: str | None = None) -> None:
        self.target = target
        """The target of passes that are given as text and name none."""
        self._entries = self._parse(
            passes if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]
        )

    def _parse(self, passes: Iterable[object]) -> list[_Entry]:
        steps: list[Step] = []
        for item in passes:
            if isinstance(item, str):
                steps += parse_passes(item, self.target)
            elif isinstance(item, RewritePattern):
                steps.append(_Instance(ApplyPatternsPass((item,), settings.REWRITE_STACK_LIMIT.value)))
            elif isinstance(item, ModulePass | Step):
                steps.append(item if isinstance(item, Step) else _Instance(item))
            else:
                raise _refuse(f"a pipeline takes passes, rewrite patterns or -p text, but got {item!r}")
        return [_Entry(step, CONVERSIONS.get(step.name)) for step in steps]

    def __str__(self) -> str:
        return ",".join(map(str, self))

    def __repr__(self) -> str:
        return f"Pipeline({str(self)!r})"

    def __iter__(self) -> Iterator[Step]:
        return (entry.step for entry in self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def names(self) -> list[str]:
        return [step.name for step in self]

    def _position(self, name: str) -> int:
        if name not in self.names:
            raise _refuse(f"the pipeline has no pass {name!r}; it has {', '.join(self.names)}")
        return self.names.index(name)

    def _splice(self, start: int, end: int, entries: list[_Entry]) -> Self:
        self._entries = [*self._entries[:start], *entries, *self._entries[end:]]
        return self

    @public_errors()
    def insert_before(self, name: str, *passes: PassLike) -> Self:
        position = self._position(name)
        return self._splice(position, position, self._parse(passes))

    @public_errors()
    def insert_after(self, name: str, *passes: PassLike) -> Self:
        position = self._position(name) + 1
        return self._splice(position, position, self._parse(passes))

    @public_errors()
    def replace(self, name: str, *passes: PassLike) -> Self:
        """What replaces a conversion is taken to convert."""
        position, entries = self._position(name), self._parse(passes)
        if entries and not any(entry.enters for entry in entries):
            entries[-1] = _Entry(entries[-1].step, self._entries[position].enters)
        return self._splice(position, position + 1, entries)

    def remove(self, name: str) -> Self:
        return self.replace(name)

    def _with(self, entries: list[_Entry]) -> Pipeline:
        return Pipeline(target=self.target)._splice(0, 0, entries)

    def copy(self) -> Pipeline:
        return self._with(self._entries)

    def after(self, stage: str) -> Pipeline:
        """What is left to do for a module at `stage`: all that follows the conversion to it."""
        reached = IR_STAGES[: IR_STAGES.index(stage) + 1]
        done = [position + 1 for position, entry in enumerate(self._entries) if entry.enters in reached]
        return self._with(self._entries[max(done, default=0) :])

    def until(self, stage: str) -> Pipeline:
        """The passes that give the text of `stage`. The graph's is the module as imported."""
        later = STAGES[STAGES.index(stage) + 1 :]
        ends = (position for position, entry in enumerate(self._entries) if entry.enters in later)
        return self._with([] if stage == "graph" else self._entries[: next(ends, len(self))])

    def split_before(self, name: str) -> tuple[Pipeline, Pipeline]:
        """The first part is empty if there is no such pass."""
        return self.split_at(self.names.index(name) if name in self.names else 0)

    def split_at(self, position: int) -> tuple[Pipeline, Pipeline]:
        return self._with(self._entries[:position]), self._with(self._entries[position:])

    def conversions(self) -> list[str | None]:
        """For each pass, the stage that it converts to."""
        return [entry.enters for entry in self._entries]

    @property
    def is_self_contained(self) -> bool:
        return all(step.is_self_contained for step in self)
