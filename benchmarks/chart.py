"""Draw each row's speed against its best peer, from the figures that `benchmarks.cpu --save` wrote.

python -m benchmarks.chart FIGURES.json CHART.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.catalogue import ALL_ROWS
from benchmarks.cpu import US
from benchmarks.rows import CALL

TICKS = (0.5, 1, 2, 4, 8, 16, 32)


def ratios(figures, dense):
    found = {}
    for row in ALL_ROWS.values():
        times = {runner: rows.get(row.name, {}).get("seconds") for runner, rows in figures.items()}
        ours, peers = times.pop(US), list(filter(None, times.values()))
        if ours and peers and row.dense == dense and row.group != CALL:
            found[row.name] = min(peers) / ours
    return dict(sorted(found.items(), key=lambda item: item[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    figures = json.loads(options.figures.read_text())
    parts = {"Fused work": ratios(figures, False), "Products and convolutions": ratios(figures, True)}
    counts = list(map(len, parts.values()))
    matplotlib.rcParams.update({"svg.fonttype": "none", "font.size": 8})
    figure = Figure((8, 0.15 * sum(counts) + 1.5), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(2, height_ratios=counts), parts.items(), strict=True):
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in rows.values()]
        axes.barh(list(rows), [ratio - 1 for ratio in rows.values()], left=1, color=colours)
        axes.set(title=title, xscale="log", xlim=(TICKS[0], TICKS[-1]), ylim=(-1, len(rows)))
        axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
        axes.minorticks_off()
        axes.grid(axis="x", alpha=0.3)
    figure.supxlabel("The best peer's time over tolk's")
    figure.savefig(options.chart)


if __name__ == "__main__":
    main()
