#!/usr/bin/env python3
"""Shows that the random programs notice a missing wait or check.

Breaks one rule at a time in a copy of the repository, and runs the quick batches on it.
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
# Each is a test target and a filter. The suite's tests set up what the programs seldom come to.
BATCHES = [
    ("simulation", "random::quick_batch_in_checking_mode"),
    ("suite", "allocator::fragmentation::a_part_of_a_dropped_buffer"),
    ("suite", "allocator::fragmentation::pages_go_back_only"),
    ("suite", "indirect::"),
    ("suite", "allocator::pools::"),
    ("suite", "allocator::captures::"),
    ("suite", "parallel_graphs::"),
    ("simulation", "random::quick_batch_on_the_default_backend"),
]


@dataclass(frozen=True)
class Edit:
    """Replaces `old`, which occurs exactly once in the file at `path`."""

    path: str
    old: str
    new: str


HISTORY = "src/order/history.rs"


def skip_conflict(reason: str) -> list[Edit]:
    old = "wait(point, reason);"
    return [Edit(HISTORY, old, f'if reason != "{reason}" {{ {old} }}')]


MUTANTS: dict[str, list[Edit]] = {
    "no wait for a read after a write": skip_conflict("read after write"),
    "no wait for a write after a read": skip_conflict("write after read"),
    "no wait for a write after a write": skip_conflict("write after write"),
    "a repeated operation is not entered": [Edit(HISTORY, "|last| last.count = count", "|_| {}")],
    "a repeated use is not entered": [Edit(HISTORY, "=> last.count = count,", "=> {}")],
    "another stream's use counts as repeated": [
        Edit(HISTORY, "(last.is_on(timeline) && self", "(self"),
    ],
    "a repeated write overtakes a read": [
        Edit(HISTORY, "(_, [read]) if read.is_on(timeline)", "(_, [_])")
    ],
    "no wait for a disjoint write": [Edit(HISTORY, "if !disjoint.is_empty() &&", "if false &&")],
    "a buffer's next owner overtakes a disjoint write": [
        Edit(HISTORY, "uses.disjoint.pop().or(uses.write.take())", "uses.write.take()"),
    ],
    "a set forgets its members' past": [
        Edit("src/memory/buffer/set.rs", "history.absorb(block.history())?;", ""),
    ],
    "no wait before reusing a block": [
        Edit(HISTORY, "let is_kept = |point", "elsewhere.clear(); let is_kept = |point"),
    ],
    "no wait before another stream's memory is reused": [
        Edit(
            "src/memory/allocator/state.rs",
            "keep_latest(&mut uses);",
            "uses.retain(|point| point.timeline.id == freed.home); keep_latest(&mut uses);",
        ),
    ],
    "a free range forgets its history": [
        Edit(
            "src/memory/allocator/cache.rs",
            "let history = History::after(last_use)",
            "let history = History::after(last_use.and(None))",
        ),
    ],
    "a refilled block forgets its memory's history": [
        Edit(
            "src/memory/allocator/cache.rs",
            ".history = History::after(last_use)",
            ".history = History::after(last_use.and(None))",
        ),
    ],
    "a page goes back before its history has passed": [
        Edit("src/memory/allocator/state.rs", "last.reaches(&run)", "last.reaches(&(0..0))"),
    ],
    "a pool's replays are not ordered": [
        Edit("src/memory/capture/mod.rs", "capture.adopt(&Access::exclusive(pool), &[])?;", ""),
    ],
    "what outlives a capture stays shared": [
        Edit("src/memory/capture/layout.rs", "area.separate(&runs)", "area.separate(&runs[..0])"),
    ],
    "a branch reuses another's temporary without a wait": [
        Edit("src/order/used.rs", "self.shadow.history.add_reads(earlier);", ""),
    ],
    "a sleep loses what only a graph holds": [
        Edit("src/device/sleep.rs", "tag.is_orphan()", "tag.is_orphan() && false"),
    ],
    "no wait before reusing a pinned slot": [
        Edit("src/memory/pinned/arena.rs", ".push(uses,", ".push(Default::default(),"),
    ],
    "no wait around a replay": [
        Edit("src/graph/mod.rs", ".chain(captured.accesses())", ".chain(None)"),
    ],
    "the host overtakes a capture": [
        Edit("src/order/uncaptured.rs", "|call| check(access, call)", "|_| Ok(None)"),
    ],
    "an outside stream overtakes a capture": [
        Edit(
            "src/order/target.rs", "uncaptured::check_work(accesses)", "uncaptured::check_work(&[])"
        ),
    ],
    "a capture ignores earlier outside work": [
        Edit("src/order/capture.rs", "self.check_uncaptured(access)?;", ""),
    ],
    "a matrix's gaps count as written": [
        Edit("src/memory/buffer/block.rs", " && !self.has_gaps", ""),
    ],
    "a replay needs no zeros": [
        Edit("src/order/captured.rs", "{ OldValues::Needed }", "{ OldValues::Replaced }"),
    ],
    "a replay destroys an upload": [
        Edit("src/order/zeroing.rs", "&& !access.bytes.is_empty()", "&& false"),
    ],
    "a full queue keeps its buffers locked": [
        Edit(
            "src/order/submit.rs",
            "let result = work(",
            "let _held: Vec<_> = distinct(accesses).map(|(r, _)| r.history.lock()).collect();"
            "let result = work(",
        ),
    ],
}


def run_batch(copy: Path) -> tuple[str, str]:
    """Gives "passed", "caught" or "broken", and the line of output that says why."""
    env = {**os.environ, "CARGO_TARGET_DIR": str(copy / "target"), "CARGO_PROFILE_DEV_DEBUG": "0"}
    for target, batch in BATCHES:
        command = ["cargo", "test", "--test", target, "--", batch, "--nocapture"]
        done = subprocess.run(
            command, cwd=copy, env=env, capture_output=True, text=True, check=False
        )
        if failure := re.search(
            r"^(seed \d+ fails: |expected only |assertion `left|.*use after free: ).*",
            done.stderr,
            re.MULTILINE,
        ):
            return "caught", failure[0]
        if done.returncode != 0 or "ok. 0 passed" in done.stdout:
            return "broken", (done.stdout + done.stderr)[-2000:]
    return "passed", ""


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
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", "target"))
        outcome, detail = run_batch(copy)
        if outcome != "passed":
            print(f"the batch fails without a mutant: {detail}")
            return 1
        caught = 0
        for name in names:
            outcome, detail = try_mutant(copy, MUTANTS[name])
            print(f"{outcome:8} {name:42} {detail}", flush=True)
            caught += outcome == "caught"
    print(f"{caught} of {len(names)} mutants caught")
    return int(caught < len(names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
