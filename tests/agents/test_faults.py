"""Every episode makes the right edit, so any reward below that of a fix is a fault taken for a verdict."""

import json
import random
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from agents.scripted_server import DROP, ScriptedServer, call, error

from repairgym import load_run

from projects import PROGRAM, eventually, has_ended


def guests_of(runner):
    """The first process of each sandbox that this runner started."""
    found = []
    with suppress(psutil.Error):
        for child in psutil.Process(runner.pid).children(recursive=True):
            with suppress(OSError):
                status = Path(f"/proc/{child.pid}/status").read_text()
                if status.partition("NSpid:")[2].partition("\n")[0].split()[1:][-1:] == ["1"]:
                    found.append(child)
    return found


@pytest.mark.parametrize("episodes", [100, pytest.param(1000, marks=pytest.mark.thorough)])
def test_each_episode_is_recorded_once_and_no_fault_is_a_reward(toy_task, toy_image, tmp_path, episodes):
    chance, faults = random.Random(0), Counter()

    def answer(request):
        fault = chance.choices([None, 429, 503, "dropped"], [90, 4, 2, 4])[0]
        faults[fault] += 1
        if fault:
            return DROP if fault == "dropped" else error(fault, retry_after=0)
        # A patch that is new misses the cache, so that sandboxes are also killed while they grade.
        note = f"  # {time.time_ns()}" if chance.random() < 0.1 else ""
        edit = call("edit", path="calc/__init__.py", old="a - b", new=f"a + b{note}")
        return [edit, call("bash", command="sleep 0.1; cat calc/*.py"), call("submit")][request.turn]

    def lines():
        with suppress(FileNotFoundError):
            return (tmp_path / "run/episodes.jsonl").read_bytes().split(b"\n")[:-1]
        return []

    def run(until=None):
        """Kills a sandbox for every few episodes, and the runner once so many are recorded."""
        with open(tmp_path / "log", "a") as log, subprocess.Popen(command, stderr=log) as runner:
            try:
                while runner.poll() is None:
                    guests, recorded = guests_of(runner), len(lines())
                    if until and recorded >= until:
                        runner.kill()
                        faults["runner"] += 1
                        eventually(lambda left=guests: all(map(has_ended, left)))
                    elif guests and faults["sandbox"] < recorded / 4:
                        with suppress(psutil.NoSuchProcess):
                            chance.choice(guests).kill()
                            faults["sandbox"] += 1
                    time.sleep(0.05)
            finally:
                runner.kill()
        return runner.returncode

    (tmp_path / "tasks.jsonl").write_text(toy_task.model_dump_json())
    with ScriptedServer(answer, record=False) as server:
        command = [PROGRAM, "rollout", tmp_path / "tasks.jsonl", "--out", tmp_path / "run", "--workers", "16"]
        command += ["--policy", "openai:scripted", "--base-url", server.url, "--backend", "native"]
        command += ["--samples", str(episodes)]
        assert [run(episodes // 3), run(2 * episodes // 3)] == [-9, -9], (tmp_path / "log").read_text()
        assert any(run() == 0 for _ in range(5)), (tmp_path / "log").read_text()

    rows = [json.loads(line) for line in lines()]
    graded = [row for row in rows if row["outcome"] != "error"]
    print(dict(faults), "retried:", sum(x["attempts"] > 1 for x in rows), "errors:", len(rows) - len(graded))
    assert [(x["outcome"], x["reason"]) for x in graded if x["reward"] < 0.9] == []
    assert sorted(row["sample"] for row in graded) == list(range(episodes))
    assert [each.outcome for each in load_run(tmp_path / "run")] == ["resolved"] * episodes
    assert all(faults[kind] >= 2 for kind in (429, 503, "dropped", "sandbox", "runner"))
    assert any(row["attempts"] > 1 for row in rows)
