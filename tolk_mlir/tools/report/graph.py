"""The graph as a drawing, from the arguments at the top to the results, with each op in its kernel's colour.

A number is written into the op that reads it. An op sits just above its first reader, so weights and masks
stay beside the layer that uses them. Rows are placed from the bottom up, each op as near as it can be to the
middle of its readers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from xml.etree.ElementTree import Element

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from tolk_mlir.dialects import kernel, tolk
from tolk_mlir.dialects.functions import DenseBase, origins
from tolk_mlir.dialects.locations import location_of
from tolk_mlir.driver.pipeline import Step
from tolk_mlir.driver.stages import entry_of
from tolk_mlir.tools.homes import homes
from tolk_mlir.tools.report.markup import colour, element
from tolk_mlir.tools.report.record import text_of

WIDTH, HEIGHT, COLUMN, ROW, MARGIN = 172, 32, 186, 48, 90
LETTERS = 25


@dataclass(eq=False)
class _Node:
    title: str
    type_: str
    detail: str
    is_data: bool
    kernels: list[int]
    readers: list[_Node] = field(default_factory=list)
    height: int = 0
    """In rows above the last."""
    x: float = 0


def _nodes(graph: ModuleOp, kernels: Sequence[kernel.FuncOp], following: Sequence[Step]) -> list[_Node]:
    numbers = {function.sym_name.data: number for number, function in enumerate(kernels)}
    names = homes(graph, following)
    entry, nodes = entry_of(graph), []
    makers: dict[SSAValue, _Node] = {}
    for name, argument in zip(entry.argument_names, entry.block.args, strict=True):
        type_ = str(tolk.tensor_of(argument))
        makers[argument] = _Node(f"%{name}", type_, f"the argument %{name}: {type_}", True, [])
        nodes.append(makers[argument])
    ops = [op for op in entry.block.ops if op.dialect_name() == "tolk"]
    lines = [line.strip() for line in text_of(graph).splitlines() if " tolk." in line][1:]
    for op, line in zip(ops, lines + [""] * len(ops), strict=False):
        if isinstance(op, tolk.ConstantOp):
            continue
        is_data = isinstance(op, DenseBase) or not op.results
        found = [numbers[name] for name in names[op] if name in numbers]
        named = [name for name, _ in origins(op.location) if name]
        detail = "\n".join([line[:400], *named[:1], *filter(None, [str(location_of(op) or "")])])
        numbers_read = (each.owner.scalar for each in op.operands if isinstance(each.owner, tolk.ConstantOp))
        title = " ".join([op.name.removeprefix("tolk."), *(f"{number:.4g}" for number in numbers_read)])
        type_ = str(tolk.tensor_of(op.results[0])) if op.results else ""
        nodes.append(_Node(title, type_, detail, is_data, [] if is_data else found))
        for source in dict.fromkeys(makers[value] for value in op.operands if value in makers):
            source.readers.append(nodes[-1])
        makers.update(dict.fromkeys(op.results, nodes[-1]))
    for node in reversed(nodes):
        node.height = max((reader.height + 1 for reader in node.readers), default=0)
    return nodes


def _place(nodes: list[_Node]) -> None:
    rows: dict[int, list[_Node]] = {}
    for node in nodes:
        rows.setdefault(node.height, []).append(node)
    for height in sorted(rows):
        # Pulling towards the middle keeps a deep model from wandering off to one side.
        wanted = {node: 0.7 * fmean([reader.x for reader in node.readers] or [0]) for node in rows[height]}
        edge = float("-inf")
        for node in sorted(wanted, key=wanted.__getitem__):
            node.x = edge = max(wanted[node], edge + COLUMN)
        shift = fmean(node.x - x for node, x in wanted.items())
        for node in wanted:
            node.x -= shift


def _short(text: str) -> str:
    return text if len(text) <= LETTERS else f"{text[: LETTERS - 1]}…"


def draw_graph(graph: ModuleOp, kernels: Sequence[kernel.FuncOp], following: Sequence[Step]) -> Element:
    """`following` are the passes that made the kernels from it."""
    nodes = _nodes(graph, kernels, following)
    _place(nodes)
    left, top = min(node.x for node in nodes) - MARGIN, max(node.height for node in nodes)

    def corner(node: _Node) -> tuple[int, int]:
        return round(node.x - left), (top - node.height) * ROW + HEIGHT // 2

    edges, boxes = [], []
    for node in nodes:
        x, y = corner(node)
        for reader in node.readers:
            end_x, end_y = corner(reader)
            if node.height - reader.height == 1:
                middle = y + (HEIGHT + ROW) // 2
                x0, x1 = x + WIDTH // 2, end_x + WIDTH // 2
                edges.append(f"M{x0} {y + HEIGHT}C{x0} {middle} {x1} {middle} {x1} {end_y}")
            else:
                # A long edge goes round by the side, where it crosses fewer ops.
                bend = max(x, end_x) + WIDTH + min(10 * (node.height - reader.height), MARGIN)
                y0, y1 = y + HEIGHT // 2, end_y + HEIGHT // 2
                edges.append(f"M{x + WIDTH} {y0}C{bend} {y0} {bend} {y1} {end_x + WIDTH} {y1}")
        names = ", ".join(f"@{kernels[number].sym_name.data}" for number in node.kernels[:6])
        fill = "#fff" if node.is_data else colour(next(iter(node.kernels), None))
        boxes.append(
            element(
                "g",
                element("title", node.detail + (f"\nin {names}" if names else "")),
                element("rect", width=WIDTH, height=HEIGHT, rx=5, fill=fill),
                element("text", _short(node.title), x=WIDTH // 2, y=13),
                element("text", _short(node.type_), x=WIDTH // 2, y=26, class_="type"),
                transform=f"translate({x} {y})",
                class_="op",
                data_kernels=" ".join(map(str, node.kernels)),
            )
        )
    width, height = max(corner(node)[0] for node in nodes) + WIDTH + MARGIN, (top + 1) * ROW + HEIGHT // 2
    paths = [element("path", d=edge, class_="edge") for edge in edges]
    return element("svg", *paths, *boxes, viewBox=f"0 0 {width} {height}", width=width, id="drawing")
