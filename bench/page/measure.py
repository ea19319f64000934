"""Running the benchmarks, the most important first, for as long as the time lasts."""

import csv
import io
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from results import COLUMNS

ROOT = Path(__file__).resolve().parents[2]
MODELS = [ROOT / "examples/llm/compare" / name for name in ["smollm2-135m", "llama-3.2-1b"]]
BATCHES = ["1", "8", "64"]
# No single run may use up the others' time.
MOST_SECONDS = 60


def as_csv(rows: Sequence[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def workload_runs(folder: Path | None) -> Iterator[tuple[str, list[str]]]:
    """A file's header tells whether it has allocations or shapes."""
    for path in sorted(folder.glob("*.csv")) if folder else []:
        if "transa" in path.read_text(encoding="utf-8").lower():
            for precision in ["full", "split"]:
                yield "shapes", ["gemm", "--precision", precision, "--shapes", str(path)]
        else:
            yield "alloc", ["alloc", "--trace", str(path)]


class Measurement:
    def __init__(self, programs: Path, seconds: float) -> None:
        self.programs = programs
        self.deadline = time.monotonic() + seconds
        self.problems: list[str] = []

    def output(self, *command: str | Path) -> str:
        """What the program has printed, on both outputs. What came before a failure counts."""
        title = " ".join(Path(word).name for word in map(str, command))
        start = time.monotonic()
        seconds = min(MOST_SECONDS, self.deadline - start)
        if seconds < 1:
            self.problems.append(f"{title}: no time was left")
            return ""
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=seconds, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            self.problems.append(f"{title}: {error}")
            return ""
        print(f"{time.monotonic() - start:5.1f} s  {title}", flush=True)
        if done.returncode:
            self.problems.append(f"{title}: status {done.returncode}: {done.stderr.strip()}")
        return done.stdout + done.stderr

    def bench(self, run: str, arguments: list[str]) -> str:
        lines = self.output(self.programs / "bench", "--csv", *arguments).splitlines()
        prefix = f"{arguments[0]},"
        notes = [f"{line}\n" for line in lines if line.startswith("# ")]
        rows = [f"{run},{line.removeprefix(prefix)}\n" for line in lines if line.startswith(prefix)]
        return "".join(notes + rows)

    def decoding(self) -> str:
        script = ROOT / "examples/llm/compare/pytorch_decode.py"
        printed = self.output(sys.executable, script, *MODELS, "--batch", *BATCHES)
        theirs = dict(
            re.findall(r"^(\S+, batch \d+): (\d+) tokens a second", printed, re.MULTILINE)
        )
        rows = []
        for model in MODELS:
            for batch in BATCHES:
                options = ["--seeded=128", "--tokens=128", f"--batch={batch}", "--model"]
                printed = self.output(self.programs / "llm", *options, model)
                if not (ours := re.search(r"([\d.]+) tokens a second", printed)):
                    continue
                case = f"{model.name}, batch {batch}"
                for contender, rate in [("us", ours[1]), ("PyTorch", theirs.get(case))]:
                    if rate:
                        ratio = f"{float(ours[1]) / float(rate):.3f}"
                        rows.append(["llm", case, contender, rate, "", "", "", "tokens/s", ratio])
        return as_csv(rows)

    def run(self, workloads: Path | None) -> Iterator[str]:
        """Gives the text of the results, piece by piece."""
        manifest = (ROOT / "Cargo.toml").read_text(encoding="utf-8")
        version = re.findall(r'^version = "(.*)"', manifest, re.MULTILINE)[0]
        yield as_csv([COLUMNS]) + f"# library: version {version}\n"
        for name in ["copy", "alloc", "launch", "step", "overlap", "gemm", "graph", "pool"]:
            yield self.bench(name, [name])
        yield self.bench("split", ["gemm", "--precision", "split"])
        yield self.bench("sizes", ["shapes"])
        yield self.decoding()
        for run, arguments in workload_runs(workloads):
            yield self.bench(run, arguments)
        for name in ["weights", "accuracy", "dependent", "tracing"]:
            yield self.bench(name, [name])
        yield self.bench("hostile", ["gemm", "--hostile"])
        for name in ["inference", "sleep"]:
            yield self.bench(name, [name])
