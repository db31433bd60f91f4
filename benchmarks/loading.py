"""The memory that it takes to load a large task set and start an episode on one of its tasks."""

import gzip
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym

import repairgym
from benchmarks.scale import kilobytes, sandbox_processes
from repairgym.harness.prepare import prepare

ROW_CHARACTERS = 25_000
"""Somewhat more than the mean row of SWE-bench Verified."""


def _rows(task, count):
    """The task under many names, each filled up with another stretch of its repository's code."""
    row = task.model_dump(mode="json", exclude_none=True)
    code = b"".join(blob.data for _, blob in sorted(prepare(task).baseline.items())).decode("ascii", "ignore")
    filling = max(ROW_CHARACTERS - len(json.dumps(row)), 1000)
    for number in range(count):
        start = number * 7 % (len(code) - filling)
        yield row | {"instance_id": f"task-{number}", "hints_text": code[start : start + filling]}


def _write(path, rows):
    if path.suffix == ".parquet":
        import pyarrow.parquet

        groups = iter(lambda: list(itertools.islice(rows, 10_000)), [])
        first = pyarrow.Table.from_pylist(next(groups))
        with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
            for table in itertools.chain([first], map(pyarrow.Table.from_pylist, groups)):
                writer.write_table(table)
        return
    opening, between, closing = ("[", ", ", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        for number, row in enumerate(rows):
            file.write((between if number else opening) + json.dumps(row))
        file.write(closing)


def _play(path):
    started = time.perf_counter()
    tasks = repairgym.load_tasks(path)
    seconds = time.perf_counter() - started
    with gym.make("repairgym/Repair-v0", tasks=tasks, backend="native") as env:
        env.reset(options={"instance_id": tasks[-1].instance_id})
        assert "hello" in env.step({"name": "bash", "arguments": {"command": "echo hello"}})[0]
        sandbox = sum(kilobytes(f"/proc/{pid}/smaps_rollup", "Pss") for pid in sandbox_processes())
        peak = kilobytes("/proc/self/status", "VmHWM") + sandbox
    return {"tasks": len(tasks), "peak_mb": peak * 1024 / 1e6, "load_seconds": seconds}


def loading(task, count=50_000):
    """Each file is loaded by a process of its own, whose peak counts together with its sandboxes."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("jsonl", "jsonl.gz", "json", "parquet"):
            path = Path(folder, f"tasks.{kind}")
            _write(path, _rows(task, count))
            output = subprocess.check_output([sys.executable, "-m", "benchmarks.loading", path])
            results[kind] = json.loads(output) | {"file_mb": path.stat().st_size / 1e6}
            path.unlink()
    return results


MEASURES = (loading,)

if __name__ == "__main__":
    print(json.dumps(_play(sys.argv[1])))
