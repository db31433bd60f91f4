"""`run_tests` is warm, and must say just what a cold run says."""

from contextlib import closing

import pytest

import repairgym
from repairgym.harness.prepare import prepare
from repairgym.harness.testing.running import run_visible_tests

from projects import FIXED, shell

SITE = "/opt/toolchain/lib/python3.10/site-packages"
SERVER = "pgrep -f 'pytest_[s]erver'; true"
VARIED = b"""import os, random, signal, sys, gc, warnings, pytest
def test_state():
    warnings.warn("careful")
    print(sys.path, sys.argv[1:], os.getcwd(), hash("x"), gc.isenabled(), "calc" in sys.modules)
    print(sorted(os.environ), signal.getsignal(signal.SIGINT), os.umask(0), object())
    assert [object()] * 30 == []
@pytest.mark.xfail
def test_known(): 1 / 0
@pytest.mark.skip
def test_skipped(): pass
def test_broken(no_such_fixture): pass
@pytest.mark.parametrize("text", ["a b"])
def test_spaces(text): pass
"""


def run(sandbox, target=None, timeout=60, **options):
    return run_visible_tests(sandbox, target, (), timeout, **options)


def both(sandbox, target=None):
    warm = run(sandbox, target)
    assert warm == run(sandbox, target, warm=False)
    return warm


def test_a_warm_run_equals_a_cold_one_and_reuses_its_server(sandbox):
    sandbox.write("tests/test_varied.py", VARIED)
    sandbox.write("tests/test_unreadable.py", b"import nothing_of_the_kind\n")
    report = both(sandbox)
    assert report.endswith("2 error, 1 failed, 3 passed, 1 skipped, 1 xfailed.")
    assert "No module named 'nothing_of_the_kind'" in report
    server = shell(sandbox, SERVER)
    assert both(sandbox, "tests/test_varied.py::test_spaces[a b]") == "1 passed."
    assert both(sandbox, "tests/test_calc.py -k 'zero or nothing'") == "1 passed."
    assert "not found: $(touch" in both(sandbox, "$(touch x)")
    assert shell(sandbox, SERVER) == server != ""


@pytest.mark.parametrize(
    "change",
    [
        f"sed -i 's/^def pytest_pyfunc_call(.*/&\\n    raise ValueError(\"changed\")/' {SITE}/_pytest/python.py",
        f"echo 'import builtins; builtins.LATER = 1' > {SITE}/later.pth",
        "echo 'import builtins; builtins.LATER = 1' > sitecustomize.py",
        f"rm -r {SITE}/pluggy",
    ],
    ids=["pytest edited", "package added", "start-up hook added", "package removed"],
)
def test_a_change_to_installed_packages_is_seen(native_sandbox, change):
    native_sandbox.write(
        "tests/test_later.py", b"import builtins\ndef test_it(): assert not hasattr(builtins, 'LATER')\n"
    )
    assert run(native_sandbox) == "3 passed."
    shell(native_sandbox, change)
    assert both(native_sandbox) != "3 passed."


@pytest.mark.parametrize(
    "change",
    [f"echo 'MARK = 1' >> {SITE}/coverage/__init__.py", "echo 'MARK = 1' > coverage.py"],
    ids=["edited", "shadowed"],
)
def test_what_plugins_import_is_kept_warm_until_it_changes(make_env, change):
    """This task's test extra brings pytest-cov, which imports coverage."""
    sandbox = make_env(tasks=repairgym.load_tasks("starter", limit=1)).unwrapped._workspace.sandbox
    sandbox.write("test_it.py", b"import coverage\ndef test_it(): assert not hasattr(coverage, 'MARK')\n")
    assert [both(sandbox, "test_it.py") for _ in range(2)] == ["1 passed."] * 2
    loaded = shell(sandbox, f"cat /proc/$({SERVER})/maps")
    assert ("coverage" in loaded, "/testbed" in loaded) == (True, False)
    shell(sandbox, change)
    assert both(sandbox, "test_it.py").endswith("1 failed.")


def test_where_the_repository_is_pytest_its_edits_are_seen(toy_task):
    task = repairgym.Task(
        instance_id="pytest",
        source="pypi:pytest==7.3.1",
        problem_statement="?",
        recipe={"dependencies": ["."]},
    )
    with closing(repairgym.get_backend("native").start(prepare(task).image, repairgym.Limits())) as sandbox:
        sandbox.write("testing/test_mine.py", b"import pytest\ndef test_it(): assert pytest.ADDED == 1\n")
        assert run(sandbox, "testing/test_mine.py").endswith("1 failed.")
        shell(sandbox, "echo 'ADDED = 1' >> src/pytest/__init__.py")
        assert both(sandbox, "testing/test_mine.py") == "1 passed."


def test_same_length_edits_within_a_second_always_run(native_sandbox):
    for sign, number in [("+", 5), ("*", 6), ("+", 5), ("%", 2)]:
        native_sandbox.write("calc/__init__.py", FIXED.replace("a + b", f"a {sign} b").encode())
        native_sandbox.write(
            "test_now.py", f"import calc\ndef test_it(): assert calc.add(2, 3) == {number}\n".encode()
        )
        # One fixed time stands for edits in the same second; then bytecode is written as an agent might.
        shell(native_sandbox, "touch -d @1700000000 calc/__init__.py test_now.py")
        assert shell(native_sandbox, "python -c 'import calc; print(calc.add(2, 3))'") == f"{number}\n"
        assert run(native_sandbox, "test_now.py") == "1 passed."
        shell(native_sandbox, "python -m py_compile calc/__init__.py")
        native_sandbox.run("env -u PYTHONDONTWRITEBYTECODE python -m pytest test_now.py", timeout=60)


def test_an_edit_that_keeps_size_and_time_still_runs(native_sandbox):
    stored = "ls tests/__pycache__/test_calc.*-pytest-*.pyc"
    shell(native_sandbox, f"{stored}; sed -i 's/== 3/== 4/' tests/*.py; touch -r README.md tests/*.py")
    assert both(native_sandbox).endswith("1 failed, 1 passed.")


def test_nothing_is_compiled_at_run_time(native_sandbox):
    loaded = shell(native_sandbox, "python -v -c 'import calc, pytest' 2>&1 | grep '^# code object from'")
    assert "calc" in loaded
    assert all(line.endswith(".pyc'") for line in loaded.splitlines())


@pytest.mark.parametrize("upset", ["kill -9 -1", "pkill -STOP python", "rm -r /.repairgym/run/*"])
def test_the_runner_recovers_from_what_the_agent_does_to_it(native_sandbox, upset):
    run(native_sandbox)
    native_sandbox.run(upset, timeout=10)
    run(native_sandbox, timeout=2)
    assert run(native_sandbox) == "2 passed."


def test_a_hang_is_named_and_the_next_run_works(sandbox):
    sandbox.write("tests/test_hang.py", b"def test_for_ever():\n    while True: pass\n")
    run(sandbox, "tests/test_calc.py")
    report = run(sandbox, timeout=3)
    assert report.startswith("TIMEOUT tests/test_hang.py::test_for_ever")
    assert report.endswith("2 passed, 1 timeout; stopped by the time limit.")
    assert run(sandbox, "tests/test_calc.py") == "2 passed."
