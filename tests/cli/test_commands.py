import json
import os
import signal
import subprocess
import sys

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


def test_demo_prints_a_table_and_the_next_commands():
    done = cli("demo")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[-2:] for row in rows if row[1:2] == ["reference"]] == [["resolved", "1.00"]] * 3
    assert [row[-2:] for row in rows if row[1:2] == ["does"]] == [["empty_patch", "0.00"]] * 3
    assert "repairgym eval starter --predictions gold" in done.stdout
    assert "[3/3]" in done.stderr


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
        assert "Traceback" not in first.stderr.read()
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


def test_the_import_is_light_and_every_public_name_loads():
    heavy = "{'torch', 'transformers', 'docker', 'rattler', 'git', 'pyarrow'} & set(sys.modules)"
    script = (
        f"import sys, repairgym; [getattr(repairgym, name) for name in repairgym.__all__]; print({heavy})"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
