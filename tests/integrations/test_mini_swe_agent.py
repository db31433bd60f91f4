"""mini-swe-agent's own agent and settings, with a scripted model."""

import shlex

import pytest

import repairgym
from repairgym.errors import InputError, SandboxError
from repairgym.harness.prepare import prepare
from repairgym.integrations.mini_swe_agent import RepairGymEnvironment
from repairgym.sandbox.protocol import SandboxCrashed

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
FIX = "sed -i 's/a - b/a + b/' calc/__init__.py"


@pytest.fixture(autouse=True)
def private_settings(monkeypatch, tmp_path):
    """On import it would read the user's own keys. litellm, if imported, would fetch its prices."""
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")


def settings(name):
    import minisweagent
    import yaml

    return yaml.safe_load((minisweagent.package_dir / "config" / name).read_text("utf-8"))


def make_agent(env, commands, config="mini.yaml", **more):
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.models.test_models import DeterministicModel, make_output

    model = DeterministicModel(outputs=[make_output("", [{"command": x}], cost=0) for x in commands])
    return DefaultAgent(model, env, **settings(config)["agent"] | more)


def test_the_agent_completes_a_starter_task():
    from minisweagent.environments import get_environment

    name, config = "sqlparse-0.4.4-deepcopy", "benchmarks/swebench.yaml"
    fix = prepare(repairgym.load_tasks("starter", ids=[name])[0]).task.patch
    ours = {"environment_class": "repairgym.integrations.mini_swe_agent.RepairGymEnvironment"}
    reproduce = "python -c 'import copy, sqlparse; copy.deepcopy(sqlparse.parse(\"select 1\"))'"
    commands = [reproduce, f"printf %s {shlex.quote(fix)} | git apply", reproduce, f"{SUBMIT} && git diff"]
    with get_environment(
        settings(config)["environment"] | ours | {"task": "starter", "instance_id": name}
    ) as env:
        agent = make_agent(env, commands, config)
        result = agent.run(env.problem_statement)
    assert "copy.deepcopy() crashes" in agent.messages[1]["content"]
    assert [x["extra"]["returncode"] for x in agent.messages[3:8:2]] == [1, 0, 0]
    assert (result["exit_status"], result["outcome"], result["reward"]) == ("Submitted", "resolved", 1.0)
    assert result["submission"].startswith("diff --git a/sqlparse/tokens.py")
    assert agent.serialize()["info"]["repairgym"]["resolved"]


def test_an_agent_at_its_limit_is_graded_as_it_is(toy_task, watched):
    env = RepairGymEnvironment(toy_task, backend=watched)
    assert make_agent(env, [FIX], step_limit=1).run("Fix it.")["exit_status"] == "LimitsExceeded"
    assert env.verdict is None
    assert env.finish().resolved
    assert env.finish() is env.verdict


def test_a_failed_sandbox_gives_no_reward(toy_task, watched):
    watched.failures = 1
    with RepairGymEnvironment(toy_task, backend=watched) as env, pytest.raises(SandboxError):
        make_agent(env, [FIX, "echo FAIL", SUBMIT]).run("Fix it.")
    assert env.verdict is None


def test_a_crash_that_the_agent_causes_is_a_verdict(toy_task, watched):
    watched.failures, watched.failure = 1, SandboxCrashed("The sandbox ran out of memory.")
    result = make_agent(RepairGymEnvironment(toy_task, backend=watched), [FIX, "echo FAIL"]).run("Fix it.")
    assert (result["exit_status"], result["outcome"], result["reward"]) == (
        "SandboxCrashed",
        "empty_patch",
        0,
    )


def test_commands(toy_task, watched, monkeypatch):
    monkeypatch.setenv("SECRET", "host")
    with RepairGymEnvironment(toy_task, backend=watched, cwd="docs", env={"A": 1}) as env:
        assert env.execute({"command": "pwd; echo $A$SECRET; exit 3"}) == {
            "output": "/testbed/docs\n1\n",
            "returncode": 3,
            "exception_info": "",
        }
        assert env.execute({"command": "echo ran"}, cwd="no such; folder")["returncode"] == 1
        assert "limit on time" in env.execute({"command": "sleep 99"}, timeout=0.1)["exception_info"]
        assert "cannot be passed" in env.execute({"command": "echo \0"})["exception_info"]
        assert env.execute({"command": f"{SUBMIT}; false"})["returncode"] == 1
        assert "SECRET" not in env.get_template_vars()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": 3}, "step_limit"),
        ({"image": "x"}, "not a setting"),
        ({"timeout": "soon"}, "`timeout` is"),
    ],
)
def test_bad_arguments_are_refused(toy_task, options, message):
    with pytest.raises(InputError, match=message):
        RepairGymEnvironment(toy_task, **options)
    with pytest.raises(InputError, match="Choose one"):
        RepairGymEnvironment("starter")
