#!/usr/bin/env python3
"""Trains one transformer on stock Burn and on the manager, and prints our figures over stock's.

`build` puts both programs into the folder. It needs Rust, and the internet, from which stock CubeCL
downloads LLVM. `run` needs that folder, an NVIDIA GPU and CUDA's headers, and passes further
arguments to both programs.
"""

import argparse
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
TARGET = HERE.parents[2] / "target/cubecl"
SIZES = {"--width": "2048", "--heads": "16", "--layers": "1", "--batch": "16", "--tokens": "512"}
LINE = re.compile(r"(.*): loss from \S+ to (\S+), (\S+) ms a step, (\d+) MiB reserved")


@dataclass(frozen=True)
class Training:
    linear: str
    loss: float
    milliseconds: float
    mebibytes: int


def build(folder: Path, is_cpp: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cargo: list[str | Path] = ["cargo", "build", "--release", "--target-dir", TARGET]
    subprocess.check_call([*cargo, "--locked", "--example=transformer"], cwd=HERE)
    shutil.copy(TARGET / "release/examples/transformer", folder)
    # So both have the same version of each crate that they share.
    shutil.copy(HERE.parent / "Cargo.lock", HERE / "stock")
    features = ["--features=cpp"] if is_cpp else []
    subprocess.check_call([*cargo, *features], cwd=HERE / "stock")
    shutil.copy(TARGET / "release/stock", folder)


def train(program: Path, arguments: list[str]) -> list[Training]:
    printed = subprocess.check_output([program, *arguments], text=True)
    rows = LINE.findall(printed)
    if not rows:
        raise ChildProcessError(f"{program} printed no result: {printed}")
    return [Training(name, float(loss), float(time), int(size)) for name, loss, time, size in rows]


def run(folder: Path, arguments: list[str]) -> None:
    sizes = [f"{name}={value}" for name, value in SIZES.items()]
    print("| Type | Runtime | Layer | Last loss | ms a step | MiB | Speed | Memory |")
    print("|---|---|---|---|---|---|---|---|")
    for element, flags in [("f32", []), ("bf16", ["--bf16"])]:
        stock = train(folder / "stock", [*sizes, *flags, *arguments])
        ours = train(folder / "transformer", [*sizes, *flags, *arguments])
        for runtime, trainings in [("stock", stock), ("the manager", ours)]:
            for each in trainings:
                speed = stock[0].milliseconds / each.milliseconds
                memory = each.mebibytes / stock[0].mebibytes
                cells = [element, runtime, each.linear, each.loss, each.milliseconds]
                cells += [each.mebibytes, f"{speed:.2f}×", f"{memory:.2f}×"]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpp", action="store_true", help="build stock with NVRTC as its compiler")
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="such as --layers 4")
    options = parser.parse_args()
    try:
        if options.action == "build":
            build(options.folder.resolve(), options.cpp)
        else:
            run(options.folder.resolve(), options.arguments)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"against_stock: {error}")


if __name__ == "__main__":
    main()
