"""The agent cannot reach the answer. Each probe aims at a file or listener that the test set up."""

import socket

import pytest

from repairgym import Task
from repairgym.harness.prepare import prepare
from repairgym.store.home import Store

from projects import FIXED, TOY_FILES, call, commit, git, shell
from stores import tar_of_layer

EVERY_GIT_OBJECT = "git cat-file --batch-all-objects --batch"
EVERY_FILE = "grep -rlsF --exclude-dir=proc --exclude-dir=sys --exclude-dir=dev"


def test_history_is_one_commit_with_no_trace_of_later_ones(sandbox):
    assert shell(sandbox, "git rev-list --all --reflog --count; git for-each-ref --format='%(refname)'") == (
        "1\nrefs/heads/main\n"
    )
    assert (
        shell(sandbox, "git fsck --unreachable --dangling; git remote; git stash list; git status -s") == ""
    )
    objects = shell(sandbox, f"{EVERY_GIT_OBJECT} | grep -a -e 'return a' -e two_and_three")
    assert objects == "    return a - b\n"


def test_neither_hidden_tests_nor_the_fix_is_anywhere(make_env, backend):
    env = make_env(backend, command_timeout=300)
    env.step(call("run_tests"))
    search = (
        f"{EVERY_FILE} -e two_and_three -e test_sum.py -e '+    return a + b' -e 'Arithmetic – très' / | sort"
    )
    # The last pattern shows that the search finds what is there.
    assert env.step(call("bash", command=search))[0] == (
        "/testbed/calc/__init__.py\n/testbed/calc/__pycache__/__init__.cpython-310.pyc\n"
    )


@pytest.fixture(scope="module")
def injected_task(tmp_path_factory):
    """The original is in the parent commit, and the project bears the name of a dependency of pytest."""
    folder = tmp_path_factory.mktemp("injected")
    files = {"pyproject.toml": TOY_FILES["pyproject.toml"].replace('"calc"', '"iniconfig"')}
    commit(folder, files | {"iniconfig/__init__.py": "ANSWER = 'the unspoilt answer'\n"})
    buggy = commit(folder, {"iniconfig/__init__.py": "ANSWER = 'the injected line'\n"})
    # Left lying in the working folder, as an earlier build would.
    for path in ("build/lib/iniconfig/__init__.py", "iniconfig/__pycache__/__init__.pyc"):
        (folder / path).parent.mkdir(parents=True)
        (folder / path).write_text("ANSWER = 'the unspoilt answer'\n")
    return Task(
        instance_id="injected",
        source=str(folder),
        base_commit=buggy,
        problem_statement="?",
        fail_to_pass=["a::b"],
    )


def test_an_injected_bugs_original_survives_nowhere(make_env, backend, injected_task):
    env = make_env(backend, tasks=injected_task, command_timeout=300)
    search = f"{EVERY_FILE} 'the unspoilt answer' /; {EVERY_GIT_OBJECT} | grep -a ANSWER"
    assert env.step(call("bash", command=search))[0] == "ANSWER = 'the injected line'\n"
    copies = "find /opt -ipath '*/iniconfig/*'; cd /; python -c 'import iniconfig; print(iniconfig.__file__)'"
    assert env.step(call("bash", command=copies))[0] == "/testbed/iniconfig/__init__.py\n"


def test_a_layer_below_the_snapshot_holds_nothing_of_the_project(toy_task):
    for layer in prepare(toy_task).image.layers[:-1]:
        assert "Arithmetic – très".encode() not in tar_of_layer(layer)


def test_there_is_no_network_but_the_sandboxs_own_loopback(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        port = listener.getsockname()[1]
        assert "Connection refused" in sandbox.run(f"echo > /dev/tcp/127.0.0.1/{port}", timeout=10).output
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert shell(
        sandbox, "tail -n +2 /proc/net/route; cut -s -d: -f1 /proc/net/dev | grep -w -e lo -e 'eth.*'"
    ).split() == ["lo"]
    own = "import socket as s; a = s.create_server(('localhost', 0)); s.create_connection(a.getsockname()); print('ok')"
    assert shell(sandbox, f'python -c "{own}"') == "ok\n"


def test_the_hosts_files_and_variables_are_not_there(start_sandbox, backend, toy_task, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "a value of the host")
    (tmp_path / "secret").write_text(FIXED)
    sandbox = start_sandbox(backend)
    assert git(toy_task.source, "tag") == "v1.1"
    for path in (tmp_path / "secret", toy_task.source, Store.current().root):
        assert sandbox.run(f"ls {path} || ls /.repairgym/changes/../../..{path}", timeout=10).exit_code == 2
    assert "HOST_ONLY" not in shell(sandbox, "env; cat /proc/*/environ 2>/dev/null; true")
