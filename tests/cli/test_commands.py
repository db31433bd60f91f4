import importlib.metadata
import json
import os
import signal
import subprocess

import pytest

import repairgym

from projects import PROGRAM, cli, eventually


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def task_file(toy_task, toy_image, tmp_path):
    row = toy_task.model_dump(mode="json")
    return write_rows(tmp_path / "tasks.jsonl", [row | {"instance_id": f"calc-{n}"} for n in range(6)])


def test_build_prints_a_line_of_json_for_each_task(task_file, toy_image):
    lines = cli("build", task_file, "--json", "--ids", "calc-1,calc-2", "--shard", "1/2").stdout.splitlines()
    assert list(map(json.loads, lines)) == [{"instance_id": "calc-2", "image": toy_image.tag}]


def test_rollout_stops_on_sigterm_resumes_and_exports(task_file, tmp_path):
    arguments = [
        "rollout",
        task_file,
        "--policy",
        "reference",
        "--samples",
        "8",
        "--workers",
        "1",
        "--out",
        tmp_path / "run",
    ]
    with subprocess.Popen([PROGRAM, *arguments], stderr=subprocess.PIPE, text=True) as first:
        eventually((tmp_path / "run/episodes.jsonl").exists)
        first.send_signal(signal.SIGTERM)
        assert first.stderr.read().endswith("run the same command again to resume.\n")
    assert first.returncode == 130
    assert len(repairgym.load_run(tmp_path / "run")) < 48
    cli(*arguments)
    cli("export", tmp_path / "run", "--out", tmp_path / "rows.jsonl")
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert len({(row["instance_id"], row["sample"]) for row in rows}) == len(rows) == 48
    assert {(row["reward"], row["is_reference"]) for row in rows} == {(1.0, True)}


def test_tasks_are_listed_and_shown_as_plain_text(tmp_path):
    row = {
        "instance_id": "[red]x[/",
        "source": "pypi:a==1",
        "problem_statement": "[/bold] :smile:\nmore",
        "extra": 1,
    }
    file = write_rows(tmp_path / "tasks.jsonl", [row])
    assert "[red]x[/   [/bold] :smile:" in cli("tasks", "list", file).stdout
    assert row.items() <= json.loads(cli("tasks", "show", file, "[red]x[/").stdout).items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build starter --ids sqlparse-0.4.4-deepcop", "sqlparse-0.4.4-deepcopy"),
        ("build {tmp}/absent.jsonl", "absent.jsonl"),
        ("build {tmp}/broken.jsonl", "broken.jsonl, line 1 (a)"),
        ("build {tmp}/nul.jsonl", "holds a NUL"),
        ("build starter --backend podman", "Use one of auto, native, docker"),
        ("build starter --shard 3", "I/N"),
        ("build starter --workers 0", "at least 1"),
        ("validate starter --timeout 0 --out {tmp}/out", "timeout is 0"),
        ("eval starter --predictions {tmp}/broken.jsonl --out {tmp}/out", "model_patch"),
        ("eval starter --predictions gold --out {tmp}/broken.jsonl", "another --out"),
        ("rollout starter --policy gpt --out {tmp}/out", "reference"),
        ("export {tmp} --out {tmp}/out", "there is no run here"),
        ("train starter --model m --method ppo --out {tmp}/out", "grpo"),
    ],
)
def test_bad_input_gets_its_cause_and_status_2(tmp_path, arguments, message):
    write_rows(tmp_path / "broken.jsonl", [{"instance_id": "a"}])
    write_rows(tmp_path / "nul.jsonl", [{"instance_id": "a", "problem_statement": "", "source": "\0"}])
    assert message in cli(*arguments.format(tmp=tmp_path).split(), status=2).stderr
    assert sorted(os.listdir(tmp_path)) == ["broken.jsonl", "nul.jsonl"]


def test_a_failing_install_gets_its_log_and_status_1_while_other_tasks_are_built(task_file, tmp_path):
    rows = list(map(json.loads, task_file.read_text().splitlines()))[:2]
    rows[0]["recipe"] = {"install": ["echo no compiler; false"]}
    done = cli("build", write_rows(task_file, rows), "--json", status=1)
    assert "calc-0: Running `echo no compiler; false` failed with exit status 1:\nno compiler" in done.stderr
    assert json.loads(done.stdout)["instance_id"] == "calc-1"


@pytest.mark.parametrize("command", ["validate", "select --predictions {tmp}/predictions.jsonl"])
def test_part_of_a_task_file_is_never_written_over_the_whole(command, task_file, tmp_path):
    before = task_file.read_bytes()
    (tmp_path / "predictions.jsonl").write_text('{"instance_id": "calc-0", "model_patch": ""}')
    arguments = [
        *command.format(tmp=tmp_path).split(),
        task_file,
        "--limit",
        "1",
        "--rebuild",
        "--out",
        task_file,
    ]
    assert "would be lost" in cli(*arguments, status=2).stderr
    assert task_file.read_bytes() == before


@pytest.mark.parametrize(
    "arguments", ["--help", "tasks list starter", "tasks show starter sqlparse-0.4.4-deepcopy"]
)
def test_output_that_cannot_be_written_gives_no_traceback(arguments):
    def run(stdout):
        env = os.environ | {"PYTHONUNBUFFERED": ""}
        done = subprocess.run([PROGRAM, *arguments.split()], stdout=stdout, stderr=subprocess.PIPE, env=env)
        return done.returncode, done.stderr.decode()

    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed_pipe, open("/dev/full", "wb") as full_disk:
        assert run(closed_pipe) == (1, "")
        assert run(full_disk) == (
            1,
            "Error: The output could not be written (No space left on device). Make room, and run this again.\n",
        )


def test_the_version_is_that_of_the_installed_package():
    assert cli("--version").stdout == f"repairgym {importlib.metadata.version('repairgym')}\n"
