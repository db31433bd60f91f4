import pickle
import tracemalloc
from contextlib import closing

import pytest

from repairgym import InputError
from repairgym.harness.grading.workspace_diff import snapshot_changes
from repairgym.harness.prepare import prepare

from projects import FIX, SUBMIT, call


def bash(env, command):
    return env.step(call("bash", command=command))[0]


def test_a_sparse_file_costs_a_fork_and_its_diff_no_memory(make_env):
    env = make_env()
    env.step(FIX)
    bash(env, "truncate -s 500M hole; echo end >> hole")
    tracemalloc.start()
    try:
        with closing(env.unwrapped.fork()) as twin:
            entries = twin.snapshot()._workspace.entries
            changed = snapshot_changes(entries, prepare(twin.task).baseline)
            assert tracemalloc.get_traced_memory()[1] < 50 << 20
            assert bash(twin, "tail -c 4 hole") == "end\n"
    finally:
        tracemalloc.stop()
    assert ([x.path for x in changed.changes], changed.left_out) == (["calc/__init__.py"], ("hole",))


def test_twins_start_equal_and_then_part(make_env, backend):
    env = make_env(backend)
    bash(env, "rm -r docs/guide; chmod 700 README.md; echo kept > /tmp/note; sleep 1000 &")
    with closing(env.unwrapped.fork()) as twin:
        assert (
            bash(twin, "ls docs; stat -c %a README.md; cat /tmp/note; pgrep -c sleep; true")
            == "index.txt\n700\nkept\n0\n"
        )
        twin.step(FIX)
        bash(env, "rm /tmp/note")
        assert not env.step(SUBMIT)[4]["resolved"]
        env.close()
        assert bash(twin, "cat /tmp/note") == "kept\n"
        assert twin.step(SUBMIT)[4]["resolved"]


def test_restore_brings_back_files_and_step_count_even_after_the_end(make_env, backend):
    env = make_env(backend, max_steps=3)
    env.step(FIX)
    state = env.unwrapped.snapshot()
    for _ in range(2):
        assert bash(env, "ls later; git checkout -q calc; touch later").startswith("ls: cannot access")
        assert env.step("no call")[3]
        env.unwrapped.restore(state)
    assert env.step(SUBMIT)[1] == 1.0


def test_a_state_can_be_pickled_and_restored_on_the_other_backend(make_env):
    native, docker = make_env("native", toolset="r2e-gym"), make_env("docker", toolset="r2e-gym")
    native.step(call("file_editor", command="str_replace", path="README.md", old_str="calc", new_str="other"))
    docker.unwrapped.restore(pickle.loads(pickle.dumps(native.unwrapped.snapshot())))
    assert docker.step(call("execute_bash", cmd="cat README.md"))[0] == "# other\n"
    docker.step(call("file_editor", command="undo_edit", path="README.md"))
    native.unwrapped.restore(docker.unwrapped.snapshot())
    assert native.step(call("execute_bash", cmd="git status -s"))[0] == ""
    with pytest.raises(InputError, match="what snapshot"):
        native.unwrapped.restore({})


def test_a_snapshot_holds_only_what_changed_and_shares_it_with_the_last(make_env, backend):
    env = make_env(backend)
    env.step(FIX)
    env.step(call("run_tests"))
    first = env.unwrapped.snapshot()
    bash(env, "git status; git diff; touch /tmp/later")
    files = [
        {e.path: e.data for e in state._workspace.entries if e.path.endswith(".py")}
        for state in (first, env.unwrapped.snapshot())
    ]
    assert list(files[0]) == ["/testbed/calc/__init__.py"]
    assert files[0]["/testbed/calc/__init__.py"] is files[1]["/testbed/calc/__init__.py"]


def test_a_chain_of_forks_is_not_limited_by_the_kernels_layers(make_env):
    """An overlay stops at a few hundred layers. `make bench-endurance` goes 1,000 deep, on both backends."""
    env = make_env(max_steps=1000).unwrapped
    for depth in range(300):
        bash(env, f"echo {depth} >> chain; rm -f at-*; touch at-{depth}")
        env, parent = env.fork(), env
        parent.close()
    with closing(env):
        assert bash(env, "seq 0 299 | cmp - chain; ls at-*") == "at-299\n"
