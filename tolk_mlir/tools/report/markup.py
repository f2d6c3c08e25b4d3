"""Building the elements of the page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

Child = Element | str | None


def element(tag: str, *children: Child, **attributes: object) -> Element:
    """In an attribute's name `_` stands for `-`, and one at the end is dropped: `class_`, `data_kernel`."""
    made = Element(
        tag, {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
    )
    for child in children:
        if isinstance(child, Element):
            made.append(child)
        elif child and len(made):
            made[-1].tail = (made[-1].tail or "") + child
        elif child:
            made.text = (made.text or "") + child
    return made


def table(titles: Sequence[str], rows: Iterable[Sequence[Child]], numbers: Sequence[int] = ()) -> Element:
    """The columns `numbers` are aligned to the right."""

    def row(tag: str, cells: Sequence[Child]) -> Element:
        return element(
            "tr", *(element(tag, cell, class_="number" * (n in numbers)) for n, cell in enumerate(cells))
        )

    body = element("tbody", *(row("td", cells) for cells in rows))
    return element("div", element("table", element("thead", row("th", titles)), body), class_="scroll")


def colour(kernel: int | None) -> str:
    """Steps of the golden angle keep neighbouring kernels far apart in hue."""
    return "#e8e8e8" if kernel is None else f"hsl({(205 + kernel * 137.5) % 360:.0f} 65% 80%)"
