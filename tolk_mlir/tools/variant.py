"""The options that shape a compilation: `--set`, `-p` and the edits of the pipeline, in the order given."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from tolk_mlir import settings
from tolk_mlir.driver.lowered import PipelineLike
from tolk_mlir.driver.pipeline import Pipeline
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase

COMPARE = "--compare"
_INSERTIONS = {
    "--insert-after": (Pipeline.insert_after, "run the passes NEW after PASS of the default pipeline"),
    "--insert-before": (Pipeline.insert_before, "run them before it"),
    "--replace": (Pipeline.replace, "run them in its place"),
}


class Shaping(argparse.Action):
    """Adds the option to one list, as their order matters."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.shaping = [*namespace.shaping, (self.option_strings[-1], values or "")]


def add_shaping_options(parser: argparse.ArgumentParser, passes_help: str) -> None:
    parser.set_defaults(shaping=[])
    add = parser.add_argument_group("the pipeline").add_argument
    add("--load", action="append", default=[], metavar="FILE.py", help="bring in the passes of a Python file")
    add("--set", action=Shaping, metavar="NAME=VALUE", help="bind a setting")
    add("-p", "--passes", action=Shaping, help=passes_help)
    for option, (_, text) in _INSERTIONS.items():
        add(option, action=Shaping, metavar="PASS=NEW", help=text)
    add("--skip", action=Shaping, metavar="PASS", help="leave it out")


def split_assignment(text: str, option: str, form: str = "NAME=VALUE") -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise CauseAt(Phase.IMPORT, InvalidInput("arguments", f"{option} takes {form}, but got {text!r}"))
    return name, value


class Variant:
    def __init__(self, options: Sequence[tuple[str, str]]) -> None:
        self.options = options
        self.passes, self.assignments = self._values("--passes"), self._values("--set")
        self.edits = [(name, text) for name, text in options if name == "--skip" or name in _INSERTIONS]

    def _values(self, option: str) -> list[str]:
        return [text for name, text in self.options if name == option]

    def __str__(self) -> str:
        return shlex.join(word for option in self.options for word in option) or "the default"

    def bound(self) -> AbstractContextManager[None]:
        pairs = [split_assignment(text, "--set") for text in self.assignments]
        return settings.context({name: settings.lookup(name).read(text) for name, text in pairs})

    def edit(self, pipeline: Pipeline) -> Pipeline:
        for option, text in self.edits:
            if option == "--skip":
                pipeline.remove(text)
            else:
                _INSERTIONS[option][0](pipeline, *split_assignment(text, option, "PASS=NEW"))
        return pipeline

    @property
    def pipeline(self) -> PipelineLike:
        """For `tolk-run`, where `-p` is the whole of it."""
        return lambda default: self.edit(Pipeline(self.passes, default.target) if self.passes else default)


def variants(options: Sequence[tuple[str, str]]) -> tuple[Variant, Variant | None]:
    """What comes before `--compare`; and that with what follows, where a `-p` starts the pipeline afresh."""
    names = [name for name, _ in options]
    if COMPARE not in names:
        return Variant(options), None
    first, second = options[: names.index(COMPARE)], options[names.index(COMPARE) + 1 :]
    if not second or names.count(COMPARE) > 1:
        detail = (
            f"{COMPARE} comes once, and is followed by what to change: --set, -p or an edit of the pipeline"
        )
        raise CauseAt(Phase.IMPORT, InvalidInput("arguments", detail))
    kept = [option for option in first if option[0] == "--set" or not Variant(second).passes]
    return Variant(first), Variant([*kept, *second])
