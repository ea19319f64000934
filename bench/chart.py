"""Draws the output of `bench --csv` as an SVG chart: copy rates by size, and speed-ups."""

import argparse
import csv
import re
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, str]

COLUMNS = ["benchmark", "case", "contender", "median", "min", "max", "spread", "unit", "ratio"]
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
COPY = re.compile(r"(up|down) ([\d.]+) (B|KiB|MiB|GiB)")
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
LINES = {"us": (BLUE, "-"), "driver": (ORANGE, "-"), "driver pinned": (GREY, "--")}


def read(paths: list[Path]) -> tuple[list[Row], str]:
    """Gives the rows, and the description of the machine."""
    lines = [line for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
    machines = [line.partition(": ")[2] for line in lines if line[:1] == "#" and "cores;" in line]
    records = csv.reader(line for line in lines if line[:1] != "#")
    rows = [
        dict(zip(COLUMNS, row)) for row in records if len(row) == len(COLUMNS) and row != COLUMNS
    ]
    if not rows:
        raise ValueError("there are no rows from `bench --csv`")
    return rows, machines[0] if machines else ""


def draw_copies(axes: Axes, rows: list[Row], direction: str) -> None:
    rates: dict[str, dict[float, float]] = defaultdict(dict)
    for row in rows:
        case = COPY.fullmatch(row["case"])
        if row["benchmark"] == "copy" and case and case[1] == direction:
            rates[row["contender"]][float(case[2]) * UNITS[case[3]]] = float(row["median"])
    for contender, (colour, style) in LINES.items():
        sizes = sorted(rates[contender])
        values = [rates[contender][size] for size in sizes]
        axes.plot(sizes, values, style, color=colour, marker=".", label=contender)
    axes.set_xscale("log", base=2)
    axes.set_xticks(
        [1 << 12, 1 << 16, 1 << 20, 1 << 25, 1 << 30],
        ["4 KiB", "64 KiB", "1 MiB", "32 MiB", "1 GiB"],
    )
    axes.set(title=f"Copies {direction}", ylabel="GB/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()


def is_headline(row: Row) -> bool:
    """Whether a row is a peer's, and stands for its benchmark."""
    if row["contender"] == "us" or row["benchmark"] in ("scale", "accuracy"):
        return False
    if row["benchmark"] == "copy":
        return row["contender"] == "driver" and row["case"].endswith("1.0 GiB")
    if row["benchmark"] == "gemm":
        return row["case"].startswith(("geometric mean", "minimum"))
    return (
        "reserved" not in row["case"]
        and row["contender"] != "cust"
        and "threads: 8" not in row["case"]
    )


def draw_ratios(axes: Axes, rows: list[Row]) -> None:
    ratios = [float(row["ratio"]) for row in rows]
    labels = [f"{row['benchmark']}: {row['case']} vs {row['contender']}" for row in rows]
    colours = [BLUE if ratio >= 1 else ORANGE for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlim(min([1.0, *ratios]) / 1.6, max([1.0, *ratios]) * 1.6)
    axes.set(title="Our speed over each peer's", ylim=(len(rows), -1))
    axes.axvline(1, color=GREY, linewidth=1)


def draw(rows: list[Row], machine: str) -> Figure:
    headlines = [row for row in rows if is_headline(row)]
    heights = [3.5, 1 + 0.22 * len(headlines)]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    figure.suptitle(machine, fontsize=9)
    top, bottom = figure.subfigures(2, 1, height_ratios=heights)
    for axes, direction in zip(top.subplots(1, 2), ["up", "down"]):
        draw_copies(axes, rows, direction)
    draw_ratios(bottom.subplots(), headlines)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="files written by `bench --csv`")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmarks.svg"))
    arguments = parser.parse_args()
    rcParams["svg.fonttype"] = "none"
    try:
        draw(*read(arguments.results)).savefig(arguments.output)
    except (OSError, ValueError) as error:
        sys.exit(f"chart: {error}")


if __name__ == "__main__":
    main()
