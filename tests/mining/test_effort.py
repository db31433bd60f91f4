"""What `mine` spends on a candidate, what it says meanwhile, and when it gives up."""

import os
import re
import signal
import subprocess
import threading
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from histories import START, TESTS, checking, edit, one_fix

import repairgym
from repairgym import BuildError, InputError, Recipe, load_tasks
from repairgym.errors import SourceUnavailable
from repairgym.mining import validation
from repairgym.sandbox.backends import get_backend

from projects import PROGRAM, commit


class Watched:
    def __init__(self):
        self.test_timeouts = []

    def start(self, image, limits, **options):
        self.test_timeouts.append(limits.test_timeout)
        return get_backend("native").start(image, limits, **options)


def mine(folder, **options):
    options = {"backend": "native", "workers": 1, **options}
    return repairgym.mine(folder / "calc", out=folder / "tasks.jsonl", **options)


class ExpiresInTheBuild(threading.Timer):
    """Goes off once the build is stuck in `sleep`, however long the machine takes to get there."""

    def run(self):
        while not self.finished.wait(0.05):
            with suppress(psutil.NoSuchProcess):
                if any(x.cmdline() == ["sleep", "98765"] for x in psutil.Process().children(recursive=True)):
                    self.function()
                    return


def test_the_time_limit_ends_a_build_and_only_a_higher_one_tries_again(tmp_path, toy_image, monkeypatch):
    monkeypatch.setattr(
        validation, "threading", SimpleNamespace(Event=threading.Event, Timer=ExpiresInTheBuild)
    )
    one_fix(tmp_path / "calc")
    recipe, backend = Recipe(install=["sleep 98765"]), Watched()
    assert mine(tmp_path, recipe=recipe, timeout=4).fell == {"timeout": {"out of time while building": 1}}
    assert [x for x in psutil.Process().children(recursive=True) if x.name() in ("bwrap", "sleep")] == []
    assert list(mine(tmp_path, recipe=recipe, timeout=4, backend=backend).fell) == ["timeout"]
    assert backend.test_timeouts == []
    mine(tmp_path, recipe=recipe, timeout=5, backend=backend)
    assert backend.test_timeouts


@pytest.mark.parametrize("timeout", [0, -1, "60", float("nan")])
def test_a_bad_time_limit(tmp_path, timeout):
    with pytest.raises(InputError, match="Give seconds"):
        mine(tmp_path, timeout=timeout)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_pipe_is_told_the_phase_and_a_stopped_run_prints_its_funnel(tmp_path, number):
    commit(folder := tmp_path / "calc", START)
    slow = edit(folder, "a - b", "a + b", {"tests/test_add.py": checking("__import__('time').sleep(999)")})
    edit(folder, files={"CHANGES.md": "More\n"})
    command = [PROGRAM, "mine", folder, "--out", tmp_path / "tasks.jsonl", "--workers", "1"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert f"{slow[:12]}: running the tests with the fix\n" in process.stderr
        process.send_signal(number)
        table, said = process.communicate()
    assert (process.returncode, "run the same command again" in said) == (130, True)
    assert re.search(r"filter +no source file +1 +0\s+tasks +0", table)


def test_a_test_that_hangs_is_not_waited_out_beside_one_that_fails(tmp_path):
    looping = START["calc.py"].replace("return a - b", "while b == 1: pass\n    return a - b")
    commit(folder := tmp_path / "calc", START | {"calc.py": looping})
    tests = TESTS + checking("add(2, 3) == 5") + "def test_one():\n    assert add(1, 1) == 2\n"
    edit(folder, "while b == 1: pass\n    return a - b", "return a + b", {"tests/test_calc.py": tests})
    mine(tmp_path, backend=(backend := Watched()))
    [task] = load_tasks(tmp_path / "tasks.jsonl")
    assert [x.partition("::")[2] for x in task.fail_to_pass] == ["test_claim", "test_one"]
    assert min(backend.test_timeouts) < repairgym.Limits().test_timeout


@pytest.mark.thorough
def test_a_test_that_is_only_slow_without_the_fix_makes_no_task(tmp_path):
    slow = START["calc.py"].replace("return a - b", "__import__('time').sleep(15 * b)\n    return a + b")
    commit(folder := tmp_path / "calc", START | {"calc.py": slow})
    edit(folder, "15 * b", "0", {"tests/test_add.py": checking("add(1, 1) == 2")})
    assert mine(tmp_path).fell == {"tests": {"only tests of speed show the fix": 1}}


def test_a_missing_server_is_named(tmp_path, caplog):
    commit(folder := tmp_path / "calc", START)
    claim = "__import__('socket').create_connection(('127.0.0.1', 6379))"
    edit(folder, "a - b", "a + b", {"tests/test_add.py": checking(claim)})
    assert mine(tmp_path).fell == {"tests": {"the tests need a server": 1}}
    assert re.search(r"(?s)test_claim: ConnectionRefusedError.*`services`", caplog.text)
    with pytest.raises(BuildError, match=r"The service `no-such-server` ended.*\n.*not found"):
        mine(tmp_path, recipe=Recipe(services=["no-such-server"]))


def test_it_gives_up_when_three_builds_fail_alike(tmp_path):
    one_fix(folder := tmp_path / "calc")
    for number in range(5):
        edit(folder, files={"more.py": f"unbuilt = {number}", "tests/test_a.py": checking(number)})
    seen = []
    with pytest.raises(BuildError, match="no licence"):
        mine(tmp_path, recipe=Recipe(install=["echo no licence; false"]), on_result=seen.append)
    assert [(x.stage, x.reason) for x in seen] == [("build", "running `echo no licence; false` failed")] * 3


@pytest.mark.parametrize("error", [SourceUnavailable("Any words."), BuildError("npm error EAI_AGAIN")])
def test_a_build_that_the_network_fails_is_an_error_and_no_rejection(error):
    with pytest.raises(BuildError), validation.rejecting_failed_builds():
        raise error


def test_with_a_limit_the_likeliest_fix_is_the_only_one_built(tmp_path, caplog):
    fix = one_fix(folder := tmp_path / "calc")
    edit(folder, "a * 3", "3 * a", {"tests/test_a.py": checking("twice(0) == 0")}, "Refactor twice")
    skipped = "import pytest\npytest.importorskip('absent')\n" + checking("half(4) == 2")
    edit(folder, "a / 3", "a / 2", {"tests/test_b.py": skipped}, "Fix half on Windows")
    caplog.set_level("INFO", "repairgym")
    assert mine(tmp_path, limit=1, workers=None).tasks == 1
    assert re.findall(r"(\w+): building", caplog.text) == [fix[:12]]


@pytest.mark.thorough
def test_tests_that_keep_retrying_a_server_are_not_waited_out(tmp_path):
    commit(folder := tmp_path / "calc", START)
    tests = (
        "import socket, time, pytest\n@pytest.mark.parametrize('n', range(500))\ndef test_it(n):\n"
        "    time.sleep(10 * (n > 5))\n    socket.create_connection(('127.0.0.1', 6379))\n"
    )
    edit(folder, "a - b", "a + b", {"tests/test_add.py": tests})
    assert mine(tmp_path, timeout=300).fell == {"tests": {"the tests need a server": 1}}
