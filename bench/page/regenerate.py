"""Measures, and rewrites benchmarks.csv, the tables of benchmarks.md and benchmarks.svg."""

import argparse
import sys
from pathlib import Path

import chart
from measure import ROOT, Measurement
from page import PAGE, fill
from results import Results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--programs",
        type=Path,
        help="a folder with release builds of bench and llm; without it, the saved results are used",
    )
    parser.add_argument("--workloads", type=Path, help="a folder of CSV files of shapes or traces")
    parser.add_argument("--seconds", type=float, default=560, help="the limit for measuring")
    parser.add_argument("--output", type=Path, default=ROOT / "docs", help="a folder")
    options = parser.parse_args()
    if options.workloads and not any(options.workloads.glob("*.csv")):
        parser.error(f"{options.workloads} has no CSV file")
    saved = options.output / "benchmarks.csv"
    problems = []
    if options.programs:
        measurement = Measurement(options.programs, options.seconds)
        with saved.open("w", encoding="utf-8", buffering=1) as file:
            file.writelines(measurement.run(options.workloads))
        problems = measurement.problems
    results = Results.parse(saved.read_text(encoding="utf-8"))
    if results.rows:
        page = PAGE.read_text(encoding="utf-8")
        (options.output / "benchmarks.md").write_text(fill(page, results), encoding="utf-8")
        chart.draw(results, options.output / "benchmarks.svg")
    else:
        problems.append(f"{saved} has no results")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"regenerate: {error}")
