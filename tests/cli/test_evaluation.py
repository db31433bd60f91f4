import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from repairgym.cli.evaluation import task_source

import leftovers
from projects import BUGGY, FIXED, cli, diff, eventually

CALC = "calc/__init__.py"
RIGHT, WRONG = diff({CALC: FIXED}), diff({CALC: BUGGY.replace("a - b", "a * b")})
PATCHES = [RIGHT, WRONG, "junk", RIGHT, WRONG, None]
SLEEP = f"777.{os.getpid()}"
HANG = diff({CALC: f"import os; os.system('sleep {SLEEP}')\n"})
# The real command. It notes each verdict, and can hold some tasks in their sandboxes for a signal to find.
WATCHED = """
import sys
from repairgym.cli.main import main
from repairgym.harness.grading.grader import Grader
from repairgym.store.scratch import Scratch
notes, held, hang = (sys.argv.pop(1) for _ in range(3))
real = Grader.grade
def grade(self, prepared, patch):
    name = prepared.task.instance_id
    verdict = real(self, prepared, hang if name in held.split() else patch)
    with open(notes, "a") as file:
        file.write(name + "\\n")
    return verdict
Grader.grade = grade
print(Scratch.current().owned, flush=True)
main()
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(autouse=True)
def files(toy_task, toy_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = toy_task.model_dump(mode="json")
    write_rows(tmp_path / "tasks.jsonl", [row | {"instance_id": f"calc-{n}"} for n in range(7)])
    rows = [
        {"instance_id": f"calc-{n}", "model_name_or_path": "org/m", "model_patch": patch}
        for n, patch in enumerate(PATCHES)
    ]
    write_rows(tmp_path / "predictions.jsonl", rows)


@contextmanager
def watched(*options, held="", notes="notes"):
    arguments = ["eval", "tasks.jsonl", "--predictions", "predictions.jsonl", "--workers", "2", *options]
    command = [sys.executable, "-c", WATCHED, notes, held, HANG, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.owned = process.stdout.readline().strip()
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    said = process.communicate()[1]
    assert (process.returncode, "Traceback" in said) == (status, False), said
    return said


def sleepers():
    return leftovers.processes_with(f"sleep\0{SLEEP}")


def left_by(process):
    return sleepers() + leftovers.left_by(process.owned)


def notes():
    return sorted(Path("notes").read_text().split())


def test_killed_halfway_and_run_again_gives_the_same_report(backend, tmp_path):
    with watched("--out", "out", "--backend", backend, held="calc-3 calc-4") as first:
        eventually(lambda: len(sleepers()) == 2)
        first.kill()
    eventually(lambda: not left_by(first))
    assert notes() == ["calc-0", "calc-1", "calc-2"]
    assert read(tmp_path / "out/report.json")["partial"]

    with watched("--out", "out", "--backend", backend) as second:
        assert "3 of 6 predictions already have a verdict" in finish(second)
    assert notes() == [f"calc-{n}" for n in range(5)]
    assert left_by(second) == []
    assert not Path(first.owned).exists()

    cli("eval", "tasks.jsonl", "--predictions", "predictions.jsonl", "--out", "whole")
    for name in ("report.json", "verdicts.jsonl"):
        assert (tmp_path / "out" / name).read_text() == (tmp_path / "whole" / name).read_text()
    assert read(tmp_path / "out/report.json")["resolved_ids"] == ["calc-0", "calc-3"]


@pytest.mark.parametrize(("backend", "number"), [("native", signal.SIGINT), ("docker", signal.SIGTERM)])
def test_a_signal_keeps_finished_work_and_records_no_killed_sandbox(backend, number, tmp_path):
    with watched("--out", "out", "--backend", backend, held="calc-1 calc-3") as process:
        eventually(lambda: len(sleepers()) == 2)
        process.send_signal(number)
        process.send_signal(signal.SIGTERM)
        assert "same command again to resume" in finish(process, 130)
    assert left_by(process) == []
    report = read(tmp_path / "out/report.json")
    assert (report["partial"], report["outcomes"]) == (True, {"patch_failed": 1, "pending": 4, "resolved": 1})
    assert len(list(tmp_path.glob("out/repairgym-state/**/verdict.json"))) == 2


@pytest.mark.thorough
def test_a_signal_that_reaches_the_tests_long_before_the_command_leaves_no_verdict(tmp_path):
    with watched("--out", "out", "--backend", "native", "--ids", "calc-0", held="calc-0") as process:
        eventually(sleepers)
        first = sleepers()
        for each in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                each.terminate()
        eventually(lambda: process.poll() is not None or sleepers() not in (first, []))
        process.terminate()
        finish(process, 130)
    assert read(tmp_path / "out/report.json")["outcomes"] == {"pending": 1}


def test_processes_that_share_a_folder_grade_each_patch_once(tmp_path):
    with watched("--out", "out") as first, watched("--out", "out") as second:
        finish(first), finish(second)
    assert notes() == [f"calc-{n}" for n in range(5)]
    report = read(tmp_path / "out/report.json")
    assert (report["partial"], report["resolved_ids"]) == (False, ["calc-0", "calc-3"])


def test_an_official_command_line_writes_the_official_files(tmp_path):
    line = """-d tasks.jsonl -s test -p predictions.jsonl -i calc-0 calc-2 calc-6 --max_workers 1 -id try
        -t 2000 --report_dir reports --cache_level env --open_file_limit=99 --modal false"""
    done = cli("eval", *line.split())
    report = read(tmp_path / "reports/org__m.try.json")
    assert (report["total_instances"], report["resolved_ids"]) == (3, ["calc-0"])
    assert (report["limits"]["test_timeout"], report["limits"]["grading_timeout"]) == (2000, 2000)
    assert read(tmp_path / "logs/run_evaluation/try/org__m/calc-0/report.json")["calc-0"]["resolved"]
    assert "--cache_level is ignored" in done.stderr
    assert "[2/2: 1 resolved, 0 errors] calc-2: patch_failed. The text holds no diff." in done.stderr
    assert "strict rules: 1 of all 3 tasks, or 33.3%." in done.stderr
    assert "no prediction, which count as failed there: 1." in done.stderr
    assert "count as unresolved: 1 patch_failed." in done.stderr
    assert "example/calc 3 2 1 1 0 0 50.0% (9.5% to 90.5%)" in " ".join(done.stdout.split())


def test_shards_of_several_samples_merge_and_an_error_gives_status_1(tmp_path):
    rows = [json.loads(line) for line in (tmp_path / "tasks.jsonl").read_text().splitlines()]
    write_rows(tmp_path / "tasks.jsonl", [rows[2], rows[5] | {"FAIL_TO_PASS": [], "repo": "\x1b[2J"}])
    write_rows(tmp_path / "more.jsonl", [{"instance_id": f"calc-{n}", "model_patch": RIGHT} for n in (2, 5)])
    for index in (0, 1):
        given = ["-p", "predictions.jsonl", "-p", "more.jsonl", "--shard", f"{index}/2", "--out", str(index)]
        assert "repairgym merge" in cli("eval", "tasks.jsonl", *given, status=index).stderr
    done = cli("merge", "0", "1", "--out", "all", status=1)
    assert "2 1 100.0%" in " ".join(done.stdout.split())
    assert "\x1b" not in done.stdout
    assert "not the model's failures" in done.stderr
    assert not read(tmp_path / "all/report.json")["partial"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-p gold --out out", "No tasks are named"),
        ("tasks.jsonl -p gold", "--out DIR, or --run_id"),
        ("tasks.jsonl -d tasks.jsonl -p gold -id x", "not both"),
        ("tasks.jsonl -p gold -p predictions.jsonl -id x", "cannot join"),
        ("tasks.jsonl -p gold -id x --modal True", "--modal is not supported"),
    ],
)
def test_bad_flags_get_their_cause_and_status_2(arguments, message):
    assert message in cli("eval", *arguments.split(), status=2).stderr
    assert sorted(os.listdir()) == ["predictions.jsonl", "tasks.jsonl"]


def test_dataset_names_mean_what_they_do_to_the_official_harness(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/dev.parquet").touch()
    assert task_source("SWE-bench/SWE-bench_Verified", "test") == ("hf:SWE-bench/SWE-bench_Verified", "test")
    assert task_source("Lite", None) == ("hf:SWE-bench/SWE-bench_Lite", None)
    assert task_source("set", "dev") == ("set/dev.parquet", None)
    assert task_source("data/absent.jsonl", "test") == ("data/absent.jsonl", None)
