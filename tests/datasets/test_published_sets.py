"""What sets leave unsaid in their rows: images, scripts, parts of the statement, and files to hide."""

import json
import pickle

import gymnasium as gym
import pytest
from set_rows import CLASSIC, ROWS, TARGET

import repairgym
from repairgym import InputError, Task, load_tasks
from repairgym.datasets.predictions import load_predictions
from repairgym.datasets.tasks import write_tasks
from repairgym.harness.evaluation.plan import Settings, make_plan
from repairgym.harness.prepare import task_key
from repairgym.rl import plan
from repairgym.rl.config import TrainConfig
from repairgym.rl.grpo import Curriculum
from repairgym.rollouts import fingerprint_tasks

from projects import BUGGY, diff

SWE_GYM = CLASSIC | {
    "instance_id": "Acme__calc-7",
    "base_commit": "a" * 40,
    "version": "1",
    "created_at": "2024",
}
PRO = {key.lower(): str(value) for key, value in CLASSIC.items()} | {
    "problem_statement": '"Adding\\nsubtracts."',
    "requirements": "- Two and three make five.",
    "interface": "Name: add",
    "selected_test_files_to_run": "['tests/test_sum.py', 'tests/test_calc.py']",
    "dockerhub_tag": "acme.calc-7",
}
RUN_SCRIPT = 'IFS=, read -ra files <<< "$1"\npython -m pytest -rA "${files[@]}" | sed "s,tests/,$(pwd -P)/tests/,"\nexit 1\n'
PARSER = """import json, sys
rows = [line.split() for line in open(sys.argv[1]) if line.startswith(("PASSED", "FAILED"))]
json.dump({"tests": [{"name": x[1].replace("::", " | "), "status": x[0]} for x in rows]}, open(sys.argv[3], "w"))
"""


@pytest.mark.parametrize(
    ("columns", "image"),
    [
        ({}, "xingyaoww/sweb.eval.x86_64.acme_s_calc-7:latest"),
        ({"environment_setup_commit": "b"}, "swebench/sweb.eval.x86_64.acme_1776_calc-7:latest"),
        ({"image": "mine"}, "mine"),
        ({"source": "/clone"}, None),
        ({"recipe": {}}, None),
        ({"instance_id": "my-own-task"}, None),
        ({"repairgym_format": 1}, None),
    ],
)
def test_a_classic_row_implies_its_image_unless_it_says_how_to_run(columns, image):
    assert load_tasks([SWE_GYM | columns])[0].image == image


def test_a_classic_row_can_still_be_built_from_source(tmp_path):
    (tmp_path / "calc/.git").mkdir(parents=True)
    assert load_tasks([SWE_GYM], rebuild=True) == [Task(**SWE_GYM)]
    assert load_tasks([SWE_GYM], repos=tmp_path) == [Task(**SWE_GYM, source=str(tmp_path / "calc"))]
    write_tasks(load_tasks([SWE_GYM]), tmp_path / "tasks.jsonl")
    written = json.loads((tmp_path / "tasks.jsonl").read_text())
    assert load_tasks([written]) == load_tasks([SWE_GYM])
    assert load_tasks([written | {"recipe": {"toolchain": ["python=3.9"]}}])[0].image is None


def test_an_implied_image_changes_no_stored_key():
    tasks, key = load_tasks([SWE_GYM]), task_key(Task(**SWE_GYM))
    assert fingerprint_tasks(tasks) == {"Acme__calc-7": key[:16]}
    planned, _ = make_plan(tasks, None, Settings("strict", False, repairgym.Limits()), (0, 1))
    assert planned.tasks["Acme__calc-7"].task_key == key


def test_swe_bench_pro_shows_all_of_its_statement():
    [task] = load_tasks([PRO])
    assert task.problem_statement == (
        "Adding\nsubtracts.\n\nRequirements:\n- Two and three make five.\n\nNew interfaces:\nName: add"
    )
    assert (task.image, task.workdir, task.fail_to_pass) == (
        "jefzda/sweap-images:acme.calc-7",
        "/app",
        (TARGET,),
    )
    assert load_tasks([task.model_dump()]) == [task]
    assert load_tasks([PRO], rebuild=True)[0].workdir is None


def test_swe_bench_pro_is_graded_by_the_scripts_beside_its_rows(toy_task, tmp_path):
    row = PRO | toy_task.model_dump(mode="json", include={"source", "base_commit", "recipe"})
    row |= {"fail_to_pass": [f"/app/{TARGET}".replace("::", " | ")], "pass_to_pass": "[]"}
    (tmp_path / "pro.jsonl").write_text(json.dumps(row))
    (scripts := tmp_path / "run_scripts" / row["instance_id"]).mkdir(parents=True)
    (scripts / "run_script.sh").write_text(RUN_SCRIPT)
    with pytest.raises(InputError, match=r"its scripts in .* cannot be read .*parser\.py"):
        load_tasks(tmp_path / "pro.jsonl")
    (scripts / "parser.py").write_text(PARSER)
    [task] = load_tasks(tmp_path / "pro.jsonl")
    assert repairgym.grade(task, task.patch).outcome == "resolved"
    wrong = repairgym.grade(task, diff({"calc/__init__.py": BUGGY + "x = 1\n"}))
    assert (wrong.outcome, [x.status for x in wrong.tests.values()]) == ("unresolved", ["failed"])


@pytest.mark.parametrize(
    "name", ["test_a (calc.test.sum_test.Sums)", "test_a (calc.test.sum_test.Sums.test_a)"]
)
def test_swe_smith_hides_the_module_of_a_unittest(name):
    [task] = load_tasks([ROWS["swe-smith"] | {"FAIL_TO_PASS": [name, "test_mode (calc.util.Options)"]}])
    assert task.hidden_paths[0] == "calc/test/sum_test.py"
    assert all(path.endswith("/sum_test.py") for path in task.hidden_paths)


def test_multi_swe_bench_rows_tell_their_layout_and_their_images_prefix():
    row = ROWS["multi-swe-bench"]
    [task] = load_tasks([row | {"base": {"sha": "abc", "ref": "pytest -rA tests/test_sum.py"}}])
    assert task.workdir is None
    assert "\npytest -rA tests/test_sum.py\n" in task.eval_script
    assert task.test_patch in task.eval_script
    assert load_tasks([row | {"number_interval": "calc_9_to_1"}])[0].image == "envagent/acme_m_calc:pr-7"


@pytest.mark.parametrize(
    ("columns", "model", "patch"),
    [
        ({"patch": "x", "prefix": "m"}, "m", "x"),
        ({"patch": "x"}, "", "x"),
        ({"test_result": {"git_patch": "x"}, "metadata": {"llm_config": {"model": "m"}}, "instance": CLASSIC}, "m", "x"),
        ({"test_result": {"git_patch": "x"}, "metadata": {"llm": {"model": "m"}}}, "m", "x"),
        ({"git_patch": "x", "test_result": {"result": {}}}, "", "x"),
        ({"test_result": {}, "metadata": None, "error": "Timeout"}, "", None),
    ],
)  # fmt: skip
def test_predictions_of_swe_bench_pro_and_openhands(columns, model, patch, tmp_path):
    (file := tmp_path / "output.jsonl").write_text(json.dumps({"instance_id": "a", **columns}))
    [prediction] = load_predictions(file)["a"]
    assert (prediction.model, prediction.patch) == (model, patch)


@pytest.mark.parametrize("row", [CLASSIC, PRO, ROWS["swe-smith"]])
def test_a_tasks_own_patch_is_no_prediction(row, tmp_path):
    (file := tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match="this is a task"):
        load_predictions(file)


@pytest.fixture
def half_stated(toy_task):
    return [toy_task.model_copy(update={"instance_id": "blank", "problem_statement": " \n"}), toy_task]


def test_an_env_never_shows_an_empty_issue(half_stated):
    with gym.make("repairgym/Patch-v0", tasks=pickle.loads(pickle.dumps(load_tasks(half_stated)))) as env:
        assert {env.reset(seed=seed)[1]["instance_id"] for seed in range(8)} == {half_stated[1].instance_id}
        with pytest.raises(InputError, match="blank: `problem_statement` is empty"):
            env.reset(options={"instance_id": "blank"})
    with pytest.raises(InputError, match="blank: `problem_statement` is empty"):
        gym.make("repairgym/Repair-v0", tasks=half_stated[:1])


def test_a_rollout_leaves_out_empty_statements_and_counts_them(half_stated, tmp_path, caplog):
    run = repairgym.rollout(half_stated, "reference", out=tmp_path, env="repairgym/Patch-v0")
    assert [episode.instance_id for episode in run] == [half_stated[1].instance_id]
    assert "Leaving out 1 of 2 tasks, such as blank" in caplog.text
    assert run.config["tasks"] == fingerprint_tasks(half_stated)


def test_training_leaves_out_empty_statements_and_still_resumes(half_stated, caplog):
    config, name = TrainConfig(), half_stated[1].instance_id
    made = plan.make_plan(half_stated, "model", config)
    assert made.data.ids == (name,)
    assert "Leaving out 1 of 2 tasks" in caplog.text
    assert made.describe(config)["tasks"] == fingerprint_tasks(half_stated)
    earlier, resumed = Curriculum({"blank": None, name: None}, 0), Curriculum({name: None}, 0)
    earlier.draw(2)
    resumed.restore(earlier.state())
    assert resumed.draw(2) == [name]
