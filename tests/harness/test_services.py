"""Real servers in real sandboxes. The recipes for them are those of the manual."""

import datetime
import re
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

import repairgym
from repairgym import InputError, Limits, Recipe
from repairgym.harness.prepare import prepare
from repairgym.harness.problem import problem_of
from repairgym.harness.testing.eval_script import official_form
from repairgym.harness.testing.services import service_failure, with_services
from repairgym.sandbox.backends import get_backend

from projects import BUGGY, FIX, FIXED, HIDDEN_TESTS, SUBMIT, TOY_FILES, call, commit, diff, shell

PAGE = Path(__file__).parents[2] / "docs/reference/services.md"
REDIS, POSTGRESQL, HTTPBIN = (
    Recipe(**tomllib.loads(text)) for text in re.findall(r"(?s)```toml\n(.*?)```", PAGE.read_text("utf-8"))
)
ASKS_REDIS = """import os, subprocess

import pytest


@pytest.fixture(autouse=True)
def server():
    assert subprocess.check_output(["redis-cli", "-u", os.environ["REDIS_URL"], "save"]) == b"OK\\n"
"""
LATE = "import socket, time; time.sleep(0.5); s = socket.create_server(('localhost', 7000)); time.sleep(999)"
CONNECT = ": < /dev/tcp/127.0.0.1/7000"


def with_recipe(task, recipe, **fields):
    toolchain = recipe.toolchain and ("python=3.10", *recipe.toolchain)
    return task.model_copy(update={"recipe": recipe.model_copy(update={"toolchain": toolchain, **fields})})


@pytest.fixture(scope="module")
def redis_task(toy_task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    base = commit(folder, TOY_FILES | {"tests/conftest.py": ASKS_REDIS})
    commit(folder, {"calc/__init__.py": FIXED, "tests/test_sum.py": HIDDEN_TESTS})
    return with_recipe(toy_task, REDIS).model_copy(update={"source": str(folder), "base_commit": base})


def test_a_recipe_without_services_is_stored_as_before():
    assert "services" not in Recipe().model_dump()


def test_an_episode_finds_redis_in_every_tool_and_in_grading(redis_task, make_env, backend):
    env = make_env(backend, tasks=[redis_task])

    def bash(command, env=env):
        return env.step(call("bash", command=command))[0]

    assert "2 passed" in bash("python -m pytest -q -p no:cacheprovider; redis-cli set kept 1")
    assert env.step(call("run_tests"))[0].strip() == "2 passed."
    assert bash("redis-cli exists kept").strip() == "1"
    with closing(env.unwrapped.fork()) as fork:
        assert bash("redis-cli exists kept", fork).strip() == "0"
    bash("pkill -9 redis-server; while pgrep redis-server; do sleep 0.1; done")
    assert env.step(call("run_tests"))[0].strip() == "2 passed."
    env.step(FIX)
    info = env.step(SUBMIT)[4]
    assert info["outcome"] == "resolved"
    assert re.findall(r"^diff --git a/(\S+)", info["patch"], re.M) == ["calc/__init__.py"]


def test_an_eval_script_and_a_verifier_find_redis(redis_task):
    scripted = official_form(prepare(redis_task))
    assert repairgym.grade(scripted, scripted.patch, rules="swebench", cache=False).resolved
    problem = problem_of(redis_task)
    assert [x.status for x in problem.run_tests().tests.values()] == ["passed", "passed"]
    script = "import os; os.system('redis-cli -u $REDIS_URL ping')"
    assert problem.run_script("", script).output == "PONG\n"


@pytest.mark.thorough
@pytest.mark.parametrize("make", [repairgym.mine, repairgym.synth])
def test_tasks_are_made_and_validated_with_redis(redis_task, tmp_path, make):
    assert make(redis_task.source, out=tmp_path / "made.jsonl", recipe=redis_task.recipe, limit=1).tasks == 1
    [found] = repairgym.validate(tmp_path / "made.jsonl", out=tmp_path / "valid.jsonl", repeats=1)
    assert found.outcome == "valid"


@pytest.mark.parametrize(
    "services",
    [
        [f'python -c "{LATE}"'],
        [f'setsid python -c "{LATE}" &', CONNECT],
        [f'export CODE="{LATE}"', 'python -c "$CODE" & sleep 1; touch made; wait', "rm made"],
    ],
)
def test_nothing_runs_before_a_slow_server_is_ready(native_sandbox, services):
    sandbox = with_services(native_sandbox, Recipe(services=services))
    assert service_failure(sandbox) is None
    assert shell(sandbox, f"{CONNECT} && pgrep -cx python") == "1\n"


def test_the_process_that_a_server_forks_for_a_step_is_not_that_steps_daemon(native_sandbox):
    server = "import os, socket; s = socket.create_server(('localhost', 7000)); s.accept(); os.system('sleep 1; :'); s.accept()"
    sandbox = with_services(native_sandbox, Recipe(services=[f'python -c "{server}"', CONNECT]))
    assert service_failure(sandbox) is None


def test_a_service_that_fails_is_an_error_and_no_verdict(toy_task, make_env):
    task = with_recipe(toy_task, Recipe(services=["echo no licence; false"]))
    with pytest.raises(InputError, match=r"(?s)ended with exit status 1.*no licence.*`services`"):
        repairgym.grade(task, diff({"calc/__init__.py": FIXED + "\n"}))
    env = make_env(tasks=[task])
    assert env.step(call("bash", command="echo works"))[0].strip() == "works"
    assert re.search(r"(?s)no licence.*a service did not start", env.step(call("run_tests"))[0])


def test_a_patch_that_breaks_a_service_is_unresolved(toy_task):
    task = with_recipe(toy_task, Recipe(services=["python -c 'from calc import Counter'"]))
    verdict = repairgym.grade(task, diff({"calc/__init__.py": BUGGY.replace("Counter", "Tally")}))
    assert (verdict.outcome, "cannot import name 'Counter'" in verdict.reason) == ("unresolved", True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "command", "said"),
    [
        (POSTGRESQL, 'psql "$DATABASE_URL" -Atc "select 6 * 7"', "42"),
        (
            HTTPBIN,
            "python -c \"import urllib.request as x; print(x.urlopen('${HTTPBIN_URL}ip').status)\"",
            "200",
        ),
    ],
    ids=["postgresql", "httpbin"],
)
def test_the_other_recipes_of_the_manual(toy_task, backend, recipe, command, said):
    prepared = prepare(with_recipe(toy_task, recipe, date=datetime.date(2024, 6, 1)))
    started = get_backend(backend).start(prepared.image, Limits())
    with closing(with_services(started, prepared.locked_recipe)) as sandbox:
        assert service_failure(sandbox) is None
        assert shell(sandbox, command).strip() == said


@pytest.mark.parametrize("text", ["export A=1; export B=2", "# Both.\nexport A=1\nexport B=2  # note"])
def test_several_exports_in_one_entry_all_reach_the_tests(native_sandbox, text):
    sandbox = with_services(native_sandbox, Recipe(services=(text,)))
    assert sandbox.run("echo $A$B", timeout=60).output == "12\n"
