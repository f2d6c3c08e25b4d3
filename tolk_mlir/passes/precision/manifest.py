"""What each family of kernels declares that it does: `kernel_families.toml`, and any manifests of the user's.

An entry is a pipeline for one kind of op, with `{parameters}`. A kernel's beats a point's, which beats the
family's. A file that cannot be read, or has an entry that does not parse at some point, is refused.
"""

from __future__ import annotations

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from tolk_mlir.algebra.precision import NONE, STEPS, NodePipeline
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase

SHIPPED = Path(__file__).with_name("kernel_families.toml")

_SAMPLE = {"in": "f32", "out": "f32", "stored": "f32", "act": "f32", "scale": NONE}
"""The parameters that a node supplies, each with a value that serves to try an entry."""

Table = dict[str, str]
"""Entries by kind of op; a point's also holds its parameters."""


@dataclass
class Family:
    entries: Table = field(default_factory=dict)
    points: dict[str, Table] = field(default_factory=dict)
    kernels: dict[str, Table] = field(default_factory=dict)

    def update(self, other: Family) -> None:
        self.entries.update(other.entries)
        for ours, theirs in ((self.points, other.points), (self.kernels, other.kernels)):
            for name, table in theirs.items():
                ours[name] = ours.get(name, {}) | table


def _filled(entry: str, kind: str, parameters: Mapping[str, str]) -> NodePipeline:
    try:
        pipeline = NodePipeline.parse(re.sub(r"\{(\w+)\}", lambda match: parameters[match[1]], entry))
    except KeyError as error:
        raise ValueError(f"there is no parameter {error}") from None
    if tuple(step for step, _ in pipeline.steps) not in (STEPS[kind], STEPS.get(f"gathered_{kind}")):
        raise ValueError(f"its steps must be {', '.join(STEPS[kind])}")
    return pipeline


def _parameters(pipeline: NodePipeline) -> Table:
    fields = pipeline.fields
    return {
        "in": ",".join(pipeline.inputs),
        "out": ",".join(pipeline.outputs),
        "stored": fields.get("weight", fields.get("cache", pipeline.outputs[0])).partition("->")[0],
        "act": fields.get("act", fields.get("softmax", pipeline.outputs[0])),
        "scale": fields.get("scale", NONE),
    }


class Manifest:
    def __init__(self, files: Sequence[tuple[str, str]]) -> None:
        """`files` are names and texts. The entries of a later one replace those of an earlier."""
        self.families: dict[str, Family] = {}
        self._declared: dict[tuple[str, str, str, NodePipeline], NodePipeline] = {}
        for name, text in files:
            try:
                for family, table in tomllib.loads(text).items():
                    self._add(family, table)
            except (ValueError, RecursionError) as error:
                raise CauseAt(Phase.IMPORT, InvalidInput("manifest", f"in {name}: {error}")) from None

    def _add(self, name: str, table: Any) -> None:
        table = _table(table, name, object)
        family = self.families.setdefault(name, Family())
        if (like := table.pop("like", None)) is not None:
            if not isinstance(like, str) or like not in self.families:
                raise ValueError(f"{name} is like {like!r}, which is no earlier family")
            family.update(self.families[like])
            if not table and family == self.families[like]:
                return
        points, kernels = (
            {key: _table(inner, f"{name}.{key}", str) for key, inner in _table(group, name, dict).items()}
            for group in (table.pop("points", {}), table.pop("kernels", {}))
        )
        family.update(Family(_table(table, name, str), points, kernels))
        if not family.points:
            raise ValueError(f"{name} has no points; a name with a dot needs quotes")
        for entries in (family.entries, *family.kernels.values()):
            if unknown := entries.keys() - STEPS.keys():
                raise ValueError(f"{name} has an entry for {min(unknown)!r}, which is no kind of op")
        for point, own in family.points.items():
            for entries in (family.entries | own, *family.kernels.values()):
                for kind in filter(STEPS.__contains__, entries):
                    try:
                        _filled(entries[kind], kind, _SAMPLE | own)
                    except ValueError as error:
                        raise ValueError(f"the {kind} of {name} at the point {point}: {error}") from None

    def declared(self, family: str, point: str, kernel: str, kind: str, node: NodePipeline) -> NodePipeline:
        """For a node with the formats of `node`. Raises `LookupError`, which names what is not declared."""
        if family not in self.families:
            raise LookupError("family")
        found = self.families[family]
        if point not in found.points:
            raise LookupError("point")
        own = found.points[point]
        entry = found.kernels.get(kernel, {}).get(kind) or own.get(kind) or found.entries.get(kind)
        if entry is None:
            raise LookupError("op")
        key = (entry, family, point, node)
        if key not in self._declared:
            try:
                pipeline = _filled(entry, kind, _parameters(node) | own)
            except ValueError as error:
                detail = f"the {kind} of {family} cannot describe {node}: {error}"
                raise CauseAt(Phase.IMPORT, InvalidInput("manifest", detail)) from None
            if kind == "contraction" and "gather" not in node.fields:
                steps = tuple(step for step in pipeline.steps if step[0] != "gather")
                pipeline = NodePipeline(pipeline.inputs, steps, pipeline.outputs)
            self._declared[key] = pipeline
        return self._declared[key]


def _table(value: Any, name: str, holding: type) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a table in {name}, but got {value!r}")
    for key, item in value.items():
        if not isinstance(item, holding):
            wanted = "a string; a name with a dot needs quotes" if holding is str else "a table"
            raise ValueError(f"{key!r} in {name} must be {wanted}")
    return dict(value)


@lru_cache(8)
def _parsed(files: tuple[tuple[str, str], ...]) -> Manifest:
    return Manifest(files)


def load_manifest(paths: Sequence[str] = (), shipped: bool = True) -> Manifest:
    files = []
    for path in (*[SHIPPED] * shipped, *map(Path, paths)):
        try:
            files.append((str(path), path.read_text("utf-8-sig")))
        except (OSError, ValueError) as error:
            raise CauseAt(Phase.IMPORT, InvalidInput("manifest", f"cannot read {path}: {error}")) from None
    return _parsed(tuple(files))
