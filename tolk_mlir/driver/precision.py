"""What each node of a module computes at, by which rule, and in which kernel: `tolk-opt --precision`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from xdsl.dialects.builtin import ModuleOp, NameLoc
from xdsl.ir import Operation

from tolk_mlir.algebra.dtypes import DType
from tolk_mlir.algebra.precision import NodePipeline
from tolk_mlir.dialects import kernel, tolk
from tolk_mlir.dialects.provenance import Node, named, nodes_of
from tolk_mlir.driver.pipeline import Pipeline, Step
from tolk_mlir.driver.stages import entry_of, passes_to, run_passes
from tolk_mlir.outcome import CauseAt, InvalidInput, Phase
from tolk_mlir.passes.precision.check import Checked, CheckPrecisionPass
from tolk_mlir.passes.precision.required import Requirements, with_names

CHECK, FUSE, ONLINE = CheckPrecisionPass.name, "tolk-fuse", "tolk-online-softmax"
_RULES = {"attention": "online softmax", "contraction": "sum of products"}


@dataclass
class NodeRow:
    name: str
    op: str
    pipeline: NodePipeline
    """What is required, under the policy and the rule."""
    rule: str | None = None
    kernels: list[str] = field(default_factory=list)
    """Empty if the node was folded away, or merged with an equal one."""


def graph_nodes(module: ModuleOp) -> dict[Operation, Node]:
    """The ops of a graph that have operands, each with what its formats require."""
    function, requirements = entry_of(module), Requirements()
    if not isinstance(function, tolk.FuncOp):
        raise CauseAt(Phase.IMPORT, InvalidInput("stage", "the module is past the graph stage"))
    return {
        op: Node(name, requirements.of(op))
        for op, name in with_names(function.block.ops)
        if op.operands and op.name.startswith("tolk.") and not isinstance(op, tolk.ReturnOp)
    }


def check_step(pipeline: Pipeline) -> CheckPrecisionPass:
    step = next((step.build() for step in pipeline if step.name == CHECK), None)
    if not isinstance(step, CheckPrecisionPass):
        raise CauseAt(Phase.IMPORT, InvalidInput("pipeline", f"the pipeline has no {CHECK}"))
    return step


def _names(module: ModuleOp) -> set[str]:
    return {node.name for op in module.walk() for node in nodes_of(op.location)}


def _run(module: ModuleOp, passes: Pipeline) -> set[str]:
    """Returns the nodes that the online rule takes into an attention."""
    held: set[str] = set()
    for step in passes:
        before = _names(module) if step.name == ONLINE else None
        listing = Step(FUSE, **{**step.options, "list_nodes": True}) if step.name == FUSE else step
        run_passes(module, Pipeline([listing]), complete=False)
        if before is not None:
            held |= before - _names(module)
    return held


def checked_rows(source: ModuleOp, pipeline: Pipeline) -> list[NodeRow]:
    """Compiles a copy as far as the check. The rows are in the order of execution."""
    module, check = source.clone(), check_step(pipeline)
    nodes = graph_nodes(module) if isinstance(entry_of(module), tolk.FuncOp) else {}
    for op, node in nodes.items():
        if not isinstance(op.location, NameLoc) or op.location.desc.data != node.name:
            op.location = named(node.name, op.location)
    readers = {
        node.name: [nodes[u.operation].name for r in op.results for u in r.uses if u.operation in nodes]
        for op, node in nodes.items()
    }
    held = _run(module, passes_to(module, pipeline.split_before(CHECK)[0], "tile"))
    checked = check.check(module)
    launches = [op for op in entry_of(module).block.ops if isinstance(op, kernel.LaunchOp)]
    if not nodes:
        order = {op.kernel.data: place for place, op in reversed(list(enumerate(launches)))}
        checked.sort(key=lambda each: order.get(each.kernel, len(launches)))
        return [
            NodeRow(each.node.name, each.node.demand.op, each.required, None, [each.kernel])
            for each in checked
        ]

    rows = {node.name: NodeRow(node.name, node.demand.op, node.demand.pipeline) for node in nodes.values()}
    first = _place(rows, launches, checked)
    for op, node in reversed(nodes.items()):
        row = rows[node.name]
        # Views and exact casts dissolve into the kernels that read them.
        if not row.kernels and (node.name in held or node.demand.kind in ("movement", "cast", "gather")):
            users = [name for name in readers[node.name] if name in first]
            row.kernels = list(dict.fromkeys(each for name in users for each in rows[name].kernels))
            if users:
                first[node.name] = min(map(first.__getitem__, users))
        if node.name in held:
            row.rule, row.pipeline = _RULES["attention"], _held(op, node, nodes, held)
    return sorted(rows.values(), key=lambda row: first.get(row.name, len(launches)))


def _place(
    rows: dict[str, NodeRow], launches: Sequence[kernel.LaunchOp], checked: Sequence[Checked]
) -> dict[str, int]:
    """Fill in each node's kernels, and what it requires there. Returns the first launch of each."""
    first: dict[str, int] = {}
    # An equal kernel is written once, under the names of its first launch.
    covered = {(each.kernel, each.node.demand): each.required for each in checked}
    for place, launch in enumerate(launches):
        for name, demand in nodes_of(launch.location):
            if (row := rows.get(name)) is None:
                continue
            if name not in first:
                first[name], row.op = place, demand.op
                row.pipeline = covered.get((launch.kernel.data, demand), demand.pipeline)
                row.rule = _RULES.get(demand.kind) if demand.pipeline.stated else None
            if launch.kernel.data not in row.kernels:
                row.kernels.append(launch.kernel.data)
    return first


def _held(op: Operation, node: Node, nodes: dict[Operation, Node], held: set[str]) -> NodePipeline:
    """The pipeline of a node inside an attention, where no edge is narrower than f32."""

    def is_inside(maker: object) -> bool:
        while isinstance(maker, tolk.ViewOp):
            maker = maker.input.owner
        return isinstance(maker, Operation) and maker in nodes and nodes[maker].name in held

    pipeline = node.demand.pipeline
    edges = [f"in[{place}]" for place, operand in enumerate(op.operands) if is_inside(operand.owner)]
    narrow = [edge for edge in (*edges, "out[0]") if DType(pipeline.fields[edge]).is_narrow_float]
    return pipeline.replaced(dict.fromkeys(narrow, "f32"), stated=True)


def describe(module: ModuleOp, pipeline: Pipeline, pattern: str = "*") -> str:
    """The target and the policy, and then a line for each node whose name matches."""
    check, rows = check_step(pipeline), checked_rows(module, pipeline)
    cells = [
        (row.name, row.op, str(row.pipeline), row.rule or "-", " ".join(f"@{k}" for k in row.kernels) or "-")
        for row in rows
        if fnmatchcase(row.name, pattern)
    ]
    if not cells and (rows or pattern != "*"):
        some = ", ".join(row.name for row in rows[:8]) + ", ..." * (len(rows) > 8)
        detail = f"no node matches {pattern!r}; " + (f"the nodes are {some}" if rows else "there are none")
        raise CauseAt(Phase.IMPORT, InvalidInput("precision", detail))
    table = [("node", "op", "required", "rule", "kernel"), *cells]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    policy = f"ALLOW_TF32={int(check.allow_tf32)} EMULATED_DTYPES={','.join(check.emulated)}"
    lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)
    return "\n".join((f"target {check.target}", f"policy {policy}", *lines, ""))


def with_manifests(pipeline: Pipeline, paths: Sequence[str | os.PathLike[str]]) -> Pipeline:
    """A copy whose check reads these manifests too."""
    check = check_step(pipeline)
    return pipeline.copy().replace(
        CHECK, replace(check, manifests=(*check.manifests, *(os.fspath(path) for path in paths)))
    )
