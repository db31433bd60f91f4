"""How a task's test lists change with a model's tests. The runs are scripted."""

from dataclasses import dataclass
from types import SimpleNamespace

from repairgym.harness.evaluation.audit import added_tests
from repairgym.harness.testing.results import TestResult, TestRun

from recorded import task


@dataclass
class Suite:
    only: tuple[str, ...] = ()


def session(failing_unfixed, *new):
    row = task("a", fail_to_pass=["t.py::target"], pass_to_pass=["t.py::same", "t.py::grown", "t.py::odd"])

    def run(_, files, suite, remember=False):
        names = (*row.fail_to_pass, *row.pass_to_pass, *new)
        failing = () if files == "fixed" else [f"t.py::{x}" for x in failing_unfixed.split()]
        return TestRun(tests={x: TestResult("failed" if x in failing else "passed") for x in names})

    prepared = SimpleNamespace(task=row)
    return SimpleNamespace(prepared=prepared, runner=str, suite=Suite, reference_files="fixed", run=run)


def test_an_older_test_that_comes_to_need_the_fix_is_listed_as_such(monkeypatch):
    monkeypatch.setattr(added_tests, "files_to_grade", lambda *_: "unfixed")
    file = added_tests.TestFile(session("target odd"), 1)
    row = file._with_new_tests_listed(session("target odd grown new", "t.py::new", "t.py::mild"))
    assert row.fail_to_pass == ("t.py::target", "t.py::grown", "t.py::new")
    assert row.pass_to_pass == ("t.py::same", "t.py::odd", "t.py::mild")
