"""Refuse a plan in which the required, declared and observed pipelines of some node are not all equal.

    model.py:7:12: contract0 in @f_y, nvvm.mma_sync: mma: required f32*f32, observed tf32*tf32

More precision than is required is a mismatch too. Launches are followed in order, so an edge that passes
through memory is judged like one in registers. The policy is applied here, as only the plan tells which nodes
it covers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tolk_mlir.algebra.precision import NONE, NodePipeline, differences
from tolk_mlir.dialects import kernel, tile
from tolk_mlir.dialects.functions import origins, tensor_of
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.dialects.provenance import Node, nodes_of
from tolk_mlir.outcome import IllegalSchedule, InvalidProgram, Location, Phase
from tolk_mlir.passes.graph.legalize_dtypes import emulated_types, emulation_of
from tolk_mlir.passes.precision.manifest import Manifest, load_manifest
from tolk_mlir.passes.precision.observed import Held, Observation, Observer, deviates
from tolk_mlir.passes.precision.state import is_stated
from tolk_mlir.targets import get_target

_FAMILIES = {"cpu": ("cpu.vector", "cpu.fma_tile"), "nvptx": ("nvvm.threads", "nvvm.fma_tile")}
"""By target family: that of plain arithmetic, and that of products without a tensor core."""
_SHORT_SUM = "tf32"
"""The widest precision that the sums of an fp8 core are sure to have."""


class Mismatch(NamedTuple):
    node: str
    location: Location | None
    kernel: str
    family: str
    field: str
    required: str
    source: str
    """`declared` or `observed`."""
    found: str

    def __str__(self) -> str:
        place = f"{self.location}: " if self.location else ""
        difference = f"{self.field}: required {self.required}, {self.source} {self.found}"
        return f"{place}{self.node} in @{self.kernel}, {self.family}: {difference}"


class PipelineError(InvalidProgram):
    """Its cause is `IllegalSchedule("precision")`."""

    mismatches: Sequence[Mismatch] = ()


class Checked(NamedTuple):
    """One node in one kernel, with what it requires under the policy."""

    node: Node
    kernel: str
    family: str
    point: str
    required: NodePipeline
    observation: Observation


@dataclass(frozen=True)
class CheckPrecisionPass(ModulePass):
    """Check that each node is computed at the precision that it requires."""

    name = "tile-check-precision"

    target: str = "host"
    allow_tf32: bool = False
    allow_short_sums: bool = False
    """Whether a product may run on a core that keeps fewer digits of its sum than f32 has."""
    emulated: tuple[str, ...] = ()
    manifests: tuple[str, ...] = ()
    """Files of declarations, each over those before it."""
    shipped: bool = True
    """Whether they start from `kernel_families.toml`."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.check(op)

    def check(self, module: ModuleOp) -> list[Checked]:
        manifest = load_manifest(self.manifests, self.shipped)
        plan = _Plan(self, module)
        checked = list(plan.checked())
        if mismatches := [each for node in checked for each in _mismatches(node, manifest)]:
            heading = "the plan does not keep the required precision:"
            cause = IllegalSchedule("precision", "\n  ".join((heading, *map(str, mismatches))))
            error = PipelineError(Phase.TRANSFORM, cause, mismatches[0].location)
            error.mismatches = mismatches
            raise error
        return checked


class _Plan:
    def __init__(self, policy: CheckPrecisionPass, module: ModuleOp) -> None:
        self.policy = policy
        self._functions = {op.sym_name.data: op for op in module.ops if isinstance(op, tile.FuncOp)}
        self._observers: dict[object, Observer] = {}
        self._seen: dict[tuple[str, Node], Observation] = {}
        self._culprits: dict[Node, dict[str, None]] = {}
        for program in module.ops:
            if isinstance(program, kernel.ProgramOp):
                self._follow(program)
        launched = {name for name, _ in self._seen}
        for name in self._functions.keys() - launched:
            self._observe(name, (None,) * len(self._functions[name].block.args))

    def _follow(self, program: kernel.ProgramOp) -> None:
        memory: dict[SSAValue, Held | None] = {}
        # A kernel that is compiled alone cannot know what its arguments were last rounded to.
        for argument in program.block.args if is_stated(program) else ():
            if (dtype := tensor_of(argument).dtype).is_float:
                memory[argument] = Held(dtype.value, stored=True)
        writers: dict[SSAValue, str] = {}
        for op in program.block.ops:
            if type(op) is kernel.LaunchOp and (name := op.kernel.data) in self._functions:
                buffers = tuple(op.operands)
                for place, value in self._observe(name, tuple(map(memory.get, buffers))).written.items():
                    memory[buffers[place]], writers[buffers[place]] = value, name
            elif type(op) is kernel.ReturnOp:
                for node, buffer in zip(nodes_of(op.location), op.operands, strict=False):
                    if (value := memory.get(buffer)) and deviates(value, node.demand.pipeline.inputs[0]):
                        self._seen[writers[buffer], node] = Observation(
                            op, {("in[0]", value.precision): None}
                        )
                        self._blame([(maker, value.precision) for maker in value.makers])
        for argument in program.block.args:
            if (value := memory.get(argument)) and deviates(value, tensor_of(argument).dtype.value):
                self._blame([(maker, value.precision) for maker in value.makers])

    def _observe(self, name: str, given: tuple[Held | None, ...]) -> Observer:
        if (observer := self._observers.get((name, given))) is None:
            observer = self._observers[name, given] = Observer(self._functions[name], given)
            for node, observation in observer.nodes.items():
                self._seen.setdefault((name, node), observation).fields.update(observation.fields)
            self._blame(observer.culprits)
        return observer

    def _blame(self, culprits: Sequence[tuple[Node, str]]) -> None:
        for node, precision in culprits:
            if precision not in node.demand.pipeline.outputs:
                self._culprits.setdefault(node, {})[precision] = None

    @cached_property
    def _emulations(self) -> dict[str, str]:
        types = emulated_types(self.policy.emulated)
        return {dtype.value: wide.value for dtype in types if (wide := emulation_of(dtype, types))}

    def checked(self) -> Iterator[Checked]:
        plain, products = _FAMILIES[get_target(self.policy.target).family]
        for (name, node), observation in self._seen.items():
            demand, core = node.demand, observation.core
            if node in self._culprits:
                observation.fields.update({("out[0]", seen): None for seen in self._culprits[node]})
            if core and core.short_sums:
                observation.fields.pop(("accumulate", core.total.value), None)
                observation.fields["accumulate", _SHORT_SUM] = None
            required = self._covered(node, observation)
            if core:
                family, point = "nvvm.wgmma" if core.warps > 1 else "nvvm.mma_sync", core.spelling
            else:
                family = products if demand.kind in ("contraction", "attention") else plain
                seen = (value for step, value in observation.fields if step == demand.step)
                point = next(seen, None) or required.fields.get(demand.step or "", NONE)
            yield Checked(node, name, family, "move" if point == NONE else point, required, observation)

    def _covered(self, node: Node, observation: Observation) -> NodePipeline:
        """What `node` requires, if it is on a core that the policy covers, or its type is emulated."""
        required, changes = node.demand.pipeline, {}
        if self.policy.allow_tf32 and observation.core and observation.core.rounds_factors:
            changes = {"mma": "tf32*tf32"} if "mma" in required.fields else {"softmax": "tf32"}
        if self.policy.allow_short_sums and observation.core and observation.core.short_sums:
            changes["accumulate"] = _SHORT_SUM
        for step, value in observation.fields if self.policy.emulated else ():
            # An emulated product takes its factors in the type of its sum, so its weights are not rounded.
            steps = (step, "accumulate") if step == "softmax" else () if step[-1] == "]" else (step,)
            if any(self._emulations.get(required.fields[each]) == value for each in steps):
                changes[step] = value
        if self.policy.emulated and "scores" in required.fields and "accumulate" in changes:
            # An attention is widened whole, though a kernel that only finishes it has no op on the scores.
            changes["scores"] = self._emulations.get(required.fields["scores"], required.fields["scores"])
        return required.replaced(changes) if changes else required


def _mismatches(checked: Checked, manifest: Manifest) -> list[Mismatch]:
    node, name, family, point, required, observation = checked
    fields = required.fields
    rows = [
        (step, fields[step], "observed", seen) for step, seen in observation.fields if fields[step] != seen
    ]
    try:
        declared = manifest.declared(family, point, name, node.demand.kind, required)
        if declared.fields != fields:
            rows[:0] = [
                (step, ours, "declared", theirs) for step, ours, theirs in differences(required, declared)
            ]
    except LookupError as error:
        (what,) = error.args
        rows.insert(
            0, (what, {"family": family, "point": point, "op": node.demand.kind}[what], "declared", "nothing")
        )
    if not rows:
        return []
    order = {step: place for place, step in enumerate(fields)}
    rows.sort(key=lambda row: order.get(row[0], -1))
    places = (place for own, place in origins(observation.op.location) if own == node.name and place)
    place = next((Location(p.filename.data, p.line.data, p.column.data) for p in places), None)
    return [Mismatch(node.name, place or location_of(observation.op), name, family, *row) for row in rows]
