import errno
import fcntl
import os
import subprocess
from types import SimpleNamespace

import pytest

from repairgym import Recipe
from repairgym.errors import SandboxError
from repairgym.harness.testing.trials import ForkServerRunner, SurveyedTest, Trial, trial_command
from repairgym.languages.python.pytest_runner import warm_command
from repairgym.mining.candidates import CandidateRejected
from repairgym.mining.synthesis.batches import Bug, confirm
from repairgym.mining.synthesis.survey import SuiteCoverage
from repairgym.patches.changes import Blob
from repairgym.verdict import TestResult as Result

TESTS = tuple(
    SurveyedTest(id=f"test_a.py::{name}", seconds=0, definitions=(), stable=True)
    for name in ("test_one[1]", "test_one[2]", "test_one[3]", "test_two")
)
SURVEY = SuiteCoverage(key="", tests=TESTS, lines={"a.py": {1: 0b1111}}, on_import={}, can_swap=False)
BUG = Bug((SimpleNamespace(path="a.py", line=1),), {"a.py": Blob(b"")})


class FullDisk:
    def start(self, image, limits):
        return self

    def write(self, path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    def close(self):
        pass


def test_a_sandbox_that_fails_before_the_bug_runs_is_no_verdict_on_it():
    with pytest.raises(SandboxError, match="No space left"):
        ForkServerRunner(
            SimpleNamespace(image=None, test_args=(), locked_recipe=Recipe()), FullDisk(), TESTS
        ).run(BUG.files, TESTS)


class Scripted:
    def __init__(self, without_the_bug):
        self.without_the_bug, self.closed = without_the_bug, False

    def run(self, files, tests, **options):
        return Trial({x.id: Result("failed" if files else self.without_the_bug, "") for x in tests})

    def close(self):
        self.closed = True


def test_a_sandbox_in_which_stable_tests_fail_is_not_used_again():
    with pytest.raises(CandidateRejected, match="do not repeat"):
        confirm(trials := Scripted("failed"), SURVEY, BUG, 0b1111)
    assert trials.closed


def test_the_failures_for_a_statement_come_from_each_function_and_each_part():
    assert TESTS[3].id in confirm(Scripted("passed"), SURVEY, BUG, 0b1111).failures
    lists = confirm(Scripted("passed"), SURVEY, BUG, 0b1111, (0b0100, 0b1000))
    assert lists.faults == ({TESTS[2].id}, {TESTS[3].id})
    assert set(lists.failures) == {TESTS[2].id, TESTS[3].id}


@pytest.mark.parametrize("command", [trial_command, warm_command])
def test_a_client_stays_until_the_fork_server_closes_the_pipe(tmp_path, command):
    for name in ("requests", "replies"):
        os.mkfifo(tmp_path / name)
    (tmp_path / "server").write_text(f"{os.getpid()}\n")
    with subprocess.Popen(["bash", "-c", command(str(tmp_path))]) as client:
        (tmp_path / "requests").read_bytes()
        with open(tmp_path / "replies", "wb") as replies:
            # More than the pipe holds, so that this fails if the client leaves after the first line.
            replies.write(b"7\n" + b"\n" * 2 * fcntl.fcntl(replies, fcntl.F_SETPIPE_SZ, 4096))
    assert client.returncode == 7
