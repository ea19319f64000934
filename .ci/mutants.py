#!/usr/bin/env python3
"""Shows that the random programs notice a missing wait.

Removes each kind of wait in turn from a copy of the repository, and runs the quick batch on it.
Exits non-zero if a mutant survives, does not build, or no longer applies. Arguments choose mutants
by a part of their names.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CARGO_TEST = ["cargo", "test", "--test", "simulation"]
BATCH = "random::quick_batch_in_checking_mode"


@dataclass(frozen=True)
class Edit:
    """Replaces `old`, which occurs exactly once in the file at `path`."""

    path: str
    old: str
    new: str


def skip_conflict(reason: str) -> list[Edit]:
    old = "wait(point, reason);"
    return [Edit("src/order/history.rs", old, f'if reason != "{reason}" {{ {old} }}')]


MUTANTS: dict[str, list[Edit]] = {
    "read after write": skip_conflict("read after write"),
    "write after read": skip_conflict("write after read"),
    "write after write": skip_conflict("write after write"),
    "before reusing a block": [
        Edit(
            "src/order/history.rs",
            "impl History {",
            "impl History { pub(crate) fn clear(&self) { *self.uses.lock() = Uses::default(); }",
        ),
        Edit(
            "src/memory/allocator/cache.rs",
            'self.timeline.sequence(Operation::named(&"reuse"), &mut [Access::new(&block, true)])?;',
            "block.history.clear();",
        ),
    ],
    "before reusing a pinned slot": [
        Edit("src/memory/pinned/arena.rs", "match pending.is_empty() {", "match true {"),
    ],
    "around a replay": [
        Edit("src/graph/mod.rs", ".chain(held)", ".chain(held.take(0))"),
    ],
}


def run_batch(copy: Path) -> tuple[str, str]:
    """Gives "passed", "caught" or "broken", and the line of output that says why."""
    env = {**os.environ, "CARGO_TARGET_DIR": str(copy / "target"), "CARGO_PROFILE_DEV_DEBUG": "0"}
    command = [*CARGO_TEST, "--", "--exact", BATCH, "--nocapture"]
    done = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True, check=False)
    if failure := re.search(r"^seed \d+ fails: .*", done.stderr, re.MULTILINE):
        return "caught", failure[0]
    if done.returncode == 0 and "1 passed" in done.stdout:
        return "passed", ""
    return "broken", (done.stdout + done.stderr)[-2000:]


def try_mutant(copy: Path, edits: list[Edit]) -> tuple[str, str]:
    originals = {edit.path: (copy / edit.path).read_text() for edit in edits}
    try:
        for edit in edits:
            text = (copy / edit.path).read_text()
            if (count := text.count(edit.old)) != 1:
                return "stale", f"{edit.path} has {count} of {edit.old!r}"
            (copy / edit.path).write_text(text.replace(edit.old, edit.new))
        outcome, detail = run_batch(copy)
        return "survived" if outcome == "passed" else outcome, detail
    finally:
        for path, text in originals.items():
            (copy / path).write_text(text)


def main(filters: list[str]) -> int:
    names = [name for name in MUTANTS if not filters or any(part in name for part in filters)]
    if not names:
        print(f"no such mutant; there are: {', '.join(MUTANTS)}")
        return 2
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory) / "repository"
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", "target", "shared"))
        outcome, detail = run_batch(copy)
        if outcome != "passed":
            print(f"the batch fails without a mutant: {detail}")
            return 1
        caught = 0
        for name in names:
            outcome, detail = try_mutant(copy, MUTANTS[name])
            print(f"{outcome:8} no wait {name:28} {detail}", flush=True)
            caught += outcome == "caught"
    print(f"{caught} of {len(names)} mutants caught")
    return int(caught < len(names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
