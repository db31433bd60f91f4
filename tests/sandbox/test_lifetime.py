"""Nothing outlives its owner, and a failure of ours is never a reward."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from repairgym.errors import SandboxError
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.native import NativeBackend
from repairgym.sandbox.protocol import Limits
from repairgym.store.scratch import Scratch

from leftovers import containers_of, kill_from_outside, left_by, processes_with
from projects import FIX, SUBMIT, call, eventually, shell

RUNNER = """
import sys, gymnasium, repairgym
from repairgym.store.scratch import Scratch
task = repairgym.Task.model_validate_json(sys.argv[1])
env = gymnasium.make("repairgym/Repair-v0", tasks=task, backend=sys.argv[2])
env.reset()
print(Scratch.current().owned, flush=True)
env.step({"name": "bash", "arguments": {"command": sys.argv[3]}})
"""


def test_a_runner_that_exits_without_closing_leaves_nothing_behind(toy_task, toy_image, backend):
    seconds = f"777.{os.getpid()}"
    arguments = [sys.executable, "-c", RUNNER, toy_task.model_dump_json(), backend, f"sleep {seconds} &"]
    owned = Path(subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout.strip())
    assert not owned.exists()
    eventually(lambda: not processes_with(f"sleep\0{seconds}") and not left_by(owned))


def test_closing_the_last_env_leaves_no_spare(make_env, backend):
    owned = Scratch.current().owned
    env = make_env(backend)
    env.step(FIX)
    env.step(SUBMIT)
    env.reset()
    assert containers_of(owned) or processes_with(str(owned))
    env.close()
    assert (containers_of(owned), processes_with(str(owned))) == ([], [])


def test_a_sandbox_outlives_the_thread_that_started_it(toy_image):
    started = []
    thread = threading.Thread(target=lambda: started.append(get_backend("native").start(toy_image, Limits())))
    thread.start()
    thread.join()
    assert shell(started[0], "sleep 0.1; echo alive") == "alive\n"
    started[0].close()


def test_a_bubblewrap_that_is_killed_as_it_forks_leaves_no_child(toy_image, tmp_path, monkeypatch):
    """It lets its child go on only after writing to --info-fd, which a full pipe holds up."""
    os.mkfifo(pipe := tmp_path / "pipe")
    full = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    os.write(full, bytes(1 << 20))
    backend, held = NativeBackend(), tmp_path / "bwrap"
    held.write_text(f'#!/bin/bash\nexec {backend._bwrap} --setenv HELD {pipe} --info-fd 99 "$@" 99>{pipe}\n')
    held.chmod(0o755)
    monkeypatch.setattr(backend, "_bwrap", str(held))

    def forked():
        return [x for x in psutil.Process().children() if str(pipe) in x.cmdline() and x.children()]

    with ThreadPoolExecutor(1) as threads:
        starting = threads.submit(backend.start, toy_image, Limits())
        eventually(forked)
        forked()[0].kill()
        with pytest.raises(SandboxError, match=r"did not start: (?!timed out)"):
            starting.result()
    os.close(full)
    eventually(lambda: not processes_with(str(pipe)))


def test_a_sandbox_killed_from_outside_is_a_retryable_error(make_env, backend):
    env = make_env(backend)
    kill_from_outside(env.unwrapped._workspace.sandbox)
    with pytest.raises(SandboxError, match="was lost") as caught:
        env.step(SUBMIT)
    assert caught.value.retryable
    env.reset()
    assert env.step(call("bash", command="echo again"))[0] == "again\n"


def test_a_crash_that_the_agent_causes_is_a_verdict(make_env):
    env = make_env(limits=Limits(disk_mb=16))
    _, reward, terminated, _, info = env.step(call("bash", command="truncate -s 16M $(seq 200); sleep 20"))
    assert (reward, terminated, info["outcome"], info["stop_reason"]) == (0.0, True, "empty_patch", "crash")
