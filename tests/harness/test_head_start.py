"""A runner that was loaded before the patch arrived gives what one that starts afterwards gives."""

import pytest

from repairgym import Entry, Limits, get_backend
from repairgym.harness.testing import running
from repairgym.harness.testing.running import Suite, SuiteJob
from repairgym.languages.python.pytest_runner import PYTEST
from repairgym.patches.changes import Blob
from repairgym.sandbox import pool as pooling
from repairgym.sandbox.client import GuestSandbox
from repairgym.sandbox.protocol import HeadStart

from projects import FIX, SUBMIT, call, shell

WAITS = "echo $$ > /tmp/pid; echo before; echo >&3; cat; cat /tmp/late; exit 7"
SURROUNDINGS = b"""
import os, signal, sys

def test_it():
    with open("/tmp/seen", "w") as file:
        descriptors = {x: os.path.realpath("/proc/self/fd/" + x).partition(":")[0] for x in "0"}
        handlers = [str(signal.getsignal(x)) for x in (signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE)]
        family = os.getppid(), os.getpgid(0) == os.getpid(), len(os.listdir("/proc/self/fd"))
        modules = sorted(x for x in sys.modules if "." not in x and not x.startswith("test_"))
        raise AssertionError([family, descriptors, handlers, modules, sorted(os.environ), sys.path])
"""


def test_a_command_that_was_started_ahead_goes_on_when_it_is_run(sandbox):
    sandbox.start_ahead(HeadStart(WAITS, (Entry("/tmp/late", 0o100644, 0, b"early"),)))
    pid = sandbox.read("/tmp/pid")
    sandbox.write("/tmp/late", b"late")
    result = sandbox.run(WAITS, timeout=60)
    assert (result.exit_code, result.output, sandbox.read("/tmp/pid")) == (7, "before\nlate", pid)


def test_another_command_ends_it_and_one_that_has_ended_starts_again(start_sandbox):
    sandbox = start_sandbox("native")
    sandbox.start_ahead(HeadStart(WAITS, ()))
    assert shell(sandbox, "kill -0 $(cat /tmp/pid) 2>/dev/null || echo gone") == "gone\n"
    sandbox, leaves = start_sandbox("native"), "[ -p /dev/stdin ] && exit 1; echo afresh"
    sandbox.start_ahead(HeadStart(leaves, ()))
    assert shell(sandbox, leaves) == "afresh\n"


def test_its_time_limit_ends_it(native_sandbox):
    command = "echo >&3; cat; exec sleep 1000"
    native_sandbox.start_ahead(HeadStart(command, ()))
    assert native_sandbox.run(command, timeout=0.1).stopped_by == "time"
    assert shell(native_sandbox, "grep -l '^sleep' /proc/[0-9]*/comm || true") == ""


@pytest.fixture
def both_ways(toy_image, monkeypatch):
    """Gives a job's results without a head start, and with one."""

    def both_ways(files, image=toy_image):
        job = SuiteJob({x: Blob(y) for x, y in files.items()}, Suite(("tests/test_it.py",)), PYTEST)
        cold = job.run(get_backend("native"), image, Limits())
        with monkeypatch.context() as patched:
            patched.setattr(running.pool(), "take", lambda *x, head_start: pooling._start(*x, head_start))
            return cold.tests, job.run(get_backend("native"), image, Limits()).tests

    return both_ways


def test_the_tests_find_the_same_process_either_way(both_ways):
    cold, warm = both_ways({"tests/test_it.py": SURROUNDINGS})
    assert "[(1, True, " in cold["tests/test_it.py::test_it"].message
    assert warm == cold


def test_a_new_module_that_starting_up_would_import_is_imported_either_way(both_ways):
    test = b"import sys\ndef test_it():\n    assert sys.was_customised\n"
    cold, warm = both_ways(
        {"tests/test_it.py": test, "usercustomize.py": b"import sys\nsys.was_customised = 1\n"}
    )
    assert warm == cold
    assert cold["tests/test_it.py::test_it"].passed


@pytest.mark.parametrize("path", ["/opt/x.py", "calc.egg-info/entry_points.txt"])
def test_there_is_no_head_start_for_files_that_the_runner_does_not_look_at(path):
    assert PYTEST.head_start("/tests", ["calc/x.py", "/testbed/tests/test_x.py"])
    assert PYTEST.head_start("/tests", [path]) is None


def test_an_env_that_grades_again_starts_warm_and_no_sandbox_serves_twice(make_env, monkeypatch):
    monkeypatch.setattr(pooling, "usable_cpus", lambda: 2)
    ahead, graded, start_ahead, run = [], [], GuestSandbox.start_ahead, running.run_with_restarts
    monkeypatch.setattr(GuestSandbox, "start_ahead", lambda x, y: ahead.append(x) or start_ahead(x, y))
    monkeypatch.setattr(running, "run_with_restarts", lambda x, *rest: graded.append(x) or run(x, *rest))
    env, rewards = make_env("native", cache=False), []
    for action in (FIX, call("write", path="calc/more.py", content="x = 1\n")) * 2:
        env.reset()
        env.step(action)
        rewards.append(env.step(SUBMIT)[1])
    assert rewards == [1, 0, 1, 0]
    assert graded[-1] in ahead
    assert len(set(graded)) == len(graded)
