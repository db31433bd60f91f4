import json
import re
import threading

import pytest

import repairgym
from repairgym import InputError, Limits, SandboxError
from repairgym.cli.tasks import _summary
from repairgym.datasets.formats import applying, eval_script
from repairgym.harness.evaluation import validation
from repairgym.harness.evaluation.validation import loss_of
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import SuiteJob
from repairgym.verdict import TestResult

from projects import FIXED, HIDDEN_TESTS, cli, diff
from verdicts import CALC, WRONG, with_tests

TARGET = "test_sum_of_two_and_three"


def validated(task, tmp_path, **options):
    [found] = repairgym.validate([task], out=tmp_path / "valid.jsonl", **{"repeats": 1, **options})
    return found


def in_file(*names):
    return tuple(f"tests/test_sum.py::{name}" for name in names)


def test_missing_lists_are_filled_in_and_the_result_can_be_graded(toy_task, tmp_path):
    text = HIDDEN_TESTS + "def test_same(): assert add(1, 0) == 1\ndef test_never(): assert 1 == 2\n"
    found = validated(with_tests(toy_task, text, []), tmp_path)
    assert (found.outcome, found.filled) == ("valid", True)
    assert found.dropped_tests == {
        in_file("test_never")[0]: "With the reference fix its status is failed. assert 1 == 2"
    }
    [task] = repairgym.load_tasks(tmp_path / "valid.jsonl")
    assert (task.fail_to_pass, task.pass_to_pass) == (in_file(TARGET), in_file("test_same"))
    assert repairgym.grade(task, task.patch).resolved


def test_tests_that_need_the_network_hang_or_do_not_exist_are_dropped(toy_task, tmp_path):
    text = HIDDEN_TESTS + (
        "import errno, os, time\n"
        "def test_online(): raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))\n"
        "def test_hangs(): time.sleep(60)\n"
    )
    task = with_tests(toy_task, text, [TARGET], ["test_online", "test_hangs", "test_gone"])
    found = validated(task, tmp_path, limits=Limits(test_timeout=3))
    assert (found.outcome, found.fail_to_pass, found.pass_to_pass) == ("valid", in_file(TARGET), ())
    assert found.internet_tests == in_file("test_online")
    online, hangs, gone = found.dropped_tests.values()
    assert ("network" in online, "timeout" in hangs, "No test of this name" in gone) == (True, True, True)


def test_a_new_test_on_which_the_old_code_runs_away_is_a_target(toy_task, tmp_path):
    text = """import time
from calc import add
def test_waits():
    while add(2, 3) != 5: time.sleep(1)
def test_grows():
    if add(2, 3) != 5: held = b"x" * (600 << 20); time.sleep(2)
def test_after(): pass
"""
    found = validated(with_tests(toy_task, text, []), tmp_path, limits=Limits(memory_mb=200, test_timeout=4))
    assert (found.fail_to_pass, found.pass_to_pass) == (
        in_file("test_waits", "test_grows"),
        in_file("test_after"),
    )


def test_a_test_that_leans_on_a_dropped_one_is_kept(toy_task, tmp_path):
    text = (
        HIDDEN_TESTS + "seen = []\ndef test_first(): assert seen.append(1)\ndef test_second(): assert seen\n"
    )
    found = validated(with_tests(toy_task, text, [TARGET], ["test_first", "test_second"]), tmp_path)
    assert (found.outcome, tuple(found.dropped_tests)) == ("valid", in_file("test_first"))


@pytest.mark.parametrize(
    ("body", "cause", "field"),
    [
        ("pytest.importorskip('absent')", "could not import 'absent'", "dependencies"),
        ("pytest.skip('requires dask')", "skipped: requires dask", "dependencies"),
        ("import absent", "No module named 'absent'", "dependencies"),
        ("import ctypes; ctypes.CDLL('libabsent.so')", "libabsent.so", "toolchain"),
        ("raise ConnectionRefusedError(111, 'Connection refused')", "Connection refused", "services"),
    ],
)
def test_a_task_that_loses_tests_to_its_environment_is_invalid(toy_task, tmp_path, body, cause, field):
    text = f"{HIDDEN_TESTS}import pytest\ndef test_lost(): {body}\n"
    found = validated(with_tests(toy_task, text, [TARGET], ["test_lost"]), tmp_path)
    assert (found.outcome, tuple(found.lost_tests)) == ("invalid", in_file("test_lost"))
    assert re.search(f"(?s)loses 1 of 2 listed tests.*{cause}.*`{field}`", found.reason)


def test_skips_that_no_recipe_could_mend_and_stray_text_are_counted_and_kept(toy_task, tmp_path):
    reasons = {"test_a": "requires Windows", "test_b": "too slow", "test_c": "needs the internet"}
    text = "".join(f"def {name}(): pytest.skip({why!r})\n" for name, why in reasons.items())
    task = with_tests(toy_task, f"{HIDDEN_TESTS}import pytest\n{text}", [TARGET], reasons)
    task = task.model_copy(update={"pass_to_pass": (*task.pass_to_pass, "[100%]")})
    found = validated(task, tmp_path)
    assert (found.outcome, found.pass_to_pass, found.lost_tests) == ("valid", task.pass_to_pass, {})
    assert found.skipped_tests == dict(zip(in_file(*reasons), reasons.values(), strict=True))
    assert (found.internet_tests, found.stray_names) == (in_file("test_c"), ("[100%]",))
    assert "3 skipped; 1 in need of the internet; 1 listed, but no test" in _summary(found)


@pytest.mark.parametrize(
    ("body", "cause"), [("assert 1 == 2", "failed: assert 1 == 2"), ("pytest.skip('odd')", "skipped: odd")]
)
def test_a_rebuilt_row_may_lose_no_test_that_its_authors_saw_pass(toy_task, tmp_path, body, cause):
    text = f"{HIDDEN_TESTS}import pytest\ndef test_odd(): {body}\n"
    task = with_tests(toy_task, text, [TARGET], ["test_odd"])
    script = eval_script(["pytest -rA"], folder="/testbed", setup=[applying(task.test_patch)])
    found = validated(
        task.model_copy(update={"eval_script": script, "log_parser": "parse_log_pytest"}), tmp_path
    )
    assert (found.outcome, found.lost_tests) == ("invalid", {in_file("test_odd")[0]: cause})


def test_flaky_tests_are_named(toy_task, tmp_path):
    text = (
        HIDDEN_TESTS
        + "import os, pytest\n@pytest.mark.parametrize('n', range(40))\ndef test_coin(n): assert os.urandom(1)[0] < 128 or add(1, 1) == 2\n"
    )
    coins = [f"test_coin[{n}]" for n in range(40)]
    found = validated(with_tests(toy_task, text, [TARGET], coins), tmp_path, repeats=2)
    assert found.outcome == "valid"
    assert found.flaky_tests
    assert set(found.flaky_tests) == set(in_file(*coins)) - set(found.pass_to_pass)
    assert set(found.dropped_tests.values()) == {"It is flaky."}


def test_a_task_whose_only_target_is_flaky_is_invalid(toy_task):
    passing, failing = (
        TestRun({toy_task.fail_to_pass[0]: TestResult(status)}) for status in ("passed", "failed")
    )
    task = toy_task.model_copy(update={"pass_to_pass": ()})
    found = validation._by_lists(task, [failing, failing], [passing, failing], fill=False)
    assert (found.outcome, found.flaky_tests) == ("invalid", task.fail_to_pass)


INVALID = {
    "No test is left that the reference fix turns": {"patch": diff({CALC: WRONG})},
    "breaks tests/test_calc.py::test_counter": {"patch": diff({CALC: FIXED.replace("+= 1", "+= 2")})},
    "pass without any fix": {"fail_to_pass": ("tests/test_calc.py::test_zero",), "pass_to_pass": ()},
    "No test runs with the reference fix": {"patch": diff({CALC: "import absent\n"})},
    "`patch` does not apply": {"patch": "no diff"},
    "no reference fix": {"patch": ""},
}


@pytest.mark.parametrize(("reason", "update"), INVALID.items(), ids=range(len(INVALID)))
def test_an_invalid_task_is_dropped_with_the_reason(toy_task, tmp_path, reason, update):
    found = validated(toy_task.model_copy(update=update), tmp_path)
    assert found.outcome == "invalid"
    assert reason in found.reason
    assert (tmp_path / "valid.jsonl").read_text() == ""


def test_it_bypasses_the_cache_and_resumes_by_content(toy_task, tmp_path, monkeypatch):
    repairgym.grade(toy_task, toy_task.patch)
    runs, real = [], SuiteJob.run
    monkeypatch.setattr(SuiteJob, "run", lambda *given: runs.append(1) or real(*given))
    task = toy_task.model_copy(update={"problem_statement": str(tmp_path)})
    first = validated(task, tmp_path, repeats=2)
    assert (first.outcome, first.fail_to_pass, len(runs)) == ("valid", task.fail_to_pass, 4)
    with (tmp_path / "valid.report.jsonl").open("a") as report:
        report.write('{"instance_id": "cut sho')
    assert (validated(task, tmp_path, repeats=2), len(runs)) == (first, 4)
    assert (
        validated(task.model_copy(update={"patch": diff({CALC: WRONG})}), tmp_path, repeats=2).outcome
        == "invalid"
    )


def test_an_interruption_closes_the_sandboxes_of_the_other_tasks(toy_task, toy_image, tmp_path):
    started, has_started = [], threading.Event()

    class Watched:
        def start(self, *given, **options):
            started.append(repairgym.get_backend("native").start(*given, **options))
            has_started.set()
            return started[-1]

    def interrupt(_):
        assert has_started.wait(120)
        raise KeyboardInterrupt

    hangs = toy_task.model_copy(update={"patch": diff({CALC: "import time; time.sleep(999)\n"})})
    tasks = [hangs, toy_task.model_copy(update={"instance_id": "no-fix", "patch": ""})]
    with pytest.raises(KeyboardInterrupt):
        repairgym.validate(
            tasks, out=tmp_path / "valid.jsonl", backend=Watched(), workers=2, on_result=interrupt
        )
    with pytest.raises(SandboxError, match="closed"):
        started[0].run("true", timeout=10)
    assert json.loads((tmp_path / "valid.report.jsonl").read_text())["instance_id"] == "no-fix"


def test_a_file_that_validate_did_not_write_is_left_alone(toy_task, tmp_path):
    (tmp_path / "valid.jsonl").write_text("mine")
    with pytest.raises(InputError, match="would be lost"):
        validated(toy_task, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_command_goes_on_past_a_task_that_cannot_be_built(toy_task, tmp_path):
    rows = [toy_task.model_dump(), toy_task.model_dump() | {"instance_id": "lost", "base_commit": "f" * 40}]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    done = cli(
        "validate", tmp_path / "tasks.jsonl", "--out", tmp_path / "ok.jsonl", "--repeats", "1", status=1
    )
    assert "calc-1: valid as given" in done.stderr
    assert repairgym.load_tasks(tmp_path / "ok.jsonl").ids == ("calc-1",)
    report = [json.loads(line) for line in (tmp_path / "ok.report.jsonl").read_text().splitlines()]
    assert [row["outcome"] for row in report] == ["valid", "error"]
    with pytest.raises(InputError, match="would be lost"):
        repairgym.validate(tmp_path / "tasks.jsonl", out=tmp_path / "tasks.jsonl")


@pytest.mark.parametrize(
    ("status", "message", "is_lost"),
    [
        ("skipped", "No longer supported", False),
        ("skipped", "FIXME: needs rewrite", False),
        ("skipped", "need --runslow option to run", False),
        ("skipped", "needs requests", True),
        ("skipped", "no scipy", True),
        ("failed", "    except ImportError: pass\nE   assert 1 == 2", False),
        ("failed", "    except socket.gaierror:\nE   ModuleNotFoundError: No module named 'dns'", True),
    ],
)
def test_a_loss_is_read_from_what_a_test_says_and_not_from_its_source(status, message, is_lost):
    assert bool(loss_of(TestResult(status, message), passed_elsewhere=False)) == is_lost


def test_another_files_skip_does_not_excuse_a_bare_name_that_is_no_test():
    run = TestRun({"a.py::test_a": TestResult("passed")}, {"b.py": TestResult("skipped")})
    assert run.result_of("test_gone").status == "missing"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("condition", "added"),
    [
        ("assert sys.version_info < (3, 10)", "python=3.9"),
        ("shutil.which('pandoc') or skip('needs pandoc')", "pandoc"),
    ],
)
def test_a_published_row_gets_the_toolchain_that_its_lists_were_made_with(
    toy_task, tmp_path, condition, added
):
    test = f"import shutil, sys\nfrom pytest import skip\n{HIDDEN_TESTS}    {condition}\n"
    test_patch = diff({"tests/test_sum.py": test})
    script = eval_script(["pytest -rA"], folder="/testbed", setup=[applying(test_patch)])
    task = toy_task.model_copy(
        update={"test_patch": test_patch, "eval_script": script, "log_parser": "parse_log_pytest"}
    )
    [found] = repairgym.validate([task], out=tmp_path / "valid.jsonl", repeats=1)
    [row] = repairgym.load_tasks(tmp_path / "valid.jsonl")
    assert (found.outcome, added in row.recipe.toolchain) == ("valid", True)
    assert repairgym.grade(row, row.patch).resolved
