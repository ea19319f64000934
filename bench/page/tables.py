"""The page's tables: which cases are their rows, and which figures their columns."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from results import Results

NOT_MEASURED = "Not measured."

# Gets the run and the row's case.
Cell = Callable[[Results, str, re.Match[str]], str]


def number(value: float | None) -> str:
    """With three significant digits, or all before the point."""
    if value is None:
        return ""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{min(decimals, 3)}f}"


def median(contender: str, case: str = r"\g<0>", scale: float = 1) -> Cell:
    """`case` may refer to the groups of the table's pattern."""

    def cell(results: Results, run: str, match: re.Match[str]) -> str:
        value = results.figure(run, match.expand(case), contender)
        return number(None if value is None else value * scale)

    return cell


def teraflops(contender: str) -> Cell:
    return median(contender, scale=1e-3)


def ratio(peer: str, case: str = r"\g<0>") -> Cell:
    """How many times better we do than the peer, in bold if we lose."""

    def cell(results: Results, run: str, match: re.Match[str]) -> str:
        value = results.figure(run, match.expand(case), peer, "ratio")
        if value is None:
            return ""
        text = number(value) if value >= 10 else f"{value:.2f}"
        return f"**{text}**" if round(value, 2) < 1 else text

    return cell


def reserved_over_live(contender: str) -> Cell:
    def cell(results: Results, run: str, match: re.Match[str]) -> str:
        reserved = results.figure(run, f"{match[1]}, warm peak reserved", contender)
        live = results.figure(run, match[0], "us")
        return f"{reserved / live:.3f}" if reserved and live else ""

    return cell


@dataclass(frozen=True)
class Table:
    runs: list[str]
    # Each case that matches is a row. Its first group, if it has one, is the row's title.
    pattern: str
    title: str
    columns: dict[str, Cell]

    def render(self, results: Results) -> str:
        rows = []
        for run in self.runs:
            for match in results.cases(run, self.pattern):
                title = re.sub(r"(?<=\d)x(?=\d)", "×", match[1] if match.groups() else match[0])
                cells = [cell(results, run, match) for cell in self.columns.values()]
                rows.append([re.sub(r"\.0(?= .iB)", "", title), *cells])
        if not rows:
            return NOT_MEASURED
        lines = [f"| {' | '.join(row)} |" for row in [[self.title, *self.columns], *rows]]
        lines.insert(1, "|---|" + "--:|" * len(self.columns))
        return "\n".join(lines)


def copies(direction: str) -> Table:
    pinned = r"pinned \g<0>"
    columns = {
        "Us, GB/s": median("us"),
        "Driver, GB/s": median("driver"),
        "Ratio": ratio("driver"),
        "Us, pinned, GB/s": median("us", pinned),
        "Driver, pinned, GB/s": median("driver pinned", pinned),
        "Ratio, pinned": ratio("driver pinned", pinned),
    }
    sizes = r"(?:4|64)\.0 KiB|(?:1|16|256)\.0 MiB|1\.0 GiB"
    return Table(["copy"], f"{direction} ({sizes})", f"{direction.title()}load", columns)


def beside(
    unit: str, peers: dict[str, str], value: Callable[[str], Cell] = median
) -> dict[str, Cell]:
    """Our figure, and the figure and the ratio of each peer, which is given as its header and name."""
    columns = {f"Us, {unit}": value("us")}
    for header, peer in peers.items():
        columns[f"{header}, {unit}"] = value(peer)
        columns["Ratio" if len(peers) == 1 else f"Ratio to {header}"] = ratio(peer)
    return columns


SPLIT_SHAPES = r"((?:4096x(?:1|16|128)x4096|(512|1024|2048|4096|8192|16384)x\2x\2)) NN"
CUBLAS = beside("TFLOP/s", {"cuBLAS": "bare"}, teraflops)
STEP_PEERS = {"cudarc": "cudarc", "PyTorch": "PyTorch eager", "graphs": "PyTorch pinned+graphs"}

TABLES = {
    "uploads": copies("up"),
    "downloads": copies("down"),
    "long_downloads": Table(
        ["copy"], "download of (.*)", "Size", beside("GB/s", {"Blocking": "our blocking copy"})
    ),
    "weights": Table(
        ["weights"], ".*", "Weights", beside("GB/s", {"cudarc": "cudarc", "PyTorch": "PyTorch"})
    ),
    "alloc": Table(
        ["alloc"],
        r"1 MiB, threads: (\d+)",
        "Threads",
        beside("ns", {"cudarc": "cudarc", "untracked": "cudarc untracked"}),
    ),
    "traces": Table(
        ["alloc"],
        "(.*), peak live",
        "Trace",
        {
            "Peak live, MiB": median("us"),
            "Reserved ÷ live, us": reserved_over_live("us"),
            "Reserved ÷ live, the pool": reserved_over_live("driver pool"),
            "Ratio, first replay": ratio("driver pool", r"\1, cold"),
            "Ratio, later ones": ratio("driver pool", r"\1, warm"),
        },
    ),
    "pool": Table(
        ["pool"],
        "35 graphs",
        "Memory of",
        {
            "In one pool, MiB": median("us"),
            "Without a pool, MiB": median("without a pool"),
            "The largest alone, MiB": median("the largest alone"),
        },
    ),
    "sleep": Table(["sleep"], ".*", "Work", beside("GB/s", {"Uploading": "our upload"})),
    "launch": Table(
        ["launch"],
        ".* SGEMM|empty kernel(?: with a fresh output)?",
        "Issuing",
        beside("µs", {"bare": "bare", "cudarc": "cudarc"}),
    ),
    "graph": Table(
        ["graph"],
        "100 SGEMMs.*|.* (?:128x128x128 NN on 8|512x512x512 NN on 32|1408x4x2048 NN on 8) branches",
        "Graph",
        beside("µs", {"Bare": "bare"}),
    ),
    "dependent": Table(
        ["dependent"], ".*", "Graph", beside("µs", {"Ordinary launch": "ordinary launch"})
    ),
    "tracing": Table(
        ["tracing"],
        ".*",
        "Work",
        {
            "Neither, µs": median("off"),
            "With a trace, µs": median("traced"),
            "With `GPU_MANAGER_SYNC=1`, µs": median("sync"),
        },
    ),
    "step": Table(["step"], r"batch (\d+)", "Batch", beside("µs", STEP_PEERS)),
    "overlap": Table(
        ["overlap"],
        ".*",
        "Pipeline",
        beside("ms", {"Events by hand": "bare"}) | {"One stream, ms": median("us on one stream")},
    ),
    "llm": Table(["llm"], ".*", "Shapes of", beside("tokens/s", {"PyTorch": "PyTorch"})),
    "gemm": Table(["gemm"], r"\d+x.*", "m×n×k, transposes", CUBLAS),
    "split": Table(["split"], SPLIT_SHAPES, "m×n×k", CUBLAS),
    "sizes": Table(
        ["sizes"], "(.*) [NT]N", "m×n×k", beside("µs", {"cuBLAS": "bare", "yardstick": "yardstick"})
    ),
    "yardstick": Table(
        ["sizes"],
        "geometric mean, (middle sizes)",
        "Against the yardstick",
        {
            "Ratio, geometric mean": ratio("yardstick"),
            "Ratio, worst": ratio("yardstick", r"minimum, \1"),
        },
    ),
    "means": Table(
        ["gemm", "split", "shapes", "sizes"],
        "geometric mean, ((?!middle sizes).*)",
        "Shapes and precision",
        {"Ratio, geometric mean": ratio("bare"), "Ratio, worst": ratio("bare", r"minimum, \1")},
    ),
    "hostile": Table(["hostile"], "(?!.*, hostile in ).*", "Values", CUBLAS),
    "accuracy": Table(
        ["accuracy"],
        "(.*, k = (?:1024|8192|500000)), normwise",
        "Values",
        {
            "Norm, split": median("us"),
            "Norm, cuBLAS": median("cublasSgemm"),
            "Worst entry, split": median("us", r"\1, worst entry"),
            "Worst entry, cuBLAS": median("cublasSgemm", r"\1, worst entry"),
        },
    ),
    "layers": Table(
        ["inference"],
        r"\d+x\d+x\d+ .*",
        "Tokens×outputs×inputs, types",
        beside("TFLOP/s", {"cuBLASLt": "bare"}, teraflops),
    ),
    "groups": Table(
        ["inference"],
        r"\d+ experts.*",
        "Group",
        {
            "Weights read, GB/s": median("us"),
            "Ratio to one by one": ratio("one by one"),
            "Ratio to their graph": ratio("their graph"),
        },
    ),
    "conversion": Table(["inference"], r"\w+ to \w+", "Types", beside("GB/s", {"Copy": "a copy"})),
}
