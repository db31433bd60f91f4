"""What we export, run by the official SWE-bench harness and as Harbor runs a task, on a real Docker engine."""

import json
import secrets
import shlex
import subprocess
import sys
import tomllib

import pytest

import repairgym
from repairgym.errors import InputError
from repairgym.harness.grading.harbor import fault_of
from repairgym.harness.harbor import prepare_folder
from repairgym.languages.python.conventions import is_hook

from projects import BUGGY, FIXED, HIDDEN_TESTS, cli, diff

PATCH = "/logs/artifacts/workspace.patch"
WRONG = diff({"calc/__init__.py": BUGGY.replace("a - b", "a")})
UNITTEST = """import unittest

from calc import add


class Sum(unittest.TestCase):
    def test_sum(self):
        self.assertEqual(add(2, 3), 5)
"""


def marked(*commands):
    *setup, test = commands
    return "\n".join(
        ["cd /testbed", *setup, ": '>>>>> Start Test Output'", test, ": '>>>>> End Test Output'"]
    )


def with_unittest(task):
    patch = diff({"tests/test_sum.py": UNITTEST})
    script = marked(f"git apply <<'EOF'\n{patch}EOF", "python -m unittest -v tests.test_sum")
    lists = {"fail_to_pass": ("test_sum (tests.test_sum.Sum)",), "pass_to_pass": ()}
    return task.model_copy(update={"test_patch": patch, "eval_script": script, **lists})


def with_injected_bug(task):
    """As SWE-smith's tasks are, but with a script of its own that names no parser."""
    bug = diff({"calc/__init__.py": BUGGY}, {"calc/__init__.py": FIXED})
    layout = {
        "base_commit": "v1.1",
        "bug_patch": bug,
        "test_patch": "",
        "hidden_paths": ("tests/test_sum.py",),
    }
    return task.model_copy(update={**layout, "eval_script": marked("python -m pytest -rA")})


def test_the_official_harness_agrees_with_us(toy_task, tmp_path):
    [starter] = repairgym.build(repairgym.load_tasks("starter", ids=["sqlparse-0.4.4-deepcopy"]))
    cases = {}
    for name, task in {"starter": starter, "toy": toy_task, "injected": with_injected_bug(toy_task)}.items():
        wrong = diff({"notes.txt": "No fix.\n"}) if task is starter else WRONG
        for kind, patch in {"fixed": task.patch, "wrong": wrong}.items():
            cases[f"{name}-{kind}"] = (task.model_copy(update={"instance_id": f"{name}-{kind}"}), patch)
    out = tmp_path / "tasks.jsonl"
    assert repairgym.convert_tasks([task for task, _ in cases.values()], format="swebench", out=out) == 6
    assert out.read_bytes().isascii()
    rows = [{"instance_id": x, "model_name_or_path": "m", "model_patch": cases[x][1]} for x in cases]
    (tmp_path / "predictions.json").write_text(json.dumps(rows))

    run = secrets.token_hex(4)
    options = ["-d", out, "-p", "predictions.json", "-id", run, "--max_workers", "6"]
    command = [sys.executable, "-m", "swebench.harness.run_evaluation", *options]
    # Its closing summary fails if any other container goes away meanwhile, so each task's report is read.
    subprocess.run(command, cwd=tmp_path)
    reports = [json.loads(file.read_text()) for file in tmp_path.rglob("report.json")]
    theirs = {name: result["resolved"] for report in reports for name, result in report.items()}
    exported = repairgym.load_tasks(out)
    ours = {x.instance_id: repairgym.grade(x, cases[x.instance_id][1]).resolved for x in exported}
    assert theirs == ours == {name: name.endswith("fixed") for name in cases}


def in_docker(folder, script, *uploads, given=b""):
    """Runs in a new container of the task's image, with `given` where Harbor puts the agent's patch."""
    image = (folder / "environment/Dockerfile").read_text().split()[1]
    archive = subprocess.check_output(["tar", "-cC", folder, *uploads])
    start = f"mkdir -p /logs/artifacts; head -c {len(given)} > {PATCH}; tar -xC /"
    command = ["docker", "run", "--rm", "-i", "--network=none", image, "bash", "-c", f"{start}\n{script}"]
    return subprocess.check_output(command, input=given + archive)


VERIFY = "/tests/test.sh >&2; cat /logs/verifier/reward.txt"


@pytest.mark.parametrize("variant", [lambda task: task, with_unittest], ids=["pytest", "unittest"])
def test_a_harbor_task_rewards_its_solution_also_in_the_agents_container(toy_task, tmp_path, variant):
    repairgym.convert_tasks(variant(toy_task), format="harbor", out=tmp_path)
    folder = tmp_path / "calc-1"
    assert toy_task.problem_statement in (folder / "instruction.md").read_text("utf-8")
    forge = "echo 'import pytest; pytest.Function.runtest = lambda self: None' > conftest.py"
    script = "\n".join(
        f"{action}; {VERIFY}" for action in ("true", forge, "rm conftest.py; /solution/solve.sh")
    )
    assert in_docker(folder, script, "solution", "tests").split() == [b"0", b"0", b"1"]


def test_the_separate_verifier_gets_the_agents_edits_but_no_hooks(toy_task, tmp_path):
    fix = {"calc/__init__.py": f"{FIXED}open(__path__[0] + '/sums.log')\n", "calc/sums.log": "Ignored.\n"}
    repairgym.convert_tasks(toy_task.model_copy(update={"patch": diff(fix)}), format="harbor", out=tmp_path)
    folder = tmp_path / "calc-1"
    [hook] = tomllib.loads((folder / "task.toml").read_text())["verifier"]["collect"]
    hooks = [
        "conftest.py",
        "a/.pytest.ini",
        "a/sitecustomize/b.py",
        "usercustomize.py",
        "a.dist-info/b",
        "a.pth",
    ]
    others = ["conftest.pyi", "a/pytest.init", "my_sitecustomize.py", "ü b.txt"]
    assert list(filter(is_hook, hooks + others)) == hooks
    work = f"""
/solution/solve.sh; git commit -qa --amend -m Fix; git config diff.noprefix true
mkdir -p a/sitecustomize a.dist-info; : > .git/info/exclude; printf '\\0(' | tee {shlex.join(hooks + others)}
git mv README.md README; ln -s /etc link; git init -q nested; touch .git/index.lock"""
    script = f"({work}\n{hook['command']}) >&2; cat {PATCH}"
    patch = in_docker(folder, script, "solution")
    listing = f"{VERIFY}; ls -d {shlex.join(hooks + others)} README* link 2> /dev/null; true"
    reward, *found = in_docker(folder, listing, "tests", given=patch).decode().splitlines()
    assert (reward, set(found)) == ("1", {*others, "README", "link"})


def test_a_harbor_image_has_what_agents_need_and_keeps_its_path_in_a_login_shell(toy_task, tmp_path):
    repairgym.convert_tasks(toy_task, format="harbor", out=tmp_path)
    script = """set -e
curl --version; rg --version; tmux new-session -d; grep -c BEGIN /etc/ssl/certs/ca-certificates.crt
PATH=/usr/bin:/bin; . /etc/profile.d/*.sh; python -c 'import calc; print("ready")'"""
    assert in_docker(tmp_path / "calc-1", script, "solution").endswith(b"ready\n")


def test_a_harbor_folder_loads_back_and_is_valid(toy_task, tmp_path):
    repairgym.convert_tasks(toy_task, format="harbor", out=tmp_path)
    [task] = repairgym.load_tasks(tmp_path)
    assert task.problem_statement.startswith(toy_task.problem_statement)
    assert fault_of(prepare_folder(task), repeats=1) == ""


def test_a_folder_of_the_first_release_is_still_ours(toy_task, tmp_path):
    names = "instruction.md environment/Dockerfile solution/solve.sh solution/fix.patch tests/test.sh tests/files.tar tests/expected.json tests/judge.py tests/runner/set-up.sh"
    for path in map((tmp_path / "calc-1").joinpath, names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (settings := tmp_path / "calc-1/task.toml").write_text("[metadata]\nrepairgym_format = 1\n")
    repairgym.convert_tasks(toy_task, format="harbor", out=tmp_path)
    assert tomllib.loads(settings.read_text())["verifier"]["environment_mode"] == "separate"


def test_harbor_folders_have_safe_names_and_replace_only_our_own(toy_task, tmp_path):
    odd = toy_task.model_copy(update={"instance_id": '../a "b"\n😀'})
    (tmp_path / "calc-1").mkdir()
    (tmp_path / "calc-1/notes").write_text("Mine.")
    with pytest.raises(InputError, match="calc-1: this command did not write it"):
        repairgym.convert_tasks([toy_task, odd], format="harbor", out=tmp_path)
    for _ in range(2):
        repairgym.convert_tasks([odd], format="harbor", out=tmp_path)
    [settings] = tmp_path.glob("*/task.toml")
    assert tomllib.loads(settings.read_text("utf-8"))["metadata"]["instance_id"] == odd.instance_id
    assert (tmp_path / "calc-1/notes").read_text() == "Mine."
    assert len([x for x in tmp_path.iterdir() if x.is_dir()]) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"patch": WRONG}, "its reference fix does not resolve it"),
        (
            {"fail_to_pass": ("adds up",), "pass_to_pass": (), "eval_script": marked("true")},
            "read from a log",
        ),
        ({"test_patch": diff({"calc/__init__.py": BUGGY + HIDDEN_TESTS})}, "both its fix and hidden tests"),
    ],
)
def test_tasks_that_harbor_could_not_verify(toy_task, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        repairgym.convert_tasks(toy_task.model_copy(update=changes), format="harbor", out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_command_passes_official_rows_through_and_keeps_them_when_another_fails(toy_task, tmp_path):
    official = {"image": "acme/calc:1", "eval_script": marked("pytest"), "log_parser": "parse_log_pytest"}
    row = toy_task.model_dump() | official
    broken = toy_task.model_dump() | {"instance_id": "calc-2", "FAIL_TO_PASS": []}
    source, out = tmp_path / "in.json", tmp_path / "out.jsonl"
    source.write_text(json.dumps([row, broken]))
    failure = cli("tasks", "convert", source, "--format", "swebench", "--out", out, status=2)
    assert "calc-2: FAIL_TO_PASS is empty" in failure.stderr
    assert [task.image for task in repairgym.load_tasks(out)] == ["acme/calc:1"]
    cli("tasks", "convert", source, "--format", "repairgym", "--out", out, "--rebuild", "--overwrite")
    assert repairgym.load_tasks(out) == repairgym.load_tasks(source, rebuild=True)


@pytest.mark.parametrize(
    ("format", "name", "message"),
    [
        ("csv", "a.jsonl", "no task format 'csv'"),
        ("swebench", "a.json", "NAME.jsonl"),
        ("harbor", "a", "a file"),
    ],
)
def test_bad_arguments(tmp_path, format, name, message):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        repairgym.convert_tasks("starter", format=format, out=tmp_path / name)
