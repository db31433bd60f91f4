"""What `audit` does with findings and failures. Builds and test runs are scripted."""

import logging
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import repairgym
from repairgym import BuildError, InputError, Limits, load_tasks
from repairgym.agents import auditing
from repairgym.agents.llm import LLMClient
from repairgym.agents.policy import RequestRefused
from repairgym.cli.main import app
from repairgym.datasets.tasks import write_tasks
from repairgym.harness.evaluation import task_report
from repairgym.harness.evaluation.audit.findings import AddedTests, Audit, Survivor
from repairgym.patches.changes import Blob

from recorded import task

POINTER = task(
    "a", release_fix={"source": "pypi:a==2", "fix": [], "tests": [], "test_files": [], "failing": 1}
)
SURVIVOR = Survivor(kind="hunk", path="a.py", line=1, patch="+a", difference="-a")
SESSION = SimpleNamespace(
    prepared=SimpleNamespace(
        task=task("a", test_author="m"), files_with_tests={"t.py": Blob(b"")}, reference=()
    )
)


def raising(error):
    def call(*_, **__):
        raise error

    return call


def auditor(policy=lambda _: ""):
    return auditing._Auditor("native", Limits(), 30, 3, LLMClient(policy), "m")


def test_a_pointer_whose_row_is_at_fault_is_invalid_and_no_error(tmp_path, monkeypatch):
    for module in (auditing, task_report):
        monkeypatch.setattr(module, "prepare", raising(InputError("a: It does not apply.")))
    [found] = repairgym.audit([POINTER], out=tmp_path / "out.jsonl")
    assert (found.outcome, load_tasks(tmp_path / "out.jsonl")[0].audit_flags) == ("invalid", ("invalid",))


def test_a_failed_build_on_resuming_loses_no_finding_and_no_added_test(tmp_path, monkeypatch):
    added = AddedTests(test_patch="+new", fail_to_pass=("new",), pass_to_pass=(), test_author="m")
    found, out = Audit(instance_id="a", caught=1, added=added), tmp_path / "out.jsonl"
    filled = SimpleNamespace(task=POINTER.model_copy(update={"patch": "+a"}))
    monkeypatch.setattr(auditing._Auditor, "check", lambda *_: found)
    monkeypatch.setattr(task_report, "prepare", lambda *_: filled)
    repairgym.audit([POINTER], out=out)
    written = {file: file.read_bytes() for file in (out, tmp_path / "out.audit.jsonl")}
    monkeypatch.setattr(task_report, "prepare", raising(BuildError("The index is down.")))
    assert repairgym.audit([POINTER], out=out)[0].outcome == "error"
    assert {file: file.read_bytes() for file in written} == written


@pytest.mark.parametrize(
    ("before", "after", "is_kept"),
    [
        ({"unstated_names": ("old",)}, {"unstated_names": ("old",)}, True),
        ({"unstated_names": ("old",)}, {"unstated_names": ("old", "new")}, False),
        ({"flaky_tests": ("coin",)}, {}, False),
    ],
)
def test_a_test_is_not_kept_if_it_is_unfair_or_may_have_caught_by_chance(before, after, is_kept, monkeypatch):
    monkeypatch.setattr(auditing._Auditor, "_with_test_for", lambda *_: SESSION)
    monkeypatch.setattr(auditing, "audit_task", lambda *_, **__: Audit(instance_id="a", caught=1, **after))
    found = auditor()._strengthened(None, SESSION, Audit(instance_id="a", survivors=[SURVIVOR], **before))
    assert (bool(found.added), found.caught) == (is_kept, is_kept)


def test_a_request_that_the_server_refuses_costs_one_test_and_not_the_audit(monkeypatch):
    monkeypatch.setattr(LLMClient, "reply", raising(RequestRefused("It is filtered.")))
    asking, file = auditor(), SimpleNamespace(session=SESSION, path="t.py")
    assert asking._with_test_for(asking.llm, file, SURVIVOR) is None


def test_the_tasks_that_an_audit_drops_are_counted(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("repairgym"), "propagate", True)
    caplog.set_level(logging.INFO, "repairgym")
    load_tasks([task("a", mutants_caught=1), task("b"), task("c")], ids=["a", "b"], drop_flags="any")
    assert "leaving out 1 of 2 tasks by their audit" in caplog.text


@pytest.mark.parametrize("flag", ["--drop-flags any", "--min-mutants-caught 0"])
def test_predictions_for_dropped_tasks_are_not_called_unmatched(flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [task("a", mutants_caught=1, fail_to_pass=["t"]), task("b", fail_to_pass=["t"])]
    write_tasks(rows, "tasks.jsonl")
    (tmp_path / "p.jsonl").write_text("".join(f'{{"instance_id": "{x}", "model_patch": ""}}\n' for x in "ab"))
    result = CliRunner().invoke(app, f"eval tasks.jsonl -p p.jsonl --out out {flag}")
    assert (result.exit_code, "none of these tasks" in result.output) == (0, False), result.output
