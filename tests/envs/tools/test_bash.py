import pytest

COUNT_SLEEPERS = "cat /proc/[0-9]*/comm | grep -cx sleep; true"


def test_output_is_unaltered_and_only_failure_gets_a_note(call):
    assert call("bash", command=r"printf ' é\r\n\033[1m\n\n'") == " é\r\n\033[1m\n\n"
    assert call("bash", command="true") == ""
    assert call("bash", command="echo out; printf err >&2; exit 3") == "out\nerr\n[Exit code 3.]"


@pytest.mark.parametrize(
    "command", ["cat", "git log -p", "seq 500 | more", "sleep 999 &", "exit", "kill -9 -1", "kill -9 $$"]
)
def test_the_step_returns_and_the_episode_goes_on(command, call_on_each_backend):
    assert "limit" not in call_on_each_backend("bash", command=command).rpartition("\n")[2]
    assert call_on_each_backend("bash", command="pwd") == "/testbed\n"


def test_endless_output_keeps_its_head_and_tail(call_on_each_backend):
    reply = call_on_each_backend("bash", command="echo first; yes", timeout=0.5)
    assert reply.startswith("first\ny\n")
    assert "bytes omitted" in reply
    assert reply.endswith("y\n[Stopped at the time limit of 0.5 s.]")
    assert len(reply) < 17_000


def test_a_timeout_ends_descendants(call_on_each_backend):
    call_on_each_backend("bash", command="setsid sleep 999 & (sleep 999 &); sleep 999", timeout=0.5)
    assert call_on_each_backend("bash", command=COUNT_SLEEPERS) == "0\n"


@pytest.mark.parametrize("timeout", [None, -5, 0, 1e9, "nan", "inf"])
def test_the_timeout_is_clamped(timeout, call, workspace):
    workspace.command_timeout = 0.2
    assert call("bash", command="sleep 999", timeout=timeout) == "[Stopped at the time limit of 0.2 s.]"


def test_a_command_that_no_shell_can_take_is_refused(call):
    assert call("bash", command="echo \0").startswith("Error: The command holds '\\x00'")


def test_run_tests_hands_over_its_target(call):
    assert call("run_tests", target="tests/a.py::test_b") == "ran tests/a.py::test_b"
    assert call("run_tests", target=" ") == call("run_tests") == "ran None"
