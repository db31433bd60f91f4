import json
import random
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
from set_rows import BUG, CLASSIC, FIX, OTHER, ROWS, TARGET

import repairgym
from repairgym.datasets.formats import applying, eval_script
from repairgym.datasets.tasks import load_tasks, write_tasks
from repairgym.errors import InputError
from repairgym.patches.changes import EXECUTABLE, REGULAR, Blob, FileChange
from repairgym.patches.diff import reverse_patch, write_diff
from repairgym.task import Task

from projects import BUGGY, FIXED, HIDDEN_TESTS, TOY_FILES, commit, diff, git


def read(name, **changes):
    return load_tasks([ROWS[name] | changes])[0]


def meaning(task):
    return {name: getattr(task, name) for name in Task.model_fields}


@pytest.mark.parametrize("name", ROWS)
def test_every_set_gives_the_same_bug_and_is_converted_only_once(name, tmp_path):
    task = read(name)
    assert (task.problem_statement, task.patch) == ("Adding subtracts.", FIX)
    write_tasks([task], tmp_path / "tasks.jsonl")
    assert load_tasks(tmp_path / "tasks.jsonl") == [task]
    [rebuilt] = load_tasks(task.model_copy(update={"repo": "acme/calc"}), rebuild=True)
    write_tasks([rebuilt], tmp_path / "tasks.jsonl")
    assert load_tasks(tmp_path / "tasks.jsonl")[0].image is None


@pytest.mark.parametrize("name", ROWS)
def test_nested_values_may_be_json_text_and_other_sets_columns_null(name):
    nulls = dict.fromkeys(column for row in ROWS.values() for column in row)
    flat = {key: json.dumps(x) if isinstance(x, list | dict) else x for key, x in ROWS[name].items()}
    assert meaning(load_tasks([nulls | flat])[0]) == meaning(read(name))


@pytest.mark.parametrize("name", ROWS)
def test_any_wrong_value_is_an_input_error_that_names_its_row(name):
    rng = random.Random(name)
    wrong = [None, 7, 1.5, True, "", "x", "{", "[1]", "null", [], [None], [{}], {}, {"a": 1}, b"x", "\udc80"]

    def spoiled(value):
        if isinstance(value, str) and value.startswith("{") and rng.random() < 0.8:
            return json.dumps(spoiled(json.loads(value)), default=str)
        if not (value and isinstance(value, list | dict)) or rng.random() < 0.2:
            return rng.choice(wrong)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = spoiled(value[key])
        return value

    messages = []
    for _ in range(500):
        try:
            load_tasks([spoiled(ROWS[name])])
        except InputError as error:
            messages.append(str(error))
    assert messages
    assert all(message.startswith("tasks[0]") for message in messages)


def test_a_wrong_nested_value_is_named_by_its_path():
    with pytest.raises(
        InputError, match=r"\(x\): in `parsed_commit_content.file_diffs\[0\]`, `header` is miss"
    ):
        read("r2e-gym", instance_id="x", parsed_commit_content='{"file_diffs": [{}]}')


def test_swe_smith():
    task = read("swe-smith")
    assert (task.repo, task.base_commit, task.bug_patch) == ("acme/calc.js", "0123abcd", BUG)
    assert task.image == "jyangballin/swesmith.x86_64.acme_1776_calc.js.0123abcd"
    assert task.hidden_paths == ("tests/test_sum.py",)
    assert read("swe-smith", image_name="swebench/swesmith.x").image == "swebench/swesmith.x"


def test_an_image_name_alone_does_not_reverse_a_fix():
    assert load_tasks([CLASSIC | {"image_name": "acme/calc", "test_patch": ""}])[0].patch == FIX


def test_swe_rebench():
    old, new = read("swe-rebench-v1"), read("swe-rebench-v2")
    assert (old.image, old.workdir, old.log_parser) == ("swerebench/calc-7", None, "parse_log_pytest")
    assert "\npython -m pytest -rA tests/test_sum.py\n" in old.eval_script
    assert (new.image, new.workdir, new.pass_to_pass) == ("swerebenchv2/acme-calc:7", "/calc", (OTHER,))
    assert "\ntrue\npython -m pytest -rA\n" in new.eval_script
    assert read("swe-rebench-v1", docker_image=None).image is None


def test_r2e_gym():
    task = read("r2e-gym")
    assert (task.instance_id, task.base_commit, task.image) == ("calc-abc", "abc^", "r2e/calc_final:abc")
    assert (task.fail_to_pass, task.pass_to_pass) == (("test_sum_of_two_and_three",), ("test_zero",))
    assert task.expected_results[1:] == (("test_zero", "PASSED"), ("test_counter", "FAILED"))
    assert "/r2e_tests" in task.hidden_paths
    assert "/testbed/parsed_commit.json" in task.leak_paths
    bare = read("r2e-gym", execution_result_content=None)
    assert (bare.fail_to_pass, bare.test_patch) == (("test_sum_of_two_and_three", "test_zero"), "")


def test_multi_swe_bench(tmp_path):
    first = ROWS["multi-swe-bench"]
    rows = [first, first | {"number": 8, "f2p_tests": {"TestOther": {"fix": "PASS"}}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "tasks.parquet")
    task = load_tasks(tmp_path / "tasks.parquet")[0]
    assert (task.instance_id, task.repo, task.base_commit) == ("Acme__calc-7", "Acme/calc", "abc")
    assert (task.fail_to_pass, task.pass_to_pass) == (("TestF", "TestS", "TestN"), ("TestP",))
    assert (task.image, task.workdir) == ("mswebench/acme_m_calc:pr-7", "/home/calc")
    assert task.leak_paths == ("/home/fix.patch",)
    assert {"/home/test.patch", "/home/test-run.sh"} <= set(task.hidden_paths)
    rebuilt = load_tasks([first], rebuild=True)[0]
    assert (rebuilt.hidden_paths, rebuilt.eval_script) == ((), None)
    with pytest.raises(InputError, match="in `run_result`, `passed_tests` is 7"):
        load_tasks([first | {"run_result": {"passed_tests": 7}}])


@pytest.mark.parametrize("name", ["swe-smith", "swe-rebench-v1", "r2e-gym"])
def test_a_set_rebuilt_from_a_clone_tells_the_fix_from_a_wrong_patch(name, toy_task, tmp_path):
    git(tmp_path, "clone", "-q", "--bare", toy_task.source, "acme/calc.git")
    fixed = git(tmp_path / "acme/calc.git", "rev-parse", "main")
    changes = {
        "swe-smith": {"instance_id": f"acme__calc.{fixed[:8]}.pr_1", "FAIL_TO_PASS": [TARGET]},
        "swe-rebench-v1": {"base_commit": toy_task.base_commit, "PASS_TO_PASS": []},
        "r2e-gym": {"commit_hash": fixed},
    }
    [task] = load_tasks([ROWS[name] | changes[name]], rebuild=True, repos=tmp_path)
    assert repairgym.grade(task, task.patch).resolved
    wrong = diff({"calc/__init__.py": BUGGY.replace("a - b", "a")})
    assert repairgym.grade(task, wrong).outcome == "unresolved"


def test_a_script_leaves_the_patch_alone_and_marks_the_end_after_a_failure(tmp_path):
    folder, text = tmp_path / "a b", "$(touch x) `touch y` $HOME\nEOF\n\\\n"
    commit(folder, TOY_FILES)
    script = eval_script(["false", "touch z"], folder=str(folder), setup=[applying(diff({"new": text}))])
    log = subprocess.run(["bash", "-c", script], capture_output=True, text=True).stderr
    assert log.index("Start Test Output") < log.index("+ false") < log.index("End Test Output")
    assert (git(folder, "status", "--short"), (folder / "new").read_text()) == ("?? new", text)


@pytest.mark.parametrize("seed", range(3))
def test_git_undoes_any_patch_with_its_reverse(tmp_path, seed):
    rng = random.Random(seed)
    lines = ["a\n", "b\r\n", "\n", "-- c\n", "++ d\n", "@@ -1 +1 @@\n", "\\ e\n", "diff --git a/f b/f\n"]

    def blob():
        text = "".join(rng.choices(lines, k=rng.randrange(12))) + rng.choice(["", "end"])
        return Blob(text.encode(), rng.choice([REGULAR, EXECUTABLE])) if rng.random() < 0.8 else None

    changes = [FileChange(f"{rng.choice(['x', 'é', 'a b'])}{n}", blob(), blob()) for n in range(60)]
    commit(tmp_path, {"old name": HIDDEN_TESTS * 3, "kept": FIXED})
    states = []
    for side in ("old", "new"):
        for change in changes:
            (tmp_path / change.path).unlink(missing_ok=True)
            if file := getattr(change, side):
                (tmp_path / change.path).write_bytes(file.data)
                (tmp_path / change.path).chmod(file.mode & 0o777)
        if side == "new":
            git(tmp_path, "mv", "old name", "new name")
        states.append(commit(tmp_path, {}))
    patch = subprocess.check_output(["git", "diff", "-M", *states], cwd=tmp_path).decode()
    subprocess.run(["git", "apply", "--index"], input=reverse_patch(patch).encode(), cwd=tmp_path, check=True)
    assert git(tmp_path, "diff", "--cached", states[0]) == ""


@pytest.mark.parametrize(
    "patch",
    [
        "--- a/x\n+++ b/x\n@@ -1,3 +1,3 @@\n-a\n+b\n",
        "diff --git a/x b/y\nsimilarity index 100%\ncopy from x\ncopy to y\n",
    ],
    ids=["wrong-counts", "copy"],
)
def test_a_malformed_diff_or_a_copy_has_no_reverse(patch):
    assert reverse_patch(patch) is None


def test_a_binary_change_has_no_reverse():
    assert reverse_patch(write_diff([FileChange("x", Blob(b"\0"), None)])) is None


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("swe-bench", {"source": "a\ud800"}),
        ("swe-bench", {"hidden_paths": ["a\ud800"]}),
        ("swe-bench", {"recipe": {"install": ["a\ud800"]}}),
        ("r2e-gym", {"execution_result_content": {"test_file_names": ["a\ud800"], "test_file_codes": [""]}}),
    ],
)
def test_a_path_or_command_with_half_a_surrogate_pair_is_refused(name, changes):
    with pytest.raises(InputError, match=r"tasks\[0\].*a\\ud800' ends in half a surrogate pair"):
        read(name, **changes)
