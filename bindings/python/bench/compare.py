"""Runs `workloads.py` with and without this package, and compares their speed and their memory."""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODELS = ["train", "generate", "resnet"]
EVERY = [f"{model} {kind}" for kind in ("fp32 full", "bf16 full", "fp32 small") for model in MODELS]
# The options of Python, and PYTORCH_ALLOC_CONF.
CONTENDERS = {
    "default": ([], "expandable_segments:False"),
    "expandable": ([], "expandable_segments:True"),
    "ours": (["-m", "gpu_device_manager"], ""),
    "our-memory": (["-m", "gpu_device_manager", "--no-products"], ""),
    "our-products": (["-m", "gpu_device_manager", "--no-memory"], "expandable_segments:False"),
}
# The first steps load kernels, and in the next the allocators settle.
WARM_UP_STEPS = 4


class Worker:
    """A process that runs one step of a workload at a time."""

    def __init__(self, contender: str, workload: str) -> None:
        options, allocator = CONTENDERS[contender]
        self._process = subprocess.Popen(
            [sys.executable, *options, Path(__file__).with_name("workloads.py"), *workload.split()],
            env=os.environ | {"PYTORCH_ALLOC_CONF": allocator},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        self.reports: list[dict[str, float]] = []

    def step(self) -> None:
        assert self._process.stdin and self._process.stdout
        print(file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            sys.exit("a workload has failed")
        self.reports.append(json.loads(line))

    def warm_up(self) -> None:
        for _ in range(WARM_UP_STEPS):
            self.step()
        self.reports.clear()

    def milliseconds(self) -> float:
        return 1e3 * statistics.median(report["seconds"] for report in self.reports)

    def close(self) -> None:
        self._process.communicate()


def take_turns(workers: list[Worker], seconds: float) -> None:
    """One runs at a time, in an order that changes, so that all meet the same noise."""
    end, rng = time.monotonic() + seconds, random.Random(0)
    while time.monotonic() < end or len(workers[0].reports) < 3:
        for worker in rng.sample(workers, len(workers)):
            worker.step()


def compare(workload: str, contenders: list[str], processes: int, seconds: float) -> None:
    """A process keeps its own pace for its whole life, so each contender has several."""
    names = ["default", *contenders]
    teams = [[Worker(name, workload) for _ in range(processes)] for name in names]
    workers = [worker for team in teams for worker in team]
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(Worker.warm_up, workers))
        take_turns(workers, seconds)
        list(pool.map(Worker.close, workers))
    print(f"{workload}, {len(workers[0].reports)} steps in each process")
    default = statistics.mean(worker.milliseconds() for worker in teams[0])
    for name, team in zip(names, teams, strict=True):
        paces = [worker.milliseconds() for worker in team]
        mean = statistics.mean(paces)
        reserved, live = (
            int(max(worker.reports[-1][figure] for worker in team)) >> 20
            for figure in ("reserved", "allocated")
        )
        print(
            f"  {name:12} {default / mean:.3f}x, {mean:.2f} ms "
            f"(processes from {min(paces):.2f} to {max(paces):.2f}); "
            f"peak MiB: {reserved} reserved, {live} live",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"such as 'vit bf16 full', or by default all of {EVERY}"
    )
    parser.add_argument(
        "--contender",
        action="append",
        choices=CONTENDERS,
        help="what runs beside PyTorch's default, by default ours; 'default' shows the noise",
    )
    parser.add_argument("--processes", type=int, default=2, help="how many for each contender")
    parser.add_argument("--seconds", type=float, default=20, help="the time for each workload")
    options = parser.parse_intermixed_args()
    if options.processes < 1 or not 0 < options.seconds < math.inf:
        parser.error("--processes and --seconds must be finite and above 0")
    for workload in options.workloads or EVERY:
        compare(workload, options.contender or ["ours"], options.processes, options.seconds)


if __name__ == "__main__":
    main()
