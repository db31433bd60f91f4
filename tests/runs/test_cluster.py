"""Jobs are closures, since a node cannot import a test module."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

from repairgym import BuildError, InputError, SandboxError, SetupError, evaluate, rollout, select, validate
from repairgym.runs.driver import run_jobs
from repairgym.store.scratch import Scratch

from cluster import add_node
from projects import BUGGY, FIX, FIXED, SUBMIT, call, cli, diff, eventually, has_ended


def test_items_go_to_the_node_that_holds_them(ray_cluster):
    def node(_):
        return os.environ["NODE_NAME"]

    items = ["second", "first", "first", "second"]
    found = run_jobs(node, items, 2, "ray", lambda item: item == node(item))
    assert sorted(found) == sorted(zip(items, items, strict=True))


def test_workers_remove_their_scratch_when_the_work_is_done(ray_cluster):
    def scratch(_):
        return Scratch.current().new_folder()

    folders = [folder for _, folder in run_jobs(scratch, range(2), 1, "ray")]
    assert [folder.parent.exists() for folder in folders] == [False, False]


def test_a_failure_stays_with_its_item_or_its_node(ray_cluster):
    def job(item):
        if item == "fatal":
            os._exit(1)
        if os.environ["NODE_NAME"] == "second":
            raise SetupError("No sandbox starts.")
        if item == "broken":
            raise BuildError("No compiler.")
        return item

    found = dict(run_jobs(job, ["a", "b", "broken", "fatal", "c"], 1, "ray"))
    assert [found[item] for item in "abc"] == ["a", "b", "c"]
    assert (type(found["broken"]), type(found["fatal"])) == (BuildError, SandboxError)


def test_what_no_node_can_do_is_raised(ray_cluster):
    def job(_):
        raise SetupError("No sandbox starts.")

    with pytest.raises(SetupError, match="No sandbox starts"):
        list(run_jobs(job, range(9), 1, "ray"))
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent"):
        list(run_jobs(lambda _: lock, [0], 1, "ray"))


def test_eval_and_validate_give_the_in_process_results(ray_cluster, toy_task, tmp_path):
    patches = [FIXED, BUGGY.replace("a - b", "a * b"), BUGGY]
    predictions = [
        {"instance_id": f"t{n}", "model_name_or_path": "m", "model_patch": diff({"calc/__init__.py": text})}
        for n, text in enumerate(patches)
    ]
    (tmp_path / "predictions.json").write_text(json.dumps(predictions))
    tasks = [toy_task.model_copy(update={"instance_id": f"t{n}"}) for n in range(3)]
    to_vet = [
        tasks[0],
        tasks[1].model_copy(
            update={
                "patch": diff({"docs/index.txt": "Nothing.\n"}),
                "test_patch": "",
                "fail_to_pass": toy_task.pass_to_pass,
            }
        ),
    ]

    def results(executor):
        out = tmp_path / executor[:3]
        report = evaluate(tasks, tmp_path / "predictions.json", out=out, executor=executor, workers=1)
        found = validate(to_vet, out=out / "valid.jsonl", repeats=1, executor=executor, workers=1)
        return report, found, (out / "valid.jsonl").read_text(), (out / "verdicts.jsonl").read_text()

    report, found, *_ = expected = results("local")
    assert [report[f"{kind}_ids"] for kind in ("resolved", "unresolved", "empty_patch")] == [
        ["t0"],
        ["t1"],
        ["t2"],
    ]
    assert [each.outcome for each in found] == ["valid", "invalid"]
    assert results(f"ray:{ray_cluster.address}") == expected


def test_select_ranks_on_the_nodes_and_resumes_here(ray_cluster, toy_task, tmp_path):
    def likes_sums_on_a_node(_, candidates):
        assert "NODE_NAME" in os.environ
        return [float("+    return a + b" in x.patch) for x in candidates]

    def choose(executor):
        options = {"verifiers": [likes_sums_on_a_node, "vote"], "executor": executor}
        return select([toy_task], {"calc-1": [wrong, right, wrong]}, out=tmp_path / "out.jsonl", **options)

    wrong, right = (diff({"calc/__init__.py": x}) for x in (BUGGY.replace("a - b", "a * b"), FIXED))
    report = choose("ray")
    assert (report["tasks"]["calc-1"]["chosen"], report["tasks"]["calc-1"]["failed_verifiers"]) == (1, [])
    assert json.loads((tmp_path / "out.jsonl").read_text())["model_patch"] == right
    assert choose("local") == report


def test_a_rollout_gives_the_in_process_results_though_a_node_is_killed(ray_cluster, toy_task, tmp_path):
    stuck = tmp_path / "stuck"
    scripts = [[FIX, SUBMIT], [SUBMIT], [call("write", path="new.py", content="x = 1\n"), SUBMIT]]

    def act(episode):
        if os.environ.get("NODE_NAME") == "doomed" and episode.turn:
            stuck.write_text(str(os.getpid()))
            time.sleep(600)
        while os.environ.get("NODE_NAME") == "first" and episode.sample > 7 and not stuck.exists():
            time.sleep(0.1)
        return scripts[episode.sample % 3][episode.turn]

    def kill_midway():
        eventually(lambda: stuck.exists() and stuck.read_text())
        left.extend([worker := psutil.Process(int(stuck.read_text())), *worker.children(recursive=True)])
        ray_cluster.remove_node(doomed, allow_graceful=False)

    def results(run):
        return [each.model_dump(exclude={"timings": True, "turns": True, "tests": True}) for each in run]

    expected, left = results(rollout(toy_task, act, samples=15)), []
    ray_cluster.remove_node(*ray_cluster.worker_nodes)
    doomed = add_node(ray_cluster, "doomed")
    killer = threading.Thread(target=kill_midway)
    killer.start()
    run = rollout(toy_task, act, samples=15, workers=2, executor="ray", out=tmp_path / "run")
    killer.join()
    assert results(run) == expected
    assert {each.outcome for each in run} == {"resolved", "empty_patch", "unresolved"}
    assert len((tmp_path / "run/episodes.jsonl").read_text().splitlines()) == 15
    assert len(left) > 1
    eventually(lambda: all(map(has_ended, left)))


def test_a_cluster_of_our_own_stays_on_loopback_and_ends_with_us(tmp_path):
    script = (
        "from repairgym.runs.driver import run_jobs\n"
        "print(list(run_jobs(abs, [-2], 1, 'ray')), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as driver:
        try:
            assert "[(-2, 2)]\n" in driver.stdout
            started = psutil.Process(driver.pid).children(recursive=True)
            services = [x for x in started if x.name() in ("gcs_server", "raylet")]
            sockets = [each for process in services for each in process.net_connections()]
            assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} - {"::1"} == {"127.0.0.1"}
            # Ray's API server would ask cloud metadata services.
            own = [x for x in psutil.Process(driver.pid).children() if not has_ended(x)]
            assert not [x for x in own if "dashboard.py" in " ".join(x.cmdline()[:4])]
        finally:
            driver.kill()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            if process.name().endswith("Agent"):  # Ray's two agents take a minute to notice.
                process.kill()
    eventually(lambda: all(map(has_ended, started)))


def test_a_wrong_address_is_found_at_once(toy_task, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(toy_task.model_dump_json())
    command = ("validate", tmp_path / "tasks.jsonl", "--out", tmp_path / "valid.jsonl", "--executor")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"ray:127.0.0.1:{deaf.getsockname()[1]}"
        assert "No Ray cluster answers" in cli(*command, address, status=1).stderr
    assert "Write HOST:PORT" in cli(*command, "ray:head", status=2).stderr
