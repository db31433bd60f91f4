"""A run folder against the plans. Rows are read as plain JSON, and it is git that applies the patches."""

import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.soak.moves import EXECUTABLE, REGULAR, SYMLINK
from benchmarks.soak.plans import plan_for
from benchmarks.soak.runners import row_digest

FAULTS = ("wrong verdicts", "wrong patches", "lost", "doubled", "vanished or changed", "unexplained errors")


@dataclass
class Findings:
    faults: dict[str, list[str]] = field(default_factory=lambda: {kind: [] for kind in FAULTS})
    outcomes: Counter = field(default_factory=Counter)
    endings: Counter = field(default_factory=Counter)
    patches: set[int] = field(default_factory=set)
    """A hash of each."""
    steps: int = 0
    retries: int = 0
    """Further attempts within one command."""
    errors: int = 0
    """Episodes that were recorded without a verdict, and played again by a later command."""


def patched(before, patch):
    """The files that git makes of `before` with `patch`, or None if it does not apply."""
    if not patch:
        return before
    folder = Path(tempfile.mkdtemp())
    try:
        for path, (_, data) in before.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
        env = {"PATH": os.environ["PATH"], "GIT_DIR": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        data = patch.encode(errors="surrogateescape")
        done = subprocess.run(["git", "apply"], input=data, cwd=folder, env=env, capture_output=True)
        return None if done.returncode else dict(_files_in(folder))
    finally:
        shutil.rmtree(folder)


def _files_in(folder, prefix=""):
    for entry in list(os.scandir(folder)):
        if entry.is_symlink():
            yield prefix + entry.name, (SYMLINK, os.fsencode(os.readlink(entry)))
        elif entry.is_dir():
            yield from _files_in(entry, f"{prefix}{entry.name}/")
        else:
            kind = EXECUTABLE if entry.stat().st_mode & 0o100 else REGULAR
            yield prefix + entry.name, (kind, Path(entry).read_bytes())


def check_run(runner, before, findings):
    """Add what the runner's folder holds to `findings`."""
    outcomes, digests = {}, {}

    def fault(kind, sample, detail=""):
        findings.faults[kind].append(f"{runner.instance_id}, sample {sample}{detail and ': '}{detail}")

    for line, row in _rows(runner.run / "episodes.jsonl"):
        sample = row["sample"]
        findings.retries += row["attempts"] - 1
        if sample in outcomes or sample not in range(runner.samples):
            fault("doubled", sample)
        elif row["outcome"] == "error":
            findings.errors += 1
            if row["reward"] is not None or not row["error"].startswith(("SandboxError", "StoreDamaged")):
                fault("unexplained errors", sample, row["error"])
        else:
            outcomes[sample], digests[sample] = row["outcome"], row_digest(line)
            plan = plan_for(runner.instance_id, sample)
            wanted = (plan.outcome, plan.outcome == "resolved", plan.stop_reason, len(plan.moves))
            found = (row["outcome"], row["reward"] > 0.5, row["stop_reason"], len(row["turns"]))
            if found != wanted:
                fault("wrong verdicts", sample, f"{plan.ending} must give {wanted}, not {found}")
            if patched(before, row["patch"]) != plan.files(before):
                fault("wrong patches", sample)
            findings.outcomes[row["outcome"]] += 1
            findings.endings[plan.ending] += 1
            findings.patches.add(hash(row["patch"]))
            findings.steps += len(row["turns"])
    for sample in range(runner.samples):
        if sample not in outcomes:
            fault("lost", sample)
        claims = ((runner.reported, outcomes), (runner.seen, digests))
        if any(sample in claimed and claimed[sample] != kept.get(sample) for claimed, kept in claims):
            fault("vanished or changed", sample)


def _rows(path):
    if path.exists():
        with path.open("rb") as file:
            yield from ((line, json.loads(line)) for line in file if line.endswith(b"\n"))
