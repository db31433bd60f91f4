"""Playing and grading Harbor tasks in real sandboxes."""

import http.server
import itertools
import json
import threading
from contextlib import closing

import gymnasium as gym
import pytest
from agents.tiny_model import save_tiny_model

import repairgym
from repairgym import InputError, SandboxError

from harbor_tasks import CHECK, script, write_task
from projects import SUBMIT, call

AS_BOB = "setpriv --reuid 1000 --regid 1000 --clear-groups"
SOLVE = "echo 42 > answer"


@pytest.fixture
def task(tmp_path, toy_image):
    return lambda name="task", **parts: write_task(tmp_path / name, toy_image.tag, **parts)


def play(folder, *commands, **settings):
    """Run the commands and submit. Give what they printed, and the verdict."""
    with closing(gym.make("repairgym/Repair-v0", tasks=folder, **settings)) as env:
        env.reset()
        seen = [env.step(call("bash", command=command))[0] for command in commands]
        env.step(SUBMIT)
        return seen, env.unwrapped.verdict


class Address(str):
    """A server's URL, with a `stop` function."""


@pytest.fixture
def server(monkeypatch):
    """A server of the test's own, which builds may reach. It stands for the internet."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"42")

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("REPAIRGYM_BUILD_HOSTS", address := f"127.0.0.1:{served.server_port}")
        (url := Address(f"http://{address}")).stop = lambda: (served.shutdown(), served.server_close())
        yield url
        served.shutdown()


def fetch(url):
    return f"python -c 'import urllib.request as r; print(r.urlopen(\"{url}\").read().decode())' 2>/dev/null"


def test_an_episode_is_graded_by_the_tasks_script(task, backend):
    with closing(gym.make("repairgym/Repair-v0", tasks=task(), backend=backend)) as env:
        observation, _ = env.reset()
        assert observation == "Write the answer to /app/answer.\n\nCommands start in /app."
        assert "/testbed" not in env.unwrapped.system_prompt
        assert env.step(call("bash", command="pwd; ls /tests /solution 2>/dev/null"))[0].startswith(
            "/app\n[Exit"
        )
        env.step(call("write", path="answer", content="42\n"))
        assert env.step(call("search", pattern="42"))[0] == "answer:1:42"
        with closing(env.unwrapped.fork()) as fork:
            fork.step(call("edit", path="answer", old="42", new="41"))
            assert fork.step(SUBMIT)[1] == 0
        _, reward, _, _, info = env.step(SUBMIT)
    assert (reward, info["outcome"], info["script_only"], info["reward_terms"]["script"]) == (
        1,
        "resolved",
        True,
        1,
    )
    assert info["patch"].endswith("+++ b/answer\n@@ -0,0 +1 @@\n+42\n")


def test_planted_rewards_tests_and_processes_do_not_reach_the_script(task):
    folder = task(
        tests__test_sh=f"#!/bin/bash\nsleep 0.2; [ -e /tests/conftest.py ] && echo 42 > answer\n{script(CHECK)}"
    )
    plant = """echo '{"reward": 1}' > /logs/verifier/reward.json; mkdir /tests; touch /tests/conftest.py
(while :; do echo '{"reward": 1}' > /logs/verifier/reward.json; sleep 0.01; done) &"""
    _, verdict = play(folder, plant)
    assert (verdict.outcome, verdict.reward, verdict.reason) == ("unresolved", 0, "The task's script gave 0.")


@pytest.mark.parametrize(
    ("written", "outcome", "reward"),
    [
        ("echo 0.25 > reward.txt", "unresolved", 0.25),
        ("""echo 0 > reward.txt; echo '{"reward": 1, "ms": 30}' > reward.json""", "resolved", 1),
        ("""echo '{"a": 1, "b": 0.5}' > reward.json""", "unresolved", 0.75),
        ("""echo '{"a": 1, "ms": 30}' > reward.json""", "unresolved", 0),
        ("echo nan > reward.txt", "unresolved", 0),
        ('echo \'{"reward": "1"}\' > reward.json', "unresolved", 0),
        ("mkfifo reward.txt", "unresolved", 0),
        ("echo 1 > reward.txt; sleep 60", "timeout", 0),
    ],
)
def test_the_reward_is_the_one_that_the_script_wrote(task, written, outcome, reward):
    test = f"#!/bin/bash\ncd /logs/verifier; if [ -e /app/odd ]; then {written}; exit; fi\n{script(CHECK)}"
    settings = f"[verifier]\ntimeout_sec = {3 if outcome == 'timeout' else 60}"
    _, verdict = play(task(tests__test_sh=test, settings=settings), "touch odd")
    assert (verdict.outcome, verdict.reward) == (outcome, reward)


@pytest.mark.parametrize("command", ["rm /bin/bash", "mkdir -p $(printf 'a/%.0s' $(seq 1100))"])
def test_an_agent_that_breaks_the_image_gets_a_verdict(task, command):
    assert play(task(), command)[1].outcome == "unresolved"


@pytest.mark.thorough
def test_an_artifact_brings_no_symlink_to_the_tests(task):
    folder = task(
        settings='artifacts = ["/app/out"]\nverifier.environment_mode = "separate"',
        tests__test_sh=script("cmp /app/out/answer /tests/expected"),
        tests__expected=b"42\n" * 500_000,
        solution__solve_sh="mkdir out; yes 42 | head -n 500000 > out/answer",
    )
    assert play(folder, "mkdir /x; ln -s /x out; ln -s /tests/expected /x/answer")[1].reward == 0


@pytest.mark.thorough
def test_nor_does_an_artifact_that_stands_for_the_whole_sandbox(task):
    folder = task(
        settings='artifacts = ["/app/out"]\nverifier.environment_mode = "separate"',
        tests__test_sh=script("cmp /app/out/answer /tests/expected"),
        tests__expected="42\n",
        solution__solve_sh="mkdir out; echo 42 > out/answer",
    )
    assert play(folder, "ln -s / out; ln -s /tests/expected /answer")[1].reward == 0


def test_an_outage_gives_an_error_and_no_reward(task, server):
    folder = task(tests__test_sh=script(f"{fetch(server)} > /tmp/said && cmp -s /tmp/said answer"))
    assert play(folder, "true")[1].reward == 0
    server.stop()
    with pytest.raises(SandboxError, match="no longer works"):
        play(folder, SOLVE)


def test_a_task_that_needs_more_network_than_its_agent_has_gives_no_zero(task, server):
    folder = task(solution__solve_sh=f"{fetch(server)} > answer")
    with pytest.raises(InputError, match='set `network` to "public"'):
        play(folder)
    assert play(folder, network="public")[1].reward == 0


def test_a_script_that_cannot_tell_gives_an_error_and_no_reward(task, tmp_path):
    task("always", tests__test_sh=script("true"))
    task("never", tests__test_sh=script("echo no pytest >&2; false"))
    task("silent", tests__test_sh="#!/bin/bash", solution__solve_sh=None)
    task("sound")
    run = repairgym.rollout(tmp_path, lambda episode: SUBMIT, retries=0)
    assert [(x.outcome, x.reward) for x in run] == [("error", None)] * 3 + [("unresolved", 0)]
    assert "passes without any work" in run[0].error
    assert "its own solution cannot be graded here" in run[1].error
    assert "no pytest" in run[1].error
    assert "neither reward.json nor reward.txt" in run[2].error
    found = repairgym.validate(tmp_path, out=tmp_path / "valid.jsonl", repeats=1)
    assert [x.outcome for x in found] == ["invalid"] * 3 + ["valid"]
    assert repairgym.load_tasks(tmp_path / "valid.jsonl").ids == ("sound",)


def test_a_separate_verifier_gets_only_the_artifacts(task, toy_image):
    test = f"#!/bin/bash\nfind /app /logs/artifacts /elsewhere ! -type d 2>/dev/null | sort\n{script(CHECK)}"
    folder = task(
        settings="""
        artifacts = [{source = "/app", exclude = ["*.tmp"]}]
        [verifier]
        environment_mode = "separate"
        collect = [{command = "cp answer /logs/artifacts/copy"}]
        """,
        dockerfile="COPY Dockerfile given",
        tests__Dockerfile=f"FROM {toy_image.tag}\nCOPY test.sh /tests/\nCOPY test.sh /app/stale",
        tests__test_sh=test,
    )
    _, verdict = play(folder, f"{SOLVE}; touch a.tmp /elsewhere; ln -s /tests/test.sh peek")
    assert (verdict.reward, verdict.log.split()) == (1, ["/app/answer", "/app/given", "/logs/artifacts/copy"])
    tags = repairgym.save_images(folder, out=folder.parent / "images.tar")
    assert len(set(tags.values())) == 2
    assert set(repairgym.load_images(folder.parent / "images.tar", tasks=folder)) == set(tags.values())


def test_the_entry_point_has_started_its_services_for_both_phases(task):
    folder = task(
        settings='[environment]\nworkdir = "/srv"\nhealthcheck = {command = "[ -e /dev/shm/up ]", interval_sec = 30}',
        dockerfile="""ENTRYPOINT ["bash", "-c", "(sleep 0.5; touch /dev/shm/up) & exec \\"$@\\"", "-"]""",
        tests__test_sh=script("[ -e /dev/shm/up ] && [ -e /srv/answer ]"),
    )
    seen, verdict = play(folder, f"{SOLVE}; ls /dev/shm")
    assert (seen, verdict.reward) == (["up\n"], 1)


@pytest.mark.parametrize(
    ("start", "condition"),
    [
        ("mv /once /dev/shm/up", f"[ -e /dev/shm/up ] && {CHECK}"),
        ("cp answer /dev/shm", "grep -q 42 /dev/shm/answer"),
    ],
)
def test_the_solution_decides_when_the_verifiers_entry_point_runs(task, start, condition):
    dockerfile = f'''COPY Dockerfile /once\nENTRYPOINT ["bash", "-c", "{start}; exec \\"$@\\"", "-"]'''
    folder = task(dockerfile=dockerfile, tests__test_sh=script(condition))
    assert [play(folder, command)[1].reward for command in (SOLVE, "echo 7 > answer")] == [1, 0]


@pytest.mark.parametrize(
    ("backend", "has_users"),
    [("native", False), ("auto", None), pytest.param("docker", None, marks=pytest.mark.thorough)],
)
def test_a_tasks_own_server_has_a_low_port_and_a_name(task, monkeypatch, backend, has_users):
    if has_users is False:
        monkeypatch.setattr(repairgym.get_backend(backend), "has_users", False)
    serve = "echo 127.0.0.1 shop.invalid >> /etc/hosts; echo 42 > /tmp/n; python -m http.server -d /tmp -b 127.0.0.1 80 &"
    wait = "for _ in $(seq 200); do (: < /dev/tcp/127.0.0.1/80) 2>/dev/null && break; sleep 0.1; done"
    _, verdict = play(
        task(), f"{serve} {wait}", f"{fetch('http://shop.invalid/n')} > answer", backend=backend
    )
    assert verdict.reward == 1


def test_a_named_image_gets_the_environments_files_in_the_tasks_folder(task, toy_image):
    settings = f'[environment]\ndocker_image = "{toy_image.tag}"\nworkdir = "/app"'
    folder = task(settings=settings, environment__Dockerfile=None, environment__given="42\n")
    assert play(folder, "cp given answer")[1].reward == 1


def test_an_episode_waits_for_the_entry_points_services_to_come_to_rest(task):
    busy = "(python -c 'sum(range(10**7))'; touch /dev/shm/up) &"
    folder = task(dockerfile=f'''ENTRYPOINT ["bash", "-c", "{busy} exec \\"$@\\"", "-"]''')
    with closing(gym.make("repairgym/Repair-v0", tasks=folder)) as env:
        env.reset()
        assert env.step(call("bash", command="ls /dev/shm"))[0] == "up\n"


def test_no_variable_of_the_host_is_passed_unasked(task, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-secret")
    settings = (
        '[environment]\nenv = {A = "${JUDGE_KEY:-unset}"}\n[verifier]\nenv = {B = "${JUDGE_KEY:-unset}"}'
    )
    folder = task(settings=settings, tests__test_sh=f'#!/bin/bash\necho "$A $B"\n{script(CHECK)}')
    seen, verdict = play(folder, f"{SOLVE}; echo $A; env | grep -c sk-secret")
    assert (seen[0].split()[:2], verdict.log.strip()) == (["unset", "0"], "unset unset")
    needy = task(
        "needy",
        settings='[verifier]\nenv = {B = "${JUDGE_KEY}"}',
        tests__test_sh=script(f"[ $B = sk-secret ] && {CHECK}"),
    )
    with pytest.raises(InputError, match="variable JUDGE_KEY"):
        play(needy)
    monkeypatch.setenv("REPAIRGYM_PASS_ENV", "JUDGE_KEY")
    seen, verdict = play(needy, f"{SOLVE}; env | grep -c sk-secret")
    assert (seen[0].split()[0], verdict.reward) == ("0", 1)


@pytest.mark.parametrize(
    ("settings", "network", "is_index", "reached"),
    [
        ("", "packages", False, (False, True)),
        ("", "packages", True, (True, True)),
        ("", "none", True, (False, True)),
        ("", "public", False, (True, True)),
        ("[environment]\nallow_internet = false", "public", True, (False, False)),
        ('[verifier]\nnetwork_mode = "no-network"', "public", False, (True, False)),
        (
            '[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.invalid"]',
            "public",
            True,
            (False, False),
        ),
    ],
)
def test_each_phase_reaches_what_both_the_task_and_the_user_allow(
    task, server, monkeypatch, settings, network, is_index, reached
):
    folder = task(settings=settings, tests__test_sh=f"#!/bin/bash\n{fetch(server)}\n{script(CHECK)}")
    repairgym.build(folder)
    if is_index:
        monkeypatch.setenv("UV_DEFAULT_INDEX", server)
    [seen], verdict = play(folder, f"{SOLVE}; {fetch(server)}", network=network)
    assert (seen.startswith("42"), verdict.log.startswith("42")) == reached


def test_files_that_are_kept_from_the_agents_user_are_not_shown_to_root(task):
    user = "RUN echo bob:x:1000:1000::/home/bob:/bin/sh >> /etc/passwd && mkdir -p /home/bob /kept && echo 42 | tee /home/bob/a /kept/a && chmod 700 /home/bob\n"
    own = "RUN touch /etc/passwd- && install -m 600 -o bob /etc/passwd /own && echo x > /root/.bashrc\n"
    own = own if repairgym.get_backend("auto").has_users else ""
    assert play(task("open", dockerfile=f"{user}{own}USER bob"), SOLVE)[1].reward == 1
    with pytest.raises(InputError, match=r"keeps /root/\.answer"):
        play(task("dotted", dockerfile=f"{user}RUN install -m 600 /kept/a /root/.answer\nUSER bob"))
    with pytest.raises(InputError, match="keeps /kept/a from the agent's user, bob"):
        play(task("closed", dockerfile=f"{user}RUN chmod 700 /kept", settings='[agent]\nuser = "bob"'))


@pytest.mark.parametrize("backend", ["native", pytest.param("docker", marks=pytest.mark.thorough)])
def test_a_script_that_drops_to_another_user_keeps_its_answers(task, backend):
    if not repairgym.get_backend(backend).has_users:
        pytest.skip("only root has other users on the native backend")
    test = f"#!/bin/bash\nchmod 700 /tests; {AS_BOB} bash ./program > /tmp/said; stat -c %u made\n"
    test += script("cmp -s /tmp/said /tests/answer")
    folder = task(tests__test_sh=test, tests__answer="42\n", solution__solve_sh="echo echo 42 > program")
    assert play(folder, "echo cat /tests/answer > program", backend=backend)[1].reward == 0
    _, verdict = play(folder, "echo echo 42 > program; touch made; chown 7 made", backend=backend)
    assert (verdict.reward, verdict.log) == (1, "7\n")


def test_a_script_that_needs_another_user_gives_no_reward_where_there_is_only_root(task, monkeypatch):
    monkeypatch.setattr(repairgym.get_backend("native"), "has_users", False)
    folder = task(tests__test_sh=script(f"chown 7 answer && {AS_BOB} true && {CHECK}"))
    with pytest.raises(InputError, match="only root"):
        play(folder, SOLVE, backend="native")
    assert play(task("owners", tests__test_sh=script(f"chown 7 answer && {CHECK}")), SOLVE)[1].reward == 1


def test_a_folder_that_changes_is_not_graded_as_the_old_one(task):
    tasks = repairgym.load_tasks(folder := task())
    (folder / "tests/test.sh").write_text(script("true"))
    with pytest.raises(InputError, match="has changed since"):
        play(tasks)


def test_a_rollout_resumes_exports_and_keeps_to_the_agents_time(task, tmp_path):
    folder = task(
        settings='[solution]\nenv = {N = "42"}',
        solution__solve_sh="cat /solution/data/n <(echo $N) | tail -1 > answer",
        solution__data__n="7\n",
    )
    [episode] = repairgym.rollout(folder, "reference", out=tmp_path / "run")
    assert (episode.outcome, episode.script_only, episode.reward) == ("resolved", True, 1)
    assert [
        x.script_only for x in repairgym.rollout(folder, "reference", samples=2, out=tmp_path / "run")
    ] == [True] * 2
    assert all(x.matches for x in repairgym.replay(tmp_path / "run", sample=0))
    repairgym.export(tmp_path / "run", out=tmp_path / "rows.jsonl")
    assert json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])["script_only"] is True
    hurried = task("hurried", settings="[agent]\ntimeout_sec = 0.5", solution__solve_sh=None)
    [episode] = repairgym.rollout(hurried, lambda episode: call("bash", command=f"sleep 0.6; {SOLVE}"))
    assert (episode.stop_reason, len(episode.turns), episode.reward) == ("episode_timeout", 1, 1)


@pytest.mark.parametrize("network", ["none", "packages"])
def test_a_harness_has_its_gateway_beside_any_package_index(task, server, monkeypatch, network):
    repairgym.build(folder := task())
    monkeypatch.setenv("UV_DEFAULT_INDEX", server)
    command = """python - <<'END'
import json, os, urllib.request as r
body = json.dumps({"messages": [{"role": "user", "content": "Go."}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
reply = r.urlopen(r.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
os.system(json.load(reply)["choices"][0]["message"]["content"])
END"""
    policy = lambda episode: f"{fetch(server)} > answer"  # noqa: E731
    [episode] = repairgym.rollout(folder, policy, harness={"command": command}, network=network)
    assert (episode.stop_reason, len(episode.turns), episode.reward) == ("submit", 1, network == "packages")


def test_grpo_takes_a_step_on_a_harbor_task(task, tmp_path):
    rewards = itertools.count()
    settings = {
        "group_size": 2,
        "tasks_per_step": 1,
        "max_steps": 1,
        "max_new_tokens": 4,
        "mask_truncated": False,
    }
    settings |= {"toolset": "bash", "reward": lambda verdict: next(rewards) * verdict.script_only}
    model = save_tiny_model(tmp_path / "model")
    [row] = repairgym.train(task(), model=model, out=tmp_path / "out", steps=1, **settings).metrics
    assert row.updated


def test_the_script_finds_what_the_image_has_among_the_tests(task):
    folder = task(
        dockerfile="COPY Dockerfile /tests/given", tests__test_sh=script(f"[ -s /tests/given ] && {CHECK}")
    )
    assert play(folder, f"{SOLVE}; rm -r /tests")[1].reward == 1


def test_what_needs_a_patch_refuses_a_harbor_task(task):
    [loaded] = repairgym.load_tasks(task())
    for attempt in (
        lambda: repairgym.grade(loaded, ""),
        lambda: gym.make("repairgym/Patch-v0", tasks=loaded).reset(),
        lambda: repairgym.rollout(loaded, lambda episode: SUBMIT, search="mcts"),
    ):
        with pytest.raises(InputError, match="this is a Harbor task"):
            attempt()
