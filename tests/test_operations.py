"""What befalls a long run, from the command down to the sandbox, on each backend."""

import json
import os
import re
import secrets
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import gymnasium as gym
import pytest
from agents.scripted_server import DROP, ScriptedServer

import repairgym
from repairgym import Limits, SetupError, evaluate, get_backend, load_run, rollout
from repairgym.harness.prepare import prepare
from repairgym.sandbox.native import find_bubblewrap

from leftovers import kill_from_outside, left_by, processes_with
from projects import BUGGY, FIX, FIXED, PROGRAM, SUBMIT, call, cli, diff, eventually
from verdicts import CALC, WRONG

DOCKER_IS_SLOW = ["native", pytest.param("docker", marks=pytest.mark.thorough)]


def unseen(source):
    """A patch that no cached result answers."""
    return diff({CALC: f"{source}# {secrets.token_hex()}\n"})


class Doomed:
    """A real backend, whose first few sandboxes are killed as they get their first command."""

    def __init__(self, backend, deaths):
        self._backend, self.deaths = get_backend(backend), deaths

    def start(self, *given, **options):
        sandbox = self._backend.start(*given, **options)
        run = sandbox.run

        def die_and_run(*given, **options):
            if self.deaths:
                self.deaths -= 1
                kill_from_outside(sandbox)
            return run(*given, **options)

        sandbox.run = die_and_run
        return sandbox


PLAYER = f"""
import os, pathlib
from repairgym.store.scratch import Scratch

def act(episode):
    pathlib.Path("owned").write_text(str(Scratch.current().owned))
    with open("played", "a") as file:
        print(episode.sample, file=file)
    if episode.sample >= 2 and (seconds := os.environ.get("HOLD")):
        return {call("bash", command="sleep SECONDS")!r}.replace("SECONDS", seconds)
    return {FIX + SUBMIT!r}
"""


def test_a_killed_rollout_leaves_nothing_and_resumes_with_nothing_lost_or_doubled(
    toy_task, toy_image, backend, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.json").write_text(toy_task.model_dump_json())
    (tmp_path / "player.py").write_text(PLAYER)
    arguments = "rollout tasks.json --policy python:player:act --samples 4 --workers 2 --out run --backend"
    arguments, seconds = [*arguments.split(), backend], f"778.{os.getpid()}"

    def recorded():
        return [json.loads(line) for line in (tmp_path / "run/episodes.jsonl").read_text().splitlines()]

    with subprocess.Popen([PROGRAM, *arguments], env=os.environ | {"HOLD": seconds}) as runner:
        try:
            eventually(lambda: len(processes_with(f"sleep\0{seconds}")) == 2 and len(recorded()) == 2)
            owned = (tmp_path / "owned").read_text()
            assert left_by(owned)
        finally:
            runner.kill()
    eventually(lambda: not processes_with(f"sleep\0{seconds}") and not processes_with(owned))
    before = recorded()
    (tmp_path / "played").unlink()

    cli(*arguments)
    assert sorted((tmp_path / "played").read_text().split()) == ["2", "3"]
    assert recorded()[:2] == before
    assert sorted((row["sample"], row["reward"]) for row in recorded()) == [(n, 1.0) for n in range(4)]
    eventually(lambda: not left_by(owned) and not left_by((tmp_path / "owned").read_text()))
    assert not os.path.exists(owned)


def test_a_changed_patch_in_the_same_folder_gets_its_own_verdict(toy_task, backend, tmp_path):
    patches = unseen(WRONG), unseen(FIXED)
    reports = [evaluate(toy_task, {"calc-1": patch}, out=tmp_path, backend=backend) for patch in patches]
    assert [report["outcomes"] for report in reports] == [{"unresolved": 1}, {"resolved": 1}]
    assert (tmp_path / "None/calc-1/patch.diff").read_text() == patches[1]


def test_a_sandbox_that_dies_in_grading_is_replaced_and_at_last_an_error(
    toy_task, toy_image, backend, tmp_path
):
    predictions, doomed = {"calc-1": unseen(FIXED)}, Doomed(backend, deaths=4)
    report = evaluate(toy_task, predictions, out=tmp_path, backend=doomed)
    assert (report["error_ids"], report["unresolved_ids"], doomed.deaths) == (["calc-1"], [], 1)
    assert "was lost" in report["errors"][0]["reason"]
    report = evaluate(toy_task, predictions, out=tmp_path, backend=doomed)
    assert (report["resolved_ids"], report["error_ids"], doomed.deaths) == (["calc-1"], [], 0)


def test_a_sandbox_that_dies_in_an_episode_is_retried_counted_and_never_a_reward(
    toy_task, toy_image, backend, tmp_path
):
    def act(episode):
        return call("bash", command="true") + FIX + SUBMIT

    progress = []
    settings = {"samples": 2, "workers": 1, "retries": 1, "out": tmp_path, "on_progress": progress.append}
    run = rollout(toy_task, act, backend=Doomed(backend, deaths=3), **settings)
    assert [(x.outcome, x.reward, x.attempts) for x in run] == [("error", None, 2), ("resolved", 1.0, 2)]
    assert "was lost" in run[0].error
    assert (progress[-1].errors, progress[-1].resolved) == (1, 1)


def test_a_model_server_that_dies_costs_no_reward_and_the_run_resumes(
    toy_task, toy_image, backend, tmp_path, monkeypatch
):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def play(server, **settings):
        settings |= {"backend": backend, "out": tmp_path, "workers": 1, "retries": 1, "retry_timeout": 0.02}
        run = rollout(toy_task, "openai:scripted", base_url=server.url, samples=3, **settings)
        return [(episode.reward, episode.attempts) for episode in run]

    # One episode is answered, the next is dropped at each try, and then the server is gone.
    answers = iter([FIX + SUBMIT])
    with ExitStack() as serving:
        server = serving.enter_context(ScriptedServer(lambda _: next(answers, DROP)))
        with pytest.raises(SetupError, match="openai:scripted"):
            play(server, on_result=lambda episode: episode.error and serving.close())
    kept = [(x.outcome, x.reward, x.attempts) for x in load_run(tmp_path)]
    assert kept == [("resolved", 1.0, 1), ("error", None, 2)]
    with ScriptedServer(lambda _: FIX + SUBMIT) as server:
        assert (play(server), server.served) == ([(1.0, 1)] * 3, 2)


def test_a_hang_that_the_patch_causes_is_its_own_failure(toy_task, backend):
    hang = diff({CALC: BUGGY.replace("a - b", "__import__('time').sleep(99) if b else a + b")})
    report = evaluate(toy_task, {"calc-1": hang}, backend=backend, limits=Limits(test_timeout=4))
    assert (report["outcomes"], report["unresolved_ids"]) == ({"timeout": 1}, ["calc-1"])


def test_many_resets_at_once_each_get_a_sandbox_of_their_own(toy_task, toy_image, backend, monkeypatch):
    count, starting, crowds = 12, set(), []
    if backend == "docker":
        monkeypatch.setattr("repairgym.sandbox.docker.usable_cpus", lambda: 1)
        backend = type(get_backend("docker"))()
        create = backend.client.create_container

        def counted(*given, **options):
            starting.add(threading.get_ident())
            crowds.append(len(starting))
            try:
                return create(*given, **options)
            finally:
                starting.discard(threading.get_ident())

        monkeypatch.setattr(backend.client, "create_container", counted)
    together = threading.Barrier(count, timeout=300)

    def play(number):
        with gym.make("repairgym/Repair-v0", tasks=toy_task, backend=backend) as env:
            together.wait()
            env.reset()
            env.step(call("bash", command=f"echo {number} >> mine"))
            together.wait()
            return env.step(call("bash", command="cat mine"))[0]

    with ThreadPoolExecutor(count) as threads:
        assert list(threads.map(play, range(count))) == [f"{number}\n" for number in range(count)]
    assert backend == "native" or max(crowds) <= 2, "The engine gets two starts a core, and the rest wait."


@pytest.fixture
def unbuilt(toy_task, own_store, tmp_path):
    """A task file whose image lacks only its snapshot layer."""
    task = toy_task.model_copy(update={"base_commit": "v1.1", "patch": "", "test_patch": ""})
    (tmp_path / "tasks.json").write_text(task.model_dump_json())
    return tmp_path / "tasks.json"


@pytest.mark.parametrize("backend", DOCKER_IS_SLOW)
def test_two_processes_build_once_and_share_all_layers_but_the_snapshots(toy_task, unbuilt, backend):
    script = "import sys, logging, repairgym; logging.basicConfig(level=20); repairgym.build(sys.argv[1], backend=sys.argv[2])"
    command = [sys.executable, "-c", script, unbuilt, backend]
    builders = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    logs = "".join(builder.communicate()[1] for builder in builders)
    assert [builder.returncode for builder in builders] == [0, 0], logs
    assert logs.count("Committing the snapshot") == 1
    ours, theirs = prepare(repairgym.load_tasks(unbuilt)[0]).image, prepare(toy_task).image
    get_backend("docker").unload(ours.tag)
    assert ours.layers[:-1] == theirs.layers[:-1]
    assert ours.layers[-1] != theirs.layers[-1]


def on_a_small_disk(folder, size, then, keeping=()):
    """A command prefix, under which `folder` is a file system of its own. `then` looks at it afterwards."""
    kept = [word for file in keeping for word in ("--ro-bind", file, file)]
    disk = [find_bubblewrap(), "--dev-bind", "/", "/", "--size", str(size), "--tmpfs", folder, *kept]
    return [*disk, "sh", "-c", f'"$@" >&2; status=$?; cd {folder}; {then}; exit $status', "-"]


@pytest.mark.parametrize("backend", DOCKER_IS_SLOW)
def test_a_disk_that_fills_in_a_build_keeps_no_half_layer(unbuilt, own_store, backend):
    entries = sorted(path for kind in ("images", "layers", "steps") for path in own_store.glob(f"{kind}/*"))
    listing = (
        "find $PWD -type f -size +0 ! -path '*/programs/*' ! -path '*/resolutions/*' ! -path '*/contents/*'"
    )
    prefix = on_a_small_disk(own_store, 4 << 10, listing, keeping=[*entries, *own_store.glob("programs")])
    # The chunks stay on the real disk. The lock's record fills the small one, and leaves the manifest no room.
    prefix[prefix.index("sh") : prefix.index("sh")] = [
        "--bind",
        own_store / "contents",
        own_store / "contents",
    ]
    done = cli("build", unbuilt, "--backend", backend, prefix=prefix, status=1)
    assert "Committing the snapshot" in done.stderr
    assert "No space left on device. Free some space, or set REPAIRGYM_HOME" in " ".join(done.stderr.split())
    assert sorted(done.stdout.splitlines()) == list(map(str, entries))


def test_a_disk_that_fills_in_an_evaluation_keeps_no_half_verdict(toy_task, toy_image, backend, tmp_path):
    (tmp_path / "tasks.json").write_text(toy_task.model_dump_json())
    large = unseen(FIXED + "# More than the disk holds.\n" * 10_000)
    (tmp_path / "predictions.jsonl").write_text(json.dumps({"instance_id": "calc-1", "model_patch": large}))
    arguments = [tmp_path / "tasks.json", "-p", tmp_path / "predictions.jsonl", "--backend", backend]
    prefix = on_a_small_disk(tmp_path / "small", 128 << 10, "cp -a out ../moved")
    done = cli("eval", *arguments, "--out", tmp_path / "small/out", prefix=prefix, status=1)
    assert re.search("No space left.*resume", " ".join(done.stderr.split()))
    assert json.loads((tmp_path / "moved/report.json").read_text())["pending_ids"] == ["calc-1"]
    assert evaluate(toy_task, {"calc-1": large}, out=tmp_path / "moved")["resolved_ids"] == ["calc-1"]
