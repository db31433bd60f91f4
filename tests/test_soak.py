"""The soak passes, and its checks can fail."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.soak import plans, subjects
from benchmarks.soak.__main__ import report_on
from benchmarks.soak.checking import Findings, check_run
from benchmarks.soak.leftovers import leftovers
from benchmarks.soak.phases import PHASES, PhaseResult, split
from benchmarks.soak.runners import row_digest
from benchmarks.soak.site import Site
from repairgym import rollout

SAMPLES = 3


@pytest.mark.parametrize(
    ("episodes", "phases"), [(40, ["native"]), pytest.param(500, list(PHASES), marks=pytest.mark.thorough)]
)
def test_a_small_soak_passes(tmp_path, episodes, phases):
    command = [sys.executable, "-m", "benchmarks.soak", f"--episodes={episodes}", "--only", *phases]
    done = subprocess.run(
        [*command, "--out", tmp_path / "soak.json"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "soak.json").read_text())
    assert report["episodes"] == episodes
    assert report["test runs"] > episodes / 2
    assert {"resolved", "unresolved", "empty_patch"} <= report["outcomes"].keys()


def test_the_phases_share_all_the_episodes():
    assert [sum(split(episodes, PHASES).values()) for episodes in (501, 10_000)] == [501, 10_000]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    task, _, before = subjects.build("shell", folder)
    task = task.model_copy(update={"instance_id": "shell.0.checked"})
    rollout(task, plans.act, samples=SAMPLES, out=folder / "run", max_steps=plans.MAX_STEPS, workers=1)
    return task.instance_id, before, (folder / "run/episodes.jsonl").read_bytes().splitlines(keepends=True)


def with_first(**changes):
    return lambda lines: [json.dumps(json.loads(lines[0]) | changes).encode() + b"\n", *lines[1:]]


def after_error(cause):
    return lambda lines: [with_first(outcome="error", reward=None, error=cause)(lines)[0], *lines]


@pytest.mark.parametrize(
    ("damage", "faults"),
    [
        (list, set()),
        (after_error("SandboxError: lost"), set()),
        (after_error("KeyError: 0"), {"unexplained errors"}),
        (with_first(outcome="patch_failed"), {"wrong verdicts", "vanished or changed"}),
        (
            with_first(patch="--- /dev/null\n+++ b/x\n@@ -0,0 +1 @@\n+x\n"),
            {"wrong patches", "vanished or changed"},
        ),
        (with_first(reason="Rewritten."), {"vanished or changed"}),
        (lambda lines: lines[1:], {"lost", "vanished or changed"}),
        (lambda lines: [*lines, lines[0]], {"doubled"}),
    ],
)
def test_damage_to_a_run_is_found(played, tmp_path, damage, faults):
    instance_id, before, lines = played
    (tmp_path / "episodes.jsonl").write_bytes(b"".join(damage(lines)))
    runner = SimpleNamespace(instance_id=instance_id, samples=SAMPLES, run=tmp_path)
    runner.reported = {sample: json.loads(line)["outcome"] for sample, line in enumerate(lines)}
    runner.seen = dict(enumerate(map(row_digest, lines)))
    check_run(runner, before, findings := Findings())
    assert {kind for kind, found in findings.faults.items() if found} == faults


def test_leftovers_are_found(tmp_path):
    planted = {
        "scratch": ["scratch/v1/processes/0123"],
        "temporary files": ["home/store-v1/partial/0.partial", "runs/a/.0.partial", "tmp/x"],
    }
    for path in [*planted["scratch"], *planted["temporary files"], "runs/a/run.json"]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        found = leftovers(Site(tmp_path, tmp_path), [], None, timeout=0)
    assert any(f"pid={process.pid}," in each for each in found["processes"])
    assert {kind: found[kind] for kind in planted} == {
        kind: [str(tmp_path / path) for path in paths] for kind, paths in planted.items()
    }


def test_a_soak_fails_on_a_fault_and_on_a_strike_that_never_hit():
    def passes(strikes, **faults):
        result = PhaseResult(Findings(faults), Counter(strikes), {"reported while both runners ran": 1})
        return report_on({"ray": result}, seed=0)["passed"]

    every_kind = list(PHASES["ray"].every)
    assert [passes(every_kind), passes(every_kind[1:]), passes(every_kind, lost=["one"])] == [
        True,
        False,
        False,
    ]
