"""Runs the cases of `algebra_cases.py` with and without this package, and prints their speed and residuals."""

import argparse
import contextlib
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

# JAX takes seconds to compile each size.
SMALL = {"torch": [4096, 2048, 1024, 512, 256, 128, 64], "jax": [4096, 1024, 512, 64]}
# Each case's framework, and its large sizes.
CASES = {
    "complex": ("torch", [8192, 4096, 2048]),
    "solve_triangular": ("torch", [16384, 8192]),
    "cholesky": ("torch", [16384]),
    "lu_factor": ("torch", [16384]),
    "qr": ("torch", [16384]),
    "inv": ("torch", [16384]),
    "gaussian_process": ("torch", [16000]),
    "candle": ("torch", [4096]),
    "jax_product": ("jax", [8192]),
    "jax_mlp": ("jax", [8192]),
}
SOLVERS = ["solve_triangular", "cholesky", "lu_factor", "qr", "inv"]
CONDITION = 1e2
# The solvers also get this order and condition number.
ILL_CONDITIONED = (8192, 1e6)
# From this order the GPU sets the pace, so one process on each side and a few timings are enough.
LARGE = 8192
LARGE_ROUNDS = 3


class Row(NamedTuple):
    case: str
    n: int
    condition: float = CONDITION


class Worker:
    """A process that answers each request with one line of JSON, and ends at its first error."""

    def __init__(self, cases: list[str], has_package: bool) -> None:
        self.has_package = has_package
        launcher = ["-m", "gpu_device_manager"] if has_package else []
        # Several processes share the card.
        settings = {"GPU_DEVICE_MANAGER_PARTS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self._process = subprocess.Popen(
            [sys.executable, *launcher, Path(__file__).with_name("algebra_cases.py"), *cases],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )

    def send(self, request: object) -> None:
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise ChildProcessError(f"its process has ended with the status {self._process.wait()}")

    def stop(self) -> None:
        self._process.kill()


def ask(workers: list[Worker], *request: object) -> list[Any]:
    """They all work at once."""
    for worker in workers:
        worker.send(request)
    return [worker.receive() for worker in workers]


def measure(workers: list[Worker], row: Row, rounds: int) -> list[str]:
    """What is timed runs in one process at a time, in an order that changes, so that all meet the same noise."""
    ask(workers, "prepare", *row)
    # XLA times its candidates in the first run.
    taken = [ask([worker], "start")[0] for worker in workers]
    residuals = ask(workers, "check")
    for worker in workers:
        ask([worker], "warm")
    times: dict[Worker, list[float]] = {worker: [] for worker in workers}
    rng = random.Random(0)
    for _ in range(rounds):
        for worker in rng.sample(workers, len(workers)):
            times[worker] += ask([worker], "time")
    ask(workers, "forget")
    without, ours = (
        1e3 * statistics.median(t for it in workers if it.has_package == side for t in times[it])
        for side in (False, True)
    )
    cells = [f"{without:.3f}", f"{ours:.3f}", f"{without / ours:.2f}"]
    return [*cells, f"{residuals[0]:.1e}", f"{residuals[1]:.1e}", "yes" if taken[1] else "no"]


def rows_of(cases: list[str], sizes: list[int] | None) -> list[Row]:
    """The large sizes come first, and JAX's small ones last."""
    if sizes:
        return [Row(case, n) for n in sizes for case in cases]
    rows = [Row(case, n) for case in cases for n in CASES[case][1]]
    rows += [Row(case, *ILL_CONDITIONED) for case in cases if case in SOLVERS]
    for framework, orders in SMALL.items():
        rows += [Row(case, n) for n in orders for case in cases if CASES[case][0] == framework]
    return list(dict.fromkeys(rows))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--sizes", type=int, nargs="+", help="in place of the table's")
    parser.add_argument("--processes", type=int, default=2, help="of PyTorch, on each side")
    parser.add_argument("--rounds", type=int, default=5, help="the timings in each process")
    parser.add_argument("--seconds", type=float, default=math.inf, help="no row starts after these")
    parser.add_argument(
        "--no-triton",
        action="store_true",
        help="on both sides, keep XLA from timing its own kernels, which takes minutes",
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is named {min(unknown)}: choose from {', '.join(CASES)}")
    if min(options.processes, options.rounds, options.seconds, *options.sizes or []) <= 0:
        parser.error("--sizes, --processes, --rounds and --seconds must be above 0")
    return options


def main() -> None:
    options = parse()
    start = time.monotonic()
    chosen = options.cases or list(CASES)
    if options.no_triton:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_enable_triton_gemm=false".strip()

    def team_of(framework: str) -> list[Worker]:
        """The sides alternate. Each process of JAX compiles anew, so it gets one on each."""
        cases = [case for case in chosen if CASES[case][0] == framework]
        pairs = 1 if framework == "jax" else options.processes
        return [Worker(cases, has_package) for has_package in (False, True) * pairs]

    # JAX is reached only in a process where PyTorch has not loaded cuBLAS.
    teams = {framework: team_of(framework) for framework in {CASES[case][0] for case in chosen}}
    print(
        "| Case | n | Condition | Without, ms | With, ms | Speed-up "
        "| Residual without | Residual with | Calls taken |\n|---|" + 7 * "--:|" + "---|",
        flush=True,
    )
    problems: list[str] = []
    rows = rows_of(chosen, options.sizes)
    try:
        # Nothing is timed while a process starts. One that has failed to shows in its first row.
        for worker in (worker for team in teams.values() for worker in team):
            with contextlib.suppress(OSError):
                ask([worker], "forget")
        while rows and time.monotonic() - start < options.seconds:
            row = rows.pop(0)
            framework = CASES[row.case][0]
            is_new = not teams[framework]
            workers = teams[framework] = teams[framework] or team_of(framework)
            try:
                # A team that replaces a failed one is still starting.
                if is_new:
                    ask(workers, "forget")
                if row.n >= LARGE:
                    cells = measure(workers[:2], row, min(options.rounds, LARGE_ROUNDS))
                else:
                    cells = measure(workers, row, options.rounds)
            except OSError as error:
                problems.append(f"{row.case} has failed at n = {row.n}, and was dropped: {error}")
                rows = [it for it in rows if it.case != row.case]
                while workers:
                    workers.pop().stop()
                continue
            condition = f"{row.condition:.0e}" if row.case in SOLVERS else ""
            print(f"| `{row.case}` | {row.n:,} | {condition} | {' | '.join(cells)} |", flush=True)
    finally:
        for worker in (worker for team in teams.values() for worker in team):
            worker.stop()
    if rows:
        problems.append(f"there was no time for {len(rows)} rows")
    print(f"\nIt took {time.monotonic() - start:.0f} s.")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
