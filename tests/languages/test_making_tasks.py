"""`mine` and `synth` on every language's toy."""

import re
from contextlib import closing

import pytest

import repairgym
from repairgym.harness.prepare import prepare
from repairgym.harness.testing.running import run_visible_tests
from repairgym.languages.syntax import has_grammar
from repairgym.sandbox.protocol import Limits

from languages.test_contract import TOYS, cases
from projects import commit, shell


@pytest.fixture
def toy(name):
    return TOYS[name]


def mended(toy):
    files = toy.files | toy.hidden
    return files | {toy.source: files[toy.source].replace(toy.bug, toy.fix)}


def assert_gives_nothing_away(task, toy):
    statement = task.problem_statement
    assert re.search(r"(?i)add\b", statement), statement
    names = {word for name in task.fail_to_pass for word in re.findall(r"\w*(?:test_|Test)\w+", name)}
    new_files = {path.rpartition("/")[2] for path in toy.hidden.keys() - toy.files.keys()}
    assert [secret for secret in (toy.fix, toy.bug, *names, *new_files) if secret in statement] == []


@cases()
def test_a_fix_is_mined(toy, backend, tmp_path):
    commit(source := tmp_path / "calc", toy.files)
    commit(source, mended(toy) | {"CHANGES.md": "It adds.\n"})
    outcomes, out = [], tmp_path / "tasks.jsonl"
    repairgym.mine(source, out=out, recipe=toy.recipe, backend=backend, on_result=outcomes.append)
    assert [(x.reason, x.detail) for x in outcomes] == [("", "")]
    [task] = repairgym.load_tasks(out)
    assert task.patch == toy.patch(toy.with_bug_as(toy.fix))
    assert {x.path: x.new.data.decode() for x in prepare(task).hidden_tests} == toy.hidden
    assert set(task.fail_to_pass) == set(toy.fail_to_pass)
    assert (task.statement_origin, task.unstated_names) == ("failing-tests", ())
    assert_gives_nothing_away(task, toy)


@cases(lambda toy: has_grammar(toy.source), thorough=True)
def test_a_bug_is_injected(toy, backend, tmp_path):
    commit(source := tmp_path / "calc", mended(toy))
    outcomes, out = [], tmp_path / "tasks.jsonl"
    options = {"recipe": toy.recipe, "backend": backend, "on_result": outcomes.append}
    repairgym.synth(source, out=out, kinds=["operator"], **options)
    found = [task for task in repairgym.load_tasks(out) if toy.bug in task.bug_patch]
    assert found, outcomes
    task, prepared = found[0], prepare(found[0], backend)
    assert set(task.fail_to_pass) == set(toy.fail_to_pass)
    assert_gives_nothing_away(task, toy)
    assert repairgym.grade(task, task.patch, backend=backend, cache=False).resolved

    with closing(repairgym.get_backend(backend).start(prepared.image, Limits())) as sandbox:
        sandbox.write("/tmp/original", toy.fix.encode())
        assert shell(sandbox, "grep -rslFf /tmp/original . /var/cache /var/tmp || true") == ""
        report = run_visible_tests(
            sandbox, None, prepared.test_args, 600, rebuild=prepared.rebuild, runner=prepared.runner
        )
        assert re.fullmatch(r"\d+ passed(, \d+ skipped)?\.", report), report
    if not prepared.language.needs_no_build(toy.source):
        plain = prepare(
            task.model_copy(update={"bug_patch": "", "hidden_paths": (), "patch": "", "test_patch": ""})
        )
        assert plain.image.layers[-1] not in prepared.image.layers


def test_a_model_writes_a_missing_test_in_the_projects_manner(tmp_path):
    toy = TOYS["shell"]
    commit(source := tmp_path / "calc", toy.files)
    commit(source, toy.with_bug_as(toy.fix))

    def model(episode):
        if "<issue>" in episode.messages[0]["content"]:
            return "<issue>Adding two and three with `add` gives minus one, where five is expected.</issue>"
        return f"```sh\n{toy.hidden['tests/sum.sh']}```"

    repairgym.mine(source, out=(out := tmp_path / "tasks.jsonl"), recipe=toy.recipe, policy=model)
    [task] = repairgym.load_tasks(out)
    assert re.search(r"\+\+\+ b/tests/none_\w{8}\.sh", task.test_patch)
    assert task.fail_to_pass == ("sum",)
