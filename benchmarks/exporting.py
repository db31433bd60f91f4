"""The memory that it takes to export a large run."""

import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import repairgym
from benchmarks.scale import kilobytes
from repairgym.datasets.runs import EPISODES, resume_rollout
from repairgym.envs.toolset import make_toolset
from repairgym.harness.prepare import prepare
from repairgym.trajectory import TokenSequence, Trajectory, Turn

TURNS, OBSERVATION_CHARACTERS, REPLY_CHARACTERS = 20, 1600, 400
TOKENS, ONE_WITH_TOKENS_IN = 12_000, 50
"""Token ids for every episode would take 20 GB more. Those that have them fill many row groups."""
SAMPLES, REPOSITORIES, SHAPES = 8, 200, 250
CASES = (("messages", "parquet"), ("tokens", "parquet"))
"""The two that hold most: Parquet buffers a row group, where JSON Lines holds one row."""


def _episode(task, code, number):
    draw, toolset = random.Random(number), make_toolset("default")

    def text(length):
        start = draw.randrange(len(code) - length)
        return code[start : start + length]

    messages = [
        {"role": "system", "content": toolset.system_prompt},
        {"role": "user", "content": task.problem_statement},
    ]
    for _ in range(TURNS):
        messages.append({"role": "assistant", "content": text(REPLY_CHARACTERS)})
        messages.append({"role": "user", "content": text(OBSERVATION_CHARACTERS)})
    tokens = []
    if number % ONE_WITH_TOKENS_IN == 0:
        mask = [int(at % 600 >= 480) for at in range(TOKENS)]
        ids, logprobs = draw.choices(range(150_000), k=TOKENS), [x * -draw.random() for x in mask]
        tokens = [TokenSequence(ids=ids, loss_mask=mask, logprobs=logprobs)]
    return Trajectory(
        instance_id="",
        policy="model",
        outcome="resolved" if number % 2 else "unresolved",
        reward=number % 2,
        patch=task.patch,
        messages=messages,
        turns=[Turn(calls=[{"name": "bash", "arguments": {"command": text(80)}}]) for _ in range(TURNS)],
        tools=toolset.schemas,
        tokens=tokens,
    )


def _write_run(folder, task, count):
    """Stretches of the task's code as episodes of many tasks. No two of one task are alike."""
    code = b"".join(blob.data for _, blob in sorted(prepare(task).baseline.items())).decode("ascii", "ignore")
    named = {"instance_id", "repo", "sample"}
    shapes = [_episode(task, code, number).model_dump_json(exclude=named) for number in range(SHAPES)]
    tasks = [
        task.model_copy(
            update={"instance_id": f"task-{number}", "repo": f"owner/name{number % REPOSITORIES}"}
        )
        for number in range(-(-count // SAMPLES))
    ]
    folder.mkdir()
    resume_rollout(folder, {"tasks": {each.instance_id: "" for each in tasks}}, tasks, may_change=())
    with open(folder / EPISODES, "w", encoding="utf-8") as file:
        for number in range(count):
            of = tasks[number // SAMPLES]
            names = json.dumps({"instance_id": of.instance_id, "repo": of.repo, "sample": number % SAMPLES})
            file.write(f"{names[:-1]},{shapes[number % SHAPES][1:]}\n")


def _export(run, format, out):
    started = time.process_time()
    options = {"drop_duplicates": True, "test_fraction": 0.2, "exclude": "starter"}
    report = repairgym.export(run, format=format, out=out, **options)
    return {
        "rows": sum(report.rows.values()),
        "peak_mb": kilobytes("/proc/self/status", "VmHWM") * 1024 / 1e6,
        "cpu_seconds": time.process_time() - started,
        "file_mb": sum(path.stat().st_size for path in report.files.values()) / 1e6,
    }


def exporting(task, count=100_000, cases=CASES):
    """Each export is a process of its own, with duplicates removed, a benchmark excluded and a split."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        run = Path(folder, "run")
        _write_run(run, task, count)

        def measure(case):
            out = Path(folder, ".".join(case))
            command = [sys.executable, "-m", "benchmarks.exporting", run, case[0], out]
            return out.name, json.loads(subprocess.check_output(command))

        sizes = {"episodes": count, "run_mb": (run / EPISODES).stat().st_size / 1e6}
        return sizes | dict(threads.map(measure, cases))


MEASURES = (exporting,)

if __name__ == "__main__":
    print(json.dumps(_export(*sys.argv[1:])))
