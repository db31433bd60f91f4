"""A sandbox that stood still while its tests ran gives no verdict, and no cached result."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest

import repairgym
from repairgym.harness.testing import running
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import SuiteJob
from repairgym.sandbox.docker import connect

from projects import diff, eventually

# In the run that is paused it waits for a process that is then killed, and so fails.
TEST = """import os, subprocess

from calc import add


def test_sum_of_two_and_three():
    if os.path.exists("/tmp/wait"):
        assert subprocess.run(["bash", "-c", "exec -a {name} sleep infinity"]).returncode == 0
    assert add(2, 3) == 5
"""


def named(name):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cmdline()[:1] == [name]:
                return process
    return None


@pytest.mark.parametrize(
    ("backend", "target"), [("native", "guest"), ("native", "test"), ("docker", "container")]
)
def test_a_run_that_was_paused_is_made_again(toy_task, monkeypatch, backend, target):
    name, real, paused = secrets.token_hex(8), running.run_request, []
    # With no reference fix to compare times with, only the pause itself can tell.
    hidden = diff({"tests/test_sum.py": TEST.format(name=name)})
    task = toy_task.model_copy(update={"patch": "", "test_patch": hidden})

    def pause(sandbox):
        eventually(lambda: named(name))
        sleeper = named(name)
        if target == "container":
            pause, resume = (partial(x, sandbox._channel._id) for x in (connect().pause, connect().unpause))
        else:
            guest = next(x for x in sleeper.parents() if x.parent().name() == "bwrap")
            pause, resume = (guest.suspend, guest.resume) if target == "guest" else (sleeper.suspend, str)
        pause()
        try:
            time.sleep(2)
        finally:
            resume()
            sleeper.kill()

    def run_request(sandbox, *arguments):
        if paused:
            return real(sandbox, *arguments)
        sandbox.write("/tmp/wait", b"")
        with ThreadPoolExecutor(1) as thread:
            paused.append(thread.submit(pause, sandbox))
            return real(sandbox, *arguments)

    monkeypatch.setattr(running, "run_request", run_request)
    assert repairgym.grade(task, toy_task.patch, backend=backend).resolved
    paused[0].result()


def test_a_run_that_is_always_paused_is_judged_but_not_stored(toy_task, monkeypatch):
    runs = []
    monkeypatch.setattr(SuiteJob, "run", lambda *_: runs.append(1) or TestRun(paused=True))
    task, patch = toy_task.model_copy(update={"patch": ""}), diff({"README.md": secrets.token_hex()})
    assert [repairgym.grade(task, patch).outcome for _ in range(2)] == ["unresolved"] * 2
    assert len(runs) == 6
