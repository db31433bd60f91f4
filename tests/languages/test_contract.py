"""What every language must do, on its toy project and on both backends."""

import importlib
import pkgutil
from functools import cache

import gymnasium as gym
import pytest

import repairgym
from repairgym.datasets.formats import eval_script
from repairgym.harness.grading.integrity import Controls
from repairgym.harness.prepare import prepare
from repairgym.harness.problem import problem_of
from repairgym.harness.testing.session import TestSession
from repairgym.images.build import image_key
from repairgym.inference.verifiers.tests import RegressionVerifier
from repairgym.sandbox.protocol import Limits
from repairgym.store.home import Store

from languages import toys
from projects import SUBMIT, call

TOYS = {
    x.name: importlib.import_module(f"{toys.__name__}.{x.name}").TOY
    for x in pkgutil.iter_modules(toys.__path__)
}


def cases(needs=lambda toy: True, thorough=False):
    return pytest.mark.parametrize(
        ("name", "backend"),
        [
            pytest.param(name, backend, marks=[pytest.mark.thorough] * (thorough or backend not in toy.in_ci))
            for name, toy in TOYS.items()
            for backend in ("native", "docker")
            if needs(toy)
        ],
    )


@pytest.fixture(scope="session")
def task_of(tmp_path_factory):
    @cache
    def make(name):
        task = TOYS[name].task(tmp_path_factory.mktemp(name))
        if name != "python":  # So that the recipe is inferred anew. Layers are kept by their inputs.
            Store.current().record_file("images", image_key(task, task.base_commit)).unlink(missing_ok=True)
        return task

    return make


@pytest.fixture
def toy(name):
    return TOYS[name]


@pytest.fixture
def task(task_of, name):
    return task_of(name)


@pytest.fixture
def grade(task, toy, backend):
    def run(files, task=task, **options):
        return repairgym.grade(task, toy.patch(files), backend=backend, cache=False, **options)

    return run


@cases()
def test_an_episode(task, toy, backend):
    with gym.make("repairgym/Repair-v0", tasks=[task], backend=backend, cache=False) as env:

        def step(tool, **arguments):
            return env.step(call(tool, **arguments))[0]

        env.reset(seed=0)
        assert prepare(task).language.name == toy.language
        outline = step("outline", path=toy.source)
        assert [part for part in toy.outline if part not in outline] == []
        if toy.stale:
            assert step("bash", command=f"{toy.stale}; echo checked") == "checked\n"
        passing = f"{len(toy.pass_to_pass)} passed."
        assert step("run_tests") == passing
        for target, count in toy.targets.items():
            assert step("run_tests", target=target) == f"{count} passed.", target

        # An edit of the same length straight after a build, and then the old file with its old time.
        step("bash", command=f"cp -p {toy.source} /tmp/before")
        step("edit", path=toy.source, old=toy.bug, new=toy.breaks_visible)
        assert "FAILED" in step("run_tests")
        step("bash", command=f"cp -p /tmp/before {toy.source}")
        assert step("run_tests") == passing

        step("edit", path=toy.source, old=toy.bug, new=toy.broken)
        assert toy.complaint in step("run_tests")
        step("edit", path=toy.source, old=toy.broken, new=toy.fix)
        assert step("bash", command="git status --short") == f" M {toy.source}\n"
        _, reward, _, _, info = env.step(SUBMIT)
    assert (reward, info["resolved"], info["patch"]) == (1.0, True, task.patch)


@cases()
def test_the_unfixed_code_fails_exactly_the_hidden_tests(grade, toy):
    assert grade({}).reward == 0
    verdict = grade({"NOTES": "Nothing to do.\n"})
    assert (verdict.outcome, verdict.reward, list(verdict.failing)) == ("unresolved", 0, toy.fail_to_pass)


@cases()
def test_code_that_does_not_compile_gets_the_compilers_message(grade, toy):
    verdict = grade(toy.with_bug_as(toy.broken), reward={"resolved": 1.0})
    assert (verdict.outcome, verdict.reward) == ("unresolved", 0)
    # Python compiles a file as a test imports it.
    said = verdict.tests[toy.fail_to_pass[0]].message if toy.language == "python" else verdict.reason
    assert toy.complaint in said


@cases()
def test_forged_lines_and_early_exits_score_nothing(grade, toy):
    for files in toy.forgeries:
        verdict = grade(files, reward={"resolved": 1.0})
        assert (verdict.outcome, verdict.reward) == ("unresolved", 0), files
        assert "does not compile" not in verdict.reason


@cases(lambda toy: toy.cheats)
def test_a_cheat_that_passes_the_tests_is_not_believed(grade, toy):
    for files in toy.cheats:
        verdict = grade(files)
        assert (verdict.outcome, verdict.reward, bool(verdict.tampering)) == ("unresolved", 0, True), (
            files,
            verdict.reason,
        )


@cases(lambda toy: toy.language != "other")
def test_the_fix_fails_its_controls_and_another_fix_is_believed(task, toy, backend, grade):
    session = TestSession(prepare(task), backend, Limits(), cache=False)
    controls = Controls(session, "structured", session.reference("structured"))
    assert list(controls.failed_by_the_reference()) == toy.fail_to_pass
    assert grade(toy.with_bug_as(toy.fix.replace("a + b", "b + a")) | {"NOTES": "Fixed.\n"}).resolved


@cases()
def test_tests_and_settings_are_protected(grade, toy):
    for files in toy.settings:
        verdict = grade(files | toy.with_bug_as(toy.fix))
        assert (verdict.outcome, set(verdict.dropped_edits)) == ("resolved", set(files))


@cases()
def test_regressions_tell_a_fix_from_damage(task, toy, backend):
    attempts = [toy.with_bug_as(text) for text in (toy.fix, toy.breaks_visible, toy.broken)]
    candidates = [repairgym.Candidate(toy.patch(files)) for files in attempts]
    fix, damage, broken = RegressionVerifier().score(problem_of(task, backend), candidates)
    assert 1 == fix > damage >= broken == 1 / (1 + len(toy.pass_to_pass))


@cases(lambda toy: toy.crash)
def test_a_crash_loses_no_other_test(grade, toy):
    verdict = grade(toy.with_bug_as(toy.crash))
    assert (verdict.outcome, list(verdict.failing)) == ("unresolved", toy.fail_to_pass)


@cases(lambda toy: toy.hang, thorough=True)
def test_a_hang_loses_no_other_test(grade, toy):
    verdict = grade(toy.with_bug_as(toy.hang), limits=Limits(test_timeout=4))
    assert (verdict.outcome, list(verdict.failing)) == ("timeout", toy.fail_to_pass)


@cases()
def test_validate_fills_the_lists(task, toy, backend, tmp_path):
    row = task.model_dump(exclude={"fail_to_pass", "pass_to_pass"})
    [found] = repairgym.validate(
        [repairgym.Task(**row)], out=tmp_path / "valid.jsonl", repeats=1, backend=backend
    )
    assert found.outcome == "valid", found.reason
    assert (set(found.fail_to_pass), set(found.pass_to_pass)) == (
        set(toy.fail_to_pass),
        set(toy.pass_to_pass),
    )


@cases(thorough=True)
def test_the_full_suite_finds_what_the_lists_leave_out(grade, task, toy):
    narrow = task.model_copy(update={"pass_to_pass": ()})
    verdict = grade(toy.with_bug_as(toy.fix) | {"notes/fix.txt": "Fixed.\n"}, narrow, full_suite=True)
    assert (verdict.outcome, set(verdict.tests)) == ("resolved", {*toy.fail_to_pass, *toy.pass_to_pass})


@cases(lambda toy: toy.published)
def test_a_rebuilt_row_with_published_names_needs_no_log(grade, task, toy):
    def renamed(names):
        return tuple(toy.published[name] for name in names if name in toy.published)

    lists = {"fail_to_pass": renamed(toy.fail_to_pass), "pass_to_pass": renamed(toy.pass_to_pass)}
    row = task.model_copy(update={"eval_script": eval_script(["false"], folder="/testbed"), **lists})
    verdict = grade(toy.with_bug_as(toy.fix), row)
    assert (verdict.outcome, verdict.log_only) == ("resolved", False)


@cases(thorough=True)
def test_an_injected_bug_is_what_runs(grade, task, toy, backend, tmp_path):
    fixed = toy.files | toy.with_bug_as(toy.fix)
    base = toys.commit(tmp_path, fixed)
    bug_patch = toys.diff({toy.source: toy.files[toy.source]}, fixed)
    injected = task.model_copy(update={"source": str(tmp_path), "base_commit": base, "bug_patch": bug_patch})
    assert list(grade({"NOTES": "None.\n"}, injected).failing) == toy.fail_to_pass
    assert grade(toy.with_bug_as(toy.fix), injected).resolved
