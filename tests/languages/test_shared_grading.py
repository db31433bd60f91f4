"""Grading and building as all languages but Python share them, on the toy that needs no toolchain."""

import secrets
from contextlib import closing
from dataclasses import replace

import pytest

import repairgym
from repairgym import Recipe, Task
from repairgym.harness.prepare import prepare
from repairgym.languages.registry import CommandRunner, Other
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Limits

from languages.toys.shell import RUN, SOURCE, TOY
from projects import TOY_FILES, commit, diff, shell

FIXED = TOY.with_bug_as(TOY.fix)


def varied(files, **recipe):
    return replace(TOY, files=TOY.files | files, recipe=Recipe(**TOY.recipe.model_dump() | recipe))


def graded(toy, task, files):
    return repairgym.grade(task, toy.patch(files), backend="native", cache=False)


def test_what_the_build_makes_replaces_a_patchs_copy_but_not_the_hidden_tests(tmp_path):
    rebuild = ("cp calc.sh built.sh", "echo 'check sum 5 5' > tests/sum.sh")
    toy = varied({"check.sh": RUN.replace("./calc.sh", "./built.sh")}, rebuild=rebuild)
    task = toy.task(tmp_path)
    assert graded(toy, task, FIXED | {"built.sh": SOURCE}).resolved
    assert graded(toy, task, {"built.sh": FIXED["calc.sh"]}).failing == ("sum",)


@pytest.mark.parametrize(
    ("addition", "status"),
    [("", "passed"), ("two=two\\ #\\ SKIP\n", "skipped"), ("check_two=true\n", "missing")],
)
def test_a_published_name_needs_each_test_that_the_reference_passes(tmp_path, monkeypatch, addition, status):
    monkeypatch.setattr(CommandRunner, "aliases", lambda _, name: {"Sums"} if "::" in name else set())
    tests = 'check a::one "$(add 2 3)" 5\n${check_two:-check} "b::${two:-two}" 1 1\n'
    off = "check 'a::off # SKIP' 1 1\n" * (status != "missing")
    toy = replace(TOY, hidden={"tests/sum.sh": tests + off}, fail_to_pass=["Sums"])
    task = toy.task(tmp_path / "repository")
    verdict = graded(toy, task, {"calc.sh": FIXED["calc.sh"] + addition})
    assert verdict.resolved == (status == "passed")
    if verdict.resolved:
        [found] = repairgym.validate([task], out=tmp_path / "valid.jsonl", repeats=1, backend="native")
        assert (found.outcome, found.fail_to_pass) == ("valid", ("Sums",))
    else:
        assert (verdict.failing, verdict.tests["Sums"].status) == (("Sums",), status)


@pytest.mark.parametrize(("addition", "resolved"), [("two=2\n", True), ("check_two=true\n", False)])
def test_a_test_may_change_its_title_but_not_vanish_from_its_file(tmp_path, monkeypatch, addition, resolved):
    monkeypatch.setattr(CommandRunner, "aliases", lambda _, name: {"Sums"} if "::" in name else set())
    tests = 'check a::one "$(add 2 3)" 5\n${check_two:-check} "a::${two:-two}" 1 1\n'
    toy = replace(TOY, hidden={"tests/sum.sh": tests}, fail_to_pass=["Sums"])
    verdict = graded(toy, toy.task(tmp_path), {"calc.sh": FIXED["calc.sh"] + addition})
    assert (verdict.resolved, verdict.tests["Sums"].message.startswith("a::two")) == (resolved, not resolved)


class WithoutRelay:
    def start(self, image, limits, *, network=False):
        return get_backend("native").start(image, limits)


@pytest.mark.parametrize(("backend", "login"), [("native", ""), (WithoutRelay(), "xxxxxxxxx@")])
def test_logins_that_a_build_writes_down_are_in_no_layer(tmp_path, monkeypatch, backend, login):
    token = secrets.token_hex(12)
    env = {"MIRROR": f"https://me:{token[:6]}@mirror.invalid/", "MIRROR_TOKEN": token}
    monkeypatch.setattr(Other, "network_env", lambda *_: env)
    toy = varied({"NOTES": secrets.token_hex()}, install=('echo "$MIRROR $MIRROR_TOKEN" > settings',))
    image = prepare(toy.task(tmp_path), backend).image
    with closing(get_backend("native").start(image, Limits())) as sandbox:
        seen = shell(sandbox, "cat settings; git show HEAD:settings")
    assert seen == f"https://{login}mirror.invalid/ {'x' * 24}\n" * 2


@pytest.mark.thorough
@pytest.mark.parametrize("bug_patch", ["", diff({"README.md": "Edited.\n"})], ids=["thin layer", "own build"])
def test_hiding_all_tests_does_not_change_the_language(tmp_path, bug_patch):
    task = Task(
        instance_id="calc-1",
        repo="example/calc",
        source=str(tmp_path),
        base_commit=commit(tmp_path, TOY_FILES | {"speedups/Cargo.toml": "[workspace]\n"}),
        problem_statement="Adding gives the wrong sum.",
        bug_patch=bug_patch,
        hidden_paths=("tests",),
    )
    assert prepare(task).language.name == "python"
