"""The page's sections."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import groupby
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from xdsl.dialects.builtin import StringAttr

from tolk_mlir.artifact.report import REPORTS, SearchReport
from tolk_mlir.dialects import kernel
from tolk_mlir.driver.pipeline import Pipeline
from tolk_mlir.driver.precision import CHECK, checked_rows
from tolk_mlir.driver.runnable import Timing
from tolk_mlir.driver.stages import entry_of
from tolk_mlir.driver.text import print_module
from tolk_mlir.driver.watching import watching
from tolk_mlir.support.remarks import Remark, collect
from tolk_mlir.tools.homes import FUSE
from tolk_mlir.tools.report.graph import draw_graph
from tolk_mlir.tools.report.markup import Child, colour, element, table
from tolk_mlir.tools.report.record import PassRecord, Record
from tolk_mlir.tools.report.roofline import Roofs, draw_roofline

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_KINDS = {"+": "added", "-": "removed", "@": "place"}


class Measured(NamedTuple):
    timings: Sequence[Timing]
    """One for each launch."""
    roofs: Roofs


def write_page(
    title: str,
    record: Record,
    remarks: Sequence[Remark],
    searches: Sequence[SearchReport],
    measured: Measured | None,
) -> bytes:
    module = record.latest.get("kernel")
    kernels = [op for op in module.ops if isinstance(op, kernel.FuncOp)] if module else []
    launches = [op for op in entry_of(module).block.ops if isinstance(op, kernel.LaunchOp)] if module else []
    timings: dict[int, Timing] = {}
    if measured and len(measured.timings) == len(launches):
        numbers = {function.sym_name: number for number, function in enumerate(kernels)}
        for launch, timing in zip(launches, measured.timings, strict=True):
            earlier = timings.get(numbers[launch.kernel], Timing("", 0, 0, 0))
            totals = (sum(pair) for pair in zip(earlier[1:], timing[1:], strict=True))
            timings[numbers[launch.kernel]] = Timing._make((launch.kernel.data, *totals))
    sections = {
        "Graph": _graph(record, kernels),
        "Kernels": _kernels(kernels, Counter(launch.kernel for launch in launches), timings),
        "Roofline": _roofline(timings, measured),
        "Passes": map(_pass, record.passes),
        "Precision": _precision(record),
        "Search": _searches(searches),
        "Remarks": _remarks(remarks),
    }
    facts = [
        f"{len(kernels)} kernels",
        f"{sum(each.seconds or 0 for each in record.passes) * 1e3:.0f} ms in passes",
    ]
    facts += [f"{sum(t.seconds for t in timings.values()) * 1e3:.3f} ms in kernels"] * bool(timings)
    links = (element("a", name, href=f"#{name.lower()}") for name in sections)
    assets = files(__package__)
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", title),
        element("style", (assets / "page.css").read_text()),
    )
    body = element(
        "body",
        element("header", element("h1", title), element("p", ", ".join(facts)), element("nav", *links)),
        *(
            element("section", element("h2", name), *parts, id=name.lower())
            for name, parts in sections.items()
        ),
        element("script", (assets / "page.js").read_text()),
    )
    page = tostring(element("html", head, body, lang="en"), "unicode", method="html")
    return f"<!DOCTYPE html>\n{page}\n".encode(errors="replace")


def _note(text: str) -> Element:
    return element("p", text, class_="note")


def _graph(record: Record, kernels: Sequence[kernel.FuncOp]) -> Iterator[Element]:
    if "graph" not in record.latest:
        yield _note("No pass ran on a graph.")
        return
    yield element(
        "p",
        element(
            "input", id="find", type="search", placeholder="Find an op, and press Enter", aria_label="Find"
        ),
        element("button", "Zoom out", data_zoom=0.7),
        element("button", "Zoom in", data_zoom=1 / 0.7),
        element("span", "The graph as it is fused. Click an op to see its kernel.", class_="note"),
    )
    fusion = [step for step in record.steps if step.name == FUSE]
    pane = element("div", draw_graph(record.latest["graph"], kernels, fusion), id="pane")
    yield element("div", pane, element("pre", "", id="chosen"), id="explorer")


def _kernels(
    kernels: Sequence[kernel.FuncOp], launches: Counter[StringAttr], timings: dict[int, Timing]
) -> Iterator[Element]:
    total = sum(timing.seconds for timing in timings.values()) or 1
    rows: list[tuple[float, int, list[Child]]] = []
    for number, function in enumerate(kernels):
        timing = timings.get(number)
        name = element(
            "button", function.sym_name.data, data_pick=number, style=f"background: {colour(number)}"
        )
        cells = (
            (*timing.cells()[1:], f"{timing.seconds / total:.1%}") if timing else ("",) * 4 * bool(timings)
        )
        schedule = "none yet" if function.schedule.data is None else function.schedule.write()
        summary = element("summary", f"{function.axes.write()} {schedule}")
        code = element("details", summary, element("pre", print_module(function), id=f"kernel-{number}"))
        rows.append(
            (
                -(timing.seconds if timing else 0),
                number,
                [name, str(launches[function.sym_name]), *cells, code],
            )
        )
    titles = (
        "kernel",
        "launches",
        *("time", "arithmetic", "memory", "share") * bool(timings),
        "axes and schedule",
    )
    if rows:
        yield table(titles, (row[2] for row in sorted(rows)), range(1, len(titles) - 1))
    else:
        yield _note("No pass ran on kernels.")


def _roofline(timings: dict[int, Timing], measured: Measured | None) -> Iterator[Element]:
    if measured and timings:
        yield draw_roofline(list(timings.items()), measured.roofs)
        yield _note(measured.roofs.note)
    else:
        yield _note("Nothing was timed. tolk-run times kernels on any device but a simulator.")


def _pass(record: PassRecord) -> Element:
    summary = element(
        "summary",
        element("b", record.step.name),
        element("span", "" if record.seconds is None else f"{record.seconds * 1e3:.1f} ms", class_="number"),
        element("span", record.summary or "no change"),
    )
    runs = groupby(record.lines, lambda line: _KINDS.get(line[0], "same"))
    lines = (element("span", "".join(f"{line}\n" for line in run), class_=kind) for kind, run in runs)
    changes = element("pre", *lines) if record.lines else None
    kind = "pass" if record.summary else "pass idle"
    return element("details", summary, element("p", element("code", str(record.step))), changes, class_=kind)


def _precision(record: Record) -> Iterator[Element]:
    passes = Pipeline(record.steps)
    if record.first is None or CHECK not in passes.names:
        yield _note(f"{CHECK} did not run.")
        return
    with watching(alone=True), collect(alone=True), REPORTS.collect(alone=True):
        rows = checked_rows(record.first, passes)
    cells = ((row.name, row.op, str(row.pipeline), row.rule or "", ", ".join(row.kernels)) for row in rows)
    yield table(("node", "op", "required", "rule", "kernels"), cells)


def _searches(searches: Sequence[SearchReport]) -> Iterator[Element]:
    for search in searches:
        summary = f"@{search.kernel}: {search.outcome.value}, {search.timed} timed, {search.failed} declined"
        yield element("details", element("summary", summary), element("pre", str(search)))
    if not searches:
        yield _note("There was no search. BEAM=2 asks for one.")


def _remarks(remarks: Sequence[Remark]) -> Iterator[Element]:
    rows = [(each.origin, each.message, str(each.location or "")) for each in dict.fromkeys(remarks)]
    yield table(("pass", "remark", "place"), rows) if rows else _note("The passes had nothing to say.")
