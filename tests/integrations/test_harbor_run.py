"""The real `harbor run`, with our sandbox as its environment."""

import json
import shutil
import signal

import psutil
import pytest
from agents.scripted_server import ScriptedServer

import repairgym
from repairgym.sandbox.protocol import has_users

import harbor_run
import harbor_tasks
from harbor_run import OURS, outcome
from projects import eventually

HOST = "host.docker.internal"
ENVIRONMENT = {"import_path": OURS}
SLEEPER = {"import_path": "harbor_probe:Sleeper"}


@pytest.fixture(scope="module")
def harbor():
    return harbor_run.install()


@pytest.fixture(scope="module")
def exported(toy_task, tmp_path_factory):
    repairgym.convert_tasks(toy_task, format="harbor", out=(out := tmp_path_factory.mktemp("tasks")))
    return out / toy_task.instance_id


def write_task(folder, exported, dockerfile="", settings="", **more):
    base = (exported / "environment/Dockerfile").read_text().split()[1]
    verify = "#!/bin/bash\ncp /app/answer /logs/verifier/reward.txt"
    return harbor_tasks.write_task(folder, base, settings, dockerfile, tests__test_sh=verify, **more)


def test_an_export_gives_its_oracle_1_and_nothing_0_and_a_slow_agent_what_it_has_earned(
    harbor, exported, tmp_path
):
    agents = [{"name": "oracle"}, {"name": "nop"}, SLEEPER | {"override_timeout_sec": 5}]
    results = harbor_run.run(harbor, tmp_path / "run", [exported], agents, ENVIRONMENT)
    found = {x["agent_info"]["name"]: x for x in results}
    assert (outcome(found["oracle"]), outcome(found["nop"])) == (1, 0)
    assert "AgentTimeoutError" in outcome(found["sleeper"])
    assert found["sleeper"]["verifier_result"]["rewards"] == {"reward": 1}
    assert [x.read_text() for x in tmp_path.glob("run/job/*/agent/note")] == ["Solved.\n"]


@pytest.mark.thorough
def test_an_export_gives_the_same_under_harbors_docker_environment(harbor, exported, tmp_path, monkeypatch):
    task = shutil.copytree(exported, tmp_path / "task")
    # To close the network, Harbor would have to pull the images of its side-car.
    (task / "task.toml").write_text((task / "task.toml").read_text().replace('"no-network"', '"public"'))
    for name, value in harbor_run.with_compose(tmp_path / "docker").items():
        monkeypatch.setenv(name, value)
    results = harbor_run.run(
        harbor, tmp_path / "run", [task], [{"name": "oracle"}, {"name": "nop"}], {"type": "docker"}
    )
    assert {x["agent_info"]["name"]: outcome(x) for x in results} == {"oracle": 1, "nop": 0}


@pytest.mark.thorough
def test_the_environment_keeps_the_contract_and_refuses_one_task_by_name(harbor, exported, tmp_path, backend):
    with ScriptedServer(None) as server:
        url = server.url.replace("127.0.0.1", HOST)
        dockerfile = 'ENV A=image B=image\nENTRYPOINT ["sh", "-c", "echo $B > /started; exec \\"$@\\"", "-"]'
        settings = (
            f'[environment]\nenv = {{B = "task", SERVER = "{url}"}}\n[agent]\nnetwork_mode = "no-network"'
        )
        tasks = [
            write_task(tmp_path / "probed", exported, dockerfile, settings),
            write_task(tmp_path / "compose", exported, **{"environment/docker-compose.yaml": "services: {}"}),
            write_task(tmp_path / "broken", exported, "RUN exit 9"),
        ]
        options = {"kwargs": {"backend": backend, "hosts": url.split("/")[2]}}
        agents = [{"import_path": "harbor_probe:Probe"}]
        results = harbor_run.run(harbor, tmp_path / "run", tasks, agents, ENVIRONMENT | options)
    found = {x["task_name"]: outcome(x) for x in results}
    assert found.pop("probed") == 1
    for name, cause in {"compose": "Docker Compose", "broken": "RUN exit 9"}.items():
        assert found[name].startswith("SandboxBuildFailedError")
        assert cause in found[name]


@pytest.mark.thorough
def test_an_agent_cannot_read_what_the_task_keeps_from_its_user(harbor, exported, tmp_path, backend):
    private = "RUN echo 1 > /secret && chmod 600 /secret && chown nobody /app"
    solution = {"solution/solve.sh": "#!/bin/bash\n(cat /secret || echo 0.5) > answer"}
    task = write_task(tmp_path / "task", exported, private, '[agent]\nuser = "nobody"', **solution)
    environment = ENVIRONMENT | {"kwargs": {"backend": backend}}
    [result] = harbor_run.run(harbor, tmp_path / "run", [task], [{"name": "oracle"}], environment)
    if has_users(repairgym.get_backend(backend)):
        assert outcome(result) == 0.5
    else:
        assert "keeps /secret from the user nobody" in outcome(result)


@pytest.mark.thorough
def test_a_named_image_gets_the_environments_files_in_the_tasks_folder(harbor, exported, tmp_path):
    image = (exported / "environment/Dockerfile").read_text().split()[1]
    settings = f'[environment]\ndocker_image = "{image}"\nworkdir = "/app"'
    files = {"environment/Dockerfile": None, "environment/answer": "0.25"}
    task = write_task(tmp_path / "task", exported, settings=settings, **files)
    [result] = harbor_run.run(harbor, tmp_path / "run", [task], [{"name": "nop"}], ENVIRONMENT)
    assert outcome(result) == 0.25


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("settings", "environment", "cause"),
    [
        ("[environment]\ngpus = 1", {}, "GPU"),
        ("", {"mounts": [{"type": "bind", "source": "/absent", "target": "/data"}]}, "mounts no host folder"),
        ("", {"kwargs": {"hosts": "localhost:8000"}}, HOST),
    ],
)
def test_what_ends_a_job_is_named(harbor, exported, tmp_path, settings, environment, cause):
    task = write_task(tmp_path / "task", exported, settings=settings)
    assert harbor_run.start(
        harbor, tmp_path / "run", [task], [{"name": "nop"}], ENVIRONMENT | environment
    ).wait()
    assert cause in " ".join((tmp_path / "run/log").read_text().split())


@pytest.mark.thorough
def test_ctrl_c_ends_every_sandbox_of_many(harbor, exported, tmp_path):
    many = {"n_attempts": 12, "n_concurrent_trials": 12}
    job = harbor_run.start(harbor, tmp_path / "run", [exported], [SLEEPER], ENVIRONMENT, **many)
    try:
        eventually(lambda: len(list(tmp_path.glob("run/job/*/agent/asleep"))) == 12)
        started = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(signal.SIGINT)
        job.wait(120)
    finally:
        job.kill()
    assert len(started) >= 12
    assert psutil.wait_procs(started, timeout=10)[1] == []
    assert {x["exception_info"]["exception_type"] for x in harbor_run.results(tmp_path / "run")} == {
        "CancelledError"
    }


@pytest.mark.thorough
def test_terminus_resolves_an_export_with_a_scripted_model(harbor, exported, tmp_path):
    def model(request):
        keys = "sed -i 's/a - b/a + b/' calc/__init__.py; python -c 'import calc; print(calc.add(600, 66))'\n"
        is_done = any("666" in message["content"] for message in request.messages[1:])
        commands = [] if is_done else [{"keystrokes": keys, "duration": 1}]
        return json.dumps({"analysis": "", "plan": "", "commands": commands, "task_complete": is_done})

    with ScriptedServer(model) as server:
        options = {"api_base": server.url, "max_turns": 20, "llm_kwargs": {"api_key": "none"}}
        agent = {"name": "terminus-2", "model_name": "openai/scripted", "kwargs": options}
        [result] = harbor_run.run(harbor, tmp_path / "run", [exported], [agent], ENVIRONMENT)
    assert outcome(result) == 1
    assert "Are you sure" in server.requests[-1].messages[-1]["content"]
