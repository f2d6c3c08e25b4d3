"""Time tolk-mlir and its peers on this machine's CPU. The peers need the extra `bench`.

Each runner has a process of its own, in turn, and the machine should be otherwise idle. Peers get a malloc
that keeps freed memory; we run with default settings but no disk cache, through the public call. A figure is
a median, and counts only if the timed result agrees with float64. A ratio above 1 means that we are faster.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.catalogue import ALL_ROWS
from benchmarks.measure import store
from benchmarks.rows import CALL, DENSE, GROUPS
from benchmarks.runners import RUNNERS

US = "tolk"
ROOT = Path(__file__).parents[1]
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_ARENA_MAX": "1"}
COMPILERS = (US, "inductor", "xla", "iree")


def run(runner, rows, folder, budget):
    """The figures of each row. If a row kills the process, a new one goes on with the next."""
    cold = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    own = {"CACHELEVEL": "0"} if runner == US else {**KEEP_FREED_MEMORY, **cold, "JAX_PLATFORMS": "cpu"}
    found = {}
    while pending := [row.name for row in rows if row.name not in found]:
        command = [sys.executable, "-m", "benchmarks.measure", runner, folder, str(budget), *pending]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | own, capture_output=True, text=True)
        reported = dict(json.loads(line) for line in done.stdout.splitlines() if line.startswith('["'))
        found |= reported
        if left := pending[len(reported) :]:
            reason = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1][:200]
            lost = left if reason.startswith("ModuleNotFoundError") else left[:1]
            found |= {name: {"error": reason} for name in lost}
    return found


def better(first, later):
    """A failure stands. So does the first round's compile, as only that one is cold."""
    if "error" in first or "error" in later:
        return first if "error" in first else later
    return first | {"seconds": min(first["seconds"], later["seconds"])}


def _cell(figures, field, scale):
    if field not in figures:
        return "failed" if figures else ""
    value = figures[field] * scale
    return f"{value:.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}" + "*" * (
        "reused" in figures
    )


def table(title, rows, figures, field, scale, against):
    """Print `field` of each runner, and how many times ours the best of `against` is."""
    print(f"\n{title:<40}" + "".join(f"{runner:>10}" for runner in figures) + f"{'ratio':>8}")
    ratios = []
    for row in rows:
        cells = {runner: found.get(row.name, {}) for runner, found in figures.items()}
        peers = [cells[peer][field] for peer in against if field in cells.get(peer, {})]
        line = f"{row.name:<40}" + "".join(f"{_cell(cell, field, scale):>10}" for cell in cells.values())
        if peers and cells.get(US, {}).get(field):
            ratios.append(min(peers) / cells[US][field])
            line += f"{ratios[-1]:>8.2f}"
        print(line)
    if len(ratios) > 1:
        counted, best = f"{len(ratios)} of {len(rows)} rows", f"the best of {', '.join(against)}"
        print(f"geometric mean of {counted}, against {best}: {statistics.geometric_mean(ratios):.2f}")


def report(rows, figures):
    peers = [runner for runner in figures if runner != US]
    for group in GROUPS:
        unit, scale = ("µs", 1e6) if group == CALL else ("ms", 1e3)
        for dense in (False, True):
            if chosen := [row for row in rows if row.group == group and row.dense == dense]:
                kind = ", dense" * (dense and group != DENSE)
                table(f"{group}{kind}, {unit}", chosen, figures, "seconds", scale, peers)
    if compilers := {runner: figures[runner] for runner in COMPILERS if runner in figures}:
        table("cold compile, ms", rows, compilers, "compile", 1e3, ["inductor"])
        for runner, found in compilers.items():
            if times := [found[row.name]["compile"] for row in rows if "compile" in found.get(row.name, {})]:
                print(f"median cold compile of {runner}: {statistics.median(times) * 1e3:.0f} ms")
    print()
    for runner, found in figures.items():
        for row in rows:
            if error := found.get(row.name, {}).get("error"):
                print(f"{runner} failed on {row.name}: {error.splitlines()[0]}")
    if any("reused" in each for found in figures.values() for each in found.values()):
        print("* From an earlier run. Such ratios are for tuning: only those taken in one run count.")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = parser.add_argument
    add("--groups", nargs="+", choices=[*GROUPS, "memory"], default=[*GROUPS, "memory"])
    add("--rows", type=re.compile, metavar="PATTERN", help="only the rows whose names have a match")
    add("--runners", nargs="+", choices=RUNNERS, help="the default is all, or with --reuse only tolk")
    add("--seconds", type=float, default=0.2, help="how long each row is timed for (default: %(default)s)")
    add("--rounds", type=int, default=1, help="turns for each runner, of which a row's least median counts")
    add("--save", type=Path, metavar="FILE", help="add this run's figures to a JSON file")
    add(
        "--reuse",
        type=Path,
        metavar="FILE",
        help="take the figures of peers that are not run from such a file",
    )
    options = parser.parse_args()
    if options.reuse and not options.reuse.is_file():
        parser.error(f"there is no file {options.reuse}")
    options.chosen = [
        row
        for row in ALL_ROWS.values()
        if row.group in options.groups and (options.rows is None or options.rows.search(row.name))
    ]
    if options.rows and not options.chosen:
        parser.error(f"no row matches; the rows are {'; '.join(ALL_ROWS)}")
    return options


def main():
    options = parse_arguments()
    rows, runners = options.chosen, options.runners or ([US] if options.reuse else list(RUNNERS))
    measured = {}
    with tempfile.TemporaryDirectory() as folder:
        for row in rows:
            store(folder, row)
        for runner in runners * options.rounds:
            print(f"timing {runner}", file=sys.stderr)
            found = run(runner, rows, folder, options.seconds)
            measured[runner] = {
                name: better(each, found[name]) for name, each in measured.get(runner, found).items()
            }
    earlier = json.loads(options.reuse.read_text()) if options.reuse else {}
    reused = {
        runner: {name: {**each, "reused": True} for name, each in found.items()}
        for runner, found in earlier.items()
        if runner != US
    }
    figures = reused | measured
    report(rows, {runner: figures[runner] for runner in RUNNERS if runner in figures})
    if options.save:
        saved = json.loads(options.save.read_text()) if options.save.exists() else {}
        saved |= {runner: saved.get(runner, {}) | found for runner, found in measured.items()}
        options.save.write_text(json.dumps(saved, indent=1))
    failed = any("error" in each for each in measured.get(US, {}).values())
    if "memory" in options.groups and US in runners and options.rows is None:
        sys.stdout.flush()
        failed |= subprocess.run([sys.executable, "-m", "benchmarks.memory"], cwd=ROOT).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
